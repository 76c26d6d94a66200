"""Tell which untracked files are part of a local change."""

import functools
from pathlib import Path

from seatrial.core.git import git_names
from seatrial.core.installed import SITE_DIRS, holds_packages

COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".pyx", ".rs")
# Any other untracked file is more likely data or output, such as the log that this very run is writing.
_SUFFIXES = (".py", ".sh", ".toml", ".cfg", *COMPILED_SUFFIXES)


def new_code(directory: Path, *, only_below: bool = False) -> list[str]:
    """Return the repository's code and project files that git neither tracks nor ignores, relative to a directory."""
    flags = ("--others", "--exclude-standard", *(f"--exclude={name}" for name in SITE_DIRS))
    patterns = (f"{'' if only_below else ':/'}*{suffix}" for suffix in _SUFFIXES)
    is_installed = functools.cache(lambda path: path.name not in ("", "..") and holds_packages(directory / path))
    names = git_names(directory, "ls-files", "-z", *flags, "--", *patterns)
    return [name for name in names if not any(map(is_installed, Path(name).parents))]
