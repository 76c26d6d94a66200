"""The state that the planning of suites and recipes shares: the stacks, placeholders, notes and mistakes."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from seatrial.core.errors import Problems
from seatrial.core.placeholders import ENV_PREFIX, fill, finish, is_late, names_in
from seatrial.core.platforms import PLATFORM_OF
from seatrial.core.records.base import digest
from seatrial.core.records.environment import Environment, Target
from seatrial.core.records.plan import Arm
from seatrial.core.records.selection import Selection
from seatrial.core.secrets import holds_secret, is_secret_name, secret_flags
from seatrial.planning.inputs import UNREADABLE, hash_directory, hash_file, image_files
from seatrial.planning.manifest.schema import AUTO, HOST, Manifest, Variant
from seatrial.planning.manifest.stack_schema import Hardware, Stack
from seatrial.planning.step_inputs import ScriptInputs, script_inputs
from seatrial.planning.suites.discovery import Registration, collect

# Recorded seconds by hardware name and subject: a test file's path, or a check's id.
Durations = Mapping[tuple[str, str], float]


def stack_digest(environment: Environment, *commands: object) -> str:
    """Return a hash of an environment and of the outside variables, except secrets, that it and its commands use."""
    if build := environment.build:
        build = msgspec.structs.replace(build, is_pushed_aside=False, shared_as=None)
        environment = msgspec.structs.replace(environment, build=build)
    names = re.findall(r"\{env\.(\w+)\}", msgspec.json.encode([environment, commands]).decode())
    # A variable that may be secret is compared with the check's other inputs, by a hash that is slow to guess from.
    outer = {n: os.environ.get(n) for n in names if not (is_secret_name(n) or n in environment.secrets)}
    return digest([environment, {n: value for n, value in outer.items() if not holds_secret(n, value)}])


def numbered(name: str, seen: Counter[str]) -> str:
    """Return the name, or `name~2` and so on if it has been seen before."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}~{seen[name]}"


@dataclass(frozen=True)
class Context:
    manifest: Manifest
    selection: Selection
    arms: dict[Arm, str]
    # By hardware, with the command line's overrides.
    stacks: dict[Arm, dict[str, Stack]]
    durations: Durations
    problems: Problems
    # Each note, with the suite, recipe or file that it is about. With None it is about the whole plan.
    notes: dict[str, str | None] = field(default_factory=dict)
    # The ways in which a stack does not suit a suite or recipe, each with the path of its key.
    misfits: list[tuple[Variant[Any], list[str], str]] = field(default_factory=list)
    globbed: dict[str, list[str]] = field(default_factory=dict)
    registrations: Callable[[Path], list[Registration]] = field(default_factory=lambda: functools.cache(collect))
    # By hardware: the test files that suites take at any cadence, and the globs of `may_skip` with their reasons.
    suite_files: dict[str, dict[str, str]] = field(default_factory=dict)
    _hashes: dict[str, dict[str, str]] = field(default_factory=dict)
    _by_script: dict[str, ScriptInputs] = field(default_factory=dict)

    def hardware(self, variant: Variant[Any]) -> Hardware:
        return self.manifest.hardware.get(variant.hardware, Hardware())

    def target(self, variant: Variant[Any]) -> Target:
        hardware = self.hardware(variant)
        keys = ("vendor", "arch", "price", "dedicated", "clear_timeout", "idle_mib")
        target = Target(name=variant.hardware, **{key: getattr(hardware, key) for key in keys})
        return target.with_settings(hardware.executors)

    def stack(self, variant: Variant[Any], arm: Arm) -> Stack:
        return self.stacks[arm][variant.hardware]

    def error(self, variant: Variant[Any], path: Iterable[str | int], message: str) -> None:
        """Report a mistake at a key of a suite, recipe or build. Planning goes on, to find any others."""
        path = list(path)
        key = variant.key + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        self.problems.add(variant.node.line_of(*path), key, message)

    def misfit(self, variant: Variant[Any], path: Iterable[str], message: str) -> None:
        """Report that a stack cannot run a suite or recipe. That is a mistake only if the entry is selected."""
        self.misfits.append((variant, list(path), message))

    def check_fit(self, variant: Variant[Any], path: Iterable[str | int], gpus: int) -> None:
        if variant.hardware not in (HOST, AUTO) and gpus > (available := self.hardware(variant).gpus):
            self.error(variant, path, f"needs {gpus} GPUs, and a {variant.hardware} node has {available}.")

    def platform_values(self, variant: Variant[Any]) -> dict[str, str]:
        hardware = self.hardware(variant)
        return {
            "hardware": variant.hardware,
            "vendor": hardware.vendor or "none",
            "arch": hardware.arch or "none",
            "platform": PLATFORM_OF[hardware.vendor],
        }

    def values(
        self, variant: Variant[Any], arm: Arm, gpus: int, more: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Return the values of the placeholders on one stack."""
        built_in = {"stack": self.arms[arm], **self.platform_values(variant), "gpus": str(gpus), **(more or {})}
        own = {name: fill(value, built_in) for name, value in self.stack(variant, arm).vars.items()}
        return built_in | own | variant.matrix

    def render(self, variant: Variant[Any], text: str, values: Mapping[str, str]) -> str:
        """Fill in a text's placeholders, and report a variable that only other stacks or other hardware define."""
        for name in names_in(text):
            if name not in values and not is_late(name) and "stack" in values:
                stacks = self.manifest.stacks
                if owner := next((stack for stack in stacks if name in stacks[stack][variant.hardware].vars), None):
                    message = f"{{{name}}} is defined by stack '{owner}' but not by '{values['stack']}'."
                    self.misfit(variant, (), f"{message} Add it to the `vars` of both.")
                elif any(name in stack.vars for stack in stacks[values["stack"]].values()):
                    message = f"stack '{values['stack']}' has no value of {{{name}}} on {variant.hardware}."
                    self.misfit(variant, (), f"{message} Add it under `when`.")
        return fill(text, values)

    def name(self, variant: Variant[Any], arm: Arm, text: str, values: Mapping[str, str]) -> str:
        """Render the name of a model or an image, which a plan must hold in full."""
        (word,) = self.arguments(variant, arm, [text], values)
        return finish(word, {}, os.environ)

    def arguments(self, variant: Variant[Any], arm: Arm, words: Iterable[str], values: Mapping[str, str]) -> list[str]:
        """Render the words of a command, which anyone on the machine can read and so may hold no secret."""
        rendered = [self.render(variant, word, values) for word in words]
        declared = self.stack(variant, arm).secrets
        names = (name for word in rendered for name in names_in(word))
        variables = [name.removeprefix(ENV_PREFIX) for name in names if name.startswith(ENV_PREFIX)]
        exposed = [name for name in variables if name in declared or holds_secret(name, os.environ.get(name))]
        for name in exposed + secret_flags(rendered):
            self.error(variant, (), f"{name} would be seen on a command line. Let the program read a variable.")
        return rendered

    def inputs(self, files: Iterable[str | None]) -> dict[str, str]:
        """Return the hash of each file or directory, and of the images that a table of questions names."""
        found: dict[str, str] = {}
        for file in filter(None, files):
            if file not in self._hashes:
                self._hashes[file] = self._hash(file)
            found |= self._hashes[file]
        return found

    def script_inputs(self, script: str) -> ScriptInputs:
        """Return the files that a set-up step's script is known to read."""
        if script not in self._by_script:
            self._by_script[script] = script_inputs(script, self.manifest.root)
        return self._by_script[script]

    def _hash(self, file: str) -> dict[str, str]:
        root = self.manifest.root
        own = hash_directory(root / file) if os.path.isdir(root / file) else hash_file(root / file)  # noqa: PTH112
        if own == UNREADABLE:
            self.notes[f"{file} cannot be read, and a run needs it"] = os.path.normpath(file)
        images = (os.path.relpath(path, root) for path in image_files(root / file))
        return {os.path.normpath(file): own} | {n: hash_file(root / n) for n in images if not n.startswith("../")}
