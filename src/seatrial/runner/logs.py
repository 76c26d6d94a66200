"""Find the logs of a run's checks, while it runs and afterwards."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from seatrial.analysis.verdict import judge_run
from seatrial.core.errors import UsageError
from seatrial.core.jsonlines import decode_lines
from seatrial.core.records.jobs import EVENTS_FILE, JobEvent
from seatrial.core.records.plan import Arm, Check, Job
from seatrial.core.store import Run
from seatrial.planning.narrowing import answers_to, is_among, names_nothing

_POLL_SECONDS = 0.25
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Log:
    # The check, or the build or set-up step, that wrote it.
    subject: str
    path: Path


class RunLogs:
    """The logs of the checks that a pattern names, or of all, on one arm."""

    def __init__(self, run: Run, pattern: str | None, arm: Arm) -> None:
        self._run, self._pattern, self._arm = run, pattern, arm
        plan = run.plan()
        self._checks = [(job, c) for job, c in plan.checks() if pattern is None or answers_to(job, c, pattern)]
        if pattern and not (self._checks or self._of_faults()):
            raise UsageError(names_nothing(plan.jobs, pattern))

    def latest(self, attempt: int | None = None) -> list[Log]:
        """Return each check's log. Without a pattern, those that did not pass stand for all, if there are any."""
        reports = {check.id: check for check in judge_run(self._run).checks}
        found = self._of_faults() if attempt is None else []
        events = self._events()
        for job, check in self._checks:
            # On the candidate, an experiment only repeats an attempt.
            tried = self._run.experiments(check) if attempt or self._arm == "baseline" else []
            tried = sorted([*self._run.all_attempts(check), *tried], key=lambda one: one.number)
            own = [one for one in tried if one.log and attempt in (None, one.number)]
            names = [one.log for one in own if attempt or one.arm == self._arm]
            if attempt is None:
                # The report names the attempt that decided the status, which a later rerun for blame does not.
                names += [name for name in names if name == reports[check.id].log]
                names += [] if _is_done(check, events[job.id]) else self._announced(check, events[job.id])
            found += [Log(check.id, self._run.directory / name) for name in names[-1:] if name]
        failed = [log for log in found if reports[log.subject].status in ("fail", "inconclusive")]
        return _distinct(failed if failed and self._pattern is None else found)

    def follow(self) -> Iterator[tuple[Log, bytes]]:
        """Yield what each log holds and then gains, until the checks or the run have ended."""
        offsets = dict.fromkeys(self.latest(), 0)
        while True:
            # The state is read first, so that what is written before the end is not missed.
            has_ended, events = not is_going(self._run), self._events()
            logs = [
                Log(check.id, self._run.directory / name)
                for job, check in self._checks
                for name in self._announced(check, events[job.id])
            ]
            steps = (self._run.directory / "images").glob("*.log") if self._pattern is None else ()
            offsets = {
                log: offsets.get(log, 0) for log in _distinct([*offsets, *(Log(p.stem, p) for p in steps), *logs])
            }
            for log in offsets:
                for chunk in read_log(log, offsets[log]):
                    offsets[log] += len(chunk)
                    yield log, chunk
            # A failed test runs on the baseline only after its own job has ended.
            may_end = self._pattern and (offsets or self._arm == "candidate")
            if has_ended or (may_end and all(_is_done(check, events[job.id]) for job, check in self._checks)):
                return
            time.sleep(_POLL_SECONDS)

    def origin(self) -> str | None:
        """Return the earlier run from which a result on this arm was taken, without its log."""
        run = self._run
        tried = (one for _, check in self._checks for one in (*run.all_attempts(check), *run.experiments(check)))
        return next((one.reused_from for one in tried if one.reused_from and one.arm == self._arm), None)

    def _of_faults(self) -> list[Log]:
        """Return the logs of failed builds and set-up steps: those that are named, or that held a named check back."""
        jobs = {job.id for job, _ in self._checks}
        return [
            Log(fault.id, self._run.directory / fault.log)
            for fault in self._run.info().faults
            if fault.log and fault.arm == self._arm
            if self._pattern is None or is_among(fault.id, self._pattern) or not jobs.isdisjoint(fault.jobs)
        ]

    def _events(self) -> dict[str, list[JobEvent]]:
        jobs: dict[str, Job] = {job.id: job for job, _ in self._checks}
        files = {name: self._run.job_dir(name) / EVENTS_FILE for name in jobs}
        lines = {name: file.read_bytes().splitlines() if file.exists() else [] for name, file in files.items()}
        return {name: list(decode_lines(own, JobEvent)) for name, own in lines.items()}

    def _announced(self, check: Check, events: list[JobEvent]) -> list[str]:
        """Return the logs that the job's worker has started for a check. A server's log serves all its checks."""
        own = (one for one in events if one.kind == "launch" or one.subject == check.id)
        return [one.log for one in own if one.log and one.arm == self._arm]


def is_going(run: Run) -> bool:
    """Whether a session is at work on the run, or its queued jobs have yet to end."""
    try:
        with run.locked():
            is_open = run.info().is_open
    except UsageError:
        return True
    files = run.directory.glob(f"jobs/*/{EVENTS_FILE}") if is_open else ()
    return any(all(one.kind != "end" for one in decode_lines(f.read_bytes().splitlines(), JobEvent)) for f in files)


def read_log(log: Log, offset: int = 0) -> Iterator[bytes]:
    """Yield a log's bytes from an offset on. A log that has not been created yet has none."""
    if log.path.is_file():
        with log.path.open("rb") as file:
            file.seek(offset)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _is_done(check: Check, events: list[JobEvent]) -> bool:
    return any(event.kind == "done" and event.subject == check.id for event in events)


def _distinct(logs: list[Log]) -> list[Log]:
    first: dict[Path, Log] = {}
    for log in logs:
        first.setdefault(log.path, log)
    return list(first.values())
