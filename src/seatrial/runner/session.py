"""One session of a run: prepare the stacks, run every check that has not passed yet, and judge the run."""

import contextlib
import dataclasses
import logging
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from seatrial.analysis.checks import Case, case_of
from seatrial.analysis.history.index import refresh_index
from seatrial.analysis.verdict import cases, judge_run
from seatrial.core.checkouts import note_untracked, remove_checkouts
from seatrial.core.debug import mask_in_debug_log
from seatrial.core.errors import Cancelled, InfrastructureError
from seatrial.core.locations import state_dir
from seatrial.core.plugins.checks import start_session
from seatrial.core.plugins.executor import ExecutorContext, executor_named
from seatrial.core.records.budget import Budget
from seatrial.core.records.jobs import JobSpec
from seatrial.core.records.plan import Arm, Check, CommandCheck, Job, Plan, SuiteJob
from seatrial.core.records.report import Report
from seatrial.core.records.results import Inputs, PinnedImage, RunInfo, SkipReason
from seatrial.core.secrets import exported
from seatrial.core.store import Run, list_runs, read_inputs, write_inputs
from seatrial.core.units import counted
from seatrial.infra.containers.node import drop_staged
from seatrial.infra.containers.runtime import remove_containers
from seatrial.infra.processes.ownership import end_marked
from seatrial.planning.narrowing import keep_checks
from seatrial.report.files import store_reports
from seatrial.runner.baselines import adopt_baseline
from seatrial.runner.blaming import note_past
from seatrial.runner.dockerfiles import read_build_defaults
from seatrial.runner.experiments import (
    adopt_stored_results,
    baseline_experiments,
    rerun_experiments,
    searches_for_lost_tests,
)
from seatrial.runner.git import read_source
from seatrial.runner.inputs import comparing, files
from seatrial.runner.inputs.survey import Survey
from seatrial.runner.preflight_job import prepare_remotely, seconds_for
from seatrial.runner.prepare import StackPreparer, uses_of
from seatrial.runner.priorities import by_priority
from seatrial.runner.reuse import Reuser
from seatrial.runner.scheduler import Observer, Scheduler, is_due
from seatrial.runner.spending import Spending
from seatrial.runner.worker.recorder import secrets_of_job
from seatrial.serving.models import download_models

_log = logging.getLogger(__name__)
# With the first measurement these make five, of which three must agree.
_MAX_REMEASUREMENTS = 4


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """What a session is to run, and how."""

    plan: Plan
    observer: Observer
    # None keeps the executor of the session before, or takes the default one.
    executor: str | None = None
    detach: bool = False
    max_jobs: int | None = None
    budget: Budget | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether to reuse earlier results, or the one run to take them from.
    reuse: Run | bool = False
    # The ids of the checks that this session runs. The plan stays whole.
    only: set[str] | None = None
    # The checks outside `only` run on other machines, whose inputs cannot be seen from this one.
    is_part: bool = False
    # Where to keep the run instead of the state directory.
    home: Path | None = None
    # Images and branches that are pinned from the start.
    images: Mapping[str, PinnedImage] = field(default_factory=dict)
    refs: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RunResult:
    report: Report
    was_interrupted: bool
    # The run's jobs go on in a queue.
    is_detached: bool = False


def clean_up(run: Run, info: RunInfo) -> int:
    """Remove a run's processes, containers and temporary files from this machine. Return how many processes ended."""
    ended = end_marked(run.owner)
    files.drop_snapshots(run)
    for runtime in {image.runtime for image in info.images.values() if image.runtime}:
        with contextlib.suppress(InfrastructureError):
            remove_containers(runtime, run.owner)
    root = Path(run.plan().root)
    drop_staged(run.directory, root)
    remove_checkouts(run.owner, root)
    return ended


class Session:
    def __init__(self, options: SessionOptions, run: Run, info: RunInfo) -> None:
        self._options, self._plan, self._run, self._root = options, options.plan, run, Path(options.plan.root)
        self._spending = Spending(options.budget)
        # An earlier command began this session, and left its jobs in a queue.
        self._is_continued = info.is_open
        name = options.executor or info.executor
        _log.debug("session %d of run %s, with the executor %s", info.sessions, run.id, name)
        self._survey = Survey(self._root, options.plan.manifest, run.owner)
        with exported(options.secrets):
            mask_in_debug_log(secret for job in options.plan.jobs for secret in secrets_of_job(job))
            self._inputs, info = self._record_inputs(info)
        tests = [check.file for _, check in options.plan.checks() if isinstance(check, CommandCheck)]
        self._snapshot = self._survey.snapshot(tests)
        self._snapshot_name = files.save_snapshot(run, self._snapshot)
        if not self._is_continued and _runs_another_commit(options.plan):
            note_untracked(run.owner, self._root, self._survey.was_made_by_a_run)
        max_jobs = options.max_jobs or (sys.maxsize if options.detach else None)
        context = ExecutorContext(run=run, say=options.observer.say, note=self._note, max_jobs=max_jobs)
        self._executor = executor_named(name)(context)
        self._info = replace(info, executor=name, is_open=self._executor.is_queue, newest_run=self._newest_run())

    def run(self) -> RunResult:
        self._run.cancel_file.unlink(missing_ok=True)
        self._run.save(self._plan, self._info)
        was_interrupted = is_detached = False
        try:
            with exported(self._options.secrets), files.noting_activity(self._run):
                is_detached = not self._run_checks()
        except (KeyboardInterrupt, Cancelled):
            was_interrupted = True
        finally:
            if not is_detached:
                with _uninterrupted():
                    self._close()
        with _uninterrupted():
            report = judge_run(self._run, has_ended=not is_detached)
            if not is_detached:
                store_reports(self._run, report)
        if self._options.home is None:
            refresh_index(state_dir(self._root))
        return RunResult(report, was_interrupted, is_detached)

    def _close(self) -> None:
        self._executor.close()
        if note := files.note_on_changes(self._run, self._snapshot):
            self._note(note)
        clean_up(self._run, self._info)
        write_inputs(self._run, self._survey.close(self._inputs))
        self._save(replace(self._info, is_open=False, newest_run=self._newest_run()))

    def _record_inputs(self, info: RunInfo) -> tuple[Inputs, RunInfo]:
        """Record the checks' inputs, and set aside the results that were made with other inputs."""
        options, run = self._options, self._run
        own = keep_checks(self._plan.jobs, lambda _, check: not options.is_part or check.id in (options.only or ()))
        records = read_inputs(run)
        inputs = self._survey.take(own, info.sessions, earlier=comparing.unclosed(run, info, records))
        checks: list[Check] = [check for job in own for check in job.checks]
        if self._is_continued:
            if not records:
                return replace(inputs, doubt=comparing.UNRECORDED), info
            comparing.require_unchanged(run, self._survey, records[0], inputs, checks)
            return records[0], info
        if info.sessions > 1:
            changes = comparing.Changes(self._survey, records, inputs, checks)
            tried = [case for case in cases(run, self._plan) if case.check.id in inputs.checks]
            if message := comparing.set_aside(run, tried, changes, may_refuse=not options.is_part):
                options.observer.say(message)
            if not options.is_part:
                info = replace(info, source=read_source(self._root), build_defaults=read_build_defaults(self._plan))
                info = comparing.without_stale_builds(info, own, changes)
        write_inputs(run, inputs)
        return inputs, replace(info, inventories=info.inventories | self._survey.inventories)

    def _newest_run(self) -> str | None:
        runs = list_runs(state_dir(self._root))
        return runs[-1].id if runs else None

    def _run_checks(self) -> bool:
        """Run the checks that are due, and return whether every job has ended."""
        options, adopted = self._options, self._executor.adopt()
        busy = {spec.job.id for spec in adopted}
        if adopted:
            options.observer.say(f"taking up {counted(len(adopted), 'job')} that had been submitted")
        if self._plan.builds and not options.is_part:
            run, say = self._run, options.observer.say
            StackPreparer(self._root, run.directory, run.owner, self._info, say, self._save).build(self._plan.builds)
        jobs, misses = self._due_jobs(busy), self._narrow_misses()
        skip_reasons = self._prepare(
            [job for job in (*misses, *jobs) if self._executor.skip_reason(job) is None], "candidate"
        )
        adopt_baseline(self._run, self._plan)
        if not options.is_part:
            start_session(self._run, self._plan)
        if options.reuse:
            self._reuse(skip_reasons)
        if options.reuse or self._plan.selection.baseline_run:
            jobs = self._due_jobs(busy)
        ready = [
            job for job in _without_skipped([*misses, *jobs], skip_reasons) if self._executor.skip_reason(job) is None
        ]
        skip_reasons |= download_models(ready, self._root, options.observer.say)
        options.observer.begin(
            self._run, sum(len(job.checks) for job in (*misses, *jobs, *(spec.job for spec in adopted)))
        )
        # Narrow misses go first, so that one which is outvoted holds back no later stage.
        if misses and not adopted and not self._measure_again(skip_reasons):
            return False
        if not self._schedule(jobs, skip_reasons, adopted, "candidate"):
            return False
        if self._is_continued and not adopted and not self._measure_again(skip_reasons):
            return False
        return options.home is not None or self._explain_failures(adopted)

    def _due_jobs(self, busy: set[str]) -> list[Job]:
        """Return the jobs, with only the checks that this session still has to run."""
        due = set()
        for case in cases(self._run, self._plan):
            if case.job.id in busy:
                decision = "is in the queue"
            elif self._options.only is not None and case.check.id not in self._options.only:
                decision = "was not asked for"
            elif not is_due(case):
                decision = "is settled"
            elif self._is_continued and self._is_tried(case):
                decision = "was tried earlier in this session"
            else:
                decision = "is due"
                due.add(case.check.id)
            if _log.isEnabledFor(logging.DEBUG):
                so_far = f"{counted(len(case.attempts), 'attempt')} so far, and the status {case.judge().status}"
                _log.debug("%s %s, with %s", case.check.id, decision, so_far)
        return keep_checks(self._plan.jobs, lambda _, check: check.id in due)

    def _is_tried(self, case: Case) -> bool:
        return any(attempt.session == self._info.sessions for attempt in case.attempts)

    def _prepare(self, jobs: list[Job], test_arm: Arm) -> dict[str, SkipReason]:
        """Prepare the jobs' stacks: images on a node of the kind that will run them, and the host's software here."""
        run, say, executor = self._run, self._options.observer.say, self._executor
        by_hardware: defaultdict[str | None, list[Job]] = defaultdict(list)
        for job in jobs:
            is_remote = executor.is_remote and any(environment.image for environment in job.all_environments)
            fitted = replace(job, hardware=executor.hardware_of(job))
            by_hardware[job.hardware.name if is_remote else None].append(fitted)
        skip_reasons: dict[str, SkipReason] = {}
        for hardware, own in by_hardware.items():
            uses = uses_of(own, test_arm=test_arm)
            if hardware and (prefix := executor.command_prefix(own[0].hardware, seconds_for(uses))):
                skip_reasons |= prepare_remotely(run, self._root, own, test_arm, prefix, say)
                self._info = run.info()
            else:
                preparer = StackPreparer(
                    self._root, run.directory, run.owner, self._info, say, self._save, known=self._survey.inventories
                )
                url_jobs = [job for job in own if not uses_of([job])]
                skip_reasons |= preparer.prepare(uses, is_for_blame=test_arm == "baseline", url_jobs=url_jobs)
        return skip_reasons

    def _reuse(self, skip_reasons: Mapping[str, SkipReason]) -> None:
        named = self._options.reuse if isinstance(self._options.reuse, Run) else None
        reuser = Reuser(self._run, self._plan, self._survey, self._inputs, named)
        ids = {check.id for job in _without_skipped(self._plan.jobs, skip_reasons) for check in job.checks}
        reused = [case for case in cases(self._run, self._plan) if case.check.id in ids and reuser.reuse(case)]
        why = f"; others no longer hold: {comparing.in_brief(reuser.changes)}" if reuser.changes else ""
        self._options.observer.say(f"reusing {counted(len(reused), 'result')}{why}")

    def _narrow_misses(self) -> list[Job]:
        """Return the checks that narrowly missed a fixed limit in an earlier session, and are still unsettled."""
        if self._info.sessions == 1:
            return []
        missed = set()
        for case in cases(self._run, self._plan):
            is_asked_for = self._options.only is None or case.check.id in self._options.only
            before = dataclasses.replace(case, attempts=[a for a in case.attempts if a.session < self._info.sessions])
            since = sum(attempt.arm == "candidate" for attempt in case.attempts[len(before.attempts) :])
            if is_asked_for and since < _MAX_REMEASUREMENTS and case.may_measure_again() and before.fails_run():
                missed.add(case.check.id)
        return keep_checks(self._plan.jobs, lambda _, check: check.id in missed)

    def _measure_again(self, skip_reasons: Mapping[str, SkipReason]) -> bool:
        """Measure narrow misses until they are settled. Return whether every job has ended."""
        for _ in range(_MAX_REMEASUREMENTS):
            if not (jobs := self._narrow_misses()):
                break
            self._options.observer.say("measuring again what narrowly missed a fixed limit")
            if not self._schedule(jobs, skip_reasons, [], "candidate"):
                return False
        return True

    def _explain_failures(self, adopted: list[JobSpec]) -> bool:
        """Look for lost tests on the baseline, and make the experiments for blame. Return whether all have ended."""
        run, plan, say = self._run, self._plan, self._options.observer.say
        all_cases = cases(run, plan)
        failed = [case for case in all_cases if case.judge().cause]
        if jobs := searches_for_lost_tests(plan, self._unexplained(all_cases, adopted)):
            say(f"running tests {'on the baseline' if plan.baseline else 'at the merge base'}, to look for lost tests")
        if not self._schedule(jobs, self._prepare(jobs, "baseline"), adopted, "baseline"):
            return False

        def unexplained() -> list[Case]:
            return self._unexplained([case_of(run, case.job, case.check, case.alpha) for case in failed], adopted)

        # History says how many tries a failure needs.
        note_past(run, plan, self._info, all_cases, state_dir(self._root))
        skip_reasons: dict[str, SkipReason] = {}
        if jobs := baseline_experiments(run, plan, unexplained()):
            # Stored results may spare a build. Those of another image can be matched only once that is pinned.
            adopt_stored_results(run, plan, jobs)
            skip_reasons = self._prepare(baseline_experiments(run, plan, unexplained()), "baseline")
            adopt_stored_results(run, plan, jobs)
            # The baseline's packages, which are known by now, may be a reason to doubt it.
            note_past(run, plan, self._info, all_cases, state_dir(self._root))
            if jobs := baseline_experiments(run, plan, unexplained()):
                say(f"running failed tests {'at the merge base' if _has_merge_base(jobs) else 'on the baseline'}")
        if not self._schedule(jobs, skip_reasons, adopted, "baseline", is_experiment=True):
            return False
        # `seatrial suite` runs each file as often as the runner that it replaces does.
        if jobs := rerun_experiments(run, plan, unexplained()) if plan.manifest else []:
            say("running failed checks again, to rule out a flake")
        return self._schedule(jobs, {}, adopted, "candidate", is_experiment=True)

    def _unexplained(self, found: list[Case], adopted: list[JobSpec]) -> list[Case]:
        """Return those of the checks that this session has tried, and that no job in a queue is explaining."""
        busy = {spec.job.id for spec in adopted if not spec.decides}
        return [case for case in found if self._is_tried(case) and case.job.id not in busy]

    def _schedule(
        self,
        jobs: list[Job],
        reasons: Mapping[str, SkipReason],
        adopted: list[JobSpec],
        arm: Arm,
        *,
        is_experiment: bool = False,
    ) -> bool:
        """Run jobs, and follow those of the same sort in `adopted`, which leave it. Return whether all have ended."""
        options = self._options
        scheduler = Scheduler(
            self._run,
            self._plan,
            self._info,
            self._executor,
            options.observer,
            arm,
            self._snapshot_name,
            self._spending,
            is_experiment=is_experiment,
        )
        if options.budget:
            jobs = by_priority(jobs, options.budget, state_dir(self._root))
        own = [spec for spec in adopted if (spec.arm, spec.is_experiment) == (arm, is_experiment)]
        has_ended = scheduler.run(jobs, reasons, own, detach=options.detach)
        if has_ended:
            adopted[:] = [spec for spec in adopted if spec not in own]
        return has_ended

    def _save(self, info: RunInfo) -> None:
        self._info = info
        self._run.save_info(info)

    def _note(self, note: str) -> None:
        self._options.observer.say(note)
        self._save(replace(self._info, notes=list(dict.fromkeys([*self._info.notes, note]))))


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM, so that a second Ctrl-C cannot cut short the cleanup that the first began."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _runs_another_commit(plan: Plan) -> bool:
    return _has_merge_base(plan.jobs) or any(one.source for job in plan.jobs for one in job.all_environments)


def _has_merge_base(jobs: list[Job]) -> bool:
    return any(step.merge_base for job in jobs if isinstance(job, SuiteJob) for step in job.steps)


def _without_skipped(jobs: list[Job], skip_reasons: Mapping[str, SkipReason]) -> list[Job]:
    return keep_checks(jobs, lambda job, check: job.id not in skip_reasons and check.id not in skip_reasons)
