"""Record the inputs of checks as they are on this machine now."""

import dataclasses
import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from seatrial.core.installed import SITE_DIRS
from seatrial.core.locations import model_cache_dir
from seatrial.core.new_code import new_code
from seatrial.core.records.base import digest
from seatrial.core.records.environment import Environment, Target
from seatrial.core.records.inventory import Inventory
from seatrial.core.records.plan import Job
from seatrial.core.records.results import Inputs, InputScope
from seatrial.infra.containers.node import NodeContext
from seatrial.infra.preflight.probing import take_inventory
from seatrial.planning.scripts import calls_shared_client
from seatrial.runner.git import PROSE
from seatrial.runner.inputs.files import (
    CODE_SUFFIXES,
    Listing,
    Outputs,
    Snapshot,
    Trees,
    content_hash,
    own_logs,
    printable,
)
from seatrial.runner.inputs.scopes import Work, inherited, variable_facts, works_of
from seatrial.runner.inputs.scripts import files_named_by

CHANGELOG = "perf-changelog.yaml"
# These are inputs even if they appeared during a run: they decide what runs, and a person may have added one.
_NEVER_OUTPUTS = (*CODE_SUFFIXES, ".toml", ".ini", ".cfg", ".yaml", ".yml", ".pth", ".env", ".jinja")
SYSTEM = "the list of system packages"
_LARGEST_READ, _MAX_READ = 64 << 20, 1 << 30
# Reading any file costs about as much as reading this many bytes.
_BLOCK = 16 << 10
_RPM_FILES = ("/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages")
_UNSETTLED = "changed during the run"

# The inputs of a session that was killed or detached, and the last time at which its jobs may have written a file.
Unclosed = tuple[Inputs, int]


class Survey:
    """Hashes the files, variables and packages that checks depend on, as a session starts and again as it ends."""

    def __init__(self, root: Path, manifest: str | None, owner: str = "") -> None:
        self.trees = Trees(root)
        # The manifest and the changelog are compared by their meaning, and not by their bytes.
        self.plans = {manifest or "", CHANGELOG}
        # The inventories of the stacks on the host, by `software_key`.
        self.inventories: dict[str, Inventory] = {}
        self._root, self._owner = root, owner or os.urandom(8).hex()
        self._outputs = Outputs(root)
        self._packages = functools.cache(self.trees.packages)
        self._read = functools.cache(lambda name: content_hash(root / name))
        self._named: dict[tuple[object, ...], list[str]] = {}
        self._script_files = functools.cache(self._files_of)
        self._jobs: list[Job] = []
        self._hashes: dict[str, str] = {}
        self._listing: Listing = {}

    @functools.cached_property
    def source(self) -> Listing:
        """Every file of the repository, tracked or not; outside git, of the manifest's directory."""
        return self.trees.listing(self.trees.top)

    @functools.cached_property
    def tracked(self) -> set[str]:
        return self.trees.known_to_git("--recurse-submodules") if self.trees.is_in_git else set()

    @functools.cached_property
    def not_ignored(self) -> set[str]:
        if not self.trees.is_in_git:
            return set(self.source)
        return self.tracked | self.trees.known_to_git("--others", "--exclude-standard")

    def take(self, jobs: list[Job], session: int, *, probes: bool = True, earlier: Unclosed | None = None) -> Inputs:
        """Return the inputs of the jobs' checks. Without `probes`, what the machine provides is left out."""
        self._jobs = jobs
        scopes, checks = self._scopes(probes=probes)
        self._listing = listing = self._with_source(self.source, scopes.values())
        self._outputs.forget_all_but(listing)
        self._outputs.note_logs(own_logs(listing))
        if earlier:
            self._note_created(earlier[0], {n: s for n, s in listing.items() if s.st_mtime_ns <= earlier[1]})
        logs = {name for name, status in listing.items() if self._outputs.is_log(name, status)}
        self._hashes = self._hash({n: s for n, s in listing.items() if n not in logs and n not in self.plans})
        return Inputs(
            session=session,
            files={printable(name): found for name, found in self._hashes.items()},
            logs=sorted(map(printable, logs)),
            scopes=scopes,
            checks=checks,
            untracked=self._untracked(),
            has_new_code=bool(self._new_code),
            doubt=self.trees.doubt,
        )

    def close(self, inputs: Inputs) -> Inputs:
        """Note the files that the checks created. An input that changed under them will match no later state."""
        self._named.clear()
        # A command may name an output, which did not exist when the scopes were first found.
        scopes = [*inputs.scopes.values(), *self._scopes(probes=False)[0].values()]
        listing = self._with_source(self.trees.listing(self.trees.top), scopes)
        self._note_created(inputs, listing)
        changed = [name for name in self._hashes if self._has_changed(name, listing.get(name))]
        changed += [n for n in listing.keys() - self._listing.keys() if not self._is_output(n, listing[n])]
        return replace(inputs, files=inputs.files | dict.fromkeys(map(printable, changed), _UNSETTLED), is_closed=True)

    def snapshot(self, tests: Iterable[str]) -> Snapshot:
        """Return the files that must stay as they are for a job to start: tracked ones, tests, and untracked code."""
        code = {name for name in self.not_ignored if name.endswith(CODE_SUFFIXES) and name not in self._outputs}
        names = {*self.tracked, *code, *map(self.trees.name_of, tests)} & self._hashes.keys()
        files = {
            name: (self._listing[name].st_size, self._listing[name].st_mtime_ns, self._hashes[name])
            for name in sorted(names)
            if not name.endswith(PROSE) and name == printable(name) and stat.S_ISREG(self._listing[name].st_mode)
        }
        return Snapshot(top=str(self._root), files=files)

    def readable(self) -> list[str]:
        """Return the checkout's inputs that may refer to another file: code, and all that git does not ignore."""
        return [
            name
            for name in self._hashes
            if name in self.not_ignored or (name in self.source and name.endswith(CODE_SUFFIXES))
        ]

    def was_made_by_a_run(self, path: Path, status: os.stat_result) -> bool:
        return self._outputs.is_as_left(self.trees.name_of(path), status)

    def _untracked(self) -> str:
        """Return a hash of the untracked inputs that a checkout of another commit would share."""
        new_work = {self.trees.name_of(self.trees.top / name) for name in self._new_code}
        names = (self.source.keys() & self._hashes.keys()) - self.tracked - new_work
        shared = (n for n in names if not (n.endswith(PROSE) or self._outputs.is_as_left(n, self.source[n])))
        hashes, room = {}, _LARGEST_READ
        # The smallest are read even if git ignores them, as builds write the same bytes again and again.
        for size, name in sorted((self.source[name].st_size, name) for name in shared):
            room -= max(size, _BLOCK)
            hashes[printable(name)] = (room >= 0 and self._read(name)) or self._hashes[name]
        return digest(hashes)

    @functools.cached_property
    def _new_code(self) -> list[str]:
        return new_code(self.trees.top)

    def _hash(self, listing: Listing) -> dict[str, str]:
        """Return a hash or a stamp of each input.

        The files that git would track are read, so that another checkout matches. So are outputs and Hub revisions.
        """
        hashes, room, hub = {}, _MAX_READ, f"{model_cache_dir()}/"
        for name, status in listing.items():
            if self._is_output(name, status):
                continue
            # A run may write the same code or settings anew each time.
            is_wanted = name in self.not_ignored or name in self._outputs or (name.startswith(hub) and "/refs/" in name)
            if stat.S_ISLNK(status.st_mode):
                hashes[name] = digest(printable(self.trees.name_of(os.path.realpath(self._root / name))))
            elif is_wanted and status.st_size <= min(_LARGEST_READ, room):
                hashes[name], room = self._read(name), room - status.st_size
            else:
                hashes[name] = _stamp(status)
        return hashes

    def _is_output(self, name: str, status: os.stat_result) -> bool:
        is_left = self._outputs.is_as_left(name, status)
        return is_left and not name.endswith(_NEVER_OUTPUTS) and name not in self.tracked

    def _note_created(self, before: Inputs, listing: Listing) -> None:
        if not before.doubt:
            self._outputs.note(
                (n for n in listing if printable(n) not in before.files and n not in self.plans), listing
            )

    def _has_changed(self, name: str, status: os.stat_result | None) -> bool:
        if status is None or _stamp(status) == _stamp(before := self._listing[name]):
            return status is None
        return self._hashes[name] == _stamp(before) or content_hash(self._root / name) != self._hashes[name]

    def _with_source(self, source: Listing, scopes: Iterable[InputScope]) -> Listing:
        """Return the source's listing, with the scopes' paths that it leaves out."""
        listing = dict(source)
        for path in sorted({path for scope in scopes for path in (*scope.named, *scope.provided)} - source.keys()):
            listing |= self.trees.listing(path)
        return listing

    def _scopes(self, *, probes: bool) -> tuple[dict[str, InputScope], dict[str, str]]:
        scopes, checks = {}, {}
        for job in self._jobs:
            keys: dict[int, str] = {}
            for check, works in works_of(job):
                if id(works) not in keys:
                    scope = self._scope(works)
                    scope = self._with_machine(scope, works, job.hardware) if probes else scope
                    keys[id(works)] = key = digest(scope)
                    scopes[key] = scope
                checks[check.id] = keys[id(works)]
        return scopes, checks

    def _scope(self, works: list[Work]) -> InputScope:
        named, reads_source = set[str](), False
        for work in works:
            if work.script and (files := self._script_files(work.script)):
                named.update(files)
                reads_source |= dataclasses.replace(work, runs_any_code=False).reads_source
            else:
                reads_source |= work.reads_source
            key = (digest(work.environment), work.words, work.env, work.models)
            if key not in self._named:
                self._named[key] = self._names(work.named_paths(self._root))
            named.update(self._named[key])
        return InputScope(reads_source=reads_source, named=sorted(named))

    def _files_of(self, script: str) -> list[str]:
        """Return all that a script of InferenceX's kind reads of the checkout. Any other script may read anything."""
        path = Path(os.path.normpath(self._root / script))
        return self._names(files_named_by(path, self._root)) if calls_shared_client(path) else []

    def _with_machine(self, scope: InputScope, works: list[Work], hardware: Target) -> InputScope:
        facts: dict[str, str] = {}
        provided = [path for work in works for path in work.provided_paths(self._root)]
        for work in works:
            names = [*work.named_variables(), *inherited(work.variables, is_container=not work.is_on_host)]
            facts |= variable_facts(names, work.environment.secrets)
            if work.is_on_host:
                # The set-up has not run yet. It is part of the check's definition.
                found = self._inventory(replace(work.environment, layers=[]), hardware)
                facts[f"the Python of stack '{work.environment.stack}'"] = digest([found.python, found.executable])
                facts[SYSTEM] = _system_packages()
                # A script may activate any virtual environment in the checkout.
                sites = (str(site) for venv in self._environments for site in venv.glob("lib/*/site-packages"))
                editable = (p.location for name, p in found.packages.items() if p.editable and name != "seatrial")
                for directory in {*found.path, *sites, *editable, *filter(None, [found.executable])}:
                    if directory.endswith(SITE_DIRS):
                        facts |= self._packages(directory)
                    elif os.path.isabs(self.trees.name_of(directory)):  # noqa: PTH117
                        provided.append(Path(directory))
        return replace(scope, provided=self._names(provided), facts=facts)

    @functools.cached_property
    def _environments(self) -> list[Path]:
        # Listing the source finds them.
        return list(self.trees.environments) if self.source else []

    def _inventory(self, environment: Environment, hardware: Target) -> Inventory:
        # Another commit's files cannot change, so only what the machine provides is of interest.
        environment = replace(environment, source=None)
        if (key := environment.software_key) not in self.inventories:
            node = NodeContext.without_gpus(self._root, self._root, self._owner, hardware, {})
            self.inventories[key] = take_inventory(node, environment)
        return self.inventories[key]

    def _names(self, paths: Iterable[Path]) -> list[str]:
        return sorted({printable(self.trees.name_of(path)) for path in paths})


@functools.cache
def _system_packages() -> str:
    """Hash the system's package list, which covers ROCm, CUDA and drivers. RPM's database is too large to read."""
    rpm = (path.stat() for path in map(Path, _RPM_FILES) if os.path.isfile(path))  # noqa: PTH113
    return digest([content_hash(Path("/var/lib/dpkg/status")), [(one.st_size, one.st_mtime_ns) for one in rpm]])


def _stamp(status: os.stat_result) -> str:
    """Return what stands for a file that is not read. Unlike its other times, its ctime cannot be set back."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
