"""Group a run's failures by signature and blame, and give the evidence for each group."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import Experiments
from seatrial.analysis.blame.history import history_evidence
from seatrial.analysis.blame.rules import (
    NOISY_KINDS,
    BlameEvidence,
    EvidenceSource,
    assign_blame,
    evidence_lines,
    suspect_of,
)
from seatrial.analysis.blame.settings import default_changes, setting_changes, stack_differences
from seatrial.analysis.checks import Case, causes_of
from seatrial.analysis.repeats import has_cause, passed_between
from seatrial.core.records.cause import CRASH_RULE, INFRASTRUCTURE_KINDS, Cause
from seatrial.core.records.earlier_runs import CheckPast, Past, Swap
from seatrial.core.records.inventory import Difference, describe
from seatrial.core.records.plan import CommandCheck, environment_of
from seatrial.core.records.report import BLAMES, Blame, CauseGroup, CheckReport
from seatrial.core.records.results import MergeBaseTry, RunInfo
from seatrial.core.units import and_more, counted

_MAX_SHOWN = 3
# Triage's advice assumes that nothing has been tried.
_ASKS_FOR_RETRY, _ASKS_FOR_COMPARISON = re.compile(r"\bretry\b", re.I), re.compile(r"\bcompare\b", re.I)


@dataclass(frozen=True)
class BlamedFailure:
    """One way in which a check failed, in one of its tests if it has any."""

    check: CheckReport
    cause: Cause
    test: str | None = None
    evidence: tuple[BlameEvidence, ...] = ()
    blame: Blame = "unknown"

    def shows(self, source: EvidenceSource, blame: Blame) -> bool:
        return any((one.source, one.blame) == (source, blame) for one in self.evidence)


def group_causes(checks: list[CheckReport], cases: Mapping[str, Case], info: RunInfo, past: Past) -> list[CauseGroup]:
    """Return the groups of failures: first those that stop the run, then by blame, then the largest.

    A check appears once for each blame that its failures have, under the first of them.
    """
    blamer, by_check = Blamer(cases, info, past), defaultdict(list)
    for failure in blamer.blame(checks):
        by_check[failure.check.id, failure.blame].append(failure)
    grouped: defaultdict[tuple[str, Blame], list[BlamedFailure]] = defaultdict(list)
    for failures in by_check.values():
        grouped[failures[0].cause.signature, failures[0].blame] += failures
    groups = map(blamer.explain, grouped.values())
    return sorted(groups, key=lambda group: (not group.is_gating, BLAMES.index(group.blame), -len(group.checks)))


class Blamer:
    def __init__(self, cases: Mapping[str, Case], info: RunInfo, past: Past) -> None:
        self._cases, self._info, self._past = cases, info, past
        self.experiments = functools.cache(lambda check_id: Experiments(cases[check_id]))

    def blame(self, checks: list[CheckReport]) -> list[BlamedFailure]:
        """Return every failure of the checks, in order, with its evidence and its blame."""
        failures = [failure for check in checks for failure in _failures_of(check)]
        places = defaultdict(list)
        for place, failure in enumerate(failures):
            failures[place] = dataclasses.replace(failure, evidence=tuple(self._evidence(failure)))
            places[failure.cause.signature].append(place)
        for own in places.values():
            older = (failures[place] for place in own if failures[place].shows("baseline", "already-failing"))
            if known := next(older, None):
                for place in own:
                    failures[place] = self._beside(known, failures[place])
            blames = assign_blame(failures[own[0]].cause, [failures[place].evidence for place in own])
            for place, blame in zip(own, blames, strict=True):
                failures[place] = dataclasses.replace(failures[place], blame=blame)
        return failures

    def _beside(self, known: BlamedFailure, failure: BlamedFailure) -> BlamedFailure:
        """Withdraw the blame from a test that is only new, if an older one has its fault on the baseline."""
        if failure.check.id not in self._cases or failure.cause.kind in INFRASTRUCTURE_KINDS:
            return failure
        if not self.experiments(failure.check.id).lacks_on_baseline(failure.test):
            return failure
        evidence = (
            dataclasses.replace(one, blame="unknown", text=f"{one.text}, but {known.check.id} had this fault already")
            if (one.source, one.blame) == ("baseline", "change")
            else one
            for one in failure.evidence
        )
        return dataclasses.replace(failure, evidence=tuple(evidence))

    def _evidence(self, failure: BlamedFailure) -> Iterator[BlameEvidence]:
        check, cause, test = failure.check, failure.cause, failure.test
        if check.kind == "preflight":
            yield from self._of_preflight(check, cause)
        elif check.status == "pass":
            yield BlameEvidence("rerun", "flaky", f"{check.id} passed when it was tried again")
        elif cause.rule == CRASH_RULE:
            yield BlameEvidence("baseline", "unknown", "the fault is in Seatrial or in a plug-in, and not in the stack")
        elif check.id in self._cases:
            tried = self.experiments(check.id)
            on_baseline = self._of_new_test(tried, cause, test) or self._on_baseline(tried, cause, test)
            yield from filter(None, [on_baseline, tried.on_rerun(cause, test)])
            if not tried.is_of_baseline(cause):
                yield from filter(None, [self._in_history(tried, failure)])

    def _of_preflight(self, check: CheckReport, cause: Cause) -> Iterator[BlameEvidence]:
        found = functools.partial(BlameEvidence, "baseline", overrules_kind=True)
        faults = [fault for fault in self._info.faults if fault.cause.signature == cause.signature]
        held = {job for fault in faults for job in fault.jobs}
        held -= {job for fault in self._info.faults if fault.arm == "baseline" for job in fault.jobs}
        baselines = (environment_of(c.job, c.check, "baseline") for c in self._cases.values() if c.job.id in held)
        past = self._past.checks.get(check.id, CheckPast())
        has_changed = bool(past.outcomes) and past.outcomes[0].state != past.state
        tried = next((fault.merge_base for fault in faults if fault.id == check.id), None)
        if "/same-stacks" in check.id:
            yield found("unknown", "")
        elif tried:
            yield found(*_at_merge_base(cause, tried))
        elif any(fault.arm == "baseline" for fault in faults):
            yield found("already-failing", "the baseline's stack has this fault")
        elif check.status != "fail":
            yield found("infrastructure", "")
        elif any(baseline and baseline.software_key in self._info.inventories for baseline in baselines):
            yield found("change", "the baseline's stack does not have this fault")
        elif earlier := history_evidence("its stack", cause, past.outcomes, has_changed=has_changed):
            if earlier.blame == "change" and past.doubt:
                yield found("unknown", f"{earlier.text}, but {past.doubt}")
            else:
                yield dataclasses.replace(earlier, overrules_kind=True)
        else:
            yield found("unknown", "no baseline stack was prepared, and there is no history to compare with")

    def _of_new_test(self, tried: Experiments, cause: Cause, test: str | None) -> BlameEvidence | None:
        """Return the evidence on a new test's repeated fault of an infrastructure kind, which no baseline can give."""
        if cause.kind not in INFRASTRUCTURE_KINDS or not tried.lacks_on_baseline(test):
            return None
        if not (tries := tried.repeats_of(cause)):
            return None
        text = f"{tried.name_of(test)} is new in this change, and has this fault in all {len(tries)} tries"
        others = [one for case in self._cases.values() if case is not tried.own for one in case.attempts]
        # If a check that is not new has the fault too, that may be an outage which only some checks notice.
        is_shared = any(has_cause(one, cause) and not self.experiments(one.check).is_new for one in others)
        if not is_shared and (passed := passed_between(tries, others)):
            text += f"; between them, {passed.check} passed on {passed.host}"
            return BlameEvidence("baseline", "change", text, overrules_kind=True)
        text += "; nothing shows whether the machine was sound"
        return BlameEvidence("baseline", "unknown", text, overrules_kind=True)

    def _on_baseline(self, tried: Experiments, cause: Cause, test: str | None) -> BlameEvidence | None:
        """Return the baseline's evidence. It excuses nothing if the baseline may have run the change too."""
        case, found = tried.case, tried.on_baseline(cause, test)
        baseline, past = environment_of(case.job, case.check, "baseline"), self._past_of(case)
        if found and past.withheld and tried.is_skipped_on_baseline(test):
            return BlameEvidence("baseline", "unknown", f"{found.text}, which lacks {past.withheld}")
        if not (found and baseline and found.blame == "already-failing") or tried.is_of_baseline(cause):
            return found
        if past.doubt:
            return BlameEvidence("baseline", "unknown", f"{found.text}, but {past.doubt}")
        runs_source = isinstance(case.check, CommandCheck) or baseline.overlay or not baseline.image
        if baseline.source or not (runs_source and past.outcomes and past.outcomes[0].has_passed):
            return found
        text = f"{found.text}, which runs the same source"
        if not (past.source and past.outcomes[0].source):
            return BlameEvidence("baseline", "unknown", f"{text}; without git, that may have changed")
        if past.source == past.outcomes[0].source:
            return found
        blame: Blame = "unknown" if cause.kind in NOISY_KINDS else "change"
        return BlameEvidence("baseline", blame, f"{text}, and that has changed since it passed")

    def _in_history(self, tried: Experiments, failure: BlamedFailure) -> BlameEvidence | None:
        past, latest, source = self._past_of(tried.own), tried.own.latest("candidate"), self._info.source
        if not past.outcomes:
            return None
        if past.outcomes[0].state:
            has_changed = past.outcomes[0].state != past.state
        else:
            now = (latest.image if latest else None, source.commit if source else None)
            is_moved = (past.outcomes[0].image, past.outcomes[0].commit) != now
            has_changed = is_moved or bool(past.differences) or bool(source and source.changes)
        return history_evidence(failure.check.id, failure.cause, past.outcomes, has_changed=has_changed)

    def _past_of(self, case: Case) -> CheckPast:
        return self._past.checks.get(case.check.id, CheckPast())

    def explain(self, failures: list[BlamedFailure]) -> CauseGroup:
        """Return the group of failures that have one blame, and whose checks' first failures have one signature."""
        failures = sorted(failures, key=lambda failure: failure.check.status == "pass")
        blame, cause = failures[0].blame, failures[0].cause
        checks = {failure.check.id: failure.check for failure in failures}
        failing = [self.experiments(n) for n, check in checks.items() if check.status != "pass" and n in self._cases]
        lines, suspect, is_in_settings = self._grounds(failures, failing), None, False
        if blame in ("change", "unknown"):
            changed = self._differences(failing)
            if found := suspect_of(cause, changed):
                suspect = found[0]
                lines.append(f"{describe(suspect)}, and {found[1]}")
            elif changed:
                lines.append(f"changed: {_some(list(map(describe, changed)), ', ')}")
            if failing and (settings := setting_changes(failing[0].case)):
                lines.append(f"changed settings: {_some(settings, '; ')}")
                is_in_settings = not changed and not failing[0].runs_other_source
            if defaults := self._default_changes(failures[0].check.id):
                lines.append(f"changed in the Dockerfile: {_some(defaults, '; ')}")
        others = {(f.check.id, f.cause.signature): f for f in failures if f.cause.signature != cause.signature}
        lines += map(_describe_other, list(others.values())[:_MAX_SHOWN])
        swaps = [swap for swap in self._past.swaps if swap.signature == cause.signature and swap.check in checks]
        # One contrary result refutes the suspect for good, or enough tries would confirm anything.
        refuted = {swap.component for swap in swaps if swap.result == "bad" or swap.control == "good"}
        cure = next((swap for swap in swaps if swap.control == "bad" and swap.component not in refuted), None)
        has_baseline = any(tried.case.has_baseline_stack for tried in failing)
        cause = _with_advice(failures[0], has_baseline=has_baseline, is_in_settings=is_in_settings)
        if cure:
            cause = replace(cause, advice=f"Keep {cure.component} at {cure.ref} until the fault is fixed.")
        elif self._info.is_open and failing and blame in ("change", "unknown"):
            cause = replace(cause, advice="This blame may change: `seatrial run --resume` finishes the experiments.")
        return CauseGroup(
            blame="change" if cure and blame == "unknown" else blame,
            cause=cause,
            checks=list(checks),
            jobs=list(dict.fromkeys(check.job for check in checks.values())),
            is_gating=any(check.status != "pass" and not check.advisory for check in checks.values()),
            evidence=[*lines, *map(_describe_swap, swaps)],
            suspect=suspect,
            is_confirmed=cure is not None,
        )

    def _grounds(self, failures: list[BlamedFailure], failing: list[Experiments]) -> list[str]:
        """Return the evidence that bears on a group's blame. History is left out where an experiment overruled it."""
        blame, cause = failures[0].blame, failures[0].cause
        evidence = [one for failure in failures for one in failure.evidence if one.text]
        if blame == "infrastructure":
            return [*_hosts(cause, failing), *(one.text for one in evidence if one.blame == "flaky")][:2]
        if blame != "unknown":
            evidence = [one for one in evidence if one.source != "history" or one.blame in (blame, "flaky")]
        lines = evidence_lines(blame, evidence)
        if cause.kind in INFRASTRUCTURE_KINDS and blame == "change" and failing:
            lines.append("it came back on the candidate after that, so the infrastructure is not at fault")
        if lines or not failing:
            return lines
        if any(tried.case.has_baseline_stack for tried in failing):
            return ["this check did not run on the baseline, and has no history to compare with"]
        return ["this check has neither a baseline nor a history to compare with"]

    def _default_changes(self, check_id: str) -> list[str]:
        """Return the changed `ARG` defaults under a check. A fault of a stack has those of a check that it held."""
        held = {job for fault in self._info.faults if fault.id == check_id for job in fault.jobs}
        own = next((name for name, case in self._cases.items() if name == check_id or case.job.id in held), None)
        past = self._past.checks.get(check_id, CheckPast())
        return default_changes(self.experiments(own).case, self._info, past) if own else []

    def _differences(self, failing: list[Experiments]) -> list[Difference]:
        for tried in failing:
            if (found := stack_differences(tried.case, self._info)) is not None:
                return found
        return next(filter(None, (self._past_of(tried.own).differences for tried in failing)), [])


def _failures_of(check: CheckReport) -> Iterator[BlamedFailure]:
    """Yield each test's failure with each of the check's causes. A quarantined test counts only if all are."""
    if check.cause is None:
        yield from [BlamedFailure(check, check.earlier_cause)] if check.earlier_cause else []
        return
    by_signature = defaultdict(list)
    for test in check.tests:
        for cause in test.causes if test.has_failed else ():
            by_signature[cause.signature].append((test, cause))
    for cause in {cause.signature: cause for cause in causes_of(check)}.values():
        if cause.signature not in by_signature:
            yield BlamedFailure(check, cause)
        for test, own in by_signature[cause.signature]:
            if check.advisory or not test.excuse:
                yield BlamedFailure(check, own, test.name or None)


def _at_merge_base(cause: Cause, tried: MergeBaseTry) -> tuple[Blame, str]:
    where = f"{'on the baseline' if tried.is_of_baseline else 'at the merge base'}, {tried.commit[:10]}"
    if tried.is_flaky:
        return "flaky", "its stack did not have this fault when it was prepared again with no cache; it still counts"
    if tried.cause is None:
        return "change", f"its stack does not have this fault {where}"
    if tried.cause.signature == cause.signature:
        return "already-failing", f"its stack fails in the same way {where}"
    return "unknown", f"its stack could not be prepared {where}, for another reason: {tried.cause.text}"


def _hosts(cause: Cause, failing: list[Experiments]) -> Iterator[str]:
    attempts = [attempt for tried in failing for attempt in (*tried.case.attempts, *tried.reruns)]
    hit = [attempt for attempt in attempts if attempt.cause and attempt.cause.kind == cause.kind]
    if hosts := sorted({host for attempt in hit if attempt.log for host in attempt.host.split(",")}):
        both = ", on both stacks" if len({attempt.arm for attempt in hit}) > 1 else ""
        yield f"seen in {counted(len(hit), 'attempt')} on {', '.join(hosts)}{both}"


def _with_advice(failure: BlamedFailure, *, has_baseline: bool, is_in_settings: bool) -> Cause:
    """Return a failure's cause, with advice that agrees with its blame and asks for nothing that has been done."""
    cause, blame, advice = failure.cause, failure.blame, failure.cause.advice or ""
    is_compared = has_baseline or any(one.source == "baseline" for one in failure.evidence)
    if not cause.line or failure.check.kind == "preflight":
        return cause
    if blame == "already-failing":
        advice = "Fix it where it began, or quarantine it until then."
    elif blame == "flaky":
        advice = "`seatrial history flaky` shows how often it fails, and proposes a quarantine entry."
    elif blame == "change" and cause.kind in INFRASTRUCTURE_KINDS:
        advice = "Trying again will not help. Look for the cause in the change."
    elif blame == "unknown" and cause.kind in INFRASTRUCTURE_KINDS and failure.check.attempts > 1:
        advice = "A retry did not help. Check what the test asks of the machine, and then the machine."
    elif blame == "infrastructure" and failure.check.status == "pass":
        advice = ""
    elif blame == "infrastructure" and failure.check.attempts > 1 and _ASKS_FOR_RETRY.search(advice):
        advice = "A retry did not help. Repair the machine or the network, and then resume the run."
    elif blame == "change" and is_in_settings and _ASKS_FOR_COMPARISON.search(advice):
        advice = "Put the changed settings back, one at a time."
    elif blame == "change" and _ASKS_FOR_COMPARISON.search(advice):
        advice = "Look for the cause in the change, which `seatrial bisect` can narrow down."
    elif blame == "unknown" and _ASKS_FOR_COMPARISON.search(advice):
        advice = "" if is_compared else "To see whether it is new, run it with --baseline-ref or --baseline."
    return replace(cause, advice=advice or None)


def _some(items: list[str], separator: str) -> str:
    return separator.join(items[:_MAX_SHOWN]) + and_more(len(items), _MAX_SHOWN)


def _describe_other(failure: BlamedFailure) -> str:
    cause = failure.cause
    where = f" in {cause.test}" if cause.test else ""
    return f"{failure.check.id} also fails{where}: {cause.text}; signature {cause.signature}"


def _describe_swap(swap: Swap) -> str:
    controls = {
        "bad": "passes, and without that it fails again: confirmed",
        "good": "passes, but so it does without that: not confirmed",
    }
    endings = {
        "good": controls.get(swap.control or "", "passes, but was not seen to fail again without that: not confirmed"),
        "bad": "still fails in this way",
        "skip": f"gave no answer: {swap.summary}",
    }
    return f"with {swap.component} put back to {swap.ref}, {swap.check} {endings[swap.result]}"
