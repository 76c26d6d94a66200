"""The part of a manifest that a run takes, and how it is to run."""

import re
from typing import Any, Literal, get_args

from msgspec import field
from msgspec.structs import replace

from seatrial.core.errors import UsageError, suggest
from seatrial.core.records.base import Record

EventKind = Literal["schedule", "push", "pull_request", "manual", "call"]
# A merge queue's event is a pull request to everything but a trigger.
TriggerEvent = Literal[EventKind, "merge_group"]
_GITHUB_NAMES: dict[str, TriggerEvent] = {"workflow_dispatch": "manual", "workflow_call": "call"}
_KINDS: dict[str, TriggerEvent] = {kind: kind for kind in get_args(TriggerEvent)} | _GITHUB_NAMES
_REF_LINE = re.compile(r"^ci-([\w-]{1,100})-(?:pr|ref):[ \t]*(\S.*)", re.IGNORECASE | re.MULTILINE)
# A pull request's template may show such a line as an example, in a comment or a block of code.
_QUOTED = re.compile(r"<!--.*?(?:-->|\Z)|```.*?(?:```|\Z)", re.DOTALL)
_MAX_REF_LENGTH = 256
_PAYLOAD_KEYS = {
    "pull_request": "pull_request",
    "merge_group": "merge_group",
    "schedule": "schedule",
    "after": "push",
    "inputs": "manual",
}


class Event(Record, frozen=True, kw_only=True):
    """The GitHub event that started a run. A field that is None is unknown, and then filters nothing out."""

    kind: EventKind
    cron: str | None = None
    # The branch that was pushed to, or that is to be merged into. Empty for a tag.
    branch: str | None = None
    # The pull request's number.
    number: int | None = None
    labels: list[str] = []
    is_draft: bool = False
    is_closed: bool = False
    # It is a group of pull requests in a merge queue.
    is_queued: bool = False
    # What the description gives as the ref of each component, by its name in lower case. The text is untrusted.
    refs: dict[str, str] = {}
    # Somebody asked for checks on this pull request by name.
    is_asked_for: bool = False
    # What a push, a manual run or a call tests, if that is not a branch that ships.
    other_source: str | None = None
    # The commits between which the change lies.
    base: str | None = None
    head: str | None = None
    # What `base` was before it was resolved, such as a branch.
    target: str | None = None
    # The changed files, relative to the manifest. A name with a final slash stands for any file in that directory.
    changed: list[str] | None = None
    # The command line named them, so a resume does not ask git.
    has_given_changes: bool = False
    # The manifest's directory, within its repository.
    directory: str = field(name="folder", default="")


class Diff(Record, frozen=True, kw_only=True):
    """What a push or a pull request changes."""

    # As in `Event.changed`. The manifest's directory within the repository is `directory`.
    files: list[str]
    directory: str = ""
    # The changed inputs of each build that has any.
    builds: dict[str, list[str]] = {}


def named_event(name: str) -> Event:
    """Return an event of the kind that has this name, Seatrial's or GitHub's."""
    if (kind := _KINDS.get(name.strip().lower().replace("-", "_"))) is None:
        raise UsageError(f"there is no event '{name}'. {suggest(name, _KINDS)}")
    return Event(kind="pull_request", is_queued=True) if kind == "merge_group" else Event(kind=kind)


def from_payload(name: str | None, payload: dict[str, Any]) -> Event:
    """Read the JSON that GitHub gives a workflow. Without a name, the payload's keys tell which event it is."""
    name = name or next((kind for key, kind in _PAYLOAD_KEYS.items() if key in payload), None)
    if name is None:
        raise UsageError("the event's file does not show which event it is. Name it with --event.")
    event = named_event(name)
    kind = event.kind
    if event.is_queued:
        branch = text_at(payload, "merge_group", "base_ref")
        base = text_at(payload, "merge_group", "base_sha")
        return replace(event, branch=branch and branch.removeprefix("refs/heads/"), base=base)
    if kind == "schedule":
        return Event(kind=kind, cron=text_at(payload, "schedule"))
    if kind == "push":
        ref = text_at(payload, "ref")
        branch = None if ref is None else re.sub(r"^refs/(heads/|tags/.*)", "", ref)
        return Event(kind=kind, branch=branch, base=text_at(payload, "before"), other_source=other_source_in(payload))
    if kind != "pull_request":
        return Event(kind=kind, other_source=other_source_in(payload))
    request = payload.get("pull_request")
    if not isinstance(request, dict) or not isinstance(labels := request.get("labels") or [], list):
        raise UsageError("the event's file describes no pull request. Check the file, and --event.")
    return Event(
        kind=kind,
        branch=text_at(request, "base", "ref"),
        number=number if isinstance(number := request.get("number"), int) else None,
        labels=[name for label in labels if (name := text_at(label, "name"))],
        refs=described_refs(text_at(request, "body") or ""),
        is_draft=request.get("draft") is True,
        is_closed=request.get("state") == "closed",
        base=text_at(request, "base", "sha"),
        head=text_at(request, "head", "sha"),
    )


def other_source_in(payload: dict[str, Any], ref: str | None = None) -> str | None:
    """Return what the event tests, unless it is the default branch. `ref` is the workflow's input."""
    default, own = text_at(payload, "repository", "default_branch"), text_at(payload, "ref") or ""
    if ref:
        return None if ref.removeprefix("refs/heads/") == default else f"ref {ref[:_MAX_REF_LENGTH]}"
    if payload.keys() & {"pull_request", "merge_group"}:
        return "pull request"
    branch = own.removeprefix("refs/heads/")
    return f"branch {branch}" if default and not own.startswith("refs/tags/") and branch not in ("", default) else None


def described_refs(description: str) -> dict[str, str]:
    """Return what the lines `ci-NAME-pr: REF` and `ci-NAME-ref: REF` of a description give for each name."""
    lines = _REF_LINE.findall(_QUOTED.sub("", description))
    return {name.lower().replace("-", "_"): ref.strip().strip("`")[:_MAX_REF_LENGTH] for name, ref in lines}


def text_at(value: object, *path: str) -> str | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None


class Selection(Record, frozen=True, kw_only=True):
    """What the command line asked for, so that a resumed run asks for the same."""

    stack: str | None = None
    baseline: str | None = None
    baseline_ref: str | None = None
    # The commit that the baseline's ref stood for when the run was planned, by that ref.
    commits: dict[str, str] = {}
    only: list[str] = []
    hardware: list[str] = []
    changed_since: str | None = None
    baseline_results: list[str] = []
    # A stored run, `last-pass` or `history`, to compare with instead of a stack.
    baseline_run: str | None = None
    allow_unlike: bool = False
    # Tests that ran before and do not now count as removed on purpose.
    accept_lost: bool = False
    # The candidate's image by hardware, architecture or vendor; and the refs of its components, or its variables.
    images: dict[str, str] = {}
    settings: dict[str, str] = {}
    fail_fast: bool = False
    # How often a job is tried again after an infrastructure fault, and how many jobs one cause may fail.
    retries: int = 1
    cancel_after: int | None = None
    # Overrules `fail_fast`, here and in suites.
    continue_on_error: bool = False
    event: Event | None = None
    trigger: str | None = None
    # The event chose the trigger, and the command line did not name it.
    has_trigger_of_event: bool = False
    # What the trigger selects and in which order, and what admits registered tests.
    scope: list[str] = []
    stages: list[list[str]] = []
    cadence: str | None = None
    # The trigger's builds, and what the pull request's labels ask for whatever it changes.
    builds: list[str] = []
    added: list[str] = []
    # `hardware` is the trigger's and not the command line's, so an edited test file may run outside it.
    has_hardware_of_trigger: bool = False
    # The trigger selects no tests of its own: it only builds, or its `paths` do not match.
    has_only_edited_tests: bool = False
    # None if there is no change, or git cannot tell what it is.
    diff: Diff | None = None
    labels: list[str] = []

    @property
    def is_scheduled(self) -> bool:
        return self.event is not None and self.event.kind == "schedule"

    @property
    def why_unofficial(self) -> str | None:
        """Why the run does not speak for the default branch's stack as the manifest defines it, or None if it does."""
        event = self.event
        if event and event.kind == "pull_request":
            return f"pull request at {event.head[:10]}" if event.head else "pull request"
        return self.experiment or (event.other_source if event else None)

    @property
    def experiment(self) -> str | None:
        """What the command line changed in the stack, if anything. A scheduled run's own image is no experiment."""
        changes = [f"{name}={ref}" for name, ref in self.settings.items()]
        if not self.is_scheduled:
            changes += [f"image {image}" for image in dict.fromkeys(self.images.values()) if image]
        return f"with {', '.join(changes)}" if changes else None
