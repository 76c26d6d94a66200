"""The flags that select part of a manifest, or describe an event to its triggers."""

import argparse
import os
from pathlib import Path

from msgspec.structs import replace

from seatrial.cli.flags import add_accept_flag, add_manifest_flag, add_unlike_flag, comma_separated
from seatrial.core.errors import UsageError
from seatrial.core.records.selection import Event, Selection, from_payload, named_event

_OF_CHANGE = ("push", "pull_request")
# The kinds of event that each flag can describe.
_EVENT_KINDS = {
    "label": ("pull_request",),
    "draft": ("pull_request",),
    "branch": _OF_CHANGE,
    "changed": _OF_CHANGE,
    "base": _OF_CHANGE,
    "cron": ("schedule",),
}


def _add_event_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the event, for the manifest's triggers").add_argument
    add("--event", metavar="KIND", help="the kind of event: schedule, push, pull_request, merge_group, manual or call")
    add("--event-file", type=Path, metavar="FILE", help="read the event from GitHub's JSON; flags add to it")
    add("--label", action="append", metavar="NAME", help="a label of the pull request (repeatable)")
    add("--draft", action="store_true", help="treat the pull request as a draft")
    add("--branch", metavar="NAME", help="the branch that was pushed to, or the pull request's base branch")
    add("--changed", action="append", metavar="PATH", help="a file that the event changed (repeatable)")
    add("--base", metavar="REF", help="ask git for the files that changed since this commit")
    add("--cron", metavar="TIME", help="the schedule that is due, as written in the manifest")
    add("--trigger", metavar="NAME", help="use this trigger, whatever its conditions")


def _event_from(args: argparse.Namespace) -> Event | None:
    event = None
    if args.event_file:
        from seatrial.integrations.github.job_environment import read_payload

        event = from_payload(args.event, read_payload(args.event_file))
    elif args.event:
        event = named_event(args.event)
    for flag, kinds in _EVENT_KINDS.items():
        if getattr(args, flag) and (event is None or event.kind not in kinds):
            raise UsageError(f"--{flag} describes a {' or '.join(kinds)}. Add --event {kinds[-1]}, or leave it out.")
    if event is None:
        return None
    if args.base:
        _require_commit(args)
    return replace(
        event,
        labels=event.labels + [label.strip() for label in args.label or ()],
        is_draft=event.is_draft or args.draft,
        branch=args.branch or event.branch,
        changed=[path.strip().replace("\\", "/") for path in args.changed] if args.changed else None,
        has_given_changes=bool(args.changed),
        base=args.base or event.base,
        cron=args.cron or event.cron,
    )


def _require_commit(args: argparse.Namespace) -> None:
    from seatrial.core.git import resolve_ref
    from seatrial.planning.manifest.load import find_manifest

    if resolve_ref(find_manifest(args.file).parent, args.base) is None:
        raise UsageError(f"--base: git knows no commit '{args.base}' here. Fetch it, or check its name.")


def add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_manifest_flag(parser)
    add("--stack", metavar="STACK", help="the candidate stack")
    add("--baseline", metavar="STACK", help="the stack to compare the candidate with")
    add("--baseline-ref", metavar="REF", help="compare with the manifest, source and images of this git commit")
    add("--baseline-run", metavar="RUN", help="compare with a stored run, `last-pass` or `history` instead")
    add_unlike_flag(parser)
    add_accept_flag(parser)
    add("--only", action="append", metavar="GLOB,...", help="select suites, recipes, jobs, checks or FILE::TEST")
    add("--hardware", action="append", metavar="NAME,...", help="select the jobs for this hardware")
    add("--image", action="append", metavar="[FOR=]IMAGE", help="the candidate's image, or that FOR a recipe or GPU")
    add("--set", action="append", metavar="NAME=REF", help="override a component of the candidate, or a variable")
    add("--changed-since", metavar="REF", help="select the benchmark points that changed since this commit")
    add(
        "--baseline-results",
        action="append",
        metavar="PATH",
        help="compare speed with raw results of InferenceX, vLLM or SGLang in this file or directory",
    )
    add("--continue-on-error", action="store_true", help="go on after a failure, despite any `fail_fast`")
    _add_event_flags(parser)


def selection_from(args: argparse.Namespace) -> Selection:
    return Selection(
        stack=args.stack,
        baseline=args.baseline,
        baseline_ref=args.baseline_ref,
        baseline_run=args.baseline_run,
        allow_unlike=args.allow_unlike,
        accept_lost=args.accept_lost,
        only=comma_separated(args.only, "--only"),
        hardware=comma_separated(args.hardware, "--hardware"),
        changed_since=args.changed_since,
        baseline_results=[os.path.abspath(path) for path in args.baseline_results or ()],  # noqa: PTH100
        images={arch: image for arch, _, image in (v.rpartition("=") for v in args.image or ()) if image.strip()},
        settings=_parse_settings(args.set or []),
        fail_fast=getattr(args, "fail_fast", False),
        continue_on_error=args.continue_on_error,
        event=_event_from(args),
        trigger=args.trigger,
    )


def _parse_settings(pairs: list[str]) -> dict[str, str]:
    """The values of --set, by name. An empty value is dropped, so that a workflow can pass on a blank input."""
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--set '{pair}': expected NAME=REF, such as aiter=v0.1.12.")
    return {name.strip(): ref.strip() for name, ref in (pair.split("=", 1) for pair in pairs) if ref.strip()}
