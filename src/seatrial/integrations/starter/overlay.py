"""Propose an overlay: the directories of the checkout from which the tests import packages."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from seatrial.integrations.starter.plain_tests import down_to, is_vendored
from seatrial.planning.source_files import is_project, source_files

_IMPORT = re.compile(rb"^[ \t]*(?:from|import) +(\w+)", re.MULTILINE)
_LAYOUTS = (".", "src", "python")
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".hip", ".pyx", ".rs")


def propose_overlay(root: Path, tests: Iterable[str]) -> list[str]:
    """Return the directories that hold what the tests import, and what those packages import in turn."""
    files = [file for file in source_files(root) if not any(is_vendored(root, one) for one in down_to(file)[:-1])]
    code = [file for file in files if file.endswith(".py")]
    directories = sorted({one for file in code for one in down_to(file)[:-1]}, key=lambda one: (one.count("/"), one))
    projects = [one for one in directories if is_project(root / one)]
    # The source of a project that must be compiled would hide its working copy.
    compiled = {one for file in files if file.endswith(_COMPILED) for one in down_to(file)}
    tops = [".", *(one for one in projects if one not in compiled)]
    places = list(dict.fromkeys(posixpath.normpath(f"{top}/{layout}") for top in tops for layout in _LAYOUTS))
    modules = _modules(code, places, projects)
    waiting, needed = [*tests, *(file for file in code if posixpath.basename(file) == "conftest.py")], set()
    while waiting:
        for name in map(bytes.decode, _IMPORT.findall((root / waiting.pop()).read_bytes())):
            found = modules.pop(name, {})
            # As in Python, the first module or regular package wins over the parts of a namespace package.
            regular = [
                one for one in found if any((root / one / f"{name}{end}.py").is_file() for end in ("", "/__init__"))
            ]
            for place in regular[:1] or found:
                needed.add(place)
                waiting += found[place]
    return [place for place in places if place in needed]


def _modules(code: list[str], places: list[str], projects: list[str]) -> dict[str, dict[str, list[str]]]:
    """Return the files of each name that can be imported, by place. A project's directory is no package."""
    modules: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for place in places:
        prefix = "" if place == "." else f"{place}/"
        for file in (file for file in code if file.startswith(prefix)):
            name = file.removeprefix(prefix).partition("/")[0]
            if prefix + name not in projects:
                modules[name.removesuffix(".py")].setdefault(place, []).append(file)
    return modules
