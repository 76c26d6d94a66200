"""Run git in a directory."""

import contextlib
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

# A git hook exports these, and they would lead every command to the hook's repository, whatever its directory.
_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
SUBMODULE_MODE = "160000"


class GitFailed(Exception):
    """A git command failed, or could not be run. The message is the reason."""


def git_output(root: Path, *arguments: str, env: Mapping[str, str] | None = None, seconds: float = 120) -> bytes:
    """Return a git command's output, or raise `GitFailed`. `env` adds to the environment."""
    own = {name: value for name, value in os.environ.items() if name not in _LOCATORS} | dict(env or {})
    try:
        done = subprocess.run(
            ["git", "-C", root, *arguments], env=own, capture_output=True, timeout=seconds, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitFailed(str(error)) from error
    if done.returncode:
        raise GitFailed(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout


def git(root: Path, *arguments: str) -> bytes | None:
    """Return a git command's output, or None if it fails, or if there is no git or no repository."""
    with contextlib.suppress(GitFailed):
        return git_output(root, *arguments)
    return None


def git_names(root: Path, *arguments: str) -> list[str]:
    """Return the fields that a git command prints with `-z`. There are none if it fails."""
    return [os.fsdecode(name) for name in (git(root, *arguments) or b"").split(b"\0") if name]


def submodules_of(root: Path) -> list[str]:
    """Return the paths of the submodules under `root`, whether or not they are checked out."""
    entries = git_names(root, "ls-files", "-z", "--stage")
    return [entry.partition("\t")[2] for entry in entries if entry.startswith(SUBMODULE_MODE)]


def renamed_since(root: Path, commit: str) -> dict[str, str]:
    """Return the name that each renamed file under `root` had at a commit, by its name today."""
    flags = ("--find-renames", "--diff-filter=R", "--name-status", "--relative", "-z")
    fields = git_names(root, "diff", *flags, commit, "--")
    return dict(zip(fields[2::3], fields[1::3], strict=True))


def resolve_commit(root: Path, ref: str) -> str | None:
    found = git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    return found.decode().strip() if found else None


def resolve_ref(root: Path, ref: str) -> str | None:
    """Return the commit that a user's ref names. A clone may have a branch only as the remote's."""
    return resolve_commit(root, ref) or resolve_commit(root, f"origin/{ref}")
