"""Apply an event's trigger and diff to a selection, and tell a change that rightly selects nothing from a mistake."""

from msgspec.structs import replace

from seatrial.core.errors import UsageError
from seatrial.core.git import resolve_ref
from seatrial.core.records.plan import Plan
from seatrial.core.records.selection import Diff, Event, Selection
from seatrial.planning.build import build_plan, require_work
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.overrides import with_described_refs
from seatrial.planning.triggers import apply_trigger, require_ready
from seatrial.runner.changed_builds import changed_builds, with_changed_builds
from seatrial.runner.git import dir_in_repository, with_changes


class NothingSelected(UsageError):
    """The change touches nothing that would test it. Commands that take an event report this as skipped."""

    def __init__(self, plan: Plan, left_out: dict[str, str]) -> None:
        reasons = list(dict.fromkeys(left_out.values())) or ["the tests that it selects are disabled"]
        super().__init__(f"the change selects nothing to run: {'; '.join(reasons[:3])}.")
        self.plan = replace(plan, jobs=[])


def apply_event(manifest: Manifest, selection: Selection) -> Selection:
    """Return the selection with its trigger's settings, and with what its event or --changed-since changes."""
    root, event = manifest.root, with_changes(selection.event, manifest.root) if selection.event else None
    selection = with_described_refs(manifest, replace(selection, event=event))
    if event or selection.trigger:
        selection = apply_trigger(manifest.triggers, selection)
    base, files = (event.base, event.changed) if event else (None, None)
    if files is None and selection.changed_since and (base := resolve_ref(root, selection.changed_since)):
        files = with_changes(Event(kind="push", base=base), root).changed
    if files is None:
        return selection
    diff = Diff(files=files, directory=dir_in_repository(root))
    return replace(selection, diff=replace(diff, builds=changed_builds(manifest, diff, base)))


def complete_for_event(manifest: Manifest, asked: Selection, plan: Plan, left_out: dict[str, str]) -> Plan:
    """Return the plan with the builds that the change needs. Raises if it has nothing to do, or may not run yet."""
    plan, selection = with_changed_builds(manifest, plan), plan.selection
    if plan.builds or plan.unbuilt or any(check.disabled is None for _, check in plan.checks()):
        require_ready(manifest.triggers, replace(asked, event=selection.event))
        return plan
    if selection.diff or (selection.event and selection.event.kind in ("push", "pull_request")):
        # A trigger that no change and no label could give any work is a mistake.
        cadence = "weekly" if selection.cadence else None
        widest = replace(selection, diff=None, has_only_edited_tests=False, cadence=cadence)
        whole = build_plan(manifest, widest, {})
        if not whole.builds:
            require_work(whole)
        raise NothingSelected(plan, left_out)
    return require_work(plan)
