"""Run a suite's steps, file by file."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import MAJORITY_IF_FLAKY, RERUN_SECONDS
from seatrial.analysis.blame.rules import DETERMINISTIC_KINDS
from seatrial.analysis.checks import Case, causes_of
from seatrial.core.errors import SeatrialError
from seatrial.core.plugins.checks import CommandContext, CommandKind, absence_of, kind_of
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS
from seatrial.core.records.plan import Arm, CommandCheck, Retry, SuiteJob, SuiteStep
from seatrial.core.records.results import Attempt, Failure
from seatrial.core.store import LOG_NAME
from seatrial.core.units import format_duration
from seatrial.infra.containers.node import NodeContext
from seatrial.infra.opened_files import noting_opened
from seatrial.infra.processes.supervised import SupervisorLost
from seatrial.runner.experiments import needs_baseline_again
from seatrial.runner.worker.recorder import Recorder

_log = logging.getLogger(__name__)
# A second try may cure these. An import error would only come again, and a score is never the best of several.
_RETRIED_KINDS = frozenset({"collective", "hang", "test-assertion"})
# A test that fails half of the time fails all of these reruns in one case of eight.
_MAX_RERUNS = 3


def run_suite_job(job: SuiteJob, node: NodeContext, recorder: Recorder) -> None:
    job_skip_reason = None
    for step in job.steps:
        runner, skip_reason = _StepRunner(step, node, recorder), job_skip_reason
        for check in step.checks:
            if skip_reason is None and runner.seconds_left() <= 0:
                skip_reason = f"its step had used up its limit of {format_duration(step.timeout or 0)}"
            if skip_reason:
                recorder.skip(check, skip_reason)
                continue
            runner.run(check)
            recorder.announce("done", check.id)
            if not (recorder.job_spec.fail_fast or step.fail_fast):
                continue
            case = recorder.case(check)
            stops_run = recorder.job_spec.fail_fast and case.fails_run()
            stops_step = step.fail_fast and case.judge().status == "fail" and not case.is_excused()
            if recorder.job_spec.decides and (stops_step or stops_run):
                skip_reason = f"fail-fast: {check.file} had failed"
                job_skip_reason = skip_reason if stops_run else None


def _is_worth_retrying(case: Case, arm: Arm) -> bool:
    """Whether another try may cure every failure that counts, and the manifest allows one for each failed test."""
    causes = case.counted_causes() if arm == "candidate" else case.causes_on(arm)
    kinds = {cause.kind for cause in causes} - INFRASTRUCTURE_KINDS
    return bool(kinds) and kinds <= _RETRIED_KINDS and case.may_retry(arm, _RETRIED_KINDS)


class _StepRunner:
    def __init__(self, step: SuiteStep, node: NodeContext, recorder: Recorder) -> None:
        self._step, self._node, self._recorder = step, node, recorder
        self._deadline = time.monotonic() + (step.timeout or math.inf)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, check: CommandCheck) -> None:
        """Run a check. One that is compared runs on both stacks in turn, until the comparison is settled."""
        if self._recorder.job_spec.is_experiment:
            (self._try_baseline if self._recorder.job_spec.arm == "baseline" else self._rerun)(check)
            return
        if self._recorder.job_spec.arm == "baseline":
            case = self._recorder.case(check)
            # To see which tests were lost, the baseline need not run those that the candidate passed.
            passed = [test.name for test in case.tests if test.outcome == "passed" and not test.skipped_subtests]
            if self._step.baseline == self._step.merge_base:
                passed += [test.name for test in case.tests if test.is_disabled]  # the change may disable a hang
            self._run_once(check, "baseline", 0, passed)
            return
        if not check.uses_baseline or kind_of(check).evidence_type.is_conclusive:
            self._run_with_retries(check, "candidate", 0)
            return
        arms: list[Arm] = ["candidate", "baseline"] if self._recorder.case(check).has_baseline_stack else ["candidate"]
        first = max((attempt.round + 1 for attempt in self._recorder.case(check).attempts), default=0)
        # It takes two rounds to see that a metric is constant.
        rounds = max(2, check.max_launches) if check.max_launches else 1
        for round in range(first, first + rounds):
            started = time.monotonic()
            for arm in arms:
                if self._run_with_retries(check, arm, round).outcome != "completed":
                    return
            arms.reverse()
            if not self._recorder.case(check).judge().is_open or self.seconds_left() < 2 * (time.monotonic() - started):
                return

    def _try_baseline(self, check: CommandCheck) -> None:
        """Run a failed check on the baseline, and again while the same failure there may be chance."""
        for _ in range(2 * MAJORITY_IF_FLAKY - 1):
            attempt = self._run_once(check, "baseline", 0)
            has_time = attempt.log and attempt.seconds < self.seconds_left()
            if not (has_time and needs_baseline_again(self._recorder.run, self._recorder.case(check))):
                return

    def _rerun(self, check: CommandCheck) -> None:
        """Run a failed check again, until each of its failed tests has passed once or chance is ruled out."""
        case, spent = self._recorder.case(check), 0.0
        failed = {test.name or None for test in case.tests if test.has_failed and not test.excuse} or {None}
        is_certain = {cause.kind for cause in causes_of(case.judge())} <= DETERMINISTIC_KINDS | INFRASTRUCTURE_KINDS
        for _ in range(1 if is_certain else _MAX_RERUNS):
            attempt = self._run_once(check, "candidate", 0)
            failed, spent = {test for test in failed if not case.has_passed_in(attempt, test)}, spent + attempt.seconds
            if not (failed and attempt.log) or spent + attempt.seconds > min(RERUN_SECONDS, self.seconds_left()):
                return

    def _run_with_retries(self, check: CommandCheck, arm: Arm, round: int) -> Attempt:
        retry = self._step.retry or Retry(attempts=1 + max(check.retries.values(), default=0), wait_seconds=0.0)
        attempt = self._run_once(check, arm, round)
        for _ in range(retry.attempts - 1):
            if not (attempt.cause and self.seconds_left() > 0 and _is_worth_retrying(self._recorder.case(check), arm)):
                break
            _log.debug("%s is tried again after: %s", check.id, attempt.cause.text)
            time.sleep(retry.wait_seconds)
            attempt = self._run_once(check, arm, round)
        return attempt

    def _run_once(self, check: CommandCheck, arm: Arm, round: int, without: Sequence[str] = ()) -> Attempt:
        step, recorder = self._step, self._recorder
        if arm == "baseline" and step.baseline:
            file = check.file_at_base if step.baseline.source else None
            step = replace(step, environment=step.baseline)
            check = replace(check, argv=check.baseline_argv or check.argv, file=file or check.file)
        pending = recorder.begin(check, arm, round=round, environment=step.environment)
        if not isinstance(kind := kind_of(check), CommandKind):
            return recorder.finish(
                pending, Failure(f"on this node, {absence_of(check)}", "bad-config", outcome="blocked")
            )
        log = pending.directory / LOG_NAME
        try:
            # Making a checkout reads today's files too.
            self._node.at(step.environment)
            self._node.clear_gpus()
            recorder.announce("start", check.id, arm=arm, log=log)
            seconds = min(check.timeout, self.seconds_left())
            context = CommandContext(step, self._node, pending.directory, recorder.redactor, seconds, without)
            with noting_opened(self._node.root, recorder.job_spec.changed) as opened:
                ran = kind.run(check, context)
        except SeatrialError as error:
            # The scheduler tries a job again after such an error. A baseline that cannot be checked out ends no job.
            if arm == "candidate" or isinstance(error, SupervisorLost):
                raise
            return recorder.finish(pending, Failure(str(error), "bad-config", outcome="blocked"))
        except Failure as failure:
            return recorder.finish(pending, failure, log=log if log.exists() else None)
        except Exception as error:
            return recorder.finish(pending, recorder.crashed(error, log))
        kept = [recorder.run.relative(path) for path in ran.artifacts]
        # A cause is stored with the path of its log in the run directory.
        path = recorder.run.relative(log)
        tests = [replace(test, causes=[replace(cause, path=path) for cause in test.causes]) for test in ran.tests]
        more: dict[str, Any] = {"exit_code": ran.exit_code, "other_causes": ran.other_causes, "tests": tests}
        more["opened"] = min(opened, default=None)
        if ran.evidence:
            more["evidence"] = ran.evidence
        return recorder.finish(pending, ran.result, log=log, artifacts=kept, **more)
