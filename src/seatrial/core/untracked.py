"""Give a checkout of another commit the files that git does not track, such as models and virtual environments."""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from seatrial.core.git import git_names, submodules_of
from seatrial.core.installed import holds_packages
from seatrial.core.new_code import new_code

# Files are copied, smallest first, so that the checkout's tests cannot change the user's. The rest are linked.
_MAX_COPIED_BYTES = 1 << 30
_LARGE_FILE = 64 << 20
_MAX_ENTRIES = 50_000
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
        # A directory that holds only outputs is one too, as a test may take it for a sign that its data is there.
        kept = (path for path, status in entries.items() if path not in outputs and not stat.S_ISDIR(status.st_mode))
        outputs |= _directories_of(outputs) - _directories_of(kept)
        for path in entries.keys() - outputs:
            name, status = str(path.relative_to(repository)), entries[path]
            if stat.S_ISREG(status.st_mode):
                found.files[name] = status.st_size
            else:
                is_entered = stat.S_ISDIR(status.st_mode) and not holds_packages(path)
                (found.directories if is_entered else found.links).append(name)
    return found


def _is_download(entries: dict[Path, os.stat_result]) -> bool:
    """Whether a directory holds a model or a data set, which is slow to fetch and needs its small files."""
    large = (path for path, status in entries.items() if status.st_size > _LARGE_FILE)
    return any(path.suffix in _WEIGHTS or path.parent.name == "blobs" for path in large)


def _directories_of(files: Iterable[Path]) -> set[Path]:
    return {directory for parent in {file.parent for file in files} for directory in (parent, *parent.parents)}


def share(untracked: Untracked, repository: Path, checkout: Path) -> None:
    """Put the files into a checkout, except those that it has."""

    @functools.cache
    def is_own(directory: Path) -> bool:
        return directory.is_dir() and directory.resolve().is_relative_to(checkout.resolve())

    def vacant(names: list[str]) -> Iterator[tuple[Path, Path]]:
        for name in names:
            if is_own((target := checkout / name).parent) and not os.path.lexists(target):
                yield repository / name, target

    for _, target in vacant(sorted(untracked.directories)):
        target.mkdir()
    room = _MAX_COPIED_BYTES
    for source, target in vacant(sorted(untracked.files, key=untracked.files.__getitem__)):
        with contextlib.suppress(OSError):
            if (size := source.stat().st_size) <= min(room, _LARGE_FILE):
                room -= size
                shutil.copy2(source, target)
            else:
                target.symlink_to(source)
    for source, target in vacant(untracked.links):
        real = Path(os.path.realpath(source))
        leads_within = source.is_symlink() and real.is_relative_to(repository)
        target.symlink_to(os.path.relpath(real, source.parent) if leads_within else source)


def _outermost(repository: Path) -> Iterator[Path]:
    """Yield the untracked files and directories, also of submodules. New code is left out, with its new directory."""
    new_work = {path for name in new_code(repository) for path in (Path(name), *Path(name).parents)}
    for name in map(Path, git_names(repository, "ls-files", "-z", "--others", "--directory")):
        if name.name not in _NEVER_SHARED and name not in new_work:
            yield repository / name
    for submodule in submodules_of(repository):
        if (repository / submodule / ".git").exists():
            yield from _outermost(repository / submodule)


def _walk(start: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a path and all that is below it, parents first."""
    pending = [start]
    while pending:
        with contextlib.suppress(OSError):
            status = (path := pending.pop()).lstat()
            yield path, status
            if stat.S_ISDIR(status.st_mode) and not holds_packages(path):
                pending += [child for child in path.iterdir() if child.name not in _NEVER_SHARED]
