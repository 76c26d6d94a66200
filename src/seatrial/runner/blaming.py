"""Gather what blame needs beyond the run's own results: history, and reasons to doubt the baseline."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import Experiments
from seatrial.analysis.blame.settings import defaults_in_effect
from seatrial.analysis.checks import Case, StoredRun, causes_of
from seatrial.analysis.history.index import CheckOutcome, past_outcomes
from seatrial.core.checkouts import withheld_file
from seatrial.core.errors import UsageError
from seatrial.core.git import git
from seatrial.core.new_code import COMPILED_SUFFIXES
from seatrial.core.records.base import digest
from seatrial.core.records.cause import Cause
from seatrial.core.records.earlier_runs import CheckPast, Earlier
from seatrial.core.records.inventory import differences
from seatrial.core.records.plan import Check, Job, Plan, SuiteJob, environment_of
from seatrial.core.records.report import Report
from seatrial.core.records.results import RunInfo
from seatrial.core.store import Run, list_runs, read_inputs, read_past, read_record, write_past
from seatrial.runner.git import changed_files

# How many earlier runs are read for a fault of a stack, which the index does not hold.
_FAULT_REACH = 20
_OUTDATED = "what it installs may have changed upstream since. --baseline-ref would show that"


def note_past(run: Run, plan: Plan, info: RunInfo, cases: list[Case], state: Path, parts: Iterable[Run] = ()) -> None:
    """Copy the history of each failed check into the run directory, so that its report is the same anywhere.

    The `parts` of a run were made on other machines, whose checkouts alone show some reasons for doubt.
    """
    failed = [case for case in cases if case.judge().cause]
    if not failed and not info.faults:
        return
    known, archive, checks = past_outcomes(state, run.id), _Archive(state), {}
    doubts = _Doubts(plan, info, run.owner)
    in_parts = {check: past for part in parts for check, past in read_past(part).checks.items()}
    stack = plan.baseline or plan.candidate
    for case in failed:
        # Beside a baseline, the candidate's own earlier failures excuse nothing: they may be this very change's.
        rows = [
            row
            for row in known.get((case.job.hardware.name, case.check.subject), [])
            if row.check == case.check.id and not row.is_reused
            if row.status in ("pass", "fail")
            if row.status == "pass" or (row.stack == stack and not archive.may_hold_change(row, plan, info))
        ]
        # Another stack's passes count as older than this stack's own runs.
        rows.sort(key=lambda row: not plan.baseline and row.stack != plan.candidate)
        past = archive.past_of(run, case, info, [archive.outcome(row) for row in rows])
        there = in_parts.get(case.check.id, CheckPast())
        doubt, withheld = there.doubt or doubts.about(case), there.withheld or doubts.withheld_from(case)
        checks[case.check.id] = replace(past, doubt=doubt, withheld=withheld)
    for fault in info.faults:
        if fault.arm == "candidate" and (held := next((case for case in cases if case.job.id in fault.jobs), None)):
            outcomes = [one for one in archive.stack_outcomes(run, plan, held) if one.has_passed or not plan.baseline]
            past = archive.past_of(run, held, info, outcomes)
            checks[fault.id] = replace(past, doubt=_OUTDATED if fault.log and _is_pull_request(plan) else None)
    write_past(run, replace(read_past(run), checks=checks))


class _Doubts:
    """Finds ways in which the change may have reached the baseline too, or in which the baseline lacked something."""

    def __init__(self, plan: Plan, info: RunInfo, owner: str) -> None:
        self._plan, self._info, self._root = plan, info, Path(plan.root)
        self._withheld = functools.cache(lambda: withheld_file(owner, self._root))
        self._has_other_kernels = functools.cache(self._differs_in_kernels)

    def about(self, case: Case) -> str | None:
        tried = Experiments(case).case
        baseline = environment_of(tried.job, tried.check, "baseline")
        if baseline is None:
            return None
        if baseline.source is None:
            runs_source = isinstance(case.job, SuiteJob) or baseline.overlay or not baseline.image
            return "that ran the pull request's source too" if runs_source and _is_pull_request(self._plan) else None
        inventory = self._info.inventories.get(baseline.software_key)
        is_ready_made = not (baseline.image or baseline.layers or baseline.overlay)
        for name, package in inventory.packages.items() if inventory and is_ready_made else ():
            # The runners of a workflow may each keep the repository in another place, but under one name.
            if package.copied_from and self._top.name in Path(package.copied_from).parts:
                return f"its {name} is a copy of today's source. Install it with `pip install -e`, or use `overlay`"
        if self._has_other_kernels(baseline.source) and self._library:
            return f"it may have loaded {self._library}, which was compiled from today's source"
        return None

    def withheld_from(self, case: Case) -> str | None:
        return self._withheld() if Experiments(case).runs_other_source else None

    @functools.cached_property
    def _top(self) -> Path:
        return Path(os.fsdecode(git(self._root, "rev-parse", "--show-toplevel") or b"").strip() or self._root)

    @functools.cached_property
    def _library(self) -> str | None:
        """A library that was built in the checkout, which that of another commit borrows."""
        listed = git(self._top, "ls-files", "--others", "-z", "--exclude=site-packages", "*.so") or b""
        return listed.decode(errors="replace").partition("\0")[0] or None

    def _differs_in_kernels(self, commit: str) -> bool:
        return any(file.endswith(COMPILED_SUFFIXES) for file in changed_files(self._root, commit) or ())


def _is_pull_request(plan: Plan) -> bool:
    return plan.selection.event is not None and plan.selection.event.kind == "pull_request"


class _Archive:
    """Reads from stored runs what the history index leaves out. A damaged run is skipped."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._open = functools.cache(lambda run_id: StoredRun(Run(state / "runs" / run_id)))
        self._input_states = functools.cache(_input_states)
        self._causes_in = functools.cache(_causes_in)

    def may_hold_change(self, row: CheckOutcome, plan: Plan, info: RunInfo) -> bool:
        """Return whether an earlier failure may be a pull request's own, and so excuses nothing."""
        with contextlib.suppress(UsageError):
            stored = self._open(row.run)
            source = stored.info.source
            is_alike = bool(source and info.source and (source.changes or source.commit == info.source.commit))
            return _is_pull_request(stored.plan) or (_is_pull_request(plan) and is_alike)
        return True

    def outcome(self, row: CheckOutcome) -> Earlier:
        found = Earlier(
            run=row.run,
            has_passed=row.status == "pass",
            signature=row.signature,
            image=row.image,
            commit=row.commit,
            stack=row.stack,
            causes=[],
        )
        with contextlib.suppress(UsageError, KeyError):
            found = self._with_state(found, row.check)
            found = (
                replace(found, causes=self._causes_in(self._open(row.run).run)[row.check]) if row.signature else found
            )
        return found

    def stack_outcomes(self, run: Run, plan: Plan, held: Case) -> Iterator[Earlier]:
        """Yield whether a check's stack passed its build and preflight in each earlier run, newest first."""
        for earlier in reversed([one for one in list_runs(self._state) if one.id < run.id][-_FAULT_REACH:]):
            with contextlib.suppress(UsageError, KeyError):
                stored = self._open(earlier.id)
                job, check = stored.planned[held.check.id]
                causes = [f.cause for f in stored.info.faults if f.arm == "candidate" and job.id in f.jobs]
                is_own, source = stored.plan.candidate == plan.candidate, stored.info.source
                if is_own if causes else any(attempt.log for attempt in earlier.attempts(check)):
                    found = Earlier(
                        run=earlier.id,
                        has_passed=not causes,
                        commit=source.commit if source else None,
                        stack=stored.plan.candidate,
                        causes=causes,
                    )
                    yield self._with_state(found, check.id)

    def past_of(self, run: Run, case: Case, info: RunInfo, outcomes: list[Earlier]) -> CheckPast:
        past = CheckPast(outcomes=outcomes, source=_source(info), state=self._state_of(run, case.job, case.check, info))
        if good := next((outcome.run for outcome in outcomes if outcome.has_passed), None):
            with contextlib.suppress(UsageError, KeyError):
                return _since(self._open(good), case, info, past)
        return past

    def _with_state(self, outcome: Earlier, check_id: str) -> Earlier:
        stored = self._open(outcome.run)
        info = stored.info
        return replace(
            outcome,
            source=_source(info),
            state=self._state_of(stored.run, *stored.planned[check_id], info),
            has_local_changes=bool(info.source and info.source.changes),
        )

    def _state_of(self, run: Run, job: Job, check: Check, info: RunInfo) -> str:
        """Return a hash that is equal for two runs of a check between which nothing is known to have changed."""
        environment = environment_of(job, check, "candidate")
        assert environment
        image = info.images.get(environment.image_key) or info.images.get(environment.base_key)
        software = info.inventories.get(environment.software_key)
        packages = {name: (one.version, one.commit) for name, one in software.packages.items()} if software else None
        definition = {part: value for part, value in check.definition.items() if part != "baseline"}
        inputs = self._input_states(run).get(check.id)
        return digest([_source(info), image and image.identity, packages, definition, check.inputs, inputs])


def _causes_in(run: Run) -> dict[str, list[Cause]]:
    return {
        check.id: [
            *filter(None, [check.earlier_cause]),
            *causes_of(check),
            *(cause for test in check.tests for cause in test.causes),
        ]
        for check in read_record(run.report_file, Report).checks
    }


def _source(info: RunInfo) -> str | None:
    return digest([info.source.commit, info.source.changes]) if info.source else None


def _since(stored: StoredRun, case: Case, info: RunInfo, past: CheckPast) -> CheckPast:
    """Add to a check's past how its packages and image differ from those of a run in which it passed."""
    then = environment_of(*stored.planned[case.check.id], "candidate")
    now = environment_of(case.job, case.check, "candidate")
    assert then and now
    old, new = stored.info.inventories.get(then.software_key), info.inventories.get(now.software_key)
    image = stored.info.images.get(then.image_key)
    base = stored.info.images.get(then.build.base or "") if then.build else None
    return replace(
        past,
        differences=differences(old, new) if old and new else [],
        good_tag=image.tag if image else None,
        good_base=base.tag if base else None,
        good_defaults=defaults_in_effect(then, stored.info),
    )


def _input_states(run: Run) -> dict[str, str]:
    """Return, for each check, a hash of its variables and of the files that it names."""
    states: dict[str, str] = {}
    for inputs in reversed(read_inputs(run)):
        names, hashes = sorted(inputs.files), {}
        for key, scope in inputs.scopes.items():
            named = [name for path in scope.named for name in (path, *_under(names, path))]
            variables = {name: found for name, found in scope.facts.items() if name.startswith("$")}
            hashes[key] = digest([variables, {name: inputs.files.get(name) for name in named}])
        states |= {check: hashes[key] for check, key in inputs.checks.items()}
    return states


def _under(names: list[str], directory: str) -> list[str]:
    # "0" is the character after "/".
    return names[bisect.bisect_left(names, f"{directory}/") : bisect.bisect_left(names, f"{directory}0")]
