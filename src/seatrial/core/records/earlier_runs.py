"""What a run copies from earlier runs, so that it can be judged without them: baselines, tests and failures."""

from typing import Literal

from msgspec import field

from seatrial.core.records.base import Record, Tagged, decode_tagged
from seatrial.core.records.cause import Cause
from seatrial.core.records.inventory import Difference
from seatrial.core.records.results import FORMAT, Evidence, TestResult

# The start of the "baseline" part in the definition of a check that is compared with stored runs.
STORED = "stored:"


class StoredResult(Record, frozen=True, kw_only=True):
    """The candidate's result for one check in one stored run."""

    run: str
    # The model of the GPUs that it really ran on.
    gpu: str | None = None
    evidence: list[Tagged[Evidence]] = []
    # A test file's own metrics.
    metrics: dict[str, float] = {}

    def __post_init__(self) -> None:
        decode_tagged(self, "evidence", Evidence, "evidence_type")


class StoredBaseline(Record, frozen=True, kw_only=True):
    """The stored results that one check is compared with."""

    format: int = FORMAT
    # The results that set the level, and those that show the spread between runs. Oldest first.
    results: list[StoredResult] = []
    history: list[StoredResult] = []
    # The oldest results that were kept. A comparison with them shows small losses that have added up.
    anchor: list[StoredResult] = []
    # Why there are no results.
    skip_reason: str | None = field(name="obstacle", default=None)
    # How what they measured differs from this check.
    differences: list[str] = []
    allow_unlike: bool = False


class EarlierTests(Record, frozen=True, kw_only=True):
    """The tests of one file, as another run reported them."""

    # That run, as messages name it.
    where: str
    tests: list[TestResult]
    # What has changed since: the file itself; any of the source; and the stack or its software.
    is_edited: bool = False
    has_other_source: bool = False
    has_other_stack: bool = False
    # Of an edited file: the tests whose origin is as it was, and the names of the test functions that it still defines.
    unedited: list[str] = []
    still_defined: list[str] = []


class GoneFile(Record, frozen=True, kw_only=True):
    """A test file that ran before, and that its suite no longer takes."""

    id: str
    entry: str
    variant: str
    file: str
    hardware: str
    # Equal for runs on the same kind and number of GPUs.
    place: str
    advisory: bool
    ran_in: str
    # Why its absence does not count.
    excuse: str | None = None


class Coverage(Record, frozen=True, kw_only=True):
    """The tests that earlier runs ran, by which lost tests are found."""

    format: int = FORMAT
    # By check id.
    earlier: dict[str, list[EarlierTests]] = {}
    gone: list[GoneFile] = []
    is_accepted: bool = False


class Earlier(Record, frozen=True, kw_only=True):
    """How a check ended in an earlier run. A pass with a `signature` was a pass on a retry."""

    run: str
    has_passed: bool
    signature: str | None = None
    image: str | None = None
    commit: str | None = None
    stack: str | None = None
    # `source` hashes the checkout, if it is in git. `state` also hashes the stack, its inventory and the check.
    source: str | None = None
    state: str | None = None
    has_local_changes: bool = False
    # Every way in which it failed. None where only the signature is known.
    causes: list[Cause] | None = None


class CheckPast(Record, frozen=True, kw_only=True):
    # Newest first.
    outcomes: list[Earlier] = []
    # What changed in the stack since the check last passed, and the tag of the image on which it passed.
    differences: list[Difference] = []
    good_tag: str | None = None
    # For a build, the tag of the base image from which that one was built.
    good_base: str | None = None
    # And the name and the default of each `ARG` that its manifest left to the Dockerfile.
    good_defaults: list[tuple[str, str]] = []
    # This run's hashes, as in `Earlier`.
    source: str | None = None
    state: str | None = None
    # Why the baseline may have run the change too, so that a failure there excuses nothing. For a failed build or
    # set-up step, why an earlier pass does not blame the change.
    doubt: str | None = None
    # A file that a run wrote, for want of which the other commit may have skipped a test.
    withheld: str | None = None


class Swap(Record, frozen=True, kw_only=True):
    """A failed check that was run again with one component, package, build argument or base image put back."""

    signature: str
    check: str
    component: str
    ref: str
    result: Literal["good", "bad", "skip"]
    summary: str
    # After a pass: how the check then ended with nothing put back.
    control: Literal["good", "bad", "skip"] | None = None


class Past(Record, frozen=True, kw_only=True):
    """The history by which blame explains a run's failures."""

    format: int = FORMAT
    checks: dict[str, CheckPast] = {}
    swaps: list[Swap] = []
