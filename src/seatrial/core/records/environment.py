"""Where a planned command runs: the hardware, the image, its set-up and the variables.

These records leave defaults out when they are stored or hashed, so that a new field changes no older fingerprint.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from seatrial.core.platforms import Vendor
from seatrial.core.records.base import Record, digest
from seatrial.core.units import FilePath, doc

T = TypeVar("T")


class Target(Record, frozen=True, kw_only=True):
    """The hardware that a job needs."""

    name: str
    vendor: Vendor | None = None
    arch: str | None = None
    price: float | None = None
    # Executors' settings are stored as plain data, so that a plan opens without their plug-ins. The stored format
    # has a key of its own for Slurm's. Use `settings` and `with_settings`.
    slurm: dict[str, Any] = {}
    dedicated: bool = False
    clear_timeout: float = 120.0
    idle_mib: int | None = None
    executors: dict[str, dict[str, Any]] | msgspec.UnsetType = msgspec.UNSET

    def settings(self, executor: str, settings_type: type[T]) -> T:
        """Return what the manifest has under `hardware.NAME.<executor>`, with defaults for the rest."""
        stored = {"slurm": self.slurm, **(self.executors or {})}
        return msgspec.convert(stored.get(settings_key(executor), {}), settings_type)

    def with_settings(self, by_key: Mapping[str, Record]) -> "Target":
        stored = msgspec.to_builtins(by_key)
        return replace(self, slurm=stored.pop("slurm", {}), executors=stored or msgspec.UNSET)


def settings_key(executor: str) -> str:
    """Return the manifest key of an executor's settings. As in all keys, `_` stands between words."""
    return re.sub(r"\W", "_", executor)


def aside_tag(tag: str, key: str) -> str:
    """Return the name under which an unofficial run pushes an image. `key` is the hash of the build's inputs."""
    has_tag = ":" in tag.rpartition("/")[2]
    return f"{tag if has_tag else f'{tag}:latest'}-unofficial-{key}"


class ImageBuild(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One variant of a build. `tag` may still hold {date} and {sha}, and `base` may be a pattern."""

    name: str
    tag: str
    dockerfile: str
    context: str
    target: str | None = None
    base: str | None = None
    base_arg: str
    max_age: float | None = None
    mirrors: list[str] = []
    args: dict[str, str] = {}
    secrets: list[str] = []
    runtime: str = "auto"
    push: bool = False
    temporary: bool = False
    timeout: float
    # Further names: those that it gets when it is built, and those that it gets after a full pass.
    tags: list[str] = []
    promote: list[str] = []
    # It is built from scratch even if its inputs are unchanged.
    is_fresh: bool = False
    # It belongs to an unofficial run, and is pushed under `aside_tag` so that `tag` stays as it is.
    is_pushed_aside: bool = False
    # Of a private build: the name that it is pushed aside of, if the nodes of a cluster need it.
    shared_as: str | None = None

    def as_private(self, tag: str) -> "ImageBuild":
        """Return the build for an experiment, which has a local tag and takes none of the manifest's names."""
        shared_as = self.tag if self.push else self.shared_as
        return replace(self, tag=tag, push=False, temporary=True, tags=[], promote=[], shared_as=shared_as)

    def not_given(self, defaults: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return those of a Dockerfile's `ARG` names and defaults that the build leaves in effect."""
        given = {*self.args, self.base_arg if self.base else ""}
        return [(name, value) for name, value in defaults if name not in given]

    @property
    def check_id(self) -> str:
        """Its name in the report of a run that builds it and runs nothing on it."""
        return f"build/{self.name}"

    @property
    def environment(self) -> "Environment":
        """An environment that is just its image."""
        return Environment(stack=self.name, image=self.tag, build=self, runtime=self.runtime)


class Layer(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A set-up step, or the installation of a component."""

    name: str
    argv: list[str]
    env: dict[str, str] = {}
    # Hashes of the checkout's files that it can read, by path.
    inputs: dict[str, str] = {}
    # The inputs that may name a mount, if it also has others: the files of a directory that it gives to pip.
    named: list[str] | None = None
    # The directories that it takes whole, in which a deleted file is a change too.
    directories: list[str] = []
    # The commit from which its inputs come, if that is not the environment's.
    source: str | None = None
    timeout: float
    # For a component, what was asked for. {ref} is filled in once a branch has been pinned.
    ref: str | None = None


class StackComponent(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A package of the stack that `--set` and bisection can replace."""

    name: str
    package: str
    # None while the image's own copy is kept.
    ref: str | None = None
    repository: str | None = None
    # The layer that installs it, with {ref} left open.
    install: Layer


PreflightRule = Literal["architecture", "release", "override", "imports", "api", "flags"]


class Preflight(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Optional checks of a stack on the CPU, in addition to those that always run."""

    same_release: Annotated[list[str], doc("Packages whose versions must be of one release.")] = []
    check_api: Annotated[
        dict[str, list[FilePath]], doc("For a package, the directories whose calls must match its API.")
    ] = {}
    waive: Annotated[
        dict[PreflightRule, str], doc("Rules whose findings do not stop the run, each with the reason.")
    ] = {}


class Environment(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One stack as one command sees it. Values in `env` may still hold late placeholders."""

    stack: str
    # The commit whose files its commands see, in a private checkout. None stands for the user's own checkout.
    source: str | None = None
    # A tag, a digest or a pattern; for a build, its tag.
    image: str | None = None
    # The suite or recipe names its own image, which `--image` does not replace.
    is_own_image: bool = False
    build: ImageBuild | None = None
    max_age: float | None = None
    mirrors: list[str] = []
    runtime: str = "auto"
    pull: bool = True
    overlay: list[str] = []
    layers: list[Layer] = []
    layer_cache: str | None = None
    components: list[StackComponent] = []
    preflight: Preflight = Preflight()
    mounts: list[str] = []
    rdma: bool = False
    network: str = "auto"
    container_args: list[str] = []
    python: str = "python3"
    env: dict[str, str] = {}
    secrets: list[str] = []

    @property
    def base_key(self) -> str:
        """The name under which a run keeps the image before its set-up.

        A tag can stand for three images in one run: a build's, this machine's copy, and the registry's.
        """
        if self.build:
            return f"{self.image} (built)"
        is_copy = self.image and not self.pull and not self.image.startswith("localhost/")
        return f"{self.image} (local)" if is_copy else self.image or ""

    @property
    def image_key(self) -> str:
        """The name under which a run keeps the image in which commands start: with its set-up, if it has any."""
        if not self.layers:
            return self.base_key
        is_plain = not self.mounts and self.python == "python3"
        return f"{self.base_key} + {digest(self.layers if is_plain else [self.layers, self.mounts, self.python])[:8]}"

    @property
    def dockerfile_key(self) -> str:
        """The name under which a run keeps what it read from the Dockerfile. It is empty without a build."""
        return f"{self.build.dockerfile}@{self.source or ''}" if self.build else ""

    @property
    def software_key(self) -> str:
        """A hash that is equal for environments in which Python finds the same packages."""
        paths = {name: self.env[name] for name in ("PATH", "PYTHONPATH") if name in self.env}
        parts = [self.stack, self.image_key, self.overlay, self.python, self.mounts, paths]
        return digest([*parts, self.source] if self.source else parts)
