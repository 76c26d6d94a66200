"""Ask Linux whether any process opens one of some files. Elsewhere, none is seen to."""

import contextlib
import ctypes
import glob
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_IN_OPEN = 0x20
# An event's watch, mask and cookie, and the length of the name that follows.
_EVENT = struct.Struct("iIII")


@contextlib.contextmanager
def noting_opened(root: Path, names: Sequence[str]) -> Iterator[list[str]]:
    """Give a list that afterwards holds those of the files that were opened or imported meanwhile."""
    opened: list[str] = []
    libc = ctypes.CDLL(None)
    if not names or sys.platform != "linux" or (queue := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        yield opened
        return
    with os.fdopen(queue, "rb", buffering=0) as events:
        paths = ((name, path) for name in names for path in _read_for(root / name))
        watched = {libc.inotify_add_watch(queue, os.fsencode(path), _IN_OPEN): name for name, path in paths}
        yield opened
        data, place = events.readall() or b"", 0
    while place < len(data):
        watch, _, _, length = _EVENT.unpack_from(data, place)
        place += _EVENT.size + length
        # An event with a name is about another file of a watched directory.
        if watch > 0 and not length:
            opened.append(watched[watch])


def _read_for(file: Path) -> list[Path]:
    """Return what is opened when a file is used. Python may read only its bytecode, or look for it in vain."""
    if file.suffix != ".py":
        return [file] if file.is_file() else []
    if file.exists():
        return [file, *file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc")]
    return [next(filter(Path.is_dir, file.parents))]
