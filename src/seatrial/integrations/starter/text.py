"""Write the text of a starter manifest."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from seatrial.core.platforms import PLATFORM_OF
from seatrial.core.units import counted
from seatrial.integrations.starter.builds import Dockerfile, build_entry, find_dockerfiles, propose_builds
from seatrial.integrations.starter.overlay import propose_overlay
from seatrial.integrations.starter.plain_tests import PlainTests, find_tests
from seatrial.integrations.starter.suites import ProposedSuite, propose_hardware, propose_suites
from seatrial.planning.suites.discovery import collect, has_registrations

SCHEMA_NAME = "seatrial.schema.json"
_HEAD = f"# yaml-language-server: $schema={SCHEMA_NAME}\nversion: 1\n"
_PLAIN_TRIGGERS = """\
triggers:
  pull-request: {event: pull_request}
  nightly: {event: schedule, cron: "0 3 * * *"}
"""
_RECIPE = """\
# To try a served model, uncomment these. A stack with no image runs on this host.
# stacks:
#   current: {image: "lmsysorg/sglang:v0.5.22"}
#   next: {image: "lmsysorg/sglang:v0.5.23"}
# baseline: current
# recipes:
#   qwen:
#     model: Qwen/Qwen3-8B
#     serve: {engine: sglang, tp: 1}  # or vllm, llama.cpp, a command or a url
#     accuracy: [{task: gsm8k, floor: 0.75}]
#     parity: logprobs
#     bench: [{isl: 1024, osl: 1024, concurrency: 4..64}]
"""
_GITHUB = """\
# For `seatrial github workflow`: where runners get Seatrial, and which of them can build images.
# github: {install: ci/seatrial-0.1.0-py3-none-any.whl, build_runner: [self-hosted, builder]}
"""
_PUSH = """\
defaults:
  builds: {push: false}  # for GitHub Actions: set it to true, and put your registry in each tag
"""
_SMOKE_TEST = '''\
"""A first test. Put your own beside it."""

import os
import unittest


class TestPlatform(unittest.TestCase):
    def test_the_platform_is_known(self):
        self.assertIn(os.environ["SEATRIAL_PLATFORM"], ("cpu", "cuda", "rocm"))


if __name__ == "__main__":
    unittest.main()
'''
_SMOKE_PATH = "tests/test_smoke.py"
_OF_OVERLAY = "tests import these packages from the checkout"


@dataclass(frozen=True)
class Starter:
    manifest: str
    # Further files to write, by their paths from the manifest's directory.
    files: dict[str, str]
    summary: str


def propose(root: Path) -> Starter:
    """Return a manifest for the repository: of its registered suites if it has any, and else of its test files."""
    suites = propose_suites(root, collect(root)) if has_registrations(root) else []
    dockerfiles = find_dockerfiles(root)
    if any(suite.skip_reason is None for suite in suites):
        return _from_registrations(root, suites, dockerfiles)
    return _from_test_files(root, find_tests(root), dockerfiles)


def _from_test_files(root: Path, tests: PlainTests, dockerfiles: list[Dockerfile]) -> Starter:
    chosen: dict[Dockerfile, list[str]] = {one: [] for one in dockerfiles[:1]}
    sections = [_HEAD, "".join(_plain_suite(root, tests)), _PLAIN_TRIGGERS]
    if chosen:
        hint = f"# To run the tests in this image, add `stacks: {{built: {{build: {dockerfiles[0].name}}}}}`.\n"
        sections.append(hint + "".join(_builds(root, dockerfiles, chosen, {})))
    files = {} if tests.files or (root / _SMOKE_PATH).exists() else {_SMOKE_PATH: _SMOKE_TEST}
    summary = _summary(1, len(tests.files) or 1, len(chosen))
    if tests.left_out:
        summary += ". Its comments name the test files that were left out"
    return Starter("\n".join([*sections, _RECIPE]), files, summary)


def _plain_suite(root: Path, tests: PlainTests) -> Iterator[str]:
    yield "suites:\n  unit:\n"
    yield _line(2, "files", tests.globs or ["tests/**/test_*.py"], "each file is one check")
    if tests.exclude:
        yield _line(2, "exclude", tests.exclude)
    yield from (f"    # Left out: {path!r}, as {reason}.\n" for path, reason in sorted(tests.left_out.items()))
    yield _line(2, "run_with", tests.run_with)
    if overlay := propose_overlay(root, tests.files):
        yield _line(2, "overlay", overlay, _OF_OVERLAY)
    yield _line(2, "timeout", "20m")


def _from_registrations(root: Path, found: list[ProposedSuite], dockerfiles: list[Dockerfile]) -> Starter:
    suites = [suite for suite in found if suite.skip_reason is None]
    hardware = propose_hardware(suites)
    chosen = propose_builds(dockerfiles, {suite.hardware: suite.vendor for suite in suites if suite.vendor})
    sections = [
        _HEAD,
        _GITHUB,
        "".join(["hardware:\n", *(_line(1, name, entry) for name, entry in hardware.items())]) if hardware else "",
        _PUSH if chosen else "",
        "".join(_builds(root, dockerfiles, chosen, hardware)),
        "".join(_stacks(root, suites, chosen)),
        "".join(_suites(root, found)),
        "".join(_triggers(found, chosen)),
    ]
    files = {test.file for suite in suites for test in suite.enabled}
    return Starter("\n".join(filter(None, sections)), {}, _summary(len(suites), len(files), len(chosen)))


def _summary(suites: int, files: int, builds: int) -> str:
    return f"{counted(suites, 'suite')} of {counted(files, 'test file')}, and {counted(builds, 'build')}"


def _builds(
    root: Path, found: list[Dockerfile], chosen: dict[Dockerfile, list[str]], hardware: dict[str, dict[str, Any]]
) -> Iterator[str]:
    repository = re.sub(r"[^a-z0-9]+", "-", root.resolve().name.lower()).strip("-") or "image"
    if chosen:
        yield "builds:\n"
    for dockerfile, names in chosen.items():
        entry = build_entry(dockerfile, repository, {name: hardware[name].get("arch") for name in names})
        yield f"  {_flow(dockerfile.name)}:\n"
        yield from (_line(2, key, value) for key, value in entry.items())
    yield from (f"# Left out: {one.path!r}.\n" for one in found if one not in chosen)


def _stacks(root: Path, suites: list[ProposedSuite], chosen: dict[Dockerfile, list[str]]) -> Iterator[str]:
    yield "stacks:\n  current:\n"
    yield _line(
        2, "overlay", propose_overlay(root, {test.file for suite in suites for test in suite.tests}), _OF_OVERLAY
    )
    if any(test.dialect == "miles" for suite in suites for test in suite.tests):
        yield _line(2, "env", {"MILES_HARDWARE_PLATFORM": "{platform}"})
    has_gpus = any(suite.vendor for suite in suites)
    if chosen:
        yield "    when:  # to test a published image instead, write {image: NAME}\n"
        yield from (_line(3, name, {"build": one.name}) for one, names in chosen.items() for name in names)
    elif has_gpus:
        yield "    # image: NAME  # without one, the tests run on the host\n"
    if (root / "requirements.txt").is_file() and not all(suite.vendor for suite in suites):
        step = "setup: {deps: pip install pytest -r requirements.txt}"
        yield f"      # host: {{{step}}}\n" if chosen else f"    # {step}\n"


def _names(suites: list[ProposedSuite]) -> list[str]:
    """Return each suite's name in the manifest. One that several backends share gets the backend as a suffix."""
    counts = Counter(suite.registered for suite in suites)
    names = (f"{one.registered}-{_backend(one)}" if counts[one.registered] > 1 else one.registered for one in suites)
    return [re.sub(r"[^\w.-]+", "-", name).lstrip(".") for name in names]


def _backend(suite: ProposedSuite) -> str:
    return PLATFORM_OF[suite.vendor] if suite.vendor else suite.backend


def _suites(root: Path, suites: list[ProposedSuite]) -> Iterator[str]:
    yield "suites:  # with `paths: [GLOB]`, a pull request runs a suite only if it changes such a file\n"
    # SGLang's tests expect to start in the directory of its runner.
    has_own_root = (root / "test/registered").is_dir() and (root / "test/run_suite.py").is_file()
    for name, suite in zip(_names(suites), suites, strict=True):
        if suite.skip_reason:
            yield f"  # Left out: {suite.registered!r}, as {suite.skip_reason}.\n"
            continue
        registered = {"suite": suite.registered}
        if suite.vendor is None and name != suite.registered:
            registered["hw"] = suite.backend
        if has_own_root and all(test.file.startswith("test/") for test in suite.tests):
            registered["root"] = "test"
        entry: dict[str, Any] = {"registered": registered if len(registered) > 1 else suite.registered}
        entry["hardware"] = suite.hardware
        if suite.vendor:
            entry["gpus"] = suite.gpus or 1
        elif any(test.dialect == "miles" for test in suite.tests):
            entry["run_with"] = "pytest"
        if suite.shards > 1:
            entry["shards"] = suite.shards
        yield _line(1, name, entry, "check the number of GPUs" if suite.vendor and not suite.gpus else "")


def _triggers(suites: list[ProposedSuite], chosen: dict[Dockerfile, list[str]]) -> Iterator[str]:
    kept = {name: suite for name, suite in zip(_names(suites), suites, strict=True) if suite.skip_reason is None}
    regular = [name for name, suite in kept.items() if not suite.is_periodic]
    has_labels = any(test.labels for suite in kept.values() for test in suite.tests)
    yield "triggers:\n"
    if regular:
        yield "  pull-request:\n    event: pull_request\n"
        yield _line(2, "cadence", "regular", "a test with the label X needs the label run-ci-X" if has_labels else "")
    if regular and has_labels:
        yield _line(2, "with_label", {"nightly": {"cadence": "nightly"}})
    if 0 < len(regular) < len(kept):
        yield from ("    only:\n", *(f"      - {_flow(name)}\n" for name in regular))
    # Only the weekly cadence admits every label.
    for cadence, days in {"nightly": "0-5", "weekly": "6"}.items() if has_labels else [("nightly", "*")]:
        entry: dict[str, Any] = {"event": "schedule", "cron": f"0 3 * * {days}", "cadence": cadence}
        if chosen:
            entry |= {"stack": "current", "builds": [one.name for one in chosen]}
        yield _line(1, cadence, entry)


def _line(depth: int, key: str, value: object, comment: str = "") -> str:
    return f"{'  ' * depth}{_flow(key)}: {_flow(value)}{f'  # {comment}' if comment else ''}\n"


def _flow(value: object) -> str:
    """Return a value as one line of YAML."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1 << 20, allow_unicode=True)[1:-2]
