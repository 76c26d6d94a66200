"""Run a stack's set-up steps once, and keep each as a layer."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from seatrial.core.errors import InfrastructureError, UsageError
from seatrial.core.locations import cache_dir
from seatrial.core.placeholders import finish
from seatrial.core.records.base import digest
from seatrial.core.records.environment import Environment, Layer, StackComponent
from seatrial.core.records.results import PinnedImage
from seatrial.core.secrets import secret_values
from seatrial.core.textfiles import write_atomically
from seatrial.infra.containers.cleanup import cleanup_spec
from seatrial.infra.containers.command import TRUSTING_GIT, Container, host_settings, logins_in, resolve_mounts
from seatrial.infra.containers.enroot import ENROOT, squash_file, step_command
from seatrial.infra.containers.runtime import local_image
from seatrial.infra.images.build_context import BuildContext, locked
from seatrial.infra.images.building import NEVER_INPUTS
from seatrial.infra.images.pruning import note_use
from seatrial.infra.images.transfer import fetch, push
from seatrial.infra.processes.supervised import Command
from seatrial.infra.registry.client import Hidden, NoMatch
from seatrial.infra.registry.resolve import resolve
from seatrial.planning.inputs import hash_file
from seatrial.planning.step_inputs import hash_contents

REPOSITORY = "localhost/seatrial-setup"
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Refs that are taken never to move: once the repository has said that one is no branch, and without a repository.
_FIXED_REF = re.compile(r"v?\d+(\.\d+)+\S*|[0-9a-f]{7,64}")
_RELEASE = re.compile(r"v?\d+(\.\d+){2,}((a|b|rc|\.post|\.dev)\d+)*(\+[\w.]+)?|(?=\d*[a-f])[0-9a-f]{7,64}")
# A commit keeps the variables that a container was started with, secrets too. So they travel on standard input.
_OUTSIDE = 'name=$1 tag=$2; shift 2; printf %s "$SEATRIAL_SETUP" | "$@" && "$1" commit "$name" "$tag" >/dev/null 2>&1'
_INSIDE = 'eval "$(cat)"; exec "$@" </dev/null'
_MAX_FILES = 100_000
_MAX_TEXT_BYTES = 1 << 20

_log = logging.getLogger(__name__)


def pin_ref(component: StackComponent, root: Path) -> str:
    """The commit that a branch stands for now; any other ref as it is."""
    ref = component.ref or ""
    if not component.repository or _COMMIT.fullmatch(ref):
        return ref
    tag, branches = f"refs/tags/{ref}", [f"refs/heads/{ref}", *([ref] if "/" in ref else [])]
    argv = ["git", "ls-remote", "--", component.repository, tag, *branches]
    try:
        env = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
        listed = subprocess.run(argv, cwd=root, env=env, capture_output=True, text=True, timeout=120, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise InfrastructureError(
            f"git cannot read the repository of {component.name} to pin '{ref}'. Check it, or give a whole commit"
        ) from error
    commits = {name: commit for commit, _, name in (line.partition("\t") for line in listed.splitlines())}
    # As in git, a tag comes before a branch of its name.
    return ref if tag in commits else next(iter(commits.values()), ref)


@dataclasses.dataclass(frozen=True)
class LayerStep:
    """A set-up step or an installation, with its ref and its variables filled in."""

    layer: Layer
    python: str
    ref: str
    env: dict[str, str]
    secrets: list[str]
    # The run's owner if the result serves this run alone: nothing says when a branch with no repository has moved.
    moving: str | None
    # The directory from which its inputs are copied.
    source: Path

    @property
    def title(self) -> str:
        return f"installing {self.layer.name}" if self.layer.ref else f"set-up step {self.layer.name}"

    @property
    def argv(self) -> list[str]:
        return self.argv_with(self.python)

    def argv_with(self, python: str) -> list[str]:
        return [finish(word, {"python": python, "ref": self.ref}, os.environ) for word in self.layer.argv]

    @property
    def public_env(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if not any(one in value for one in self.secrets)}


def layer_steps(environment: Environment, refs: Mapping[str, str], context: BuildContext) -> Iterator[LayerStep]:
    """The environment's steps, in order. `refs` holds the pinned ref of each component that is replaced."""
    fixed = {one.name: _FIXED_REF if one.repository else _RELEASE for one in environment.components}
    for layer in environment.layers:
        ref, env = refs[layer.name] if layer.ref else "", _variables(layer, environment)
        moving = context.owner if layer.ref and not fixed[layer.name].fullmatch(ref) else None
        secrets = secret_values({**os.environ, **env}, environment.secrets)
        source = context.source_of(replace(environment, source=layer.source or environment.source))
        yield LayerStep(layer, environment.python, ref, env, secrets, moving, source)


def set_up(base: PinnedImage, environment: Environment, refs: Mapping[str, str], context: BuildContext) -> PinnedImage:
    """The base with each set-up step applied. `refs` holds the pinned ref of each component that is replaced."""
    image, key = base, base.short_id
    for step in layer_steps(environment, refs, context):
        layer, argv, env = step.layer, step.argv, step.env
        named = layer.inputs if layer.named is None else layer.named
        mounts = _mounts_for(environment.mounts, context.root, [*argv, *env.values()], named)
        place = str(context.root) if layer.inputs else None
        key = digest([key, argv, step.public_env, layer.inputs, place, step.moving, *(mount.stamp for mount in mounts)])
        key = context.own_key(key)
        with locked(key):
            kept = _find_layer(key, base.runtime, environment, context)
            _log.debug("set-up layer %s has the key %s, and is %s", layer.name, key, "reused" if kept else "to be made")
            if kept is None:
                inner = Command(argv=argv, cwd=context.root, env=env, secrets=step.secrets)
                try:
                    kept = _make_layer(image, step, inner, [mount.volume for mount in mounts], key, context)
                finally:
                    for mount in mounts:
                        mount.note_writes()
            image = kept
        context.provided.add(key)
    if environment.layer_cache and image.digest is None and base.runtime != ENROOT and context.reusable is None:
        context.say(f"pushing the set-up of {environment.image} to {environment.layer_cache}")
        image = push(image, f"{environment.layer_cache}:{key}")
        note_use(base.runtime, f"{environment.layer_cache}:{key}")
    return replace(image, tag=base.tag, base=base.identity)


def _variables(layer: Layer, environment: Environment) -> dict[str, str]:
    outer = {name: os.environ[name] for name in environment.secrets if name in os.environ}
    return outer | {name: finish(value, {}, os.environ, unescape=False) for name, value in layer.env.items()}


def _find_layer(key: str, runtime: str, environment: Environment, context: BuildContext) -> PinnedImage | None:
    """The layer, if it was kept. A shared one comes before this machine's own, so that all machines try the same."""
    if context.renews(key):
        return None
    if (cache := environment.layer_cache) and runtime != ENROOT and context.renewed is None:
        with contextlib.suppress(NoMatch, Hidden):
            return fetch(runtime, resolve(f"{cache}:{key}").pinned, (), context.say)
    if image := local_image(runtime, f"{REPOSITORY}:{key}"):
        note_use(runtime, f"{REPOSITORY}:{key}")
    return image


def _make_layer(
    parent: PinnedImage, step: LayerStep, inner: Command, mounts: list[str], key: str, context: BuildContext
) -> PinnedImage:
    tag, layer, what = f"{REPOSITORY}:{key}", step.layer, step.title
    env = TRUSTING_GIT | host_settings(inner.env) | inner.env
    inner = dataclasses.replace(inner, env=env, secrets=[*inner.secrets, *logins_in(env)])
    with tempfile.TemporaryDirectory(prefix="seatrial-", ignore_cleanup_errors=True) as directory:
        copy_inputs(layer, step.source, Path(directory))
        volumes = resolve_mounts([f"{directory}:{context.root}", *mounts], context.root)
        if parent.runtime == ENROOT:
            _save_squashed(parent, inner, volumes, squash_file(tag), lambda c: context.run(c, what, key, layer.timeout))
        else:
            command = _committing(Container.of(parent, context.owner), inner, volumes, tag, Path(directory))
            context.run(command, what, key, layer.timeout)
    if (image := local_image(parent.runtime, tag)) is None:
        raise InfrastructureError(f"{parent.runtime} did not keep the layer of {what}")
    note_use(parent.runtime, tag)
    return image


def _committing(container: Container, inner: Command, volumes: list[str], tag: str, written: Path) -> Command:
    """The command that runs a step in a container, and commits that as `tag` if the step succeeds."""
    run = [
        *(*container.run, "--interactive", "--network", "host", "--workdir", str(inner.cwd)),
        *(word for volume in volumes for word in ("--volume", volume)),
        *("--entrypoint", "sh", container.image.id, "-c", _INSIDE, "sh", *inner.argv),
    ]
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in inner.env.items())
    return Command(
        argv=["sh", "-c", _OUTSIDE, "sh", container.name, tag, *run],
        cwd=inner.cwd,
        env={**os.environ, "SEATRIAL_SETUP": exports},
        secrets=inner.secrets,
        cleanup=container.cleanup(cleanup_spec([written])),
    )


def _save_squashed(
    parent: PinnedImage, inner: Command, volumes: list[str], file: Path, run: Callable[[Command], None]
) -> None:
    """Run a step under enroot. pyxis saves even a failed container, so the file gets its name only afterwards."""
    partial = file.with_name(f"{os.urandom(4).hex()}.partial.sqsh")
    saving = [f"--container-save={partial}"]
    argv, env = step_command(parent.id, inner.argv, cwd=inner.cwd, env=inner.env, volumes=volumes, gpus=[], more=saving)
    try:
        run(Command(argv=argv, cwd=inner.cwd, env=env, secrets=inner.secrets))
        with contextlib.suppress(FileNotFoundError):
            partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def copy_inputs(layer: Layer, root: Path, directory: Path) -> None:
    """Copy a step's inputs. It sees no more of the checkout, so it cannot change that or go stale unnoticed."""
    for file, expected in layer.inputs.items():
        if hash_file(root / file) != expected and hash_contents(root / file) != expected:
            raise InfrastructureError(f"{file} has changed since the run was planned, and {layer.name} reads it")
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(root / file, directory / file)


@dataclasses.dataclass(frozen=True)
class _Mount:
    """A mount that a set-up step is shown."""

    volume: str
    host: Path
    inside: Path
    # Hashes by path, as they were before the step.
    files: dict[str, str]

    @property
    def stamp(self) -> object:
        """The mount's part of a layer's key. What steps wrote is left out, or a cache would make every layer stale."""
        written = _written(self.host)
        return [str(self.inside), {name: found for name, found in self.files.items() if written.get(name) != found}]

    def note_writes(self) -> None:
        """Remember which files the step wrote."""
        if "ro" in self.volume.rpartition(":")[2].split(","):
            return
        now = _hashes(self.host)
        written = {name: found for name, found in _written(self.host).items() if now.get(name) == found}
        written |= {name: found for name, found in now.items() if self.files.get(name) != found}
        write_atomically(_written_file(self.host), json.dumps(written).encode())


def _mounts_for(mounts: list[str], root: Path, texts: Iterable[str], inputs: Iterable[str]) -> list[_Mount]:
    """The mounts for a step: single files, and the directories that it names. Others would change too often."""
    volumes = [(volume, *volume.split(":")[:2]) for volume in resolve_mounts(mounts, root)]
    if not volumes:
        return []
    files = [*(root / name for name in inputs), *(Path(host) for _, host, _ in volumes)]
    words = {word for text in (*texts, *map(_text_of, files)) for word in re.findall(r"[\w./+@-]+", text)}
    paths = {Path(os.path.normpath(root / re.sub("^/+", "/", word))): word.startswith("/") for word in sorted(words)}

    def is_shown(host: Path, inside: Path) -> bool:
        # Every word would do as a path under a mount that holds the working directory.
        named = (path for path, is_absolute in paths.items() if is_absolute or not root.is_relative_to(inside))
        return not host.is_dir() or any(
            path.is_relative_to(inside) or (inside.is_relative_to(path) and not root.is_relative_to(path))
            for path in named
        )

    ends = ((volume, Path(host), Path(os.path.normpath(inside))) for volume, host, inside in volumes)
    return [_Mount(volume, host, inside, _hashes(host)) for volume, host, inside in ends if is_shown(host, inside)]


def _text_of(file: Path) -> str:
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if file.is_file() and file.stat().st_size <= _MAX_TEXT_BYTES:
            return file.read_text(encoding="utf-8")
    return ""


def _hashes(host: Path) -> dict[str, str]:
    files = list(itertools.islice(_files_under(host), _MAX_FILES + 1))
    if len(files) > _MAX_FILES:
        raise UsageError(f"a set-up step names the mount {host}, which holds over {_MAX_FILES:,} files. Mount less.")
    return {ascii(os.path.relpath(file, host)): hash_file(file) for file in sorted(files) if file.is_file()}


def _files_under(host: Path) -> Iterator[Path]:
    yield host
    for parent, directories, files in os.walk(host):
        directories[:] = [name for name in directories if name not in NEVER_INPUTS]
        yield from (Path(parent, name) for name in files)


def _written(host: Path) -> dict[str, str]:
    """The hashes of the files in a mount that set-up steps wrote."""
    try:
        return dict(json.loads(_written_file(host).read_bytes()))
    except (OSError, ValueError):
        return {}


def _written_file(host: Path) -> Path:
    return cache_dir() / "mounts" / f"{digest(ascii(host))}.json"
