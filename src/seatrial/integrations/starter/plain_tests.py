"""Find the test files of a repository without registration calls, and the globs that take them."""

import ast
import contextlib
import functools
import glob
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seatrial.integrations.starter.left_out import ignore_lists, is_deselected, is_ignored, may_define_a_test
from seatrial.planning.changed_paths import parents
from seatrial.planning.pytest_settings import PytestSettings
from seatrial.planning.source_files import source_files
from seatrial.planning.suites.discovery import RegistrationError, matching_files, parse_source

_VENDORED = ("third_party", "third-party", "thirdparty", "3rdparty", "vendor", "vendored", "_vendor")
_NEEDS_PYTEST = re.compile(rb"pytest|^(async )?def test|^class Test\w*:|^from \.", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class PlainTests:
    files: list[str]
    globs: list[str]
    exclude: list[str]
    run_with: str
    # The reason for each file or directory of the source whose test files are not among `files`.
    left_out: dict[str, str]


def find_tests(root: Path) -> PlainTests:
    """Return the files that pytest would collect, except those of other projects and those without a test."""
    settings = PytestSettings.of(root)
    written = settings.words("testpaths")
    paths = (path for one in written for path in glob.glob(one, root_dir=root, recursive=True))  # noqa: PTH207
    starts = sorted(set(map(posixpath.normpath, paths))) or ["."]
    named = (file for file in source_files(root) if settings.is_test_file(file) or file in starts)
    lists_in = functools.cache(lambda directory: ignore_lists(root / directory / "conftest.py"))
    reasons = functools.partial(_reasons, root, starts, settings, lists_in)
    passed_over = {file: next(reasons(file), None) for file in named if file.endswith(".py")}
    sources = {file: (root / file).read_bytes() for file, reason in passed_over.items() if reason is None}
    is_script = all(b"__main__" in source and not _NEEDS_PYTEST.search(source) for source in sources.values())
    files = [file for file, source in sources.items() if is_script or _may_hold_tests(source, settings)]
    left_out = dict(filter(None, passed_over.values())) | dict.fromkeys(sources.keys() - files, "it has no test")
    globs = _globs(root, files, starts, settings)
    # Each file that the globs take too many is excluded with the largest directory that has no wanted one.
    wanted = {path for file in files for path in down_to(file)}
    others = set(matching_files(root, globs)) - wanted
    tops = {next(path for path in down_to(file) if path not in wanted) for file in others}
    exclude = [glob.escape(path) + ("" if path in others else "/**") for path in sorted(tops)]
    run_with = "script" if is_script else "pytest"
    return PlainTests(files=files, globs=globs, exclude=exclude, run_with=run_with, left_out=left_out)


def is_vendored(root: Path, directory: str) -> bool:
    return posixpath.basename(directory) in _VENDORED or (root / directory / ".git").exists()


def _reasons(
    root: Path, starts: list[str], settings: PytestSettings, lists_in: Callable[[str], dict[str, list[str]]], file: str
) -> Iterator[tuple[str, str]]:
    """Yield each path on the way to a file at which it is left out, with the reason."""
    for path in down_to(file):
        if any(Path(start).is_relative_to(path) for start in starts):
            continue
        if not any(Path(path).is_relative_to(start) for start in starts):
            yield path, "it is not in pytest's `testpaths`"
        if is_vendored(root, path):
            yield path, "it holds other projects' code"
        if settings.passes_over(path, is_directory=path != file):
            yield path, "pytest passes over it"
        if is_ignored(path, {directory: lists_in(directory) for directory in ("", *parents(path))}):
            yield path, "a conftest.py ignores it"
    names = (*settings.words("python_functions"), *settings.words("python_classes"))
    # Tests with other names are not recognised. Of several expressions, pytest takes the last.
    chosen = settings.options("-m") if all(name.startswith(("test", "Test")) for name in names) else []
    if chosen and is_deselected((root / file).read_bytes(), chosen[-1]):
        yield file, "the `-m` in pytest's `addopts` deselects its tests"


def _may_hold_tests(source: bytes, settings: PytestSettings) -> bool:
    """False for a helper that is only named like a test file. Tests may be imported, made, or named otherwise."""
    if {"python_functions", "python_classes"}.isdisjoint(settings.values):
        with contextlib.suppress(RegistrationError):
            return any(map(may_define_a_test, ast.walk(parse_source(source))))
    return True


def _globs(root: Path, files: list[str], starts: list[str], settings: PytestSettings) -> list[str]:
    """Return globs that take the files, and later ones beside them. None searches the top, where environments lie."""
    tops = {file.partition("/")[0] for file in files} if "." in starts else starts
    places = ["", *(f"{glob.escape(top)}/**/" for top in sorted(tops) if (root / top).is_dir())]
    globs, missed = [], set(files)
    for pattern in (place + name for place in places for name in settings.words("python_files")):
        if not missed.isdisjoint(matched := matching_files(root, [pattern])):
            globs.append(pattern)
            missed.difference_update(matched)
    return [*globs, *sorted(missed)]


def down_to(file: str) -> list[str]:
    """Return a file's directories from the top down, and then the file."""
    return [*parents(file), file]
