"""Find the builds whose inputs a change edits, so that no run passes such a change without the image."""

import contextlib
import os
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from seatrial.core.errors import UsageError
from seatrial.core.git import git
from seatrial.core.records.environment import ImageBuild
from seatrial.core.records.plan import Plan
from seatrial.core.records.selection import Diff
from seatrial.core.textfiles import decode_text, read_text
from seatrial.infra.images.building import input_filter, read_inputs
from seatrial.planning.build import build_of, choose_builds
from seatrial.planning.diffs import matching_change
from seatrial.planning.manifest.load import parse_manifest
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.manifest.stack_schema import Build
from seatrial.runner.git import PROSE

_RECIPE = attrgetter("dockerfile", "context", "target", "base", "base_arg", "build_args")


def changed_builds(manifest: Manifest, diff: Diff, base: str | None) -> dict[str, list[str]]:
    """Return the changed inputs of each build that has any. The manifest is one if the build's own keys differ."""
    edited = _edited_in_manifest(manifest, base) if base and manifest.path.name in diff.files else set()
    found = {}
    for variant in manifest.builds:
        paths = variant.spec.paths
        if paths is None:
            files = list(_changed_inputs(manifest, build_of(manifest, variant), diff))
        else:
            files = [file for file in diff.files if matching_change(replace(diff, files=[file]), paths)]
        if variant.name in edited and paths != []:
            files.append(manifest.path.name)
        if files:
            found[variant.name] = files
    return found


def with_changed_builds(manifest: Manifest, plan: Plan) -> Plan:
    """Return a pull request's plan with the changed builds that no selected job uses: to make, or as left out.

    It makes those of its own stack. A merge queue makes all, as it has no labels and its changes are approved.
    """
    event, diff = plan.selection.event, plan.selection.diff
    if not (diff and diff.builds and event and event.kind == "pull_request") or event.is_asked_for:
        return plan
    variants = {variant.name: variant for variant in manifest.builds}
    built = [variants[build.name] for build in plan.candidate_builds() if build.name in variants]
    entries, dockerfiles = {one.entry for one in built}, {(one.spec.dockerfile, one.spec.target) for one in built}
    unbuilt, notes = dict[str, str](), list[str]()
    stacks = manifest.stacks[plan.candidate]
    own = {one.entry for one in manifest.builds if (stacks[one.hardware].build or "").partition("+")[0] == one.entry}
    for name, files in sorted(diff.builds.items(), key=lambda item: variants[item[0]].entry not in own):
        variant = variants[name]
        untried = [
            file
            for file in files
            if variant.spec.paths
            or _is_build_script(variant.spec, file)
            or not _is_run_from_checkout(manifest, plan, file)
        ]
        if variant.entry in entries or not untried:
            continue
        entries.add(variant.entry)
        if (variant.spec.dockerfile, variant.spec.target) in dockerfiles and manifest.path.name not in untried:
            notes.append(f"{untried[0]} is also an input of build {variant.entry}, which this run does not make")
        else:
            unbuilt[variant.entry] = untried[0]
            dockerfiles.add((variant.spec.dockerfile, variant.spec.target))
    made = [entry for entry in unbuilt if event.is_queued or (entry in own and not plan.selection.images)]
    more = choose_builds(manifest, made, []) if made else []
    return replace(
        plan,
        builds=[*plan.builds, *(replace(build, push=False, tags=[], promote=[]) for build in more)],
        unbuilt={entry: file for entry, file in unbuilt.items() if entry not in made},
        notes=[*plan.notes, *notes],
    )


def _changed_inputs(manifest: Manifest, build: ImageBuild, diff: Diff) -> Iterator[str]:
    """Yield the changed files among a build's Dockerfile and what that copies. A deleted file counts too."""
    root = manifest.root
    dockerfile, context = root / build.dockerfile, root / build.context
    own = [dockerfile, *_ignore_files(dockerfile, context)]
    sources = read_inputs(dockerfile, build.args, build.target).sources if dockerfile.is_file() else []
    is_copied = input_filter(context, dockerfile, sources)
    for name in diff.files:
        file = os.path.normpath(name)
        inside = os.path.relpath(root / file, context)
        # `COPY .` takes in files that decide nothing about the image.
        is_aside = file.endswith(PROSE) or file.startswith(".github/") or file == manifest.path.name
        is_input = _is_among(root / file, own) or (not (is_aside or inside.startswith("../")) and is_copied(inside))
        if is_input or (name.endswith("/") and _may_hold_input(root / file, dockerfile, context, sources)):
            yield file


def _may_hold_input(directory: Path, dockerfile: Path, context: Path, sources: list[str]) -> bool:
    """Whether a directory could hold a build's Dockerfile, or a file that this copies."""
    if any(os.path.relpath(path, directory).partition("/")[0] != ".." for path in (dockerfile, context)):
        return True
    inside = os.path.relpath(directory, context)

    def reaches(globs: list[str]) -> bool:
        try:
            return matching_change(Diff(files=[f"{inside}/"]), globs) is not None
        except (ValueError, re.error):
            return True

    ignores = [read_text(file) for file in _ignore_files(dockerfile, context) if file.is_file()]
    exceptions = re.findall(r"(?m)^\s*!\s*(.*\S)", ignores[0]) if ignores else []
    is_in_context = not inside.startswith("../")
    return (
        is_in_context and reaches(sources) and (input_filter(context, dockerfile, ["."])(inside) or reaches(exceptions))
    )


def _ignore_files(dockerfile: Path, context: Path) -> list[Path]:
    return [dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / ".dockerignore"]


def _is_among(path: Path, others: list[Path]) -> bool:
    return os.path.normpath(path) in map(os.path.normpath, others)


def _is_build_script(build: Build, file: str) -> bool:
    """Whether a file runs during the build, as `setup.py` does, or lies in a directory such as `docker/`."""
    directory = Path(build.dockerfile).parent
    is_apart = not Path(build.context).is_relative_to(directory) and Path(file).is_relative_to(directory)
    return is_apart or Path(file).name == "setup.py"


def _is_run_from_checkout(manifest: Manifest, plan: Plan, file: str) -> bool:
    """Whether the run takes the file from the checkout and not from the image: as a test, or through an overlay."""
    if any(file in check.inputs for _, check in plan.checks()):
        return True
    overlays = {path for stack in manifest.stacks[plan.candidate].values() for path in stack.overlay}
    return file.endswith(".py") and any(not os.path.relpath(file, path).startswith("../") for path in overlays)


def _edited_in_manifest(manifest: Manifest, base: str) -> set[str]:
    """Return the builds that the manifest defined otherwise at a commit. Without a valid one, there are none."""
    with contextlib.suppress(UsageError):
        text = decode_text(git(manifest.root, "show", f"{base}:./{manifest.path.name}") or b"", manifest.shown_as)
        before = [(one.entry, _RECIPE(one.spec)) for one in parse_manifest(text, manifest.path).builds]
        return {one.name for one in manifest.builds if (one.entry, _RECIPE(one.spec)) not in before}
    return set()
