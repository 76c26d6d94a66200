"""Private checkouts of other commits. The user's working tree, index and branches are only read."""

import contextlib
import json
import os
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from seatrial.core.errors import InfrastructureError
from seatrial.core.git import SUBMODULE_MODE, GitFailed, git_output, resolve_commit
from seatrial.core.locations import cache_dir, state_dir
from seatrial.core.sharing import share
from seatrial.core.textfiles import write_atomically
from seatrial.core.untracked import IsOutput, Untracked, as_copies, as_links, new_directories

_GIT_SECONDS = 900
# A checkout that a killed run left, as on a compute node, is deleted once it has not been used for this long.
_MAX_IDLE_SECONDS = 3 * 86400
# These settings of the user's repository would leave files out, or write into that repository.
_SETTINGS = ("core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false", "core.hooksPath=/dev/null")


@dataclass(frozen=True)
class Checkout:
    """A repository's files as they were at one commit."""

    commit: str
    # The top directories of the user's repository and of this checkout, and the manifest's directory in the latter.
    original: Path
    top: Path
    root: Path

    @property
    def original_root(self) -> Path:
        return self.original / self.root.relative_to(self.top)

    def translate(self, path: str) -> str:
        """Return this checkout's counterpart of a path in the user's repository. Any other text stays as it is."""
        if not Path(path).is_relative_to(self.original) or Path(path).is_relative_to(self.top):
            return path
        own = self.top / Path(path).relative_to(self.original)
        # What the checkout only links to, such as a large model, keeps its own path.
        return str(own) if os.path.exists(own) and own.resolve().is_relative_to(self.top) else path  # noqa: PTH110

    def translate_program(self, path: str) -> str:
        """Return a program's counterpart, even if that is a link, as a virtual environment's Python is."""
        directory, name = os.path.split(path)
        own = os.path.join(self.translate(directory), name)  # noqa: PTH118
        return own if os.path.lexists(own) else path

    def translate_mount(self, mount: str) -> str:
        """Return a mount that shows this checkout where it would have shown the user's repository."""
        host, _, inside = mount.partition(":")
        # An untracked directory may hold links to large files, which would lead nowhere in a container.
        if (own := self.translate(host)) == host or (Path(own).is_dir() and not _git(Path(own), "ls-files")):
            return mount
        return f"{own}:{inside}" if inside.startswith("/") else f"{own}:{inside}".removesuffix(":")


def has_file(root: Path, commit: str, name: str) -> bool:
    """Return whether a commit holds a file of `root`. A checkout cannot tell, as it shares untracked files."""
    return bool(_git(root, "ls-tree", "--name-only", commit, "--", name))


def check_out(root: Path, commit: str, directory: Path, untracked: Untracked | None = None) -> Checkout:
    """Check a commit out into a directory, which is emptied first. `root` is the manifest's directory.

    Without `untracked`, the checkout links to the user's untracked files, and must only be read.
    """
    checkout = _locate(root, commit, directory)
    shutil.rmtree(directory, ignore_errors=True)
    _populate(checkout.original, commit, directory)
    checkout.root.mkdir(parents=True, exist_ok=True)
    share(untracked or as_links(checkout.original), checkout.original, directory)
    return checkout


def note_untracked(owner: str, root: Path, is_output: IsOutput) -> None:
    """List what a run's checkouts are to share, before its candidate can write anything."""
    write_atomically(_list_file(owner, root), json.dumps(asdict(as_copies(_top_of(root), is_output))).encode())


def withheld_file(owner: str, root: Path) -> str | None:
    """Return an untracked file or directory that the user's repository has by now, and that a run's checkouts lack."""
    if not _list_file(owner, root).exists():
        return None
    now = as_copies(top := _top_of(root), lambda *_: False)
    return min([*now.files.keys() - _noted_untracked(owner, root).files, *new_directories(top)], default=None)


def _noted_untracked(owner: str, root: Path) -> Untracked:
    file = _list_file(owner, root)
    return Untracked(**json.loads(file.read_bytes())) if file.exists() else as_copies(_top_of(root), lambda *_: False)


def _list_file(owner: str, root: Path) -> Path:
    return state_dir(root) / f"untracked-{owner}.json"


def checkout_for(owner: str, root: Path, commit: str) -> Checkout:
    """Return a run's checkout of a commit on this machine, which the first caller makes.

    It lies outside the repository, where pytest cannot find today's `conftest.py` above it.
    """
    import filelock

    parent = _checkouts_dir() / owner
    directory, marker = parent / commit[:12], parent / f"{commit[:12]}.ready"
    # The cache may be shared, and the copies are no longer guarded by the directories that they came from.
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.utime(parent)
    with filelock.FileLock(parent / "lock"):
        if marker.exists():
            return _locate(root, commit, directory)
        _remove_idle()
        checkout = check_out(root, commit, directory, _noted_untracked(owner, root))
        marker.touch()
        return checkout


def remove_checkouts(owner: str, root: Path) -> None:
    _list_file(owner, root).unlink(missing_ok=True)
    shutil.rmtree(_checkouts_dir() / owner, ignore_errors=True)


def _checkouts_dir() -> Path:
    return cache_dir().resolve() / "checkouts"


def _remove_idle() -> None:
    for directory in _checkouts_dir().iterdir():
        with contextlib.suppress(OSError):
            if time.time() - directory.stat().st_mtime > _MAX_IDLE_SECONDS:
                shutil.rmtree(directory)


def _top_of(root: Path) -> Path:
    return Path(_git(root, "rev-parse", "--show-toplevel"))


def _locate(root: Path, commit: str, directory: Path) -> Checkout:
    original = _top_of(root)
    return Checkout(commit, original, directory, directory / root.resolve().relative_to(original.resolve()))


def _populate(repository: Path, commit: str, directory: Path) -> None:
    """Make a repository that borrows another's objects. Unlike `git clone`, this works on shallow and partial ones."""
    if resolve_commit(repository, commit) is None:
        advice = "Fetch it, or clone with more history"
        raise InfrastructureError(f"git has no commit {commit[:12]} in {repository}. {advice}")
    hashing, objects, shallow = _git(
        repository, "rev-parse", "--show-object-format", "--git-path", "objects", "--git-path", "shallow"
    ).split("\n")
    directory.mkdir(parents=True, exist_ok=True)
    _git(directory, "init", "--quiet", "--template=", f"--object-format={hashing}")
    own = directory / ".git"
    (own / "objects/info/alternates").write_bytes(os.fsencode(repository / objects) + b"\n")
    (own / "HEAD").write_text(f"{commit}\n")
    if (repository / shallow).exists():
        shutil.copyfile(repository / shallow, own / "shallow")
    # The user's repository writes the files, as only it has the filters for LFS and the remote of a partial clone.
    reading = ("read-tree", "-u", "--reset", "--no-recurse-submodules", commit)
    _git(repository, f"--work-tree={directory}", *reading, index=own / "index")
    for entry in _git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        details, _, path = entry.partition("\t")
        if details.startswith(SUBMODULE_MODE) and (repository / path / ".git").exists():
            _populate(repository / path, details.split()[2], directory / path)


def _git(directory: Path, *arguments: str, index: Path | None = None) -> str:
    env = {"GIT_TERMINAL_PROMPT": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        output = git_output(directory, *settings, *arguments, env=env, seconds=_GIT_SECONDS)
    except GitFailed as error:
        raise InfrastructureError(f"git cannot check out another commit of {directory}: {error}") from error
    return os.fsdecode(output).removesuffix("\n")
