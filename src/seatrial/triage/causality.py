"""Choose the cause among the clues: drop consequences, then excuses that leave a real fault unexplained."""

import re
from collections.abc import Sequence

from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, SCORE_KINDS
from seatrial.triage.clues import PROGRAMMING_ERROR, Clue
from seatrial.triage.guesses import works_on
from seatrial.triage.lines import parse
from seatrial.triage.tracebacks import in_product

# The real faults that each fault of the machine can set off, beyond errors with no kind of their own.
_SETS_OFF = {"gpu-hardware": ("gpu-fault", "gpu-oom", *SCORE_KINDS), "gpu-busy": ("gpu-oom", "performance")}
_OWN_FAULTS = ("gpu-fault", "gpu-oom", *SCORE_KINDS)
_OF_THE_SOFTWARE = ("bad-config", "dependency", "kernel-build", "model-load")
_ONLY_AT_START = ("port-in-use", "gpu-busy", "gpu-hardware")  # no clean-up or report runs into these
_DEATH_OF_CHILD = re.compile(r"sigquit|hit an exception|child process unexpectedly", re.IGNORECASE)
_ENDED_FROM_OUTSIDE = re.compile(r"\b(?:130|137|143)\b|-(?:9|15)\b|Killed|Terminated")
# A client raises these when it reads a reply that never came.
_MISSING_REPLY = re.compile(r"[\w.]*(?:Key|Index|JSONDecode|ZeroDivision)Error\b|.*'NoneType'")
_OF_THE_DEVICE = re.compile(
    r"(?i)cuda|\bhip|rocm|gpu|device|driver|nvml|[nr]ccl|memory|alloc|connect|time.{0,2}out|(?:to|not) start"
    r"|initializ|\b(?:server|engine|worker|health|ready|exited|died|dead)\b"
)
# What the errors say that each fault of the machine sets off.
_CONSEQUENCES = {
    "network": re.compile(
        r"(?i)not ?found|no such|(?:not|n't) (?:exist|find|load|locate|open|appear)|unable to (?:find|locate)"
        r"|no module|no matching|incomplete|repo id must|download|fetch|connect|https?:|\bcached?\b(?!/)|time.{0,2}out"
    ),
    "image": re.compile(r"(?i)container|image|docker|podman|enroot|\.sqsh"),
    "port-in-use": re.compile(
        r"(?i)connect|socket|time.{0,2}out|rendezvous|https?:|(?:to|not) start|initialization failed"
        r"|\b(?:ports?|address|server|health|ready|bind|exited|died|dead)\b"
    ),
    "gpu-hardware": _OF_THE_DEVICE,
    "gpu-busy": _OF_THE_DEVICE,
    "disk": re.compile(
        r"(?i)writ|\bfiles?\b|directory|space|disk|errno|sav(?:e|ing)|download|corrupt|EOF|unexpected (?:pos|end)"
        r"|incomplete|truncat|deserializ|bus error|\b(?:exited|died|dead)\b"
    ),
}
# A rank says this when another is gone, and may be the quicker of the two to report.
_PEER_GONE = re.compile(r"(?:closed|reset) by (?:remote )?peer|remote process exited|ncclRemoteError", re.IGNORECASE)
_NEAR, _FAR, _LAST_WORDS, _USUAL_LINES, _LONG_MESSAGE = 80, 200, 5, 5, 20


def choose(clues: Sequence[Clue]) -> Clue | None:
    """The cause among clues that are given in the log's order."""
    clues = _without_survived(clues)
    live = [clue for clue in clues if not (clue.outlived or clue.familiar or clue.in_shutdown or clue.aside)]
    left = [clue for clue in clues if not any(_explains(event, clue) for event in live)]
    # A test may print a result before it raises it, and the exception also names the test and its line.
    asserted = {(clue.kind, clue.episode) for clue in left if clue.raised and clue.fatal}
    left = [clue for clue in left if not (clue.is_result and (clue.kind, clue.episode) in asserted)]
    faults = [clue for clue in left if clue in live and clue.kind not in INFRASTRUCTURE_KINDS]
    excuses = [clue for clue in left if clue.kind in INFRASTRUCTURE_KINDS]
    refuted = [excuse for excuse in excuses if not all(_accounts_for(excuse, fault) for fault in faults)]
    left = [clue for clue in left if clue not in refuted]
    return max(left, key=lambda clue: (clue.weight, -clue.number), default=None)


def _without_survived(clues: Sequence[Clue]) -> Sequence[Clue]:
    """Drop the errors after which the job worked on, if a fault of its own ended it much later."""
    errors = [clue for clue in clues if clue.role in ("cause", "suspect") and not clue.is_result]
    last = max((clue.number for clue in errors if clue.fatal), default=0)
    clues = [clue for clue in clues if clue.number >= last or not _was_optional(clue)]
    errors = [clue for clue in errors if clue in clues]
    end = next((clue for clue in errors if clue.fatal and not clue.may_be_caught), None)
    if end is None or end.kind in ("collective", "hang", *INFRASTRUCTURE_KINDS):
        return clues
    caught = [clue for clue in errors if clue.number < end.number and clue.may_be_caught]
    far = (clue for clue in caught if end.number - clue.number >= _FAR)
    survived = [clue for clue in far if works_on(clue.excerpt, end.number - clue.number)]
    # A job that gets over errors as it goes has also caught those just before a crash.
    dropped = caught if survived and end.is_crash else survived
    return [clue for clue in clues if clue not in dropped]


def _was_optional(clue: Clue) -> bool:
    """Whether a logger reported a failed import, as of a plug-in, and the start-up then went on as usual."""
    is_logged = clue.kind == "dependency" and clue.raised and clue.excerpt.line.loud and not clue.uncaught
    later = map(parse, clue.excerpt.raw_after(_USUAL_LINES))
    return is_logged and sum(line.quiet for line in later) == _USUAL_LINES


def _explains(event: Clue, other: Clue) -> bool:
    """Whether `other` only follows from an event, or lacks the reason that the event gives."""
    if any(
        holds(event, other) for holds in (_completes_message, _outweighs_guess, _is_the_lost_rank, _comes_of_going_on)
    ):
        return True
    if event.number >= other.number or other.role == "decisive" or event.kind in INFRASTRUCTURE_KINDS:
        return False
    if other.is_result:
        return _spoils_result(event, other)
    return event.episode == other.episode and _sets_off(event, other)


def _completes_message(event: Clue, other: Clue) -> bool:
    """An exception's message ends in a colon, and goes on in the event."""
    text = other.excerpt.line.text
    if not (other.raised and text.endswith(":") and event.role == "cause"):
        return False
    if len(text.split()) == 1:
        return 0 < event.number - other.number <= _LONG_MESSAGE
    return other.rule is None and 0 < event.number - other.number <= 2


def _outweighs_guess(event: Clue, other: Clue) -> bool:
    """A line that only looks like an error is the reason for a crash only if it comes just before it."""
    is_apart = event.episode == other.episode and event.number - other.number > _LAST_WORDS
    return other.role is None and event.is_crash and is_apart


def _is_the_lost_rank(event: Clue, other: Clue) -> bool:
    """One rank says that its peer is gone, and the event is that peer's own error, whichever is printed first."""
    if other.kind != "collective" or event.role != "fallout" or event.episode != other.episode:
        return False
    if not (event.raised or event.is_crash) or event.kind in ("hang", *INFRASTRUCTURE_KINDS):
        return False
    return bool(_PEER_GONE.search(other.excerpt.line.text)) and not _PEER_GONE.search(event.excerpt.line.text)


def _comes_of_going_on(event: Clue, other: Clue) -> bool:
    """The job outlasted a message about the machine, and the event is its last retry or a fault that is unrelated."""
    if other.kind not in INFRASTRUCTURE_KINDS or other.number >= event.number:
        return False
    is_message = other.role == "cause" and not other.raised
    if other.kind == event.kind:
        return is_message and event.raised and event.fatal
    if other.passed_over and not (_only_exited(event) or (event.lost_peer and other.kind == "startup-timeout")):
        return True
    if other.kind not in _CONSEQUENCES:
        return False
    # After a failed bind or an exception, SGLang may kill its own processes. Only a download is often passed over.
    is_download = other.kind in ("network", "image") and not other.raised
    if not (is_download or _is_another_run(event, other) or other.is_far_behind(event.number)):
        return False
    if other.kind == "port-in-use" and event.kind in _OF_THE_SOFTWARE and (event.fatal or event.role != "suspect"):
        return True
    is_unrelated = _has_own_reason(event) and not _fits(event, _CONSEQUENCES[other.kind])
    return (is_unrelated and other.role != "fallout") or event.kind == "host-oom"


def _is_another_run(fault: Clue, excuse: Clue) -> bool:
    """Whether a real fault ended a program other than the one that met the fault of the machine."""
    is_apart = max(fault.number - excuse.last_number, excuse.number - fault.last_number) > _NEAR
    both_ended = fault.kind in _OF_THE_SOFTWARE and excuse.raised and (excuse.fatal or excuse.uncaught)
    return fault.role in ("cause", "suspect") and fault.ended_a_run and (is_apart or both_ended)


def _fits(fault: Clue, wording: re.Pattern[str]) -> bool:
    return bool(wording.search(fault.excerpt.line.text))


def _has_own_reason(clue: Clue) -> bool:
    if clue.role in ("fallout", "failed"):
        return clue.kind not in ("hang", "collective", *INFRASTRUCTURE_KINDS) and not _only_exited(clue)
    return clue.role == "cause" or (clue.role in ("suspect", None) and clue.shows_failure)


def _only_exited(fault: Clue) -> bool:
    return fault.role == "failed" and fault.kind == "code-error"


def _spoils_result(event: Clue, result: Clue) -> bool:
    """A server that died scores nothing, and the first failure comes before those of later steps."""
    same_episode = event.episode == result.episode
    if (event.role == "symptom" or event.is_crash) and result.kind in SCORE_KINDS:
        return same_episode or event.settled
    return event.role not in ("failed", None) and event.settled and not same_episode


def _sets_off(event: Clue, later: Clue) -> bool:
    """A crash, a death or a lost connection sets off errors of its own."""
    if event.is_crash:
        return later.rule is None or later.kind in ("hang", "collective", "host-oom")
    if later.role is None and event.role == "symptom" and event.raised:
        return later.number - event.number > _NEAR  # too far below the death to be its reason
    return event.lost_peer and later.number - event.last_number <= _NEAR and _missed_reply(later)


def _missed_reply(clue: Clue) -> bool:
    in_script = any(frame.function == "<module>" for frame in clue.excerpt.frames[:1])
    return clue.rule is None and in_script and bool(_MISSING_REPLY.match(clue.excerpt.line.text))


def _accounts_for(excuse: Clue, fault: Clue) -> bool:
    """Whether a fault of the infrastructure can be the reason for a real one."""
    if excuse.role == "decisive":
        return not _is_another_run(fault, excuse) or fault.kind in _OWN_FAULTS or _fits(fault, _OF_THE_DEVICE)
    if excuse.has_role("cancel") and excuse.number - fault.number > _NEAR:
        return False  # a cancellation is reported at once, unlike a lost node
    if excuse.kind == "runner" and _ENDED_FROM_OUTSIDE.search(fault.excerpt.line.text):
        return True
    if fault.number < excuse.number:
        return not (excuse.has_role("interrupt") or _came_first(fault, excuse))
    if fault.role == "failed" or fault.lost_peer:
        return True
    if fault.episode > excuse.episode and (fault.fatal or fault.settled):
        return False
    if excuse.role == "fallout":
        return not _shows_death(fault, excuse)
    if fault.kind in _OWN_FAULTS:
        return fault.kind in _SETS_OFF.get(excuse.kind, ())
    return excuse.raised or not (fault.fatal and PROGRAMMING_ERROR.match(fault.excerpt.line.text))


def _shows_death(fault: Clue, wait: Clue) -> bool:
    """Whether a wrapper gave up waiting, and then quoted the log of a server that had died."""
    died = fault.raised and in_product(fault.excerpt.frames) and wait.kind == "startup-timeout"
    died = died and not (fault.role == "symptom" and fault.excerpt.chained)  # that only wraps the time-out
    reported = fault.has_role("relayed") or fault.has_role("kill") or _DEATH_OF_CHILD.search(fault.excerpt.line.text)
    return died or fault.is_crash or bool(reported)


def _came_first(fault: Clue, excuse: Clue) -> bool:
    """Whether the job had failed already. A wrapper may report a failure first, and then quote its reason."""
    if fault.is_crash or fault.kind == "gpu-fault":
        return True
    if fault.role in ("symptom", None):
        return excuse.role == "fallout" and not fault.lost_peer
    if fault.role == "failed":
        only_exited = _only_exited(fault) and fault.episode == excuse.episode
        return not (fault.provisional or excuse.raised or (only_exited and excuse.kind in _ONLY_AT_START))
    if fault.role == "fallout" and fault.kind == "collective":
        # The other ranks notice first that one is gone.
        return excuse.number - fault.last_number > _FAR or fault.episode < excuse.episode
    return fault.ended_a_run or fault.role == "cause" or not excuse.raised
