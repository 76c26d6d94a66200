"""Work out the environment of a suite or recipe from its stack, its own keys and the command line."""

import contextlib
import fnmatch
import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace

from seatrial.core.errors import UsageError, suggest
from seatrial.core.images.patterns import in_family
from seatrial.core.placeholders import ENV_PREFIX, names_in, shell_command
from seatrial.core.records.environment import Environment, ImageBuild, Layer, StackComponent
from seatrial.core.records.plan import Arm
from seatrial.planning.context import Context
from seatrial.planning.manifest.schema import Variant
from seatrial.planning.manifest.stack_schema import Build, SetupStep, StackUse
from seatrial.planning.overrides import entry_images, is_named
from seatrial.planning.suites.discovery import matching_files


def plan_environment(
    context: Context, variant: Variant[Any], arm: Arm, values: Mapping[str, str], use: StackUse, env: Mapping[str, str]
) -> Environment:
    """Return one arm's environment. `values` fill placeholders, and `use` and `env` are the suite's or recipe's own."""
    stack, stack_name = context.stack(variant, arm), context.arms[arm]
    use = replace(use, image=_own_image(context, variant, arm, use))
    if (
        use.image
        and (stack.image or stack.build)
        and use.image not in (stack.image, *context.selection.images.values())
    ):
        note = f"{variant.entry} names its own image, so that of stack '{stack_name}' is not tried on it"
        context.notes[note] = variant.entry
    build = _build_of(context, variant, arm, values) if stack.build and not use.image else None
    image = use.image or stack.image
    if build:
        image = build.tag
    elif image:
        image = context.name(variant, arm, image, values)
    skipped = _skipped_steps(context, variant, use)
    # Set-up steps get only the variables that are the same for every job, so that jobs can share their layers.
    shared = {key: context.render(variant, value, values) for key, value in stack.env.items() if "{gpus}" not in value}
    components = []
    for name, spec in stack.components.items():
        ref = context.name(variant, arm, spec.ref, values) if spec.ref and name not in skipped else None
        step = SetupStep(run=spec.install, timeout=spec.timeout)
        install = _layer(context, variant, name, step, {**values, "ref": "{ref}"}, shared)
        package = spec.package or name
        components.append(
            StackComponent(name=name, package=package, ref=ref or None, repository=spec.repository, install=install)
        )
    steps = {name: step for name, step in stack.setup.items() if name not in skipped} | use.setup
    layers = [_layer(context, variant, name, step, values, shared) for name, step in steps.items()]
    # Components come last, so that no step undoes one, and a change of ref reuses the steps' layers.
    layers += [replace(component.install, ref=component.ref) for component in components if component.ref]
    environment = Environment(
        stack=stack_name,
        image=image,
        is_own_image=bool(use.image),
        build=build,
        max_age=stack.max_age,
        mirrors=stack.mirrors,
        runtime=build.runtime if build and stack.runtime == "auto" else stack.runtime,
        pull=stack.pull,
        overlay=[os.path.normpath(path) for path in (stack.overlay if use.overlay is None else use.overlay)],
        layers=layers,
        layer_cache=stack.setup_cache,
        components=components,
        preflight=stack.preflight,
        mounts=stack.mounts,
        rdma=stack.rdma,
        network=stack.network,
        container_args=context.arguments(variant, arm, stack.container_args, values),
        python=stack.python,
        env={key: context.render(variant, value, values) for key, value in {**env, **stack.env}.items()},
        secrets=stack.secrets,
    )
    _validate(context, variant, use, environment)
    return environment


def _own_image(context: Context, variant: Variant[Any], arm: Arm, use: StackUse) -> str | None:
    """Return the image that a suite or recipe runs in place of its stack's, if it has one on this arm."""
    stack = context.stack(variant, arm)
    given = entry_images(context.manifest, context.selection) if arm == "candidate" else {}
    if globs := [glob for glob in given if is_named(variant, [glob])]:
        return given[max(globs, key=len)]
    return None if (stack.image or stack.build) and is_named(variant, stack.replaces) else use.image


def plan_builds(context: Context, variants: list[Variant[Build]]) -> list[ImageBuild]:
    """Return one build for each tag. Variants may share a tag only if they build the same image."""
    builds: dict[str, ImageBuild] = {}
    by_name: dict[str, ImageBuild] = {}
    inputs_of = attrgetter("dockerfile", "context", "target", "base", "args")
    for variant in variants:
        build = _plan_build(context, variant, "candidate")
        builds.setdefault(build.tag, build)
        for key, names in {"tag": [build.tag], "tags": build.tags, "promote": build.promote}.items():
            for name in names:
                if inputs_of(first := by_name.setdefault(name, build)) != inputs_of(build):
                    message = f"{first.name} and {build.name} differ, but both are tagged {name}."
                    context.error(variant, [key], f"{message} Put {{arch}} or the matrix in the tag.")
    return list(builds.values())


def is_among_builds(variant: Variant[Build], globs: list[str]) -> bool:
    return any(fnmatch.filter((variant.entry, variant.name), glob) for glob in globs)


def _plan_build(context: Context, variant: Variant[Build], arm: Arm) -> ImageBuild:
    spec, values = variant.spec, context.platform_values(variant) | variant.matrix
    for path in (spec.dockerfile, spec.context):
        if not (context.manifest.root / path).exists():
            context.notes[f"{path} cannot be read, and building {variant.entry} needs it"] = variant.name
    fields, event = asdict(spec), context.selection.event
    del fields["paths"]
    kind = event.kind if event else None
    # Neither an unofficial run nor a baseline may move a name that others pull.
    is_official = not context.selection.why_unofficial
    is_shared = arm == "candidate" and is_official
    # A temporary tag with {sha} is that commit's own, unless the run changes what the commit would build.
    has_own_tag = spec.temporary and "sha" in names_in(spec.tag) and not context.selection.settings
    fields["is_pushed_aside"] = spec.push and not (is_official or has_own_tag)
    for key in ("tags", "promote"):
        fields[key] = [context.name(variant, "candidate", name, values) for name in fields[key] if is_shared]
    # Nothing shows that a branch which the Dockerfile fetches has moved, so a scheduled build starts afresh.
    may_be_fresh = arm == "candidate" and kind not in ("push", "pull_request")
    fields["is_fresh"] = may_be_fresh and is_among_builds(variant, context.selection.builds)
    for key in filter(fields.get, ("tag", "target", "base")):
        fields[key] = context.name(variant, "candidate", fields[key], values)
    args = [context.name(variant, "candidate", f"{k}={v}", values) for k, v in fields.pop("build_args").items()]
    return ImageBuild(name=variant.name, args=dict(arg.split("=", 1) for arg in args), **fields)


def _build_of(context: Context, variant: Variant[Any], arm: Arm, values: Mapping[str, str]) -> ImageBuild | None:
    """Return the build that the arm's stack names, for the variant's hardware."""
    wanted = context.name(variant, arm, context.stack(variant, arm).build or "", values)
    all_builds = context.manifest.builds
    builds = {_plain_name(one): one for one in all_builds if one.hardware == variant.hardware}
    if wanted in builds:
        return _plan_build(context, builds[wanted], arm)
    message, names = f"stack '{context.arms[arm]}' names the build '{wanted}'", set(map(_plain_name, all_builds))
    if wanted in names:
        advice = f"Add it to the build's `hardware`, or give the stack `when: {{{variant.hardware}: {{build: null}}}}`."
        context.misfit(variant, (), f"{message}, which is not made for hardware {variant.hardware}. {advice}")
    else:
        context.error(variant, (), f"{message}, and `builds` has none of that name. {suggest(wanted, names)}")
    return None


def _plain_name(variant: Variant[Build]) -> str:
    """Return the name by which a stack asks for a build, which is the same on all hardware."""
    return variant.name.partition("@")[0]


def _skipped_steps(context: Context, variant: Variant[Any], use: StackUse) -> set[str]:
    """Return the steps and components that `skip_setup` matches. A name is valid if any one stack has it."""
    stacks = [stack for own in context.manifest.stacks.values() for stack in own.values()] if use.skip_setup else []
    known = {name for stack in stacks for name in (*stack.setup, *stack.components)}
    for pattern in use.skip_setup:
        if pattern != "*" and not fnmatch.filter(known, pattern):
            context.error(variant, ["skip_setup"], f"no stack has a step '{pattern}'. {suggest(pattern, known)}")
    return {name for pattern in use.skip_setup for name in fnmatch.filter(known, pattern)}


def _layer(
    context: Context, variant: Variant[Any], name: str, step: SetupStep, values: Mapping[str, str], env: dict[str, str]
) -> Layer:
    # A container inherits no variables, so those of the host that the script names are passed in.
    outer = {own.removeprefix(ENV_PREFIX): f"{{{own}}}" for own in names_in(step.run) if own.startswith(ENV_PREFIX)}
    found, listed = context.script_inputs(step.run), context.inputs(_listed_inputs(context, variant, name, step))
    inputs, named = listed | found.hashes, sorted({*listed, *found.named})
    whole = (os.path.normpath(path) for path in step.inputs if (context.manifest.root / path).is_dir())
    return Layer(
        name=name,
        argv=shell_command(step.run, values),
        env=outer | env,
        inputs=inputs,
        named=named if len(named) < len(inputs) else None,
        directories=sorted({*whole, *found.directories}),
        timeout=step.timeout,
    )


def _listed_inputs(context: Context, variant: Variant[Any], name: str, step: SetupStep) -> list[str]:
    """Return the files of the checkout that the step's `inputs` match."""
    root, files = context.manifest.root, []
    for pattern in step.inputs:
        glob = f"{pattern.rstrip('/')}/**/*" if (root / pattern).is_dir() else pattern
        if glob not in context.globbed:
            context.globbed[glob] = [file for file in matching_files(root, [glob]) if "__pycache__" not in file]
        if not context.globbed[glob] or any(file.startswith("../") for file in context.globbed[glob]):
            message = f"the input '{pattern}' of set-up step '{name}' matches no file under the manifest's directory."
            context.error(variant, (), f"{message} Correct it.")
        files += context.globbed[glob]
    return files


def _validate(context: Context, variant: Variant[Any], use: StackUse, environment: Environment) -> None:
    stack = f"stack '{environment.stack}'"
    for path in environment.overlay:
        if not (context.manifest.root / path).is_dir():
            context.error(variant, (), f"the overlay '{path}' is no directory beside the manifest. Correct it.")
    if use.requires:
        with contextlib.suppress(UsageError):
            if environment.image is not None and in_family(environment.image, use.requires.image):
                return
        found = f"{stack} gives it {environment.image}" if environment.image else f"{stack} has no image"
        message = f'needs an image like {use.requires.image}, and {found}. The reason: "{use.requires.reason}"'
        context.misfit(variant, ["requires"], message)
