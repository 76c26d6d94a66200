"""Read a project's settings for pytest."""

import configparser
import contextlib
import fnmatch
import itertools
import posixpath
import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.core.errors import UsageError
from seatrial.core.textfiles import read_text

OWN_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
# The files and their sections, in the order in which pytest looks for them.
CONFIG_FILES = {
    **dict.fromkeys(OWN_FILES, "pytest"),
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
_DEFAULTS = {
    "python_files": "test_*.py *_test.py",
    "norecursedirs": "*.egg .* _darcs build CVS dist node_modules venv {arch}",
}
# Where a value begins in `--ignore=PATH` or `-mEXPRESSION`.
_ATTACHED = re.compile(r"=|(?<=^-[mp])(?=[^=])")


@dataclass(frozen=True)
class PytestSettings:
    values: dict[str, Any]

    @classmethod
    def of(cls, root: Path) -> "PytestSettings":
        for name in CONFIG_FILES:
            # A file that is missing or cannot be read gives no settings.
            with contextlib.suppress(UsageError, ValueError):
                if (found := settings_in(name, read_text(root / name))) is not None:
                    return cls(_DEFAULTS | found)
        return cls(dict(_DEFAULTS))

    def words(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        with contextlib.suppress(ValueError):
            return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value))
        return []

    def options(self, *flags: str) -> list[str]:
        """Return the values that `addopts` gives to some flags."""
        words = [part for word in self.words("addopts") for part in _ATTACHED.split(word, maxsplit=1)]
        return [value for flag, value in itertools.pairwise(words) if flag in flags]

    def is_test_file(self, path: str) -> bool:
        return path.endswith(".py") and _matches(path, self.words("python_files"))

    def passes_over(self, path: str, *, is_directory: bool) -> bool:
        """Whether pytest leaves out a file or a directory that it comes across."""
        ignored = self.options("--ignore", "--ignore-glob")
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


def settings_in(name: str, text: str) -> dict[str, Any] | None:
    """Return pytest's section of one of the `CONFIG_FILES`, if it has one. Raise `ValueError` if it is malformed."""
    try:
        if name.endswith(".toml"):
            table = tomllib.loads(text)
            for key in CONFIG_FILES[name].split("."):
                table = table[key]
            return dict(dict(table).get("ini_options", table))
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text)
        return dict(parser[CONFIG_FILES[name]])
    except (KeyError, TypeError):
        return None
    except configparser.Error as error:
        raise ValueError(str(error)) from error
