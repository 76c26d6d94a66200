"""Read a log once, and pass the lines that matter to the set of clues."""

import re
from collections.abc import Container, Iterable
from itertools import compress

from seatrial.triage import guesses, tracebacks
from seatrial.triage.clues import Clue, ClueSet
from seatrial.triage.guesses import STEP, Certainty, Recognition, ends_waiting, ends_well, latest_work, locate
from seatrial.triage.lines import LEAD, Line, parse
from seatrial.triage.phrases import LONG_SHAPE, phrase_finder
from seatrial.triage.reading import Window, windows
from seatrial.triage.results import Result, result_in
from seatrial.triage.rules import CAUSAL_ROLES, FAILURE_ROLES, Role, Rule
from seatrial.triage.signatures import stable_text
from seatrial.triage.tracebacks import Excerpt, in_product, is_assertion

_SIGNS_OF_HEALTH = ("ready", "passed", "job-passed", "progress", "stopping", "quoting")
_CONTAINER_DIED = Rule(id="container-died", role="symptom")
_REPEATS_READ = 6
_ALWAYS_PROGRESS, _ALWAYS_VERDICT = -1, -2
_MAX_REMEMBERED = 20_000
_MAX_TESTS = 200
_TOLERATED = re.compile(
    r"Exception ignored|(?i:ignor(?:ed|ing)\b|non-?fatal|continuing|falling back|will retry|retrying|\boptional\b)"
    r"|--- Logging error|^Exception in thread .*(?i:usage|telemetry)"
)
_SIGNALLED = re.compile(r"SIGQUIT|sigquit|code -(?:15|9)\b|exitcode=(?:15|9)\b|Killed")
_KILL = re.compile(r"Killed|SIGKILL|code:? -9\b|exitcode=9\b")
_CLEAN_UP = re.compile(
    rf"{LEAD}(?:(?:Force[ -])?(?:Shutting down|Stopping|Killing|Terminating|Clean(?:ing)?[ -]?up|Tearing down)"
    r"|p?kill\b|kill_)",
    re.IGNORECASE,
)
_LINES_OF_CLEAN_UP = 12
_TESTS_PASSED = re.compile(r"\b[Tt]ests? PASSED\b")
_EXIT = re.compile(r"exit(?:ed with)? (?:code|status)|^make: ")
# These pass on another process's error, which is the best clue only if that process's own report is missing.
_PASSED_ON = re.compile(r"graph failed: |Worker failed with error")
_PANIC = re.compile(r"' (?:\(\d+\) )?panicked at \S+:$")
_IN_REQUEST = re.compile(r"Exception in ASGI application|Error (?:in|handling) .*(?:request|completion)")
_DROPS_WORK = re.compile(r"(?i)\bfailed\b.*\b(?:skipp(?:ing|ed)|giving up|moving on)\b")
_FATAL = re.compile(
    r"(?i)hit an exception|failed to start|fatal error|^Process \S+:$|^Error executing job|\b(?-i:FAILED)\b.*:$"
)


class Scan:
    def __init__(self, rules: tuple[Rule, ...], familiar: Container[str] = ()) -> None:
        self._clues = ClueSet()
        self.headings: list[tuple[int, str]] = []
        self.test_ids: list[tuple[int, str]] = []
        self.phrases = phrase_finder(rules)
        self._familiar = familiar
        self._reads: dict[int, int] = {}
        self._traceback_ends: set[int] = set()
        self._tolerating = self._has_declared = False
        self._chain_start = 0  # the line of the latest exception that is not chained to another

    def run(self, blocks: Iterable[bytes], *, failed: bool) -> list[Clue]:
        for window in windows(blocks):
            self._scan(window)
        if window.lines:
            self._clues.end(window.numbers[-2], well=not failed and ends_well(window), waiting=ends_waiting(window))
            if not any(clue.weight and clue.role in ("symptom", "failed") for clue in self._clues.all):
                self._look_back(window, len(window.lines), Certainty.FAILED if failed else Certainty.UNKNOWN)
        return self._clues.candidates(failed=failed)

    def _scan(self, window: Window) -> None:
        if window.last or len(self._reads) > _MAX_REMEMBERED:
            self._reads.clear()
        shapes = window.shapes[window.start : window.stop]
        keys = self._keys_to_read(set(shapes))
        for index in compress(range(window.start, window.stop), map(keys.__contains__, shapes) if keys else ()):
            shape = window.shapes[index]
            key = keys[shape]
            if key is None:
                if self._clues.has_news:
                    self._read(window, index)
            elif (reads := self._reads.get(key, 0)) == _ALWAYS_PROGRESS:
                self._clues.progress()
            elif reads == _ALWAYS_VERDICT:
                if not self._clues.decided:
                    self._read(window, index)
            elif reads < _REPEATS_READ or (window.last and len(shape) < LONG_SHAPE):
                self._reads[key] = _after_reading(reads, self._read(window, index))
        if (message := self._clues.awaits_work) and (work := latest_work(window, message)):
            self._clues.worked(work)
        self._traceback_ends = {number for number in self._traceback_ends if number >= window.numbers[window.stop]}

    def _keys_to_read(self, shapes: set[bytes]) -> dict[bytes, int | None]:
        """The shapes that could change the clues, with their keys. A shape that can only be a pass has None."""
        marked = self.phrases.worth_reading(shapes)
        keys = {shape: key for shape, key in marked.items() if self._reads.get(key, 0) < _REPEATS_READ}
        # Progress and passes matter only after a clue, and most of a long log has none.
        may_add_clue = any(self._reads.get(key) != _ALWAYS_PROGRESS for key in keys.values())
        passes = self.phrases.passes(shapes.difference(marked)) if may_add_clue or self._clues.has_news else ()
        return dict.fromkeys(passes) | keys if may_add_clue or passes or self._clues.awaits_progress else {}

    def _read(self, window: Window, index: int, *, ends_traceback: bool = False) -> Role | None:
        if (number := window.numbers[index]) in self._traceback_ends:
            return None
        if b"Traceback (" in window.lines[index]:
            tracebacks.strip_margin(window.lines, index)
        since_stop = self._clues.lines_since_stop(number)
        if since_stop and guesses.starts_work(map(parse, window.lines[max(0, index - since_stop + 1) : index])):
            self._clues.resumed()
        line = parse(window.lines[index])
        excerpt = Excerpt(window.lines, index, line)
        if line.text.startswith("Ran ") and _unittest_passed(excerpt):
            self._clues.healthy("passed", number)
            return "passed"
        if self._read_structure(window, index, line):
            return None
        if _PANIC.search(line.text) and index + 1 < len(window.lines):
            return self._read_panic(window, index + 1)
        raised = ends_traceback or tracebacks.is_exception(line.text)
        if ends_traceback and not excerpt.chained:
            self._chain_start = number
        rule = self._rule_for(line)
        if not raised and (result := _result(line, rule)):
            return None if excerpt.is_code else self._read_result(window, index, excerpt, result)
        rule = _in_context(rule, excerpt, raised=raised)
        if rule is None and (line.quiet or not raised):
            if not self._has_declared and guesses.is_declared(excerpt):
                self._read_declared(number, excerpt)
            return None
        return self._read_event(window, index, excerpt, rule, raised=raised)

    def _read_event(
        self, window: Window, index: int, excerpt: Excerpt, rule: Rule | None, *, raised: bool
    ) -> Role | None:
        """Read an exception, or a line that a rule knows."""
        number = window.numbers[index]
        role = rule.general_role if rule else _role_of_unknown(excerpt.line)
        if role == "harmless" or (role != "progress" and not raised and (excerpt.is_code or excerpt.ends_warning)):
            return None
        if role in _SIGNS_OF_HEALTH:
            self._clues.healthy(role, number)
            return role
        if rule and self._is_orderly(number, excerpt, rule, raised=raised):
            return None
        clue = self._clue(number, excerpt, "failed" if role == "job-failed" else role, rule, raised=raised)
        if clue.has_role("kill"):
            # A server that was killed whole logs nothing more.
            clue.fatal = any(later.loud for later in excerpt.after(_LINES_OF_CLEAN_UP))
            if not clue.fatal:
                self._clues.add_kill(clue)
                return role
        self._look_behind(clue, window, index)
        (self._add_exception if raised else self._add_message)(clue)
        if role == "job-failed":
            self._clues.job_failed()
        return role

    def _read_declared(self, number: int, excerpt: Excerpt) -> None:
        """Read the first error that a script declares, which may be far from the end of a log that shows no failure."""
        self._has_declared = True
        if not (guesses.goes_on(excerpt) or self._follows_health(excerpt)):
            self._clues.add_error(self._clue(number, excerpt, None, None))

    def _follows_health(self, excerpt: Excerpt) -> bool:
        return any(self._recognise(line) in ("healthy", "finished") for line in excerpt.before())

    def _read_panic(self, window: Window, index: int) -> Role:
        """Read the message of a Rust panic, which is on the line after its place."""
        number, line = window.numbers[index], parse(window.lines[index])
        self._clues.add(self._clue(number, Excerpt(window.lines, index, line), "cause", self._reason_in(line)))
        return "cause"

    def _read_result(self, window: Window, index: int, excerpt: Excerpt, result: Result) -> Role | None:
        number = window.numbers[index]
        if result.outcome == "fetched":
            self._clues.fetched()
            return None
        if result.outcome == "job-passed":
            self._clues.healthy("job-passed", number)
        elif result.outcome == "passed":
            if result.provisional:
                return None
            self._clues.recovered()
        else:
            clue = self._clue(number, excerpt, result.reason.role, result.reason)
            clue.is_result, clue.provisional, clue.fatal = True, result.provisional, not result.provisional
            if not (result.provisional or clue.aside):
                self._look_behind(clue, window, index)
            self._clues.add(clue)
            if result.outcome == "job-failed":
                self._clues.job_failed()
        return result.outcome

    def _is_orderly(self, number: int, excerpt: Excerpt, rule: Rule, *, raised: bool) -> bool:
        """Whether the line comes of a signal that the job, or the owner of a working server, sent on purpose."""
        stopping = self._clues.is_stopping(number)
        if rule.role == "interrupt" and (stopping or self._clues.has_served):
            return True
        if raised:
            # A server that is being stopped notices that its own workers are gone.
            return rule.general_role == "symptom" and stopping and _is_in_server(excerpt)
        if rule.general_role not in ("symptom", "fallout"):
            return False
        if stopping and _SIGNALLED.search(excerpt.line.text):
            return True
        earlier = excerpt.before(_LINES_OF_CLEAN_UP) if _KILL.search(excerpt.line.text) else ()
        latest = next((line for line in earlier if _CLEAN_UP.match(line.text) or STEP.match(line.text)), None)
        return latest is not None and not STEP.match(latest.text)

    def _look_behind(self, clue: Clue, window: Window, index: int) -> None:
        """Look for the reason of a failure that gives none, or that would be put down to the infrastructure."""
        if clue.role in FAILURE_ROLES and not (clue.lost_peer or clue.ruled_kind):
            at_exit = not clue.is_result and _EXIT.search(clue.excerpt.line.text)
            self._look_back(
                window, index, Certainty.EXIT_HERE if at_exit else Certainty.FAILED, fatal=clue.role == "failed"
            )
        elif (clue.role == "fallout" and clue.is_infrastructure) or (
            clue.role == "failed" and clue.ruled_kind == "host-oom"
        ):
            self._look_back(window, index, Certainty.EXCUSED)
            if clue.has_role("cancel"):
                # A cancellation cuts the log off, so what would be a failure at the end of a log is one here.
                self._look_back(window, index, Certainty.UNKNOWN)

    def _read_structure(self, window: Window, index: int, line: Line) -> bool:
        """Handle a line that opens a traceback or names a failed test. Return True if no rule need be tried on it."""
        number = window.numbers[index]
        if tracebacks.HEADER in line.text and len(line.text) < 300:
            ends = [] if line.quiet else tracebacks.exceptions_below(window.lines, index, line.process)
            for end in ends:
                self._read(window, end, ends_traceback=True)
                self._traceback_ends.add(window.numbers[end])
            if not (ends or line.quiet):
                excerpt = Excerpt(window.lines, index, line)
                cut_off = window.last and not self._clues.is_stopping(number) and excerpt.is_cut_off
                if cut_off or _FATAL.search(line.text):
                    self._clues.add(self._clue(number, excerpt, "symptom", None))
            return True
        if (test_id := tracebacks.failed_test_id(line.text)) and len(self.test_ids) < _MAX_TESTS:
            self.test_ids.append((number, test_id))
        if (heading := tracebacks.test_heading(line.text)) and len(self.headings) < _MAX_TESTS:
            self.headings.append((number, heading))
        if summary := tracebacks.summarised_exception(line.text):
            self._read_summary(number, Excerpt([], 0, line._replace(text=summary)))
        return bool(heading or summary)

    def _read_summary(self, number: int, excerpt: Excerpt) -> None:
        """Read a line of pytest's summary. Its messages are cut short, so they count only without a full report."""
        if not self.headings:
            rule = self._reason_in(excerpt.line, "symptom")
            clue = self._clue(number, excerpt, rule.general_role if rule else "suspect", rule)
            clue.fatal = clue.raised = True
            self._clues.add(clue)

    def _reason_in(self, line: Line, *other_roles: Role) -> Rule | None:
        """The rule for a line that is known to report a failure, if the rule explains it."""
        rule = self._rule_for(line)
        return rule if rule and rule.general_role in (*CAUSAL_ROLES, *other_roles) else None

    def _rule_for(self, line: Line) -> Rule | None:
        for rule in self.phrases.rules_for(line.text):
            muted = line.quiet and not rule.in_warnings and rule.general_role in (*CAUSAL_ROLES, *FAILURE_ROLES)
            if not muted and rule.role != "aside" and self.phrases.holds(rule, line.text):
                return rule
        return None

    def _clue(
        self, number: int, excerpt: Excerpt, role: Role | None, rule: Rule | None, *, raised: bool = False
    ) -> Clue:
        key = stable_text(excerpt.line.text)
        familiar = role != "failed" and key in self._familiar
        clue = Clue(number, excerpt, role, rule, key, raised=raised, familiar=familiar)
        # A report may quote a real fault.
        clue.aside = (clue.is_infrastructure or not clue.ruled_kind) and self._is_aside(excerpt.line)
        if raised or clue.is_infrastructure:
            clue.aside |= guesses.is_in_notification(excerpt, raised=raised)
        if clue.aside:
            # Unless the job did something else, reporting was its work.
            clue.in_shutdown = self._clues.has_served or self._follows_health(excerpt)
        return clue

    def _is_aside(self, line: Line) -> bool:
        return any(rule.role == "aside" and rule.matches(line.text) for rule in self.phrases.rules_for(line.text))

    def _add_message(self, clue: Clue) -> None:
        if clue.is_crash:
            clue.in_shutdown = clue.role != "cause" and self._clues.is_stopping(clue.number)
            clue.fatal = not clue.in_shutdown
        if clue.ruled_kind in ("network", "image"):
            clue.passed_over = guesses.starts_another_step(clue.excerpt)
        elif clue.ruled_kind == "startup-timeout":
            clue.passed_over = guesses.starts_work(clue.excerpt.after(_LINES_OF_CLEAN_UP))
        if clue.fatal or clue.role not in ("cause", "suspect") or not guesses.falls_back(clue.excerpt):
            self._clues.add(clue)

    def _add_exception(self, clue: Clue) -> None:
        excerpt = clue.excerpt
        lead_in = excerpt.lead_in[:2]
        if not excerpt.chained:
            self._tolerating = not excerpt.from_pytest and _is_tolerated(lead_in)
        if self._tolerating:
            return
        clue.uncaught = excerpt.is_uncaught
        if excerpt.chained:
            self._clues.add_chained(clue, self._chain_start)
            return
        failed_check = excerpt.heading or excerpt.from_pytest or is_assertion(excerpt.line.text)
        announced = any(_FATAL.search(line.text) for line in lead_in)
        # PyTorch puts the rank before a traceback only when nothing caught the exception.
        clue.fatal = bool(failed_check) or announced or "rank" in excerpt.line.process
        clue.fatal |= any(line.loud and _DROPS_WORK.search(line.text) for line in lead_in)
        stopping = self._clues.is_stopping(clue.number) and not (announced or excerpt.heading or clue.rule)
        clue.in_shutdown |= stopping and _is_in_server(excerpt)
        clue.in_request = any(_IN_REQUEST.search(line.text) for line in lead_in)
        self._clues.add(clue)

    def _look_back(self, window: Window, index: int, certainty: Certainty, *, fatal: bool = True) -> None:
        """Add the line before a sign of failure that looks most like its cause, if no better clue is known."""
        if not self._clues.wants_a_guess(window.numbers[index]):
            return
        found = locate(window, index, certainty, self._recognise)
        if found is not None:
            excerpt = Excerpt(window.lines, found, parse(window.lines[found]))
            clue = self._clue(window.numbers[found], excerpt, None, None)
            clue.fatal = fatal
            self._clues.add(clue)

    def _recognise(self, line: Line) -> Recognition:
        if _TESTS_PASSED.search(line.text):
            return "finished"
        rule = self._rule_for(line)
        if self._is_aside(line) or (rule and rule.role == "quoting"):
            return "known"
        if rule and rule.role in _SIGNS_OF_HEALTH:
            return "stopping" if rule.role == "stopping" else "healthy"
        if result := _result(line, rule):
            return "healthy" if not (result.outcome.endswith("failed") or result.provisional) else "known"
        if rule or tracebacks.test_heading(line.text) or tracebacks.failed_test_id(line.text):
            return "known"
        return "known" if self._familiar and stable_text(line.text) in self._familiar else "unknown"


def _result(line: Line, rule: Rule | None) -> Result | None:
    """The result that a line states. A rule that matches the line gives the reason, or else overrules the shape."""
    if rule and rule.role != "tolerated" and rule.general_role not in (*CAUSAL_ROLES, "symptom"):
        return None
    if not (result := result_in(line.text)):
        return None
    failed = result.outcome.endswith("failed")
    if result.reason.kind == "accuracy" and not (rule and rule.role in CAUSAL_ROLES):
        return result  # a missed score counts even in a warning, and even if the script goes on
    if failed and line.quiet:
        return None
    if failed and rule and rule.role in CAUSAL_ROLES:
        return result._replace(reason=rule)
    return None if rule else result


def _in_context(rule: Rule | None, excerpt: Excerpt, *, raised: bool) -> Rule | None:
    """The rule that holds for a line, given the lines before it."""
    if rule is None or (raised and rule.role in _SIGNS_OF_HEALTH):
        return None
    if raised and rule.general_role == "harmless" and _ended_script(excerpt):
        return None
    if rule.kind == "image" and excerpt.line.text.endswith("is not running") and guesses.was_working(excerpt):
        return _CONTAINER_DIED
    return rule


def _role_of_unknown(exception: Line) -> Role:
    return "fallout" if _PASSED_ON.search(exception.text) else "suspect"


def _after_reading(reads: int, role: Role | None) -> int:
    """The new read count of a line's key. Test results and progress get a marker, because their repeats matter."""
    if role in ("ready", "passed", "failed", "stopping", "quoting"):
        return _ALWAYS_VERDICT
    if role in ("job-passed", "job-failed"):
        return 0
    return _ALWAYS_PROGRESS if role == "progress" else reads + 1


def _unittest_passed(excerpt: Excerpt) -> bool:
    verdicts = (line.text for line in excerpt.after(6) if re.match(r"(?:OK|FAILED)(?: \(.*\))?$", line.text))
    return next(verdicts, "").startswith("OK")


def _is_in_server(excerpt: Excerpt) -> bool:
    return in_product(excerpt.frames) and not excerpt.is_uncaught and not excerpt.from_pytest


def _ended_script(excerpt: Excerpt) -> bool:
    """Whether a bad request's error ended a script. A server that logs the same error goes on."""
    refused = re.match(r"[\w.]*(?:Value|Validation)Error: ", excerpt.line.text)
    return bool(refused and excerpt.frames) and excerpt.frames[0].function == "<module>"


def _is_tolerated(lead_in: list[Line]) -> bool:
    """Whether the lines that introduce a traceback say that the program goes on."""
    if len(lead_in) == 2 and lead_in[1].text.startswith("Exception ignored"):
        return True
    if len(lead_in) == 2 and lead_in[1].text.endswith(":") and _TOLERATED.search(lead_in[1].text):
        return True
    return bool(lead_in and _TOLERATED.search(lead_in[0].text))
