"""List the files that git does not track and that a checkout of another commit needs, such as models."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from seatrial.core.git import git_names, submodules_of
from seatrial.core.installed import holds_packages
from seatrial.core.new_code import new_code

_LARGE_FILE = 64 << 20
# Beyond so many entries, the largest directories are linked.
_MAX_ENTRIES = 200_000
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".onnx", ".parquet", ".arrow")
_NEVER_SHARED = (".seatrial", "__pycache__", ".pytest_cache")

IsOutput = Callable[[Path, os.stat_result], bool]


@dataclass(frozen=True)
class Untracked:
    """What a checkout shares with the user's repository, by paths from its top."""

    directories: list[str] = field(default_factory=list)
    # With each one's size.
    files: dict[str, int] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    # Directories of installed packages, whose many files are listed only if a checkout is made.
    installed: list[str] = field(default_factory=list)

    def add(self, name: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode):
            self.files[name] = status.st_size
        else:
            (self.directories if stat.S_ISDIR(status.st_mode) else self.links).append(name)


def as_links(repository: Path) -> Untracked:
    """Return what to share with a checkout that is only read."""
    return Untracked(links=[str(path.relative_to(repository)) for path in _outermost(repository)])


def as_copies(repository: Path, is_output: IsOutput) -> Untracked:
    """Return what to share with a checkout in which commands run. It makes its own outputs."""
    found, room = Untracked(), _MAX_ENTRIES
    listings = (dict(islice(_walk(outermost), _MAX_ENTRIES + 1)) for outermost in _outermost(repository))
    for entries in sorted(filter(None, listings), key=len):
        if (room := room - len(entries)) < 0:
            found.links.append(str(next(iter(entries)).relative_to(repository)))
            continue
        outputs = set() if _is_download(entries) else {path for path in entries if is_output(path, entries[path])}
        installed = {path for path, status in entries.items() if stat.S_ISDIR(status.st_mode) and holds_packages(path)}
        # A directory that holds only outputs is one too, as a test may take it for a sign that its data is there.
        kept = (one for one in entries.keys() - outputs if one in installed or not stat.S_ISDIR(entries[one].st_mode))
        outputs |= _directories_of(outputs) - _directories_of(kept)
        for path in entries.keys() - outputs:
            name, status = str(path.relative_to(repository)), entries[path]
            if path in installed:
                found.installed.append(name)
            else:
                found.add(name, status)
    return found


def contents_of(repository: Path, directories: Iterable[str]) -> Untracked:
    """Return some directories with all that is in them."""
    found = Untracked()
    for directory in directories:
        for path, status in _walk(repository / directory, is_whole=True):
            found.add(str(path.relative_to(repository)), status)
    return found


def _is_download(entries: dict[Path, os.stat_result]) -> bool:
    """Whether a directory holds a model or a data set, which is slow to fetch and needs its small files."""
    large = (path for path, status in entries.items() if status.st_size > _LARGE_FILE)
    return any(path.suffix in _WEIGHTS or path.parent.name == "blobs" for path in large)


def _directories_of(files: Iterable[Path]) -> set[Path]:
    return {directory for parent in {file.parent for file in files} for directory in (parent, *parent.parents)}


def new_directories(repository: Path) -> list[str]:
    """Return the untracked directories that are left out for the new code in them, with any data beside it."""
    return [name for name, is_new in _others(repository) if is_new and name.endswith("/")]


def _others(repository: Path) -> list[tuple[str, bool]]:
    """Return the outermost untracked names, each with whether it is or holds new code. A directory's ends in `/`."""
    new_work = {path for name in new_code(repository) for path in (Path(name), *Path(name).parents)}
    names = git_names(repository, "ls-files", "-z", "--others", "--directory")
    return [(name, Path(name) in new_work) for name in names]


def _outermost(repository: Path) -> Iterator[Path]:
    """Yield the untracked files and directories, also of submodules. New code is left out, with its new directory."""
    for name, is_new in _others(repository):
        if not is_new and Path(name).name not in _NEVER_SHARED:
            yield repository / name
    for submodule in submodules_of(repository):
        if (repository / submodule / ".git").exists():
            yield from _outermost(repository / submodule)


def _walk(start: Path, *, is_whole: bool = False) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a path and what is below it, parents first. Only a whole walk enters caches and installed packages."""
    pending = [start]
    while pending:
        with contextlib.suppress(OSError):
            status = (path := pending.pop()).lstat()
            yield path, status
            if stat.S_ISDIR(status.st_mode) and (is_whole or not holds_packages(path)):
                pending += [child for child in path.iterdir() if is_whole or child.name not in _NEVER_SHARED]
