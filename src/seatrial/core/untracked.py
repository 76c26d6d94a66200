"""Give a checkout of another commit the files that git does not track, such as models and virtual environments."""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from seatrial.core.git import git

# Files are copied, smallest first, so that the checkout's tests cannot change the user's. The rest are linked.
_MAX_COPIED_BYTES = 1 << 30
_LARGE_FILE = 64 << 20
_MAX_ENTRIES = 20_000
_NEVER_SHARED = (".seatrial", "__pycache__", ".pytest_cache")

IsOutput = Callable[[Path, os.stat_result], bool]


@dataclass(frozen=True)
class Untracked:
    """What a checkout shares with the user's repository, by paths from its top."""

    directories: list[str] = field(default_factory=list)
    # Each file's size and modification time.
    files: dict[str, list[int]] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)


def new_code(repository: Path) -> list[str]:
    """Return the Python files that git neither tracks nor ignores. They are part of a local change."""
    return _listed(repository, "--others", "--exclude-standard", "--exclude=site-packages", "--", "*.py")


def as_links(repository: Path) -> Untracked:
    """Return what to share with a checkout that is only read."""
    return Untracked(links=[str(path.relative_to(repository)) for path in _outermost(repository)])


def as_copies(repository: Path, is_output: IsOutput) -> Untracked:
    """Return what to share with a checkout in which commands run. It makes its own outputs."""
    found = Untracked()
    for outermost in _outermost(repository):
        entries = dict(islice(_walk(outermost), _MAX_ENTRIES + 1))
        if len(entries) > _MAX_ENTRIES:
            found.links.append(str(outermost.relative_to(repository)))
            continue
        # A run may have downloaded a model, which is of no use without its small files.
        is_download = any(status.st_size > _LARGE_FILE for status in entries.values())
        for path, status in entries.items():
            name = str(path.relative_to(repository))
            if not stat.S_ISREG(status.st_mode):
                is_entered = stat.S_ISDIR(status.st_mode) and not _is_environment(path)
                (found.directories if is_entered else found.links).append(name)
            elif is_download or not is_output(path, status):
                found.files[name] = [status.st_size, status.st_mtime_ns]
    return found


def share(untracked: Untracked, repository: Path, checkout: Path) -> None:
    """Put the files into a checkout, except those that it has, and those that were written since they were listed."""

    @functools.cache
    def is_own(directory: Path) -> bool:
        return directory.is_dir() and directory.resolve().is_relative_to(checkout.resolve())

    def vacant(names: list[str]) -> Iterator[tuple[str, Path, Path]]:
        for name in names:
            if is_own((target := checkout / name).parent) and not os.path.lexists(target):
                yield name, repository / name, target

    for _, _, target in vacant(untracked.directories):
        target.mkdir()
    room = _MAX_COPIED_BYTES
    for name, source, target in vacant(sorted(untracked.files, key=untracked.files.__getitem__)):
        with contextlib.suppress(OSError):
            status = source.stat()
            if [status.st_size, status.st_mtime_ns] != untracked.files[name]:
                continue
            if (room := room - status.st_size) >= 0 and status.st_size <= _LARGE_FILE:
                shutil.copy2(source, target)
            else:
                target.symlink_to(source)
    for _, source, target in vacant(untracked.links):
        real = Path(os.path.realpath(source))
        leads_within = source.is_symlink() and real.is_relative_to(repository)
        target.symlink_to(os.path.relpath(real, source.parent) if leads_within else source)


def _outermost(repository: Path) -> Iterator[Path]:
    """Yield the untracked files and directories, also of submodules. New code is left out, with its new directory."""
    new_work = {path for name in new_code(repository) for path in (Path(name), *Path(name).parents)}
    for name in map(Path, _listed(repository, "--others", "--directory")):
        if name.name not in _NEVER_SHARED and (name not in new_work or _is_environment(repository / name)):
            yield repository / name
    for entry in _listed(repository, "--stage"):
        if entry.startswith("160000") and ((submodule := repository / entry.partition("\t")[2]) / ".git").exists():
            yield from _outermost(submodule)


def _walk(start: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a path and all that is below it, parents first."""
    pending = [start]
    while pending:
        with contextlib.suppress(OSError):
            status = (path := pending.pop()).lstat()
            yield path, status
            if stat.S_ISDIR(status.st_mode) and not _is_environment(path):
                pending += [child for child in path.iterdir() if child.name not in _NEVER_SHARED]


def _is_environment(path: Path) -> bool:
    """Whether a directory is a virtual environment, which works only at its own path."""
    return any(os.path.lexists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def _listed(repository: Path, *flags: str) -> list[str]:
    return [os.fsdecode(name) for name in (git(repository, "ls-files", "-z", *flags) or b"").split(b"\0") if name]
