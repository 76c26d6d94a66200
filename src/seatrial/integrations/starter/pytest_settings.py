"""Read the settings by which pytest chooses test files."""

import configparser
import contextlib
import fnmatch
import itertools
import posixpath
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.core.errors import UsageError
from seatrial.core.textfiles import read_text

# The files and their sections, in the order in which pytest looks for them.
_PLACES = (
    *((name, "pytest") for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")),
    ("pyproject.toml", "tool.pytest.ini_options"),
    ("pyproject.toml", "tool.pytest"),
    ("tox.ini", "pytest"),
    ("setup.cfg", "tool:pytest"),
)
_DEFAULTS = {
    "python_files": "test_*.py *_test.py",
    "norecursedirs": "*.egg .* _darcs build CVS dist node_modules venv {arch}",
}


@dataclass(frozen=True)
class PytestSettings:
    values: dict[str, Any]

    @classmethod
    def of(cls, root: Path) -> "PytestSettings":
        return cls(_DEFAULTS | next(_sections(root), {}))

    def words(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        with contextlib.suppress(ValueError):
            return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value))
        return []

    def is_test_file(self, path: str) -> bool:
        return path.endswith(".py") and _matches(path, self.words("python_files"))

    def passes_over(self, path: str, *, is_directory: bool) -> bool:
        """Whether pytest leaves out a file or a directory that it comes across."""
        words = [part for word in self.words("addopts") for part in word.split("=", 1)]
        ignored = (value for flag, value in itertools.pairwise(words) if flag in ("--ignore", "--ignore-glob"))
        if any(fnmatch.fnmatchcase(path, posixpath.normpath(value)) for value in ignored):
            return True
        return is_directory and _matches(path, self.words("norecursedirs"))


def _matches(path: str, patterns: list[str]) -> bool:
    """Whether a pattern matches the path's last name or, if the pattern has a slash, the path's end."""
    return any(
        fnmatch.fnmatchcase(f"/{path}", f"*/{one}")
        if "/" in one
        else fnmatch.fnmatchcase(posixpath.basename(path), one)
        for one in patterns
    )


def _sections(root: Path) -> Iterator[dict[str, Any]]:
    for name, section in _PLACES:
        # A file that is missing, cannot be read or lacks the section gives no settings.
        with contextlib.suppress(UsageError, configparser.Error, ValueError, KeyError, TypeError):
            text = read_text(root / name)
            if name.endswith(".toml"):
                table = tomllib.loads(text)
                for key in section.split("."):
                    table = table[key]
                yield dict(table)
            else:
                parser = configparser.ConfigParser(interpolation=None, strict=False)
                parser.read_string(text)
                yield dict(parser[section])
