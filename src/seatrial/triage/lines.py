"""Parse a line of a log into its message, its process and its level."""

import re
from functools import lru_cache
from typing import NamedTuple

import msgspec

_LEVEL = r"(?:TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d+)?"
_STAMP = rf"\d{{4}}[-/]\d\d[-/]\d\d[T -]{_CLOCK}(?:Z|[+-]\d\d:?\d\d| UTC)?"
_OWN_PREFIX = rf"\[(?:\d{{4}}-\d\d-\d\d |rank\d|[IWE]\d{{3,4}} )|\(\w+ pid=|{_LEVEL} \d\d-\d\d "
# Each prefix consumes at most one space, because indentation tells a traceback's frames from its last line.
_PREFIXES = (
    rf"(?:[^\t]{{1,200}}+\t[^\t]{{1,200}}+\t\ufeff?)?{_STAMP}"
    rf"(?::| std(?:out|err) [FP]| \|| -(?! \S+ - | {_LEVEL}))?(?: |$)",  # CI, Kubernetes
    rf"\[{_STAMP}(?P<ranks>(?: [A-Z_]+\d+)*)[^\]]{{0,60}}\]:? ?",  # SGLang, Buildkite
    r"\((?P<process>[\w.:-]+(?: \w+)? pid=\d+|pid=\d+|raylet)[^)]{0,60}\) ?",  # vLLM, Ray
    r"\[(?P<rank>(?:rank|default)\d+|\d+,\d+|pod/[^\]]+)\](?:<std\w+>)?: ?",  # torchrun, mpirun
    rf"(?P<vllm>{_LEVEL}) (?:(?:\d{{4}}-)?\d\d-\d\d {_CLOCK} )?\[?[\w./-]+:\d+\] ?",
    rf"\[?(?P<glog>[IWEF])\d{{0,8}} (?:{_CLOCK} +)?(?:\d+ )?(?:[\w./-]+):\d+\] ?",
    r"\d+\.\d\d\.\d{3}\.\d{3} (?P<llama>[DIWE]) ",
    rf"(?:\[[\d/]{{10}}-{_CLOCK}\] )?\[TRT(?:-LLM)?\] (?:\[RANK \d+\] )?\[(?P<tensorrt>[VDIWEF])\] ",
    rf"\[(?P<transformers>{_LEVEL})\|[^\]]{{1,60}}\] [^>]{{0,100}}>> ",
    rf"[- ]{{0,2}}(?:[\w.]+ - )?\[?(?P<word>{_LEVEL})\]?(?: +[-|] |\s+(?=[\w.]+(?:\.py:\d+ --|::| \[)))",
    rf"(?:\[(?P<named>{_LEVEL})\] (?=\w+\.|__)[\w.]+: |(?P<basic>{_LEVEL}):(?:root|__main__|\w+\.[\w.]+):)",  # logging
    r"\S++(?<=\d) \[\d+\] (?:\S+:\d+ )?(?=[NR]CCL |NVSHMEM )",
    rf"{_CLOCK} (?:(?P<clocked>{_LEVEL}) +|[|-](?: |$))?",  # Jenkins
    r"(?P<service>[\w.-]+[-_]\d+|[a-z][\w.-]+ ) *\| ?",  # Compose
    r" {0,3}(?P<task>\d{1,4}): ",  # srun --label
    rf"(?:[\w.-]+:|\[(?!{_LEVEL})[\w .:/-]{{1,40}}\]) (?={_OWN_PREFIX})",  # pdsh, a wrapper's tag
    r"[\w.-]+-\d+: (?=WARNING|INFO)",
    rf"collecting \.\.\. (?={_OWN_PREFIX})",  # pytest
    r"#\d+ \d+\.\d+ ",  # BuildKit
    rf"\[(?:\w{{3}} \w{{3}} +\d+ {_CLOCK} \d{{4}}| *\+?\d+\.\d{{6}}|(?:\d\d-\d\d )?{_CLOCK})\] ",  # dmesg
    rf"\w{{3}} +\d+ {_CLOCK} (?:\S+ [\w.-]+\[\d+\]: |\S+ kernel: )?",  # syslog, ts
    rf"(?: {{1,8}}|> )(?={_OWN_PREFIX})",  # a wrapper that quotes another log
    r" {2,}[|+] ",  # exception groups
    r"[^|]{2,102}+(?<=\d%)\|[^|]*+\| *\S+ \[[^\]]*\] ?(?=[^\s\d])",  # a progress bar that had not ended its line
)
# The tags, rules and symbols that scripts put before a message, as in `[nightly] === `. They stay in a line's text.
LEAD = r"^(?:\W{0,8}\[[\w .:/-]{1,40}\]){0,3}\W{0,12}"
_PREFIX = re.compile("|".join(_PREFIXES))
_LEVEL_GROUPS = ("vllm", "glog", "llama", "tensorrt", "transformers", "word", "named", "basic", "clocked")
_QUIET_START = re.compile(
    r"\s*(?:\[[\w .:/-]{1,40}\] ?){0,2}"
    r"(?:[\[(]?(?i:warn(?:ing)?|info|debug|notice|note|hint)(?:[:\])]|\s+[-|\[\d])|(?:WARN(?:ING)?|INFO|DEBUG|W:) "
    r"|##\[(?:warning|debug|notice)|\S+(?: \S+)?:\d+(?::\d+)?: (?:\w*Warning|warning|note):|\w+Warning: "
    r"|\w+: warning: |\w+ (?:WARNING|INFO|DEBUG): |(?:[NR]CCL|NVSHMEM) INFO |time=\S+ level=(?i:info|warn|debug))"
)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


class Line(NamedTuple):
    text: str
    process: str  # the process or rank, which keeps interleaved tracebacks apart
    quiet: bool  # logged as a warning or below
    loud: bool  # logged as an error or above


def printable(text: str) -> str:
    return text if text.isprintable() else _CONTROL.sub("", text)


@lru_cache(maxsize=1024)  # every rank prints the same frames, and each clue looks at its neighbours
def parse(raw: bytes) -> Line:
    text, level = _unwrapped(raw.decode(errors="replace").lstrip("\ufeff\0").rstrip())
    process, position = "", 0
    for _ in range(8):
        if not (prefix := _PREFIX.match(text, position)):
            break
        position = prefix.end()
        if prefix.lastgroup in _LEVEL_GROUPS:
            level = prefix[prefix.lastgroup][0]
        elif prefix.lastgroup and prefix.lastgroup != "ranks":
            process += prefix[prefix.lastgroup]
    text = printable(text[position:])
    loud = level in ("E", "C", "F")
    return Line(text, process, not loud and bool(level or _QUIET_START.match(text)), loud)


def _unwrapped(text: str) -> tuple[str, str]:
    """The message and the level's initial of a line in JSON, as Docker and structured loggers write it."""
    if text.startswith('{"'):
        try:
            record = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return text, ""
        for key in ("log", "message", "msg"):
            if isinstance(message := record.get(key), str):
                level = record.get("level") or record.get("levelname") or ""
                return message.rstrip().replace("\n", " "), level[:1].upper() if isinstance(level, str) else ""
    return text, ""
