"""The `seatrial logs` command."""

import argparse
import sys
from collections.abc import Iterable

from seatrial.cli.flags import add_manifest_flag, count_from, state_from
from seatrial.cli.output import note, print_json
from seatrial.core.errors import UsageError
from seatrial.core.store import find_run
from seatrial.report.wording import one_line
from seatrial.runner.logs import Log, RunLogs, read_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("check", nargs="?", metavar="CHECK", help="a name or glob, as for --only (default: what failed, or else all)")
    add("--run", metavar="RUN", help="a stored run's id or directory (default: the latest)")
    add("--baseline", action="store_true", help="show the baseline's log, and not the candidate's")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--follow", action="store_true", help="keep printing until the check, or the run, has ended")
    add("--attempt", type=count_from(1), metavar="N", help="show this attempt, on whichever stack it ran")
    add_manifest_flag(parser)


def run(args: argparse.Namespace) -> None:
    """Show or follow the log of a check. Each log's heading goes to standard error.

    It exits 0 whatever the verdict.
    """
    if args.file and not args.file.exists():
        raise UsageError(f"-f names the manifest, and there is no {args.file}. To follow a log, use --follow.")
    if args.follow and args.json:
        raise UsageError("--json prints one document, so it cannot follow a log. Drop one of the two flags.")
    stored = find_run(state_from(args), args.run)
    found = RunLogs(stored, args.check, "baseline" if args.baseline else "candidate")
    if args.follow:
        _print(found.follow())
        return
    logs = found.latest(args.attempt)
    if not any(log.path.is_file() for log in logs):
        why = "its logs were deleted" if logs else "nothing that was asked for has run"
        if not (logs or args.attempt) and (origin := found.origin()):
            why = f"it took that result from run {origin}"
        raise UsageError(f"run {stored.id} has no such log, as {why}. `seatrial report` shows its checks.")
    if args.json:
        texts = {log: b"".join(read_log(log)).decode(errors="replace") for log in logs}
        rows = [{"check": log.subject, "path": str(log.path), "text": text} for log, text in texts.items()]
        print_json({"run": stored.id, "logs": rows})
    else:
        _print((log, chunk) for log in logs for chunk in read_log(log))


def _print(chunks: Iterable[tuple[Log, bytes]]) -> None:
    current = None
    for log, chunk in chunks:
        if log != current:
            note(one_line(f"==> {log.subject}: {log.path}"))
            current = log
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
