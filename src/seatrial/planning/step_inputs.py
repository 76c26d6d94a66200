"""Find the files of the checkout that a set-up step reads, from its script, or from its log if it missed one."""

import collections
import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from seatrial.core.errors import UsageError
from seatrial.core.textfiles import read_text
from seatrial.planning.inputs import hash_file, is_file
from seatrial.planning.shell import without_comments
from seatrial.planning.source_files import is_project, source_files

_PIP = re.compile(r"(?:.*/)?pip[\d.]*")
_INSTALLS = ("install", "wheel", "sync")
_OPERATORS = "();&|\n"
_KEYWORDS = ("if", "then", "else", "do", "{")
# As in `-r FILE`, `-Ur FILE`, `-rFILE` and `--requirement=FILE`.
_OPTION = re.compile(r"-[qvIU]*([rcefi]|-[\w-]+)=?(.*)")
_REQUIREMENTS = re.compile(r"-[rc]|--(requirement|(build-)?constraint|override)s?")
# As in `./python`, `.[test]` and `name @ file:./python`.
_PATH = re.compile(r"(?:[\w.-]+(?:\[.*?\])?\s*@\s*)?(?:file:)?(.*?)(?:\[.*\])?(?:\s*;.*)?", re.DOTALL)
# The options of pip and uv that name a server, with pip's spelling.
_INDEXES = {
    **dict.fromkeys(("-i", "--index-url", "--default-index"), "--index-url"),
    **dict.fromkeys(("--extra-index-url", "--index"), "--extra-index-url"),
    "--trusted-host": "--trusted-host",
}
_SOURCE_VARIABLE = re.compile(r"(?:PIP|UV)_((?:EXTRA_)?INDEX_URL|FIND_LINKS)=(.*)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_MISSING_FILE = re.compile(
    r"no such file|(?<!command )not found|not exist|not installable|(can't|cannot|could not) (open|cd|stat)"
    r"|no \S+ found|no rule to make|no module named",
    re.IGNORECASE,
)
_LAST_LINES = 30


@dataclass(frozen=True)
class ScriptInputs:
    hashes: dict[str, str]
    # The files that it names one by one, and not only as part of a directory.
    named: set[str]
    directories: set[str]


def script_inputs(script: str, root: Path) -> ScriptInputs:
    """Return the files that a script names, and those that pip or uv will read for it."""
    reader = _Reader(root)
    for word in re.findall(r"[\w./+@-]+", script):
        reader.add_file(word)
    for cwd, words in _installs(script):
        reader.add_arguments(words, cwd, cwd, is_sync="sync" in words)
    files = sorted(reader.named | reader.in_directories)
    return ScriptInputs({file: hash_contents(root / file) for file in files}, reader.named, reader.directories)


def package_sources(script: str, root: Path) -> Iterator[list[str]]:
    """Yield, for the commands of a script, the options with which pip looks in the same places from `root`."""
    assigned = list(_assigned_sources(script))
    for cwd, words in list(_installs(script)) or ([(".", [])] if assigned else []):
        (reader := _Reader(root)).add_arguments([*assigned, *words], cwd, cwd, is_sync="sync" in words)
        yield list(dict.fromkeys(reader.sources))


def _assigned_sources(script: str) -> Iterator[str]:
    """Yield the options that the variables which a script sets stand for."""
    for _, words in _commands(script):
        for one in filter(None, map(_SOURCE_VARIABLE.fullmatch, words)):
            yield from (f"--{one[1].lower().replace('_', '-')}={value}" for value in one[2].split())


def _installs(script: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the directory and the arguments of each command that installs with pip or uv."""
    for cwd, words in _commands(script):
        start = next((place for place, word in enumerate(words) if _PIP.fullmatch(word)), len(words))
        if any(word in _INSTALLS for word in words[start:]):
            yield cwd, words[start + 1 :]


def hash_contents(path: Path) -> str:
    """Return a hash of a file however large, since its time differs in each checkout."""
    return hash_file(path, sys.maxsize)


def advice_on_inputs(log: Path) -> str | None:
    """Return advice for a step whose log ends by missing a file, which the checkout may well have."""
    with log.open(errors="replace") as lines:
        if any(map(_MISSING_FILE.search, collections.deque(lines, _LAST_LINES))):
            return "A step sees only part of the checkout. If it misses a file from there, add that to its `inputs`."
    return None


@dataclass(frozen=True)
class _Reader:
    root: Path
    named: set[str] = field(default_factory=set)
    in_directories: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)
    sources: list[str] = field(default_factory=list)
    _followed: set[tuple[str, str]] = field(default_factory=set)

    def add_file(self, path: str) -> None:
        if _is_inside(path := os.path.normpath(path)) and is_file(self.root / path):
            self.named.add(path)

    def add_arguments(self, words: list[str], cwd: str, beside: str, *, is_sync: bool = False) -> None:
        """Add what pip's arguments name. In a requirements file, the paths of further ones start `beside` it."""
        self.sources.extend(word for word in words if word == "--no-index")
        for option, value in _with_options(words):
            if option in _INDEXES:
                self.sources.append(f"{_INDEXES[option]}={value}")
            elif option in ("-f", "--find-links"):
                is_beside = os.path.isdir(self.root / beside / value)  # noqa: PTH112
                self._add_directory(_joined(beside if is_beside else cwd, value))
                self._add_links(beside if is_beside else cwd, value)
            elif is_sync or _REQUIREMENTS.fullmatch(option):
                self._add_requirements(_joined(beside, value), cwd)
            elif (found := _PATH.fullmatch(value)) and found[1]:
                self.add_file(path := _joined(cwd, found[1]))
                if found[1].endswith(_ARCHIVES):
                    self._add_links(cwd, found[1])
                # To pip, any other word is a package's name, even if a directory has it.
                is_path = option in ("-e", "--editable") or found[1].startswith(".") or "/" in found[1]
                if is_path and is_project(self.root / path):
                    self._add_directory(path)

    def _add_links(self, cwd: str, place: str) -> None:
        is_relative = not ("://" in place or place.startswith(("$", "~")))
        self.sources.append(f"--find-links={_joined(cwd, place) if is_relative else place}")

    def _add_requirements(self, path: str, cwd: str) -> None:
        self.add_file(path)
        if path not in self.named or path.endswith(".toml") or (path, cwd) in self._followed:
            return
        self._followed.add((path, cwd))
        # If pip cannot read the file either, it says why.
        with contextlib.suppress(UsageError, ValueError):
            for line in re.sub(r"(?m)(^|\s)#.*", "", read_text(self.root / path)).replace("\\\n", "").splitlines():
                words = shlex.split(line) if line.lstrip().startswith("-") else [line.partition(" --")[0].strip()]
                self.add_arguments(words, cwd, os.path.dirname(path))  # noqa: PTH120

    def _add_directory(self, path: str) -> None:
        if _is_inside(path) and os.path.isdir(self.root / path):  # noqa: PTH112
            self.directories.add(path)
            own = [file for file in source_files(self.root) if path == "." or file.startswith(f"{path}/")]
            self.in_directories.update(own or (f"{path}/{file}" for file in source_files(self.root / path)))


def _with_options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each word that is no option, after the option that it may be the value of."""
    option = ""
    for word in words:
        if found := _OPTION.fullmatch(word):
            option = f"-{found[1]}"
        if value := found[2] if found else word:
            yield option, value
            option = ""


def _commands(script: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the words of each simple command, with the directory to which `cd` has led by then."""
    lexer = shlex.shlex(without_comments(script).replace("\\\n", "") + "\n", posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    cwd, outer, words = ".", list[str](), list[str]()
    # A here-document may hold a lone quote, which ends the reading.
    with contextlib.suppress(ValueError):
        for token in lexer:
            if not token or token.strip(_OPERATORS):
                words += [token] if words or token not in _KEYWORDS else []
                continue
            yield cwd, words
            if words[:1] == ["pushd"]:
                outer.append(cwd)
            if words[:1] in (["cd"], ["pushd"]):
                # A directory that only the shell can work out counts as outside the checkout.
                cwd = "/" if re.search(r"[$`{~]", words[-1]) else _joined(cwd, words[-1])
            if outer and (words[:1] == ["popd"] or ")" in token):
                cwd = outer.pop()
            if "(" in token:
                outer.append(cwd)
            words = []


def _joined(directory: str, path: str) -> str:
    return os.path.normpath(Path(directory, path))


def _is_inside(path: str) -> bool:
    return path.partition("/")[0] not in ("", "..")
