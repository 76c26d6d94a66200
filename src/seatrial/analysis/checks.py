"""Judge one check from all its attempts, which together are a `Case`, and find its counterpart in a stored run.

The check's kind judges the evidence. Failed attempts, missing baselines and quarantine work the same for every kind.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from seatrial.analysis.repeats import LimitCount, follows_candidate, is_narrow_miss
from seatrial.analysis.statistics import ERROR_RATE
from seatrial.core.plugins.checks import Measurements, absence_of, kind_of
from seatrial.core.records.cause import SCORE_KINDS, Cause
from seatrial.core.records.earlier_runs import Coverage, StoredBaseline, StoredResult
from seatrial.core.records.gpus import Gpu
from seatrial.core.records.plan import (
    Arm,
    Check,
    CommandCheck,
    Job,
    Plan,
    ServeJob,
    SuiteJob,
    differing_settings,
    environment_of,
)
from seatrial.core.records.report import CheckReport, Judgement, Status
from seatrial.core.records.results import Attempt, Evidence, Inputs, Outcome, RunInfo, TestResult
from seatrial.core.store import Run, read_baseline, read_coverage, read_inputs

_STATUS_OF: dict[Outcome, Status] = {
    "completed": "pass",
    "failed": "fail",
    "blocked": "inconclusive",
    "untested": "untested",
}


@dataclass(frozen=True)
class Counterpart:
    """A stored run's result for a check, and how what it measured differs from what the check measures."""

    result: StoredResult
    differences: list[str]
    # Its evidence was measured by that run itself, in full, and describes the planned point.
    is_sound: bool


class StoredRun:
    """A run whose files are each read at most once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.plan = run.plan()

    @functools.cached_property
    def info(self) -> RunInfo:
        return self.run.info()

    @functools.cached_property
    def planned(self) -> dict[str, tuple[Job, Check]]:
        return {check.id: (job, check) for job, check in self.plan.checks()}

    @functools.cached_property
    def _inputs(self) -> list[Inputs]:
        return read_inputs(self.run)

    def inputs_of(self, check_id: str) -> Inputs | None:
        """Return the inputs of the latest session that had a check."""
        return next((inputs for inputs in self._inputs if check_id in inputs.checks), None)

    def variables_of(self, check_id: str) -> dict[str, str]:
        """Return the hashes of the variables that a check last saw."""
        facts = inputs.scope_of(check_id).facts if (inputs := self.inputs_of(check_id)) else {}
        return {name: found for name, found in facts.items() if name.startswith("$")}

    def counterpart(self, job: Job, check: Check) -> Counterpart | None:
        """Return this run's result for another run's check, or None if it has none."""
        stored_job, stored = self.planned.get(check.id, (job, None))
        if stored is None or type(stored) is not type(check):
            return None
        done = [a for a in self.run.attempts(stored) if a.arm == "candidate" and a.outcome == "completed"]
        if not done:
            return None
        evidence = [attempt.evidence.as_baseline() for attempt in done if attempt.evidence]
        return Counterpart(
            StoredResult(run=self.run.id, gpu=gpu_model(done[-1].gpus), evidence=evidence),
            differences((stored_job, stored), (job, check), evidence),
            is_sound=not any(one.doubt for one in evidence) and not any(attempt.reused_from for attempt in done),
        )


def gpu_model(gpus: Iterable[Gpu]) -> str | None:
    return ", ".join(sorted({gpu.name or gpu.arch for gpu in gpus})) or None


def differences(stored: tuple[Job, Check], present: tuple[Job, Check], evidence: Sequence[Evidence] = ()) -> list[str]:
    """Return a phrase for each way in which two checks measure different things. Their stacks are meant to differ."""
    old, new = (environment_of(*which, "candidate") for which in (stored, present))
    # A plan does not tell a suite's variables from its stack's, so they count only within one stack.
    is_one_stack = old is not None and new is not None and old.stack == new.stack
    before, now = (_traits(*which, present[1].is_statistical, is_one_stack) for which in (stored, present))
    own = present[1].differences_from(stored[1], evidence) if type(stored[1]) is type(present[1]) else []
    return differing_settings(before, now) + own


def _traits(job: Job, check: Check, with_command: bool, with_variables: bool) -> dict[str, object]:
    # A job whose GPUs are optional may have had none. Its attempts say which it had.
    gpus = 0 if job.gpus_optional else job.gpus
    if check.point:
        gpus = job.gpus or check.point.gpus
    traits: dict[str, object] = {"hardware": job.hardware.arch or job.hardware.vendor, "the GPU count": gpus}
    if isinstance(job, ServeJob):
        launch = job.launches["candidate"]
        traits |= {"the model": launch.model, "the model's revision": launch.revision}
    elif isinstance(check, CommandCheck) and with_command:
        environment = environment_of(job, check, "candidate")
        traits["the command"] = f"`{' '.join(check.argv[1:])}`"
        if environment and with_variables:
            traits |= {f"`env.{name}`": value for name, value in environment.env.items()}
    return traits


def comparison_alpha(plan: Plan) -> float:
    """Return each gating comparison's share of the run's one chance of a false alarm."""
    return ERROR_RATE / max(1, sum(check.is_statistical and not check.advisory for _, check in plan.checks()))


@dataclass(frozen=True)
class Case:
    """A check and its attempts, oldest first. A kind's `case_type` may override any public method."""

    job: Job
    check: Check
    attempts: list[Attempt]
    alpha: float
    # None unless it is compared with stored runs.
    stored: StoredBaseline | None = None
    coverage: Coverage = field(default_factory=Coverage)
    # It belongs to a finished run that `compare` sets against another.
    is_closed: bool = False
    # The attempts that were made to assign blame.
    experiments: list[Attempt] = field(default_factory=list)

    @property
    def tests(self) -> list[TestResult]:
        """Its single tests, judged."""
        return []

    def awaits_baseline(self) -> bool:
        """Return whether it has yet to run on the baseline, though it has not failed."""
        return False

    def may_retry(self, arm: Arm, cause_kinds: Collection[str]) -> bool:
        """Return whether the manifest allows another try of all that failed with these kinds of cause."""
        return True

    def at_end(self, report: CheckReport) -> CheckReport:
        """Return its report once no further attempt is to come."""
        return report

    def after(self, earlier: CheckReport, earlier_run: StoredRun, own_run: StoredRun) -> "Case":
        """Return the case with what it must know of an earlier run that `compare` sets it against."""
        return self

    def amend(self, judged: Judgement) -> Judgement:
        """Return the judgement of its attempts with anything else that counts."""
        return judged

    def latest(self, arm: Arm) -> Attempt | None:
        """Return a stack's latest attempt. One that never started does not hide an earlier one that did."""
        own = [attempt for attempt in self.attempts if attempt.arm == arm]
        return max(own, key=lambda attempt: (attempt.has_run, attempt.number), default=None)

    @property
    def has_baseline_stack(self) -> bool:
        return environment_of(self.job, self.check, "baseline") is not None

    @property
    def is_compared(self) -> bool:
        # A check that compares within its attempt has no use for stored results.
        has_stored = self.stored is not None and not kind_of(self.check).evidence_type.is_conclusive
        return self.check.uses_baseline and (has_stored or self.has_baseline_stack)

    @property
    def lacks_baseline(self) -> bool:
        return self.check.needs_baseline and not self.is_compared

    def is_measured(self) -> bool:
        candidate = self.latest("candidate")
        return candidate is not None and candidate.outcome == "completed"

    def has_broken(self) -> bool:
        """Return whether the candidate was tried and gave no evidence."""
        candidate = self.latest("candidate")
        return candidate is not None and candidate.has_run and not self.is_measured()

    def has_unused_baseline(self) -> bool:
        """Return whether the baseline has a result that no result of the candidate has followed yet."""
        done = [attempt for attempt in self.attempts if attempt.outcome == "completed"]
        return bool(done) and done[-1] is self.latest("baseline")

    def fails_run(self) -> bool:
        return not self.check.advisory and self.judge().status == "fail" and not self.is_excused()

    def is_excused(self) -> bool:
        """Return whether it has failed, and in a way that its quarantine covers."""
        if self.check.quarantine is None:
            return False
        judged = self.judge()
        return judged.status == "fail" and self.is_quarantined(causes_of(judged))

    def is_quarantined(self, causes: Sequence[Cause]) -> bool:
        if (quarantine := self.check.quarantine) is None:
            return False
        return quarantine.signature is None or (bool(causes) and all(map(self._is_listed, causes)))

    def _is_listed(self, cause: Cause) -> bool:
        """Return whether the quarantine lists a cause. A score's signature hides its value, so it never counts."""
        return cause.signature in self._listed() and cause.kind not in SCORE_KINDS

    def _listed(self) -> list[str]:
        return ((self.check.quarantine and self.check.quarantine.signature) or "").replace(",", " ").split()

    def causes_on(self, arm: Arm) -> list[Cause]:
        """Return every way in which a stack's latest attempt gave no evidence, or failed after it had given some."""
        latest = self.latest(arm)
        return [latest.cause, *latest.other_causes] if latest and latest.cause else []

    def counted_causes(self) -> list[Cause]:
        """Return why the candidate's latest attempt failed, apart from the failures of quarantined tests."""
        return self.causes_on("candidate")

    def has_missed_score(self, arm: Arm = "candidate") -> bool:
        causes = self.counted_causes() if arm == "candidate" else self.causes_on(arm)
        return any(cause.kind in SCORE_KINDS for cause in causes)

    def judge(self) -> Judgement:
        judgement = self.amend(self._judge_attempts())
        if judgement.status == "inconclusive" and judgement.cause and self.is_own_fault(judgement.cause):
            summary = f"{judgement.summary}; it keeps coming back, and the baseline does not have it"
            judgement = replace(judgement, status="fail", summary=summary)
        if judgement.status != "fail" and (failure := self.earlier_failure()):
            summary = f"{failure.summary}; that stands, though with later attempts it is: {judgement.summary}"
            judgement = replace(failure, summary=summary, metrics=judgement.metrics or failure.metrics)
        is_resumed = bool(self.attempts) and self.attempts[0].session != self.attempts[-1].session
        count = self.limit_count if judgement.status == "fail" or is_resumed else None
        if count and (count.has_passed if judgement.status == "pass" else is_resumed or count.is_open):
            judgement = replace(judgement, summary=f"{judgement.summary}; {count}")
        if any(c.kind in SCORE_KINDS and c.signature in self._listed() for c in causes_of(judgement)):
            advice = "a quarantine's `signature` cannot excuse a score: lower the limit, or leave the signature out"
            return replace(judgement, summary=f"{judgement.summary}; {advice}")
        return judgement

    def alone(self, attempts: Sequence[Attempt]) -> "Case":
        """Return a case in which these attempts are those of a candidate that has no baseline."""
        job = self.job
        if isinstance(job, ServeJob):
            job = replace(job, launches={"candidate": job.launches["candidate"]})
        else:
            job = replace(job, steps=[replace(step, baseline=None) for step in job.steps])
        return type(self)(job, self.check, [replace(attempt, arm="candidate") for attempt in attempts], self.alpha)

    def has_passed_in(self, attempt: Attempt, test: str | None) -> bool:
        """Return whether a test passed in an attempt. Without a test, return whether the whole check did."""
        if test:
            return any(one.name == test and one.outcome in ("passed", "xpassed") for one in attempt.tests)
        return self.alone([attempt])._judge_attempts().status == "pass"

    def is_own_fault(self, cause: Cause) -> bool:
        """Return whether a fault of an infrastructure kind has been shown to come from the candidate's stack."""
        return follows_candidate(cause, [*self.attempts, *self.experiments])

    def fails_without_limits(self) -> bool:
        """Return whether it was measured, and would fail even if it had no fixed limit."""
        unlimited = dataclasses.replace(self, check=self.check.without_limits())
        return self.is_measured() and unlimited._judge_attempts().status == "fail"

    @functools.cached_property
    def limit_count(self) -> LimitCount | None:
        """How its measurements stand to a fixed limit, experiments included. None unless every miss was narrow."""
        met = missed = 0
        for attempt in (a for a in (*self.attempts, *self.experiments) if a.arm == "candidate" and a.has_run):
            judged = self.alone([attempt])._judge_attempts()
            scores = [cause for cause in causes_of(judged) if cause.kind in SCORE_KINDS]
            if not all(map(is_narrow_miss, scores)):
                return None
            if scores:
                missed += 1
            elif judged.status == "pass":
                met += 1
        return LimitCount(met, missed) if missed and not self.fails_without_limits() else None

    def may_measure_again(self) -> bool:
        """Return whether it fails by a narrow miss of a fixed limit, which too few measurements have settled."""
        return self.fails_run() and self.limit_count is not None and self.limit_count.is_open

    def is_final(self) -> bool:
        """Return whether its measurements have failed it, which running it once more cannot undo."""
        return self._fails_on_evidence() or self.earlier_failure() is not None

    def earlier_cause(self) -> Cause | None:
        """Return the cause of the candidate's latest failed attempt that really ran."""
        tried = (a for a in reversed(self.attempts) if a.arm == "candidate" and (a.log or a.outcome == "failed"))
        return next((attempt.cause for attempt in tried if attempt.cause), None)

    def _fails_on_evidence(self) -> bool:
        """Return whether a measurement failed it. A command that missed its own score threshold counts as one."""
        latest = self.latest("candidate")
        is_scored = isinstance(self.job, SuiteJob) or (latest and latest.evidence and latest.evidence.is_conclusive)
        if is_scored and latest and latest.outcome != "completed":
            return self.has_missed_score() and not absence_of(self.check)
        return self.is_measured() and self._judge_attempts().status == "fail"

    def earlier_failure(self) -> Judgement | None:
        """Return a measured failure of an earlier session. It stands, or resuming enough would pass any check.

        Only a narrow miss of a fixed limit can be outvoted.
        """
        for session in sorted({attempt.session for attempt in self.attempts})[:-1]:
            then = dataclasses.replace(self, attempts=[a for a in self.attempts if a.session <= session])
            if then._fails_on_evidence():
                is_outvoted = self.limit_count and self.limit_count.has_passed and not then.fails_without_limits()
                return None if is_outvoted else then._judge_attempts()
        return None

    def measurements(self, gpu: str | None) -> Measurements[Any]:
        """Return its attempts, and the stored results that it may be compared with on this model of GPU."""
        session = latest.session if (latest := self.latest("candidate")) else 0
        # Doubtful evidence is dropped once a later session has measured again.
        attempts = [a for a in self.attempts if a.session >= session or not (a.evidence and a.evidence.doubt)]
        if not (self.stored and self.is_compared):
            return Measurements(self.job, self.alpha, attempts)
        stored = self.stored
        results, unlike = _on_gpu(gpu, stored.results), stored.differences
        if stored.results and not results:
            results, unlike = stored.results, [*unlike, f"the GPU was {stored.results[-1].gpu} and is {gpu}"]
        if unlike and not stored.allow_unlike:
            return Measurements(self.job, self.alpha, attempts, unlike=unlike)
        history = _on_gpu(gpu, stored.history)
        return Measurements(self.job, self.alpha, attempts, results, history, unlike, self.is_closed)

    @property
    def gpu(self) -> str | None:
        """The model of the GPUs on which it was measured."""
        return gpu_model(gpu for attempt in self.attempts if attempt.outcome == "completed" for gpu in attempt.gpus)

    def _judge_attempts(self) -> Judgement:
        check, kind = self.check, kind_of(self.check)
        candidate, baseline = self.latest("candidate"), self.latest("baseline")
        if absence := absence_of(check):
            return _inconclusive(absence)
        if check.disabled is not None:
            return Judgement(status="skipped", summary=f"disabled: {check.disabled or 'no reason given'}")
        if self.lacks_baseline:
            return Judgement(status="untested", summary=f"{check.kind} needs a baseline: {kind.baseline_advice}")
        if candidate is None and baseline and baseline.outcome != "completed":
            return _no_baseline(baseline)
        if candidate is None:
            return Judgement(status="untested", summary="it has not run")
        if candidate.evidence and candidate.evidence.is_conclusive:
            return kind.judge(check, Measurements(self.job, self.alpha, [candidate]))
        if candidate.outcome != "completed":
            return self.judge_broken(candidate)
        if not self.is_compared:
            return self._judge_alone()
        measured = self.measurements(self.gpu)
        if self.stored:
            return self._judge_stored(measured, self.stored)
        if baseline and baseline.outcome == "completed":
            return kind.judge(check, measured)
        return self._judge_without(_no_baseline(baseline))

    def judge_broken(self, candidate: Attempt) -> Judgement:
        """Judge an attempt that gave no evidence. Causes that are not quarantined come first."""
        causes = sorted(self.counted_causes(), key=self._is_listed)
        has_missed = isinstance(self.job, SuiteJob) and self.has_missed_score()
        return Judgement(
            status="fail" if has_missed else _STATUS_OF[candidate.outcome],
            summary=candidate.summary,
            cause=causes[0] if causes else None,
            other_causes=causes[1:],
        )

    def _judge_alone(self) -> Judgement:
        attempts = [attempt for attempt in self.measurements(None).attempts if attempt.arm == "candidate"]
        return kind_of(self.check).judge(self.check, Measurements(self.job, self.alpha, attempts))

    def _judge_without(self, reason: Judgement) -> Judgement:
        """Judge a check whose baseline is missing for the `reason`."""
        return reason if self.check.needs_baseline else uncompared(self._judge_alone(), reason)

    def _judge_stored(self, measured: Measurements[Any], stored: StoredBaseline) -> Judgement:
        kind, unlike = kind_of(self.check), "; ".join(measured.unlike)
        if self.check.is_implied and not (measured.stored or unlike):
            return self._judge_alone()
        if not measured.stored:
            reason = f"not compared, as {unlike}. --allow-unlike compares all the same"
            return self._judge_without(_inconclusive(reason if unlike else f"no stored baseline: {stored.skip_reason}"))
        judged, first, last = kind.judge(self.check, measured), measured.stored[0].run, measured.stored[-1].run
        runs = f"run {last}" if first == last else f"{len(measured.stored)} runs up to {last}"
        notes = [f"the baseline is {runs}"]
        if unlike:
            notes.append(f"compared although {unlike}")
        anchor = _on_gpu(self.gpu, stored.anchor)
        if judged.status == "pass" and anchor:
            # The latest runs agree with this one, so no further launch is needed to confirm it.
            crept = kind.judge(self.check, dataclasses.replace(measured, stored=anchor, is_closed=True)).cause
            if crept:
                advice = f"To accept that, pass once with --baseline-run {last}"
                notes.append(f"but the baseline has crept since run {anchor[0].run}: {crept.text}. {advice}")
                judged = replace(judged, status="inconclusive")
        return replace(judged, summary="; ".join([judged.summary, *notes]))


def uncompared(alone: Judgement, reason: Judgement) -> Judgement:
    """Return the judgement of a candidate that was not compared. It can still miss a floor, but it cannot pass."""
    if alone.status == "fail":
        return alone
    return replace(alone, status=reason.status, summary=reason.summary, cause=reason.cause, is_open=False)


def causes_of(judged: Judgement | CheckReport) -> list[Cause]:
    return [judged.cause, *judged.other_causes] if judged.cause else []


def case_of(run: Run, job: Job, check: Check, alpha: float) -> Case:
    cls = kind_of(check).case_type() or Case
    attempts, experiments = run.attempts(check), run.experiments(check)
    # An experiment is set aside with the attempts of its session.
    sessions = {attempt.session for attempt in attempts}
    experiments = [attempt for attempt in experiments if attempt.session in sessions]
    return cls(job, check, attempts, alpha, read_baseline(run, check), read_coverage(run), experiments=experiments)


def _on_gpu(gpu: str | None, results: Sequence[StoredResult]) -> list[StoredResult]:
    return [result for result in results if None in (gpu, result.gpu) or result.gpu == gpu]


def _inconclusive(summary: str) -> Judgement:
    return Judgement(status="inconclusive", summary=summary)


def _no_baseline(baseline: Attempt | None) -> Judgement:
    summary = f"the baseline has no result: {baseline.summary if baseline else 'it has not run'}"
    return Judgement(status="inconclusive", summary=summary, cause=baseline.cause if baseline else None)
