"""Judge the single tests of a file: which count as failed, which are flaky, and which are lost."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from seatrial.analysis.checks import Case, StoredRun, causes_of
from seatrial.checks.tests.kind import FileCheck, FileEvidence
from seatrial.checks.tests.metrics import missed_limits
from seatrial.checks.tests.probes._seatrial_reporter.names import function_of, matches
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, SCORE_KINDS, Cause
from seatrial.core.records.earlier_runs import EarlierTests
from seatrial.core.records.environment import Environment
from seatrial.core.records.plan import Arm, SuiteJob, environment_of, step_of
from seatrial.core.records.report import CheckReport, Judgement, Status
from seatrial.core.records.results import Attempt, TestResult, is_whole
from seatrial.core.units import and_more, counted

ACCEPTED = "accepted with --accept-lost"
_MAX_NAMED = 3
# The names under which a failure of the file, or of one of unittest's fixtures, is kept.
_FIXTURE_NAMES = ("", "setUpClass", "tearDownClass", "setUpModule", "tearDownModule")


class FileCase(Case):
    """A test file and its attempts. Each of its tests can be quarantined, skipped or lost by itself."""

    check: FileCheck

    @functools.cached_property
    def tests(self) -> list[TestResult]:
        if (latest := self.latest("candidate")) is None:
            return []
        earlier = self.coverage.earlier.get(self.check.id, [])
        references = [*self._baseline_tests(), *earlier]
        tests = judge_tests(self.check, latest, self.attempts, references, self.coverage.is_accepted)
        reruns = (a for a in self.experiments if a.arm == "candidate" and a.number > latest.number)
        passed = {test.name for attempt in reruns for test in attempt.tests if test.outcome == "passed"}
        return [replace(t, passed_on_rerun=True) if t.has_failed and t.name in passed else t for t in tests]

    def _baseline_tests(self) -> Iterator[EarlierTests]:
        """Yield the tests of each attempt on the baseline. At another commit, the change may have removed some."""
        new, old = (environment_of(self.job, self.check, arm) for arm in ("candidate", "baseline"))
        reference = EarlierTests(where="on the baseline" if old else "at the merge base", tests=[])
        old = old or self._merge_base
        if old and old.source and new:
            is_edited, has_other_stack = self.check.since_base == "edited", _stack_of(old) != _stack_of(new)
            reference = replace(reference, is_edited=is_edited, has_other_source=True, has_other_stack=has_other_stack)
        yield from (replace(reference, tests=a.tests) for a in self.attempts if a.arm == "baseline" and a.tests)

    def awaits_baseline(self) -> bool:
        """Return whether the file passes so far, but only a run on the baseline can show that it lost no tests."""
        if self.has_baseline_stack:
            may_have_lost = has_unexplained_skips(self.tests) or self._has_generated_tests()
        else:
            known = {test.name for earlier in self.coverage.earlier.get(self.check.id, ()) for test in earlier.tests}
            unknown = [test for test in self.tests if test.name not in known]
            may_have_lost = self._merge_base is not None and has_unexplained_skips(unknown)
        if not may_have_lost or self.check.advisory or self._baseline_since():
            return False
        return self.judge().status == "pass" or self.is_excused()

    @functools.cached_property
    def _merge_base(self) -> Environment | None:
        if isinstance(self.job, SuiteJob) and self.check.since_base != "new":
            return step_of(self.job, self.check).merge_base
        return None

    def may_retry(self, arm: Arm, cause_kinds: Collection[str]) -> bool:
        latest, globs = self.latest(arm), list(self.check.retries)
        tests = self.tests if arm == "candidate" or latest is None else latest.tests
        failed = [t.name for t in tests if not t.excuse and any(cause.kind in cause_kinds for cause in t.causes)]
        return not globs or all(_is_named(name, globs) for name in failed or [""])

    def at_end(self, report: CheckReport) -> CheckReport:
        # The baseline runs after the candidate, so a run that ended early may have left skips unexplained.
        if not (has_unexplained_skips(self.tests) and self.awaits_baseline()):
            return report
        summary = f"{report.summary}; the baseline has yet to show whether it skips them too"
        return replace(report, status="untested", summary=summary, advisory=False, quarantine=None)

    def after(self, earlier: CheckReport, their_run: StoredRun, own_run: StoredRun) -> Case:
        if not is_whole(earlier.tests):
            return self
        name = self.check.id
        tests = [*self.coverage.earlier.get(name, []), earlier_tests(their_run, own_run, name, earlier.tests)]
        return dataclasses.replace(self, coverage=replace(self.coverage, earlier={name: tests}))

    def is_excused(self) -> bool:
        if not self._has_quarantined_failure():
            return super().is_excused()
        causes = self.counted_causes()
        is_covered = self.is_quarantined(causes) if causes else self.earlier_failure() is None
        return is_covered and self.judge().status == "fail"

    def counted_causes(self) -> list[Cause]:
        if not self._has_quarantined_failure():
            return super().counted_causes()
        causes = [cause for test in self.tests if not test.excuse for cause in test.causes]
        causes += filter(None, [missed_limits(self.check, self.attempts, "candidate")])
        return sorted(causes, key=lambda cause: cause.kind in INFRASTRUCTURE_KINDS)

    def causes_on(self, arm: Arm) -> list[Cause]:
        causes = super().causes_on(arm)
        missed = missed_limits(self.check, self.attempts, arm) if causes else None
        if missed is None:
            return causes
        return [missed, *causes] if causes[0].kind in INFRASTRUCTURE_KINDS else [*causes, missed]

    def judge_broken(self, candidate: Attempt) -> Judgement:
        judged = super().judge_broken(candidate)
        if not self._has_quarantined_failure():
            return judged
        counted, known = self.counted_causes(), causes_of(judged)
        is_infrastructure = counted and counted[0].kind in INFRASTRUCTURE_KINDS and not self.has_missed_score()
        signatures = {cause.signature for cause in known}
        causes = known + [cause for cause in self.causes_on("candidate") if cause.signature not in signatures]
        status: Status = "inconclusive" if is_infrastructure else "fail"
        return replace(judged, status=status, cause=causes[0] if causes else None, other_causes=causes[1:])

    def amend(self, judged: Judgement) -> Judgement:
        """Return the judgement of the whole file, which passes only if each of its tests ran or has an excuse."""
        if not self.tests:
            return judged
        excuse = next((test.excuse for test in self.tests if test.excuse), None)
        are_all_excused = all((test.excuse or test.is_disabled) and not test.has_run for test in self.tests)
        if judged.status == "untested" and excuse and are_all_excused:
            return Judgement(status="skipped", summary=f"none of its tests has to run: {excuse}")
        if judged.status != "pass" and not (self._has_quarantined_failure() and not self.counted_causes()):
            return judged
        if untested := describe_untested(self.tests):
            return replace(judged, status="untested", summary=untested)
        if judged.status == "fail" and self._has_unjudged_metrics():
            advice = "quarantine the whole file, or move that test"
            summary = f"its metrics cannot be judged while a test of it fails: {advice}"
            return replace(judged, status="inconclusive", summary=summary)
        baseline, notes = self._baseline_since(), [judged.summary, describe_removed(self.tests)]
        if not self.has_baseline_stack:
            # A merge base that cannot run holds nothing back, or no pull request could repair it.
            if baseline and self._merge_base and not baseline.tests:
                notes.append(f"the merge base could not check its skips: {baseline.summary}")
            return replace(judged, summary="; ".join(filter(None, notes)))
        if baseline and (baseline.outcome == "blocked" or not baseline.has_run) and has_unexplained_skips(self.tests):
            summary = f"{judged.summary}; the baseline could not show whether it skips them too: {baseline.summary}"
            return replace(judged, status="inconclusive", summary=summary, cause=baseline.cause)
        if baseline and not (baseline.has_run or baseline.cause) and self._has_generated_tests():
            summary = f"{judged.summary}; the baseline has yet to show whether it lost tests: {baseline.summary}"
            return replace(judged, status="untested", summary=summary)
        return replace(judged, summary="; ".join(filter(None, notes)))

    def _has_generated_tests(self) -> bool:
        """Return whether some of its tests are known only by running it, so that a lost one leaves no trace."""
        return any("[" in test.name or test.is_derived for test in self.tests)

    def _has_quarantined_failure(self) -> bool:
        return any(test.has_failed and test.excuse for test in self.tests)

    def _baseline_since(self) -> Attempt | None:
        """Return the baseline's latest attempt, unless it is from an earlier session than the candidate's."""
        candidate, baselines = self.latest("candidate"), (a for a in reversed(self.attempts) if a.arm == "baseline")
        return next((attempt for attempt in baselines if candidate and attempt.session >= candidate.session), None)

    def _has_unjudged_metrics(self) -> bool:
        """Return whether a failure left metrics unjudged. Those that it reported are held only to fixed limits."""
        latest = self.latest("candidate")
        if not (self.check.metrics and latest) or self.check.quarantine:
            return False
        reported = latest.evidence.metrics if isinstance(latest.evidence, FileEvidence) else {}
        return self.is_compared or not self.check.metrics.keys() <= reported.keys()


def judge_tests(
    check: FileCheck, latest: Attempt, attempts: Sequence[Attempt], earlier: Sequence[EarlierTests], is_accepted: bool
) -> list[TestResult]:
    """Return the tests of the candidate's latest attempt, plus those that ran elsewhere and are now gone."""
    tests = {test.name: test for test in latest.tests}
    tried = [attempt for attempt in attempts if attempt.tests and attempt is not latest]
    references = [
        *earlier,
        *(EarlierTests(where="in an earlier attempt", tests=a.tests) for a in tried if a.arm == "candidate"),
    ]
    for reference in references if is_whole(latest.tests) or latest.outcome == "completed" else ():
        for lost in _lost_tests(latest.tests, reference):
            is_known = lost.name in tests and tests[lost.name].is_lost
            if not is_known and (not check.tests or _is_named(lost.name, check.tests)):
                tests[lost.name] = lost
    failed_before = {t.name for a in tried if a.arm == "candidate" for t in a.tests if t.has_failed}
    judged = [_with_excuse(check, test, test.name in failed_before, is_accepted) for test in tests.values()]
    if not any(test.has_failed and test.excuse for test in judged):
        return judged
    # A quarantined class whose set-up fails excuses the tests that it kept from running.
    return [
        replace(t, excuse=t.excuse or _quarantine_reason(check, t)) if t.outcome == "not-run" else t for t in judged
    ]


def earlier_tests(earlier_run: StoredRun, current: StoredRun, check_id: str, tests: list[TestResult]) -> EarlierTests:
    """Return the `tests` that an earlier run reported for a check, with what has changed since that run."""
    before, now = (_run_inputs(run, check_id) for run in (earlier_run, current))
    is_edited, has_other_source, has_other_stack = (old != new for old, new in zip(before, now, strict=True))
    return EarlierTests(
        where=f"in run {earlier_run.run.id}",
        tests=[replace(test, causes=[], reason="", seconds=0.0) for test in tests],
        is_edited=is_edited,
        has_other_source=has_other_source,
        has_other_stack=has_other_stack,
    )


def _run_inputs(run: StoredRun, check_id: str) -> tuple[object, object, object]:
    """Return three values that identify a run's test file, its whole source, and its stack."""
    (job, check), info = run.planned[check_id], run.info
    environment = environment_of(job, check, "candidate")
    assert environment and isinstance(check, FileCheck)
    image = info.images.get(environment.image_key) or info.images.get(environment.base_key)
    software = None if image else info.inventories.get(environment.software_key)
    packages = software and {name: one.version for name, one in software.packages.items() if not one.editable}
    stack = (_stack_of(environment), image and image.identity, packages, run.variables_of(check_id))
    return check.inputs.get(check.file), info.source and info.source.content, stack


def _stack_of(environment: Environment) -> Environment:
    """Return an environment without the source that it runs or installs."""
    layers = [
        layer if layer.named is None else replace(layer, inputs={name: layer.inputs[name] for name in layer.named})
        for layer in environment.layers
    ]
    return replace(environment, source=None, layers=layers)


def bare_name(name: str) -> str:
    """Return the name of a test's function, without its class and its parameters."""
    return function_of(name).rpartition("::")[2]


def has_unexplained_skips(tests: Sequence[TestResult]) -> bool:
    """Return whether a test was skipped that another stack might run."""
    return any((t.outcome == "skipped" or t.skipped_subtests) and not (t.is_disabled or t.excuse) for t in tests)


def describe_untested(tests: Sequence[TestResult]) -> str | None:
    """Return which tests did not run and what to do about it, or None if all ran or are excused."""
    lost = [test for test in tests if test.is_lost]
    never = [test for test in tests if test.is_untested and not test.is_lost]
    parts = []
    if never:
        parts.append(f"{counted(len(never), 'test')} never ran: {_listed(never)}")
    if lost:
        parts.append(f"{counted(len(lost), 'test')} that ran {lost[0].ran_in} did not run now: {_listed(lost)}")
    advice = "say why under `may_skip`" + (", or run once with --accept-lost" if lost else "")
    return f"{'; '.join(parts)}. If that is meant, {advice}" if parts else None


def describe_removed(tests: Sequence[TestResult]) -> str | None:
    removed = [test for test in tests if test.ran_in and test.excuse]
    named = ", ".join(f"{test.name} ({test.excuse})" for test in removed[:_MAX_NAMED])
    return f"no longer run: {named}{and_more(len(removed), _MAX_NAMED)}" if removed else None


def _listed(tests: Sequence[TestResult]) -> str:
    named = ", ".join(test.name for test in tests[:_MAX_NAMED]) + and_more(len(tests), _MAX_NAMED)
    return f"{named} ({tests[0].reason})" if tests[0].reason else named


def _lost_tests(tests: Sequence[TestResult], reference: EarlierTests) -> Iterator[TestResult]:
    """Yield the tests that did not run now, and that the reference either ran or had already lost."""
    now = {test.name: test for test in tests}
    # Parameters may be named after a path or a version, so cases are lost only if there are fewer of them.
    known = {test.name for test in reference.tests}
    cases = Counter(function_of(test.name) for test in tests if test.has_run or test.name in known)
    cases_before = Counter(function_of(t.name) for t in reference.tests if t.outcome != "missing" or t.is_lost)
    unedited = set(reference.unedited)
    # The file has these functions, and the framework no longer finds them, as after a slip in a class's name.
    not_collected = set(reference.still_defined) - {bare_name(test.name) for test in tests}
    is_idle = not any(test.has_run for test in tests)
    for before in reference.tests:
        # A file that was disabled with a reason stays excused, and does not turn into one that ran no test.
        if is_idle and before.excuse and before.is_disabled and (same := now.get(before.name)) and same.is_disabled:
            yield replace(same, ran_in=before.ran_in, excuse=f"disabled: {same.reason}")
        if not (before.is_lost or before.has_run) or before.name.rpartition("::")[2] in _FIXTURE_NAMES:
            continue
        where, test, function = before.ran_in or reference.where, now.get(before.name), function_of(before.name)
        if test is None and cases[function] < cases_before[function]:
            is_removed = bare_name(before.name) not in not_collected and _is_removed(before, reference, unedited)
            missing = TestResult(name=before.name, outcome="missing", reason="it is gone", origin=before.origin)
            yield replace(missing, ran_in=where, excuse="removed from the source" if is_removed else None)
        elif test and test.outcome == "skipped":
            yield replace(test, ran_in=where, excuse=f"disabled: {test.reason}" if test.is_disabled else None)
        elif test and test.outcome == "not-run":
            yield replace(test, ran_in=where)
        elif (
            test
            and not reference.is_edited
            and test.skipped_subtests > (0 if before.is_lost else before.skipped_subtests)
        ):
            yield replace(test, ran_in=where, reason=f"{counted(test.skipped_subtests, 'subtest')} skipped")


def _is_removed(test: TestResult, reference: EarlierTests, unedited: set[str]) -> bool:
    """Return whether a change to the source explains a missing test. One already lost needs an edit of its own.

    Tests are often generated from what the stack offers, so a change to another file counts only on the same stack.
    """
    is_elsewhere = reference.has_other_source and not reference.has_other_stack
    return (reference.is_edited and test.name not in unedited) or (is_elsewhere and not test.is_lost)


def _with_excuse(check: FileCheck, test: TestResult, has_failed_before: bool, is_accepted: bool) -> TestResult:
    if test.has_failed:
        excuse = _quarantine_reason(check, test)
        return replace(test, excuse=excuse, ran_in=None) if excuse else test
    if test.excuse is None and (not test.has_run or test.ran_in):
        reasons = (reason for pattern, reason in check.may_skip.items() if matches(test.name, pattern))
        test = replace(test, excuse=next(reasons, ACCEPTED if is_accepted and test.ran_in else None))
    return replace(test, flaky=True) if has_failed_before and test.has_run else test


def _quarantine_reason(check: FileCheck, test: TestResult) -> str | None:
    entries = [entry for entry in check.quarantined_tests if test.name and _is_named(test.name, entry.checks)]
    signatures = {word for entry in entries for word in (entry.signature or "").replace(",", " ").split()}
    is_listed = all(cause.signature in signatures and cause.kind not in SCORE_KINDS for cause in test.causes)
    entry = next((entry for entry in entries if entry.signature is None or is_listed), None)
    return f"{entry.reason} (until {entry.until})" if entry else None


def _is_named(name: str, patterns: Sequence[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)
