"""Make Python import a repository's packages from a checkout of another commit, then run the stack's `sitecustomize`.

An editable install, or an absolute PYTHONPATH, would otherwise lead to today's source.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ORIGINAL, _CHECKOUT = os.environ.get("SEATRIAL_REPOSITORY", ""), os.environ.get("SEATRIAL_CHECKOUT", "")


def _is_within(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory + os.sep)


def _translate(path: str) -> str:
    """Return the checkout's counterpart of a path. What it only links to stays, as do packages that it lacks."""
    real = os.path.realpath(path)
    if not os.path.isabs(path) or not _is_within(real, _ORIGINAL) or _is_within(real, _CHECKOUT):
        return path
    own = _CHECKOUT + real[len(_ORIGINAL) :]
    if "site-packages" in real[len(_ORIGINAL) :].split(os.sep) and not os.path.exists(own):
        return path
    return own if _is_within(os.path.realpath(own), _CHECKOUT) else path


class _EditableFinder:
    """Translates the answers of a finder with which an editable install maps a package to its directory."""

    def __init__(self, finder: Any) -> None:
        self._finder = finder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = self._finder.find_spec(name, path, target)
        if spec is None or not spec.has_location or (own := _translate(spec.origin)) == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, own) if os.path.exists(own) else None


def _is_editable(finder: Any) -> bool:
    return "editable" in finder.__module__.lower()


def _start() -> None:
    directory = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if os.path.normpath(path) != directory]
    if _ORIGINAL and _CHECKOUT:
        sys.path[:] = map(_translate, sys.path)
        sys.meta_path[:] = [_EditableFinder(one) if _is_editable(one) else one for one in sys.meta_path]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _start()
