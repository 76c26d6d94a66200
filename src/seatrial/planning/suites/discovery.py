"""Find a repository's test files, and read their `register_*_ci` calls in the dialects of SGLang and Miles.

The calls are read from syntax trees, so no test file is imported.
"""

import ast
import fnmatch
import glob
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from seatrial.core.errors import UsageError
from seatrial.core.installed import may_hold_source
from seatrial.core.records.base import Record

Dialect = Literal["sglang", "miles"]

_CALL = re.compile(r"register_([a-z0-9]+)_ci")
MENTIONS_CALL = re.compile(_CALL.pattern.encode())
_POSITIONAL = ("est_time", "suite", "nightly", "disabled")
_DIALECT_OF: dict[str, Dialect] = {
    "sglang.test.ci.ci_register": "sglang",
    "tests.ci.ci_register": "miles",
    "amd": "sglang",
    "rocm": "miles",
}
_UNKNOWN = object()
_SGLANG_DIRS = ("test/registered", "registered")
_MILES_DIRS = ("tests/fast/", "tests/fast-gpu/", "tests/e2e/", "tests/ci/")
_MILES_IMPLICIT_DIR = "tests/fast/"
_NEVER_TESTS = ("conftest.py", "__init__.py")


class Registration(Record, frozen=True, kw_only=True):
    file: str
    backend: str
    suite: str
    est_time: float
    nightly: bool = False
    labels: list[str] = []
    disabled: str | None = None
    dialect: Dialect
    # None for the entry that Miles gives an unregistered file.
    line: int | None = None


class RegistrationError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def parse_source(source: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        raise RegistrationError(error.lineno or 1, f"not valid Python: {error.msg}. Correct the file.") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise RegistrationError(1, f"not valid Python: {error}. Save it as UTF-8 source.") from error


def read_registrations(source: bytes, file: str, dialect: Dialect | None) -> list[Registration]:
    """Return the registration calls among a file's top-level statements. `dialect` is the repository's, if known."""
    tree = parse_source(source)
    imported = (node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom))
    dialect = next((_DIALECT_OF[module] for module in imported if module in _DIALECT_OF), dialect)
    calls = [node.value for node in tree.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    return [
        _registration(call, file, match[1], dialect)
        for call in calls
        if (match := _CALL.fullmatch(_name_of(call.func)))
    ]


def _name_of(function: ast.expr) -> str:
    """Return the name of a called function, written either plainly or as `seatrial.NAME`."""
    if isinstance(function, ast.Attribute) and isinstance(function.value, ast.Name) and function.value.id == "seatrial":
        return function.attr
    return function.id if isinstance(function, ast.Name) else ""


def _registration(call: ast.Call, file: str, backend: str, dialect: Dialect | None) -> Registration:
    arguments = _arguments(call)

    def read(name: str, kinds: Any, expected: str, default: Any = None) -> Any:
        value = _literal(arguments[name]) if name in arguments else None
        if value is not None and not (isinstance(value, kinds) and (kinds is bool or not isinstance(value, bool))):
            raise RegistrationError(call.lineno, f"`{name}` must be {expected}, written out in the call.")
        return default if value is None else value

    est_time = read("est_time", int | float, "a number of seconds")
    if est_time is None or not 0 <= est_time < math.inf:
        raise RegistrationError(call.lineno, "`est_time` is needed: the seconds that the file takes.")
    suite, stage, runner = (read(name, str, "a string") for name in ("suite", "stage", "runner_config"))
    if bool(suite) == bool(stage) or bool(stage) != bool(runner):
        raise RegistrationError(call.lineno, "give either `suite`, or both `stage` and `runner_config`.")
    labels = read("labels", list | tuple | set, "a list of strings", [])
    if not all(isinstance(label, str) for label in labels):
        raise RegistrationError(call.lineno, "`labels` must be a list of strings, written out in the call.")
    return Registration(
        file=file,
        backend=backend,
        suite=suite or f"{stage}-test-{runner}",
        est_time=float(min(est_time, 10**9)),
        nightly=read("nightly", bool, "True or False", False),
        labels=sorted(labels) if isinstance(labels, set) else list(labels),
        disabled=_disabled_reason(arguments.get("disabled")),
        dialect=dialect or _DIALECT_OF.get(backend) or ("miles" if "labels" in arguments else "sglang"),
        line=call.lineno,
    )


def _arguments(call: ast.Call) -> dict[str, ast.expr]:
    if any(isinstance(node, ast.Starred) for node in call.args) or any(word.arg is None for word in call.keywords):
        raise RegistrationError(call.lineno, "* and ** could hide `disabled`. Write each argument out.")
    if len(call.args) > len(_POSITIONAL):
        raise RegistrationError(call.lineno, f"too many arguments: name all after {', '.join(_POSITIONAL)}.")
    arguments = dict(zip(_POSITIONAL, call.args, strict=False))
    for keyword in call.keywords:
        if keyword.arg in arguments:
            raise RegistrationError(call.lineno, f"`{keyword.arg}` is given twice. Keep one.")
        arguments[str(keyword.arg)] = keyword.value
    return arguments


def _literal(node: ast.expr) -> object:
    try:
        # An escape such as \ud800 gives a text that cannot be stored.
        "".join(str(one.value) for one in ast.walk(node) if isinstance(one, ast.Constant)).encode()
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, OverflowError):
        return _UNKNOWN


def _disabled_reason(node: ast.expr | None) -> str | None:
    """Return the reason in a `disabled` argument. An empty reason or a computed one disables the file too."""
    if node is None or (value := _literal(node)) is None or value is False:
        return None
    if value is _UNKNOWN:
        return f"disabled={ast.unparse(node)} is not a literal, so it counts as disabled"
    return value if isinstance(value, str) else f"disabled={value!r}"


def matching_files(root: Path, patterns: Iterable[str]) -> list[str]:
    """Return the files that globs match, relative to `root`. A name with brackets also matches itself."""
    found: set[str] = set()
    for pattern in patterns:
        names = [pattern] if (root / pattern).is_file() else glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        found.update(os.path.relpath(root / name, root) for name in names if (root / name).is_file())
    return sorted(found)


def matches_any(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(file, os.path.normpath(p).replace("**/", "*")) for p in patterns)


def collect(root: Path) -> list[Registration]:
    """Return every registration under `root`. One error names all unreadable and unregistered files."""
    if not root.is_dir():
        raise UsageError(f"{root}: not a directory. Name the repository that holds the tests.")
    found: list[Registration] = []
    errors = []
    for file, dialect, must_register in _files_to_read(root):
        try:
            found += _registrations_in(root, file, dialect, must_register)
        except RegistrationError as error:
            errors.append(f"{root / file}:{error.line}: {error}")
        except OSError as error:
            errors.append(f"{root / file}: cannot be read: {error.strerror}.")
    if errors:
        raise UsageError("\n".join(errors))
    return found


def has_registrations(root: Path) -> bool:
    """Return whether any file that `collect` reads mentions a registration call."""
    files = (root / file for file, _, _ in _files_to_read(root))
    return any(file.is_file() and MENTIONS_CALL.search(file.read_bytes()) for file in files)


def _registrations_in(root: Path, file: str, dialect: Dialect | None, must_register: bool) -> list[Registration]:
    source = (root / file).read_bytes()
    # Windows editors save UTF-16, which hides the call from a byte search; parsing then names the file.
    mentions_call = MENTIONS_CALL.search(source.replace(b"\0", b""))
    found = read_registrations(source, file, dialect) if mentions_call else []
    if not found and dialect == "miles" and file.startswith(_MILES_IMPLICIT_DIR):
        return [Registration(file=file, backend="cpu", suite="stage-a-cpu", est_time=1.0, dialect=dialect)]
    if not found and must_register:
        raise RegistrationError(1, "no top-level register_*_ci call, so this file would never run. Add one.")
    return found


def _files_to_read(root: Path) -> Iterator[tuple[str, Dialect | None, bool]]:
    """Yield each file with the dialect of its layout, and whether that layout requires a registration."""
    sglang_dir = next((directory for directory in _SGLANG_DIRS if (root / directory).is_dir()), None)
    if sglang_dir:
        yield from ((file, "sglang", Path(file).name != "utils.py") for file in _python_files(root, sglang_dir))
    if _is_miles(root):
        tests = (
            file for file in _python_files(root, "tests" if sglang_dir else ".") if Path(file).name.startswith("test_")
        )
        yield from ((file, "miles", file.startswith(_MILES_DIRS)) for file in tests)
    elif not sglang_dir:
        yield from ((file, None, False) for file in _python_files(root, "."))


def _is_miles(root: Path) -> bool:
    """Return whether a repository has Miles' layout. A `tests/e2e` counts only if files there are registered."""
    if any((root / path).exists() for path in ("tests/ci/ci_register.py", "tests/fast", "tests/fast-gpu")):
        return True
    files = (root / file for directory in _MILES_DIRS for file in _python_files(root, directory))
    return any(file.is_file() and MENTIONS_CALL.search(file.read_bytes()) for file in files)


def _python_files(root: Path, directory: str) -> list[str]:
    found = []
    for parent, directories, files in os.walk(root / directory):
        directories[:] = [name for name in directories if may_hold_source(Path(parent, name))]
        relative = Path(os.path.relpath(parent, root))
        found += [str(relative / name) for name in files if name.endswith(".py") and name not in _NEVER_TESTS]
    return sorted(found)
