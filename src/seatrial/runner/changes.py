"""--changed-since: select the checks that differ from an earlier commit's, or that a changelog asks for."""

import dataclasses
import functools
import logging
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from seatrial.analysis.history.index import past_outcomes
from seatrial.core.checkouts import check_out
from seatrial.core.errors import Problems, UsageError, suggest
from seatrial.core.git import git, resolve_ref
from seatrial.core.locations import state_dir
from seatrial.core.records.base import digest
from seatrial.core.records.plan import Check, CommandCheck, Job, Plan, ServeJob
from seatrial.core.records.results import Inputs
from seatrial.core.records.selection import Selection
from seatrial.core.store import Run, read_inputs
from seatrial.core.textfiles import decode_text, read_text
from seatrial.core.yamltree import Node, parse_yaml
from seatrial.planning.build import build_plan
from seatrial.planning.imported import imported_at, last_import
from seatrial.planning.manifest.load import parse_manifest
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.narrowing import keep_checks
from seatrial.planning.shell import SHELL_SUFFIXES, without_comments
from seatrial.runner.git import changed_files
from seatrial.runner.inputs.comparing import InputComparison, differing_files, own_files
from seatrial.runner.inputs.files import printable
from seatrial.runner.inputs.survey import CHANGELOG, Survey
from seatrial.runner.planning import detect_hardware

_log = logging.getLogger(__name__)
# This sorts after the id of any run.
_AFTER_EVERY_RUN = "~"
_ENTRY_KEYS = frozenset(
    {
        "config-keys",
        "description",
        "pr-link",
        "scenario-type",
        "evals-only",
        "all-evals",
        "append-only",
        "eval-min-prefill-ep",
    }
)


def pin_ref(root: Path, ref: str) -> str:
    commit = resolve_ref(root, ref)
    if commit is None:
        raise UsageError(f"--changed-since: git knows no commit '{ref}' here. Fetch it, or check its name.")
    return commit


def changed_since(
    manifest: Manifest, selection: Selection, commit: str, selected: Collection[str] = ()
) -> Callable[[Job, Check], bool]:
    """Return a test of whether a check is selected. Test files always are: any change of source may break one."""
    earlier = _jobs_at(manifest, selection, commit)
    before = {_resolved(check) for job in earlier for check in job.checks}
    requests = list(_changelog_requests(manifest, selection, commit))
    inputs = _InputsSince(manifest, commit, earlier, _all_jobs(manifest, selection))

    def is_wanted(_: Job, check: Check) -> bool:
        if isinstance(check, CommandCheck) or check.id in selected:
            return True
        if _resolved(check) not in before:
            reason = "its definition has changed"
        elif any(request.covers(check) for request in requests):
            reason = "the changelog asks for it"
        elif inputs.have_changed(check):
            reason = "its inputs have changed"
        else:
            return False
        _log.debug("%s is selected, as %s", check.id, reason)
        return True

    return is_wanted


class _InputsSince:
    """Compares tracked files with a commit, and all other inputs with those of each check's last pass."""

    def __init__(self, manifest: Manifest, commit: str, earlier: list[Job], jobs: list[Job]) -> None:
        state = state_dir(manifest.root)
        self._survey = survey = Survey(manifest.root, manifest.path.name)
        # A script that went with its recipe was that recipe's own.
        self._files = survey.take([*earlier, *jobs], 0, probes=False)
        self._own = own_files((check for job in (*earlier, *jobs) for check in job.checks), self._files)
        self._tracked = set(map(printable, survey.tracked))
        added = self._files.files.keys() & set(map(printable, survey.not_ignored)) - self._tracked
        edited = changed_files(manifest.root, commit) or ()
        self._edited = added | {printable(name) for name in edited if not _has_same_code(manifest.root, commit, name)}
        self._passes = _last_passes(state, jobs)
        passed = keep_checks(jobs, lambda _, check: check.id in self._passes)
        self._whole = survey.take(passed, 0) if passed else self._files
        self._comparisons: dict[int, InputComparison] = {}

    def have_changed(self, check: Check) -> bool:
        then = self._passes.get(check.id)
        now = self._whole if then else self._files
        if id(then) not in self._comparisons:
            # With no pass to go by, nothing shows that a file which git does not track is as it was.
            others = (differing_files(then, now) if then else now.files.keys()) - self._tracked
            self._comparisons[id(then)] = InputComparison(
                self._survey, then or now, now, self._own, self._edited | others
            )
        return check.id not in now.checks or bool(self._comparisons[id(then)].changes(check))


def _has_same_code(root: Path, commit: str, name: str) -> bool:
    """Return whether a file is a shell script that differs from a commit's only in comments and empty lines."""
    if not (name.endswith(SHELL_SUFFIXES) and (root / name).is_file()):
        return False
    then, now = git(root, "show", f"{commit}:./{name}"), (root / name).read_bytes()
    # With the same bytes, its mode has changed.
    return then not in (None, now) and without_comments(os.fsdecode(then or b"")) == without_comments(os.fsdecode(now))


def _last_passes(state: Path, jobs: list[Job]) -> dict[str, Inputs]:
    """Return the inputs with which each server's check last passed, by its id."""
    past, found = past_outcomes(state, _AFTER_EVERY_RUN), {}
    records = functools.cache(lambda run: read_inputs(Run(state / "runs" / run)))
    for job in jobs:
        for check in job.checks if isinstance(job, ServeJob) else ():
            runs = (row.run for row in past.get((job.hardware.name, check.id), ()) if row.status == "pass")
            if inputs := next((one for run in runs for one in records(run) if check.id in one.checks), None):
                found[check.id] = inputs
    return found


def _resolved(check: Check) -> str:
    return digest([check.entry, check.definition, check.point, sorted(check.inputs)])


def _text_at(root: Path, commit: str, name: str) -> str | None:
    data = git(root, "show", f"{commit}:./{name}")
    return None if data is None else decode_text(data, f"{name} at {commit[:12]}")


def _recipe_plan(manifest: Manifest, selection: Selection) -> Plan:
    whole = replace(selection, only=[], hardware=[], scope=[], stages=[])
    return build_plan(dataclasses.replace(manifest, suites=[], quarantine=[]), whole, {})


def _all_jobs(manifest: Manifest, selection: Selection) -> list[Job]:
    """Return the jobs on all hardware. If some cannot be planned here, return those on the selected hardware."""
    selected = replace(selection, only=[], scope=[], stages=[])
    try:
        return build_plan(manifest, replace(selected, hardware=[]), {}).jobs
    except UsageError:
        return build_plan(manifest, selected, {}).jobs


def _jobs_at(manifest: Manifest, selection: Selection, commit: str) -> list[Job]:
    """Return the recipes' jobs at a commit. With no valid manifest there are none, so all counts as changed."""
    try:
        text = _text_at(manifest.root, commit, manifest.path.name)
        if text is None and last_import(manifest.path):
            with tempfile.TemporaryDirectory(prefix="seatrial-") as directory:
                text = imported_at(
                    manifest.path, check_out(manifest.root, commit, Path(directory).resolve()).root, commit
                )
        return _recipe_plan(parse_manifest(text or "", manifest.path, detect=detect_hardware), selection).jobs
    except UsageError:
        return []


@dataclasses.dataclass(frozen=True)
class _Request:
    """What one new entry of the changelog asks to be run."""

    recipes: set[str]
    scenarios: set[str]
    is_evals_only: bool

    def covers(self, check: Check) -> bool:
        if check.point is None:
            return check.entry in self.recipes
        is_in_scenario = not self.scenarios or check.point.scenario in self.scenarios
        return check.entry in self.recipes and is_in_scenario and not self.is_evals_only


def _changelog_requests(manifest: Manifest, selection: Selection, commit: str) -> Iterator[_Request]:
    path, old = manifest.root / CHANGELOG, _text_at(manifest.root, commit, CHANGELOG) or ""
    new = read_text(path) if path.exists() else ""
    problems = Problems(str(Path(manifest.shown_as).with_name(CHANGELOG)))
    if old == new:
        return
    _refuse_removals(old, new, problems)
    # Entries are told apart by their content: many start with the very same line.
    known = Counter(map(_content, parse_yaml(old, Problems(f"{CHANGELOG} at {commit[:12]}")).items))
    recipes = {variant.entry for variant in manifest.recipes}
    checks = [check for _, check in _recipe_plan(manifest, selection).checks()]
    for entry in parse_yaml(new, problems).items:
        content = _content(entry)
        known[content] -= 1
        if known[content] < 0:
            request = _Request(
                recipes=_named_recipes(entry, recipes, problems),
                scenarios={item.text or "" for item in entry.entries.get("scenario-type", Node(None, 0)).items},
                is_evals_only=_is_set(entry, "evals-only") or _is_set(entry, "all-evals"),
            )
            for key in entry.entries.keys() - _ENTRY_KEYS:
                problems.add(entry.entries[key].line, key, f"unknown key. {suggest(key, _ENTRY_KEYS)}")
            if request.recipes and not any(map(request.covers, checks)):
                problems.add(entry.line, "", "this entry selects no check. See to its `scenario-type` or `evals-only`.")
            # `append-only` asks for just the new points, which differ from the commit anyway.
            if not _is_set(entry, "append-only"):
                yield request
    problems.raise_if_any()


def _content(node: Node) -> object:
    if isinstance(node.value, dict):
        return tuple((key, _content(child)) for key, child in node.value.items())
    return tuple(map(_content, node.value)) if isinstance(node.value, list) else node.value


def _refuse_removals(old: str, new: str, problems: Problems) -> None:
    remaining, last = enumerate(map(str.rstrip, new.split("\n")), 1), 0
    for line in filter(None, map(str.rstrip, old.split("\n"))):
        number = next((number for number, text in remaining if text == line), None)
        if number is None:
            message = f"an old line was removed or changed: {line.strip()[:80]!r}. Restore it, and only add entries."
            raise problems.fatal(last + 1, "", message)
        last = number


def _named_recipes(entry: Node, recipes: set[str], problems: Problems) -> set[str]:
    keys = entry.entries.get("config-keys", Node(None, 0)).items
    if not keys:
        problems.add(entry.line, "config-keys", "is missing. List the recipes that this entry is about.")
    found: set[str] = set()
    for key in keys:
        pattern = re.compile(".*".join(map(re.escape, (key.text or "").split("*"))))
        if not (matches := set(filter(pattern.fullmatch, recipes))):
            problems.add(key.line, "config-keys", f"'{key.text}' matches no recipe. {suggest(key.text or '', recipes)}")
        found |= matches
    return found


def _is_set(entry: Node, key: str) -> bool:
    return (entry.entries.get(key, Node(None, 0)).text or "").lower() == "true"
