"""Give a plan its baseline at another commit: a stack's `ref`, --baseline-ref, or a pull request's merge base.

That commit is planned by itself, and each check takes its baseline from its counterpart there.
"""

import contextlib
import dataclasses
import functools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from seatrial.core.checkouts import check_out, has_file
from seatrial.core.errors import Problems, SeatrialError, UsageError
from seatrial.core.git import renamed_since, resolve_ref
from seatrial.core.plugins.engine import served_name
from seatrial.core.records.base import digest
from seatrial.core.records.environment import Environment
from seatrial.core.records.launch import Launch
from seatrial.core.records.plan import CommandCheck, Job, Plan, ServeJob, ServerCheck, SuiteJob, SuiteStep
from seatrial.core.records.selection import Selection
from seatrial.core.textfiles import read_text
from seatrial.core.yamltree import MAX_FILE_BYTES
from seatrial.planning.build import make_context
from seatrial.planning.context import Context, numbered, stack_digest
from seatrial.planning.imported import imported_at
from seatrial.planning.manifest.load import parse_manifest
from seatrial.planning.manifest.schema import AUTO, Manifest, Variant
from seatrial.planning.overrides import replaces_own_images
from seatrial.planning.recipes import plan_recipes
from seatrial.planning.suites.jobs import plan_suite

# The name under which a selection keeps a pull request's merge base.
MERGE_BASE = "the merge base"


def with_baseline_at_ref(manifest: Manifest, plan: Plan, merge_base: str | None) -> Plan:
    """Return the plan with the baseline that a ref names. Without one, test files get a pull request's merge base."""
    selection = plan.selection
    if _ref_of(manifest, plan.candidate):
        advice = f"Choose another with --stack, and pass --baseline {plan.candidate}"
        raise UsageError(f"stack '{plan.candidate}' has a `ref`, so it can only be a baseline. {advice}.")
    if ref := selection.baseline_ref or _ref_of(manifest, plan.baseline):
        commit = selection.commits.get(ref) or resolve_ref(manifest.root, ref)
        if commit is None:
            source = "--baseline-ref" if selection.baseline_ref else f"stack '{plan.baseline}'"
            raise UsageError(f"{source}: git knows no commit '{ref}' here. Fetch it, or check its name.")
        with _revision(manifest, plan, ref, commit) as revision:
            jobs = [own for job in plan.jobs for own in revision.as_baseline_of(job)]
            plan = revision.noted_in(replace(plan, jobs=jobs))
        return replace(plan, baseline=f"{revision.stack}@{ref}") if selection.baseline_ref else plan
    is_pull_request = selection.event and selection.event.kind == "pull_request"
    if not (is_pull_request and any(isinstance(job, SuiteJob) for job in plan.jobs)):
        return plan
    problem = "git cannot find it. Name the target with --base, and fetch both branches back to where they part"
    if commit := selection.commits.get(MERGE_BASE, merge_base):
        try:
            with _revision(manifest, plan, MERGE_BASE, commit) as revision:
                return revision.noted_in(replace(plan, jobs=list(map(revision.as_merge_base_of, plan.jobs))))
        except SeatrialError as error:
            problem = " ".join(str(error).split())
    return replace(plan, notes=[*plan.notes, f"failed tests cannot be tried at the merge base: {problem}"])


def manifest_at(manifest: Manifest, root: Path, ref: str, commit: str) -> Manifest:
    """Return the manifest of a checkout whose manifest directory is `root`.

    If it has none, an imported manifest is imported again there, and any other is used as it is today.
    """
    path = root / manifest.path.name
    is_there = has_file(manifest.root, commit, path.name)
    text = read_text(path, max_bytes=MAX_FILE_BYTES) if is_there else imported_at(manifest.path, root, commit)
    if text is None:
        return dataclasses.replace(manifest, path=path)
    shown_as, detected = f"{manifest.shown_as} at {ref}", manifest.hardware.get(AUTO)
    return parse_manifest(text, path, shown_as=shown_as, detect=lambda: detected)


def _ref_of(manifest: Manifest, name: str | None) -> str | None:
    refs = {stack.ref for stack in manifest.stacks[name].values()} if name else {None}
    if len(refs) > 1:
        raise UsageError(f"{manifest.shown_as}: the `ref` of stack '{name}' differs by hardware. Give it one.")
    return refs.pop()


@contextlib.contextmanager
def _revision(manifest: Manifest, plan: Plan, ref: str, commit: str) -> Iterator["_Revision"]:
    with tempfile.TemporaryDirectory(prefix="seatrial-") as directory:
        root = check_out(manifest.root, commit, Path(directory).resolve()).root
        # A stack's `ref` names only the source. The stack itself is defined today.
        is_of_stack = ref != MERGE_BASE and not plan.selection.baseline_ref
        today = dataclasses.replace(manifest, path=root / manifest.path.name)
        yield _Revision(manifest, today if is_of_stack else manifest_at(manifest, root, ref, commit), plan, ref, commit)


class _OldCheck(NamedTuple):
    environment: Environment
    check: CommandCheck


class _Revision:
    """The manifest and the source at one commit."""

    def __init__(self, today: Manifest, then: Manifest, plan: Plan, ref: str, commit: str) -> None:
        self._today, self._then, self._ref, self._commit = today, then, ref, commit
        wanted, selection = plan.baseline or plan.candidate, plan.selection
        if ref == MERGE_BASE:
            # Another stack may pass there although the candidate's was broken already.
            wanted, selection = plan.candidate, replace(selection, baseline=None)
        if selection.baseline and wanted not in then.stacks and wanted != plan.candidate:
            raise UsageError(f"--baseline: {then.shown_as} has no stack '{wanted}'. Name one that it has.")
        self._context = _context_of(then, wanted, selection)
        self.stack = self._context.arms["candidate"]
        self._notes: list[str] = []
        self._suites: dict[str, list[_OldCheck] | None] = {}
        self._recipes: dict[str, list[dict[str, ServeJob]]] = {}

    def noted_in(self, plan: Plan) -> Plan:
        selection = replace(plan.selection, commits={self._ref: self._commit})
        return replace(plan, selection=selection, notes=list(dict.fromkeys([*plan.notes, *self._notes])))

    def as_merge_base_of(self, job: Job) -> Job:
        if not isinstance(job, SuiteJob):
            return job
        steps = []
        for step in job.steps:
            environment, found = self._counterparts(job, step)
            checks = [
                replace(_marked(check, old), merge_base_argv=old.argv if old and old.argv != check.argv else None)
                for check, old in found
            ]
            steps.append(replace(step, merge_base=environment, checks=checks) if environment else step)
        return replace(job, steps=steps)

    def as_baseline_of(self, job: Job) -> list[Job]:
        if isinstance(job, SuiteJob):
            return [replace(job, steps=[self._compared_step(job, step) for step in job.steps])]
        return list(self._compared_servers(job)) if "baseline" in job.launches else [job]

    def _compared_step(self, job: SuiteJob, step: SuiteStep) -> SuiteStep:
        environment, found = self._counterparts(job, step)
        checks = []
        for check, old in found:
            definition = dict(check.definition)
            if "baseline" in definition:
                definition["baseline"] = stack_digest(environment, old.argv) if environment and old else digest(None)
            if check.has_tests:
                check = replace(check, baseline_argv=old.argv if old and old.argv != check.argv else None)
            checks.append(replace(_marked(check, old) if environment else check, definition=definition))
        return replace(step, baseline=environment, checks=checks)

    def _counterparts(
        self, job: SuiteJob, step: SuiteStep
    ) -> tuple[Environment | None, list[tuple[CommandCheck, CommandCheck | None]]]:
        """Return a step's environment at the commit, or None if it has none, and each check with what it was there."""
        variant = step.checks[0].variant
        earlier = self._suite(variant)
        by_name = {old.check.file: old for old in earlier or ()} | {old.check.id: old for old in earlier or ()}
        found = [
            by_name.get(check.id) or by_name.get(check.file) or by_name.get(self._old_names.get(check.file, ""))
            for check in step.checks
        ]
        pairs = [(check, old.check if old else None) for check, old in zip(step.checks, found, strict=True)]
        if earlier is None:
            self._notes.append(f"{variant} has no baseline, as it cannot be planned at {self._ref}")
            return None, pairs
        environment = next((old.environment for old in found if old), step.environment)
        return self._at_commit(environment), pairs

    @functools.cached_property
    def _old_names(self) -> dict[str, str]:
        return renamed_since(self._today.root, self._commit)

    def _suite(self, name: str) -> list[_OldCheck] | None:
        """Return what a suite ran at the commit, or None if it cannot be planned. A new suite has today's keys."""
        if name not in self._suites:
            variant = _named(self._then.suites, name) or _named(self._today.suites, name)
            self._suites[name] = None
            if variant and (context := self._context_for(variant)):
                steps = plan_suite(context, variant).steps
                checks = [_OldCheck(step.environment, c) for step in steps for c in step.checks if c.disabled is None]
                # Other mistakes are let pass: a glob that matches nothing only means that all the files are new.
                self._suites[name] = None if context.misfits else checks
        return self._suites[name]

    def _compared_servers(self, job: ServeJob) -> Iterator[ServeJob]:
        """Yield a job for each launch that served the job's checks at the commit, and one for those that none did."""
        by_variant: defaultdict[str, list[ServerCheck]] = defaultdict(list)
        for check in job.checks:
            by_variant[check.variant].append(check)
        parts: dict[str, tuple[Launch | None, list[ServerCheck]]] = {}
        for variant, checks in by_variant.items():
            launch = self._launch(job, variant, checks)
            parts.setdefault(digest(launch), (launch, []))[1].extend(_compared(check, launch) for check in checks)
        seen = Counter[str]()
        for launch, checks in parts.values():
            launches = {**job.launches, "baseline": launch} if launch else {"candidate": job.launches["candidate"]}
            name = job.id if not seen else f"{job.id}/{checks[0].variant}"
            yield replace(job, id=numbered(name, seen), launches=launches, checks=checks)

    def _launch(self, job: ServeJob, variant: str, checks: list[ServerCheck]) -> Launch | None:
        """Return the launch that served all these checks of one recipe, on as many GPUs as their job has."""
        for served in self._recipe(variant):
            written = [check for check in checks if not check.is_implied] or checks
            found = [served.get(check.id + _place(check)) or served.get(_place(check)) for check in written]
            if (
                (old := found[0])
                and all(one is old for one in found)
                and (old.gpus, old.nodes) == (job.gpus, job.nodes)
            ):
                launch = old.launches["candidate"]
                if launch.url and launch.url == job.launches["candidate"].url:
                    self._notes.append(f"{variant} has no baseline, as {self._ref} names the same server")
                    return None
                if not launch.skip_reason or job.launches["candidate"].skip_reason:
                    return replace(launch, environment=self._at_commit(launch.environment))
        is_new = _named(self._then.recipes, variant) is None
        why = f"{self._ref} has no such recipe" if is_new else f"at {self._ref} it cannot run with this layout"
        self._notes.append(f"{variant if is_new else job.id} has no baseline, as {why}")
        return None

    def _recipe(self, name: str) -> list[dict[str, ServeJob]]:
        """Return a recipe's jobs by `_place`: as it was, and then with today's checks, which may have new points."""
        if name not in self._recipes:
            self._recipes[name] = []
            old, new = _named(self._then.recipes, name), _named(self._today.recipes, name)
            variants = [old, _with_checks_of(old, new)] if old and new else []
            if new and not old and (image := self._replaced_image(new)):
                self._notes.append(f"{name} is new, and is compared on {image}, which its model ran on at {self._ref}")
                variants = [dataclasses.replace(new, spec=replace(new.spec, image=image))]
            for variant in variants:
                with contextlib.suppress(UsageError):
                    if context := self._context_for(variant):
                        jobs = plan_recipes(context, [variant])
                        if not (context.problems.reported or context.misfits):
                            self._recipes[name].append(_by_place(jobs))
        return self._recipes[name]

    def _replaced_image(self, new: Variant[Any]) -> str | None:
        """Return the image that the change has replaced by a new recipe's, in the other recipes of the same model.

        A script is run from the old checkout, which lacks a new recipe's.
        """

        def key(variant: Variant[Any]) -> object:
            return variant.hardware, variant.spec.model, variant.spec.image

        olds = (_named(self._then.recipes, one.name) for one in self._today.recipes if key(one) == key(new))
        images = {old.spec.image for old in olds if old} - {new.spec.image}
        return images.pop() if len(images) == 1 and new.spec.image and not new.spec.serve.script else None

    def _context_for(self, variant: Variant[Any]) -> Context | None:
        """Return a context that keeps one variant's mistakes apart, or None if the stack lacks its hardware."""
        if variant.hardware not in self._context.stacks["candidate"]:
            return None
        return dataclasses.replace(self._context, problems=Problems(""), misfits=[])

    def _at_commit(self, environment: Environment) -> Environment:
        environment = replace(environment, source=self._commit)
        if build := environment.build:
            tag = f"localhost/seatrial-baseline:{self._commit[:12]}-{digest(build)[:8]}"
            return replace(environment, image=tag, build=build.as_private(tag))
        return environment


def _context_of(then: Manifest, stack: str, selection: Selection) -> Context:
    """Return the context in which a stack is planned alone. A manifest that lacks it gives its own candidate."""
    chosen = Selection(stack=stack if stack in then.stacks else None)
    alone = dataclasses.replace(then, baseline=None if chosen.stack else then.baseline)
    context = make_context(alone, chosen, {})
    name = context.arms["candidate"]
    # Overrides are part of the change, except an image for a stack that has none of its own.
    has_image = any(one.image or one.build for one in then.stacks[name].values())
    if not (selection.baseline or has_image or replaces_own_images(then, selection)):
        with contextlib.suppress(UsageError):
            context = make_context(alone, replace(chosen, images=selection.images), {})
    return dataclasses.replace(context, arms={"candidate": name})


def _named(variants: list[Variant[Any]], name: str) -> Variant[Any] | None:
    return next((variant for variant in variants if variant.name == name), None)


def _with_checks_of(old: Variant[Any], new: Variant[Any]) -> Variant[Any]:
    """Return an old recipe with a new one's checks. Their rows hold whole deployments, which keep today's settings."""
    # Exact arguments are divided between `serve` and the rows, so neither part is whole without the other.
    serve = new.spec.serve if new.spec.serve.exact_args else old.spec.serve
    return dataclasses.replace(old, spec=replace(old.spec, serve=serve, checks=new.spec.checks))


def _place(check: ServerCheck) -> str:
    """Return what a check has in common with its counterpart. A point's id may shift when rows are added."""
    return digest(replace(check.point, image=None, model="", runner="")) if check.point else check.id


def _by_place(jobs: list[ServeJob]) -> dict[str, ServeJob]:
    """Return each check's job by its place, and also by its id and place, as two rows may have the same point."""
    return {key + _place(check): job for job in jobs for check in job.checks for key in ("", check.id)}


def _marked(check: CommandCheck, old: CommandCheck | None) -> CommandCheck:
    if old is None:
        return replace(check, since_base="new")
    is_same = list(old.inputs.values()) == list(check.inputs.values())
    renamed = old.file if check.has_tests and old.file != check.file else None
    return replace(check, since_base="same" if is_same else "edited", file_at_base=renamed)


def _compared(check: ServerCheck, launch: Launch | None) -> ServerCheck:
    models = {arm: name for arm, name in check.models.items() if arm == "candidate"}
    if launch is None:
        return replace(check, models=models, definition=check.definition | {"baseline": digest(None)})
    untimed = replace(launch, ready_timeout=0.0, timeout=0.0)
    definition = check.definition | {"baseline": digest([untimed, stack_digest(launch.environment, launch)])}
    return replace(check, models=models | {"baseline": served_name(launch)}, definition=definition)
