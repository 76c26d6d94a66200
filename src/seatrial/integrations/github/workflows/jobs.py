"""The work of a workflow's plan, build, test and verdict jobs, which hand a run on in parts.

A part is the artifact of one workflow job, and holds PART-ATTEMPT/RUN/.
"""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from seatrial.analysis.verdict import cases, judge_run
from seatrial.core.errors import InfrastructureError, SeatrialError, UsageError, suggest
from seatrial.core.git import resolve_commit
from seatrial.core.records.base import Record, digest
from seatrial.core.records.cause import Cause, finding
from seatrial.core.records.plan import Plan
from seatrial.core.records.report import CheckReport, Report
from seatrial.core.records.results import DEFAULT_EXECUTOR, FORMAT, Failure, RunInfo, StackFault
from seatrial.core.secrets import Redactor, exported, secret_values
from seatrial.core.store import Run, list_runs, read_record, write_record
from seatrial.core.units import counted
from seatrial.infra.images.building import check_build
from seatrial.integrations.github.job_environment import variable
from seatrial.integrations.github.workflows.contents import moves_submodule
from seatrial.integrations.github.workflows.matrix import (
    MatrixJob,
    matrix_jobs,
    shared_image,
    time_limit,
    time_limit_warnings,
)
from seatrial.planning.manifest.schema import AUTO, HOST, Manifest
from seatrial.report.files import store_reports
from seatrial.runner import lifecycle
from seatrial.runner.blaming import note_past
from seatrial.runner.git import fetch_depth
from seatrial.runner.prepare import StackPreparer, uses_of
from seatrial.runner.scheduler import Observer
from seatrial.runner.session import RunResult, SessionOptions

PLAN = "plan"
_MATRIX_FILE = "cells.json"
_REFUSED = "github/refused"
# The history keeps as many runs as a stored baseline can use.
_RUNS_KEPT = 60
_MAX_NAMED = 10
# GitHub refuses a whole artifact if a path in it has one of these characters.
_UNPORTABLE = re.compile(r'[":<>|*?\r\n]')


class _MatrixFile(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    matrix: list[MatrixJob] = field(name="cells")


def _upload_directory(part: str) -> Path:
    """Where this job puts its part, for the workflow to upload."""
    return _artifact_directory("out") / f"{part}-{os.environ.get('GITHUB_RUN_ATTEMPT') or 1}"


def _artifact_directory(name: str) -> Path:
    return Path(variable("RUNNER_TEMP")).resolve() / "seatrial" / name


@dataclass(frozen=True)
class Parts:
    """The downloaded parts. Only each part's latest attempt is kept, since it includes the earlier ones' results."""

    origin: Run
    matrix: dict[str, MatrixJob]
    runs: dict[str, Run]

    @classmethod
    def downloaded(cls) -> "Parts":
        directory, found = _artifact_directory("in"), []
        for path in directory.glob("*/*/run.json"):
            part, _, attempt = path.parent.parent.name.rpartition("-")
            if attempt.isdecimal():
                found.append((int(attempt), part, Run(path.parent)))
        runs = {part: run for _, part, run in sorted(found, key=lambda one: one[:2])}
        if PLAN not in runs:
            raise InfrastructureError(
                f"the plan's artifact is not in {directory}. It may have expired: rerun all jobs."
            )
        origin = runs.pop(PLAN)
        matrix = {work.part: work for work in read_record(origin.directory / _MATRIX_FILE, _MatrixFile).matrix}
        identity = _identity(origin)
        for _, part, run in found:
            if run != origin and (part not in matrix or _identity(run) != identity):
                raise UsageError(f"{run.directory} is no part of run {origin.id}, and is not merged. Rerun all jobs.")
        return cls(origin, matrix, runs)

    def merge(self, directory: Path, wanted: list[str], borrowed: list[str]) -> Run:
        """A copy of the plan's run with the `wanted` parts laid over it, and only the checks of the `borrowed` ones."""
        run, infos = Run(directory / self.origin.id), []
        shutil.rmtree(run.directory, ignore_errors=True)
        shutil.copytree(self.origin.directory, run.directory)
        for part in (part for part in [*wanted, *borrowed] if part in self.runs):
            source = self.runs[part]
            for child in source.directory.iterdir():
                if child.is_dir() and (child.name == "checks" or (part in wanted and child.name != "baselines")):
                    shutil.copytree(child, run.directory / child.name, dirs_exist_ok=True)
            if part in wanted:
                infos.append(source.info())
        run.save_info(_merged_info(self.origin.info(), infos))
        return run


def make_portable(directory: Path) -> None:
    """Rename the files whose names GitHub would refuse in an artifact. Tests may leave files of any name."""
    for path in sorted(directory.rglob("*"), reverse=True):
        if _UNPORTABLE.search(path.name):
            path.rename(path.with_name(f"{digest(ascii(path.name))[:6]}-{_UNPORTABLE.sub('_', path.name)}"))


def _identity(run: Run) -> tuple[str, str, float]:
    info = run.info()
    return run.id, info.id, info.created


def _merged_info(origin: RunInfo, parts: list[RunInfo]) -> RunInfo:
    images, notes = dict(origin.images), [note for info in (origin, *parts) for note in info.notes]
    for name, image in (item for info in parts for item in info.images.items()):
        known = images.get(name)
        if known and image.base is None and known.identity != image.identity:
            notes.append(f"{name} was not the same image on every runner. Push it to a registry")
        elif known is None or not known.id:
            images[name] = image
    return replace(
        origin,
        sessions=max(info.sessions for info in (origin, *parts)),
        images=images,
        refs={name: commit for info in (*parts, origin) for name, commit in info.refs.items()},
        inventories={key: found for info in parts for key, found in info.inventories.items()},
        faults=_merged_faults([fault for info in parts for fault in info.faults]),
        notes=list(dict.fromkeys(notes)),
    )


def _merged_faults(faults: list[StackFault]) -> list[StackFault]:
    """The faults with duplicates from several runners merged. Different faults get different ids."""
    merged: dict[tuple[str, str, str], StackFault] = {}
    for fault in faults:
        stem = fault.id.partition("~")[0]
        key = (stem, fault.arm, fault.summary)
        if same := merged.get(key):
            jobs = list(dict.fromkeys(same.jobs + fault.jobs))
            merged[key] = replace(same, jobs=jobs, advisory=same.advisory and fault.advisory)
        else:
            alike = sum(other[0] == stem for other in merged)
            merged[key] = replace(fault, id=f"{stem}~{alike + 1}" if alike else stem)
    return list(merged.values())


def judge_parts(state: Path) -> Report:
    """Merge all downloaded parts, record the jobs that gave no result, and judge the whole run."""
    parts = Parts.downloaded()
    run = parts.merge(_artifact_directory("out"), list(parts.matrix), [])
    plan, info = run.plan(), run.info()
    # A job that was killed before it could judge its own checks has left a directory, but no report.
    lost = [
        work
        for part, work in parts.matrix.items()
        if part not in parts.runs or not (work.image or parts.runs[part].report_file.exists())
    ]
    if lost:
        names = ", ".join(work.name for work in lost[:_MAX_NAMED])
        if len(lost) > _MAX_NAMED:
            names += ", ..."
        count = f"{len(lost)} of {counted(len(parts.matrix), 'job')}"
        note = f"{count} gave no result (lost, crashed, cancelled or held back): {names}"
        info = replace(info, notes=[*info.notes, note], faults=info.faults + _faults_of_lost(plan, lost, parts))
        run.save_info(info)
    note_past(run, plan, info, cases(run, plan), state, parts.runs.values())
    report = judge_run(run, has_ended=True)
    store_reports(run, report)
    return report


def keep_in_history(run: Run, state: Path) -> bool:
    """Copy the run's records, without logs or artifacts, into the history. Returns whether it was kept.

    An experiment is not kept, since it says nothing about the stack as the manifest defines it.
    """
    if run.plan().selection.experiment:
        return False
    kept = state / "runs" / run.id
    shutil.rmtree(kept, ignore_errors=True)
    for pattern in ("*.json", "baselines/*.json", "checks/*/*/result.json", "checks/*/*/experiment.json"):
        for path in run.directory.glob(pattern):
            target = kept / path.relative_to(run.directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    # Each trigger keeps runs of its own, so that a week of pushes does not displace the last weekly run.
    kind = _kind_of(run)
    for old in [other for other in list_runs(state) if _kind_of(other) in (kind, None)][:-_RUNS_KEPT]:
        shutil.rmtree(old.directory)
    return True


def _kind_of(run: Run) -> tuple[str | None, bool] | None:
    """The run's trigger, and whether it was narrowed to some checks. None for a run that cannot be read."""
    try:
        selection = run.plan().selection
    except UsageError:
        return None
    return selection.trigger, bool(selection.only)


def _faults_of_lost(plan: Plan, lost: list[MatrixJob], parts: Parts) -> list[StackFault]:
    """Faults for the lost jobs that might otherwise pass unnoticed: advisory ones, and those that crashed late."""
    summary = "its runner gave no result"
    cause = replace(finding("runner", summary), advice="Rerun the failed jobs.")
    return [
        _blocking_fault(f"github/{work.part}", plan, work, f"{work.name}: {summary}", cause)
        for work in lost
        if work.part in parts.runs or all(check.advisory for job in work.jobs_in(plan) for check in job.checks)
    ]


def _blocking_fault(fault_id: str, plan: Plan, work: MatrixJob, summary: str, cause: Cause) -> StackFault:
    """A fault that kept all the jobs of a matrix job from giving a result."""
    hardware = next((job.hardware.name for job in work.jobs_in(plan)), HOST)
    return StackFault(
        id=fault_id, arm="candidate", hardware=hardware, jobs=work.jobs, outcome="blocked", summary=summary, cause=cause
    )


def plan_part(manifest: Manifest, plan: Plan, observer: Observer) -> dict[str, str]:
    """Create the run, leave it as the plan's part, and return the plan job's outputs."""
    if any(job.hardware.name == AUTO and job.hardware.arch is None for job in plan.jobs):
        raise UsageError(
            "hardware `auto` is what the plan job's runner has, and it has no GPU. Set `github.gpu_runner`."
        )
    matrix = matrix_jobs(manifest, plan)
    warnings = time_limit_warnings(manifest, matrix)
    plan = replace(plan, notes=[*plan.notes, *warnings])
    for warning in warnings:
        observer.say(warning)
    # The run is created in the restored history, so that it is compared with the runs there.
    made = lifecycle.create(SessionOptions(plan=plan, observer=observer))
    run = Run(_upload_directory(PLAN) / made.id)
    shutil.move(made.directory, run.directory)
    write_record(run.directory / _MATRIX_FILE, _MatrixFile(matrix=matrix))
    matrices: dict[str, list[dict[str, object]]] = {}
    for work in matrix:
        parts = ",".join([PLAN, *(f"{part}-*" for part in (*work.needs, work.part))])
        shown = {"name": work.name, "part": work.part, "runner": work.runner, "days": work.days}
        shown["minutes"] = math.ceil(time_limit(manifest, work) / 60)
        matrices.setdefault(work.stage, []).append(shown | {"fetch": f"seatrial-{run.id}-{{{parts}}}"})
    source = run.info().source
    fails_fast = "true" if plan.selection.fail_fast else "false"
    outputs = {"run": run.id, "commit": source.commit if source else "", "fail_fast": fails_fast}
    depth = fetch_depth(manifest.root, plan.selection.commits.values())
    # Submodules are cloned to the same depth, which need not reach the commit that the parent has.
    outputs["depth"] = str(0 if depth > 1 and moves_submodule(manifest.root) else depth)
    return outputs | {stage: _matrix_output(entries) for stage, entries in matrices.items()}


def build_part(manifest: Manifest, part: str, observer: Observer) -> list[CheckReport]:
    """Build one image and preflight it on the CPU, before any GPU runner is taken. Returns the faults found."""
    with _open_part(manifest, part, is_build=True) as (run, plan, work):
        uses = [use for use in uses_of(work.jobs_in(plan)) if shared_image(use.environment) == work.image]
        lone = [build for build in plan.builds if build.check_id in work.jobs]
        for build in filter(None, [*lone, *(use.environment.build for use in uses)]):
            check_build(build, manifest.root)
        preparer = StackPreparer(manifest.root, run.directory, run.owner, run.info(), observer.say, run.save_info)
        with exported(manifest.secret_values):
            preparer.build(lone)
            preparer.prepare(uses)
        # The jobs that need an image normally record that it is missing, but here they will never start.
        if failure := next((one for one in preparer.skip_reasons.values() if isinstance(one, Failure)), None):
            use, info = uses[0], run.info()
            fault_id = f"preflight/{use.environment.stack}@{use.hardware.name}/image"
            fault = replace(_blocking_fault(fault_id, plan, work, failure.summary, failure.cause), arm=use.arm)
            run.save_info(replace(info, faults=[*info.faults, fault]))
        return [check for check in judge_run(run).checks if check.kind == "preflight" or check.id in work.jobs]


def run_part(manifest: Manifest, part: str, observer: Observer) -> tuple[RunResult, list[str]]:
    """Run one matrix job, and return the result with the ids of its jobs. A rerun runs only what has not passed."""
    with _open_part(manifest, part, is_build=False) as (run, plan, work):
        jobs = work.jobs_in(plan)
        only = {check.id for job in jobs for check in job.checks}
        needs_hardware = any(job.hardware.name != HOST or job.gpus for job in jobs)
        executor = manifest.github.executor if needs_hardware else DEFAULT_EXECUTOR
        secrets = manifest.secret_values
        trial = SessionOptions(
            plan=plan, observer=observer, executor=executor, secrets=secrets, only=only, is_part=True
        )
        return lifecycle.resume(run, lambda: trial), work.jobs


@contextlib.contextmanager
def _open_part(manifest: Manifest, part: str, *, is_build: bool) -> Iterator[tuple[Run, Plan, MatrixJob]]:
    """Prepare the run directory of one matrix job. An error that ends the job is stored there for the verdict."""
    parts = Parts.downloaded()
    fitting = {name: work for name, work in parts.matrix.items() if bool(work.image) == is_build}
    work = fitting.get(part)
    if work is None:
        raise UsageError(f"run {parts.origin.id} has no such part as '{part}'. {suggest(part, fitting)}")
    builds = [name for name in work.needs if parts.matrix[name].image]
    run = parts.merge(_upload_directory(part), [*builds, part], [name for name in work.needs if name not in builds])
    info, plan = run.info(), replace(run.plan(), root=str(manifest.root))
    own = [fault for fault in info.faults if set(fault.jobs) <= set(work.jobs) and not fault.id.startswith(_REFUSED)]
    run.save_info(replace(info, faults=own))
    try:
        if info.source and resolve_commit(manifest.root, "HEAD") != info.source.commit:
            raise UsageError(f"the run was planned at commit {info.source.commit}, which is not checked out here.")
        if missing := next((name for name in builds if name not in parts.runs), None):
            raise UsageError(f"the artifact of '{parts.matrix[missing].name}' is missing. Rerun that job.")
        yield run, plan, work
    except SeatrialError as error:
        _store_error(run, plan, work, str(error))
        raise
    except Exception:
        # A report that was written before the crash must not count as the job's result.
        run.report_file.unlink(missing_ok=True)
        raise
    finally:
        make_portable(run.directory)


def _store_error(run: Run, plan: Plan, work: MatrixJob, message: str) -> None:
    declared = [name for job in work.jobs_in(plan) for each in job.all_environments for name in each.secrets]
    summary = " ".join(Redactor(secret_values(os.environ, declared)).mask_text(message).split())
    advice = "Then rerun the failed jobs."
    if "secret" in message:
        advice = "On GitHub it is a secret of the repository, which a pull request from a fork never gets."
    fault = _blocking_fault(_REFUSED, plan, work, summary, replace(finding("bad-config", summary), advice=advice))
    info = run.info()
    run.save_info(replace(info, faults=[*info.faults, fault]))
    store_reports(run, judge_run(run, has_ended=True))


def _matrix_output(matrix: list[dict[str, object]]) -> str:
    """JSON with every second character of each string escaped, which `fromJSON` undoes.

    The runner drops an output that contains the value of any secret. A user name is often stored as a secret, and may
    well be part of a label or of a recipe's name.
    """
    return re.sub(r'"(?:[^"\\]|\\.)*"', _escaped, json.dumps(matrix, separators=(",", ":")))


def _escaped(string: re.Match[str]) -> str:
    characters = enumerate(json.loads(string[0]))
    parts = (f"\\u{ord(c):04x}" if place % 2 and c.isascii() else json.dumps(c)[1:-1] for place, c in characters)
    return f'"{"".join(parts)}"'
