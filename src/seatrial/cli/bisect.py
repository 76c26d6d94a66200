"""The `seatrial bisect` command."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from seatrial.analysis.verdict import judge_run
from seatrial.cli.flags import add_manifest_flag, comma_separated, count_from, flag_type, state_from
from seatrial.cli.output import note, print_result
from seatrial.core.errors import ExitCode, UsageError
from seatrial.core.plugins.executor import EXECUTORS
from seatrial.core.records.inventory import describe
from seatrial.core.store import find_run
from seatrial.core.units import counted, parse_fraction
from seatrial.report.wording import one_line

if TYPE_CHECKING:
    from seatrial.runner.bisect.search import SearchResult

_MAX_DIFFERENCES = _MAX_SKIPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("check", nargs="?", metavar="CHECK", help="a failed check (default: the quickest with the run's first cause)")
    add("--run", metavar="RUN", help="the run in which the check failed (default: the latest)")
    add_manifest_flag(parser)
    add("--over", metavar="WHAT", help="search `images`, `base`, `source`, a component or a build argument")
    add("--good", metavar="TAG_OR_REF", help="a good version (default: the baseline's, or the last one that passed)")
    add("--bad", metavar="TAG_OR_REF", help="a bad version (default: the one in the run)")
    add("--pattern", metavar="P", help="the tag pattern of the images to search (default: the stack's)")
    add("--refs", action="append", metavar="REF,...", help="the refs of the component or build argument, oldest first")
    add(
        "--confidence",
        type=flag_type(parse_fraction),
        default=0.95,
        metavar="P",
        help="stop at this certainty (default: 95%%)",
    )
    add("--max-tries", type=count_from(1), default=100, metavar="N", help="the limit for each search (default: 100)")
    add("--restart", action="store_true", help="discard the results of an earlier bisection")
    add("--executor", choices=EXECUTORS, help="where the checks run (default: the run's executor)")


def run(args: argparse.Namespace) -> int:
    """Find the image or commit that introduced a failure. If it is interrupted, the same command continues the search.

    It exits 0 if it finds the culprit, and 3 otherwise.
    """
    from seatrial.runner.bisect.search import IMAGES, SOURCE, BisectOptions, Bisector
    from seatrial.runner.bisect.variation import find_failed_check

    if not 0.5 <= args.confidence < 1:
        raise UsageError("--confidence is at least 50% and less than 100%.")
    if args.refs and args.over in (None, IMAGES, SOURCE):
        raise UsageError("--refs are those of a component or a build argument. Name it with --over.")
    stored = find_run(state_from(args), args.run)
    subject = find_failed_check(stored, judge_run(stored), args.check)
    request = BisectOptions(
        over=args.over,
        good=args.good,
        bad=args.bad,
        pattern=args.pattern,
        refs=tuple(comma_separated(args.refs, "--refs")),
        confidence=args.confidence,
        max_tries=args.max_tries,
        restart=args.restart,
        executor=args.executor,
    )
    note(one_line(f"bisecting {subject.report.id}: {subject.cause.text}"))
    with stored.locked():
        stages = Bisector(subject, request, lambda message: note(one_line(message))).run()
    found = [stage for stage in stages if stage.is_settled and stage.suspects]
    culprit, probability = (found[-1].culprit, found[-1].probability) if found else (None, None)
    document: dict[str, object] = {"run": stored.id, "check": subject.report.id, "cause": subject.cause}
    document |= {"culprit": culprit, "probability": probability, "stages": stages}
    print_result(args, document, (line for stage in stages for line in _lines(stage)))
    return ExitCode.PASS if found else ExitCode.INCONCLUSIVE


def _lines(stage: "SearchResult") -> Iterator[str]:
    from seatrial.runner.bisect.search import IMAGES, LOCAL_CHANGES, SOURCE
    from seatrial.runner.bisect.suspects import BASE

    what = {IMAGES: "image", BASE: "base image", SOURCE: "commit"}.get(stage.over, f"ref of {stage.over}")
    if stage.finding == "untried":
        skipped = [one for one in stage.tries if one.result == "skip"]
        yield f"no first bad {what} is shown, as an end of the search gave no result: name others with --good or --bad"
        yield from (f"  skipped {one_line(f'{one.candidate}: {one.summary}')}" for one in skipped[:_MAX_SKIPS])
        return
    if stage.finding == "good-end-fails":
        finding = f"the oldest {what} fails too: name an older one with --good"
    elif stage.finding == "not-reproduced":
        finding = f"the failure does not come back on the newest {what}"
    elif stage.culprit == LOCAL_CHANGES:
        finding = "the cause is in the local changes, and in no commit"
    elif stage.culprit:
        finding = f"the first bad {what} is {stage.culprit}"
    elif len(stage.suspects) > 1:
        finding = f"the first bad {what} is one of these, as some could not be tried: {', '.join(stage.suspects)}"
    else:
        finding = f"no first bad {what} is shown"
    basis = f"probability {min(stage.probability, 0.999):.1%}, {counted(len(stage.tries), 'try', 'tries')}"
    yield one_line(f"{'' if stage.is_settled else 'not settled; so far '}{finding} ({basis})")
    details = [stage.description, stage.last_good and f"the last good one is {stage.last_good}"]
    details += [describe(change) for change in stage.differences[:_MAX_DIFFERENCES]]
    if len(stage.differences) > _MAX_DIFFERENCES:
        details.append(f"and {len(stage.differences) - _MAX_DIFFERENCES} more")
    yield from (f"  {one_line(detail)}" for detail in details if detail)
