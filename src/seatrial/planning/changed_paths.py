"""Tell whether a change has altered what a path holds."""

import functools
import os
import posixpath
from pathlib import Path

from seatrial.core.records.selection import Diff

_MAX_LINKS = 40


class ChangedPaths:
    """The paths are relative to `root`, as those of the diff are."""

    def __init__(self, root: Path, diff: Diff) -> None:
        self._root = os.path.realpath(root)
        self.files = set(map(posixpath.normpath, diff.files))
        # Any file in one of these may have changed.
        self.directories = {posixpath.normpath(name) for name in diff.files if name.endswith("/")}
        self._holders = {parent for file in self.files for parent in parents(file)}
        if any(not file.startswith("../") for file in self.files):
            self._holders.add(".")
        self._followed = functools.cache(self._follow)

    def __contains__(self, path: str) -> bool:
        """Whether the path has changed, or a file under it, or what it leads to as a link."""
        for name in self.names_of(path):
            if name in self.files or name in self._holders or not self.directories.isdisjoint(parents(name)):
                return True
        return False

    def names_of(self, path: str) -> list[str]:
        """Return a path, and what it becomes with each link that is followed. The last is its real name."""
        names = [path]
        while len(names) < _MAX_LINKS and (name := self._followed(names[-1])):
            names.append(name)
        return names

    def _follow(self, path: str) -> str | None:
        """Return the path with the first link in it followed, or None if it has none."""
        directory, name = posixpath.split(path)
        if name and directory and (target := self._followed(directory)):
            return posixpath.normpath(f"{target}/{name}")
        if not os.path.islink(whole := posixpath.join(self._root, path)):  # noqa: PTH114
            return None
        return os.path.relpath(Path(whole).parent / Path(whole).readlink(), self._root)


def parents(path: str) -> list[str]:
    """Return the directories that a path names before its last part, outermost first."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
