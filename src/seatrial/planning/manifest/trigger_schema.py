"""The keys of `seatrial.yaml` for triggers and for GitHub Actions, with the globs of `paths` and `branches`."""

import functools
import posixpath
import re
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import urlsplit

from seatrial.core.records.base import Record, broken
from seatrial.core.records.results import DEFAULT_EXECUTOR
from seatrial.core.records.selection import TriggerEvent
from seatrial.core.units import Duration, Positive, doc, one_of, parse_path, spelled
from seatrial.planning.manifest.decode import VariableName
from seatrial.planning.manifest.own_steps import OwnSteps

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
# A character class may be followed by `+`, as in GitHub's filters.
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[!^]?[^\]/]+\]\+?)")
_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_MAX_CHOICES = 256
# A made-up path for the top of the repository. It is deep, so that a path with `..` can climb above the top.
_TOP = "/_" * 32


@dataclass(frozen=True)
class Glob:
    """A glob without braces, below `directory`. That is plain text, and ends in a slash unless it is empty."""

    pattern: str
    is_negated: bool
    directory: str = ""

    def matches(self, text: str) -> bool:
        return text.startswith(self.directory) and bool(_compiled(self.pattern).fullmatch(text, len(self.directory)))

    def may_match_in(self, directory: str) -> bool:
        """Whether it could match some path in a directory, whose name ends in a slash."""
        if not directory.startswith(self.directory):
            return self.directory.startswith(directory)
        names, parts = directory.removeprefix(self.directory).split("/")[:-1], self.pattern.split("/")
        for name, part in zip(names, parts, strict=False):
            start, crosses_slashes, _ = part.partition("**")
            if crosses_slashes:
                return bool(_compiled(start).match(name))
            if not _compiled(part).fullmatch(name):
                return False
        return len(parts) > len(names)

    def matches_all_in(self, directory: str) -> bool:
        return self.pattern.endswith(("**", "**/*")) and self.matches(directory)

    @property
    def has_only_stars(self) -> bool:
        return self.widened == self.pattern

    @property
    def widened(self) -> str:
        """The pattern with stars in place of its other wildcards, which matches at least as much."""
        return re.sub(rf"(?:{_WILDCARD.pattern})+", _as_stars, self.pattern)

    @property
    def from_top(self) -> str | None:
        """The directory relative to the top of the repository, or None if it lies outside."""
        return self.directory.removeprefix(f"{_TOP}/") if self.directory.startswith(f"{_TOP}/") else None


def parse_glob(text: str) -> str:
    if not (glob := text.strip()).removeprefix("!"):
        raise ValueError("expected a glob")
    for choice in _expand_braces(glob):
        if re.search(r"[@+!*?]\(.*\|.*\)", choice) or choice.count("{") != choice.count("}"):
            raise ValueError("write a choice as {a,b}, and within a list in brackets put the glob in quotes")
        try:
            _compiled(choice)
        except re.error as error:
            raise ValueError(f"{error.msg}. Write a range from low to high, as in [0-9]") from error
    return glob


def branch_globs(written: list[str]) -> list[Glob]:
    return [Glob(one, glob.startswith("!")) for glob in written for one in _expand_braces(glob.removeprefix("!"))]


def path_globs(written: list[str], directory: str) -> list[Glob]:
    """Return the globs of `paths`, for a manifest in `directory`. They match what `anchored` returns."""
    found = []
    for glob in branch_globs(written):
        text = f"{glob.pattern}**" if glob.pattern.endswith("/") else glob.pattern
        parts = posixpath.normpath(text.lstrip("/")).split("/")
        start = anchored("../" * parts.count(".."), "" if glob.pattern.startswith("/") else directory)
        rest = "/".join(part for part in parts if part not in (".", "..")) or "**"
        # A plain name may be that of a directory.
        patterns = [rest] if "*" in posixpath.basename(rest) else [rest, f"{rest}/**"]
        found += [Glob(pattern, glob.is_negated, f"{start}/") for pattern in patterns]
    return found


def anchored(path: str, directory: str) -> str:
    return posixpath.normpath(f"{_TOP}/{directory}/{path}")


def is_matched(text: str, globs: list[Glob]) -> bool:
    """Whether the globs include the text. As in GitHub's filters, the last one that matches decides."""
    return next((not glob.is_negated for glob in reversed(globs) if glob.matches(text)), False)


def may_be_matched_in(directory: str, globs: list[Glob]) -> bool:
    """Whether the globs could include some path in a directory, whose name ends in a slash."""
    deciding = (
        one for one in reversed(globs) if (one.matches_all_in if one.is_negated else one.may_match_in)(directory)
    )
    return next((not glob.is_negated for glob in deciding), False)


def _expand_braces(glob: str) -> list[str]:
    found, waiting = list[str](), [glob]
    while waiting:
        if len(found) + len(waiting) > _MAX_CHOICES:
            raise ValueError(f"its braces give more than {_MAX_CHOICES} globs. Use a star")
        text = waiting.pop(0)
        if braces := _BRACES.search(text):
            waiting += [text[: braces.start()] + word.strip() + text[braces.end() :] for word in braces[1].split(",")]
        else:
            found.append(text)
    return list(dict.fromkeys(found))


def _as_stars(run: re.Match[str]) -> str:
    if not run[0].strip("*/"):
        return run[0]
    return "**" if "**" in run[0] else "*"


@functools.cache
def _compiled(glob: str) -> re.Pattern[str]:
    parts = enumerate(_WILDCARD.split(glob))
    return re.compile("".join(_wildcard_regex(part) if n % 2 else re.escape(part) for n, part in parts), re.DOTALL)


def _wildcard_regex(wildcard: str) -> str:
    """Translate one wildcard. A character class also matches its own text, since some file names hold brackets."""
    if wildcard in _REGEXES:
        return _REGEXES[wildcard]
    inside, _, repeat = wildcard[1:].rpartition("]")
    negation, inside = ("^/", inside[1:]) if len(inside) > 1 and inside[0] in "!^" else ("", inside)
    members = "-".join(map(re.escape, inside.split("-")))
    return f"(?:[{negation}{members}]{repeat}|{re.escape(wildcard)})"


Cadence = Literal["regular", "nightly", "weekly", "release"]
Action = Literal["checkout", "upload-artifact", "download-artifact", "cache", "setup-python"]
Scope = Literal["packages", "id-token"]

_CRON_WORDS = {"month": "jan feb mar apr may jun jul aug sep oct nov dec", "weekday": "sun mon tue wed thu fri sat"}
_CRON_FIELDS = (("minute", 0, 59), ("hour", 0, 23), ("day", 1, 31), ("month", 1, 12), ("weekday", 0, 6))
_CRON_PART = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/0*[1-9][0-9]*)?")


def parse_cron(text: str) -> str:
    fields = text.split()
    if len(fields) != 5:
        raise ValueError("expected minute, hour, day, month and weekday in UTC, such as '30 17 * * *'")
    for field, (name, low, high) in zip(fields, _CRON_FIELDS, strict=True):
        known = {f"{n:0{width}}": n for n in range(low, high + 1) for width in (1, 2)}
        known |= {word: n for n, word in enumerate(_CRON_WORDS.get(name, "").split(), low)}
        for part in field.lower().split(","):
            match = _CRON_PART.fullmatch(part)
            bounds = [known.get(word, -1) for word in match.groups() if word] if match else [-1]
            if -1 in bounds or bounds != sorted(bounds):
                raise ValueError(f"the {name} is from {low} to {high}, a range, a list of those, or *")
    return " ".join(fields)


def parse_literal(text: str) -> str:
    if "${{" in text or not text.strip():
        raise ValueError("expected plain text; GitHub would evaluate ${{ }}. A secret is a variable: $NAME")
    return text.strip()


def parse_source(text: str) -> str:
    source = parse_literal(text)
    if not re.search(r"/|\.whl$", source) or source.startswith("-"):
        raise ValueError("expected a URL, or the path of a wheel or directory. A bare name may be somebody else's")
    if re.search(r"https?://[^/]*@|://[^/]*:[^/]*@", source):
        raise ValueError("a login would be written into the workflow. Keep it in a secret, named by `install_secret`")
    try:
        urlsplit(source.rpartition(" ")[2])
    except ValueError:
        raise ValueError("its host cannot be read") from None
    return source


def parse_workflow_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", text):
        raise ValueError("it names a file, so use up to 80 letters, digits, dashes, dots and underscores")
    return text


def parse_repository(text: str) -> str:
    name = re.sub(r"^(?:https?://[^/]+/|git@[^:]+:)|(?:\.git)?/?$", "", text.strip())
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*/(?!\.+$)[\w.-]+", name, re.ASCII):
        raise ValueError("expected OWNER/NAME, such as acme/serving")
    return name


BranchGlob = Annotated[str, spelled("text", lambda text: parse_glob(parse_literal(text)))]
PathGlob = Annotated[str, spelled("path", lambda text: parse_glob(parse_path(text)))]
Repository = Annotated[str, spelled("text", parse_repository)]
Cron = Annotated[str, spelled("cron", parse_cron)]
Plain = Annotated[str, spelled("text", parse_literal)]
WorkflowName = Annotated[str, spelled("text", parse_workflow_name)]
PipSource = Annotated[str, spelled("text", parse_source)]


class LabelEffect(Record, frozen=True, kw_only=True):
    """What one label of a pull request changes in its trigger."""

    add: Annotated[list[str], doc("Suites or recipes to add to the trigger's `only`.")] = []
    stack: Annotated[str | None, doc("The stack to try instead, such as one that builds its own images.")] = None
    cadence: Annotated[Cadence | None, doc("The cadence to use instead.")] = None
    fail_fast: Annotated[bool | None, doc("Whether to stop at the first failure.")] = None


class Trigger(Record, frozen=True, kw_only=True):
    """What to run for an event. Only the first trigger that fits an event takes it."""

    event: Annotated[list[TriggerEvent], doc("The events that it can take.")]
    cron: Annotated[list[Cron], doc("The times of `schedule`, in UTC.")] = []
    branches: Annotated[list[BranchGlob], doc("Globs of the pushed or target branch. Default: any.")] = []
    paths: Annotated[list[PathGlob], doc("Globs of which a changed file must match one. `!GLOB` excludes.")] = []
    labels: Annotated[list[str], doc("A pull request must have all of these labels.")] = []
    without_labels: Annotated[list[str], doc("A pull request must have none of these labels.")] = []
    drafts: Annotated[bool, doc("Take draft pull requests too.")] = False
    only: Annotated[list[str], doc("Names or globs of suites and recipes, or of checks in them. Default: all.")] = []
    builds: Annotated[list[str], doc("Builds to make. Tests then run only if `stack` or `only` is given too.")] = []
    hardware: Annotated[list[str], doc("Run only the jobs for this hardware.")] = []
    only_changed: Annotated[bool, doc("Run only the points that the push or pull request changes.")] = False
    stack: Annotated[str | None, doc("The candidate, as with --stack.")] = None
    baseline: Annotated[str | None, doc("The baseline stack, as with --baseline.")] = None
    baseline_run: Annotated[Literal["last-pass", "history"] | None, doc("Stored results as the baseline.")] = None
    fail_fast: Annotated[bool, doc("Stop at the first failure. A scheduled run never does.")] = False
    cadence: Annotated[Cadence | None, doc("Choose registered tests by cadence and `run-ci-*` labels.")] = None
    stages: Annotated[list[list[str]], doc("Groups of suites and recipes, run in order. All others run last.")] = []
    with_label: Annotated[dict[str, LabelEffect], doc("What each label changes. A later entry wins.")] = {}

    @property
    def is_for_builds(self) -> bool:
        """Whether it only builds images, and selects no tests."""
        return bool(self.builds) and not (self.stack or self.only)

    def problems(self) -> list[str]:
        has_change = not {"push", "pull_request", "merge_group"}.isdisjoint(self.event)
        is_for_pulls = self.labels or self.without_labels or self.with_label or self.drafts
        both = {label.casefold() for label in self.labels} & {label.casefold() for label in self.without_labels}
        starts_negated = any(glob.startswith("!") for glob in self.paths[:1] + self.branches[:1])
        return broken(
            (not self.event, "`event` is empty"),
            (("schedule" in self.event) != bool(self.cron), "`cron` and the event `schedule` need each other"),
            (
                (self.branches or self.paths or self.only_changed) and not has_change,
                "`branches`, `paths` and `only_changed` need the event `push` or `pull_request`",
            ),
            (is_for_pulls and "pull_request" not in self.event, "labels and `drafts` need the event `pull_request`"),
            (both, "a label is both needed and forbidden"),
            (self.baseline and self.baseline_run, "give only one of `baseline` and `baseline_run`"),
            (starts_negated, "`!GLOB` excludes what an earlier glob matched, so start with one such as '**'"),
        )


def _executor_names() -> list[str]:
    from seatrial.core.plugins.executor import EXECUTORS

    return sorted(EXECUTORS)


class GitHub(Record, frozen=True, kw_only=True):
    """How the workflows for GitHub Actions are written."""

    name: Annotated[WorkflowName | None, doc("The workflow's name and file. Default: from the manifest's path.")] = None
    repository: Annotated[Repository | None, doc("The only OWNER/NAME to run in. Default: any except forks.")] = None
    install: Annotated[
        PipSource | None,
        doc(
            "Where pip gets Seatrial: a URL or a path. Default: this copy's git commit, or else the runners' own copy."
        ),
    ] = None
    install_secret: Annotated[
        VariableName | None, doc("The secret for a private `install`: a token or USER:TOKEN, or for SSH a private key.")
    ] = None
    python: Annotated[Plain, doc("The Python for Seatrial. If none is 3.11 or newer, one is fetched.")] = "python3"
    runner: Annotated[list[Plain], doc("Labels for jobs that need no GPU. Default: ubuntu-latest.")] = []
    gpu_runner: Annotated[
        list[Plain], doc("Labels for GPU jobs that name no hardware, or `auto`. Default: self-hosted, gpu-{gpus}.")
    ] = []
    build_runner: Annotated[list[Plain], doc("Labels for building images. Default: `runner`.")] = []
    executor: Annotated[
        str,
        one_of(_executor_names),
        doc("Where jobs run. With a cluster's executor, hardware's runners are login nodes."),
    ] = DEFAULT_EXECUTOR
    max_parallel: Annotated[Positive | None, doc("The maximum number of a stage's jobs that run at once.")] = None
    timeout: Annotated[
        Duration | None, doc("The time limit of a job. Default: three times its estimate, and at least 24h.")
    ] = None
    before_install: Annotated[Plain | None, doc("Shell commands to run in every job before the installation.")] = None
    before: Annotated[Plain | None, doc("Shell commands to run first on each runner, such as `docker login`.")] = None
    steps: Annotated[OwnSteps, doc("Your own steps for the workflow's jobs.")] = OwnSteps()
    secrets: Annotated[list[VariableName], doc("The repository's secrets that those commands read.")] = []
    permissions: Annotated[
        dict[Scope, Literal["none", "read", "write"]],
        doc("More permissions for the plan, build and test jobs. Images on ghcr.io imply `packages`."),
    ] = {}
    fork_label: Annotated[Plain, doc("The label that lets a fork's pull request run once.")] = "safe-to-test"
    skip_unrelated: Annotated[bool, doc("Also skip the verdict of a push that no trigger watches.")] = False
    actions: Annotated[dict[Action, Plain], doc("Other commits or tags of GitHub's own actions.")] = {}

    @property
    def labels(self) -> list[str]:
        return self.runner or ["ubuntu-latest"]

    @property
    def gpu_labels(self) -> list[str]:
        return self.gpu_runner or ["self-hosted", "gpu-{gpus}"]

    def problems(self) -> list[str]:
        has_commands = self.before or self.before_install
        return broken(
            (self.secrets and not has_commands, "`secrets` are for `before`; a stack or build declares its own"),
            (self.permissions.get("id-token") == "read", "the permission `id-token` is `write` or `none`"),
            ((self.timeout or 0) > 5 * 86400, "GitHub ends a job after 5 days, so `timeout` cannot be longer"),
        )
