"""Choose the one trigger that takes an event, and turn it into a selection."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from seatrial.core.errors import UsageError, suggest
from seatrial.core.records.base import Record
from seatrial.core.records.selection import Diff, Event, Selection
from seatrial.planning.diffs import matching_change
from seatrial.planning.manifest.trigger_schema import Trigger, branch_globs, is_matched

# The prefix of the labels that admit registered tests.
SCOPE_LABEL = "run-ci-"


class TriggerDecision(Record, frozen=True, kw_only=True):
    """Whether a trigger takes the event, and why."""

    name: str
    taken: bool
    reason: str


class NoTrigger(UsageError):
    def __init__(self, event: Event, decisions: list[TriggerDecision], *, is_unrelated: bool) -> None:
        lines = "".join(f"\n  {decision.name}: {decision.reason}" for decision in decisions)
        advice = "" if decisions else " Add `triggers` to the manifest."
        super().__init__(f"no trigger takes this {event.kind}, so nothing is tested.{advice}{lines}")
        self.decisions = decisions
        # No trigger watches the event's branch and paths, so no label could have made it run.
        self.is_unrelated = is_unrelated


def decide_triggers(triggers: Mapping[str, Trigger], selection: Selection) -> list[TriggerDecision]:
    """Return a decision for each trigger. At most one is taken: the one that is named, or else the first that fits."""
    asked, event = selection.trigger, selection.event
    if asked is not None and asked not in triggers:
        raise UsageError(f"--trigger: the manifest has no trigger '{asked}'. {suggest(asked, triggers)}")
    decisions, taker = [], None
    triggers = triggers if asked else _for_event(triggers, event)
    nearest = _nearest(triggers, event) if event and (event.is_asked_for or event.is_queued) else None
    fallback = _fallback(triggers, event) if event else None
    for name, trigger in triggers.items():
        if asked or event is None:
            taker, reason = asked, "it was asked for" if name == asked else f"'{asked}' was asked for"
        elif name == nearest:
            occasion = "a merge queue has no labels" if event.is_queued else "a check was asked for"
            taker, reason = name, f"{occasion}, and no trigger fits its pull request better"
        elif name == fallback:
            outcome = "so it runs only the test files that are edited, or all if the manifest is"
            taker, reason = name, f"{next(_mismatches(trigger, event))}, {outcome}"
        elif objections := [*_mismatches(trigger, event), *_reasons_to_wait(trigger, event)]:
            reason = "; ".join(objections)
        elif taker:
            reason = f"it fits, but '{taker}' comes first"
        else:
            taker, reason = name, _why_taken(trigger, event)
        decisions.append(TriggerDecision(name=name, taken=name == taker, reason=reason))
    return decisions


def apply_trigger(triggers: Mapping[str, Trigger], selection: Selection) -> Selection:
    """Return the selection with its trigger's settings. The command line's own settings win.

    A manual run or a call that no trigger takes selects the whole manifest.
    """
    event, decisions = selection.event or Event(kind="manual"), decide_triggers(triggers, selection)
    name = next((decision.name for decision in decisions if decision.taken), None)
    is_asked_for = event.is_asked_for or event.kind in ("manual", "call")
    if name is None:
        if event.is_asked_for:
            return apply_trigger(triggers, replace(selection, event=Event(kind="manual", other_source="pull request")))
        if is_asked_for:
            return selection
        raise NoTrigger(event, decisions, is_unrelated=_nearest(triggers, event) is None)
    trigger = _with_labels(triggers[name], event)
    is_fallback = not selection.trigger and name == _fallback(_for_event(triggers, event), event)
    is_for_builds = trigger.is_for_builds and not selection.only
    added = [glob for label, effect in trigger.with_label.items() if _has_label(event, label) for glob in effect.add]
    has_baseline = any((selection.baseline, selection.baseline_ref, selection.baseline_run, selection.baseline_results))
    return replace(
        selection,
        event=replace(event, other_source=None) if _names_pushed_branch(trigger, event) else selection.event,
        trigger=name,
        has_trigger_of_event=not selection.trigger,
        stack=selection.stack or trigger.stack,
        baseline=selection.baseline if has_baseline else trigger.baseline,
        baseline_run=selection.baseline_run if has_baseline else trigger.baseline_run,
        hardware=selection.hardware or trigger.hardware,
        has_hardware_of_trigger=selection.has_hardware_of_trigger or bool(trigger.hardware and not selection.hardware),
        has_only_edited_tests=selection.has_only_edited_tests or is_fallback or is_for_builds,
        builds=selection.builds if selection.has_only_edited_tests or is_fallback else trigger.builds,
        added=["*"] if event.is_asked_for or _has_label(event, f"{SCOPE_LABEL}all") else added,
        changed_since=selection.changed_since or (event.base if trigger.only_changed and not is_asked_for else None),
        fail_fast=selection.fail_fast or trigger.fail_fast,
        continue_on_error=selection.continue_on_error or event.kind == "schedule",
        # In a run that somebody asked for, --only replaces the trigger's `only`. In any other, it narrows it.
        scope=[] if selection.only and is_asked_for else trigger.only,
        stages=trigger.stages,
        cadence=trigger.cadence,
        labels=[label for label in map(str.lower, event.labels) if label.startswith(SCOPE_LABEL)],
    )


def _names_pushed_branch(trigger: Trigger, event: Event) -> bool:
    """Return whether the trigger singles out the pushed branch, as `release/*` does and `**` does not."""
    globs = [glob for glob in branch_globs(trigger.branches) if not glob.pattern.startswith("*")]
    return event.kind == "push" and is_matched(event.branch or "", globs)


def require_ready(triggers: Mapping[str, Trigger], asked: Selection) -> None:
    """Raise if the trigger that would run only a pull request's edited test files has a reason to wait."""
    event = asked.event
    if asked.trigger or event is None or event.is_queued or (name := _fallback(triggers, event)) is None:
        return
    if reasons := list(_reasons_to_wait(triggers[name], event)):
        reason = f"it would test what the change edits, but {'; '.join(reasons)}"
        raise NoTrigger(event, [TriggerDecision(name=name, taken=False, reason=reason)], is_unrelated=False)


def _for_event(triggers: Mapping[str, Trigger], event: Event | None) -> Mapping[str, Trigger]:
    """Return the triggers as the event sees them. In a merge queue, any for `merge_group` replace those for pulls."""
    own = {name: replace(one, event=["pull_request"]) for name, one in triggers.items() if "merge_group" in one.event}
    return own if own and event and event.is_queued else triggers


def _fallback(triggers: Mapping[str, Trigger], event: Event) -> str | None:
    """Return the trigger for a pull request that changes no trigger's `paths`. A later one is the more general."""
    if event.kind != "pull_request" or event.is_asked_for or _nearest(triggers, event):
        return None
    return _nearest(dict(reversed(list(triggers.items()))), replace(event, changed=None))


def _nearest(triggers: Mapping[str, Trigger], event: Event) -> str | None:
    """Return the trigger that watches the change and has the fewest reasons to wait. The first wins a tie."""
    watching = (name for name, trigger in triggers.items() if not any(_mismatches(trigger, event)))
    return min(watching, key=lambda name: len([*_reasons_to_wait(triggers[name], event)]), default=None)


def _with_labels(trigger: Trigger, event: Event) -> Trigger:
    for label, effect in trigger.with_label.items():
        if _has_label(event, label):
            trigger = replace(
                trigger,
                only=trigger.only + effect.add if trigger.only else [],
                stack=effect.stack or trigger.stack,
                cadence=effect.cadence or trigger.cadence,
                fail_fast=trigger.fail_fast if effect.fail_fast is None else effect.fail_fast,
            )
    return trigger


def _mismatches(trigger: Trigger, event: Event) -> Iterator[str]:
    """Yield the reasons why the trigger does not watch the event: its kind, time, branch or paths."""
    if event.kind not in trigger.event:
        yield f"it is for {' or '.join(trigger.event)}"
    elif event.kind == "schedule" and event.cron and " ".join(event.cron.split()) not in trigger.cron:
        yield f"it runs at '{' and at '.join(trigger.cron)}'"
    elif event.kind in ("push", "pull_request"):
        if event.branch == "":
            yield "it is for branches, and this is a tag"
        elif event.branch and trigger.branches and not is_matched(event.branch, branch_globs(trigger.branches)):
            yield f"the branch is not {' or '.join(trigger.branches)}"
        if trigger.paths and event.changed is not None and _watched_file(trigger, event) is None:
            yield f"no changed file matches {', '.join(trigger.paths)}"


def _reasons_to_wait(trigger: Trigger, event: Event) -> Iterator[str]:
    """Yield the reasons why a pull request may not run yet: its state or its labels."""
    if event.kind == "pull_request" and event.kind in trigger.event:
        if event.is_closed:
            yield "the pull request is closed"
        if event.is_draft and not trigger.drafts:
            yield "the pull request is a draft"
        yield from (f"the label '{name}' is missing" for name in trigger.labels if not _has_label(event, name))
        yield from (f"the label '{name}' rules it out" for name in trigger.without_labels if _has_label(event, name))


def _why_taken(trigger: Trigger, event: Event) -> str:
    reasons = [f"it is the first that fits this {event.kind}"]
    if trigger.paths and event.kind in ("push", "pull_request"):
        file = _watched_file(trigger, event)
        reasons.append(f"{file!r} changed" if file else "the changed files are not known, so `paths` counts as met")
    labels = dict.fromkeys([*trigger.labels, *trigger.with_label])
    return "; ".join(reasons + [f"it has the label '{label}'" for label in labels if _has_label(event, label)])


def _has_label(event: Event, label: str) -> bool:
    return label.casefold() in map(str.casefold, event.labels)


def _watched_file(trigger: Trigger, event: Event) -> str | None:
    return matching_change(Diff(files=event.changed or [], directory=event.directory), trigger.paths)
