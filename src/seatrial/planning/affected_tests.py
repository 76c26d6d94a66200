"""Find the test files whose own code a change alters: the test-side modules that they import, and pytest's set-up.

The product's source is not followed, since `paths` decide about that.
"""

import functools
import itertools
import os
import posixpath
import re
import sys
from collections import defaultdict
from pathlib import Path

from seatrial.core.git import git
from seatrial.core.records.plan import CommandCheck
from seatrial.planning.changed_paths import ChangedPaths, parents
from seatrial.planning.pytest_settings import CONFIG_FILES, OWN_FILES, PytestSettings, settings_in
from seatrial.planning.source_files import source_files

_TEST_DIRECTORY = re.compile(r"(?:.*[_-])?(?:unit)?test(?:s|ing)?(?:[_-].*)?|e2e", re.IGNORECASE)
_TEST_MODULE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
# Text is searched in place of a syntax tree, which is faster and also reads a file that is broken.
_IMPORT = re.compile(
    r"(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*((?(1)\((?:[^)#]|#.*\n)*\)|(?!))|[ \t*](?:.*\\\n)*[^;\n]*)"
)
_LOADED = re.compile(
    r"(?:import_module|importorskip|__import__)\(\s*\S+|pytest_plugins\b[^=\n]*=\s*(?:[\[(][^\])]*|.*)"
)
_QUOTED = re.compile(r"""["']([\w.]+)["']""")


def affected_tests(
    root: Path, depth: int, base: str | None, changed: ChangedPaths, checks: list[CommandCheck]
) -> set[str]:
    """Return the ids of the affected checks. `root` lies `depth` directories below the top of its repository."""
    side = _TestSide(root, depth, changed, {check.file for check in checks})
    reached = side.reached()
    has_other_settings = functools.cache(lambda file: file in changed and _has_other_settings(root, base, file))

    @functools.cache
    def loads_changed_plugin(directory: str) -> bool:
        plugins = PytestSettings.of(root / directory).options("-p")
        return any(not reached.isdisjoint(side.resolve(plugin, directory)) for plugin in plugins)

    @functools.cache
    def is_set_up_anew(directory: str) -> bool:
        return any(
            not reached.isdisjoint((_joined(one, "conftest.py"), _joined(one, "__init__.py")))
            or any(has_other_settings(_joined(one, name)) for name in CONFIG_FILES)
            or loads_changed_plugin(one)
            for one in side.upwards(directory)
        )

    def is_affected(check: CommandCheck) -> bool:
        if check.file in reached:
            return True
        if is_set_up_anew(posixpath.dirname(check.file)):
            # A script may call `pytest.main`.
            return "pytest" in check.argv or "pytest" in _read(root / check.file)
        options = dict.fromkeys(itertools.pairwise(check.argv) if "pytest" in check.argv else ())
        return any(
            (flag in ("-c", "--config-file") and _joined(check.cwd, value) in changed)
            or (flag == "-p" and not reached.isdisjoint(side.resolve(value, check.cwd)))
            for flag, value in options
        )

    return {check.id for check in checks if is_affected(check)}


class _TestSide:
    """The Python files that belong to the tests, including those that the change deletes."""

    def __init__(self, root: Path, depth: int, changed: ChangedPaths, tests: set[str]) -> None:
        self._root, self._changed = root, changed
        self._above = ["", *("/".join([".."] * count) for count in range(1, depth + 1))]
        self.upwards, self.resolve = functools.cache(self._upwards), functools.cache(self._resolve)
        directories = {posixpath.dirname(name) for test in tests for name in changed.names_of(test)}
        homes = set(map(self._home, directories))

        def is_test_side(file: str) -> bool:
            directory, name = posixpath.split(file)
            is_at_home = directory in homes or any(one in homes for one in parents(file) if one not in self._above)
            return bool(is_at_home or _TEST_MODULE.fullmatch(name) or _test_directory(directory))

        outside = {one for one in homes if one.startswith("..") and not one.startswith(f"{self._above[-1]}/..")}
        files = [_joined(one, file) for one in ("", *outside) for file in source_files(root / one)]
        # A submodule that is not checked out has no files to list.
        files += [*changed.files, *(f"{directory}/__init__.py" for directory in changed.directories)]
        conftests = (_joined(one, "conftest.py") for directory in directories for one in self.upwards(directory))
        self._files = {file for file in files if file.endswith(".py") and is_test_side(file)} | tests
        self._files.update(file for file in conftests if os.path.lexists(root / file))

    def reached(self) -> set[str]:
        """Return the changed files, and those that import one, however indirectly."""
        found = {file for file in self._files if file in self._changed}
        importers = defaultdict(list)
        for file in self._files - found if found else ():
            directories = {posixpath.dirname(name) for name in self._changed.names_of(file)}
            for name, directory in itertools.product(_imports(_read(self._root / file)), directories):
                for module in self.resolve(name, directory):
                    importers[module].append(file)
        pending = list(found)
        while pending:
            new = set(importers[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def _resolve(self, name: str, directory: str) -> list[str]:
        """Return the files that an import in a directory may load: the module and its packages."""
        parts = name.lstrip(".").split(".")
        level, paths = len(name) - len(name.lstrip(".")), ["/".join(parts[: end + 1]) for end in range(len(parts))]
        starts = [_joined(directory, "../" * (level - 1))] if level else self.upwards(directory)
        named = (_joined(start, path + end) for start in starts for path in paths for end in (".py", "/__init__.py"))
        found = [file for file in named if file in self._files]
        if level:
            return [*found, _joined(starts[0], "__init__.py")]
        # Any other directory may have been put on `sys.path`.
        is_placed = found or parts[0] in sys.stdlib_module_names
        return found if is_placed else [file for path in paths for file in self._by_ending.get(path, ())]

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in self._files:
            parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
            for start in range(len(parts)):
                found["/".join(parts[start:])].append(file)
        return found

    def _upwards(self, directory: str) -> list[str]:
        """Return a directory and those around it, up to the top of the repository."""
        own = [one for one in reversed(parents(f"{directory}/_")) if one not in self._above]
        return [*own, *self._above[directory.split("/").count("..") :]]

    def _home(self, directory: str) -> str:
        """Return the directory that holds the helpers of the tests in one."""
        around = (one for one in parents(f"{directory}/_") if one not in self._above)
        with_conftest = (one for one in around if os.path.lexists(self._root / one / "conftest.py"))
        return _test_directory(directory) or next(with_conftest, directory)


@functools.cache
def _test_directory(directory: str) -> str | None:
    return next((one for one in parents(f"{directory}/_") if _TEST_DIRECTORY.fullmatch(posixpath.basename(one))), None)


def _imports(text: str) -> set[str]:
    """Return the dotted names that a module imports. Those after `from` may be modules too."""
    found = {name for call in _LOADED.findall(text) for name in _QUOTED.findall(call)}
    for module, listed in _IMPORT.findall(text):
        names = re.findall(r"(?:^|,)[\s(\\]*([\w.]+|\*)", re.sub(r"#.*", "", listed))
        found.update(f"{module}.{name}" if module.strip(".") else module + name for name in names)
    return found


def _has_other_settings(root: Path, base: str | None, file: str) -> bool:
    """Whether pytest reads something else in a changed file than at the base. In doubt, it does."""
    if (name := posixpath.basename(file)) in OWN_FILES or not (root / file).is_file():
        return True
    # Without the old text, only a file that has no settings for pytest is taken to be unchanged.
    old = git(root, "show", f"{base}:./{file}") if base else None
    try:
        return settings_in(name, _read(root / file)) != settings_in(name, (old or b"").decode(errors="replace"))
    except ValueError:
        return True


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _joined(directory: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(directory, path))
