"""Generate a manifest's workflow files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import UsageError
from seatrial.core.records.selection import Event, Selection
from seatrial.core.textfiles import read_text
from seatrial.integrations.github.workflows import triggers
from seatrial.integrations.github.workflows.matrix import (
    BUILD,
    WorkflowStage,
    all_stacks,
    matrix_jobs,
    plan_runner,
    stages_of,
    time_limit_warnings,
)
from seatrial.integrations.github.workflows.preflight import (
    checkout_notes,
    default_runner_notes,
    install_warnings,
    require_installable,
    unmatched_globs,
)
from seatrial.integrations.github.workflows.rendering import MARK, YamlMap, expression, render
from seatrial.integrations.github.workflows.steps import (
    HISTORY,
    SHORT_MINUTES,
    TOKEN,
    VERSIONS,
    StepBuilder,
    only_if,
    secret_variables,
)
from seatrial.integrations.github.workflows.triggers import LabelEvents, triggers_for
from seatrial.planning.build import build_plan, require_work
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.triggers import apply_trigger

_PLAN = "needs.plan.outputs"
_RUN = f"seatrial-{expression(f'{_PLAN}.run')}"
_ATTEMPT = expression("github.run_attempt")
_HISTORY = {"SEATRIAL_HOME": HISTORY}
_IS_MERGED = "github.event.pull_request.merged"
# Only runs of the branch's own code may write history. GitHub itself keeps other branches' caches apart.
_IS_OWN_CODE = "!github.event.pull_request && !github.event.merge_group && !inputs.ref && !inputs.called"
_REQUIRE_OWN_COMMIT = """\
holder=$(git for-each-ref --count=1 --contains HEAD refs/remotes/origin refs/tags)
if [ -z "$holder" ] && [ "$(git rev-parse HEAD)" != "$GITHUB_SHA" ]; then
  echo "::error::Nothing was tested: the ref is on no branch or tag here, and may be a fork's. Push it to a branch."
  exit 2
fi
"""


@dataclass(frozen=True)
class Workflows:
    # The text of each file, by name. None for a file that another manifest may need, but this one does not.
    files: dict[str, str | None]
    notes: list[str]
    # What the runners need. It is shown only when the files are written.
    advice: list[str]


def generate(manifest: Manifest) -> Workflows:
    """The manifest's workflows. Every trigger is planned first, so that what would fail in the plan job fails now."""
    jobs, matrix, warnings = [], [], []
    for selection in _selections(manifest):
        plan = build_plan(manifest, selection, {})
        divided = matrix_jobs(manifest, plan if selection.trigger else require_work(plan))
        jobs += plan.jobs
        matrix += divided
        warnings += time_limit_warnings(manifest, divided)
    steps = StepBuilder.of(manifest)
    files = _files(manifest, steps, plan_runner(manifest, jobs))
    require_installable(manifest, steps)
    notes = list(dict.fromkeys([*unmatched_globs(manifest, steps), *warnings]))
    advice = [*install_warnings(manifest, steps, matrix), *default_runner_notes(manifest, jobs), *checkout_notes(steps)]
    return Workflows(files, notes, advice)


def file_state(path: Path, wanted: str | None) -> str | None:
    """Whether a file is missing, stale, current or unneeded. None if it is neither wanted nor written by Seatrial."""
    if not path.is_file():
        return None if wanted is None else "missing"
    found = read_text(path)
    if wanted is None:
        return "unneeded" if MARK in found else None
    if MARK not in found:
        raise UsageError(f"{path} was not written by Seatrial, and is left alone. Move it, or set `github.name`.")
    return "current" if found == wanted else "stale"


def _selections(manifest: Manifest) -> Iterator[Selection]:
    for name, trigger in manifest.triggers.items():
        for labels in ([], *([label] for label in trigger.with_label)):
            event = Event(kind="pull_request", labels=labels)
            yield apply_trigger(manifest.triggers, Selection(trigger=name, event=event))
    if not manifest.triggers:
        yield Selection()


def _files(manifest: Manifest, steps: StepBuilder, plan_labels: list[str]) -> dict[str, str | None]:
    trial = _trial(manifest, steps, plan_labels)
    files: dict[str, str | None] = {
        f"{steps.name}.yml": render(trial, "Plans a trial, runs its jobs, and gives one verdict.", VERSIONS)
    }
    has_pulls = bool(triggers.triggers_for(manifest, "pull_request"))
    warning = "This may write to pull requests, so it never checks out or runs their code."
    for name, companion, is_needed, comment in (
        ("comment", _comment, has_pulls, warning),
        ("command", _command, has_pulls, warning),
        ("history", _history, triggers.may_lose_history(manifest), "Reads the history, so that GitHub keeps it."),
    ):
        files[f"{steps.name}-{name}.yml"] = render(companion(steps), comment, VERSIONS) if is_needed else None
    return files


def _trial(manifest: Manifest, steps: StepBuilder, plan_labels: list[str]) -> YamlMap:
    stages, secrets = stages_of(manifest), _secrets(manifest)
    declared = sorted(
        {
            *secrets,
            *steps.settings.secrets,
            *steps.settings.steps.secrets,
            *filter(None, [steps.settings.install_secret]),
        }
    )
    for name in declared:
        if name.upper().startswith("GITHUB_") and name.upper() != "GITHUB_TOKEN":
            raise UsageError(f"GitHub lets no secret's name start with GITHUB_. Rename {name}.")
    label_events = LabelEvents(steps, triggers.triggers_for(manifest, "pull_request"))
    is_wanted = f"({triggers.is_own_repository(steps)}) && !{_IS_MERGED}"
    plan = {
        "needs": ["label"] if label_events.triggers else None,
        "if": expression(f"!cancelled() && {is_wanted}\n&& {label_events.may_plan}"),
        "runs-on": plan_labels,
        **_plan(manifest, steps, stages),
    }
    may_promote = any(build.spec.promote for build in manifest.builds)
    jobs = {stage.name: _matrix_job(steps, stage, stages[:number], secrets) for number, stage in enumerate(stages)}
    return {
        "name": steps.name,
        "run-name": label_events.run_name(),
        "on": triggers.events(manifest, steps, label_events, declared),
        "permissions": {"contents": "read"},
        "concurrency": triggers.concurrency(manifest, steps.name, label_events),
        "env": {"MANIFEST": steps.path},
        "jobs": {
            **label_events.jobs(is_wanted),
            "plan": plan,
            **jobs,
            "verdict": _verdict(steps, stages, label_events, may_promote=may_promote),
            "promote": _promote(steps) if may_promote else None,
        },
    }


def _secrets(manifest: Manifest) -> list[str]:
    names = {name for stack in all_stacks(manifest) for name in stack.secrets if name not in stack.env}
    names |= {name for build in manifest.builds for name in build.spec.secrets}
    return sorted(names | {name for recipe in manifest.recipes if (name := recipe.spec.serve.api_key_env)})


def _plan(manifest: Manifest, steps: StepBuilder, stages: list[WorkflowStage]) -> YamlMap:
    outputs = ["run", "commit", "depth", "fail_fast", "unrelated", *(stage.name for stage in stages)]
    needs_history = (
        any(own.paths or own.only_changed for own in manifest.triggers.values())
        or bool(triggers_for(manifest, "pull_request") or triggers_for(manifest, "merge_group"))
        or triggers.has_paths(manifest)
        or any(stack.ref for stack in all_stacks(manifest))
    )
    variables = {"SEATRIAL_INPUTS": expression("toJSON(inputs)"), **_HISTORY}
    upload = steps.upload(f"seatrial-{expression('steps.plan.outputs.run')}-plan")
    # On a pull request's event, GitHub itself keeps secrets from a fork.
    may_be_foreign = "inputs.ref && github.event_name != 'pull_request'"
    return {
        "timeout-minutes": SHORT_MINUTES,
        "permissions": steps.permissions(),
        "outputs": {name: expression(f"steps.plan.outputs.{name}") for name in outputs},
        "steps": [
            steps.checkout("inputs.ref", depth=0 if needs_history else expression("inputs.ref && '0' || '1'")),
            {"name": "Keep secrets from a fork's commit", "if": may_be_foreign, "run": _REQUIRE_OWN_COMMIT},
            *steps.install(),
            *steps.before(),
            *steps.settings.steps.before_plan,
            *steps.restore_history(),
            {"id": "plan", "env": variables, "run": 'seatrial github plan -f "$MANIFEST"'},
            {"if": "steps.plan.outputs.run", **upload},
        ],
    }


def _matrix_job(steps: StepBuilder, stage: WorkflowStage, earlier: list[WorkflowStage], secrets: list[str]) -> YamlMap:
    """The job for one stage. It is skipped if its matrix is empty, and later stages then still run."""
    fails_fast = f"{_PLAN}.fail_fast == 'true'"
    matrix_json = f"needs.plan.result == 'success' && {_PLAN}.{stage.name}"
    conditions = [f"!cancelled() && {matrix_json}"]
    for other in earlier:
        is_good = f"contains('success skipped', needs.{other.name}.result)"
        # A failed canary holds back only its own recipe, and that recipe's jobs check for it themselves.
        conditions.append(f"({is_good} || {_PLAN}.fail_fast != 'true')" if other.number == stage.number else is_good)
    command = "build" if stage == BUILD else "job"
    script = f'exec seatrial github {command} -f "$MANIFEST" "$PART"'
    if steps.settings.permissions.get("id-token") == "write":
        # The job's OIDC token is for `github.before`, and not for the code under test.
        script = f"unset ACTIONS_ID_TOKEN_REQUEST_TOKEN ACTIONS_ID_TOKEN_REQUEST_URL\n{script}\n"
    variables = {"PART": expression("matrix.part"), **secret_variables(secrets)}
    own = steps.settings.steps
    before, after = (own.before_build, own.after_build) if stage == BUILD else (own.before_test, own.after_test)
    kept = {"retention-days": expression("matrix.days"), "if-no-files-found": "ignore"}
    return {
        "name": expression(f"matrix.name || '{stage.name}'"),
        "needs": ["plan", *(other.name for other in earlier)],
        "if": expression("\n&& ".join(conditions)),
        "strategy": {
            "fail-fast": expression(fails_fast),
            "max-parallel": steps.settings.max_parallel,
            "matrix": {"include": expression(f"fromJSON({matrix_json} || '[{{}}]')")},
        },
        "runs-on": expression("matrix.runner"),
        "timeout-minutes": expression("matrix.minutes"),
        "permissions": steps.permissions(may_push=stage == BUILD),
        "steps": [
            steps.checkout(f"{_PLAN}.commit", depth=expression(f"{_PLAN}.depth || '1'")),
            *steps.install(),
            *steps.before(),
            *before,
            steps.download(expression("matrix.fetch")),
            # With `exec`, the signal of a cancelled job reaches Seatrial, which then cleans up.
            {"env": variables, "run": script},
            {"if": "always()", **steps.upload(f"{_RUN}-{expression('matrix.part')}-{_ATTEMPT}", more=kept)},
            *after,
        ],
    }


def _verdict(
    steps: StepBuilder, stages: list[WorkflowStage], label_events: LabelEvents, *, may_promote: bool
) -> YamlMap:
    variables = {"PLAN": expression("needs.plan.result"), **_HISTORY}
    merged = steps.upload("seatrial-run", path=expression("steps.gate.outputs.folder"), more={"overwrite": True})
    is_related = f" && {_PLAN}.unrelated != 'true'"
    # GitHub counts a skipped job as a success, so only a fork's own pushes and schedules go without a verdict.
    is_own_repository = triggers.is_own_repository(steps)
    needs_verdict = " || ".join(
        dict.fromkeys(["github.event.pull_request", "!github.event.repository.fork", is_own_repository])
    )
    needs, is_unplanned = ["plan", *(stage.name for stage in stages)], "needs.plan.result == 'skipped'"
    opening = [{"if": expression(f"!({is_own_repository})"), **_stop_other_repository(steps)}]
    judging = [
        *steps.install_alone(f"{_PLAN}.commit"),
        *steps.restore_history(),
        {"if": f"{_PLAN}.run", **steps.download(f"{_RUN}-*")},
        {"id": "gate", "env": variables, "run": 'seatrial github gate --plan-result "$PLAN"'},
    ]
    if label_events.triggers:
        needs.append("repeat")
        opening.append(label_events.repeat_verdict())
        is_unplanned += " && needs.repeat.result != 'success'"
        judging = only_if("needs.repeat.result != 'success'", judging)
    return {
        "needs": needs,
        "if": f"always() && !{_IS_MERGED}{is_related}\n&& ({needs_verdict})",
        "runs-on": steps.settings.labels,
        "timeout-minutes": SHORT_MINUTES,
        "outputs": {"promote": expression("steps.gate.outputs.promote")} if may_promote else None,
        "steps": [
            *opening,
            {"if": is_unplanned, **_stop_unapproved_fork(steps)},
            *judging,
            {"if": "always() && steps.gate.outputs.folder", **merged},
            *only_if(f"always() && steps.gate.outputs.keep && {_IS_OWN_CODE}", steps.save_history()),
            # An unapproved fork and a repeated verdict never reach the gate.
            *only_if("steps.gate.outcome != 'skipped'", steps.settings.steps.after_verdict),
        ],
    }


def _promote(steps: StepBuilder) -> YamlMap:
    """The job that gives images their `promote` tags, after a full pass of the default branch."""
    default_branch = "format('refs/heads/{0}', github.event.repository.default_branch)"
    is_default = f"(github.event_name == 'schedule' || github.ref == {default_branch})"
    has_passed = "!cancelled() && needs.verdict.result == 'success' && needs.verdict.outputs.promote"
    return {
        "needs": ["plan", "verdict"],
        "if": expression(f"{has_passed}\n&& {_IS_OWN_CODE}\n&& {is_default}"),
        "runs-on": steps.settings.build_runner or steps.settings.labels,
        "permissions": steps.permissions(may_push=True),
        "steps": [
            steps.checkout(f"{_PLAN}.commit"),
            *steps.install(),
            *steps.before(),
            *steps.settings.steps.before_build,
            steps.download("seatrial-run"),
            {"run": 'seatrial image promote "$RUNNER_TEMP/seatrial/in"'},
        ],
    }


def _stop_other_repository(steps: StepBuilder) -> YamlMap:
    advice = "To test here, set github.repository in the manifest to $GITHUB_REPOSITORY, and write the workflows again."
    return {
        "name": "Refuse another repository",
        "env": {"MEANT": steps.settings.repository or "a repository that is no fork"},
        "run": f'echo "::error::Nothing was tested: this workflow is for $MEANT. {advice}"\nexit 2\n',
    }


def _stop_unapproved_fork(steps: StepBuilder) -> YamlMap:
    """The step that stops an unapproved fork. It comes before any checkout, so its code is not even installed."""
    return {
        "name": "Wait for approval",
        "env": {"LABEL": steps.settings.fork_label},
        "run": 'echo "::error::Nothing was tested. Each push of a fork needs the label $LABEL added anew."\nexit 2\n',
    }


def _comment(steps: StepBuilder) -> YamlMap:
    run = "github.event.workflow_run"
    step = {"env": TOKEN | {"RUN_ID": expression(f"{run}.id")}, "run": 'seatrial github comment --run-id "$RUN_ID"'}
    is_of_pull = f"{run}.event == 'pull_request'"
    # GitHub keeps only one waiting run in a group. Each manual run has its own section, so it gets its own group.
    group = f"{is_of_pull} && format('{{0}}-{{1}}', {run}.head_repository.id, {run}.head_branch) || {run}.id"
    condition = f"({is_of_pull} || {run}.event == 'workflow_dispatch')"
    return {
        "name": f"{steps.name}-comment",
        "on": {"workflow_run": {"workflows": [steps.name], "types": ["completed"]}},
        "permissions": {},
        "concurrency": f"{steps.name}-comment-{expression(group)}",
        "jobs": {"comment": _privileged(steps, condition, "read", step)},
    }


def _command(steps: StepBuilder) -> YamlMap:
    condition = "github.event.issue.pull_request && contains(github.event.comment.body, '/seatrial')"
    return {
        "name": f"{steps.name}-command",
        "on": {"issue_comment": {"types": ["created"]}},
        "permissions": {},
        "jobs": {"command": _privileged(steps, condition, "write", {"env": TOKEN, "run": "seatrial github command"})},
    }


def _history(steps: StepBuilder) -> YamlMap:
    """The workflow that reads the history regularly, since GitHub deletes a cache that is unread for 7 days."""
    job = {
        "if": expression(triggers.is_own_repository(steps)),
        "runs-on": steps.settings.labels,
        "timeout-minutes": SHORT_MINUTES,
        "steps": steps.restore_history(),
    }
    schedule = [{"cron": "23 4 * * 1,3,5"}]
    return {"name": f"{steps.name}-history", "on": {"schedule": schedule}, "permissions": {}, "jobs": {"keep": job}}


def _privileged(steps: StepBuilder, condition: str, actions: str, step: YamlMap) -> YamlMap:
    """A job that may write to pull requests. On its events, a checkout without a ref gets the default branch."""
    return {
        "if": f"{condition} && {triggers.is_own_repository(steps)}",
        "runs-on": steps.settings.labels,
        "timeout-minutes": SHORT_MINUTES,
        "permissions": {"actions": actions, "checks": "read", "contents": "read", "pull-requests": "write"},
        "steps": [*steps.install_alone(), step],
    }
