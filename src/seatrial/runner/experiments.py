"""Choose the experiments that show whose fault a failed check is. They decide its blame, and never make it pass."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import Experiments, at_merge_base
from seatrial.analysis.blame.groups import BlamedFailure, Blamer
from seatrial.analysis.checks import Case, StoredRun
from seatrial.analysis.verdict import report_check
from seatrial.core.errors import UsageError
from seatrial.core.locations import state_dir
from seatrial.core.records.cause import CRASH_RULE, INFRASTRUCTURE_KINDS
from seatrial.core.records.environment import Environment
from seatrial.core.records.plan import Arm, CommandCheck, Job, Plan, ServeJob, SuiteJob, step_of
from seatrial.core.records.results import Attempt, RunInfo
from seatrial.core.store import Run, list_runs, read_past
from seatrial.planning.narrowing import keep_checks

# Of the files that share a signature, so many are always tried. More are while that takes no longer than the seconds.
_ALWAYS_TRIED, _MAX_SECONDS = 20, 600.0
# How many earlier runs are searched for results at the baseline's commit.
_REACH = 100


def searches_for_lost_tests(plan: Plan, cases: Sequence[Case]) -> list[Job]:
    """Return the passed files that may have lost tests. They run on the baseline, or else at the merge base."""
    awaiting = {case.check.id for case in cases if case.awaits_baseline()}
    return [
        replace(job, steps=[step if step.baseline else at_merge_base(step) for step in job.steps])
        for job in keep_checks(plan.jobs, lambda _, check: check.id in awaiting)
        if isinstance(job, SuiteJob)
    ]


def baseline_experiments(run: Run, plan: Plan, cases: Sequence[Case]) -> list[Job]:
    """Return the failed files that have yet to run on the baseline or at the merge base, or to run there again."""
    wanted = []
    for failure, tried in _failures(run, cases):
        has_evidence = any(one.source == "baseline" for one in failure.evidence)
        # A stored pass cannot show that the infrastructure is sound today.
        is_outdated = failure.cause.kind in INFRASTRUCTURE_KINDS and tried.baseline and tried.baseline.reused_from
        is_missing = is_outdated or not (has_evidence or tried.baseline)
        if (
            (is_missing or _is_open(failure, tried))
            and tried.case.has_baseline_stack
            and isinstance(tried.case.job, SuiteJob)
        ):
            wanted.append((failure, tried))
    jobs = _within_budget(plan, wanted)
    return [replace(job, steps=list(map(at_merge_base, job.steps))) for job in jobs if isinstance(job, SuiteJob)]


def needs_baseline_again(run: Run, case: Case) -> bool:
    return any(_is_open(failure, tried) for failure, tried in _failures(run, [case]))


def _is_open(failure: BlamedFailure, tried: Experiments) -> bool:
    """Whether the baseline has a failure too, which may be chance. One that would excuse nothing is not pursued."""
    cause, test = failure.cause, failure.test
    may_excuse = failure.shows("baseline", "already-failing") or tried.varies_on_baseline(cause, test)
    return may_excuse and tried.is_open_on_baseline(cause, test, is_flaky=failure.shows("history", "flaky"))


def rerun_experiments(run: Run, plan: Plan, cases: Sequence[Case]) -> list[Job]:
    """Return the checks to run again: quick ones that may be the change's fault, or have been seen to flake.

    So is a file whose fault looks like the infrastructure's, if the baseline passed after it.
    """
    wanted = []
    for failure, tried in _failures(run, cases):
        has_passed = failure.shows("baseline", "change")
        is_served, may_be_chance = (
            isinstance(tried.own.job, ServeJob),
            tried.is_quick and not tried.has_ruled_out_chance,
        )
        if failure.cause.kind in INFRASTRUCTURE_KINDS:
            # The scheduler has tried a server again already.
            is_wanted = has_passed and not (tried.is_new or is_served)
        elif is_served:
            is_wanted = may_be_chance and failure.blame == "change"
        else:
            is_known_flake = failure.shows("baseline", "already-failing") and failure.shows("history", "flaky")
            may_flake = is_known_flake or tried.varies_on_baseline(failure.cause, failure.test)
            # A missed limit that the baseline met is not yet the change's, but is once it repeats.
            may_be_guilty = has_passed or failure.blame == "change" or tried.meets_limits_on_baseline()
            is_wanted = may_be_chance and (may_be_guilty or may_flake)
        if is_wanted and not tried.reruns:
            wanted.append((failure, tried))
    return _within_budget(plan, wanted)


def _failures(run: Run, cases: Sequence[Case]) -> Iterator[tuple[BlamedFailure, Experiments]]:
    """Yield the failures of the checks that really ran, with what is known of each so far."""
    failed = {case.check.id: case for case in cases if _has_failed(case)}
    blamer = Blamer(failed, run.info(), read_past(run))
    for failure in blamer.blame([report_check(run, case) for case in failed.values()]):
        if failure.cause.rule != CRASH_RULE:
            yield failure, blamer.experiments(failure.check.id)


def _has_failed(case: Case) -> bool:
    latest = case.latest("candidate")
    if not (latest and latest.has_been_tried):
        return False
    return case.judge().status in ("fail", "inconclusive") and not case.is_excused()


def _within_budget(plan: Plan, wanted: list[tuple[BlamedFailure, Experiments]]) -> list[Job]:
    chosen, counts, seconds = set(), Counter[str](), Counter[str]()
    for failure, _ in sorted(wanted, key=lambda pair: pair[0].check.seconds):
        check, signature = failure.check, failure.cause.signature
        if check.id not in chosen and (counts[signature] < _ALWAYS_TRIED or seconds[signature] < _MAX_SECONDS):
            chosen.add(check.id)
            counts[signature] += 1
            seconds[signature] += round(check.seconds)
    return keep_checks(plan.jobs, lambda _, check: check.id in chosen)


def adopt_stored_results(run: Run, plan: Plan, jobs: Sequence[Job]) -> None:
    """Copy, as experiments, the results that earlier runs have of these files at the baseline's commit and image."""
    steps = [(job, at_merge_base(step)) for job in jobs if isinstance(job, SuiteJob) for step in job.steps]
    wanted = {
        check.id: (step.baseline, check)
        for _, step in steps
        for check in step.checks
        if step.baseline and step.baseline.source and check.has_tests and not run.experiments(check)
    }
    current, earlier = StoredRun(run), list_runs(state_dir(Path(plan.root)))[-_REACH:] if wanted else []
    for other in (other for other in reversed(earlier) if other.id != run.id):
        with contextlib.suppress(UsageError):
            stored = StoredRun(other)
            for environment, check in list(wanted.values()):
                for attempt in _stored_tries(stored, current, environment, check):
                    number, _ = run.begin_attempt(check.id, "baseline")
                    copy = replace(attempt, check=check.id, fingerprint=check.fingerprint, arm="baseline", round=0)
                    copy = replace(copy, session=current.info.sessions, reused_in=None)
                    origin = attempt.reused_from or other.id
                    run.record_experiment(replace(copy, number=number, log=None, artifacts=[], reused_from=origin))
                    wanted.pop(check.id, None)


def _stored_tries(stored: StoredRun, current: StoredRun, wanted: Environment, check: CommandCheck) -> list[Attempt]:
    """Return a run's tries of a file in an environment: as its candidate, or as one of its own experiments."""
    source, (job, old) = stored.info.source, stored.planned.get(check.id, (None, None))
    if not (isinstance(job, SuiteJob) and isinstance(old, CommandCheck)):
        return []
    if (old.tests, old.definition.get("hardware")) != (check.tests, check.definition.get("hardware")):
        return []
    then, now = stored.inputs_of(check.id), current.inputs_of(check.id)
    # The history of a workflow keeps no inputs, and its jobs start from clean checkouts.
    if then and now and then.untracked != now.untracked:
        return []
    step = at_merge_base(replace(step_of(job, old), checks=[old]))
    if source and source.commit == wanted.source and not (source.changes or (then and then.has_new_code)):
        environment, argv = step.environment, old.argv
        attempts = _of_arm([*stored.run.attempts(old), *stored.run.experiments(old)], "candidate")
    elif step.baseline and step.baseline.source == wanted.source:
        environment, argv = step.baseline, step.checks[0].baseline_argv or old.argv
        attempts = _of_arm(stored.run.experiments(old), "baseline")
    else:
        return []
    variables = [own.variables_of(check.id) for own in (stored, current)]
    if argv != (check.baseline_argv or check.argv) or (all(variables) and variables[0] != variables[1]):
        return []
    identity = _identity(wanted, current.info)
    if identity is None or identity != _identity(environment, stored.info) or not attempts:
        return []
    # Earlier sessions may have had other inputs, and a try that opened a changed file was partly of that change.
    latest = [attempt for attempt in attempts if attempt.session == attempts[-1].session]
    return [attempt for attempt in latest if attempt.outcome in ("completed", "failed") and not attempt.opened]


def _of_arm(attempts: list[Attempt], arm: Arm) -> list[Attempt]:
    return sorted((one for one in attempts if one.arm == arm and one.has_run), key=lambda one: one.number)


def _identity(environment: Environment, info: RunInfo) -> object:
    """Return what is equal for two runs that had the same stack at one commit, or None if a run does not know it."""
    environment = replace(environment, source=None)
    refs = [info.refs.get(f"{one.name}={one.ref}") for one in environment.components if one.ref]
    if build := environment.build:
        base = info.images.get(build.base or "")
        untagged = replace(build.as_private(""), is_pushed_aside=False, shared_as=None)
        return replace(environment, image=None, build=untagged), refs, base and base.identity
    if environment.image:
        image = info.images.get(environment.base_key)
        return image and (environment, refs, image.identity)
    software = info.inventories.get(environment.software_key)
    if software is None:
        return None
    packages = {name: one.version for name, one in software.packages.items() if not one.editable}
    return environment, refs, software.python, packages
