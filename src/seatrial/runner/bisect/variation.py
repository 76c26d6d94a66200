"""Find a component's refs, run a failed check again with one thing changed, and tell whether it fails the same way."""

import contextlib
import dataclasses
import functools
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from packaging.utils import canonicalize_name

from seatrial.analysis.bisection import Result
from seatrial.analysis.checks import causes_of
from seatrial.core.checkouts import check_out
from seatrial.core.errors import Cancelled, InfrastructureError, UsageError, suggest
from seatrial.core.git import git, resolve_commit, resolve_ref
from seatrial.core.records.base import Record, digest
from seatrial.core.records.cause import Cause
from seatrial.core.records.environment import Environment, Layer, StackComponent
from seatrial.core.records.inventory import Difference, Inventory
from seatrial.core.records.jobs import JobEvent
from seatrial.core.records.plan import Check, CommandCheck, Job, Plan, ServeJob, SuiteJob, environment_of, step_of
from seatrial.core.records.report import CauseGroup, CheckReport, Report
from seatrial.core.records.results import PinnedImage, RunInfo
from seatrial.core.records.selection import Selection
from seatrial.core.store import Run
from seatrial.planning.inputs import hash_file
from seatrial.planning.manifest.load import load_manifest
from seatrial.planning.narrowing import keep_checks, keep_named, map_checks
from seatrial.planning.source_files import source_files
from seatrial.runner import lifecycle
from seatrial.runner.planning import make_plan, open_manifest
from seatrial.runner.session import SessionOptions
from seatrial.runner.spending import Outlook
from seatrial.triage import diagnose


def component_named(environment: Environment, name: str) -> StackComponent:
    known = {component.name: component for component in environment.components}
    if name not in known:
        raise UsageError(f"stack '{environment.stack}' had no component '{name}' in that run. {suggest(name, known)}")
    return known[name]


def component_of(environment: Environment, change: Difference) -> StackComponent | None:
    names = {canonicalize_name(name) for name in (change.name, *change.imports)}
    for component in environment.components:
        if canonicalize_name(component.name) in names or canonicalize_name(component.package) in names:
            return component
    return None


def ref_of(label: str, repository: Path | None) -> str:
    """Return the ref of a package that was `VERSION` or `VERSION (COMMIT)`. Most projects tag a release vVERSION."""
    version, _, commit = label.rstrip(")").partition(" (")
    local = [part[1:] for part in version.partition("+")[2].split(".") if part.startswith("g") and len(part) > 7]
    options = [*filter(None, [commit]), *local, f"v{version}", version]
    return next((ref for ref in options if repository is None or resolve_commit(repository, ref)), options[0])


def mirror_of(component: StackComponent, root: Path, directory: Path) -> Path | None:
    """Clone the component's history, without its files. Return None if it has no `repository`."""
    if component.repository is None:
        return None
    shutil.rmtree(directory, ignore_errors=True)
    directory.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GIT_TERMINAL_PROMPT", "0")
    if git(root, "clone", "--quiet", "--bare", "--filter=tree:0", "--", component.repository, str(directory)) is None:
        raise InfrastructureError(f"git cannot clone the `repository` of {component.name}. Check it, and your login.")
    return directory


def commits_between(repository: Path, good: str, bad: str) -> list[str]:
    """Return both ends and the first-parent commits between them, oldest first. A merge stands for its branch."""
    ends = [resolve_ref(repository, ref) for ref in (good, bad)]
    for ref, commit in zip((good, bad), ends, strict=True):
        if commit is None:
            raise UsageError(f"git knows no commit '{ref}' there. Fetch it, or name the ends with --good and --bad.")
    listed = git(repository, "rev-list", "--first-parent", "--reverse", f"{ends[0]}..{ends[1]}")
    if not listed:
        raise UsageError(f"'{bad}' has no commit that '{good}' lacks. --good is the older one.")
    return [str(ends[0]), *listed.decode().split()]


def subject_line(repository: Path, commit: str) -> str:
    return (git(repository, "log", "-1", "--format=%s", commit, "--") or b"").decode(errors="replace").strip()


@dataclass(frozen=True)
class FailedCheck:
    """The failure that experiments start from."""

    run: Run
    plan: Plan
    info: RunInfo
    job: Job
    check: Check
    report: CheckReport
    cause: Cause
    group: CauseGroup

    @property
    def environment(self) -> Environment:
        found = environment_of(self.job, self.check, "candidate")
        assert found
        return found

    @functools.cached_property
    def signatures(self) -> set[str]:
        """The signatures that mean this failure. Triage's rules may have changed, so the log is diagnosed again."""
        with contextlib.suppress(UsageError):
            if self.cause.line and self.cause.path and not self.report.other_causes:
                return {self.cause.signature, diagnose(self.run.directory / self.cause.path, failed=True).signature}
        return {self.cause.signature}

    @functools.cached_property
    def metric(self) -> str | None:
        """The name of the metric that fell furthest behind the baseline's, if any did."""
        candidate, baseline, losses = self.report.metrics, self.report.baseline, {}
        for name, goal in self.check.goals.items():
            # A metric that varies between launches counts only if it was compared.
            counts = name in self.report.changes or not self.check.max_launches
            if counts and name in candidate and baseline.get(name, 0) > 0:
                losses[name] = -goal.sign * math.log(max(candidate[name], 1e-9) / baseline[name])
        return max((name for name in losses if losses[name] > 0), key=losses.__getitem__, default=None)

    def against(self, commit: str) -> tuple[Job, Check] | None:
        """Return the check with its own stack at a commit as the baseline, or None if that cannot be planned."""
        if self.plan.manifest:
            with contextlib.suppress(UsageError):
                selection = Selection(stack=self.plan.candidate, baseline_ref=commit, only=[self.check.id])
                plan = make_plan(open_manifest(Path(self.plan.root, self.plan.manifest)), selection, {})
                return next(((job, check) for job, check in plan.checks() if check.id == self.check.id), None)
        return None

    def classify(self, report: Report) -> tuple[Result, str]:
        """Return whether another run shows this failure, with a summary. A different failure gives `skip`."""
        tried = next(check for check in report.checks if check.id == self.check.id)
        summary = next((c.summary for c in report.checks if c.kind == "preflight"), tried.summary)
        if self.report.kind == "preflight":
            faults = [check.cause for check in report.checks if check.kind == "preflight" and check.cause]
            if any(fault.signature in self.signatures for fault in faults):
                return "bad", summary
            return "good" if tried.log and not faults else "skip", summary
        if (name := self.metric) and name in tried.metrics and tried.status != "inconclusive":
            # A value is bad if it is nearer the failed run's than the baseline's. The search allows for noise.
            value, bad, good = tried.metrics[name], self.report.metrics[name], self.report.baseline[name]
            return "bad" if abs(value - bad) < abs(value - good) else "good", f"{name} {value:,.4g}"
        if tried.status == "pass":
            return "good", summary
        causes = causes_of(tried) if tried.status != "untested" else []
        for cause in causes:
            # The text of a missed threshold holds the metric's value, so only its kind is compared.
            is_threshold = self.report.metrics and tried.metrics and cause.kind == self.cause.kind
            if cause.signature in self.signatures or is_threshold:
                return "bad", cause.text
        others = {cause.signature for cause in causes_of(self.report)}
        if causes and all(cause.signature in others for cause in causes):
            return "good", f"only its other failures remain: {causes[0].text}"
        if tried.metrics and not self.report.metrics:
            return "good", summary
        return "skip", tried.cause.text if tried.cause else summary


def find_failed_check(run: Run, report: Report, name: str | None) -> FailedCheck:
    """Return the named check, or else the quickest one with the run's first cause."""
    plan = run.plan()
    planned = {check.id: (job, check) for job, check in plan.checks()}
    # A fault of the candidate's stack is tried through the quickest check that it held back.
    for fault in run.info().faults:
        held = [(job, check) for job, check in plan.checks() if job.id in fault.jobs and fault.arm == "candidate"]
        if held:
            planned[fault.id] = min(held, key=lambda pair: pair[1].est_seconds)
    named = {name} if name else set(planned)
    if name and name not in planned:
        named = {check.id for job in keep_named(plan.jobs, [name]) for check in job.checks}
    failed = {check.id: check for check in report.checks if check.id in named and (check.cause or check.earlier_cause)}
    # A check with several blames is in several groups. The first is the one that matters most.
    first_groups = {own: group for group in reversed(report.causes) for own in group.checks if own in failed}
    groups = [[failed[own] for own in group.checks if first_groups.get(own) is group] for group in report.causes]
    groups = [group for group in groups if group]
    if not groups and not name and report.causes:
        raise UsageError(f"only the baseline's stack failed in run {run.id}. Run it with --stack, and bisect that run.")
    if not groups:
        problem = f"{name} did not fail" if name else "no check failed"
        raise UsageError(f"{problem} in run {run.id}. Choose one that did.")
    if name and len(groups) > 1:
        raise UsageError(f"'{name}' failed in {len(groups)} different ways. Name one check, such as {groups[0][0].id}.")
    chosen = min(groups[0], key=lambda check: (check.cause is None, check.seconds))
    group = first_groups[chosen.id]
    own = (one for one in causes_of(chosen) if one.signature == group.cause.signature)
    cause = next(own, chosen.cause or chosen.earlier_cause)
    assert cause
    return FailedCheck(run, plan, run.info(), *planned[chosen.id], chosen, cause, group)


class Variation(Record, frozen=True, kw_only=True):
    """What to change in the failed stack: its image, components, packages, build or source."""

    image: str | None = None
    refs: dict[str, str] = {}
    # Further set-up steps, which install other versions of packages.
    steps: list[Layer] = []
    build_args: dict[str, str] = {}
    base: str | None = None
    source: str | None = None
    # The images that names already stand for.
    pins: dict[str, PinnedImage] = {}


@dataclass(frozen=True)
class TryResult:
    result: Result
    summary: str
    run: str | None = None
    image: PinnedImage | None = None
    inventory: Inventory | None = None


@dataclass(frozen=True)
class _QuietObserver:
    say: Callable[[str], None]

    def begin(self, run: Run, checks: int) -> None: ...
    def working(self, job: str, event: JobEvent | None) -> None: ...
    def finished(self, check: CheckReport) -> None: ...
    def foresee(self, outlook: Callable[[], Outlook]) -> None: ...


def try_variation(
    failed: FailedCheck, variation: Variation, say: Callable[[str], None], executor: str | None
) -> TryResult:
    """Run the failed check on the varied stack. The new run is stored inside the run that it explains."""
    if variation.source:
        failed = _as_defined_at(failed, variation.source)
    environment = _varied(failed.environment, variation, Path(failed.plan.root))
    plan = _plan(failed, environment)
    # Every name keeps the image that the failed run had.
    kept = failed.info.images
    plain = replace(environment, build=None, pull=environment.pull or bool(variation.base))
    pins = {replace(plain, image=name).base_key: image for name, image in variation.pins.items()}
    options = SessionOptions(
        plan=plan,
        observer=_QuietObserver(say),
        executor=executor or failed.info.executor,
        secrets=_secrets(failed.plan),
        home=failed.run.directory / "experiments",
        images={key: one for key, one in (kept | pins).items() if one.base is None or key == environment.image_key},
        refs=failed.info.refs,
    )
    try:
        result = lifecycle.start(options)
    except UsageError as error:
        if variation == Variation():
            raise
        return TryResult("skip", str(error))
    if result.was_interrupted:
        raise Cancelled
    info = Run(Path(result.report.directory)).info()
    found = (info.images.get(variation.base or environment.base_key), info.inventories.get(environment.software_key))
    return TryResult(*failed.classify(result.report), result.report.run, *found)


def _as_defined_at(failed: FailedCheck, commit: str) -> FailedCheck:
    """Return the check with the stack and the command that the manifest gave it at a commit, if those are known.

    A stack that the command line changed stays as it is, since the failure may need that change.
    """
    plan, job = failed.plan, failed.job
    if not plan.manifest or plan.selection.images or plan.selection.settings:
        return failed
    is_same = git(Path(plan.root), "diff", "--quiet", commit, "--", plan.manifest) is not None
    planned = None if is_same else failed.against(commit)
    if not (planned and (environment := environment_of(*planned, "baseline"))):
        return failed
    other, check = planned
    if isinstance(job, ServeJob) and isinstance(other, ServeJob):
        job = replace(job, launches={**job.launches, "candidate": other.launches["baseline"]})
    elif isinstance(job, SuiteJob) and isinstance(check, CommandCheck) and isinstance(failed.check, CommandCheck):
        own = replace(failed.check, argv=check.baseline_argv or failed.check.argv)
        job = replace(job, steps=[replace(step_of(job, own), environment=environment, checks=[own])])
    return dataclasses.replace(failed, job=job)


def _varied(environment: Environment, variation: Variation, root: Path) -> Environment:
    if variation.image:
        environment = replace(environment, image=variation.image, build=None, max_age=None)
    if variation.refs:
        components = [replace(one, ref=variation.refs.get(one.name, one.ref)) for one in environment.components]
        steps = [layer for layer in environment.layers if layer.ref is None]
        installs = [replace(one.install, ref=one.ref) for one in components if one.ref]
        environment = replace(environment, components=components, layers=[*steps, *installs])
    environment = replace(environment, layers=[*environment.layers, *variation.steps])
    if variation.source:
        environment = replace(
            environment, source=variation.source, layers=_layers_at(environment, root, variation.source)
        )
    if (build := environment.build) and (variation.source or variation.build_args or variation.base):
        build = replace(build, args=build.args | variation.build_args)
        build = replace(build, base=variation.base, max_age=None) if variation.base else build
        tag = f"localhost/seatrial-bisect:{digest([build, variation.source])}"
        environment = replace(environment, image=tag, build=build.as_private(tag))
    return environment


def _layers_at(environment: Environment, root: Path, commit: str) -> list[Layer]:
    """Return the environment's layers with their inputs as they were at a commit."""
    if not any(layer.inputs for layer in environment.layers):
        return environment.layers
    with tempfile.TemporaryDirectory(prefix="seatrial-") as directory:
        old = check_out(root, commit, Path(directory)).root
        return [replace(layer, inputs=_inputs_in(old, layer)) for layer in environment.layers]


def _inputs_in(root: Path, layer: Layer) -> dict[str, str]:
    """Return the hashes of a layer's inputs in another checkout, whose directories may hold further files."""
    directories = [directory for directory in layer.directories if (root / directory).is_dir()]
    further = (os.path.normpath(f"{one}/{file}") for one in directories for file in source_files(root / one))
    return {file: hash_file(root / file) for file in (*layer.inputs, *further) if (root / file).is_file()}


def _plan(failed: FailedCheck, environment: Environment) -> Plan:
    """Return a plan for the candidate alone. A check keeps its baseline only if it has no metric to search by."""
    (job,) = keep_checks([failed.job], lambda _, check: check.id == failed.check.id)
    keeps_baseline = failed.check.needs_baseline or (failed.check.uses_baseline and not failed.check.goals)
    varied: Job
    if isinstance(job, ServeJob):
        launches = dict(job.launches) if keeps_baseline else {}
        launches["candidate"] = replace(job.launches["candidate"], environment=environment)
        varied = replace(job, launches=launches)
    else:
        (step,) = job.steps
        baseline = step.baseline if keeps_baseline else None
        varied = replace(
            job, steps=[replace(step, environment=environment, baseline=baseline, merge_base=None, retry=None)]
        )
    jobs = map_checks([varied], lambda check: check.without_diagnosis())
    if not keeps_baseline:
        definition = {part: value for part, value in failed.check.definition.items() if part != "baseline"}
        jobs = map_checks(jobs, lambda check: replace(check.without_reference(), definition=definition))
    stored = failed.plan.selection.baseline_run if keeps_baseline else None
    return replace(
        failed.plan,
        selection=Selection(baseline_run=stored, retries=failed.plan.selection.retries),
        baseline=failed.plan.baseline if keeps_baseline else None,
        jobs=jobs,
        canaries={},
        notes=[],
    )


def _secrets(plan: Plan) -> dict[str, str]:
    with contextlib.suppress(UsageError):
        return load_manifest(Path(plan.root, plan.manifest)).secret_values if plan.manifest else {}
    return {}
