"""Hand jobs to an executor as room, stages and canaries allow, cancel after failures, and retry after faults."""

import functools
import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from seatrial.analysis.checks import Case, case_of, comparison_alpha
from seatrial.analysis.verdict import report_check
from seatrial.core.debug import is_debugging, relay_debug_lines
from seatrial.core.errors import Cancelled
from seatrial.core.plugins.executor import EndedJob, Executor
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, SCORE_KINDS, Cause
from seatrial.core.records.jobs import EVENTS_FILE, LOG_FILE, JobEvent, JobSpec
from seatrial.core.records.plan import Arm, Check, Job, Plan, ServeJob
from seatrial.core.records.report import CheckReport
from seatrial.core.records.results import Attempt, Failure, RunInfo, SkipReason
from seatrial.core.store import Run
from seatrial.core.units import counted
from seatrial.planning.build import canary_jobs, canary_owners
from seatrial.planning.narrowing import keep_checks
from seatrial.runner.executors.workers import Tail
from seatrial.runner.git import changed_or_new
from seatrial.runner.spending import Outlook, Spending
from seatrial.runner.worker.recorder import Recorder

_log = logging.getLogger(__name__)
# How often waiting jobs are offered again, as when another run holds the GPUs.
_OFFER_SECONDS = 0.5


def infrastructure_fault(case: Case, since: int) -> Attempt | None:
    """Return the attempt after number `since`, on either arm, whose infrastructure fault leaves a check undecided."""
    judgement = case.judge()
    if judgement.status != "inconclusive":
        return None
    candidate = case.latest("candidate")
    if candidate and candidate.tests and candidate.outcome == "failed" and candidate.number > since:
        # The test file's other failures are quarantined, or it would not be inconclusive.
        return replace(candidate, cause=judgement.cause) if case.counted_causes() else None
    latest = filter(None, [candidate, case.latest("baseline")])
    return next((a for a in latest if a.cause and a.cause.kind in INFRASTRUCTURE_KINDS and a.number > since), None)


def nodes_at_fault(attempt: Attempt) -> list[str]:
    """Return the nodes that an attempt's failure names, or else all its nodes."""
    nodes = list(filter(None, attempt.host.split(",")))
    return [node for node in nodes if re.search(rf"\bnode {re.escape(node)}[: ]", attempt.summary)] or nodes


@dataclass
class CircuitBreaker:
    """Implements --cancel-after. Once a cause has killed `threshold` jobs, those with all their common traits go too.

    Nothing is cancelled if a job with those traits has passed.
    """

    threshold: int
    _victims: defaultdict[str, dict[str, Job]] = field(default_factory=lambda: defaultdict(dict))
    _causes: dict[str, Cause] = field(default_factory=dict)
    _survivors: set[frozenset[object]] = field(default_factory=set)
    _fatal: list[tuple[frozenset[object], str]] = field(default_factory=list)

    def note(self, job: Job, cases: list[Case]) -> None:
        judged = [case.judge() for case in cases]
        # A failure that decides nothing must not cost the run the checks that do.
        causes = [j.cause for j, c in zip(judged, cases, strict=True) if j.cause and j.cause.line and c.fails_run()]
        for cause in causes:
            # A missed score concerns only its own check, even if another's reads alike.
            if cause.kind not in SCORE_KINDS:
                self._victims[cause.signature][job.id] = job
                self._causes[cause.signature] = cause
        if judged and all(judgement.status == "pass" for judgement in judged):
            self._survivors.add(_traits(job))
        self._fatal = []
        for signature, victims in self._victims.items():
            common = frozenset.intersection(*map(_traits, victims.values()))
            if len(victims) >= self.threshold and not any(common <= traits for traits in self._survivors):
                text = self._causes[signature].text
                self._fatal.append((common, f"cancelled, as {len(victims)} jobs like it had died of: {text}"))

    def cancel_reason(self, job: Job) -> str | None:
        return next((reason for common, reason in self._fatal if common <= _traits(job)), None)


def _traits(job: Job) -> frozenset[object]:
    launch = job.launches["candidate"] if isinstance(job, ServeJob) else None
    images = {launch.environment.image} if launch else {environment.image for environment in job.environments}
    return frozenset(
        {
            ("arch", job.hardware.arch),
            *(("image", image) for image in images),
            *(("entry", check.entry) for check in job.checks),
            *([("model", launch.model), ("engine", launch.kind)] if launch else [("tests", True)]),
        }
    )


class Observer(Protocol):
    """Shows a session's progress."""

    def say(self, message: str) -> None: ...
    def begin(self, run: Run, checks: int) -> None: ...
    def working(self, job: str, event: JobEvent | None) -> None: ...
    def finished(self, check: CheckReport) -> None: ...
    def foresee(self, outlook: Callable[[], Outlook]) -> None: ...


def is_due(case: Case) -> bool:
    """Whether running a check, or running it again, could change its result."""
    if case.lacks_baseline or case.is_final():
        return False
    if case.awaits_baseline():
        return True
    judgement = case.judge()
    # An advisory point is finished once both stacks are measured, though one launch settles nothing.
    return judgement.status not in ("pass", "skipped") and not (case.check.advisory and judgement.changes)


@dataclass(kw_only=True)
class _Task:
    """A job that waits or runs."""

    job: Job
    retries: int
    # The nodes and GPUs on which it has met a fault.
    avoid: frozenset[str] = frozenset()
    cancel_reason: str | None = None
    has_met_dirty_gpu: bool = False
    # Under a budget, it had to leave time for jobs that waited behind it.
    has_yielded: bool = False
    # The number of each check's last attempt before the job started.
    last_attempts: dict[str, int] = field(default_factory=dict)
    reported: set[str] = field(default_factory=set)
    events: Tail | None = None


class Scheduler:
    """Runs jobs on one arm. Test files on the baseline, and experiments, only explain what the candidate did."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        info: RunInfo,
        executor: Executor,
        observer: Observer,
        arm: Arm,
        snapshot: str,
        spending: Spending,
        *,
        is_experiment: bool = False,
    ) -> None:
        self._run, self._plan, self._info, self._arm, self._snapshot = run, plan, info, arm, snapshot
        self._executor, self._observer, self._spending = executor, observer, spending
        self._is_experiment, self._decides = is_experiment, arm == "candidate" and not is_experiment
        self._alpha = comparison_alpha(plan)
        self._planned = {check.id: (job, check) for job, check in plan.checks()}
        self._canary_owners = canary_owners(plan)
        self._waiting: list[_Task] = []
        self._running: dict[str, _Task] = {}
        # How many tasks wait or run, by job and by stage.
        self._open: Counter[str] = Counter()
        self._open_stages: Counter[int] = Counter()
        self._stage_skip_reasons: dict[int, str | None] = {}
        self._first_failure: str | None = None
        self._requeued: set[str] = set()
        threshold = plan.selection.cancel_after
        self._breaker = CircuitBreaker(threshold) if threshold and self._decides else None
        self._worker_logs: dict[str, Tail] = {}
        # Git may read the changed files, so it is asked once, before any job watches them.
        self._changed_since = functools.cache(functools.partial(changed_or_new, Path(plan.root)))

    def run(
        self, jobs: list[Job], skip_reasons: Mapping[str, SkipReason], adopted: list[JobSpec], *, detach: bool
    ) -> bool:
        """Run the jobs, and follow the adopted ones. Return whether all have ended.

        `skip_reasons` go by the id of a job or of a check. With `detach`, return once nothing more can be submitted.
        """
        for spec in adopted:
            self._count_open(spec.job, 1)
            self._watch(_Task(job=spec.job, retries=self._plan.selection.retries))
        for job in jobs:
            reasons = {check.id: skip_reasons.get(check.id) or skip_reasons.get(job.id) for check in job.checks}
            if rest := self._skip(job, reasons):
                self._enqueue(_Task(job=rest, retries=self._plan.selection.retries))
        next_offer = 0.0
        self._observer.foresee(self._outlook)
        while self._waiting or self._running:
            if self._run.cancel_file.exists():
                raise Cancelled
            if self._spending.budget:
                self._stop_spent()
            if time.monotonic() >= next_offer:
                self._start_what_fits()
                next_offer = time.monotonic() + _OFFER_SECONDS
            ended = self._executor.poll() if self._waiting or self._running else []
            for task in list(self._running.values()):
                self._follow(task)
            for one in ended:
                self._conclude(self._running.pop(one.job_id), one)
                next_offer = 0.0
            if detach and not ended:
                return not (self._waiting or self._running)
        return True

    def _outlook(self) -> Outlook:
        tasks = (*self._waiting, *self._running.values())
        return self._spending.outlook(sum(len(task.job.checks) - len(task.reported) for task in tasks))

    def _stop_spent(self) -> None:
        for job_id, task in self._running.items():
            if not task.cancel_reason and self._spending.is_spent_for(task.job):
                task.cancel_reason = self._spending.reason
                self._executor.cancel(job_id)

    def _enqueue(self, task: _Task, *, is_urgent: bool = False) -> None:
        self._spending.wait(task.job)
        self._waiting.insert(0 if is_urgent else len(self._waiting), task)
        self._count_open(task.job, 1)

    def _count_open(self, job: Job, change: int) -> None:
        self._open[job.id] += change
        self._open_stages[job.stage] += change

    def _start_what_fits(self) -> None:
        """Start jobs in the plan's order, except that a job that fits may pass one that does not."""
        too_large: set[object] = set()
        waiting, self._waiting = self._waiting, []
        for place, task in enumerate(waiting):
            size = (task.job.hardware.name, task.job.gpus, task.avoid)
            if size in too_large or self._must_wait(task.job):
                self._waiting.append(task)
            elif not self._start(task):
                too_large.add(size)
                self._waiting.append(task)
                # A queue has room for any job or for none.
                if self._executor.is_queue:
                    self._waiting += waiting[place + 1 :]
                    return

    def _must_wait(self, job: Job) -> bool:
        """Whether an earlier stage or a canary is unfinished. A queue itself holds a job behind submitted canaries."""
        if any(count for stage, count in self._open_stages.items() if stage < job.stage):
            return True
        return any(not (self._executor.is_queue and other in self._running) for other in self._open_canaries(job))

    def _open_canaries(self, job: Job) -> list[str]:
        return [other for other in canary_jobs(job, self._canary_owners) if self._open[other]]

    def _start(self, task: _Task) -> bool:
        """Start a task's job, or skip what cannot run. Return False if it has to go on waiting."""
        whole = task.job
        reason = self._cancel_reason(whole) or self._failed_stage(whole) or self._executor.skip_reason(whole)
        reasons = {check.id: reason or self._failed_canary(whole, check) for check in whole.checks}
        if self._spending.budget and not reason:
            if self._spending.must_wait(whole):
                return False
            paid = self._spending.affordable(whole)
            reasons |= {name: self._spending.reason for name, own in reasons.items() if not own and name not in paid}
        if job := self._skip(whole, reasons):
            task.job, task.last_attempts = job, {check.id: self._last_attempt(check.id) for check in job.checks}
            if is_debugging() and job.id not in self._worker_logs:
                self._worker_logs[job.id] = Tail(self._run.job_dir(job.id) / LOG_FILE)
                # What is there already belongs to earlier workers.
                self._worker_logs[job.id].lines()
            spec = replace(self._spec(job), allowance=self._spending.allowance(job))
            task.has_yielded = spec.allowance is not None and self._spending.has_others_waiting(job)
            try:
                has_started = self._executor.start(spec, task.avoid, self._open_canaries(job))
            except Failure as failure:
                self._skip(job, dict.fromkeys(task.last_attempts, failure))
            else:
                if has_started:
                    _log.debug("%s is started on the %s, with %s", job.id, self._arm, counted(len(job.checks), "check"))
                    self._watch(task)
                return has_started
        self._count_open(task.job, -1)
        self._spending.end(whole.id)
        return True

    def _watch(self, task: _Task) -> None:
        task.events = Tail(self._run.job_dir(task.job.id) / EVENTS_FILE)
        self._running[task.job.id] = task
        self._spending.start(task.job)

    def _cancel_reason(self, job: Job) -> str | None:
        if self._first_failure and self._plan.selection.fail_fast:
            return f"fail-fast: {self._first_failure} had failed"
        return self._breaker.cancel_reason(job) if self._breaker else None

    def _failed_stage(self, job: Job) -> str | None:
        """Name a check of an earlier stage that did not pass. One that never ran, as with --only, does not count."""
        if job.stage == 0 or not self._decides:
            return None
        if job.stage not in self._stage_skip_reasons:
            ids = (check.id for own, check in self._planned.values() if own.stage < job.stage and not check.advisory)
            reasons = (
                f"{case.check.id}, of an earlier stage, did not pass"
                for case in map(self._case, ids)
                if case.attempts and case.judge().status not in ("pass", "skipped") and not case.is_excused()
            )
            self._stage_skip_reasons[job.stage] = next(reasons, None)
        return self._stage_skip_reasons[job.stage]

    def _failed_canary(self, job: Job, check: Check) -> str | None:
        canary = self._plan.canaries.get(check.variant)
        owner = self._canary_owners.get(check.variant)
        if canary and owner and owner.id != job.id and not self._open[owner.id]:
            case = self._case(canary)
            if case.has_broken() and (check.advisory or not case.check.advisory):
                return f"its canary, {canary}, gave no measurement"
        return None

    def _follow(self, task: _Task) -> None:
        if task.job.id in self._worker_logs:
            relay_debug_lines(self._worker_logs[task.job.id].lines())
        for event in task.events.events() if task.events else ():
            self._spending.note(task.job.id, event)
            self._observer.working(task.job.id, event)
            if event.kind == "dirty":
                task.has_met_dirty_gpu |= self._executor.note_fault(event.node, event.text, gpu=event.subject)
            elif event.kind == "done":
                task.reported.add(event.subject)
                self._note_finished(event.subject, task.job.id)
        self._observer.working(task.job.id, None)

    def _conclude(self, task: _Task, ended: EndedJob) -> None:
        job = task.job
        self._count_open(job, -1)
        self._spending.end(job.id)
        if ended.was_dropped and not task.cancel_reason:
            _log.debug("%s was dropped from the queue before it started, and waits again", job.id)
            self._enqueue(_Task(job=job, retries=task.retries, avoid=task.avoid))
            return
        _log.debug("%s has ended, and reported %d of %d checks", job.id, len(task.reported), len(job.checks))
        unreported = [check.id for check in job.checks if check.id not in task.reported]
        lost = [check_id for check_id in unreported if not self._decides or is_due(self._case(check_id))]
        self._skip(job, dict.fromkeys(lost, task.cancel_reason or ended.reason), ",".join(ended.nodes))
        cases = [self._case(check.id) for check in job.checks]
        if self._breaker:
            self._breaker.note(job, cases)
            self._cancel_running()
        if not task.cancel_reason and self._decides:
            self._retry(task, cases)
        if task.has_yielded and not task.cancel_reason and not self._open[job.id]:
            self._settle_later(task, cases)

    def _settle_later(self, task: _Task, cases: list[Case]) -> None:
        """Queue the comparisons that a job left open behind all other jobs, for whatever those leave of the budget."""
        unsettled = {case.check.id for case in cases if case.judge().is_open}
        if unsettled and self._first_failure is None and task.job.id not in self._requeued:
            self._requeued.add(task.job.id)
            (job,) = keep_checks([task.job], lambda _, check: check.id in unsettled)
            self._enqueue(_Task(job=job, retries=task.retries, avoid=task.avoid))

    def _retry(self, task: _Task, cases: list[Case]) -> None:
        """Queue the checks that met an infrastructure fault again, if the job has retries left."""
        found = {case.check.id: infrastructure_fault(case, task.last_attempts.get(case.check.id, 0)) for case in cases}
        faults = {check_id: fault for check_id, fault in found.items() if fault}
        if not faults:
            return
        placed = {tuple(nodes_at_fault(f)): f.cause for f in faults.values() if f.cause and f.cause.kind != "network"}
        for nodes, cause in placed.items():
            if len(nodes) == 1 and not task.has_met_dirty_gpu:
                self._executor.note_fault(nodes[0], cause.text)
        has_retry = task.retries > 0 or task.has_met_dirty_gpu
        if reason := self._executor.skip_reason(task.job) if has_retry else "it has no retries left":
            _log.debug("%s is not tried again after an infrastructure fault: %s", task.job.id, reason)
            return
        # Also retry the checks that these faults left untested, unless a check really failed.
        statuses = {case.check.id: case.judge().status for case in cases}
        held = {name for name, status in statuses.items() if status == "untested" and "fail" not in statuses.values()}
        (job,) = keep_checks([task.job], lambda _, check: check.id in faults or check.id in held)
        first = next(iter(faults.values()))
        self._observer.say(f"trying {job.id} again after an infrastructure fault: {first.summary}")
        again = _Task(job=job, retries=task.retries, avoid=task.avoid)
        # A GPU that does not clear is out of use, so moving off it costs no retry.
        if not task.has_met_dirty_gpu:
            again.retries -= 1
            again.avoid |= {*nodes_at_fault(first), *(gpu.key for gpu in first.gpus)}
        _log.debug("%s has %d retries left, and avoids %s", job.id, again.retries, sorted(again.avoid))
        self._enqueue(again, is_urgent=True)

    def _cancel_running(self, *, spared: str | None = None) -> None:
        for job_id, task in self._running.items():
            if job_id != spared and not task.cancel_reason and (reason := self._cancel_reason(task.job)):
                _log.debug("stopping %s: %s", job_id, reason)
                task.cancel_reason = reason
                self._executor.cancel(job_id)

    def _case(self, check_id: str) -> Case:
        return case_of(self._run, *self._planned[check_id], self._alpha)

    def _last_attempt(self, check_id: str) -> int:
        return max((attempt.number for attempt in self._run.attempts(self._planned[check_id][1])), default=0)

    def _spec(self, job: Job) -> JobSpec:
        plan, info = self._plan, self._info
        ready = (environment for environment in job.all_environments if environment.image_key in info.images)
        keys = {key for environment in ready for key in (environment.image_key, environment.base_key)}
        is_on_baseline = self._is_experiment and self._arm == "baseline"
        commits = {one.source for one in job.all_environments if one.source and is_on_baseline}
        return JobSpec(
            root=plan.root,
            session=info.sessions,
            job=job,
            arm=self._arm,
            is_experiment=self._is_experiment,
            images={key: image for key, image in info.images.items() if key in keys},
            refs=info.refs,
            is_remote=self._executor.is_remote,
            snapshot=self._snapshot,
            changed=[file for commit in sorted(commits) for file in self._changed_since(commit)],
            canaries=[
                check.id for check in job.checks if self._decides and plan.canaries.get(check.variant) == check.id
            ],
            fail_fast=plan.selection.fail_fast and self._decides,
            alpha=self._alpha,
        )

    def _skip(self, job: Job, reasons: Mapping[str, SkipReason | None], nodes: str = "") -> Job | None:
        """Record why each check that has a reason did not run. Return the rest of the job, if any is left."""
        skipped = {check_id: reason for check_id, reason in reasons.items() if reason}
        if not skipped:
            return job
        recorder = Recorder(self._run, self._spec(job), nodes=nodes)
        for check_id, reason in skipped.items():
            recorder.skip(self._planned[check_id][1], reason)
            self._note_finished(check_id, job.id)
        return next(iter(keep_checks([job], lambda _, check: check.id not in skipped)), None)

    def _note_finished(self, check_id: str, job_id: str) -> None:
        if not self._decides:
            return
        checked = report_check(self._run, self._case(check_id))
        self._observer.finished(checked)
        if checked.status == "fail" and not checked.advisory and self._first_failure is None:
            self._first_failure = check_id
            # The worker of the failed check stops by itself.
            self._cancel_running(spared=job_id)
