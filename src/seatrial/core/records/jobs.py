"""The files in a job's directory: what its worker is to do, and the progress that the worker reports."""

from pathlib import Path
from typing import Literal

from msgspec import field

from seatrial.core.records.base import Record
from seatrial.core.records.gpus import Gpu
from seatrial.core.records.plan import Arm, Job
from seatrial.core.records.results import FORMAT, PinnedImage

SPEC_FILE = "order.json"
SUBMISSION_FILE = "ticket.json"
EVENTS_FILE = "events.jsonl"
LOG_FILE = "worker.log"
# The traceback of a fault in Seatrial itself. It stays until the job's next worker starts.
CRASH_FILE = "crash.txt"

EventKind = Literal["launch", "start", "done", "dirty", "note", "end"]


class JobSpec(Record, frozen=True, kw_only=True):
    """All that a worker needs to run one job."""

    format: int = FORMAT
    # The manifest's directory, in which the worker must start.
    root: str
    session: int = field(name="sitting")
    # The job holds only the checks that are still to run.
    job: Job
    # The arm on which test files run.
    arm: Arm = "candidate"
    # Its attempts only inform blame, and are stored apart from those that are judged.
    is_experiment: bool = False
    # None lets the worker choose among the GPUs that it can see.
    gpus: list[Gpu] | None = None
    images: dict[str, PinnedImage]
    refs: dict[str, str] = {}
    # The worker runs on another machine than the one that prepared its images.
    is_remote: bool = False
    # The name of the snapshot that the checkout must still match.
    snapshot: str | None = field(name="source", default=None)
    # The files in which today's source differs from the commit that its experiments run.
    changed: list[str] = []
    canaries: list[str]
    fail_fast: bool
    alpha: float

    @property
    def decides(self) -> bool:
        """Whether it tries the candidate for the verdict, and not to explain what has been tried."""
        return self.arm == "candidate" and not self.is_experiment

    # Under a budget: the seconds from its start within which a further round of launches must end.
    allowance: float | None = None


class JobEvent(Record, frozen=True, kw_only=True):
    """A worker's report of progress. Results are in their own files, and nothing is judged from events."""

    kind: EventKind
    # The id of a job or a check, or the key of a GPU whose memory does not clear.
    subject: str
    text: str = ""
    node: str = ""
    arm: Arm = "candidate"
    log: str | None = None
    # Unix time on the worker's machine. Later plans take their load times from it.
    at: float = 0.0


def crash_files(run_dir: Path) -> list[Path]:
    return sorted(run_dir.glob(f"jobs/*/{CRASH_FILE}"))
