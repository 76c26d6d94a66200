"""Recognise the lines in which scripts and test runners state a result, by their shape and not by their wording."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from seatrial.triage.lines import LEAD
from seatrial.triage.rules import Rule
from seatrial.triage.scores import compared_score, kind_of_metric, kind_of_value

_BAD_WORDS = ("REGRESS", "INCORRECT", "MISMATCH", "CRASH", "COMPILE_ERROR", "RUNTIME_ERROR")
# Only a line with one of these is tried. Common words, such as a bare "failed", would slow the reading of other lines.
# They are looked for in a line without its digits.
RESULT_MARKS = tuple(
    mark.encode()
    for mark in (
        "FAIL", "est failed", "est  failed", "ests failed", "heck failed", "enchmark failed", "alidation failed",
        "uite failed", "valuation failed",
        ": failed\n", ": Failed\n", ": / ", " / passed", "xit code", "xit Code", "xit status", "eturn code",
        "ailed with code",
        "ccuracy", "hreshold", "equired:", "the required", "is below", "below the", "exceeds the", "core .", "core: .",
        "too low", "too high", "egression", "dropped by", "expected >", "at least .", "pass mark", "✗", "✘",
        "✖", "(exit )", " rc=", "exit=", "EXIT_CODE=", *_BAD_WORDS,
    )
)  # fmt: skip
# A line with only these can be no failure, so it matters only after a clue.
PASS_MARKS = (b"PASS", b" passed", b"uccessfully", b"erver ready", b"Downloaded newer")
_LONGEST = 600

_CAPITALS = re.compile(r"""(?<![\w./="'-])(?:(?P<failed>FAIL(?:ED|URE(?=:))?)|PASS(?:ED)?)(?![\w/="'-]|\.\w)""")
# A count of none, a build tool's step, and a legend.
_NO_RESULT = re.compile(r"(?<![\w.] )\b0 FAIL|FAIL(?:ED)?\W+0(?![.\w])|^FAILED: |PASS(?:ED)?(?:\W+| or )FAIL")
_WORK = r"(?:tests?|checks?|benchmarks?|suites?|validation|eval(?:uation)?|job)"
_MARKED_FAILURE = re.compile(
    rf"(?:[❌✗✘✖]|===|\bERROR:).*\b{_WORK}(?: \S+)? failed\b|[✗✘✖] .+ failed(?: \(.*\))?\.?$", re.IGNORECASE
)
_FIELD = re.compile(
    rf"{LEAD}(?:\w+ )?(?:result|status|verdict|outcome)(?:: +|=)(?:(?P<failed>failed|fail$)|passed)\b", re.I
)
# A harness's own word for a bad result, as a tag or as the value of a field.
_TAGGED = re.compile(rf"\[REGRESSION\]|(?:\b(?i:status|verdict)|^RESULT)(?:: +|=)(?:{'|'.join(_BAD_WORDS)})")
_EXIT = re.compile(
    rf"(?:(?:{LEAD}|\bfailed\b.*|\breturned )(?:exit|return) (?:code|status)[:= ]+|\bfailed \(exit "
    r"|\b(?:command|process|script|step|job|stage) failed with code "
    r"|(?<!watchdog )(?:\brc|\bexit|exit_code)=)"
    r"(?P<code>-?[1-9]\d*)(?![\w.]\w)",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"\b(?:summary|overall|total|results?)\W+(\d+)/([1-9]\d*) (?:\w+ )?passed", re.IGNORECASE)
_WORK_PASSED = re.compile(rf"(?:\b{_WORK}|[✓✔✅].*) passed\b")
_FETCHED = re.compile(r"successfully (?:pull|download|fetch|clon|obtain|resolv|install)ed|downloaded newer")
# Later lines have the last word on one of several tries, and on a test that its runner is still going to report.
_ONE_OF_MANY = re.compile(r"\b(?:trial|attempt|try|run|round) #?\d|retr(?:y|ying)\b|\.py::|\.\.\. ", re.IGNORECASE)
_TIMED_OUT = re.compile(r"\btime(?:d )?out\b(?![=:] ?\d)", re.IGNORECASE)

_FAILED = Rule(id="failed", role="failed")
_SCORES = {kind: Rule(id="missed-score", kind=kind) for kind in ("accuracy", "performance")}
_KILLED = Rule(
    id="killed-step",
    role="failed",
    kind="host-oom",
    advice="Exit code 137 is SIGKILL, from the kernel's OOM killer or from another job's clean-up. Check dmesg.",
)
_OUT_OF_TIME = Rule(id="step-timed-out", role="fallout", kind="hang")
_BY_EXIT_CODE = {"137": _KILLED, "124": _OUT_OF_TIME, "139": Rule(id="step-crashed", role="fallout", kind="gpu-fault")}


class Result(NamedTuple):
    outcome: Literal["failed", "passed", "job-failed", "job-passed", "fetched"]
    reason: Rule = _FAILED  # what the line itself says about a failure
    provisional: bool = False


@lru_cache(maxsize=256)
def result_in(text: str) -> Result | None:
    if len(text) > _LONGEST or text.startswith("# "):
        return None
    if "passed" in text and (total := _TOTAL.search(text)):
        return Result("job-passed" if total[1] == total[2] else "job-failed")
    # Looking for a word first is many times as fast as a pattern that has no fixed start.
    lowered = text.lower()
    word = (_CAPITALS.search(text) or _FIELD.match(text)) if "fail" in lowered or "pass" in lowered else None
    if word and _NO_RESULT.search(text):
        word = None
    if word and not word["failed"]:
        return Result("passed", provisional=_is_one_of_many(text))
    score = compared_score(text)
    if score and score.missed:
        # Servers also compare their speed with limits, and go on.
        is_final = word or (score.stated and score.kind == "accuracy")
        return Result("failed", _SCORES[score.kind], _is_one_of_many(text) or not is_final)
    exit_code = _EXIT.search(text) if any(mark in lowered for mark in ("exit", " code", "eturn ", "rc=")) else None
    if word or exit_code or ("ailed" in text and _MARKED_FAILURE.search(text)) or _is_tagged(text):
        return Result("failed", _reason(text, exit_code["code"] if exit_code else ""), _is_one_of_many(text))
    if score or "server ready" in lowered or "started successfully" in lowered or _says_passed(lowered):
        return Result("passed", provisional=_is_one_of_many(text))
    return Result("fetched") if _FETCHED.search(lowered) else None


def _is_tagged(text: str) -> bool:
    return any(word in text for word in _BAD_WORDS) and bool(_TAGGED.search(text))


def _says_passed(lowered: str) -> bool:
    return " passed" in lowered and bool(_WORK_PASSED.search(lowered))


def _is_one_of_many(text: str) -> bool:
    return bool(_ONE_OF_MANY.search(text))


def _reason(text: str, exit_code: str) -> Rule:
    if exit_code in _BY_EXIT_CODE:
        return _BY_EXIT_CODE[exit_code]
    if kind := kind_of_value(text):
        return _SCORES[kind]
    if "INCORRECT" in text or "REGRESS" in text:
        return _SCORES["accuracy" if "INCORRECT" in text else kind_of_metric(text) or "performance"]
    return _OUT_OF_TIME if _TIMED_OUT.search(text) and ".py::" not in text else _FAILED
