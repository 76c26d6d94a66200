"""Before any GPU is taken: make each job's images, and run preflight on each stack."""

import dataclasses
import datetime
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import RERUN_SECONDS
from seatrial.core.errors import SeatrialError
from seatrial.core.records.base import digest
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, Cause, finding
from seatrial.core.records.environment import Environment, ImageBuild, Target
from seatrial.core.records.inventory import Inventory
from seatrial.core.records.launch import Launch
from seatrial.core.records.plan import Arm, Job, SuiteJob
from seatrial.core.records.results import Failure, MergeBaseTry, RunInfo, SkipReason, StackFault
from seatrial.infra.containers.node import NodeContext
from seatrial.infra.images.build_context import BuildContext, StepFailed
from seatrial.infra.preflight.probing import Finding, take_inventory
from seatrial.infra.preflight.rules import inspect
from seatrial.infra.processes.supervised import cause_in
from seatrial.planning.manifest.schema import HOST
from seatrial.planning.narrowing import keep_checks
from seatrial.planning.step_inputs import advice_on_inputs
from seatrial.runner.sameness import Sameness

if TYPE_CHECKING:
    from seatrial.infra.images.provider import ImageProvider

_log = logging.getLogger(__name__)
_KIND_OF_RULE = {"architecture": "image", "flags": "bad-config"}


@dataclass(kw_only=True)
class Use:
    """One environment on one kind of hardware, and the jobs that need it."""

    arm: Arm
    environment: Environment
    hardware: Target
    jobs: dict[str, Job] = field(default_factory=dict)
    launches: list[tuple[Launch, Job]] = field(default_factory=list)


def uses_of(jobs: Iterable[Job], *, test_arm: Arm = "candidate") -> list[Use]:
    """Group jobs by arm, environment and hardware. A server at a URL has no environment to prepare.

    Test files need their baseline only if they are compared with it, or if `test_arm` is the baseline.
    """
    found: dict[str, Use] = {}
    for job in jobs:
        for arm, environment, launch in _parts(job, test_arm):
            key = digest([arm, environment.software_key, environment.preflight, environment.components, job.hardware])
            use = found.setdefault(key, Use(arm=arm, environment=environment, hardware=job.hardware))
            use.jobs[job.id] = job
            if launch:
                use.launches.append((launch, job))
    return list(found.values())


def _parts(job: Job, test_arm: Arm) -> Iterator[tuple[Arm, Environment, Launch | None]]:
    if not isinstance(job, SuiteJob):
        yield from ((arm, launch.environment, launch) for arm, launch in job.launches.items() if not launch.url)
        return
    for step in job.steps:
        if test_arm == "candidate":
            yield "candidate", step.environment, None
        if step.baseline and (test_arm == "baseline" or any(check.uses_baseline for check in step.checks)):
            yield "baseline", step.baseline, None


def build_context_for(
    root: Path, directory: Path, owner: str, info: RunInfo, say: Callable[[str], None]
) -> BuildContext:
    stamp = {"date": f"{datetime.datetime.fromtimestamp(info.created, datetime.UTC):%Y%m%d}"}
    if info.source:
        stamp["sha"] = info.source.commit[:7]
    return BuildContext(root=root, logs=directory / "images", owner=owner, say=say, stamp=stamp)


class StackPreparer:
    """Pulls, builds and sets up images, and runs preflight on each stack.

    `save` is given the run's record whenever more is known, so that a killed run keeps its pinned images. `known` are
    the inventories that have been taken already.
    """

    def __init__(
        self,
        root: Path,
        directory: Path,
        owner: str,
        info: RunInfo,
        say: Callable[[str], None],
        save: Callable[[RunInfo], None],
        *,
        renews_setup: bool = False,
        is_for_cluster: bool = False,
        known: Mapping[str, Inventory] | None = None,
    ) -> None:
        self._root, self._directory, self._owner, self._info, self._save = root, directory, owner, info, save
        self._build_context = dataclasses.replace(
            build_context_for(root, directory, owner, info, say),
            renewed=set() if renews_setup else None,
            is_for_cluster=is_for_cluster,
        )
        self._images, self._refs = dict(info.images), dict(info.refs)
        self._inventories = dict(known or {})
        self._faults: list[StackFault] = []
        self._notes: list[str] = []
        self._tried: set[str] = set()
        self._experiments: dict[str, MergeBaseTry] = {}
        self.skip_reasons: dict[str, SkipReason] = {}

    @functools.cached_property
    def _provider(self) -> "ImageProvider":
        # A run on the host should not wait for an HTTP client to be imported.
        from seatrial.infra.images.provider import ImageProvider

        return ImageProvider(self._build_context, self._images, self._refs, lambda: self._save(self._updated()))

    def prepare(
        self, uses: list[Use], *, is_for_blame: bool = False, url_jobs: Iterable[Job] = ()
    ) -> dict[str, SkipReason]:
        """Prepare the stacks, and return why each job or check that cannot run is skipped, by its id.

        `url_jobs` are the jobs whose servers are URLs. Stacks that only serve to assign blame get no preflight.
        """
        jobs = {job.id: job for use in uses for job in use.jobs.values()}.values()
        environments = [environment for job in jobs for environment in job.all_environments]
        if any(environment.build for environment in environments):
            self._provider.look_ahead(environments)
        for use in uses:
            if not is_for_blame:
                self._tried.update(use.jobs)
            try:
                self._provide_image(use)
                if is_for_blame:
                    self._inventory(use.environment, use.hardware)
                else:
                    self._inspect(use)
            except SeatrialError as error:
                if isinstance(error, StepFailed) and not is_for_blame:
                    self._note_failed_step(use, error)
                else:
                    self.skip_reasons |= dict.fromkeys(use.jobs, Failure(str(error), "image"))
        if not is_for_blame:
            self._hold_back_uncompared([*jobs, *url_jobs])
        self._save(self._updated())
        return self.skip_reasons

    def build(self, builds: Iterable[ImageBuild]) -> None:
        """Make the images that no job uses. Each failure is a fault with the build's own id."""
        for build in builds:
            self._tried.add(build.check_id)
            try:
                self._provider.provide(build.environment)
            except StepFailed as error:
                cause = self._cause_of(error)
                self._faults.append(_build_fault(build, error.summary, cause, is_failure=_is_own_failure(cause)))
            except SeatrialError as error:
                self._faults.append(_build_fault(build, str(error), finding("image", str(error)), is_failure=False))
        self._save(self._updated())

    def resolve(self, jobs: list[Job]) -> None:
        """Pin every image and branch, with no container runtime. Raises if one cannot be resolved."""
        for environment in (environment for job in jobs for environment in job.all_environments):
            self._provider.resolve(environment)
        self._save(self._updated())

    def _provide_image(self, use: Use) -> None:
        environment, image = use.environment, "the host's software"
        if environment.image:
            self._provider.provide(environment)
            pinned = self._images[environment.image_key]
            image = f"{environment.image}, which is {pinned.identity}, with {pinned.runtime}"
        elif environment.layers:
            self._provider.provide(environment)
        _log.debug("stack '%s', the %s on %s, runs on %s", environment.stack, use.arm, use.hardware.name, image)

    def _hold_back_uncompared(self, jobs: Iterable[Job]) -> None:
        """Skip the checks that would compare a stack with itself. The other checks of their jobs still run."""
        sameness = Sameness(self._root, self._updated())
        for job in (job for job in jobs if job.id not in self.skip_reasons):
            self._tried.add(job.id)
            for checks, baseline, cause in sameness.uncompared(job):
                ids = {check.id for check in checks}
                use = Use(arm="baseline", environment=baseline, hardware=job.hardware)
                self._hold_back(use, _part_of(job, ids), "same-stacks", cause.text, cause, is_failure=False)
                del self.skip_reasons[job.id]
                self.skip_reasons |= dict.fromkeys(ids, "not compared: its two stacks are the same")

    def _updated(self) -> RunInfo:
        """Return the run's record with all that is known now. An earlier session's faults of other jobs stay."""
        info = self._info
        earlier = [fault for fault in info.faults if not self._tried.issuperset(fault.jobs)]
        return replace(
            info,
            images=dict(self._images),
            refs=dict(self._refs),
            inventories=info.inventories | self._inventories,
            faults=list({fault.id: fault for fault in earlier + self._faults}.values()),
            notes=list(dict.fromkeys(info.notes + self._notes)),
        )

    def _inventory(self, environment: Environment, hardware: Target) -> Inventory:
        if (key := environment.software_key) not in self._inventories:
            self._inventories[key] = take_inventory(self._node(hardware), environment)
        return self._inventories[key]

    def _node(self, hardware: Target) -> NodeContext:
        return NodeContext.without_gpus(self._root, self._directory, self._owner, hardware, self._images)

    def _inspect(self, use: Use) -> None:
        environment, bare = use.environment, replace(use.environment, layers=[], overlay=[])
        inventory = self._inventory(environment, use.hardware)
        base = self._inventory(bare, use.hardware) if bare != environment else None
        node, pinned = self._node(use.hardware), environment
        if environment.image or environment.layers:
            pinned = self._as_resolved(environment)
            node = dataclasses.replace(
                node, images={**node.images, pinned.image_key: node.images[environment.image_key]}
            )
        found = inspect(node, pinned, inventory, use.hardware, [launch for launch, _ in use.launches], base=base)
        stack = f"stack '{environment.stack}'"
        self._notes += [f"preflight of {stack} could not tell: {text}" for text in found.unchecked]
        concerned: defaultdict[Finding, list[Job]] = defaultdict(list)
        for one in found.findings:
            if reason := environment.preflight.waive.get(one.rule):
                self._notes.append(f"{stack} waives `{one.rule}` ({reason}): {one.text}")
            else:
                jobs = list(use.jobs.values()) if one.launch is None else [use.launches[one.launch][1]]
                concerned[replace(one, launch=None)] += jobs
        for one, jobs in concerned.items():
            cause = replace(finding(_KIND_OF_RULE.get(one.rule, "dependency"), one.text), advice=one.advice)
            self._hold_back(use, jobs, one.rule, one.text, cause, is_failure=not one.is_inconclusive)

    def _as_resolved(self, environment: Environment) -> Environment:
        """Return an environment with tags for patterns and commits for branches, as preflight needs them."""
        images, build = self._images, environment.build
        if build and build.base in images:
            build = replace(build, base=images[build.base].tag or build.base)
        tag = images[environment.base_key].tag if environment.image else None
        return replace(self._provider.pinned(environment), image=tag or environment.image, build=build)

    def _cause_of(self, error: StepFailed) -> Cause:
        cause = cause_in(error.log, "image", error.summary)
        if error.summary.startswith("set-up step") and _is_own_failure(cause):
            cause = replace(cause, advice=advice_on_inputs(error.log) or cause.advice)
        return replace(cause, path=str(error.log.relative_to(self._directory)))

    def _note_failed_step(self, use: Use, error: StepFailed) -> None:
        cause = self._cause_of(error)
        name = "build" if error.summary.startswith("building") else "setup"
        self._hold_back(use, list(use.jobs.values()), name, error.summary, cause, is_failure=_is_own_failure(cause))
        if self._faults[-1].outcome == "failed" and (earlier := _at_earlier_commit(use)):
            # The experiment may outlast the job's time limit, and the failure must not be lost with it.
            self._save(self._updated())
            if (key := use.environment.image_key) not in self._experiments:
                self._experiments[key] = self._experiment(use.environment, *earlier)
            self._faults[-1] = replace(self._faults[-1], merge_base=self._experiments[key])

    def _experiment(self, failed: Environment, old: Environment, is_of_baseline: bool) -> MergeBaseTry:
        """Prepare a failed stack as it was at an earlier commit. If that works and is quick, try it again as it is."""
        tried, say = MergeBaseTry(commit=old.source or "", is_of_baseline=is_of_baseline), self._build_context.say
        say(f"preparing stack '{old.stack}' at {tried.commit[:10]}, to see whether the change broke it")
        started = time.monotonic()
        if cause := self._try_afresh(old, failed):
            return replace(tried, cause=cause)
        if time.monotonic() - started > RERUN_SECONDS:
            return tried
        say(f"preparing stack '{failed.stack}' again, to rule out a flake")
        return replace(tried, is_flaky=self._try_afresh(failed, failed) is None)

    def _try_afresh(self, environment: Environment, failed: Environment) -> Cause | None:
        try:
            self._provider.try_afresh(environment, failed)
        except StepFailed as error:
            return self._cause_of(error)
        except SeatrialError as error:
            return finding("image", str(error))
        return None

    def _hold_back(self, use: Use, jobs: list[Job], name: str, summary: str, cause: Cause, *, is_failure: bool) -> None:
        stem = f"preflight/{use.environment.stack}@{use.hardware.name}/{name}"
        alike = [fault for fault in self._faults if fault.id.partition("~")[0] == stem]
        same = next((fault for fault in alike if (fault.summary, fault.arm) == (summary, use.arm)), None)
        new_id = f"{stem}~{len(alike) + 1}" if alike else stem
        fault = StackFault(
            id=same.id if same else new_id,
            arm=use.arm,
            hardware=use.hardware.name,
            jobs=list(dict.fromkeys([*(same.jobs if same else ()), *(job.id for job in jobs)])),
            # A broken baseline says nothing about the candidate.
            outcome="failed" if is_failure and use.arm == "candidate" else "blocked",
            advisory=all(check.advisory for job in jobs for check in job.checks) and (not same or same.advisory),
            summary=summary,
            cause=cause,
            log=cause.path,
        )
        _log.debug("%s holds back %s: %s", fault.id, ", ".join(job.id for job in jobs), summary)
        self._faults = [other for other in self._faults if other is not same] + [fault]
        self.skip_reasons |= {job.id: f"its stack did not pass {fault.id}" for job in jobs}


def _at_earlier_commit(use: Use) -> tuple[Environment, bool] | None:
    """Return the stack at the merge base or else at its baseline's ref, and whether that is the baseline."""
    found: list[tuple[Environment | None, bool]] = []
    for job in use.jobs.values():
        if isinstance(job, SuiteJob):
            steps = (step for step in job.steps if step.environment == use.environment)
            found += [(step.merge_base or step.baseline, step.merge_base is None) for step in steps]
        elif "baseline" in job.launches:
            found.append((job.launches["baseline"].environment, True))
    return next(((old, is_baseline) for old, is_baseline in found if old and old.source), None)


def _is_own_failure(cause: Cause) -> bool:
    """Whether a build or a step failed by itself, and its log shows no fault of the infrastructure."""
    return cause.line is None or cause.kind not in INFRASTRUCTURE_KINDS


def _build_fault(build: ImageBuild, summary: str, cause: Cause, *, is_failure: bool) -> StackFault:
    return StackFault(
        id=build.check_id,
        arm="candidate",
        hardware=HOST,
        jobs=[build.check_id],
        outcome="failed" if is_failure else "blocked",
        summary=summary,
        cause=cause,
        log=cause.path,
    )


def _part_of(job: Job, ids: set[str]) -> list[Job]:
    return keep_checks([job], lambda _, check: check.id in ids)
