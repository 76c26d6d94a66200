"""The `seatrial run` command."""

import argparse
import contextlib
import sys
from pathlib import Path

from msgspec.structs import asdict, replace

from seatrial.cli.flags import add_budget_flag, count_from, state_from
from seatrial.cli.output import print_result
from seatrial.cli.progress import Progress, conclude
from seatrial.cli.selection import add_selection_flags, selection_from
from seatrial.core.errors import UsageError
from seatrial.core.plugins.executor import EXECUTORS, Executor, executor_named
from seatrial.core.records.plan import Plan
from seatrial.core.records.results import DEFAULT_EXECUTOR
from seatrial.core.records.selection import Selection
from seatrial.core.store import Run, find_run, list_runs
from seatrial.planning.manifest.load import find_manifest
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.narrowing import keep_named
from seatrial.report.wording import one_line
from seatrial.runner import lifecycle
from seatrial.runner.events import NothingSelected
from seatrial.runner.planning import make_plan, open_manifest
from seatrial.runner.session import SessionOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_selection_flags(parser)
    add("--resume", nargs="?", const="", metavar="RUN", help="rerun what has not passed in a run (default: latest)")
    add("--reuse", nargs="?", const="", metavar="RUN", help="reuse matching results from a run (default: any run)")
    add("--fail-fast", action="store_true", help="stop at the first failure")
    add_budget_flag(parser)
    add("--retries", type=count_from(0), metavar="N", help="retries after an infrastructure fault (default: 1)")
    add("--cancel-after", type=count_from(1), metavar="N", help="cancel similar jobs once N fail with one cause")
    add("-j", "--jobs", type=count_from(1), metavar="N", help="run at most N jobs at once")
    add("--executor", choices=EXECUTORS, help=f"where jobs run (default: {DEFAULT_EXECUTOR}, or the resumed run's)")
    add("--detach", action="store_true", help="submit the jobs to a queue and exit; --resume collects them")
    add("--dry-run", action="store_true", help="print the scripts for a queue, and submit nothing")
    add("-v", "--verbose", action="store_true", help="show the output of tests and servers")


def run(args: argparse.Namespace) -> int:
    """Run the manifest's checks and give a verdict.

    It exits 0 for a pass or a change that selects nothing, 1 for a failure and 3 if the result is inconclusive.
    """
    try:
        return _run(args)
    except NothingSelected as error:
        document = {"verdict": "skipped", "reason": str(error), "checks": []}
        print_result(args, document, [one_line(f"SKIPPED: {error}")])
        return 0


def _run(args: argparse.Namespace) -> int:
    if args.dry_run:
        return _show_scripts(args)
    if args.detach and args.budget:
        raise UsageError("a budget holds only while Seatrial follows the jobs. Drop --detach, or --budget.")
    if args.detach and not _executor_of(args).is_queue:
        queues = " or ".join(name for name, executor in EXECUTORS.items() if executor.is_queue)
        raise UsageError(f"only jobs in a queue can be left to go on. Add --executor {queues}, or drop --detach.")
    with Progress(echo=sys.stderr if args.verbose else None) as progress:
        if args.resume is None:
            result = lifecycle.start(_new_session(args, progress))
        else:
            stored = _run_to_resume(args)
            result = lifecycle.resume(stored, lambda: _resumed_session(args, stored, progress))
    return conclude(result, as_json=args.json)


def _executor_of(args: argparse.Namespace) -> type[Executor]:
    default = DEFAULT_EXECUTOR if args.resume is None else _run_to_resume(args).info().executor
    return executor_named(args.executor or default)


def _show_scripts(args: argparse.Namespace) -> int:
    if args.resume is not None:
        raise UsageError("--dry-run shows the scripts of a new run. Drop --resume.")
    plan = make_plan(open_manifest(args.file), selection_from(args))
    scripts = _executor_of(args).dry_run(Run(state_from(args) / "runs" / "RUN"), plan)
    document = {"scripts": [{"job": job, "script": script} for job, script in scripts.items()]}
    print_result(args, document, (f"# {one_line(job)}\n{script}" for job, script in scripts.items()))
    return 0


def _new_session(args: argparse.Namespace, progress: Progress) -> SessionOptions:
    manifest = open_manifest(args.file)
    return _session(args, manifest, make_plan(manifest, _with_policy(selection_from(args), args)), progress)


def _resumed_session(args: argparse.Namespace, stored: Run, progress: Progress) -> SessionOptions:
    """The options for --resume. Flags override the first session's, except that --only narrows just this one."""
    # A missing executor is named first, as its settings would be unknown keys in the manifest.
    executor_named(args.executor or stored.info().executor)
    before, asked = stored.plan(), selection_from(args)
    overrides = {key: value for key, value in asdict(asked).items() if value and key not in ("only", "retries")}
    if asked.trigger:
        overrides["has_trigger_of_event"] = False
    manifest = None
    if before.manifest:
        manifest = open_manifest(args.file or _manifest_of(stored, Path(before.root) / before.manifest))
    plan = lifecycle.replan(stored, manifest, _with_policy(replace(before.selection, **overrides), args))
    only = {check.id for job in keep_named(plan.jobs, asked.only) for check in job.checks} if asked.only else None
    return _session(args, manifest, plan, progress, only)


def _session(
    args: argparse.Namespace, manifest: Manifest | None, plan: Plan, progress: Progress, only: set[str] | None = None
) -> SessionOptions:
    return SessionOptions(
        plan=plan,
        executor=args.executor,
        detach=args.detach,
        max_jobs=args.jobs,
        budget=args.budget,
        observer=progress,
        secrets=manifest.secret_values if manifest else {},
        reuse=_reuse_source(args),
        only=only,
    )


def _with_policy(selection: Selection, args: argparse.Namespace) -> Selection:
    given = {name: getattr(args, name) for name in ("retries", "cancel_after")}
    return replace(selection, **{name: value for name, value in given.items() if value is not None})


def _manifest_of(stored: Run, planned_from: Path) -> Path:
    """The path of a stored run's manifest. The checkout may have been moved or copied, with or without the run."""
    state = stored.directory.parent.parent
    places = [state.parent / planned_from.name, planned_from] if state.name == ".seatrial" else [planned_from]
    return next((place for place in places if place.exists()), Path(planned_from.name))


def _run_to_resume(args: argparse.Namespace) -> Run:
    """The named run, or else this manifest's latest. Several manifests may share one state directory."""
    state = state_from(args)
    with contextlib.suppress(UsageError):
        path = find_manifest(args.file) if args.file else None
        root = (path.parent if path else Path()).resolve()
        for stored in [] if args.resume else reversed(list_runs(state)):
            plan = stored.plan()
            if Path(plan.root) == root and (path is None or plan.manifest == path.name):
                return stored
    return find_run(state, args.resume)


def _reuse_source(args: argparse.Namespace) -> Run | bool:
    """The run whose results may be reused, or True for any run, or False for none."""
    if not args.reuse:
        return args.reuse is not None
    named = find_run(state_from(args), args.reuse)
    named.plan()  # Fail now if the run cannot be read.
    return named
