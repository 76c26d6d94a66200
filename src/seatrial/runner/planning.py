"""Make a plan for this machine from the manifest, history and git, and explain why each job is in it or not."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from seatrial.analysis.history.index import recent_durations
from seatrial.core.errors import InfrastructureError
from seatrial.core.locations import state_dir
from seatrial.core.plugins.checks import installed_kinds
from seatrial.core.records.base import Record
from seatrial.core.records.plan import CommandCheck, Job, Plan
from seatrial.core.records.selection import Selection
from seatrial.infra.gpus.allocation import commonest_kind, visible
from seatrial.infra.gpus.discovery import discover
from seatrial.planning.build import build_plan
from seatrial.planning.context import Durations
from seatrial.planning.diffs import edited_files
from seatrial.planning.imported import require_fresh_import
from seatrial.planning.manifest.load import load_manifest
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.manifest.stack_schema import Hardware
from seatrial.planning.narrowing import answers_to
from seatrial.planning.reach import require_reach
from seatrial.planning.refs import with_baseline_at_ref
from seatrial.planning.triggers import TriggerDecision, decide_triggers
from seatrial.report.wording import one_line
from seatrial.runner.baselines import pin_baseline, with_stored_baseline
from seatrial.runner.events import apply_event, complete_for_event
from seatrial.runner.git import merge_base
from seatrial.runner.recorded_times import with_recorded_times

_log = logging.getLogger(__name__)


def open_manifest(given: Path | None) -> Manifest:
    return load_manifest(given, detect_hardware)


def detect_hardware() -> Hardware | None:
    """Return the commonest kind of GPU that this process may use. An unreadable driver is left to jobs to report."""
    try:
        gpus = commonest_kind(visible(discover(), os.environ))
    except InfrastructureError:
        return None
    return Hardware(arch=gpus[0].arch, gpus=len(gpus)) if gpus else None


class JobReason(Record, frozen=True, kw_only=True):
    id: str
    selected: bool
    reason: str
    # From 1, and None for a job that is left out.
    stage: int | None = None


class Explanation(Record, frozen=True, kw_only=True):
    trigger: str | None
    triggers: list[TriggerDecision]
    reasons: list[JobReason]


def explain(manifest: Manifest, asked: Selection, plan: Plan, left_out: dict[str, str]) -> Explanation:
    selection = plan.selection
    reasons = [
        JobReason(id=job.id, selected=True, reason=_why_selected(job, selection), stage=job.stage + 1)
        for job in plan.jobs
    ]
    return Explanation(
        trigger=selection.trigger,
        triggers=decide_triggers(manifest.triggers, replace(asked, event=selection.event)),
        reasons=reasons + [JobReason(id=name, selected=False, reason=why) for name, why in left_out.items()],
    )


def explain_refusal(manifest: Manifest, decisions: list[TriggerDecision]) -> Explanation:
    names = [*(variant.name for variant in manifest.suites), *(variant.name for variant in manifest.recipes)]
    reasons = [JobReason(id=name, selected=False, reason="no trigger takes the event") for name in names]
    return Explanation(trigger=None, triggers=decisions, reasons=reasons)


def render_explanation(explanation: Explanation) -> str:
    lines = [f"{'in ' if own.taken else 'out'}  trigger {own.name}: {own.reason}" for own in explanation.triggers]
    lines += [f"{'in ' if job.selected else 'out'}  job {job.id}: {job.reason}" for job in explanation.reasons]
    return "".join(f"{line[:5]}{one_line(line[5:])}\n" for line in lines)


def _why_selected(job: Job, selection: Selection) -> str:
    def first(globs: list[str]) -> str | None:
        return next((glob for glob in globs if any(answers_to(job, check, glob) for check in job.checks)), None)

    source = f"trigger '{selection.trigger}'" if selection.trigger else "a run without a trigger"
    scope, only = first(selection.scope), first(selection.only)
    reasons = [f"{source} selects '{scope}'" if scope else f"{source} selects everything"]
    if not edited_files(selection).isdisjoint(check.file for check in job.checks if isinstance(check, CommandCheck)):
        is_chosen = (scope or not selection.scope) and not selection.has_only_edited_tests
        reasons = [*(reasons if is_chosen else ()), "the change edits its test files"]
    elif selection.has_only_edited_tests:
        reasons = ["the change edits what its tests depend on"]
    if only:
        reasons.append(f"--only names '{only}'")
    if selection.cadence:
        reasons.append(f"the cadence is {selection.cadence}")
    if selection.stages:
        reasons.append(f"it is in stage {job.stage + 1}")
    return "; ".join(reasons)


def make_plan(
    manifest: Manifest,
    selection: Selection,
    durations: Durations | None = None,
    *,
    left_out: dict[str, str] | None = None,
    selected: Collection[str] = (),
) -> Plan:
    """Return the plan of a run.

    `left_out` is filled with why each job was not selected. `selected` names the checks that --changed-since chose
    when a run that is now resumed began.
    """
    left_out = {} if left_out is None else left_out
    asked, selection = selection, apply_event(manifest, selection)
    selection, wanted = pin_baseline(selection, state_dir(manifest.root)), None
    # A resumed run already has its commit, and keeps the manifest with which it began.
    if selection.baseline_ref and selection.baseline_ref not in selection.commits:
        require_fresh_import(manifest.path)
    if selection.changed_since:
        from seatrial.runner.changes import changed_since, pin_ref

        commit = pin_ref(manifest.root, selection.changed_since)
        selection = replace(selection, changed_since=commit)
        wanted = changed_since(manifest, selection, commit, selected)
    if durations is None:
        durations = recent_durations(state_dir(manifest.root), for_part=bool(selection.only))
    plan = build_plan(manifest, selection, durations, wanted=wanted, left_out=left_out)
    plan = complete_for_event(manifest, asked, plan, left_out)
    require_reach(manifest, plan, durations)
    is_pull_request = selection.event and selection.event.kind == "pull_request"
    base = merge_base(selection.event, manifest.root) if selection.event and is_pull_request else None
    plan = with_baseline_at_ref(manifest, plan, base)
    _log_selection(plan, left_out)
    for kind in installed_kinds():
        plan = kind.finish_plan(plan)
    plan = with_recorded_times(plan, state_dir(manifest.root), durations)
    return with_stored_baseline(plan) if selection.baseline_run else plan


def _log_selection(plan: Plan, left_out: dict[str, str]) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("the candidate is stack '%s', and the baseline is %s", plan.candidate, plan.baseline or "none")
        for job in plan.jobs:
            _log.debug("%s is selected, as %s", job.id, _why_selected(job, plan.selection))
        for name, reason in left_out.items():
            _log.debug("%s is left out: %s", name, reason)
