"""The rules that turn evidence into blame, for Seatrial's own runs and for other workflows alike."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, SCORE_KINDS, Cause
from seatrial.core.records.inventory import Difference
from seatrial.core.records.report import Blame

# These never happen by chance, so one pass before and one failure after are enough to blame the change.
DETERMINISTIC_KINDS = frozenset({"bad-config", "dependency", "kernel-build", "model-load"})
# These happen to unchanged code too.
NOISY_KINDS = SCORE_KINDS | {"hang", "collective", "host-oom"}
# History alone blames the change when the failures would otherwise be this unlikely.
_UNLIKELY = 0.01
_MAX_SHOWN = 3

# In order of weight: the candidate tried again, the baseline, earlier runs, and the lines that the change touches.
EvidenceSource = Literal["rerun", "baseline", "history", "diff"]


@dataclass(frozen=True)
class BlameEvidence:
    """What one source says about one failure."""

    source: EvidenceSource
    blame: Blame
    text: str
    # From history, with the blame `change`: the chance of this failure if nothing had changed.
    chance: float = 0.0
    # It shows that a fault which looks like the infrastructure's comes from the stack.
    overrules_kind: bool = False


def assign_blame(cause: Cause, failures: Sequence[Sequence[BlameEvidence]]) -> list[Blame]:
    """Return the blame for each of several failures with one signature, given the evidence about each.

    No failure is excused by another's evidence. Only chance is shared: together they may be too unlikely.
    """
    passed_before = (
        one for evidence in failures for one in evidence if (one.source, one.blame) == ("history", "change")
    )
    is_unlikely = math.prod(one.chance for one in passed_before) <= _UNLIKELY
    return [_weigh(cause, evidence, is_unlikely) for evidence in failures]


def _weigh(cause: Cause, evidence: Sequence[BlameEvidence], is_unlikely: bool) -> Blame:
    if cause.kind in INFRASTRUCTURE_KINDS and not any(one.overrules_kind for one in evidence):
        return "infrastructure"
    rerun, baseline, history, diff = (
        next((one.blame for one in evidence if one.source == source), None)
        for source in ("rerun", "baseline", "history", "diff")
    )
    if rerun == "flaky":
        return "flaky"
    # The baseline says little of a failure that is known to come and go, unless reruns all failed.
    if baseline in ("change", "already-failing") and history == "flaky" and rerun != "change":
        return "flaky"
    if baseline:
        return baseline
    if history == "already-failing":
        return history
    if history == "flaky":
        return "unknown" if diff == "change" else history
    return "change" if diff == "change" or (history == "change" and is_unlikely) else "unknown"


def evidence_lines(blame: Blame, evidence: Sequence[BlameEvidence]) -> list[str]:
    """Return a few texts from each source. Those that bear out the blame come first."""
    lines: list[str] = []
    for source in ("baseline", "rerun", "history", "diff"):
        own = sorted((one for one in evidence if one.source == source), key=lambda one: one.blame != blame)
        lines += list(dict.fromkeys(one.text for one in own))[:_MAX_SHOWN]
    return lines


def is_vague(cause: Cause) -> bool:
    """Return whether quite different failures may share this signature."""
    is_guessed = not (cause.rule or cause.frames or re.search(r"Error|Exception", cause.text))
    return cause.line is None or is_guessed or cause.kind in SCORE_KINDS


def suspect_of(cause: Cause, changed: list[Difference]) -> tuple[Difference, str] | None:
    """Return the changed package that a fault lies in, names or passed through, and the reason to suspect it."""
    by_module = {name: change for change in changed for name in (*change.imports, change.name.replace("-", "_"))}
    if cause.package in by_module:
        return by_module[cause.package], f"the fault is in {cause.package}"
    for module in re.findall(r"\w+", cause.text) if cause.kind == "dependency" else ():
        if module in by_module:
            return by_module[module], f"the error names {module}"
    for frame in reversed(cause.frames):
        if module := next((part for part in reversed(frame.split(":")[0].split("/")[:-1]) if part in by_module), None):
            return by_module[module], f"the fault was reached through {module}"
    return None
