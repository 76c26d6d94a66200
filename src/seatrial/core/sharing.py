"""Copy the user's untracked files into a checkout of another commit, so that its code cannot change them."""

import contextlib
import fcntl
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from seatrial.core.untracked import Untracked, contents_of

# Files are copied, smallest first, up to this size or a quarter of the free space. The rest are cloned or linked.
_MAX_COPIED_BYTES = 4 << 30
# Linux's request for a copy that shares its blocks, as XFS and Btrfs can make.
_FICLONE = 0x40049409
# The files in which an environment spells out its own path, or that of an editable install.
_NAMES_PATHS = re.compile(r"/(bin/[^/]+|[^/]+\.pth|_+editable[^/]+\.py)$")
_LARGEST_SCRIPT = 1 << 20


def share(untracked: Untracked, repository: Path, checkout: Path) -> None:
    """Put the files into a checkout, except those that it has."""

    @functools.cache
    def is_own(directory: Path) -> bool:
        return directory.is_dir() and directory.resolve().is_relative_to(checkout.resolve())

    def vacant(names: Iterable[str]) -> Iterator[tuple[Path, Path]]:
        for name in names:
            if is_own((target := checkout / name).parent) and not os.path.lexists(target):
                yield repository / name, target

    room = min(_MAX_COPIED_BYTES, shutil.disk_usage(checkout).free // 4)
    installed = contents_of(repository, untracked.installed)
    # Packages come last, as they can be installed again.
    for part in (untracked, installed):
        for _, target in vacant(sorted(part.directories)):
            target.mkdir()
        for source, target in vacant(sorted(part.files, key=part.files.__getitem__)):
            room -= _copy(source, target, room)
        for source, target in vacant(part.links):
            real = Path(os.path.realpath(source))
            leads_within = source.is_symlink() and real.is_relative_to(repository)
            target.symlink_to(os.path.relpath(real, source.parent) if leads_within else source)
    for name, size in installed.files.items():
        if size <= _LARGEST_SCRIPT and _NAMES_PATHS.search(name) and is_own((checkout / name).parent):
            _relocate(checkout / name, repository, checkout)


def _copy(source: Path, target: Path, room: int) -> int:
    """Copy a file, or link it if it cannot be copied. Return how much of the room that took."""
    with contextlib.suppress(OSError):
        if (size := source.stat().st_size) <= room:
            shutil.copy2(source, target)
            return size
        with source.open("rb") as old, target.open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        shutil.copystat(source, target)
        return 0
    target.unlink(missing_ok=True)
    if source.exists():
        target.symlink_to(source)
    return 0


def _relocate(file: Path, repository: Path, checkout: Path) -> None:
    """Make a copied script name the checkout where it named the repository. A `#!` line cannot hold a space."""
    own = os.fsencode(checkout)
    with contextlib.suppress(OSError):
        if not (file.is_symlink() or b" " in own or b"\0" in (text := file.read_bytes())):
            pattern = rb"(?<![\w./-])%s(?![\w.-])" % re.escape(os.fsencode(repository))
            file.write_bytes(re.sub(pattern, lambda _: own, text))
