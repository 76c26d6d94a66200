"""A launch script's workspace: a copy of its checkout that no other launch shares."""

import contextlib
import os
import re
import shutil
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.images.patterns import is_pattern
from seatrial.core.installed import is_environment
from seatrial.core.locations import model_cache_dir, state_dir
from seatrial.core.records.launch import Launch
from seatrial.infra.containers.node import NodeContext
from seatrial.planning.scripts import checkout_of
from seatrial.planning.shell import SHELL_SUFFIXES, without_comments

MOUNT_POINT = Path("/workspace")
# A larger file is linked, and so is whatever comes after the total. Each entry adds to that, however small it is.
_MAX_COPIED_FILE, _MAX_COPIED_TOTAL, _BYTES_PER_ENTRY = 1 << 20, 256 << 20, 16 << 10
_NAMES_MOUNT_POINT = re.compile(r"(?:(?<![\w./})~-])|(?<=:-))/workspace(?![\w.-])")
_FIXED_PORT = re.compile(r"""^(\s*(?:export\s+)?PORT=)(["']?)(\d+)\2(?=\s|;|$)""", re.MULTILINE)
_HIP_FROM_ROCR = re.compile(r"""\bHIP_VISIBLE_DEVICES=("?)\$(?:ROCR_VISIBLE_DEVICES\b|\{ROCR_VISIBLE_DEVICES\})\1""")


@dataclass(frozen=True, kw_only=True)
class Workspace:
    # Seatrial's shell files, and what they report. It has the same path in a container.
    control: Path
    # What a container must be shown.
    mounts: list[str]
    variables: dict[str, str]
    # The script's path in the workspace, and its arguments.
    arguments: list[str]

    def command(self, starter: str = "start.sh") -> list[str]:
        return ["bash", str(self.control / starter), *self.arguments]

    def notes(self) -> list[str]:
        """Return a note on the commands that were kept from changing the host, if there were any."""
        skipped = self.control / "skipped"
        lines = skipped.read_text(errors="replace").splitlines() if skipped.exists() else []
        commands = "; ".join(line[:80] for line in list(dict.fromkeys(lines))[:3])
        return [f"The script ran on the host, so its installs were skipped: {commands}."] if lines else []


@contextlib.contextmanager
def workspace(launch: Launch, node: NodeContext, stage: Path, results: Path) -> Iterator[Workspace]:
    """Make a workspace beside a staging directory, with which it is deleted. Its new files go to `results`."""
    _, script, *arguments = launch.processes[0].argv
    path = Path(os.path.normpath(node.root / script))
    checkout, copy, control = checkout_of(node.root, path), stage.parent / "workspace", stage.parent / "control"
    environment = launch.environment
    # A container shows the manifest's directory at its own path, which may be this one.
    inside = MOUNT_POINT if environment.image and node.root != MOUNT_POINT else copy
    _copy_tree(checkout, copy, inside, left_out=state_dir(node.root))
    shutil.copytree(Path(__file__).parent / "shell", control)
    results.mkdir(exist_ok=True)
    outside = [] if checkout.is_relative_to(node.root) else [f"{checkout}:ro"]
    mounts = [*outside, str(control), f"{copy}:{inside}"]
    variables = {
        "GITHUB_WORKSPACE": str(inside),
        "INFMAX_CONTAINER_WORKSPACE": str(inside),
        "RESULT_DIR": str(results),
        "SEATRIAL_CONTROL": str(control),
        "SEATRIAL_SCRIPT_PLACE": "image" if environment.image else "host",
    }
    copied = set(copy.iterdir())
    try:
        arguments = [str(path.relative_to(checkout) if path.is_relative_to(checkout) else path), *arguments]
        yield Workspace(control=control, mounts=mounts, variables=variables, arguments=arguments)
    finally:
        for file in set(copy.iterdir()) - copied:
            with contextlib.suppress(OSError):
                if file.is_file() and not (results / file.name).exists():
                    file.rename(results / file.name)


def script_variables(launch: Launch, node: NodeContext, added: Mapping[str, str]) -> dict[str, str]:
    """Return a script's variables: the planned ones, the node's, `added`, and above all the manifest's own."""
    planned, image = launch.processes[0].env, node.images.get(launch.environment.image_key)
    return {
        **planned,
        **({"IMAGE": image.tag or image.identity} if image and is_pattern(planned["IMAGE"]) else {}),
        "RUNNER_NAME": os.environ.get("RUNNER_NAME") or socket.gethostname(),
        "HF_HUB_CACHE": str(model_cache_dir()),
        **added,
        **launch.environment.env,
    }


def _copy_tree(source: Path, target: Path, inside: Path, left_out: Path) -> None:
    """Copy a checkout, nearest directories first. An old log is left out, as a script would write through its link."""
    pending, room = deque([Path()]), _MAX_COPIED_TOTAL
    while pending:
        directory = pending.popleft()
        (target / directory).mkdir()
        for path in (source / directory).iterdir():
            copy = target / directory / path.name
            if path == left_out or path.suffix == ".log":
                continue
            # Another job may remove its files meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if path.is_symlink() and (real := Path(os.path.realpath(path))).is_relative_to(source.resolve()):
                    copy.symlink_to(os.path.relpath(real, path.parent.resolve()))
                elif not _is_copied(path, has_room=room > 0):
                    copy.symlink_to(path)
                elif path.is_dir():
                    pending.append(directory / path.name)
                elif path.suffix in SHELL_SUFFIXES:
                    copy.write_bytes(os.fsencode(adapted(os.fsdecode(path.read_bytes()), inside)))
                    shutil.copymode(path, copy)
                else:
                    room -= Path(shutil.copy(path, copy)).stat().st_size
                room -= _BYTES_PER_ENTRY


def _is_copied(path: Path, *, has_room: bool) -> bool:
    if path.is_symlink() or not os.access(path, os.R_OK):
        return False
    if path.is_dir():
        return has_room and os.access(path, os.X_OK) and not (path.name.startswith(".") or is_environment(path))
    if not path.is_file():
        return False
    return path.suffix in SHELL_SUFFIXES or (has_room and path.stat().st_size <= _MAX_COPIED_FILE)


def adapted(script: str, inside: Path) -> str:
    """Return a script for a node that it shares: with the workspace's real path, and the job's own port and GPUs."""

    def given_port(match: re.Match[str]) -> str:
        # A script that spells the number out elsewhere too must keep it.
        uses = re.findall(rf"(?<![\w-]){match[3]}\b", without_comments(script))
        return f"{match[1]}$PORT" if len(uses) == 1 else match[0]

    text = _FIXED_PORT.sub(given_port, script)
    # HIP counts within ROCR's list, so a copy of that list suits only a job that has the node's first GPUs.
    text = _HIP_FROM_ROCR.sub('HIP_VISIBLE_DEVICES="${HIP_VISIBLE_DEVICES-$ROCR_VISIBLE_DEVICES}"', text)
    return _NAMES_MOUNT_POINT.sub(lambda _: str(inside), text)
