"""Start, resume and cancel runs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from seatrial import __version__
from seatrial.analysis.verdict import judge_run
from seatrial.core.errors import UsageError
from seatrial.core.locations import state_dir
from seatrial.core.plugins.checks import absence_of, start_session
from seatrial.core.plugins.executor import ExecutorContext, executor_named
from seatrial.core.records.plan import Check, CommandCheck, Plan
from seatrial.core.records.results import DEFAULT_EXECUTOR, RunInfo
from seatrial.core.records.selection import Selection
from seatrial.core.store import Run, create_run
from seatrial.core.units import counted
from seatrial.planning.inputs import hash_file
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.narrowing import keep_checks, map_checks
from seatrial.planning.refs import MERGE_BASE
from seatrial.planning.triggers import NoTrigger
from seatrial.report.files import store_reports
from seatrial.runner.baselines import adopt_baseline
from seatrial.runner.dockerfiles import read_build_defaults
from seatrial.runner.events import NothingSelected
from seatrial.runner.experiments import adopt_stored_results
from seatrial.runner.git import merge_base, read_source, with_changes
from seatrial.runner.inputs.comparing import differing, resume_error
from seatrial.runner.inputs.files import note_activity
from seatrial.runner.origin import read_origin
from seatrial.runner.planning import make_plan
from seatrial.runner.prepare import StackPreparer
from seatrial.runner.refusals import check_runnable
from seatrial.runner.session import RunResult, Session, SessionOptions, clean_up

_CANCEL_SECONDS = 200.0
_START_ANEW = "Undo the change, or start a new run without --resume."


def replan(run: Run, manifest: Manifest | None, selection: Selection) -> Plan:
    """Return the plan to resume with. Time limits and test files may have changed, but not what the checks are.

    A change selects as it is today, so the run cannot go on if it has come to select other checks.
    """
    stored = run.plan()
    if manifest is None:
        plan = _with_current_files(stored)
    else:
        # The same estimates give the same shards.
        durations = {
            (job.hardware.name, check.subject): check.est_seconds for job, check in stored.checks() if check.est_seconds
        }
        planned = {check.id for _, check in stored.checks()}
        try:
            plan = make_plan(manifest, _undecided(run, manifest.root, selection), durations, selected=planned)
        except (NothingSelected, NoTrigger) as error:
            raise resume_error(run, [" ".join(str(error).split())], _START_ANEW) from error
        if selection.has_trigger_of_event and plan.selection.trigger != selection.trigger:
            raise resume_error(run, [f"trigger '{plan.selection.trigger}' now takes the change"], _START_ANEW)
        variants = {check.variant for _, check in stored.checks()}
        jobs = keep_checks(plan.jobs, lambda _, c: c.id in planned or not (c.is_implied and c.variant in variants))
        plan = replace(plan, jobs=jobs)
    if changes := list(_plan_changes(run, stored, plan)):
        raise resume_error(run, changes, _START_ANEW)
    return plan


def _undecided(run: Run, root: Path, selection: Selection) -> Selection:
    """Return a stored selection without what its diff decided. The change must start where it did."""
    event = selection.event
    if event and event.kind == "pull_request" and not (event.head or event.is_queued):
        then, now = selection.commits.get(MERGE_BASE, event.base), merge_base(replace(event, base=event.target), root)
        if then and now and then != now:
            raise resume_error(run, [f"the merge base has moved from {then[:10]} to {now[:10]}"], _START_ANEW)
    if event and event.base and event.changed is not None and not event.has_given_changes:
        unknown = replace(event, changed=None)
        if with_changes(unknown, root).changed is not None:
            event = unknown
        elif read_source(root) != run.info().source:
            problem = f"the checkout has changed, and git cannot compare it with the base, {event.base}"
            raise resume_error(run, [problem], "Fetch that commit, or start a new run without --resume.")
    if selection.has_trigger_of_event:
        selection = replace(selection, trigger=None, builds=[], has_only_edited_tests=False)
    return replace(selection, event=event, diff=None)


def _with_current_files(plan: Plan) -> Plan:
    def current(check: CommandCheck) -> CommandCheck:
        return replace(check, inputs={check.file: hash_file(Path(plan.root) / check.file)})

    return replace(plan, jobs=map_checks(plan.jobs, current))


def _plan_changes(run: Run, stored: Plan, plan: Plan) -> Iterator[str]:
    before, now = ({check.id: check for _, check in which.checks()} for which in (stored, plan))
    has_other_diff = stored.selection.diff != plan.selection.diff
    new, gone = ("is now selected", "is no longer selected") if has_other_diff else ("is new", "is gone")
    for check_id, check in now.items():
        if check_id not in before:
            yield f"{check_id} {new}"
        else:
            yield from _check_changes(run, before[check_id], check, plan)
    yield from (absence_of(check) or f"{name} {gone}" for name, check in before.items() if name not in now)


def _check_changes(run: Run, before: Check, now: Check, plan: Plan) -> Iterator[str]:
    for part, value in before.definition.items():
        if now.definition.get(part) == value:
            continue
        if part == "stack":
            yield f"stack '{plan.candidate}' has changed, or the environment of {now.variant}"
        else:
            yield f"the {part} of {now.variant} has changed"
    # Evidence made with other inputs is ignored, so what was never measured may be mended and tried again.
    if not isinstance(now, CommandCheck) and any(attempt.outcome == "completed" for attempt in run.attempts(before)):
        yield from (f"{file} has changed" for file in sorted(differing(before.inputs, now.inputs)))


def start(options: SessionOptions) -> RunResult:
    check_runnable(options.plan)
    executor_named(options.executor or DEFAULT_EXECUTOR).check_available()
    with _new_run(options) as (run, info):
        return Session(options, run, info).run()


def create(options: SessionOptions) -> Run:
    """Create a run that other machines will carry out. Its names are resolved, and nothing is pulled, built or run."""
    with _new_run(options) as (run, info):
        info = replace(info, sessions=0)
        run.save(options.plan, info)
        root, say = Path(options.plan.root), options.observer.say
        StackPreparer(root, run.directory, run.owner, info, say, run.save_info).resolve(options.plan.jobs)
        adopt_baseline(run, options.plan)
        # The machines that carry the run out have no history.
        adopt_stored_results(run, options.plan, options.plan.jobs)
        start_session(run, options.plan)
        return run


@contextlib.contextmanager
def _new_run(options: SessionOptions) -> Iterator[tuple[Run, RunInfo]]:
    root = Path(options.plan.root)
    run = create_run(options.home or state_dir(root), state_dir(root))
    with run.locked():
        source, origin = read_source(root), read_origin(root, options.plan.selection.event)
        info = RunInfo(id=run.id, created=time.time(), seatrial=__version__, source=source, origin=origin)
        info = replace(info, build_defaults=read_build_defaults(options.plan))
        yield run, replace(info, images=dict(options.images), refs=dict(options.refs))


def resume(run: Run, make_options: Callable[[], SessionOptions]) -> RunResult:
    """Run what has not passed, in a new session. A session that left jobs in a queue is continued instead.

    What a killed session left on this machine is ended before `make_options` is called, which may refuse to go on.
    """
    with run.locked():
        info = run.info()
        ended = 0 if info.is_open else clean_up(run, info)
        if ended:
            note_activity(run)
        options = make_options()
        if ended:
            options.observer.say(f"ended {counted(ended, 'process', 'processes')} that the run had left behind")
        if info.is_open and options.executor not in (None, info.executor):
            raise UsageError(f"run {run.id} may still have jobs on {info.executor}. End them with `seatrial cancel`.")
        check_runnable(options.plan)
        executor_named(options.executor or info.executor).check_available()
        if not (info.is_open or options.is_part):
            info = _without_outdated_builds(info, options.plan)
        return Session(options, run, info if info.is_open else replace(info, sessions=info.sessions + 1)).run()


def _without_outdated_builds(info: RunInfo, plan: Plan) -> RunInfo:
    """Unpin the images that the run only builds, if the checkout has changed. No check's inputs speak for them."""
    if not plan.builds or read_source(Path(plan.root)) == info.source:
        return info
    keys = {build.environment.base_key for build in plan.builds}
    return replace(info, images={key: image for key, image in info.images.items() if key not in keys})


def cancel(run: Run, say: Callable[[str], None]) -> None:
    """Stop a run. A session that is at work on it sees the request, stops its jobs, and then frees the lock."""
    run.cancel_file.touch()
    with run.locked(_CANCEL_SECONDS):
        info = run.info()
        if info.is_open:
            executor_type = executor_named(info.executor)
            executor_type.check_available()
            executor = executor_type(ExecutorContext(run=run, say=say, note=say))
            executor.adopt()
            executor.close()
            run.save_info(replace(info, is_open=False))
        clean_up(run, info)
        store_reports(run, judge_run(run, has_ended=True))
