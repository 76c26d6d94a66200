"""What a run stores as it goes: its attempts with their evidence, its images, and the inputs of each session."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, Self

from msgspec import field

from seatrial.core.records.base import Record, Tagged, decode_tagged
from seatrial.core.records.cause import INFRASTRUCTURE_KINDS, Cause, finding
from seatrial.core.records.gpus import Gpu
from seatrial.core.records.inventory import Inventory
from seatrial.core.records.plan import Arm

# error: its set-up or tear-down failed, or the file ended while it ran. not-run: it is defined, and nothing ran it.
# missing: it ran before, and is no longer there.
TestOutcome = Literal["passed", "failed", "error", "xfailed", "xpassed", "skipped", "not-run", "missing"]


class TestResult(Record, frozen=True, kw_only=True, omit_defaults=True):
    """How one test ended."""

    # As in pytest's ids, after the file: `test_a[fp8]` or `TestB::test_b`. Empty for the file as a whole.
    name: str
    outcome: TestOutcome
    seconds: float = 0.0
    # Why it was skipped or did not run, or which of its subtests failed.
    reason: str = ""
    causes: list[Cause] = []
    skipped_subtests: int = 0
    # Its source skips it whatever the stack, and says why.
    is_disabled: bool = False
    # A hash of the parts of its file that decide whether it exists, and with which cases.
    origin: str = ""
    # Its file does not spell it out: it is generated or inherited, so another stack may have more like it.
    is_derived: bool = False
    # The judge fills in the rest. `ran_in` says where a test ran that is now lost, and `excuse` why it does not count.
    flaky: bool = False
    # It failed, and then passed in an experiment, which leaves it failed.
    passed_on_rerun: bool = False
    ran_in: str | None = None
    excuse: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("failed", "error")

    @property
    def has_run(self) -> bool:
        return self.outcome not in ("skipped", "not-run", "missing")

    @property
    def is_lost(self) -> bool:
        return self.ran_in is not None and self.excuse is None

    @property
    def is_untested(self) -> bool:
        """Whether it should have run and did not, with no excuse."""
        return self.is_lost or (self.outcome == "not-run" and self.excuse is None)


def is_whole(tests: Sequence[TestResult]) -> bool:
    """Return whether these are all of a file's tests. They are not if the file broke or was skipped early."""
    return bool(tests) and all(test.name for test in tests) and any(test.outcome != "not-run" for test in tests)


class MergeBaseTry(Record, frozen=True, kw_only=True):
    """How the build and the set-up of a failed stack went at a pull request's merge base, or at its baseline's ref."""

    commit: str
    # None if they succeeded.
    cause: Cause | None = None
    is_of_baseline: bool = False
    # They succeeded, and so did those of the failed stack when it was tried again.
    is_flaky: bool = False


class StackFault(Record, frozen=True, kw_only=True):
    """A failed build or set-up step, or a finding of preflight. It is reported as a check of its own."""

    id: str
    arm: Arm
    hardware: str
    # The jobs that it held back.
    jobs: list[str]
    outcome: Literal["failed", "blocked"]
    advisory: bool = False
    summary: str
    cause: Cause
    # Relative to the run directory.
    log: str | None = None
    merge_base: MergeBaseTry | None = None


FORMAT = 1
DEFAULT_EXECUTOR = "local"

# completed: it yielded its evidence. failed: the stack broke. blocked: something else broke. untested: nothing ran.
Outcome = Literal["completed", "failed", "blocked", "untested"]


class Evidence(Record, frozen=True, kw_only=True, tag_field="kind"):
    """What one attempt measured. Each kind subclasses it, with its name as the tag.

    It is stored as JSON and judged again for every report, so a new field needs a default.
    """

    # The attempt itself compared two results. Its evidence is then judged alone, even if the attempt failed.
    is_conclusive: ClassVar[bool] = False

    @property
    def doubt(self) -> str | None:
        """Why it does not describe what was planned. It then serves as no baseline, and a resume measures it again."""
        return None

    @property
    def has_seen_death(self) -> bool:
        """Whether it records that the server stopped, so that the end of a server's process does not discard it."""
        return False

    @property
    def artifacts(self) -> list[str]:
        """The files that reports list with it, relative to the run directory."""
        return []

    def as_baseline(self) -> Self:
        """Return the part of it that a later run copies to compare with."""
        return self


class Attempt(Record, frozen=True, kw_only=True):
    """One try of one check on one stack."""

    format: int = FORMAT
    check: str
    fingerprint: str
    arm: Arm
    number: int
    # The session that made it, from 1, and the round of launches within that session, from 0.
    session: int = field(name="sitting")
    round: int = 0
    outcome: Outcome
    summary: str = ""
    cause: Cause | None = None
    # Of a test file: why each of its other tests failed.
    other_causes: list[Cause] = []
    # Of a test file: each test that it defines or ran.
    tests: list[TestResult] = []
    started: float
    seconds: float = 0.0
    # It went no further than the launch of its server: that failed, or was all that a rerun had to show.
    is_of_launch: bool = False
    # Several nodes are separated by commas.
    host: str = ""
    gpus: list[Gpu] = []
    image: str | None = None
    exit_code: int | None = None
    # Relative to the run directory.
    log: str | None = None
    artifacts: list[str] = []
    evidence: Tagged[Evidence] | None = None
    reused_from: str | None = None
    # The session that copied it from that run.
    reused_in: int | None = None
    # Its inputs have changed since, so it does not count.
    is_stale: bool = False
    # Of a try at another commit: a file that differs there, and whose version of today was opened meanwhile.
    opened: str | None = None

    def __post_init__(self) -> None:
        decode_tagged(self, "evidence", Evidence, "evidence_type")

    @property
    def has_run(self) -> bool:
        """False for a record that only says why the check was skipped."""
        return self.outcome != "untested" or self.log is not None

    @property
    def has_been_tried(self) -> bool:
        """Whether it reached the stack. A server at a URL leaves no log."""
        return self.log is not None or self.outcome in ("completed", "failed")


class Source(Record, frozen=True, kw_only=True):
    """The state of the git checkout."""

    commit: str
    # Hashes of the tracked files that differ from the commit.
    changes: dict[str, str] = {}
    # A hash of all tracked files.
    content: str = ""


class Origin(Record, frozen=True, kw_only=True):
    """The web addresses of a run's repository, pull request and CI job."""

    repository: str | None = None
    pull_request: str | None = None
    job: str | None = None


class PinnedImage(Record, frozen=True, kw_only=True):
    # Both are empty for an image that has only been resolved.
    runtime: str = field(name="engine")
    id: str
    # NAME@sha256:..., by which any machine can pull it. None for an image that only this machine has.
    digest: str | None = None
    # The tag that a pattern or a build resolved to.
    tag: str | None = None
    # For an image with set-up layers, the one beneath them.
    base: str | None = None
    # For a pattern's match, the least `max_age` that it was found to meet.
    fresh_within: float | None = None
    # The image's variables that matter when a container's variables are set.
    env: dict[str, str] = {}
    # The user that the image runs as, unless that is root.
    user: str = ""

    @property
    def identity(self) -> str:
        return self.digest or self.id

    @property
    def short_id(self) -> str:
        return Path(self.id).name.removeprefix("sha256:")[:16]


class RunInfo(Record, frozen=True, kw_only=True):
    """The state of a run, and what the names in its plan resolved to."""

    format: int = FORMAT
    id: str
    created: float
    seatrial: str
    sessions: int = field(name="sittings", default=1)
    executor: str = DEFAULT_EXECUTOR
    # A session has submitted jobs to a queue, and has not seen them all end.
    is_open: bool = False
    # The newest run in the state directory when this one last started or stopped, which orders runs that overlap.
    newest_run: str | None = None
    source: Source | None = None
    origin: Origin | None = None
    images: dict[str, PinnedImage] = {}
    # The commit of each branch that replaces a component, by NAME=REF.
    refs: dict[str, str] = {}
    # By each environment's `software_key`.
    inventories: dict[str, Inventory] = field(name="fingerprints", default_factory=dict)
    # The name and the default of each `ARG`, by each environment's `dockerfile_key`.
    build_defaults: dict[str, list[tuple[str, str]]] = {}
    faults: list[StackFault] = []
    # Notes for the report, such as what preflight could not check or was told to waive.
    notes: list[str] = field(name="remarks", default_factory=list)


class InputScope(Record, frozen=True, kw_only=True):
    """The inputs of some checks. A path is relative to the manifest's directory, or absolute outside the checkout."""

    # They run code from the checkout, which may read any file in it.
    reads_source: bool
    # The paths that the manifest names, and the programs and code that the machine provides.
    named: list[str]
    provided: list[str] = []
    # Hashes of variables and installed packages, by the name that messages give each.
    facts: dict[str, str] = {}


class Inputs(Record, frozen=True, kw_only=True):
    """What the results of one session depended on. It holds names and hashes, and never a value."""

    format: int = FORMAT
    session: int = field(name="sitting")
    # The hash of each file of the checkout and of the scopes, except those that runs have written.
    files: dict[str, str]
    # Files that received a session's output. They are ignored when inputs are compared.
    logs: list[str] = []
    scopes: dict[str, InputScope]
    # The key of each check's scope, by the check's id.
    checks: dict[str, str]
    # A hash of the untracked files that a checkout of another commit shares, and whether there was code besides.
    untracked: str = ""
    has_new_code: bool = False
    # Why the list of files is incomplete.
    doubt: str | None = None
    # The session ended in order, and recorded which files its checks had written.
    is_closed: bool = False

    def scope_of(self, check_id: str) -> InputScope:
        return self.scopes[self.checks[check_id]]


class Failure(Exception):
    """Raised by a check or a launch that could not give evidence.

    Unless `outcome` is given, a fault of the infrastructure blocks the check, and any other cause fails it.
    """

    def __init__(
        self, summary: str, cause: Cause | str, *, outcome: Outcome | None = None, evidence: Evidence | None = None
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.cause = finding(cause, summary) if isinstance(cause, str) else cause
        self.outcome: Outcome = outcome or ("blocked" if self.cause.kind in INFRASTRUCTURE_KINDS else "failed")
        self.evidence = evidence


# Why a check did not run. A string leaves it untested, and a `Failure` is recorded with its cause.
SkipReason = Failure | str
