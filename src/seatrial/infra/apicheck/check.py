"""The entry point: check source files against packages, and return a report."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seatrial.core.errors import UsageError, closest
from seatrial.core.installed import may_hold_source
from seatrial.core.records.base import Record
from seatrial.infra.apicheck.modules import ModuleFinder
from seatrial.infra.apicheck.resolver import Resolver
from seatrial.infra.apicheck.syntax import Guard, UnreadableError, module_scope, parse
from seatrial.infra.apicheck.uses import ApiFinding, SourceWalker, UseChecker


class UnparsedFile(Record, frozen=True, kw_only=True):
    file: str
    reason: str
    may_use: bool = False  # Its text names a checked package, so a use may have gone unchecked.


class ApiReport(Record, frozen=True, kw_only=True):
    findings: list[ApiFinding]
    files: int = 0
    imports: int = 0
    calls: int = 0  # Calls that were compared with a signature.
    guarded: int = 0  # Imports that were skipped, and are not among `imports`.
    unparsed: list[UnparsedFile] = []
    unparsed_modules: list[str] = []  # Modules of the packages in which every name is assumed to exist.


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Run the collector less often. It would scan the millions of objects in syntax trees again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 5, 10)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_garbage_collection()
def check_api(sources: list[Path], packages: list[str], search_path: list[Path], *, relative_to: Path) -> ApiReport:
    """Check files or directories. Raise UsageError if they hold no Python, or if a package is not on the path."""
    files = python_files(sources)
    finder = ModuleFinder(search_path)
    for package in packages:
        _require(package, finder)
    resolver = Resolver(finder, packages)
    checker = UseChecker(resolver)
    top_level = [package.partition(".")[0] for package in packages]
    unparsed = []
    for path in files:
        checker.file = os.fsencode(os.path.relpath(path, relative_to)).decode(errors="replace")
        try:
            tree, text = parse(path)
            name = _module_name(path, finder)
            if resolver.is_checked(name) or any(package in text for package in top_level):
                scope = module_scope(tree, text, name, path, is_source=True)
                SourceWalker(checker, tree).block(tree.body, scope, Guard.NONE)
                resolver.forget_source()
        except (UnreadableError, RecursionError) as error:
            reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
            unparsed.append(UnparsedFile(file=checker.file, reason=reason, may_use=_may_use(path, top_level)))
    return ApiReport(
        findings=checker.findings(),
        files=len(files) - len(unparsed),
        imports=checker.imports,
        calls=checker.calls,
        guarded=checker.guarded,
        unparsed=unparsed,
        unparsed_modules=resolver.unparsed_modules(),
    )


def python_files(sources: Sequence[Path]) -> list[Path]:
    """Return the Python files under some paths, except those in hidden directories and virtual environments."""
    files = set(filter(Path.is_file, sources))
    for source in sources:
        if not source.exists():
            raise UsageError(f"{source}: no such file or directory. Name the source code to check.")
        for directory, children, names in os.walk(source):
            children[:] = [name for name in children if may_hold_source(Path(directory, name))]
            paths = (Path(directory, name) for name in names if name.endswith(".py") and not name.startswith("."))
            files.update(filter(Path.is_file, paths))
    if not files:
        raise UsageError(f"{', '.join(map(str, sources))}: no Python file is there. Name the source code to check.")
    return sorted(files)


def _require(package: str, finder: ModuleFinder) -> None:
    if not any(files.source or files.stub or files.compiled for _, files in finder.walk(package)):
        near = closest(package, set(finder.children(package.rpartition(".")[0])) - {package})
        advice = f"Did you mean '{near}'?" if near else "Give its import name, and the directory that holds it."
        raise UsageError(f"the package '{package}' is not among those to check against. {advice}")


def _may_use(path: Path, packages: list[str]) -> bool:
    """Return True if a file that cannot be parsed names one of the packages, or cannot even be read."""
    try:
        content = path.read_bytes().replace(b"\0", b"")  # This makes UTF-16 searchable.
    except OSError:
        return True
    return any(package.encode() in content for package in packages)


def _module_name(path: Path, finder: ModuleFinder) -> str:
    """Return a file's module name, which relative imports need, or an empty string if it is not on the search path."""
    parts = (path.absolute().parent if path.stem == "__init__" else path.absolute().with_suffix("")).parts
    for first in range(1, len(parts)):
        name = ".".join(parts[first:])
        files = finder.find(name)
        if files and files.source and files.source.is_file() and files.source.samefile(path):
            return name
    return ""
