"""What git knows about the directory of a manifest."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from seatrial.core.git import SUBMODULE_MODE, git, resolve_commit, resolve_ref
from seatrial.core.new_code import new_code
from seatrial.core.records.base import digest
from seatrial.core.records.results import Source
from seatrial.core.records.selection import Event
from seatrial.planning.inputs import hash_file

PROSE = (".md", ".rst")


def dir_in_repository(root: Path) -> str:
    """Return the path of `root` within its repository, with a final slash. It is empty at the top, and outside git."""
    return (git(root, "rev-parse", "--show-prefix") or b"").decode(errors="replace").rstrip("\n")


def changed_files(root: Path, commit: str) -> list[str] | None:
    """Return the tracked files of the whole repository that now differ from a commit, relative to `root`.

    A changed submodule is named too, with those of its files that git can compare.
    """
    names = _changes(root, commit)
    return None if names is None else [name.removesuffix("/") for name in names]


def changed_or_new(root: Path, commit: str) -> list[str]:
    """Return `changed_files` and the new code, without prose."""
    files = (*(changed_files(root, commit) or ()), *new_code(root))
    return [file for file in files if not file.endswith(PROSE) and file == _printable(file)]


def _changes(root: Path, commit: str) -> list[str] | None:
    """Return `changed_files`, with a final slash on each directory in which any file may have changed."""
    top = git(root, "rev-parse", "--show-cdup")
    # The flags overrule the settings that would hide a change.
    flags = ("--raw", "--no-abbrev", "--no-renames", "--no-relative", "--ignore-submodules=untracked", "-z")
    listing = git(root, "diff", *flags, commit, "--")
    if top is None or listing is None:
        return None
    found, fields = list[str](), listing.split(b"\0")
    for details, path in zip(fields[::2], fields[1::2], strict=False):
        name = os.path.relpath(root / os.fsdecode(top.strip() + path), root)
        old_mode, mode, old, *_ = details.decode().removeprefix(":").split()
        if SUBMODULE_MODE not in (old_mode, mode):
            found.append(_marked(root, name))
        elif (
            old_mode == mode and (root / name / ".git").exists() and (inside := _changes(root / name, old)) is not None
        ):
            found += [name, *(f"{name}/{file}" for file in inside)]
        else:
            found.append(f"{name}/")
    return found


def _marked(root: Path, name: str) -> str:
    """Return a name with a final slash if it is that of a directory, such as a submodule or a link to one."""
    return f"{name.rstrip('/')}/" if os.path.isdir(root / name) else name  # noqa: PTH112


def read_source(root: Path) -> Source | None:
    """Return the commit and the local changes that a report names."""
    commit = resolve_commit(root, "HEAD")
    if commit is None:
        return None
    files = (file for file in changed_files(root, commit) or () if not file.endswith(PROSE))
    changes = {_printable(file): hash_file(root / file) for file in files}
    return Source(commit=commit, changes=changes, content=digest([git(root, "rev-parse", "HEAD^{tree}"), changes]))


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def with_changes(event: Event, root: Path) -> Event:
    """Return an event whose `base` is the commit from which its change starts, with the files that it changed.

    Both stay unknown if git lacks that commit, as on a new branch or in a clone that is too shallow.
    """
    event = replace(event, directory=dir_in_repository(root))
    if event.has_given_changes:
        event = replace(event, changed=[_marked(root, name) for name in event.changed or ()])
    if event.base is None:
        return event
    base = merge_base(event, root) if event.kind == "pull_request" else resolve_ref(root, event.base)
    event = replace(event, target=event.target or event.base)
    if event.changed is not None:
        return replace(event, base=base or event.base)
    files = _changes(root, base) if base else None
    if files is not None and event.kind == "pull_request" and not (event.head or event.is_queued):
        files = list(dict.fromkeys([*files, *new_code(root)]))
    return replace(event, base=base, changed=None if files is None else list(map(_printable, files)))


def merge_base(event: Event, root: Path) -> str | None:
    """Return the commit that the checkout would be without a pull request, or None if git cannot tell.

    GitHub checks out a merge into today's base, which may have moved on since the event.
    """
    if event.head and resolve_commit(root, "HEAD^2") == event.head:
        return resolve_commit(root, "HEAD^1")
    branches = [f"origin/{event.branch}", event.branch] if event.branch else []
    # A queue's base holds the pull requests ahead, and GitHub may merge those on this group's result alone.
    target = resolve_commit(root, branches[0]) if event.is_queued and branches else None
    for name in [event.base] if event.base else branches:
        commits = [resolve_ref(root, name) or "", "HEAD", *filter(None, [target])]
        if commits[0] and (found := git(root, "merge-base", "--octopus", *commits)):
            return found.decode().strip()
    return None


def fetch_depth(root: Path, commits: Iterable[str]) -> int:
    """Return a depth at which a clone of HEAD holds these commits. As for `actions/checkout`, 0 is all history."""
    others = set(commits) - {resolve_commit(root, "HEAD")}
    if not others:
        return 1
    return 2 if others == {resolve_commit(root, "HEAD^1")} else 0
