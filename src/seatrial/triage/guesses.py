"""Guess the cause from the wording of the lines before a failure, where no rule knows it."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import takewhile
from typing import Literal

from seatrial.triage.lines import LEAD, Line, parse
from seatrial.triage.reading import Window
from seatrial.triage.tracebacks import HEADER, Excerpt, is_exception

_REACH = 120
_BURST_GAP = 2
_LAST_WORDS, _ALARM, _ANNOUNCED_ERROR = 1, 2, 3
_ANNOUNCED = re.compile(
    r"\s*(?:\[[^\]]{1,40}\] ?)*(?:[\w./-]+(?::\d+)*: ){0,2}[\[#]*"
    r"(?i:error|fatal(?: error)?|critical|panic|fail(?:ed|ure)?)"
    r"(?:[:\]!]|\[\w+\]:| - )|\s*(?:ERROR|FATAL|FAIL(?:ED)?|E:|not ok|[✗✘✖❌])\s|\W*\w+ FATAL "
)
# A script's own report of why it gives up. Loggers pad their level with more spaces, or with none.
_DECLARED = re.compile(rf"{LEAD}(?:ERROR|Error|FATAL|Fatal|CRITICAL): \S|.{{1,60}}   ERROR: \S")
_NO_CHECKOUT = "not a git|detected dubious"
# Healthy jobs ask git for their version outside a checkout, have Slurm stop their own servers, and log in many forms.
_ROUTINE = re.compile(
    rf"fatal: (?:{_NO_CHECKOUT})|git root error|srun: error: \S+ tasks? \S+ (?:Killed|Terminated)$"
    r"|.{0,60}\b(?:INFO|Info|WARNING|DEBUG)\b"
)
# These end a script unless it begins another step: a cross, a farewell, or a command's report of a system error.
_GIVES_UP = re.compile(
    rf"{LEAD}[✗✘✖❌] *\w|fatal: (?!{_NO_CHECKOUT})"
    r"|(?!(?i:.*\b(?:done|completed|finished|drained)\W+exit))"
    r".*[.,;:!-] (?i:exiting|aborting|giving up)(?: the \w+)?[.!]*$"
    r"|Aborting\.?$|[a-z][\w-]+: (?:cannot|can't|failed to) (?!remove|access|stat)\w+ .*: [A-Z][a-z -]+$"
)
# A few words that end in `failed.`, or in `error:` or `failed:` before the reason.
_LAST_ERROR = re.compile(
    rf"(?i){LEAD}(?:(?:\S+ ){{0,4}}(?:error|fatal|failed(?= to|:))\b[^:]{{0,60}}: +[^\d\s]"
    r"|(?:[a-z]+ ){1,4}failed[.!]$)"
)
_ENDING = re.compile(
    rf"(?:real|user|sys)\t\d|(?:See|Try|Run) .*--help|\s+warnings\.warn|\S+\(\S*\+0x\w+\) ?\[0x|\W*$"
    rf"|{LEAD}(?i:clean(?:ing)?[ -]?up|terminating|stopping|releasing|.*shutdown|end time|job (?:end|finish))"
    r"|srun: Job step aborted"
)
_REPORTING = r"(?i:.*(?:post-?process|notification|\bupload|\bplots?\b))"
STEP = re.compile(rf"{LEAD}(?:Starting|Launching|Running|Executing|Waiting for) (?!{_REPORTING})")
_WINDS_DOWN = re.compile(r"Waiting|(?i: (?:shut ?down|clean[ -]?up|tear ?down|atexit)\b(?![/.]\w| tests?\b))")
_SIDE_STEP = re.compile(rf"{LEAD}(?:Starting|Running|Sending|Generating) {_REPORTING}")
_NOTIFYING = re.compile(rf"{LEAD}Sending (?:\S+ ){{0,2}}(?:notification|alert)")
_NOTIFIER = re.compile(r"(?:^|/)(?!test_)\w*(?:notif|slack|teams|alert)\w*\.py$")
_HEADING = re.compile(r"(?:\berrors|details|logs?)\b.*:$|^[-=]{3,} [\w ]+ [-=]{3,}$", re.IGNORECASE)
_ALARMING = re.compile(
    r"(?-i:[A-Z]_FAILED\b)"
    r"|(?<![\w/.=-])(?:errors?|fail(?:s|ed|ure)?|fatal|panic(?:ked)?|abort(?:ed|ing)|cannot|can't|could ?n[o']t"
    r"|unable to|denied|refused|invalid|illegal|corrupt(?:ed)?|mismatch|not found|no such"
    r"|unsupported|unexpected|exceeded|timed out|crash(?:ed)?|giving up)(?![\w/=-])",
    re.IGNORECASE,
)
_NEGATIVE = re.compile(
    r"\b(?:not?|never|none|nothing|missing|must|needs?|requires?|required|expected|should|wrong|bad|broken?|too \w+"
    r"|below|above|differs?|unknown|unset|empty|lost|died|only|instead|disagrees?|regress\w+|diverged?|nan)\b|n't\b|!=",
    re.IGNORECASE,
)
_FAILURE = re.compile(r"\b(?:failed|giving up|gave up)\b", re.IGNORECASE)
_WORKING = re.compile(r"\b(?:succe\w+|completed|finished|ready|healthy|recovered|started|loaded|200)\b", re.IGNORECASE)
_RECOVERED = re.compile(r"\b(?:ready|healthy|recovered|reconnected|succeeded)\b", re.IGNORECASE)
_ANSWERED = re.compile(r'HTTP/[\d.]+" [24]\d\d')
_PROSE = re.compile(r"[A-Za-z]\S* \S+ \S")
_SUCCESS = re.compile(
    r"^\W*(?:done|ok|pass(?:ed)?|success|finished)\b|\b(?:tests?|checks?|cases) (?:passed|ok)\b|\ball good\b"
    r"|(?:completed|finished) successfully|^Successfully (?:installed|built)|(?:^|[,:] )0 (?:failed|errors)\b",
    re.IGNORECASE,
)
_REASSURING = re.compile(
    r"(?:(?<![\w.=])(?<!task |rank |node |step )(?<!worker )(?<!GPU )0|\bno|\bzero|\bwithout) (?:\w+ )?"
    r"(?:errors?|fail\w+|problems?|issues?|mismatch\w*|regressions?)\b"
    r"|\b(?:errors?|fail\w+|invalid|mismatch\w*)(?: \w+)?\W*[:=]?\s+(?:0(?:\.0+)?|none|false)(?![.\w])"
    r"|(?:as|may be) expected|\.\.\. (?:ok|skipped)|\bPASSED\b|\bXFAIL\b|\bSKIPPED\b|ignor(?:ed|ing)|retrying"
    r"|is disabled|: +not set$|\.{8} ",
    re.IGNORECASE,
)
_WORK = re.compile(rb"\b(?:steps?|iter(?:ation)?|epoch|loss)\W{1,3}\d|\d ?(?:it/s|s/it)", re.IGNORECASE)
_WAITING = re.compile(rb"\b(?:wait(?:ing)?|retry(?:ing)?|attempt|polling|not (?:yet )?ready)\b", re.IGNORECASE)
_ITEM_FAILED = re.compile(rb"\bERROR\b.*\b[Ff]ailed\b")
_LINES_OF_WORK, _NEAR, _STORM = 3, 12, 10
_SUBJECT = re.compile(r"(?<![A-Za-z])[a-z][A-Za-z]{5,}(?![A-Za-z])(?<!ing)(?<!ed)")
_DUMP = re.compile(r"^Dumping |^(?!.*(?i:error=|fail))(?:[^=]*\w=){10}")
_FALLS_BACK = re.compile(
    r"\b(?:falling back|fall(?:s|ing)? ?back (?:to|on)|retrying with|continuing with|using .+ instead)|^Retrying in",
    re.I,
)
# Names of types, settings and tests, counts of none, and the handler of a signal.
_NAME = re.compile(
    r"(?<!\w)(?:\w++(?<=\w_t)|(?<!\S)(?:-[DW]\S+|[A-Z_]{4,}=[\w.,-]+(?!\S)|test_\w+)"
    r"|(?i:(?:no|zero|without) (?:\w+ )?(?:errors|segmentation faults?)\b|\w++ errors?\W+(?:0$|no error|\w*success)"
    r"|SIG[A-Z]+ handler|handlers? for SIG.*))"
)
# Advice, a step that is only beginning, an empty row of a report, a commit's subject, and text to or from a model.
_NO_STATEMENT = re.compile(
    rf"{LEAD}(?:(?:if|in case|to (?:avoid|prevent)|tip)\b|building \w+ object [^:]*$"
    r"|(?:checking|scanning|looking|searching) (?:\S+ )?for [^:]*$"
    r"""|[\w ]+  : (?:0|N/A|No)$|commit [0-9a-f]{7}|(?:prompt|generated text|question|role)"?: ['"])""",
    re.IGNORECASE,
)


# Whether a rule or a passing log explains a line. A cause is never looked for before a sign of health, or before a
# line which says that the tests have passed ("finished").
Recognition = Literal["known", "unknown", "stopping", "healthy", "finished"]


class Certainty(Enum):
    UNKNOWN = auto()  # only an error that a script declared, or one that nothing but the end follows, counts
    EXCUSED = auto()  # the failure looks like infrastructure, so only an error declared in the same step counts
    FAILED = auto()
    EXIT_HERE = auto()  # the next line gives an exit code, so even a plain last line is the best clue


def statement_in(text: str) -> str:
    """What a message says has happened. A fault that it only names, supposes or quotes is left out."""
    return "" if _NO_STATEMENT.match(text) else _NAME.sub("_", text)


def falls_back(excerpt: Excerpt) -> bool:
    """Whether the next line, or a near one on the same subject, announces another way."""
    reach = _NEAR if re.search(b"back|retrying", b"".join(excerpt.raw_after(_NEAR))) else 1
    later = takewhile(lambda text: HEADER not in text, (line.text for line in excerpt.after(reach)))
    words = _SUBJECT.findall(excerpt.line.text[:60])
    return any(_FALLS_BACK.search(text) and (not n or any(w in text for w in words)) for n, text in enumerate(later))


def starts_work(lines: Iterable[Line]) -> bool:
    """Whether one of the lines begins a step that is neither a wait nor a part of stopping."""
    return any(STEP.match(line.text) and not _WINDS_DOWN.search(line.text) for line in lines)


def starts_another_step(excerpt: Excerpt) -> bool:
    """Whether the script went on after this line. A step that tidies up shows that too."""
    return any(STEP.match(line.text) and "Waiting" not in line.text for line in excerpt.after(_NEAR))


def _counts_work(raw: bytes) -> bool:
    # Looking for a word first is many times as fast as the pattern.
    may_count = any(map(raw.lower().__contains__, (b"step", b"iter", b"epoch", b"loss", b"it/s", b"s/it")))
    return may_count and bool(_WORK.search(raw)) and not _WAITING.search(raw)


def works_on(excerpt: Excerpt, lines: int) -> bool:
    """Whether steps of work are counted again and again in so many lines after this one."""
    return sum(map(_counts_work, excerpt.raw_after(lines))) > 1


def is_declared(excerpt: Excerpt) -> bool:
    """Whether a script declares an error in this line."""
    line = excerpt.line
    return bool(_DECLARED.match(line.text)) and _severity(line, last=False, certainty=Certainty.UNKNOWN) > 0


def goes_on(excerpt: Excerpt) -> bool:
    return falls_back(excerpt) or works_on(excerpt, _REACH)


def is_in_notification(excerpt: Excerpt, *, raised: bool) -> bool:
    """Whether the script that raised an exception, or the step that printed a message, only sends a notification."""
    if raised:
        return any(_NOTIFIER.search(frame.file) for frame in excerpt.frames[:1])
    in_step = takewhile(lambda line: not (STEP.match(line.text) or "===" in line.text), excerpt.before(_NEAR))
    return any(_NOTIFYING.match(line.text) for line in in_step)


def was_working(excerpt: Excerpt) -> bool:
    return any(_WORK.search(line.text.encode()) for line in excerpt.before(5))


def ends_well(window: Window) -> bool:
    """Whether the last line reports the success of something other than tidying up."""
    last = next(filter(None, (parse(raw).text for raw in reversed(window.lines))), "")
    is_calm = not _ALARMING.search(last) or _REASSURING.search(last)
    return bool(is_calm and _SUCCESS.search(last)) and "clean" not in last.lower()


def ends_waiting(window: Window) -> bool:
    return sum(bool(_WAITING.search(raw)) for raw in window.lines[-10:]) >= _LINES_OF_WORK


def latest_work(window: Window, after: int) -> int | None:
    """The number of the last new line that counts a step of work, if a few such lines follow the line `after`."""
    start = max(window.start, bisect_right(window.numbers, after))
    shapes = window.shapes[start : window.stop]
    last_of_shape = dict(zip(shapes, range(start, window.stop), strict=True))
    lines = {index: window.lines[index] for index in last_of_shape.values()}
    work = [index for index, raw in lines.items() if _counts_work(raw)]
    repeats = Counter(shapes)
    enough = sum(repeats[window.shapes[index]] for index in work) >= _LINES_OF_WORK
    return window.numbers[max(work)] if enough else None


def locate(window: Window, end: int, certainty: Certainty, recognise: Callable[[Line], Recognition]) -> int | None:
    """The index of the line before `end` that looks most like the cause."""
    lines: dict[int, Line] = {}  # nearest first
    severity: dict[int, int] = {}
    recognition = None
    stopped_at = end
    for index in range(end - 1, max(-1, end - 1 - _REACH), -1):
        line = parse(window.lines[index])
        if not line.text.strip():
            continue
        if (recognition := recognise(line)) in ("healthy", "finished"):
            break
        if (recognition == "stopping" or _SIDE_STEP.match(line.text)) and not starts_work(lines.values()):
            stopped_at = index
        level = _severity(line, last=not lines, certainty=certainty) if recognition == "unknown" else 0
        if level and not _is_part_of_traceback(Excerpt(window.lines, index, line)):
            severity[index] = level
        lines[index] = line

    steps = [index for index, line in lines.items() if STEP.match(line.text)]
    declared = [index for index in severity if _DECLARED.match(lines[index].text)]
    # A script that began another step had got over its earlier complaints.
    in_step = {index: level for index, level in severity.items() if index >= max(steps, default=0)}
    if certainty is Certainty.EXCUSED:
        return min((index for index in declared if index in in_step), default=None)
    if certainty is Certainty.UNKNOWN:
        if recognition == "finished":
            # Once the tests have passed, an error outside a new step comes from reporting them.
            declared = [index for index in declared if index > min(steps, default=end)]
        if (storm := _storm_of_failures(window, severity, stopped_at)) is not None:
            return storm
        last = _last_words(lines)
        if last in in_step and last < stopped_at and _LAST_ERROR.match(lines[last].text):
            in_step[last] = _ANNOUNCED_ERROR
        elif in_step.get(max(lines, default=end)) != _ANNOUNCED_ERROR:
            hints_count = not declared and (recognition != "finished" or bool(steps))
            in_step = {
                index: _ANNOUNCED_ERROR
                for index in in_step
                if index < stopped_at
                and (_gave_up(index, lines) or (hints_count and _GIVES_UP.match(lines[index].text)))
            }
    if declared and _ANNOUNCED_ERROR not in in_step.values():
        return min(declared)
    if not in_step and certainty is Certainty.UNKNOWN and recognition != "finished":
        in_step = _never_got_over(window, lines, {index: severity[index] for index in severity if index < stopped_at})
    return _start_of_last_burst(in_step) if in_step else None


def _never_got_over(window: Window, lines: dict[int, Line], severity: dict[int, int]) -> dict[int, int]:
    """The errors and alarming last words that neither steps of work nor a recovery follow."""
    work = [index for index in lines if _counts_work(window.lines[index])][_LINES_OF_WORK:]
    start = max([-1, *work, *(index for index, line in lines.items() if _is_recovery(line))])
    last = _last_words(lines)
    errors = (index for index, level in severity.items() if level == _ANNOUNCED_ERROR or index == last)
    alarming = (index for index in errors if index > start and _ALARMING.search(lines[index].text))
    return {index: _ANNOUNCED_ERROR for index in alarming if not _ROUTINE.match(lines[index].text)}


def _is_recovery(line: Line) -> bool:
    says_so = _RECOVERED.search(line.text) and not _NEGATIVE.search(line.text)
    return not line.loud and bool(says_so or _ANSWERED.search(line.text))


def _storm_of_failures(window: Window, indexes: Iterable[int], end: int) -> int | None:
    """The first of many like lines in which a logger reports that a piece of work failed, as every request may."""
    failures = [index for index in indexes if index < end and _ITEM_FAILED.search(window.lines[index])]
    for shape, count in Counter(window.shapes[index] for index in failures).most_common(1):
        if count >= _STORM:
            return min(index for index in failures if window.shapes[index] == shape)
    return None


def _last_words(lines: dict[int, Line]) -> int | None:
    """The index of the last line, not counting a usage text and what any ending prints."""
    usage = next((index for index, line in lines.items() if line.text.lower().startswith("usage:")), None)
    own = [index for index, line in lines.items() if not _ENDING.match(line.text) and "arning" not in line.text[:40]]
    if usage is not None and own and " error: " not in lines[own[0]].text:
        own = [index for index in own if index < usage]
    return max(own, default=None)


def _is_part_of_traceback(excerpt: Excerpt) -> bool:
    """Whether the line is quoted source, marks a place in it, or only announces the traceback after it."""
    text = excerpt.line.text
    is_announcement = text.endswith(".") and any(HEADER in line.text for line in excerpt.after(1))
    return excerpt.is_code or HEADER in text or not text.strip(" ^~") or is_announcement


def _gave_up(index: int, lines: dict[int, Line]) -> bool:
    """Whether a service logged a failure as an error, and then logged no success before it stopped."""
    later = [line for number, line in lines.items() if number > index]
    failed = lines[index].loud and bool(_FAILURE.search(lines[index].text))
    return failed and all((line.quiet or line.loud) and not _WORKING.search(line.text) for line in later)


def _severity(line: Line, *, last: bool, certainty: Certainty) -> int:
    # Exceptions have been weighed already, and some were found harmless.
    if line.quiet or is_exception(line.text) or any(p.search(line.text) for p in (_REASSURING, _HEADING, _DUMP)):
        return 0
    if line.loud or _ANNOUNCED.match(line.text) or _GIVES_UP.match(line.text):
        return _ANNOUNCED_ERROR
    if _ALARMING.search(line.text):
        return _ALARM
    # `sys.exit("message")` prints its message and nothing else.
    if last and not line.text.startswith(" ") and _NEGATIVE.search(line.text):
        return _ALARM
    is_prose = _PROSE.match(line.text) and not STEP.match(line.text)
    return _LAST_WORDS if last and certainty is Certainty.EXIT_HERE and is_prose else 0


def _start_of_last_burst(severity: dict[int, int]) -> int:
    """The first line of the last run of errors, since one error sets off others."""
    last = max(severity)
    worst = max(level for index, level in severity.items() if last - index <= 15)
    indexes = sorted((index for index, level in severity.items() if level == worst), reverse=True)
    first = indexes[0]
    for index in indexes[1:]:
        if first - index > _BURST_GAP:
            break
        first = index
    return first
