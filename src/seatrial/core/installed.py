"""Recognise the directories that hold installed packages, which are never a project's source."""

import os
from pathlib import Path

SITE_DIRS = ("site-packages", "dist-packages")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def is_environment(directory: Path) -> bool:
    """Return whether a directory is a virtual environment or a conda environment."""
    return any(os.path.lexists(directory / mark) for mark in ENVIRONMENT_MARKS)


def holds_packages(directory: Path) -> bool:
    return directory.name in (*SITE_DIRS, "node_modules") or is_environment(directory)


def may_hold_source(directory: Path) -> bool:
    """Return whether a search for Python files should enter a directory."""
    return not (directory.name.startswith((".", "__pycache__")) or holds_packages(directory))
