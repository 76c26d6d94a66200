"""List a checkout's source, without what git ignores, virtual environments and caches."""

import functools
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from seatrial.core.git import git_names
from seatrial.core.installed import holds_packages
from seatrial.core.new_code import new_code
from seatrial.planning.inputs import is_file

_PROJECT_FILES = ("pyproject.toml", "setup.py")
_NEVER_SOURCE = (".git", ".seatrial", "__pycache__")


def source_files(root: Path) -> list[str]:
    """Return the source files under a directory, with those of its submodules, relative to it."""

    @functools.cache
    def is_source(path: str) -> bool:
        parent, name = posixpath.split(path)
        return not path or (name.isprintable() and is_source(parent) and not _is_left_out(root / path))

    names = set(filter(is_source, _listed(root)))
    files = {name for name in names if is_file(root / name)}
    # A link to a directory shows only what is source under its own name too.
    targets = {link: os.path.relpath(os.path.realpath(root / link), root.resolve()) for link in names - files}
    linked = (link + file[len(to) :] for link, to in targets.items() for file in files if file.startswith(f"{to}/"))
    return sorted({*files, *linked})


def is_project(directory: Path) -> bool:
    """Return whether pip can install a directory."""
    return any(is_file(directory / name) for name in _PROJECT_FILES)


def _listed(directory: Path) -> Iterator[str]:
    # Git lists nothing in a directory that it ignores as a whole, which was then asked for by name.
    for name in _known_to_git(directory) or _walk(directory):
        if (path := directory / name).is_dir() and not path.is_symlink():
            yield from (posixpath.join(name, own) for own in _listed(path))
        else:
            yield name


def _known_to_git(directory: Path) -> list[str]:
    if not any((one / ".git").exists() for one in (directory.resolve(), *directory.resolve().parents)):
        return []
    tracked = git_names(directory, "ls-files", "-z")
    others = ("ls-files", "-z", "--others", "--exclude-standard")
    new = new_code(directory, only_below=True) if tracked else git_names(directory, *others)
    return [name for name in (*tracked, *new) if name != "./"]


def _walk(directory: Path) -> Iterator[str]:
    for parent, directories, files in os.walk(directory):
        directories[:] = [name for name in directories if not _is_left_out(Path(parent, name))]
        links = [name for name in directories if Path(parent, name).is_symlink()]
        yield from (os.path.relpath(Path(parent, name), directory) for name in (*files, *links))


def _is_left_out(path: Path) -> bool:
    return path.name in _NEVER_SOURCE or holds_packages(path) or is_file(path / "CACHEDIR.TAG")
