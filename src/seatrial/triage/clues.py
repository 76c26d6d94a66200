"""Collect and weigh the lines that might be the cause (the clues), as a log is read."""

import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, SCORE_KINDS
from seatrial.triage.rules import CAUSAL_ROLES, Role, Rule
from seatrial.triage.tracebacks import Excerpt, is_assertion

_WEIGHTS = {"decisive": 10, "cause": 9, "fallout": 8, "suspect": 7, "symptom": 2, "failed": 1}
_INFRASTRUCTURE_FALLOUT, _OUTLIVED, _UNKNOWN_LINE, _BARE_CRASH, _FAMILIAR, _LONG_OUTLIVED = 6, 5, 4, 3, 3, 1
_PROGRESS_TO_OUTLIVE = 3
_LINES_TO_CONFIRM = 80
_LINES_TO_OUTLIVE = 1000
_REQUESTS_TO_FAIL = 5
_MAX_CLUES = 48
# Python raises these at the faulty line, so whatever wraps them is further from the fault.
PROGRAMMING_ERROR = re.compile(r"(?:E\s+)?(?:Type|Attribute|Name|UnboundLocal|Index|ZeroDivision|Assertion)Error\b")
_CRASH = re.compile(r"Fatal Python error|Segmentation fault|SIGSEGV|core ?dump|Memory access fault by", re.IGNORECASE)
_VALIDATION = re.compile(r"validation errors? for|\[type=")
_ADVICE = re.compile(r"(?<!\S)--[a-z][\w-]+|[.;:,] (?i:please|set|use|try|pass|install|upgrade|increase|reduce) ")
_GIVES_NO_REASON = re.compile(r": An? (?:\w+ )?(?:error|exception) occurred[^:]*$")


@dataclass(eq=False)
class Clue:
    number: int
    excerpt: Excerpt
    role: Role | None  # None for a line that no rule knows and that only looks like an error
    rule: Rule | None
    key: str
    kind: str = ""  # set once the whole log has been read
    episode: int = 0  # how often the log had shown a recovery before it
    raised: bool = False  # it is an exception
    is_result: bool = False  # a script or a test runner states a result in it
    provisional: bool = False  # it is the result of one try, which a later pass overrules
    fatal: bool = False  # the end of a process, or a failed test, is tied to it
    in_request: bool = False  # a server raised it while answering, which explains a client's failure
    in_shutdown: bool = False  # it came while a server was being stopped, or while a job that had worked tidied up
    near_failure: bool = False  # work went on after it, but a failure soon followed
    uncaught: bool = False  # it ended a program, though perhaps not the job
    passed_over: bool = False  # a download, a pull or a wait failed, and the script then began another step
    aside: bool = False  # it is about reporting or cleaning up, and not about the job's work
    familiar: bool = False  # a passing log has it too, or a step that passed had it
    settled: bool = False  # a test failed after it, so a later pass belongs to another test
    sealed: bool = False  # the job failed after it, which no later pass undoes
    progress_since: int = 0
    last_number: int = 0  # the line of its latest repeat
    restated: "Clue | None" = None  # a later exception of its chain, or a verdict, that tells the reader more

    @property
    def outlived(self) -> bool:
        """Whether work went on after this line, which suggests that the program recovered."""
        return self.progress_since >= _PROGRESS_TO_OUTLIVE and not self.ended_a_run

    @property
    def lost_peer(self) -> bool:
        """Whether a connection failed, the reason for which is in the other side's log."""
        return self.has_role("disconnect")

    def has_role(self, role: Role) -> bool:
        """Whether its rule has this very role. The attribute `role` holds only the general one."""
        return self.rule is not None and self.rule.role == role

    @property
    def is_crash(self) -> bool:
        """Whether the line reports something that no process survives."""
        return not self.raised and self.rule is not None and self._names_crash

    @cached_property
    def _names_crash(self) -> bool:
        role = self.rule and self.rule.role
        return role == "crash" or (role in CAUSAL_ROLES and bool(_CRASH.search(self.excerpt.line.text)))

    @property
    def ended_a_run(self) -> bool:
        """Whether it was fatal, refused a launch, or is a real fault that ended a program other than a probe."""
        is_real = self.role in ("cause", "suspect", "fallout") and not self.is_infrastructure
        is_refusal = self.role == "cause" and self.ruled_kind == "bad-config"
        return self.fatal or is_refusal or (self.uncaught and is_real and not self.excerpt.is_probe)

    @property
    def ended_a_script(self) -> bool:
        """Whether it ended a step of the job, and not a server or a worker that a test had started."""
        return self.uncaught and self.excerpt.is_from_script and self.ended_a_run and not self.is_infrastructure

    @property
    def is_known_fault(self) -> bool:
        """Whether a rule knows it as a real fault, of a sort that healthy jobs do not print."""
        is_real = self.role in ("decisive", "cause") or (self.role == "fallout" and self.ruled_kind != "hang")
        is_beside_the_job = self.familiar or self.aside or self.provisional or self.in_shutdown
        return is_real and not (self.is_infrastructure or is_beside_the_job)

    @property
    def may_be_caught(self) -> bool:
        """Whether nothing shows that this error ended a process or a test. A loop may catch an assertion too."""
        excerpt = self.excerpt
        in_loop = is_assertion(excerpt.line.text) and not (self.near_failure or excerpt.heading or excerpt.from_pytest)
        return (in_loop or not self.fatal) and not (self.uncaught or self.settled)

    def is_far_behind(self, number: int) -> bool:
        """Whether it is a fault of the machine that the job may have caught, long before the line `number`."""
        is_far = number - self.last_number > _LINES_TO_CONFIRM
        return is_far and self.role == "cause" and self.is_infrastructure and not (self.fatal or self.uncaught)

    @property
    def is_mere_message(self) -> bool:
        """Whether the line is a complaint with no traceback, of a sort that jobs often get over."""
        may_pass = self.role == "suspect" or (self.is_infrastructure and self.role == "cause")
        return may_pass and not (self.raised or self.near_failure)

    @property
    def ruled_kind(self) -> str | None:
        return self.rule.kind if self.rule else None

    @cached_property
    def is_infrastructure(self) -> bool:
        return self.ruled_kind in INFRASTRUCTURE_KINDS

    @property
    def weight(self) -> int:
        # An infrastructure fault excuses the stack, so it takes better evidence than any other kind.
        weight = _WEIGHTS[self.role] if self.role else _UNKNOWN_LINE
        if self.role == "suspect" and (self.fatal or self.in_request or self.uncaught) and not self.in_shutdown:
            weight = _WEIGHTS["cause"]
        elif self.is_infrastructure and self.role in ("suspect", "fallout"):
            weight = _INFRASTRUCTURE_FALLOUT if self.role == "fallout" else 0
        elif self.role == "symptom" and self.is_crash:
            weight = _BARE_CRASH
        elif self.provisional and self.ruled_kind in SCORE_KINDS:
            weight = _WEIGHTS["suspect"]
        if self.outlived:
            passing = self.is_infrastructure or self.role in ("symptom", "fallout", None)
            weight = 0 if passing else min(weight, _OUTLIVED)
            if self.role == "suspect" and not (self.in_request or self.near_failure):
                weight = min(weight, _LONG_OUTLIVED)
        if self.aside:
            weight = min(weight, _WEIGHTS["failed"])
        return min(weight, _FAMILIAR) if self.familiar or self.passed_over else weight

    @property
    def shows_failure(self) -> bool:
        if self.outlived or self.familiar or self.in_shutdown:
            return False
        return self.role != "suspect" or self.ended_a_run


class ClueSet:
    """A bounded set of clues, updated as the log is read."""

    def __init__(self) -> None:
        self.all: list[Clue] = []
        self._latest: Clue | None = None
        self._latest_number = 0
        self._stopped_at: int | None = None
        self._episode = 0
        self.has_news = False  # a clue has been added since a step last passed
        self._survived: deque[str] = deque(maxlen=_MAX_CLUES)
        self.awaits_progress = False  # more progress could outlive a clue
        self._tests_failed = self._job_failed = False
        self._worked_at = 0  # the latest line that is known to report a step of work
        self._failed_requests = 0
        self.has_served = False
        self._kill: Clue | None = None
        self._first_fault: Clue | None = None
        self._first_error: Clue | None = None

    @property
    def decided(self) -> bool:
        """Whether tests have failed and every clue is a settled, real fault, so that more results change nothing."""
        return self._tests_failed and all(clue.settled and not clue.is_infrastructure for clue in self.all)

    def wants_a_guess(self, number: int) -> bool:
        """Whether a line that only looks like an error, just before the line `number`, could be the best clue."""
        strong = (clue for clue in self.all if clue.weight >= _UNKNOWN_LINE and clue.shows_failure)
        return not (self._tests_failed or self._job_failed) and all(clue.is_far_behind(number) for clue in strong)

    @property
    def awaits_work(self) -> int | None:
        """The line of the latest error that the job may have got over, and that no work is known to follow."""
        unproven = (clue for clue in self.all if clue.is_mere_message or (clue is self._latest and not clue.fatal))
        return max((clue.last_number for clue in unproven if clue.last_number > self._worked_at), default=None)

    def worked(self, number: int) -> None:
        self._worked_at = number

    def is_stopping(self, number: int) -> bool:
        return self._stopped_at is not None and number - self._stopped_at <= _LINES_TO_CONFIRM

    def lines_since_stop(self, number: int) -> int:
        return number - self._stopped_at if self._stopped_at is not None and self.is_stopping(number) else 0

    def resumed(self) -> None:
        """Note that another step began after a server was stopped, so that the stop explains no more errors."""
        self._stopped_at = None

    def add(self, clue: Clue) -> None:
        self.has_news = True
        clue.episode, clue.last_number = self._episode, clue.number
        clue.familiar |= clue.key in self._survived
        if self.has_served and clue.ruled_kind == "bad-config" and _VALIDATION.search(clue.excerpt.line.text):
            clue.role = "suspect"  # a server checks requests as it does its settings, and goes on
        if not (clue.provisional or clue.aside) and (clue.is_result or clue.role in ("fallout", "symptom", "failed")):
            self._confirm(clue)
        if clue.in_request:
            # Batches go on while every request fails, so they prove no recovery from an error that keeps coming.
            self._failed_requests += 1
            clue.fatal |= self._failed_requests >= _REQUESTS_TO_FAIL
        same = next((old for old in self.all if old.key == clue.key and not old.outlived), None)
        if same:
            same.fatal |= clue.fatal
            same.passed_over = clue.passed_over
            same.last_number = clue.number
            same.progress_since = 0
        else:
            clue.excerpt = clue.excerpt.detached()
            self.all.append(clue)
            if len(self.all) > _MAX_CLUES:
                # Drop the last of the weakest, but never the newest, which may be the cause.
                self.all.remove(min(self.all[-2::-1], key=attrgetter("weight")))
        if clue.role in ("decisive", "cause", "suspect") and not (clue.is_result or clue.aside):
            self._latest, self._latest_number = same or clue, clue.number
        if self._first_fault is None and clue.is_known_fault:
            self._first_fault = same or clue
        self.awaits_progress = True
        if clue.ruled_kind == "startup-timeout":
            # A wrapper saw errors while it waited. They decide the kind, and its verdict says what came of them.
            for old in self.all:
                if old.has_role("relayed"):
                    old.restated = old.restated or clue
            if self._kill and self._kill not in self.all:
                self.all.append(self._kill)

    def add_error(self, clue: Clue) -> None:
        """Add an error that only a script's own words declare. Any later sign of health clears it."""
        if not (clue.familiar or clue.aside or self.has_served):
            clue.excerpt, self._first_error = clue.excerpt.detached(), clue
            self.has_news = self.awaits_progress = True

    def add_kill(self, clue: Clue) -> None:
        """Add a kill that may be an orderly end. It counts only against a server that never became ready."""
        if any(old.ruled_kind == "startup-timeout" and old.episode == self._episode for old in self.all):
            self.add(clue)
        elif not self.has_served:
            clue.excerpt, clue.episode, self._kill = clue.excerpt.detached(), self._episode, clue

    def add_chained(self, clue: Clue, start: int) -> None:
        """Add an exception to the chain that began in the line `start`.

        The chain's first is the cause, unless a rule explains a later one better.
        """
        first = self._latest
        if first is None or first not in self.all or self._latest_number < max(start, clue.number - 400):
            self.add(clue)
        elif clue.aside:
            # Only a chain's last traceback shows which script it came from.
            self.all = [old for old in self.all if old.number < first.number or not old.raised]
            self.add(clue)
        elif clue.ruled_kind == "model-load" and _is_definite(first):
            self._latest_number = clue.number  # the script only tried another loader
        elif clue.role in ("decisive", "cause", "suspect") and _specificity(clue) > _specificity(first):
            self.all.remove(first)
            clue.fatal |= first.fatal
            self.add(clue)
        else:
            self._latest_number = clue.number
            first.uncaught |= clue.uncaught
            first.in_shutdown &= not clue.uncaught
            if _restates(clue, first):
                clue.excerpt = clue.excerpt.detached()
                first.restated = clue
            if clue.role != "suspect":
                self.add(clue)

    def _confirm(self, failure: Clue) -> None:
        latest = self._latest
        if latest and failure.number - self._latest_number <= _LINES_TO_CONFIRM:
            latest.near_failure = True
            latest.fatal |= not latest.outlived
        if failure.is_result or failure.role == "failed":
            failure.settled = self._tests_failed = True
            for clue in self.all:
                clue.settled = True

    def progress(self) -> None:
        if self.awaits_progress:
            self._first_error = None
            live = [clue for clue in self.all if not clue.settled and clue.progress_since < _PROGRESS_TO_OUTLIVE]
            for clue in live:
                clue.progress_since += 1
            self.awaits_progress = bool(live)

    def healthy(self, role: Role, number: int) -> None:
        if role in ("ready", "passed", "job-passed"):
            self._first_error = None
        if role == "progress":
            self.progress()
        elif role == "stopping":
            self._stopped_at = number
        elif role == "quoting":
            self._stopped_at = None
        elif role == "ready":
            self._stopped_at, self.has_served, self._kill = None, True, None
            self._episode += 1
            # A server came up, so the errors that it logged while starting did not stop it.
            self.all = [clue for clue in self.all if clue.settled or clue.ended_a_run or clue.role == "decisive"]
        elif role == "passed":
            self._first_fault = None
            self.all = [clue for clue in self.all if clue.settled or clue.ended_a_script]
        else:
            # The job passed, so tests that failed on the way were retried or allowed to fail.
            self._tests_failed, self._first_fault = False, None
            self.all = [clue for clue in self.all if clue.sealed]

    def fetched(self) -> None:
        """Note that a download worked, so that those which failed before it were retried or replaced."""
        self.all = [clue for clue in self.all if clue.settled or clue.ruled_kind not in ("network", "image")]

    def recovered(self) -> None:
        """Note that a step passed. Failed tries, lost connections and faults of the machine before it did no harm."""
        self._episode += 1
        self.has_news, self._first_error = False, None
        overcome = [clue for clue in self.all if not clue.settled and _is_transient(clue)]
        self._survived.extend(clue.key for clue in overcome if clue.role == "suspect" and not clue.raised)
        self.all = [clue for clue in self.all if clue not in overcome]

    def job_failed(self) -> None:
        self._job_failed = True
        for clue in self.all:
            clue.sealed = True

    def end(self, number: int, *, well: bool, waiting: bool) -> None:
        """End the log. An exception with no work after it ended the job, whatever the script said afterwards.

        So did a message just before the last line, and an earlier one if the log ends soon after it or while `waiting`,
        unless it ends on a success (`well`).
        """
        for clue in self.all:
            if clue.is_mere_message and clue.last_number < min(self._worked_at, number - _LINES_TO_OUTLIVE):
                clue.progress_since = _PROGRESS_TO_OUTLIVE
        if self.is_stopping(number) and all(c.is_infrastructure and c.episode < self._episode for c in self.all):
            # The server was launched again, and served until it was stopped.
            self.all = [clue for clue in self.all if clue.settled or clue.role == "decisive"]
        if (latest := self._latest) and latest.progress_since == 0:
            is_near = number - self._latest_number <= _LINES_TO_CONFIRM
            was_last_act = self._worked_at < latest.number if latest.raised else number - self._latest_number <= 1
            if well:
                latest.fatal |= was_last_act and not latest.excerpt.is_probe
            else:
                latest.fatal |= was_last_act or waiting or is_near

    def candidates(self, *, failed: bool) -> list[Clue]:
        """The clues that may be the cause, in the log's order.

        If nothing else shows a failure, a known fault does, since the work after it may be another program's.
        """
        if not (failed or self._tests_failed or self._job_failed or any(clue.shows_failure for clue in self.all)):
            return [first] if (first := self._first_fault or self._first_error) else []
        return sorted((clue for clue in self.all if clue.weight), key=lambda clue: clue.number)


def _is_transient(clue: Clue) -> bool:
    if clue.is_infrastructure:
        return clue.role in ("cause", "suspect")
    is_weak = clue.role in ("symptom", "suspect", None)
    return clue.provisional or (is_weak and not (clue.ended_a_run or clue.in_request))


def _is_definite(clue: Clue) -> bool:
    return clue.ruled_kind == "dependency" or bool(PROGRAMMING_ERROR.match(clue.excerpt.line.text))


def _restates(later: Clue, first: Clue) -> bool:
    """Whether an error that no rule knows was caught, and raised again with advice or in more words."""
    if first.rule or later.role != "suspect" or PROGRAMMING_ERROR.match(first.excerpt.line.text.lstrip()):
        return False
    text, shown = later.excerpt.line.text, (first.restated or first).excerpt.line.text
    is_fuller = len(text) > len(shown) and not (_ADVICE.search(shown) or _GIVES_NO_REASON.search(text))
    return (is_fuller or bool(_ADVICE.search(text))) and later.excerpt.is_deliberate


def _specificity(clue: Clue) -> int:
    if clue.rule:
        return 3 if clue.role in ("decisive", "cause") else 2
    # Libraries use these for control flow, and then raise the error that they mean.
    text = clue.excerpt.line.text.removeprefix("E ").lstrip()
    if text.startswith("RuntimeError: no running event loop"):
        return -1
    return 0 if text.startswith(("KeyError", "StopIteration", "queue.Empty", "_queue.Empty")) else 1
