"""The plan of a run: its jobs, and the checks that they hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from msgspec import Meta
from msgspec.structs import asdict

from seatrial.core.records.base import Record, Tagged, broken, decode_tagged, digest
from seatrial.core.records.environment import Environment, ImageBuild, Target
from seatrial.core.records.launch import Launch
from seatrial.core.records.selection import Selection
from seatrial.core.units import Day, FilePath, Fraction, Positive, doc

if TYPE_CHECKING:
    from seatrial.core.records.results import Evidence

Arm = Literal["candidate", "baseline"]


class ReportedMetric(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A metric that test files report. `higher` or `lower` alone is short for `better`."""

    shorthand: ClassVar[str] = "better"

    better: Annotated[Literal["higher", "lower"], doc("Which way is good.")]
    files: Annotated[list[FilePath], doc("Globs of the files that must report it. Default: all of the step's.")] = []
    min: Annotated[float | None, doc("A floor.")] = None
    max: Annotated[float | None, doc("A limit.")] = None
    margin: Annotated[Fraction, doc("The loss against the baseline that is tolerated.")] = 0.05
    max_launches: Annotated[Positive, Meta(le=50), doc("Runs of the file on each stack to settle a comparison.")] = 20


class Quarantine(Record, frozen=True, kw_only=True):
    """Checks that still run, but whose failure does not count for a time."""

    checks: Annotated[list[str], doc("Names or globs, as for --only; `FILE::TEST` for single tests.")]
    reason: Annotated[str, doc("Why, such as a link to the bug.")]
    until: Annotated[Day, doc("The last day, in UTC.")]
    signature: Annotated[
        str | None, doc("Excuse only the failure with this signature, and never a score. Default: any.")
    ] = None

    def problems(self) -> list[str]:
        return broken((not self.checks or not self.reason.strip(), "give `checks`, and a `reason`"))


class Workers(Record, frozen=True, kw_only=True):
    workers: int
    tp: int
    ep: int
    dp_attention: bool


class Point(Record, frozen=True, kw_only=True):
    """What tells one benchmark point from another, under the names that InferenceX uses."""

    recipe: str
    model: str
    image: str | None
    framework: str
    precision: str | None
    runner: str
    scenario: str
    isl: int | None
    osl: int | None
    concurrency: int
    gpus: int
    tp: int | None
    ep: int | None
    dp_attention: bool | None
    spec_decoding: str
    disaggregated: bool
    prefill: Workers | None
    decode: Workers | None


class Goal(NamedTuple):
    """Which way a metric is good, and the share of the baseline's value that it may lose."""

    higher_is_better: bool
    margin: float = 0.0

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1


class Uses(NamedTuple):
    """What a check runs or loads beside its stack and its server. A change to any of it makes a result stale."""

    programs: tuple[str, ...] = ()
    # The words of commands, which are searched for paths and variables.
    words: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    # It runs code in the stack, which may read any file of the checkout.
    runs_code: bool = False


class Check(Record, frozen=True, kw_only=True, tag_field="kind"):
    """A planned check. Each kind subclasses `RowCheck`, `ServerCheck` or `CommandCheck`, with its name as the tag.

    The planner fills in these fields. The properties and methods tell Seatrial how to treat the check, and a kind
    overrides those whose default does not fit.
    """

    id: str
    # The suite or recipe, before and after its matrix and hardware were expanded.
    entry: str
    variant: str
    advisory: bool = False
    quarantine: Quarantine | None = None
    est_seconds: float = 0.0
    # Hashes of all that decides the result, by part, so that a difference can be named.
    definition: dict[str, str] = {}
    # Hashes of the files that it reads, by path.
    inputs: dict[str, str] = {}

    @classmethod
    def kind_name(cls) -> str:
        """Return the name of its kind's entry point."""
        return str(cls.__struct_config__.tag)

    @property
    def kind(self) -> str:
        """Its kind in reports."""
        return self.kind_name()

    @property
    def subject(self) -> str:
        """The name under which history records it."""
        return self.id

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for checks that measure the same thing. Limits and margins are left out."""
        return digest([{part: value for part, value in self.definition.items() if part != "gate"}, self.inputs])

    @property
    def disabled(self) -> str | None:
        """Why it is listed and not run."""
        return None

    @property
    def uses_baseline(self) -> bool:
        """Whether it is compared with a baseline, if there is one. False for a check with a reference of its own."""
        return True

    @property
    def needs_baseline(self) -> bool:
        """Whether it tests nothing without a baseline. It is then neither measured nor judged without one."""
        return False

    @property
    def is_statistical(self) -> bool:
        """Whether chance can fail it. It then takes a share of the run's false alarms."""
        return True

    @property
    def rules_out_chance(self) -> bool:
        """Whether every loss against the baseline passes a statistical test, so that blame need not repeat it."""
        return self.is_statistical

    @property
    def pools_baselines(self) -> bool:
        """Whether it is compared with many stored runs, and not just with the latest."""
        return self.is_statistical

    @property
    def is_implied(self) -> bool:
        """Whether it runs although the manifest does not name it.

        A run that was planned without it resumes without it, and it is judged alone if no stored run has it.
        """
        return False

    @property
    def max_launches(self) -> int | None:
        """For results that vary between launches, the most launches of each stack that a session spends on them.

        They are made while the judgement `is_open`. With None, each stack is measured once.
        """
        return None

    @property
    def goals(self) -> dict[str, Goal]:
        """The metrics that decide its status, by which blame and bisection measure a loss."""
        return {}

    @property
    def limits(self) -> dict[str, float]:
        """The fixed floor or limit of each goal that has one."""
        return {}

    @property
    def point(self) -> Point | None:
        """The benchmark point that it measures. Points are drawn on frontiers, and the cheapest is a canary."""
        return None

    @property
    def uses(self) -> Uses:
        return Uses()

    def without_limits(self) -> Self:
        """Return it without its fixed limits, so that blame can ask whether it is also worse than the baseline."""
        return self

    def without_diagnosis(self) -> Self:
        """Return it with no closer look at its result, for an experiment that needs only its outcome."""
        return self

    def without_reference(self) -> Self:
        """Return it without any result of another tool that the plan gave it as a baseline."""
        return self

    def differences_from(self, stored: Self, evidence: "Sequence[Evidence]") -> list[str]:
        """Return a phrase for each way in which a stored run's check, which gave `evidence`, measured another thing.

        Any difference keeps the two from being compared. Seatrial compares the hardware and the model itself.
        """
        return []


class ServerCheck(Check, frozen=True, kw_only=True):
    """A check that sends requests to a recipe's server."""

    # The name that its requests ask for on each stack. A shared launch may serve several.
    models: dict[Arm, str] = {}
    # For a launch script that is taken over, the variables of the point for which it is to start the server.
    script_variables: dict[str, str] = {}

    def differences_from(self, stored: Self, evidence: "Sequence[Evidence]") -> list[str]:
        before, now = ({"the definition": digest([c.definition.get("recipe"), c.inputs])} for c in (stored, self))
        return differing_settings(before, now)

    def settings_in(self, values: Mapping[str, object], *ignored: str) -> dict[str, object]:
        """Return manifest keys and values as `differing_settings` shows them, with input files by their hashes."""
        return {
            f"`{key}`": f"a file with hash {self.inputs[value][:8]}"
            if isinstance(value, str) and value in self.inputs
            else value
            for key, value in values.items()
            if key not in ignored
        }


class RowCheck(ServerCheck, frozen=True, kw_only=True):
    """A server's check that one row of the manifest describes. A subclass declares `spec` with the row's type."""

    # The row's keys that do not change what is measured, beside `name`, `advisory` and `timeout`.
    judging_keys: ClassVar[tuple[str, ...]] = ()

    spec: Any

    def differences_from(self, stored: Self, evidence: "Sequence[Evidence]") -> list[str]:
        ignored = ("name", "advisory", "timeout", *self.judging_keys)
        return differing_settings(*(check.settings_in(asdict(check.spec), *ignored) for check in (stored, self)))


class CommandCheck(Check, frozen=True, kw_only=True):
    """A check that runs a command in a step of a suite."""

    # Whether `file` is a test file, whose tests `--only`, quarantine and history can name.
    has_tests: ClassVar[bool] = False

    # The file that it runs, or else its name.
    file: str
    argv: list[str]
    # Set if the baseline's `vars` give other arguments.
    baseline_argv: list[str] | None = None
    # Set if its arguments were others at the pull request's merge base.
    merge_base_argv: list[str] | None = None
    # How it has changed since the commit of the baseline or the merge base. None if there is no such commit.
    since_base: Literal["same", "edited", "new"] | None = None
    # Set if the file had another name at that commit.
    file_at_base: str | None = None
    cwd: str = "."
    timeout: float
    disabled: str | None = None
    metrics: dict[str, ReportedMetric] = {}
    # The tests that `--only FILE::TEST` names. Without any, all of them run.
    tests: list[str] = []
    # The names and globs in these three fields refer to the file's tests.
    quarantined_tests: list[Quarantine] = []
    may_skip: dict[str, str] = {}
    retries: dict[str, int] = {}

    @property
    def uses(self) -> Uses:
        return Uses(programs=tuple(self.argv[:1]), words=(*self.argv, *(self.baseline_argv or ())))


def differing_settings(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{name} was {before.get(name)} and is {now.get(name)}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]


class Retry(Record, frozen=True, kw_only=True):
    attempts: int
    wait_seconds: float


class SuiteStep(Record, frozen=True, kw_only=True):
    environment: Environment
    # Where a file runs to be compared, or to see whether its failure is new.
    baseline: Environment | None = None
    # For a pull request, the candidate's stack at the merge base. Only blame uses it.
    merge_base: Environment | None = None
    checks: list[Tagged[CommandCheck]]
    timeout: float | None = None
    fail_fast: bool = False
    artifacts: list[str] = []
    retry: Retry | None = None

    def __post_init__(self) -> None:
        decode_tagged(self, "checks", CommandCheck, "check_type")


class _Job(Record, frozen=True, kw_only=True, tag_field="kind"):
    id: str
    hardware: Target
    gpus: int
    # The manifest named no hardware, and `gpus` comes from the layout. It also runs where there is no GPU at all.
    gpus_optional: bool = False
    # On a cluster, a job that one node cannot hold takes several, with `node_gpus` of each.
    nodes: int = 1
    node_gpus: int | None = None
    # It waits until every job of an earlier stage has passed.
    stage: int = 0
    # Earlier runs recorded all its times, so that none is declared or guessed.
    is_timed: bool = False


class SuiteJob(_Job, frozen=True, kw_only=True, tag="suite"):
    steps: list[SuiteStep]

    @property
    def checks(self) -> list[CommandCheck]:
        return [check for step in self.steps for check in step.checks]

    @property
    def environments(self) -> list[Environment]:
        return [step.environment for step in self.steps]

    @property
    def all_environments(self) -> list[Environment]:
        return [*self.environments, *(step.baseline for step in self.steps if step.baseline)]


class ServeJob(_Job, frozen=True, kw_only=True, tag="serve"):
    launches: dict[Arm, Launch]
    checks: list[Tagged[ServerCheck]]
    launch_seconds: float = 0.0

    def __post_init__(self) -> None:
        decode_tagged(self, "checks", ServerCheck, "check_type")

    @property
    def environments(self) -> list[Environment]:
        return [launch.environment for launch in self.launches.values()]

    @property
    def all_environments(self) -> list[Environment]:
        return self.environments

    @property
    def max_launches_per_round(self) -> int:
        """The most launches that one stack needs to run each check once. A script may need one for every point."""
        return len({digest(check.script_variables) for check in self.checks}) or 1


Job = SuiteJob | ServeJob


class Plan(Record, frozen=True, kw_only=True):
    format: int = 1
    root: str
    # None for `seatrial suite`, which has no manifest.
    manifest: str | None
    selection: Selection
    candidate: str
    baseline: str | None = None
    jobs: list[Job]
    # For each recipe, the point that must yield a measurement before its other servers take GPUs.
    canaries: dict[str, str] = {}
    # It may be one shard of a suite whose other shards run as other commands.
    is_partial: bool = False
    # By hardware: the suites and recipes of a full run that it leaves out, wholly or in part. None if unknown.
    uncovered: dict[str, list[str]] | None = None
    notes: list[str] = []
    # By hardware: the test files that it leaves out on purpose, with the reason if the manifest gives one.
    left_out_files: dict[str, dict[str, str]] = {}
    # The images that it builds although no job uses them.
    builds: list[ImageBuild] = []
    # The builds that a pull request changes and that it does not make, each with a changed input.
    unbuilt: dict[str, str] = {}

    def checks(self) -> Iterator[tuple[Job, Check]]:
        return ((job, check) for job in self.jobs for check in job.checks)

    def candidate_builds(self) -> list[ImageBuild]:
        """Return the builds that it makes from the checkout."""
        enabled = (pair for pair in self.checks() if pair[1].disabled is None)
        environments = filter(None, (environment_of(job, check, "candidate") for job, check in enabled))
        return [*{one.build.tag: one.build for one in environments if one.build}.values(), *self.builds]


def environment_of(job: Job, check: Check, arm: Arm) -> Environment | None:
    """Return where a check runs on one stack, or None if the plan has no baseline for it."""
    if isinstance(job, ServeJob):
        return job.launches[arm].environment if arm in job.launches else None
    step = step_of(job, check)
    if arm == "candidate":
        return step.environment
    is_new = isinstance(check, CommandCheck) and check.since_base == "new"
    return None if is_new and step.baseline and step.baseline.source else step.baseline


def step_of(job: SuiteJob, check: Check) -> SuiteStep:
    if len(job.steps) == 1:
        return job.steps[0]
    return next(step for step in job.steps if any(own.id == check.id for own in step.checks))
