"""When a generated workflow starts and with which inputs, which runs cancel which, and how it handles labels.

The workflow's filters may let in more events than the manifest's triggers do. The plan job makes the final choice.
"""

import json
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from seatrial.core.errors import UsageError
from seatrial.core.records.selection import Event, Selection, TriggerEvent, from_payload, other_source_in, text_at
from seatrial.integrations.github.api.repository import APPROVED, RELABELLED
from seatrial.integrations.github.job_environment import json_object, read_payload, variable
from seatrial.integrations.github.workflows.matrix import all_stacks
from seatrial.integrations.github.workflows.rendering import YamlMap, expression, literal, quoted
from seatrial.integrations.github.workflows.steps import SHORT_MINUTES, TOKEN, StepBuilder
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.manifest.trigger_schema import (
    Glob,
    Trigger,
    anchored,
    branch_globs,
    may_be_matched_in,
    path_globs,
)
from seatrial.planning.triggers import SCOPE_LABEL

# GitHub allows no empty option, so these stand for "nothing chosen".
_ALL, _DEFAULT = "(all)", "(default)"
# GitHub allows 25 inputs. Seatrial uses eight for other things, and `set` if the components do not all fit.
_MAX_COMPONENTS = 17
# A merge queue also pushes its temporary branches, and a second `verdict` would report on the same commit.
_QUEUE_BRANCHES = "gh-readonly-queue/**"


def declared_inputs(manifest: Manifest, *, is_call: bool) -> YamlMap:
    entries = [*(variant.entry for variant in manifest.suites), *(variant.entry for variant in manifest.recipes)]
    components, triggers = _components(manifest), list(manifest.triggers)
    named = components if len(components) <= _MAX_COMPONENTS else components[: _MAX_COMPONENTS - 1]
    inputs = {
        "job": _choice("One suite or recipe", _ALL, entries, is_call),
        "only": _text("Names or globs, separated by commas. Overrides the one above"),
        "ref": _text("The branch, tag or commit to test"),
        "image": _text("An image to test instead of the stack's, or ARCH=IMAGE pairs separated by commas"),
        "trigger": _choice("Run as this trigger", _DEFAULT, triggers, is_call) if triggers else None,
        **{f"{name}_ref": _text(f"A version or commit of {name}") for name in named},
        "set": _text("Other components: NAME=REF, separated by commas") if named != components else None,
        "continue_on_error": {"description": "Go on after a failure", "type": "boolean", "default": False},
        "accept_lost": {"description": "Accept that some tests no longer run", "type": "boolean", "default": False},
        "pull_request": None if is_call else _text("Leave it empty: `/seatrial run` fills it in"),
    }
    if is_call:
        # A called workflow sees its caller's event, so only this input shows that it was called.
        inputs["called"] = {"description": "Leave it true", "type": "boolean", "default": True}
    return inputs


def read_selection(manifest: Manifest) -> Selection:
    """The selection that the running workflow's event and inputs ask for."""
    written = os.environ.get("SEATRIAL_INPUTS", "").strip()
    inputs = {} if written in ("", "null") else json_object(written, "$SEATRIAL_INPUTS")
    payload, event_name = read_payload(Path(variable("GITHUB_EVENT_PATH"))), variable("GITHUB_EVENT_NAME")
    given = {name: text for name, value in inputs.items() if value and (text := str(value).strip())}
    given = {name: text for name, text in given.items() if text not in (_ALL, _DEFAULT)}
    is_call = given.get("called", "").lower() == "true"
    only = _items(given["only"]) if "only" in given else [given["job"]] if "job" in given else []
    if "only" in given and not only:
        raise UsageError("the input `only` holds nothing but commas. Give it a name, or leave it empty.")
    settings = {name: given[f"{name}_ref"] for name in _components(manifest) if f"{name}_ref" in given}
    for pair in _items(given.get("set", "")):
        name, _, ref = map(str.strip, pair.partition("="))
        if not ref:
            raise UsageError(f"the input `set` holds {pair!r}. Write NAME=REF.")
        settings[name] = ref
    images = _items(given.get("image", ""))
    if bad := next(
        (one for one in images if not re.fullmatch(r"([\w.-]+ *= *)?\w[\w./:@{}-]*", one) or "{env." in one), None
    ):
        raise UsageError(f"the input `image` holds {bad[:200]!r}. Write IMAGE or ARCH=IMAGE.")
    event = Event(kind="call") if is_call else from_payload(event_name, payload)
    if event.kind in ("manual", "call"):
        event = replace(event, other_source=other_source_in(payload, given.get("ref")))
    if event.refs.keys() & {name.lower() for name in _components(manifest)}:
        _require_trusted_text(manifest, payload)
    if "pull_request" in given:
        request = json_object(given["pull_request"], "the input `pull_request`")
        event = replace(from_payload("pull_request", {"pull_request": request}), is_asked_for=True)
    return Selection(
        event=event,
        trigger=given.get("trigger"),
        only=only,
        images={arch.strip(): image.strip() for arch, _, image in (one.rpartition("=") for one in images)},
        settings=settings,
        accept_lost=given.get("accept_lost", "").lower() == "true",
        continue_on_error=given.get("continue_on_error", "").lower() == "true" or event_name == "schedule",
    )


def _require_trusted_text(manifest: Manifest, payload: dict[str, Any]) -> None:
    """Raise unless somebody with write access stands behind the refs in the pull request's description.

    A fork's author can edit the description after its approval, and a bot quotes other people's release notes.
    """
    request, label = payload["pull_request"], manifest.github.fork_label
    origin = text_at(request, "head", "repo", "full_name")
    is_own = origin == (text_at(payload, "repository", "full_name") or os.environ.get("GITHUB_REPOSITORY"))
    is_approval = (
        payload.get("action") == "labeled" and (text_at(payload, "label", "name") or "").lower() == label.lower()
    )
    if origin and is_own and text_at(request, "user", "type") == "Bot":
        raise UsageError("a bot's description may not choose a component's ref. Remove that line, and push again.")
    if not (origin and is_own) and not is_approval:
        raise UsageError(
            f"the description of a fork's pull request chooses a ref. Read it, and add the label {label} anew."
        )


def _components(manifest: Manifest) -> list[str]:
    return sorted({name for stack in all_stacks(manifest) for name in stack.components})


def _items(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _text(description: str) -> YamlMap:
    return {"description": description, "type": "string"}


def _choice(description: str, default: str, names: list[str], is_call: bool) -> YamlMap:
    """An input with options, or plain text for a call. A name that looks like an expression is not offered."""
    options = [default, *(name for name in names if "${{" not in name and name.isprintable())]
    return _text(description) | ({} if is_call else {"type": "choice", "options": list(dict.fromkeys(options))})


_PULL_REQUEST_TYPES = ["opened", "synchronize", "reopened", "ready_for_review", "labeled"]
_PULL = "github.event.pull_request"
_LABEL = "github.event.label.name"
_IS_OWN = f"{_PULL}.head.repo.full_name == github.repository"


@dataclass(frozen=True)
class LabelEvents:
    """The conditions and jobs for a change of a pull request's labels.

    GitHub starts a run for every label, takes a required check from the newest run, and counts a skipped job as passed.
    So a run for a label that no trigger uses cannot be skipped. It repeats the commit's verdict instead.
    """

    steps: StepBuilder
    # The manifest's triggers for pull requests.
    triggers: list[Trigger]

    @property
    def watched(self) -> list[str]:
        """The conditions under which the event's label can change what runs."""
        names = sorted({name for own in self.triggers for name in (*own.labels, *own.without_labels, *own.with_label)})
        conditions = []
        if names:
            conditions.append(f"contains(fromJSON({quoted(json.dumps(names, ensure_ascii=False))}), {_LABEL})")
        if any(own.cadence or any(effect.cadence for effect in own.with_label.values()) for own in self.triggers):
            conditions.append(f"startsWith({_LABEL}, {quoted(SCOPE_LABEL)})")
        return conditions

    @property
    def is_approval(self) -> str:
        """The condition that the event adds the label that approves a fork."""
        is_added = f"github.event.action == 'labeled' && {_LABEL} == {quoted(self.steps.settings.fork_label)}"
        return f"({is_added} && !({_IS_OWN}))"

    @property
    def is_unrelated(self) -> str:
        """The condition that the event is a change of a label that makes no difference."""
        return f"(!inputs.called && {_LABEL} && !({' || '.join([*self.watched, self.is_approval])}))"

    @property
    def may_plan(self) -> str:
        """The condition that the plan job may run. A fork's approval holds for one commit, even if the label stays."""
        trusted = [f"!{_PULL}", _IS_OWN, self.is_approval]
        if self.triggers:
            trusted.append("needs.label.outputs.approved == 'true'")
        is_trusted = "(" + "\n|| ".join(trusted) + ")"
        return f"!{self.is_unrelated}\n&& {is_trusted}" if self.triggers else is_trusted

    def run_name(self) -> str | None:
        if not self.triggers:
            return None
        occasion = f"{self.is_approval} && ' {APPROVED}'\n|| {self.is_unrelated} && ' {RELABELLED}' || ''"
        template = quoted(self.steps.name + " #{0}{1}: {2}")
        name = f"format({template}, {_PULL}.number,\n{occasion},\n{_PULL}.title)"
        return expression(f"{_PULL} && {name} || ''")

    def jobs(self, is_wanted: str) -> YamlMap:
        """The `label` and `repeat` jobs."""
        if not self.triggers:
            return {}
        is_still_approved = f"contains({_PULL}.labels.*.name, {quoted(self.steps.settings.fork_label)})"
        may_be_approved = f"!inputs.called && {_LABEL} && !({_IS_OWN}) && !{self.is_approval} && {is_still_approved}"
        label = {
            "if": f"{is_wanted}\n&& ({self.is_unrelated}\n|| {may_be_approved})",
            "outputs": {"approved": expression("steps.label.outputs.approved")},
            **self._query_job("seatrial github label"),
        }
        repeat = {
            "needs": ["label"],
            "if": self.is_unrelated,
            # Sharing the trial's concurrency group makes it wait for the trial without holding a runner.
            "concurrency": {"group": f"{self.steps.name}-pr-{expression(f'{_PULL}.number')}"},
            **self._query_job("seatrial github label --repeat"),
        }
        return {"label": label, "repeat": repeat}

    def repeat_verdict(self) -> YamlMap:
        """The verdict job's step that repeats the earlier verdict."""
        problem = "A label changes nothing, and this commit's trial did not pass or was not found. See the jobs above."
        return {
            "name": "Repeat the commit's verdict",
            "if": self.is_unrelated,
            "env": {"RESULT": expression("needs.repeat.result")},
            "run": f'[ "$RESULT" = success ] || {{ echo "::error::{problem}"; exit 1; }}\n',
        }

    def _query_job(self, command: str) -> YamlMap:
        """A job that queries other runs. For a fork, which may be unapproved, it installs the base's Seatrial."""
        install = self.steps.install_alone(f"!({_IS_OWN}) && {_PULL}.base.sha || ''")
        return {
            "runs-on": self.steps.settings.labels,
            "timeout-minutes": SHORT_MINUTES,
            "permissions": {"actions": "read", "contents": "read"},
            "steps": [*install, {"id": "label", "env": TOKEN, "run": command}],
        }


def triggers_for(manifest: Manifest, kind: TriggerEvent) -> list[Trigger]:
    return [trigger for trigger in manifest.triggers.values() if kind in trigger.event]


def events(manifest: Manifest, steps: StepBuilder, label_events: LabelEvents, secrets: list[str]) -> YamlMap:
    """The workflow's `on` section."""
    crons = dict.fromkeys(cron for trigger in manifest.triggers.values() for cron in trigger.cron)
    pushes, requests = triggers_for(manifest, "push"), triggers_for(manifest, "pull_request")
    paths = _union([path_globs(trigger.paths, posixpath.dirname(steps.path)) for trigger in pushes])
    paths = paths and [*paths, *map(_escaped, _watched_submodules(pushes, steps))]
    push_branches, pull_branches = (_union([branch_globs(one.branches) for one in own]) for own in (pushes, requests))
    # Pull requests get no path filter: a required check whose workflow never starts stays pending.
    types = [*_PULL_REQUEST_TYPES, "unlabeled"] if label_events.watched else _PULL_REQUEST_TYPES
    # The required check must also report in a merge queue, or the queue waits for it in vain.
    queued = triggers_for(manifest, "merge_group") or requests
    queue = {"types": ["checks_requested"], "branches": _union([branch_globs(one.branches) for one in queued])}
    push_branches = push_branches or ["**"]
    if queued and any(glob.startswith("*") for glob in push_branches):
        push_branches.append(f"!{_QUEUE_BRANCHES}")
    return {
        "schedule": [{"cron": cron} for cron in crons] or None,
        "push": {"branches": push_branches, "paths": paths} if pushes else None,
        "pull_request": {"types": types, "branches": pull_branches} if requests else None,
        "merge_group": queue if queued else None,
        "workflow_dispatch": {"inputs": declared_inputs(manifest, is_call=False)},
        "workflow_call": {
            "inputs": declared_inputs(manifest, is_call=True),
            "secrets": {name: {"required": False} for name in secrets if name != "GITHUB_TOKEN"} or None,
        },
    }


def concurrency(manifest: Manifest, name: str, label_events: LabelEvents) -> YamlMap:
    """The workflow's `concurrency` section. A run cancels an older one only if it does all of that one's work."""
    timed, pushes = triggers_for(manifest, "schedule"), triggers_for(manifest, "push")
    are_alike = _are_alike(pushes) and not (has_paths(manifest) or _watched_submodules(pushes, label_events.steps))
    is_one_kind = are_alike and len(timed) == 1 and timed == pushes
    is_alone = ["github.event_name == 'workflow_dispatch'", "github.event.pull_request.state == 'closed'"]
    if not are_alike:
        is_alone.append("github.event_name == 'push'")
    if label_events.triggers:
        is_alone.append(label_events.is_unrelated)
    # Calls from one workflow share its run's id.
    inputs = [name for name, own in declared_inputs(manifest, is_call=True).items() if own and name != "called"]
    of_call = ["github.run_id", *(f"inputs.{name}" for name in inputs)]
    places = "-".join(f"{{{number}}}" for number in range(len(of_call)))
    groups = [
        f"inputs.called && format('{places}', {', '.join(of_call)})",
        f"({' || '.join(is_alone)}) && github.run_id",
        # Once it is merged, a pull request's `ref` is that of its base.
        "github.event.pull_request && format('pr-{0}', github.event.pull_request.number)",
        "github.ref" if is_one_kind else "format('{0}-{1}', github.ref, github.event.schedule)",
    ]
    return {
        "group": f"{name}-" + expression("\n|| ".join(groups)),
        "cancel-in-progress": expression("!(inputs.called || github.event_name == 'workflow_dispatch')"),
    }


def has_paths(manifest: Manifest) -> bool:
    """Whether any suite or recipe is selected by the changed files."""
    return any(one.spec.paths for one in manifest.suites) or any(one.spec.paths for one in manifest.recipes)


def may_lose_history(manifest: Manifest) -> bool:
    """Whether runs use the history and a week may pass without one, after which GitHub deletes the cache."""
    triggers = manifest.triggers.values()
    has_history = any(own.baseline_run or not {"push", "schedule"}.isdisjoint(own.event) for own in triggers)
    return has_history and not any(cron.endswith(" * * *") for own in triggers for cron in own.cron)


def _watched_submodules(pushes: list[Trigger], steps: StepBuilder) -> list[str]:
    """The submodules into which the triggers' `paths` reach. GitHub's filter sees only a submodule's own path."""
    globs = [path_globs(trigger.paths, posixpath.dirname(steps.path)) for trigger in pushes]
    submodules = steps.contents.submodules
    return [name for name in submodules if any(may_be_matched_in(f"{anchored(name, '')}/", own) for own in globs)]


def _are_alike(pushes: list[Trigger]) -> bool:
    """Whether every push that starts the workflow runs the same jobs, whatever it changed."""
    globs = [glob for trigger in pushes for glob in branch_globs([*trigger.paths, *trigger.branches])]
    is_filter_exact = len(pushes) == 1 and all(glob.has_only_stars for glob in globs)
    return not any(trigger.only_changed or (trigger.paths and not is_filter_exact) for trigger in pushes)


def is_own_repository(steps: StepBuilder) -> str:
    """The condition that the workflow runs in the repository that it was written for, and not in a fork."""
    repository = steps.settings.repository
    return f"github.repository == {quoted(repository)}" if repository else "!github.event.repository.fork"


def _union(lists: list[list[Glob]]) -> list[str] | None:
    """GitHub filters that match whatever any trigger's globs match, or None for no filter.

    A `!GLOB` is kept only if it cannot exclude another trigger's match, and has only stars, which GitHub reads alike.
    """
    if not all(lists):
        return None
    kept = [glob for own in lists for glob in own if not glob.is_negated or (len(lists) == 1 and glob.has_only_stars)]
    # Of two equal filters the later one decides, so that one is kept.
    return list(dict.fromkeys(map(_filter, reversed(kept))))[::-1]


def _filter(glob: Glob) -> str:
    directory = glob.from_top if glob.directory else ""
    if directory is None:
        raise UsageError(f"a trigger's `paths` look for '{glob.pattern}' outside the repository. Take a `../` off.")
    escaped = _escaped(directory + glob.widened)
    return f"!{escaped}" if glob.is_negated else escaped


def _escaped(glob: str) -> str:
    return re.sub(r"[?+\[\]\\]|^!", r"\\\g<0>", literal(glob))
