"""Find what in a manifest or its checkout would keep the generated workflows from working."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

import httpx

from seatrial.core.errors import UsageError
from seatrial.core.git import git
from seatrial.core.http import is_loopback
from seatrial.core.records.plan import Job
from seatrial.integrations.github.workflows.matrix import MatrixJob, is_hosted
from seatrial.integrations.github.workflows.steps import StepBuilder
from seatrial.integrations.github.workflows.triggers import triggers_for
from seatrial.planning.manifest.schema import AUTO, HOST, Manifest
from seatrial.planning.manifest.trigger_schema import anchored, path_globs

_WHEEL = re.compile(r"[^-]+-[0-9][^-]*(-[^-]+){3,4}\.whl")


def require_installable(manifest: Manifest, steps: StepBuilder) -> None:
    """Raise UsageError if `github.install` or `github.install_secret` cannot work on a runner."""
    source = steps.source
    if source and source.is_in_repository:
        _require_committable(manifest.root, str(steps.settings.install).removesuffix(source.extras), source.location)
    if not steps.settings.install_secret:
        return
    if source and source.ref and source.scheme == "ssh":
        if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", source.ref):
            raise UsageError("github.install: runners cannot verify an SSH host. End the URL in @ and a full commit.")
    elif not source or source.scheme not in ("http", "https"):
        raise UsageError("github.install_secret is for an HTTPS or git+ssh URL. Give one in `github.install`.")
    elif source.scheme == "http" and not is_loopback(httpx.URL(source.location)):
        raise UsageError("github.install: the secret would travel unencrypted. Use an https URL.")


def install_warnings(manifest: Manifest, steps: StepBuilder, matrix: list[MatrixJob]) -> Iterator[str]:
    """Warnings that runners may not get Seatrial. None is an error: the smallest manifest must give a workflow."""
    source, settings = steps.source, steps.settings
    hosted = next(
        (own[0] for own in (settings.labels, *(matrix_job.runner for matrix_job in matrix)) if is_hosted(own)), None
    )
    if os.environ.get("GITHUB_API_URL", "").rstrip("/").endswith("/api/v3"):
        yield "warning: these workflows cannot run on Enterprise Server, which lacks today's artifact actions."
    if settings.install_secret:
        if triggers_for(manifest, "pull_request"):
            yield f"note: a fork's pull request gets no {settings.install_secret}. To test forks, commit a wheel."
    elif settings.before_install:
        return
    elif hosted and (source is None or source.is_on_runner):
        yield (
            f"warning: jobs will fail on {hosted}, which is GitHub's and has no "
            f"{source.location if source else 'Seatrial'}. Set `github.install` to a wheel in the repository or a URL, "
            "or `github.runner` to runners that have it."
        )
    elif source is None:
        yield "note: every runner must have Seatrial already. To install it in each job, set `github.install`."
    elif hosted and source.scheme == "ssh":
        yield f"warning: {hosted} has no key for {source.location}, so jobs will fail. Set `github.install_secret`."
    elif not settings.install:
        yield f"note: jobs install Seatrial from {source.location}. If that is private, set `github.install_secret`."


def checkout_notes(steps: StepBuilder) -> Iterator[str]:
    """Notes of what runners need in order to fetch the repository's submodules and LFS files."""
    if steps.contents.submodules:
        yield "note: jobs fetch submodules, and fail on a private one. Give that one `update = none` in .gitmodules."
    if steps.contents.lfs_files:
        yield "note: jobs fetch Git LFS files, so your own runners need git-lfs."


def default_runner_notes(manifest: Manifest, jobs: list[Job]) -> Iterator[str]:
    """A note of the default labels that GPU jobs ask for, since a job waits a day if no runner has its labels."""
    unnamed = {HOST} if AUTO in manifest.hardware and manifest.hardware[AUTO].runner else {HOST, AUTO}
    sizes = sorted({job.gpus for job in jobs if job.gpus and job.hardware.name in unnamed})
    if sizes and not manifest.github.gpu_runner:
        labels = " or ".join(f"gpu-{size}" for size in sizes)
        yield f"note: GPU jobs ask for a self-hosted runner labelled {labels}. For others, set `github.gpu_runner`."


def unmatched_globs(manifest: Manifest, steps: StepBuilder) -> Iterator[str]:
    """Notes about `paths` globs that match no file. They are not errors, because the file may be added later."""
    listed = git(manifest.root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--full-name", ":/")
    files = [anchored(name, "") for name in (listed or b"").decode(errors="replace").split("\0") if name]
    paths = {f"triggers.{name}": trigger.paths for name, trigger in manifest.triggers.items()}
    paths |= {one.key: one.spec.paths for one in manifest.suites} | {
        one.key: one.spec.paths for one in manifest.recipes
    }
    for key, own in paths.items() if files else ():
        for written in (glob for glob in own if not glob.startswith("!")):
            globs = path_globs([written], posixpath.dirname(steps.path))
            if not any(glob.matches(file) for glob in globs for file in files):
                yield f"{key}.paths: '{written}' matches no file. It is relative to the manifest."


def _require_committable(root: Path, written: str, from_top: str) -> None:
    path = root / written
    if from_top.startswith("./../"):
        problem = "lies outside the repository, so no runner would have it. Move it in"
    elif not path.exists():
        problem = "does not exist. Give its path from the manifest's directory"
    elif path.is_dir() and not any((path / name).is_file() for name in ("pyproject.toml", "setup.py")):
        problem = "has no pyproject.toml. Name Seatrial's own directory, or a wheel"
    elif path.suffix == ".whl" and not _WHEEL.fullmatch(path.name):
        problem = "is a name that pip refuses. Keep the wheel's own, such as seatrial-1.0-py3-none-any.whl"
    elif git(root, "check-ignore", "--", written):
        problem = "is ignored by git, so no runner would have it. Add it with `git add --force`"
    else:
        return
    raise UsageError(f"github.install: {written} {problem}.")
