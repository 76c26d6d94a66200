"""What the run knows to have changed under a failure, and `blame --confirm`, which puts each such thing back."""

import functools
import itertools
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from seatrial.analysis.blame.experiments import at_merge_base
from seatrial.core.errors import UsageError
from seatrial.core.records.earlier_runs import CheckPast, Swap
from seatrial.core.records.environment import Environment, ImageBuild
from seatrial.core.records.inventory import Difference, differences
from seatrial.core.records.plan import SuiteJob, environment_of, step_of
from seatrial.core.records.report import Report
from seatrial.core.store import Run, read_past, write_past
from seatrial.runner.bisect import variation
from seatrial.runner.bisect.reinstalling import install_step
from seatrial.runner.bisect.variation import FailedCheck, Variation, find_failed_check, try_variation
from seatrial.runner.dockerfiles import defaults_at

BASE = "base"
# Each try may build an image, so only the likeliest changes are put back.
MAX_REVERSALS = 4


class Reversal(NamedTuple):
    """One thing that changed, its old value, and the variation that puts it back."""

    name: str
    old: str
    variation: Variation


class KnownChanges:
    """How the stack of a failed check differs from the one on which it is known, or hoped, to pass."""

    def __init__(self, failed: FailedCheck) -> None:
        self._failed, self._environment, self._root = failed, failed.environment, Path(failed.plan.root)
        self.past = read_past(failed.run).checks.get(failed.report.id, CheckPast())
        job, check = failed.job, failed.check
        self.baseline: Environment | None = environment_of(job, check, "baseline")
        if isinstance(job, SuiteJob):
            self.baseline = at_merge_base(step_of(job, check)).baseline

    @functools.cached_property
    def good_commit(self) -> str | None:
        """The commit of the baseline or the merge base, unless it fails there too; or else that of the last pass."""
        event, source = self._failed.plan.selection.event, self._failed.info.source
        known = [*self._failed.plan.selection.commits.values(), event.base if event else None]
        passed = (one.commit for one in self.past.outcomes if one.has_passed and source and one.commit != source.commit)
        is_old = self._failed.group.blame == "already-failing"
        return next(filter(None, itertools.chain([] if is_old else known, passed)), None)

    def differences_from(self, other: Environment | None) -> list[Difference]:
        inventories = self._failed.info.inventories
        old, now = (inventories.get(one.software_key) if one else None for one in (other, self._environment))
        return differences(old, now) if old and now else []

    @functools.cached_property
    def suspects(self) -> list[Difference]:
        """The package that the fault points to, or else the changed ones that are components, or the only one."""
        if suspect := self._failed.group.suspect:
            return [suspect] if suspect.old else []
        known = self.differences_from(self.baseline) if self.baseline else self.past.differences
        changed = list({one.name: one for one in known if one.kind == "package" and one.old}.values())
        components = [one for one in changed if variation.component_of(self._environment, one)]
        return components or (changed if len(changed) == 1 else [])

    @functools.cached_property
    def _old_build(self) -> tuple[ImageBuild, str | None] | None:
        """The build as it was, and the commit of its Dockerfile. None as the commit stands for today's."""
        if self.baseline and self.baseline.build:
            return self.baseline.build, self.baseline.source
        old = self._at_good_commit
        return (old.build, old.source) if old and old.build else None

    @functools.cached_property
    def _at_good_commit(self) -> Environment | None:
        planned = self._failed.against(self.good_commit) if self.good_commit else None
        return environment_of(*planned, "baseline") if planned else None

    @functools.cached_property
    def arguments(self) -> dict[str, str]:
        """The value of each argument of the build, from the manifest or else from its Dockerfile."""
        build = self._environment.build
        return dict(self._arguments_of(build, None)) if build else {}

    @functools.cached_property
    def old_arguments(self) -> dict[str, str]:
        """The earlier values of the build's arguments that have changed."""
        if not (self._environment.build and self._old_build):
            return {}
        now = self._arguments_of(self._environment.build, None)
        old = self._arguments_of(*self._old_build)
        return {name: value for name, value in old if name in self.arguments and (name, value) not in now}

    def _arguments_of(self, build: ImageBuild, commit: str | None) -> list[tuple[str, str]]:
        defaults = build.not_given(defaults_at(self._root, build.dockerfile, commit))
        return [*((name, value) for name, value in defaults if "$" not in value), *build.args.items()]

    @functools.cached_property
    def old_base(self) -> str | None:
        """The image that the build started from, if that was another than today's."""
        build, images = self._environment.build, self._failed.info.images
        if not (build and build.base):
            return None
        now, old = images.get(build.base), self._old_build[0].base if self._old_build else None
        if old and old != build.base:
            return images[old].tag or old if old in images else old
        return self.past.good_base if now and self.past.good_base != now.tag else None

    def reversals(self) -> Iterator[Reversal]:
        """Yield the ways to put one change back: first for the suspect packages, then for the rest of the build."""
        arguments, installs = dict(self.old_arguments), []
        for change in self.suspects:
            old = change.old or ""
            if component := variation.component_of(self._environment, change):
                with tempfile.TemporaryDirectory(prefix="seatrial-") as directory:
                    ref = variation.ref_of(old, variation.mirror_of(component, self._root, Path(directory, "mirror")))
                yield Reversal(component.name, ref, Variation(refs={component.name: ref}))
            elif name := self._argument_for(change):
                yield _of_argument(name, arguments.pop(name, self.arguments[name].replace(change.new or "", old)))
            elif " " not in old:
                installs.append((change.name, old))
        yield from itertools.starmap(_of_argument, arguments.items())
        if self.old_base:
            yield Reversal("the base image", self.old_base, Variation(base=self.old_base))
        for name, old in installs:
            step = install_step(name, old, self.baseline or self._at_good_commit or self._environment, self._root)
            yield Reversal(name, old, Variation(steps=[step]))

    def _argument_for(self, change: Difference) -> str | None:
        """Return the build argument that is named after a package, and that changed or holds its new version."""
        words = {*change.imports, change.name.replace("-", "_")}
        for name, value in self.arguments.items():
            is_named = any(f"_{word.lower()}_" in f"_{name.lower()}_" for word in words)
            if is_named and (name in self.old_arguments or (change.new and change.new in value)):
                return name
        return None


def _of_argument(name: str, value: str) -> Reversal:
    return Reversal(name, shlex.quote(value), Variation(build_args={name: value}))


def confirm(run: Run, report: Report, say: Callable[[str], None], executor: str | None) -> None:
    """Put back what changed under each cause, one thing at a time until that cures it, and store the results."""
    has_tried = False
    for group in (group for group in report.causes if group.blame in ("change", "unknown")):
        try:
            failed = find_failed_check(run, replace(report, causes=[group]), None)
        except UsageError:
            continue
        for reversal in itertools.islice(KnownChanges(failed).reversals(), MAX_REVERSALS):
            has_tried = True
            if _try_reversal(failed, reversal, say, executor).result == "good":
                break
    if not has_tried:
        problem = f"no cause of run {run.id} points to a changed package, build argument or base image"
        is_of_source = any(group.blame == "change" for group in report.causes)
        advice = " `seatrial bisect` searches the commits." if is_of_source else ""
        raise UsageError(f"{problem}, so there is nothing to swap back.{advice}")


def _try_reversal(failed: FailedCheck, reversal: Reversal, say: Callable[[str], None], executor: str | None) -> Swap:
    say(f"running {failed.check.id} with {reversal.name} put back to {reversal.old}")
    found, control = try_variation(failed, reversal.variation, say, executor), None
    if found.result == "good":
        # A flaky check would have passed without the swap too.
        say(f"running {failed.check.id} again as it was")
        control = try_variation(failed, Variation(), say, executor).result
    swap = Swap(
        signature=failed.group.cause.signature,
        check=failed.report.id,
        component=reversal.name,
        ref=reversal.old,
        result=found.result,
        summary=found.summary,
        control=control,
    )
    past = read_past(failed.run)
    write_past(failed.run, replace(past, swaps=[*past.swaps, swap]))
    return swap
