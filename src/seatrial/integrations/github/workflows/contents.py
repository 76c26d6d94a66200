"""Find what a checkout must fetch besides its commit: submodules and Git LFS files.

Only tracked files count, so every clone gives the same workflows, whatever it has fetched.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.git import git
from seatrial.integrations.github.workflows.rendering import YamlMap

_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Contents:
    # Paths from the top of the repository.
    submodules: list[str]
    lfs_files: list[str]

    @classmethod
    def of(cls, root: Path) -> "Contents":
        top = root / os.fsdecode(git(root, "rev-parse", "--show-cdup") or b"").strip()
        entries = _names(top, "ls-files", "-z", "--stage") if _names(top, "ls-files", "-z", ".gitmodules") else []
        # Attributes may also come from this machine's own settings.
        declares_lfs = _names(top, "grep", "-lz", "filter=lfs", "--", ":(glob)**/.gitattributes")
        return cls(
            submodules=[entry.partition("\t")[2] for entry in entries if entry.startswith(_SUBMODULE_MODE)],
            lfs_files=_names(top, "ls-files", "-z", ":(attr:filter=lfs)") if declares_lfs else [],
        )

    def checkout_inputs(self, path: str = ".") -> YamlMap:
        """The inputs with which `actions/checkout` fetches the whole of a file or directory."""

        def reaches(names: list[str]) -> bool:
            return any(Path(name).is_relative_to(path) or Path(path).is_relative_to(name) for name in names)

        return {"submodules": "recursive" if reaches(self.submodules) else None, "lfs": reaches(self.lfs_files) or None}


def moves_submodule(root: Path) -> bool:
    """Whether the checked-out commit has a submodule at another commit than its first parent has."""
    changes = _names(root, "diff-tree", "-r", "-z", "--ignore-submodules=none", "HEAD^1", "HEAD", "--", ":/")
    return any(change.startswith(f":{_SUBMODULE_MODE}") for change in changes)


def _names(directory: Path, *arguments: str) -> list[str]:
    return [os.fsdecode(name) for name in (git(directory, *arguments) or b"").split(b"\0") if name]
