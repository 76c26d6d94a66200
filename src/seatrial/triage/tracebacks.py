"""Parse what Python, unittest and pytest print around a failure: frames, their packages, and failed assertions."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from seatrial.triage.lines import Line, parse

HEADER = "Traceback (most recent call last)"
_REACH = 250
_FIRST_LINES = ("1", "2", "3")
_EXCEPTION = re.compile(
    r"(?:\s*E\s+|\s{0,8})(?:(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*(?:Error|Exception)|Exception)(?:\(\w+\))?(?::|$))"
    r"|(?:[a-z_]\w*\.){2,}[A-Z][a-z]\w+: |SystemExit: "
    r"|\s*E\s+(?:assert |Failed: |[\w.]*[A-Z]\w+: )"
)
_LAST_LINE = re.compile(r"(?:[A-Za-z_][\w<>]*\.)*(?:[A-Z_]\w*[a-z]\w*|\w*error|timeout)(?:\(\w+\))?(?:: |:?$)")
_FRAME = re.compile(r'\s*File "(?P<file>[^"]+)", line (?P<line>\d+)(?:,? in (?P<function>.+))?')
_PYTEST_FRAME = re.compile(r"(?P<file>[^\s:]+\.py):(?P<line>\d+):(?: in (?P<function>\S+)| \w*|)$")
_DEFINITION = re.compile(r"    (?:async )?def (\w+)")
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_UNITTEST_HEADING = re.compile(r"(?:FAIL|ERROR): (\w+) \(([\w.]+)\)")
_PYTEST_HEADING = re.compile(r"_+ (?:ERROR (?:at \w+ of|collecting) )?([^\s_].*?) _+$")
_PYTEST_RESULT = re.compile(r"(?:FAILED|ERROR) (\S+\.py(?:::.+?)?)(?: - |$)|(\S+\.py::.+?) (?:FAILED|ERROR)\b")
_OPEN_WARNING = re.compile(r"Warning: .*:(?: \[repeated .*)?$")
_CODE = re.compile(
    r"\++ |>\s|\s*(?:raise \w|except\b.*:$|(?:el)?if .*:$|(?:print|echo|grep)[ (]|\S*(?:log\w*|warnings)\.\w+\()"
    r"""|\s+(?:assert |f?["']|#|self\.|return |with |def )|##\[group\]|\s*\w+ = """
    r"""|\s+\d+ \| |#define |\s+\S.*[)"];$"""
)


class Frame(NamedTuple):
    file: str
    line: str
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self.function else f"{self.file}:{self.line}"


class Excerpt:
    """A line of a log among its neighbours, which are parsed only when asked for."""

    def __init__(self, lines: Sequence[bytes], index: int, line: Line) -> None:
        self._lines, self._index, self.line = lines, index, line

    def detached(self) -> "Excerpt":
        """A copy that does not keep the whole window alive."""
        start = max(0, self._index - _REACH)
        return Excerpt(self._lines[start : self._index + _REACH], self._index - start, self.line)

    def before(self, limit: int = _REACH) -> Iterator[Line]:
        """The same process's earlier lines, nearest first."""
        return self._of_same_process(range(self._index - 1, max(-1, self._index - 1 - limit), -1))

    def after(self, limit: int = _REACH) -> Iterator[Line]:
        return self._of_same_process(range(self._index + 1, min(len(self._lines), self._index + 1 + limit)))

    def raw_after(self, limit: int) -> Sequence[bytes]:
        """Every process's later lines."""
        return self._lines[self._index + 1 : self._index + 1 + limit]

    def _of_same_process(self, indexes: range) -> Iterator[Line]:
        process = self.line.process
        lines = map(parse, map(self._lines.__getitem__, indexes))
        return (line for line in lines if line.process == process and line.text.strip())

    @cached_property
    def from_pytest(self) -> bool:
        return self.line.text.lstrip().startswith("E  ")

    @property
    def is_code(self) -> bool:
        """Whether this is source that a traceback or the shell quotes, not something that happened."""
        text = self.line.text
        if _CODE.match(text) or _FRAME.match(text):
            return True
        if not text.startswith("    "):
            return False
        previous = next(self.before(20), None)
        if previous and _FRAME.match(previous.text) and not _EXCEPTION.match(text):
            return True
        unindented = next((line.text for line in self.after(60) if not line.text.startswith(" ")), "")
        return unindented.startswith((">  ", "E  "))

    @property
    def ends_warning(self) -> bool:
        """Whether this is the reason that a Python warning on the line before goes on to give."""
        return any(_OPEN_WARNING.search(line.text) for line in self.before(1))

    @cached_property
    def rest_of_message(self) -> str:
        """The reason that an unfinished message gives below. TorchScript's stack comes between."""
        if self.line.text.endswith("TorchScript interpreter."):
            return next((line.text for line in self.after() if is_exception(line.text)), "")
        below = next((line.text for line in self.after(2)), "") if self.line.text.endswith(":") else ""
        return "" if HEADER in below or _FRAME.match(below) else below

    @property
    def is_cut_off(self) -> bool:
        """Whether only frames follow this heading of a traceback, up to the end of the lines at hand."""
        later = [line.text for line in self.after()]
        return bool(later) and all(text.startswith(" ") for text in later) and not _EXCEPTION.match(later[-1])

    @cached_property
    def _split(self) -> tuple[list[Line], list[Line]]:
        """The traceback that ends in this line, and the few lines that introduce it, both nearest first."""
        body: list[Line] = []
        earlier = self.before()
        strays = 0
        for line in earlier:
            if self._starts_traceback(line.text):
                return body, [line, *(lead for lead, _ in zip(earlier, range(3), strict=False))]
            if not self.from_pytest and not line.text.startswith((" ", "\t")):
                strays += 1
                if strays > 6 or (_EXCEPTION.match(line.text) and not line.text.startswith("ray.")):
                    break
            body.append(line)
        return body, []

    def _follows_frames(self) -> bool:
        return bool(_LAST_LINE.match(self.line.text)) and any(x.text.startswith("  ") for x in self._split[0][:1])

    def _starts_traceback(self, text: str) -> bool:
        if self.from_pytest:
            return bool(_PYTEST_HEADING.match(text) or _CHAIN.match(text))
        return HEADER in text or text.startswith("ray::")  # Ray heads a worker's traceback with the task's name

    @property
    def lead_in(self) -> list[Line]:
        return self._split[1]

    @property
    def chained(self) -> bool:
        """Whether this exception was raised while handling the one before."""
        return any(_CHAIN.search(line.text) for line in self.lead_in[:2])

    @property
    def is_uncaught(self) -> bool:
        """Whether the traceback starts at a program's top level, which only the interpreter's own report does."""
        return any(frame.function in ("<module>", "_run_module_as_main") for frame in self.frames[:1])

    @property
    def is_from_script(self) -> bool:
        """Whether the traceback starts in a script, and has no worker's label."""
        return not self.line.process and any(frame.function == "<module>" for frame in self.frames[:1])

    @property
    def is_probe(self) -> bool:
        """Whether the traceback is that of a short `python -c`, with which scripts try whether something works."""
        return any(frame.file in ("<string>", "<stdin>") and frame.line in _FIRST_LINES for frame in self.frames[:1])

    @property
    def is_deliberate(self) -> bool:
        """Whether a `raise` statement made this chained exception, rather than a fault in the handler."""
        has_cause = any("was the direct cause" in line.text for line in self.lead_in[:2])
        return has_cause or any(frame.source.startswith("raise ") for frame in self.frames[-1:])

    @property
    def heading(self) -> str | None:
        """The test under whose heading this exception is reported."""
        return next(filter(None, (test_heading(line.text) for line in self.lead_in[:3])), None)

    @cached_property
    def frames(self) -> list[Frame]:
        """Innermost last."""
        body = [line.text for line in reversed(self._split[0])]
        if self.from_pytest:
            return _pytest_frames(body, [line.text for line in self.after(40)])
        if is_exception(self.line.text) or (self.lead_in and self._follows_frames()):
            return _python_frames(body)
        return _fault_handler_frames([line.text for line in self.after()])


def is_exception(text: str) -> bool:
    return bool(_EXCEPTION.match(text))


def strip_margin(lines: list[bytes], index: int) -> None:
    """Remove an unknown prefix from the traceback at `index`, if its heading and first frame share one."""
    margin = parse(lines[index]).text.partition(HEADER)[0]
    if not margin.strip() or "warn" in margin.lower():
        return
    alike = re.sub(rb"\d+", rb"\\d{1,20}", re.escape(margin.encode()))
    if any(re.search(alike + b'  File "', raw) for raw in lines[index + 1 : index + 4]):
        span = slice(max(0, index - 3), index + _REACH)
        lines[span] = [re.sub(alike, b"", raw, count=1) for raw in lines[span]]


def exceptions_below(lines: Sequence[bytes], index: int, process: str) -> list[int]:
    """The lines in which the traceback at `index` names its exception and, if Ray passed that on, the worker's own."""
    end = _end_of_traceback(lines, index, process)
    own = _end_of_traceback(lines, end, process) if end is not None and b"ray::" in lines[end] else None
    return [found for found in (end, own) if found is not None]


def _end_of_traceback(lines: Sequence[bytes], index: int, process: str) -> int | None:
    for later in range(index + 1, min(len(lines), index + _REACH)):
        if b'  File "' in lines[later]:
            continue
        line = parse(lines[later])
        if line.process == process and not line.quiet and _LAST_LINE.match(line.text):
            return later
        if line.process == process and (HEADER in line.text or _LAST_LINE.match(line.text)):
            break
    return None


def test_heading(text: str) -> str | None:
    if match := _UNITTEST_HEADING.match(text):
        method, owner = match[1], match[2].removeprefix("__main__.")
        return owner if owner.endswith(f".{method}") else f"{owner}.{method}"
    match = _PYTEST_HEADING.match(text)
    return match[1] if match else None


def failed_test_id(text: str) -> str | None:
    match = _PYTEST_RESULT.match(text)
    return (match[1] or match[2]) if match else None


def summarised_exception(text: str) -> str:
    """The exception in a line of pytest's short summary, or an empty string."""
    return text.partition(" - ")[2] if text.startswith(("FAILED ", "ERROR ")) and failed_test_id(text) else ""


def _python_frames(body: list[str]) -> list[Frame]:
    frames: list[Frame] = []
    for text in body:
        if match := _FRAME.match(text):
            frames.append(Frame(match["file"], match["line"], match["function"] or ""))
        elif frames and text.startswith("  ") and text.strip(" ^~"):
            frames[-1] = frames[-1]._replace(source=f"{frames[-1].source} {text.strip()}".strip())
    return frames


def _pytest_frames(body: list[str], later: list[str]) -> list[Frame]:
    """The frames of a pytest report. The short style names a frame above its source, and the long one below."""
    closing = next((text for text in later if not text.startswith("E")), "")
    matches = filter(None, map(_PYTEST_FRAME.match, [*body, closing]))
    frames = [Frame(match["file"], match["line"], match["function"] or "") for match in matches]
    source = next((text for text in reversed(body) if text.startswith(">")), body[-1] if body else "")
    if not frames:
        return []
    defined = next(filter(None, map(_DEFINITION.match, reversed(body))), None)
    function = frames[-1].function or (defined[1] if defined else "")
    return [*frames[:-1], frames[-1]._replace(function=function, source=source.lstrip("> "))]


def _fault_handler_frames(later: list[str]) -> list[Frame]:
    """The crashed thread's frames from faulthandler, which lists the innermost first and the main thread last."""
    threads = [index for index, text in enumerate(later) if text.endswith("(most recent call first):")]
    if not threads:
        return []
    # A driver's thread can abort the process, and then no Python thread is the current one.
    start = next((index for index in threads if later[index].startswith("Current thread")), threads[-1])
    frames = []
    for text in later[start + 1 :]:
        if match := _FRAME.match(text):
            frames.append(Frame(match["file"], match["line"], match["function"] or ""))
        elif text.startswith(("Thread 0x", "Current thread", "Extension modules", "Fatal Python", HEADER)):
            break
    return frames[::-1]


_INSTALLED = re.compile(r"(?:site|dist)-packages/([A-Za-z_]\w*)")
# Images install these from a checkout, so their paths have no site-packages.
_CHECKED_OUT = re.compile(
    r"(?<![\w-])(aiter|sglang|sgl[-_]kernel|vllm|triton|flashinfer|flash[-_]attn|deep_?gemm|deep_?ep|megatron|miles"
    r"|slime|verl"
    r"|mori|mooncake|nixl|[nr]ccl|tilelang|transformer_engine|transformers|tensorrt_llm|pytorch|torch|ggml)(?=/)",
    re.IGNORECASE,
)
_REPEATED_DIR = re.compile(r"/([a-z]\w+)/(?:src/|python/)?\1/(?!\1/)")
_PYTHON_ROOT = re.compile(r"/python/(sglang|triton|ray|flashinfer)/")
_WORKSPACE = re.compile(r"^/sgl-workspace/([a-z]\w+)/")
_IMPORT_NAMES = {"pytorch": "torch", "deepgemm": "deep_gemm", "deepep": "deep_ep"}
_NAMED_MODULE = re.compile(
    r"(?:(?:No module named|cannot import name '\w+' from|(?<!')module|_OpNamespace') '"
    r"|metadata was found for )([a-zA-Z]\w*)"
)
_NATIVE_FILE = re.compile(r"[\w./+-]{1,300}\.(?:so|cuh?|[ch]pp|cc|hip|h|c)\b")
# Frames that only forward a call.
_FORWARDING = re.compile(
    r"torch/(?:_ops|nn/modules/module|utils/_(?:contextlib|device)|_library/\w+"
    r"|_dynamo/eval_frame|autograd/function)\.py"
    r"|triton/(?:runtime/(?:jit|autotuner)|backends/\w+/driver)\.py|/(?:_pytest|pluggy)/"
)


def _below_checkout(path: str) -> str:
    """The path within its package, since a user's own folders may be called `test` too."""
    roots = (match.end() for root in (_INSTALLED, _REPEATED_DIR, _PYTHON_ROOT) for match in root.finditer(path))
    return path[max(roots, default=0) :]


def package_of(path: str) -> str | None:
    if installed := _INSTALLED.findall(path):
        return str(installed[-1]).removesuffix("_meta")
    # A package may have directories named after others (aiter/ops/triton), so the outermost below a home counts.
    path = re.sub(r"^/home/[^/]+(?=/)|/(?:3rdparty|third_party)/.*", "/", path)
    known = [name.lower().replace("-", "_") for name in _CHECKED_OUT.findall(path)]
    if known and re.search(r"(?:^|/)tests?/", _below_checkout(path)):
        return None
    rooted = [*_REPEATED_DIR.findall(path), *_PYTHON_ROOT.findall(path)]
    names = ["sgl_kernel"] if "sgl_kernel" in known else rooted[-1:] or known or _WORKSPACE.findall(path)
    return _IMPORT_NAMES.get(names[0], names[0]) if names else None


def blamed_package(text: str, frames: Sequence[Frame]) -> str | None:
    """The package that the message names, or else the innermost one on the stack."""
    if re.search(r"(?:Import|NotFound|Attribute)Error", text) and (module := _NAMED_MODULE.search(text)):
        return module[1]
    paths = [*_NATIVE_FILE.findall(text), *(frame.file for frame in reversed(frames))]
    return next(filter(None, (package_of(path) for path in paths if not _FORWARDING.search(path))), None)


_ASSERTION = re.compile(r"\s*(?:E\s+)?(?:AssertionError|assert |Failed: )")
_TEST_FILE = re.compile(r"(?:^|/)(?:tests?|testing|_testing|unittest|test_[^/]*|[^/]*_test\.py|conftest\.py)(?:/|$)")
_CHECKING = re.compile(r"^$|<module>|main|test|check|verify|assert|expect|compare|smoke|eval|bench|^run$")


def is_assertion(text: str) -> bool:
    return bool(_ASSERTION.match(text))


def in_product(frames: Sequence[Frame]) -> bool:
    """Whether the innermost frame is the code on trial, and not a test or a script that checks it."""
    if not frames or _TEST_FILE.search(_below_checkout(frames[-1].file)):
        return False
    if package_of(frames[-1].file):
        return True
    return not any(_TEST_FILE.search(frame.file) for frame in frames) and not _CHECKING.search(frames[-1].function)
