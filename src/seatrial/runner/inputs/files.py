"""List and snapshot the checkout's files and those of other directories, and remember which ones runs wrote.

A worker uses a snapshot to check that it tests the right source, since a node may have no git.
"""

import contextlib
import fnmatch
import hashlib
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import psutil

from seatrial.core.git import git, git_names
from seatrial.core.installed import ENVIRONMENT_MARKS
from seatrial.core.locations import cache_dir, model_cache_dir, state_dir
from seatrial.core.records.base import Record, digest
from seatrial.core.records.results import FORMAT
from seatrial.core.store import Run, read_record, write_record
from seatrial.core.textfiles import write_atomically
from seatrial.core.units import and_more

_DIRECTORY = "source"
# This file exists once a job has started, and names the changed files that were tolerated.
_BEGUN = "begun"
# The time of this file says until when jobs may have been writing files.
_ACTIVITY = "ended"
_MAX_NAMED = 3
# A test may rewrite its data, as when it updates a golden file. One that rewrites these changes what is on trial.
CODE_SUFFIXES = (
    *(".py", ".pyx", ".sh", ".bash", ".rs", ".go", ".js", ".ts", ".so", ".cmake", ".patch"),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip"),
)


class Snapshot(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    top: str
    # Each file's size, modification time and hash, by its path from `top`.
    files: dict[str, tuple[int, int, str]]

    def changed(self) -> list[str]:
        """Return the files that now differ. Only a file whose time has changed is read."""
        found = []
        for name, (size, time, content) in self.files.items():
            path = Path(self.top, name)
            now = _stamp(path)
            if now != (size, time) and (now[0] != size or content_hash(path) != content):
                found.append(name)
        return found


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return -1, 0
    return status.st_size, status.st_mtime_ns


def content_hash(path: Path) -> str:
    """Return a hash of a file's bytes and of whether it may be executed. It is empty if the file cannot be read."""
    try:
        with path.open("rb", buffering=0) as file:
            hasher = hashlib.sha256(b"x" if os.fstat(file.fileno()).st_mode & stat.S_IXUSR else b"-")
            while block := file.read(1 << 16):
                hasher.update(block)
    except OSError:
        return ""
    return hasher.hexdigest()[:16]


def save_snapshot(run: Run, snapshot: Snapshot) -> str:
    """Store a snapshot under a new name, and return that. Queued jobs may still need an earlier snapshot."""
    name = os.urandom(4).hex()
    write_record(run.directory / _DIRECTORY / f"{name}.json", snapshot)
    return name


def snapshot_mismatch(run: Run, name: str) -> str | None:
    """Return why a job must not start on this checkout. Once any job has started, changed data is tolerated."""
    changed = read_record(run.directory / _DIRECTORY / f"{name}.json", Snapshot).changed()
    begun = run.directory / _DIRECTORY / _BEGUN
    if refused := [file for file in changed if file.endswith(CODE_SUFFIXES) or not begun.exists()]:
        return f"the source has changed since the run began: {_listed(refused)}. Undo that, or start a new run"
    with begun.open("ab") as file:
        file.write("".join(f"{one}\n" for one in sorted(set(changed) - _tolerated_changes(run))).encode())
    return None


def note_activity(run: Run) -> None:
    """Record that jobs may have written files until now, in case the session is killed before it can list them."""
    with contextlib.suppress(OSError):
        (run.directory / _ACTIVITY).touch()


@contextlib.contextmanager
def noting_activity(run: Run) -> Iterator[None]:
    """Call `note_activity` every second, in case the whole machine goes down."""
    has_ended = threading.Event()

    def beat() -> None:
        while not has_ended.wait(1):
            note_activity(run)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def last_activity(run: Run) -> int:
    """Return until when jobs are known to have run, in nanoseconds by the file system's clock, or 0."""
    return _stamp(run.directory / _ACTIVITY)[1]


def note_on_changes(run: Run, snapshot: Snapshot) -> str | None:
    changed = sorted({*snapshot.changed(), *_tolerated_changes(run)})
    return f"files of the source changed during the run: {_listed(changed)}" if changed else None


def drop_snapshots(run: Run) -> None:
    shutil.rmtree(run.directory / _DIRECTORY, ignore_errors=True)


def _tolerated_changes(run: Run) -> set[str]:
    begun = run.directory / _DIRECTORY / _BEGUN
    return set(begun.read_bytes().decode(errors="replace").splitlines() if begun.exists() else ())


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + and_more(len(names), _MAX_NAMED)


IGNORE_FILES = "SEATRIAL_IGNORE_FILES"
MAX_FILES = 200_000
_NEVER_READ = frozenset({".git", "__pycache__", ".seatrial", ".cache"})

Listing = dict[str, os.stat_result]


def ignored_by(variable: str) -> re.Pattern[str]:
    """Return a pattern for the globs that a variable lists, separated by commas."""
    globs = [glob.strip().rstrip("/") for glob in os.environ.get(variable, "").split(",") if glob.strip()]
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def printable(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


class Trees:
    """Lists files by names that survive a move of the checkout: relative to `root` within it, absolute outside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        upwards = git(root, "rev-parse", "--show-cdup")
        self.is_in_git = upwards is not None
        self.top = (root / os.fsdecode((upwards or b"").strip())).resolve()
        self._root, self._top = f"{root.resolve()}/".replace("//", "/"), f"{self.top}/".replace("//", "/")
        self._own_dirs = {str(path) for path in (state_dir(root), cache_dir(), model_cache_dir())}
        self._ignored = ignored_by(IGNORE_FILES)
        # The virtual environments that listings left out, as their packages are hashed instead.
        self.environments: list[Path] = []
        # Why a listing is incomplete.
        self.doubt: str | None = None

    def name_of(self, path: str | Path) -> str:
        text = os.path.normpath(os.path.join(self._root, path))  # noqa: PTH118
        if text.startswith(self._root):
            return text.removeprefix(self._root)
        return os.path.relpath(text, self._root) if f"{text}/".startswith(self._top) else text

    def is_ignored(self, name: str) -> bool:
        """Whether the user has said that this file, or a directory above it, is no input."""
        while name and not self._ignored.match(name):
            name = name.rpartition("/")[0]
        return bool(name)

    def known_to_git(self, *flags: str) -> set[str]:
        return {self.name_of(self._top + name) for name in git_names(self.top, "ls-files", "-z", *flags)}

    def listing(self, path: str | Path) -> Listing:
        """List a file, or every file under a directory. Links are followed."""
        found: Listing = {}
        for file, status in self._walk(os.path.normpath(self._root / Path(path))):
            if not self._ignored.match(name := self.name_of(file)):
                found[name] = status
            if len(found) > MAX_FILES:
                self.doubt = f"{path} holds over {MAX_FILES:,} files, too many to compare"
                break
        return found

    def packages(self, site: str) -> dict[str, str]:
        """Return a hash for each entry of a directory of installed packages, from the sizes and times of its files."""
        hashers: dict[str, hashlib.blake2b] = {}
        for file, status in self._walk(site):
            entry = file[len(site) + 1 :].partition("/")[0]
            if entry not in hashers:
                hashers[entry] = hashlib.blake2b(digest_size=8)
            hashers[entry].update(os.fsencode(f"{file[len(site) :]}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return {printable(self.name_of(f"{site}/{entry}")): hasher.hexdigest() for entry, hasher in hashers.items()}

    def _walk(self, start: str) -> Iterator[tuple[str, os.stat_result]]:
        # A link may lead back up, and a directory on the import path may hold the checkout.
        pending, seen = [start], set() if start == str(self.top) else {_identity(self.top.stat())}
        while pending:
            path = pending.pop()
            try:
                status = os.stat(path)  # noqa: PTH116
                if stat.S_ISREG(status.st_mode):
                    yield path, status
                elif _identity(status) in seen:
                    # This directory's files are listed under another name, but where a link leads still counts.
                    if stat.S_ISLNK((link := os.lstat(path)).st_mode):
                        yield path, link
                elif stat.S_ISDIR(status.st_mode):
                    seen.add(_identity(status))
                    names = os.listdir(path)  # noqa: PTH208
                    if path == start or self._is_entered(path, names):
                        pending += [f"{path}/{n}" for n in sorted(names, reverse=True) if n not in _NEVER_READ]
            except OSError:
                # What this user cannot read, its checks cannot read either.
                continue

    def _is_entered(self, directory: str, names: list[str]) -> bool:
        if directory in self._own_dirs or self._ignored.match(self.name_of(directory)):
            return False
        if any(mark in names for mark in ENVIRONMENT_MARKS):
            self.environments.append(Path(directory))
            return False
        is_run = "run.json" in names and "plan.json" in names
        # Build tools tag their output as a cache too, but only a hidden one is never run from.
        is_cache = "CACHEDIR.TAG" in names and directory.rpartition("/")[2].startswith(".")
        return not (is_run or is_cache)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Outputs:
    """A file is an output from when a run creates it until anything else changes it.

    The list is kept with the cache, for all runs in one checkout. If it is lost, checks merely run again.
    """

    def __init__(self, root: Path) -> None:
        self._file = cache_dir() / "outputs" / f"{digest(ascii(root))}.json"
        self._marks = self._read()

    def __contains__(self, name: str) -> bool:
        """Whether a run created this file, whatever has become of it."""
        return printable(name) in self._marks

    def is_as_left(self, name: str, status: os.stat_result) -> bool:
        return self._marks.get(printable(name)) == _left(status)

    def is_log(self, name: str, status: os.stat_result) -> bool:
        return self._marks.get(printable(name)) == _log(status)

    def note_logs(self, listing: Listing) -> None:
        """Note files that take the output of a `seatrial` command."""
        self._add({name: _log(status) for name, status in listing.items() if not name.endswith(CODE_SUFFIXES)})

    def note(self, names: Iterable[str], listing: Listing) -> None:
        self._add({name: _left(listing[name]) for name in names if not self.is_log(name, listing[name])})

    def forget_all_but(self, listing: Listing) -> None:
        """Forget the files of the checkout that are gone, so that new ones of those names are inputs."""
        there = set(map(printable, listing))
        if gone := {name for name in self._marks if name not in there and not name.startswith("/")}:
            self._write({name: mark for name, mark in self._read().items() if name not in gone})

    def _add(self, marks: dict[str, str]) -> None:
        if marks:
            self._write(self._read() | {printable(name): mark for name, mark in marks.items()})

    def _read(self) -> dict[str, str]:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, str])
        except (OSError, msgspec.DecodeError):
            return {}

    def _write(self, marks: dict[str, str]) -> None:
        self._marks = marks
        with contextlib.suppress(OSError):
            write_atomically(self._file, msgspec.json.encode(marks))


def note_report(root: Path, output: Path | None) -> None:
    """Note the file that a report was just written to, by name or by a redirection."""
    files = [Path(os.path.realpath(path)) for path in (output, "/dev/stdout") if path]
    files = [file for file in files if file.is_file()]
    if files:
        trees = Trees(root)
        Outputs(root).note_logs({trees.name_of(file): file.stat() for file in files})


def _left(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _log(status: os.stat_result) -> str:
    # A log still grows after the run's last look at it, so it is known by its inode.
    return f"log {status.st_ino}"


def own_logs(listing: Listing) -> Listing:
    """Return the listed files that take this process's output, directly or through a `tee` that reads it."""
    found = []
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found.append(os.fstat(descriptor))
    pipes = [status for status in found if stat.S_ISFIFO(status.st_mode)]
    for pid in psutil.pids() if pipes and sys.platform == "linux" else ():
        with contextlib.suppress(OSError, psutil.Error):
            if any(os.path.samestat(Path(f"/proc/{pid}/fd/0").stat(), pipe) for pipe in pipes):
                found += [Path(file.path).stat() for file in psutil.Process(pid).open_files() if file.mode != "r"]
    written = {(status.st_dev, status.st_ino) for status in found}
    return {name: status for name, status in listing.items() if (status.st_dev, status.st_ino) in written}
