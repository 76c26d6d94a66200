"""The node on which a job runs: how a planned command becomes a real one there, and where it writes its files."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

import seatrial
from seatrial.core.checkouts import Checkout, checkout_for
from seatrial.core.locations import cache_dir
from seatrial.core.placeholders import finish
from seatrial.core.platforms import PLATFORM_OF
from seatrial.core.records.base import digest
from seatrial.core.records.environment import Environment, Target
from seatrial.core.records.gpus import Gpu
from seatrial.core.records.results import PinnedImage
from seatrial.core.secrets import Redactor, secret_values
from seatrial.core.secrets.artifacts import discard, keep_stage, new_stage, staging_dir
from seatrial.infra.containers import probes
from seatrial.infra.containers.command import Container, container_command, proxy_exceptions
from seatrial.infra.gpus.allocation import restrict
from seatrial.infra.processes.supervised import Command

# The inherited variables that may lead into the repository.
_PLACES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "GITHUB_WORKSPACE", "VIRTUAL_ENV", "CONDA_PREFIX")
_PROBES = str(Path(probes.__file__).parent)


@dataclass(frozen=True, kw_only=True)
class NodeContext:
    # The manifest's directory, in the checkout that commands see.
    root: Path
    run_dir: Path
    owner: str
    hardware: Target
    gpus: list[Gpu]
    # False when the job asked for no GPU: it then sees whatever this process sees, unless `hides_gpus`.
    is_allocated: bool
    hides_gpus: bool = False
    # By each environment's `image_key`.
    images: Mapping[str, PinnedImage]
    # Called before each test file and launch. It raises if the GPUs' memory does not clear.
    clear_gpus: Callable[[], None] = lambda: None
    # Set by `at`, if `root` lies in a checkout of another commit.
    checkout: Checkout | None = None

    @classmethod
    def without_gpus(
        cls, root: Path, directory: Path, owner: str, hardware: Target, images: Mapping[str, PinnedImage]
    ) -> "NodeContext":
        return cls(
            root=root, run_dir=directory, owner=owner, hardware=hardware, gpus=[], is_allocated=False, images=images
        )

    @property
    def own_root(self) -> Path:
        """The manifest's directory in the user's own checkout."""
        return self.checkout.original_root if self.checkout else self.root

    def at(self, environment: Environment) -> "NodeContext":
        """Return this node with the checkout that an environment's commands see, which is made if need be."""
        if environment.source == (self.checkout.commit if self.checkout else None):
            return self
        checkout = checkout_for(self.owner, self.own_root, environment.source) if environment.source else None
        return replace(self, root=checkout.root if checkout else self.own_root, checkout=checkout)

    def command(
        self,
        environment: Environment,
        argv: Sequence[str],
        *,
        late: Mapping[str, str],
        env: Mapping[str, str] | None = None,
        cwd: str = ".",
        mounts: Sequence[str] = (),
        scratch: Path | None = None,
        is_isolated: bool = False,
    ) -> Command:
        """Build the real command. It may also write to `scratch`. An isolated container has a network of its own."""
        node = self.at(environment)
        if node.checkout:
            translated = list(map(node.checkout.translate_mount, environment.mounts))
            environment = msgspec.structs.replace(environment, mounts=translated)
            mounts = [*mounts, f"{_PROBES}:ro"]
        if scratch is None and "artifacts" in late:
            scratch = Path(late["artifacts"])
        own = self.variables(environment, late, env)
        own |= proxy_exceptions(own, late)
        venv = self._venv(environment)
        python = str(venv / "bin/python") if venv else python_of(environment, own, self.own_root)
        if node.checkout and environment.image is None:
            python = node.checkout.translate_program(python)
        late = {"python": python, **late}
        words = [finish(word, late, os.environ) for word in argv]
        secrets = secret_values({**os.environ, **own}, environment.secrets)
        if environment.image is None:
            inherited = restrict(os.environ, self.gpus) if self.is_allocated or self.hides_gpus else dict(os.environ)
            if self.is_allocated and "HIP_VISIBLE_DEVICES" in inherited and "CUDA_VISIBLE_DEVICES" in own:
                # HIP would ignore the manifest's choice beside its own variable.
                inherited["HIP_VISIBLE_DEVICES"] = own["CUDA_VISIBLE_DEVICES"]
            return Command(argv=words, cwd=node.root / cwd, env=inherited | own, secrets=secrets, scratch=scratch)
        outer = container_command(
            Container.of(self.images[environment.image_key], self.owner),
            Command(argv=words, cwd=node.root / cwd, env=own, secrets=secrets),
            environment,
            directories=list(dict.fromkeys([node.root, self.own_root, self.run_dir, *filter(None, [scratch])])),
            mounts=mounts,
            gpus=self.gpus,
            is_isolated=is_isolated,
        )
        return replace(outer, scratch=scratch)

    def variables(
        self, environment: Environment, late: Mapping[str, str], env: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The variables that a command gets on top of the inherited environment."""
        gpu = self.gpus[0] if self.gpus else None
        vendor = self.hardware.vendor or (gpu.vendor if gpu else None)
        platform = {
            "SEATRIAL_PLATFORM": PLATFORM_OF[vendor],
            "SEATRIAL_ARCH": self.hardware.arch or (gpu.arch if gpu else ""),
            "SEATRIAL_HARDWARE": self.hardware.name,
            "SEATRIAL_GPUS": str(len(self.gpus)),
            "SEATRIAL_STACK": environment.stack,
            # Output must reach the log before a crash or a time limit ends the process.
            "PYTHONUNBUFFERED": "1",
        }
        if _has_part_of_the_cpus():
            # SGLang's ROCm images bind each rank to a slice of all the machine's cores, and fail on others' cores.
            platform["SGLANG_SET_CPU_AFFINITY"] = "0"
        written = {**environment.env, **(env or {})}
        own = platform | {name: finish(value, late, os.environ, unescape=False) for name, value in written.items()}
        if environment.image is None and "/" in environment.python:
            # The Python's directory leads PATH, so that `vllm` and `llama-server` are this stack's too.
            programs = Path(python_of(environment, own, self.own_root)).parent
            own["PATH"] = f"{programs}{os.pathsep}{own.get('PATH', os.environ.get('PATH', os.defpath))}"
        if venv := self._venv(environment):
            own |= venv_variables(venv, {**os.environ, **own})
        node = self.at(environment)
        own |= node._python_path(environment, own)
        return _redirected(own, node.checkout, environment) if node.checkout else own

    def _venv(self, environment: Environment) -> Path | None:
        """The virtual environment that holds a host stack's set-up, if it has any."""
        pinned = self.images.get(environment.image_key)
        return Path(pinned.id) if pinned and environment.image is None else None

    def _python_path(self, environment: Environment, own: Mapping[str, str]) -> dict[str, str]:
        """PYTHONPATH, with the overlay before the stack's own value, or else the image's or the host's."""
        image = self.images.get(environment.image_key) if environment.image else None
        inherited = (image.env if image else {}) if environment.image else os.environ
        rest = own.get("PYTHONPATH", inherited.get("PYTHONPATH", "")).split(os.pathsep)
        paths = dict.fromkeys(filter(None, [*(str(self.root / directory) for directory in environment.overlay), *rest]))
        return {"PYTHONPATH": os.pathsep.join(paths)} if paths and (environment.overlay or image) else {}


def venv_variables(venv: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that activate a virtual environment."""
    return {"VIRTUAL_ENV": str(venv), "PATH": f"{venv / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"}


def _redirected(own: Mapping[str, str], checkout: Checkout, environment: Environment) -> dict[str, str]:
    """Return variables whose paths lead into a checkout of another commit, and with which Python imports from there."""
    places = {} if environment.image else {n: os.environ[n] for n in _PLACES if n in os.environ}
    found = {
        name: os.pathsep.join(map(checkout.translate, value.split(os.pathsep)))
        for name, value in {**places, **own}.items()
    }
    paths = dict.fromkeys(filter(None, found.get("PYTHONPATH", "").split(os.pathsep)))
    return found | {
        "PYTHONPATH": os.pathsep.join(paths if _PROBES in paths else [_PROBES, *paths]),
        "SEATRIAL_REPOSITORY": str(checkout.original),
        "SEATRIAL_CHECKOUT": str(checkout.top),
    }


def _has_part_of_the_cpus() -> bool:
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) < (os.cpu_count() or 0)


def python_of(environment: Environment, env: Mapping[str, str], root: Path) -> str:
    """A stack's Python. On the host a path is made absolute, and `python` is used if there is no `python3`."""
    python = environment.python
    if environment.image is not None:
        return python
    if "/" in python:
        return str(root / Path(python).expanduser())
    return "python" if python == "python3" and not shutil.which(python, path=env.get("PATH")) else python


def with_seatrial(
    node: NodeContext, environment: Environment, late: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The variables and mounts with which a stack's Python can import Seatrial, and none of its dependencies."""
    package, directory = Path(seatrial.__file__).parent, cache_dir() / "importable" / digest(seatrial.__file__)
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (directory / "seatrial").symlink_to(package)
    inherited = {**({} if environment.image else os.environ), **node.variables(environment, late)}
    path = os.pathsep.join(filter(None, (inherited.get("PYTHONPATH"), str(directory))))
    return {"PYTHONPATH": path}, [f"{directory}:ro", f"{package}:ro"]


@contextlib.contextmanager
def staged(
    node: NodeContext,
    environment: Environment,
    directory: Path,
    *,
    is_shared: bool = False,
    follows_links: bool = False,
) -> Iterator[Path]:
    """Give an empty directory whose files are afterwards masked and copied into `directory`.

    Other nodes can reach a shared one. A container's is always shared, because a runtime that runs in another container
    or in a snap does not see this process's temporary directory.
    """
    parent = staging_dir(node.own_root) if is_shared or environment.image else Path(tempfile.gettempdir())
    stage = new_stage(parent, _prefix(node.run_dir), directory)
    try:
        yield stage
    finally:
        declared = environment.secrets
        secrets = [*secret_values(os.environ, declared), *secret_values(node.variables(environment, {}), declared)]
        keep_stage(stage, directory, Redactor(secrets), follows_links=follows_links)


def drop_staged(run_dir: Path, root: Path) -> None:
    """Delete the staging directories that killed processes of a run left."""
    for parent in (staging_dir(root), Path(tempfile.gettempdir())):
        for left in parent.glob(f"{_prefix(run_dir)}*"):
            discard(left)


def _prefix(run_dir: Path) -> str:
    """The start of a run's staging names. It hashes the whole path, as copies of a run may share a machine."""
    return f"seatrial-{digest(str(run_dir.resolve()))}-"
