"""Find what a checkout must fetch besides its commit: submodules and Git LFS files.

Only tracked files count, so every clone gives the same workflows, whatever it has fetched.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.git import SUBMODULE_MODE, git, git_names, submodules_of
from seatrial.integrations.github.workflows.rendering import YamlMap


@dataclass(frozen=True)
class Contents:
    # Paths from the top of the repository.
    submodules: list[str]
    lfs_files: list[str]

    @classmethod
    def of(cls, root: Path) -> "Contents":
        top = root / os.fsdecode(git(root, "rev-parse", "--show-cdup") or b"").strip()
        # Attributes may also come from this machine's own settings.
        declares_lfs = git_names(top, "grep", "-lz", "filter=lfs", "--", ":(glob)**/.gitattributes")
        return cls(
            submodules=submodules_of(top) if git_names(top, "ls-files", "-z", ".gitmodules") else [],
            lfs_files=git_names(top, "ls-files", "-z", ":(attr:filter=lfs)") if declares_lfs else [],
        )

    def checkout_inputs(self, path: str = ".") -> YamlMap:
        """The inputs with which `actions/checkout` fetches the whole of a file or directory."""

        def reaches(names: list[str]) -> bool:
            return any(Path(name).is_relative_to(path) or Path(path).is_relative_to(name) for name in names)

        return {"submodules": "recursive" if reaches(self.submodules) else None, "lfs": reaches(self.lfs_files) or None}


def moves_submodule(root: Path) -> bool:
    """Whether the checked-out commit has a submodule at another commit than its first parent has."""
    changes = git_names(root, "diff-tree", "-r", "-z", "--ignore-submodules=none", "HEAD^1", "HEAD", "--", ":/")
    return any(change.startswith(f":{SUBMODULE_MODE}") for change in changes)
