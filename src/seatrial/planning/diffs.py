"""Select checks by the files that a push or a pull request changes."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable

from seatrial.core.records.plan import Check, CommandCheck, Job
from seatrial.core.records.selection import Diff, Selection
from seatrial.planning.affected_tests import affected_tests
from seatrial.planning.changed_paths import ChangedPaths
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.manifest.trigger_schema import anchored, is_matched, may_be_matched_in, path_globs
from seatrial.planning.narrowing import answers_to


def matching_change(diff: Diff, paths: list[str]) -> str | None:
    """Return the first changed file that the globs of `paths` include, or directory in which they could include one."""
    globs = path_globs(paths, diff.directory)

    def is_included(name: str) -> bool:
        path = anchored(name, diff.directory)
        return is_matched(path, globs) or (name.endswith("/") and may_be_matched_in(f"{path}/", globs))

    return next(filter(is_included, diff.files), None)


def untouched_checks(manifest: Manifest, selection: Selection, jobs: list[Job]) -> dict[str, str]:
    """Return the ids of the checks that `paths` leave out, each with the reason.

    Whatever its `paths` say, a check is touched by a change of the manifest, of its own files, or of its image.
    """
    diff = selection.diff
    edits_manifest = diff is not None and manifest.path.name in diff.files
    trigger = manifest.triggers.get(selection.trigger or "")
    is_for_tests = trigger is not None and not trigger.is_for_builds
    if selection.has_only_edited_tests and not (edits_manifest and is_for_tests):
        reason = f"trigger '{selection.trigger}' runs only the test files that the change edits"
        reasons = {check.id: reason for job in jobs for check in job.checks}
        if diff is None or not is_for_tests:
            return reasons
        changed = ChangedPaths(manifest.root, diff)
    elif diff is None or edits_manifest:
        return {}
    else:
        changed = ChangedPaths(manifest.root, diff)
        reasons = _unmatched_checks(manifest, selection, diff, changed, jobs)
    tests = [check for job in jobs for check in job.checks if isinstance(check, CommandCheck) and check.has_tests]
    if any(check.id in reasons for check in tests):
        base = (selection.event.base if selection.event else None) or selection.changed_since
        affected = affected_tests(manifest.root, diff.directory.count("/"), base, changed, tests)
        return {name: reason for name, reason in reasons.items() if name not in affected}
    return reasons


def _unmatched_checks(
    manifest: Manifest, selection: Selection, diff: Diff, changed: ChangedPaths, jobs: list[Job]
) -> dict[str, str]:
    paths = {one.name: one.spec.paths for one in manifest.suites} | {
        one.name: one.spec.paths for one in manifest.recipes
    }
    unmatched = {name for name, own in paths.items() if own and matching_change(diff, own) is None}
    is_changed = functools.cache(changed.__contains__)
    return {
        check.id: f"no changed file matches {', '.join(paths[check.variant])}"
        for job in jobs
        if any(check.variant in unmatched for check in job.checks) and not _has_changed_stack(job, diff, is_changed)
        for check in job.checks
        if check.variant in unmatched and not any(map(is_changed, check.inputs))
        if not any(answers_to(job, check, name) for name in selection.added)
    }


def edited_files(selection: Selection) -> set[str]:
    """Return the files that a pull request edits. Those that are tests run whatever else is selected."""
    event = selection.event
    if selection.diff is None or event is None or event.kind != "pull_request" or event.is_asked_for:
        return set()
    return set(map(os.path.normpath, selection.diff.files))


def edited_tests(selection: Selection, jobs: list[Job]) -> set[str]:
    """Return the ids of the checks that run the test files which a pull request edits.

    Of the suites that hold a file, those that are nearest to what the trigger selects run it.
    """
    edited = edited_files(selection)
    ranked: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for job in jobs if edited else ():
        for check in job.checks:
            if isinstance(check, CommandCheck) and check.has_tests and check.file in edited and check.disabled is None:
                misses = [not is_on_hardware(selection, job), not is_in_scope(selection, job, check)]
                ranked[check.file].append((misses.count(True), check.id))
    return {name for own in ranked.values() for rank, name in own if rank == min(own)[0]}


def is_on_hardware(selection: Selection, job: Job) -> bool:
    return not selection.hardware or job.hardware.name in selection.hardware


def is_in_scope(selection: Selection, job: Job, check: Check) -> bool:
    return not selection.scope or any(answers_to(job, check, glob) for glob in selection.scope)


def _has_changed_stack(job: Job, diff: Diff, is_changed: Callable[[str], bool]) -> bool:
    """Whether the change reaches the build of the job's image, or one of its set-up steps."""
    builds = (environment.build.name for environment in job.environments if environment.build)
    layers = (layer for environment in job.environments for layer in environment.layers)
    inputs = (path for layer in layers for path in (*layer.directories, *layer.inputs))
    return any(name in diff.builds for name in builds) or any(map(is_changed, inputs))
