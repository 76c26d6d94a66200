"""What a run's own experiments say about a failure: the same check on the baseline, and again on the candidate."""

import dataclasses
import functools
import math
from collections import defaultdict

from msgspec.structs import replace

from seatrial.analysis.blame.rules import DETERMINISTIC_KINDS, BlameEvidence
from seatrial.analysis.checks import Case, causes_of
from seatrial.analysis.repeats import has_cause
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, NEAR, Cause, covers
from seatrial.core.records.plan import Check, CommandCheck, ServeJob, SuiteJob, SuiteStep, environment_of, step_of
from seatrial.core.records.report import Blame, Judgement
from seatrial.core.records.results import Attempt, TestResult, is_whole
from seatrial.core.units import counted, format_duration

# A failure is run again until its reruns would take longer than this.
RERUN_SECONDS = 600.0
# A failure on the baseline counts once so many tries there agree: usually, and if it is known to come and go.
_MAJORITY, MAJORITY_IF_FLAKY = 2, 3
# One launch of each stack cannot settle a margin, but noise does not move a metric by this much.
_GROSS = math.log(1.25)

_Finding = tuple[Blame, str]


def at_merge_base(step: SuiteStep) -> SuiteStep:
    """Return a step whose baseline is its merge base, if it has one."""
    if step.merge_base is None:
        return step
    checks = [replace(check, baseline_argv=check.merge_base_argv) for check in step.checks]
    return replace(step, baseline=step.merge_base, checks=checks)


class Experiments:
    """The attempts that bear on the blame for one check. `case` is that check with the baseline that blame uses."""

    def __init__(self, own: Case) -> None:
        self.own, self.case, self._where = own, own, "on the baseline"
        self._latest = own.latest("candidate")
        # A comparison that the candidate lost is an experiment already.
        self.is_behind_baseline = own.is_compared and own.fails_without_limits()
        if isinstance(own.job, SuiteJob) and isinstance(own.check, CommandCheck) and not self.is_behind_baseline:
            step = replace(step_of(own.job, own.check), checks=[own.check])
            tried = [attempt for attempt in own.experiments if attempt.arm == "baseline" and self._is_current(attempt)]
            if latest := self._latest:
                # Metrics are compared in pairs of one session and round.
                tried = [replace(attempt, session=latest.session, round=latest.round) for attempt in tried]
            attempts = [attempt for attempt in own.attempts if attempt.arm == "candidate" or not step.merge_base]
            if step.merge_base:
                self._where = f"at the merge base, {(step.merge_base.source or '')[:10]}"
                if step.merge_base.stack != step.environment.stack:
                    self._where += f", on stack '{step.merge_base.stack}'"
            step = at_merge_base(step)
            job = replace(own.job, steps=[step])
            self.case = dataclasses.replace(own, job=job, check=step.checks[0], attempts=[*attempts, *tried])

    def _is_current(self, attempt: Attempt) -> bool:
        """Whether an attempt is no older than the candidate's latest."""
        return self._latest is not None and attempt.session >= self._latest.session

    @functools.cached_property
    def baseline(self) -> Attempt | None:
        """The baseline's latest attempt, or the record of why it could not run."""
        found = self.case.latest("baseline")
        return found if found and (isinstance(self.case.job, ServeJob) or self._is_current(found)) else None

    @functools.cached_property
    def reruns(self) -> list[Attempt]:
        """The candidate's experiments since its latest attempt, with the records of those that could not run."""
        after = self._latest.number if self._latest else 0
        return [attempt for attempt in self.own.experiments if attempt.arm == "candidate" and attempt.number > after]

    @property
    def is_new(self) -> bool:
        """Whether the check does not exist at the baseline's commit."""
        check = self.case.check
        return isinstance(check, CommandCheck) and check.since_base == "new" and not self.case.has_baseline_stack

    def lacks_on_baseline(self, test: str | None) -> bool:
        """Return whether a test, or its whole file, does not exist on the baseline."""
        if self.is_new or not (test and self.baseline):
            return self.is_new
        return is_whole(self.baseline.tests) and test not in self._baseline_tests

    def is_skipped_on_baseline(self, test: str | None) -> bool:
        return test in self._baseline_tests and self._baseline_tests[test].outcome == "skipped"

    @property
    def is_quick(self) -> bool:
        """Whether running it again, with the launch of its server, is worth the time."""
        launch = self.own.job.launch_seconds if isinstance(self.own.job, ServeJob) else 0.0
        return self._latest is None or launch + self._latest.seconds <= RERUN_SECONDS

    @property
    def has_ruled_out_chance(self) -> bool:
        """Whether it lost a comparison that is statistical, or that took several launches."""
        if isinstance(self.own.job, SuiteJob) or not self.is_behind_baseline:
            return self.is_behind_baseline
        return self.own.check.rules_out_chance or bool(self._latest and self._latest.round)

    def repeats_of(self, cause: Cause) -> list[Attempt]:
        """Return the candidate's tries, oldest first, if there are several and all have this fault."""
        tries = [one for one in (*self.own.attempts, *self.reruns) if one.arm == "candidate" and one.log]
        is_repeated = len(tries) > 1 and all(has_cause(one, cause) for one in tries)
        return sorted(tries, key=lambda one: one.number) if is_repeated else []

    @property
    def runs_other_source(self) -> bool:
        baseline = environment_of(self.case.job, self.case.check, "baseline")
        return self.is_new or bool(baseline and baseline.source)

    def is_of_baseline(self, cause: Cause) -> bool:
        """Return whether the check is unsettled only because the baseline has this fault."""
        baseline = self.own.latest("baseline")
        return baseline is not None and baseline.cause == cause and not self.own.has_broken()

    def on_baseline(self, cause: Cause, test: str | None) -> BlameEvidence | None:
        """Return what the baseline says about one failure of one test, or None if the baseline has not been tried."""
        same, others = self._votes(cause, test)
        tries, passes = len(same) + len(others), [one for one in others if one[0] == "change"]
        if not same:
            found = self._in_latest_try(cause, test)
        elif not others:
            found = (same[-1][0], same[-1][1] + (f"; {tries} of {tries} tries agree" if tries > 1 else ""))
        elif 2 * len(passes) > tries:
            found = ("change", f"{passes[-1][1]}; {len(passes)} of {tries} tries agree")
        else:
            found = ("unknown", f"{same[-1][1]}, but only in {len(same)} of {tries} tries")
        return found and BlameEvidence("baseline", *found, overrules_kind=self.own.is_own_fault(cause))

    def varies_on_baseline(self, cause: Cause, test: str | None) -> bool:
        return all(self._votes(cause, test))

    def is_open_on_baseline(self, cause: Cause, test: str | None, *, is_flaky: bool) -> bool:
        """Return whether the baseline had this failure, perhaps by chance, and another try there is worth the time."""
        same, others = self._votes(cause, test)
        if not (same and self.baseline) or max(len(same), len(others)) >= (
            MAJORITY_IF_FLAKY if is_flaky else _MAJORITY
        ):
            return False
        return len(self._tries) * self.baseline.seconds <= RERUN_SECONDS

    @functools.cached_property
    def _tries(self) -> list["Experiments"]:
        """The experiments as they would be with each one of those on the baseline alone."""
        own = (one for one in self.own.experiments if one.arm == "baseline" and one.has_been_tried)
        alone = (
            dataclasses.replace(self.own, experiments=[one, *self.reruns]) for one in filter(self._is_current, own)
        )
        return list(map(Experiments, alone))

    def _votes(self, cause: Cause, test: str | None) -> tuple[list[_Finding], list[_Finding]]:
        """Return what the baseline's tries say that had this failure, and what the others say."""
        if cause.kind in DETERMINISTIC_KINDS | INFRASTRUCTURE_KINDS or self._spoiled(cause, test):
            return [], []
        found = list(filter(None, (one._in_latest_try(cause, test) for one in self._tries)))
        same = [one for one in found if one[0] == "already-failing"]
        return same, [one for one in found if one not in same]

    def _spoiled(self, cause: Cause, test: str | None) -> _Finding | None:
        """Return a finding if the latest try had this failure and read the change, as any further try would."""
        opened = self.baseline and self.baseline.opened
        if opened and (found := self._on_baseline(cause, test)) and found[0] == "already-failing":
            return "unknown", f"{found[1]}, but today's {opened} was read meanwhile, perhaps by a subprocess"
        return None

    def _in_latest_try(self, cause: Cause, test: str | None) -> _Finding | None:
        found, baseline = self._spoiled(cause, test) or self._on_baseline(cause, test), self.baseline
        if found and baseline and baseline.reused_from:
            return found[0], f"{found[1]}, as run {baseline.reused_from} showed"
        return found

    def _on_baseline(self, cause: Cause, test: str | None) -> _Finding | None:
        case, candidate, baseline, name = self.case, self._latest, self.baseline, self.name_of(test)
        if self.is_of_baseline(cause):
            return "already-failing", f"it is the baseline that has this fault, so {name} is not compared"
        if self.is_new:
            return "change", f"{case.check.id} is new in this change"
        if case.is_measured() and (found := self._of_metrics()):
            return found
        if case.check.needs_baseline and candidate and candidate.evidence and candidate.evidence.is_conclusive:
            return "change", f"{name} differs from the baseline"
        if candidate is None or baseline is None:
            return None
        if not baseline.has_been_tried:
            return "unknown", f"{name} could not be run {self._where}: {baseline.summary}"
        if case.is_measured():
            return None
        if test and (found := self._of_test(test, cause, baseline)):
            return found
        if baseline.outcome == "completed":
            return "change", f"{name} passes {self._where}"
        if not test and covers(case.causes_on("baseline"), [cause]):
            return "already-failing", self._in_the_same_way(name, cause, case.causes_on("baseline"))
        passed = next((one.name for one in baseline.tests if one.outcome == "passed"), None)
        if passed and not any(one.name and one.has_run for one in candidate.tests):
            return "change", f"{self.name_of(passed)} passes {self._where}, and is no longer reached"
        said = baseline.cause.text if baseline.cause else baseline.summary
        if test:
            return "unknown", f"{name} was not reached {self._where}: {said}"
        return "unknown", f"{name} does not pass {self._where} either, but not in just this way: {said}"

    @functools.cached_property
    def _baseline_tests(self) -> dict[str, TestResult]:
        return {test.name: test for test in self.baseline.tests} if self.baseline else {}

    def _of_test(self, test: str, cause: Cause, baseline: Attempt) -> _Finding | None:
        name, before = self.name_of(test), self._baseline_tests.get(test)
        if not (before and before.has_failed) and (other := self._earlier_name(test, cause)):
            return "unknown", f"{name} may be what was called {other} {self._where}, which fails in the same way"
        if before is None:
            has_all = baseline.outcome == "completed" or is_whole(baseline.tests)
            return ("change", f"{name} does not exist {self._where}") if has_all and baseline.tests else None
        if before.has_failed and covers(before.causes, [cause]):
            return "already-failing", self._in_the_same_way(name, cause, before.causes)
        if before.has_failed:
            said = before.causes[0].text if before.causes else before.reason
            return "unknown", f"{name} fails {self._where} too, but in another way: {said}"
        if before.outcome in ("skipped", "xfailed"):
            return (
                "change",
                f"{name} is {'skipped' if before.outcome == 'skipped' else 'expected to fail'} {self._where}",
            )
        return ("change", f"{name} passes {self._where}") if before.has_run else None

    def _earlier_name(self, test: str, cause: Cause) -> str | None:
        """Return a test that had this very failure on the baseline, and that was renamed or renumbered into `test`."""
        for old in self._failures_that_ended.get(cause.text, ()):
            if old in self._candidate_tests:
                has_moved = old.partition("[")[0] == test.partition("[")[0]
            else:
                has_moved = test not in self._baseline_tests
            if has_moved:
                return old
        return None

    @functools.cached_property
    def _candidate_tests(self) -> dict[str, TestResult]:
        return {test.name: test for test in self._latest.tests} if self._latest else {}

    @functools.cached_property
    def _failures_that_ended(self) -> dict[str, list[str]]:
        """The tests that failed on the baseline and not on the candidate, by the text of each cause."""
        found = defaultdict(list)
        for name, old in self._baseline_tests.items():
            now = self._candidate_tests.get(name)
            for cause in old.causes if old.has_failed and not (now and now.has_failed) else ():
                found[cause.text].append(name)
        return found

    def _in_the_same_way(self, name: str, cause: Cause, earlier: list[Cause]) -> str:
        """Say that a failure is not new. A signature ignores the values that a test compares, so these are shown."""
        texts = [one.text for one in earlier if one.signature == cause.signature]
        has_other_values = cause.kind == "test-assertion" and cause.text not in texts
        return f"{name} fails in the same way {self._where}" + (f", with {texts[0]}" if has_other_values else "")

    def on_rerun(self, cause: Cause, test: str | None) -> BlameEvidence | None:
        """Return what running the candidate again says about the failure of one test."""
        name, ran = self.name_of(test), self._real_reruns
        if any(self._is_cured_in(attempt, test) for attempt in ran):
            what = f"the server of {name} started" if ran[-1].is_of_launch else f"{name} passed"
            return BlameEvidence("rerun", "flaky", f"{what} when it was run again; its failure still counts")
        if again := sum(cause.signature in signatures for signatures in self._signatures_of_reruns):
            return BlameEvidence("rerun", "change", f"{name} failed again in {again} of {counted(len(ran), 'rerun')}")
        if ran:
            return BlameEvidence("rerun", "unknown", f"{name} was run again, and that failed in another way")
        if not (self.is_quick or self.has_ruled_out_chance):
            reason = f"as it takes more than {format_duration(RERUN_SECONDS)}"
            return BlameEvidence("rerun", "unknown", f"{self.case.check.id} was not run again, {reason}")
        return None

    @functools.cached_property
    def _real_reruns(self) -> list[Attempt]:
        return [attempt for attempt in self.reruns if attempt.has_been_tried]

    def _is_cured_in(self, rerun: Attempt, test: str | None) -> bool:
        if isinstance(self.own.job, SuiteJob):
            return self.own.has_passed_in(rerun, test)
        # One launch may leave a comparison open, and still shows that the failure is gone.
        return rerun.cause is None and self._judge_rerun(rerun).status != "fail"

    def _judge_rerun(self, rerun: Attempt) -> Judgement:
        """Judge a rerun as if it were the candidate's only attempt. A server's is compared with the same baseline."""
        if isinstance(self.own.job, SuiteJob):
            return self.own.alone([rerun]).judge()
        baseline = [attempt for attempt in self.own.attempts if attempt.arm == "baseline"]
        return dataclasses.replace(self.own, attempts=[*baseline, rerun], experiments=[]).judge()

    @functools.cached_property
    def _signatures_of_reruns(self) -> list[set[str]]:
        return [{cause.signature for cause in causes_of(self._judge_rerun(rerun))} for rerun in self._real_reruns]

    def meets_limits_on_baseline(self) -> bool:
        """Return whether the candidate gave metrics, and the baseline's metrics pass when they are judged alone."""
        baseline = [attempt for attempt in self.case.attempts if attempt.arm == "baseline"]
        return self.own.is_measured() and bool(baseline) and self.case.alone(baseline).judge().status == "pass"

    def name_of(self, test: str | None) -> str:
        return f"{self.case.check.id}::{test}" if test else self.case.check.id

    def _of_metrics(self) -> _Finding | None:
        """Return what the baseline says about a check whose metrics missed a fixed limit or the baseline's."""
        case, where = self.case, self._where
        name, baseline = case.check.id, [attempt for attempt in case.attempts if attempt.arm == "baseline"]
        alone = case.alone(baseline).judge() if baseline else None
        # Without goals there is no size of a loss to compare, so a baseline that fails by itself decides.
        if alone and alone.cause and not case.check.goals:
            is_same = covers([alone.cause], causes_of(self.own.judge())[:1])
            return "already-failing" if is_same else "unknown", f"{where}, {alone.cause.text}"
        unlimited = dataclasses.replace(case, check=case.check.without_limits()).judge()
        has_compared = unlimited.baseline or (case.is_compared and case.measurements(case.gpu).baseline)
        if unlimited.status == "fail" and has_compared:
            return "change", f"{name} is measurably worse than the baseline"
        if not unlimited.baseline:
            return None
        losses = _losses(case.check, unlimited)
        if any(losses.get(metric, 0) > _GROSS for metric in unlimited.changes):
            return "change", f"{name} is far behind its metrics {where}"
        if alone and alone.status == "fail":
            near = NEAR.get(alone.cause.kind if alone.cause else "", NEAR["performance"])
            is_near = max(losses.values(), default=math.inf) <= near
            if is_near or covers(causes_of(alone), causes_of(self.own.judge())):
                return "already-failing", f"{name} misses its limit {where} too"
            return "unknown", f"{name} misses its limit {where} too, but by less"
        if self.reruns and self.meets_limits_on_baseline():
            return "change", f"{name} meets its limit {where}"
        return "unknown", f"{name} misses a fixed limit, and is not shown to be worse than the baseline"


def _losses(check: Check, judged: Judgement) -> dict[str, float]:
    """Return the log of how much worse than the baseline's each deciding metric is. A gain is negative."""
    return {
        name: math.log(max(judged.baseline[name], 1e-9) / max(judged.metrics[name], 1e-9)) * goal.sign
        for name, goal in check.goals.items()
        if name in judged.metrics and name in judged.baseline
    }
