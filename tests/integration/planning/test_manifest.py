import re

import jsonschema
import pytest
import yaml

from helpers.manifests import CLEAN
from helpers.support import CHECKOUT, Project
from helpers.trials import commit


def plan_of(project, text, *flags):
    project.write("tests/test_a.py")
    (project / "seatrial.yaml").write_bytes(text.encode())
    return project.run("plan", "--json", *flags).json


def error_of(project, text):
    (project / "seatrial.yaml").write_bytes(text.encode())
    return project.run("plan", expect=2).err


def command_of(job):
    return " ".join(job["commands"][0]["argv"])


def test_the_smallest_manifest_plans_without_its_model_or_data(project):
    text = """\
version: 1
stacks:
  old: {env: {MODE: old}}
  new: {env: {MODE: new}}
suites:
  unit: {files: ["tests/test_*.py"], timeout: 30s}
recipes:
  small:
    model: openai-community/gpt2
    serve: {command: [python3, server.py, --port, "{port}"], ready_timeout: 60s}
    bench: [{isl: 32, osl: 32, concurrency: [4, 8]}]
    accuracy: [{task: gsm8k, data: test.jsonl}]
"""
    plan = plan_of(project, text)
    assert [(job["id"], job["gpus"], job["checks"]) for job in plan["jobs"]] == [
        ("unit", 0, ["unit/tests/test_a.py"]),
        (
            "small",
            0,
            ["small/bench/32x32-c4", "small/bench/32x32-c8", "small/accuracy/gsm8k", "small/conformance/probes"],
        ),
    ]
    assert plan["candidate"] == "new"
    assert not (project / ".seatrial").exists()


def test_a_plan_shows_each_job_s_command_and_cost(project):
    unit, small = plan_of(project, CLEAN)["jobs"]
    assert command_of(small).endswith("--tp-size 2 --attention-backend triton")
    assert unit["gpu_hours"] == 1.5


def test_every_mistake_is_reported_in_one_pass_with_its_line(project):
    text = """\
version: 1
stack: {}
suites:
  unit:
    files: [a.py]
    timout: 3s
    shards: many
    files: [b.py]
recipes:
  small:
    modle: gpt2
    serve: {engine: sglnag, ready_timeout: soon}
    bench: [{isl: 8, osl: 8, concurrency: 0}]
    accuracy: {task: gsm8k, floor: 93}
"""
    assert error_of(project, text).splitlines() == [
        "seatrial: 9 problems:",
        "seatrial.yaml:2: stack: unknown key 'stack'. Did you mean 'stacks'?",
        "seatrial.yaml:6: suites.unit.timout: unknown key 'timout'. Did you mean 'timeout'?",
        "seatrial.yaml:7: suites.unit.shards: 'many': expected a number.",
        "seatrial.yaml:8: suites.unit.files: duplicate key 'files', first given on line 5. Keep one.",
        "seatrial.yaml:11: recipes.small.modle: unknown key 'modle'. Did you mean 'model'?",
        "seatrial.yaml:12: recipes.small.serve.engine: 'sglnag': not one of the choices. Did you mean 'sglang'?",
        "seatrial.yaml:12: recipes.small.serve.ready_timeout: 'soon': expected a duration above zero, such as 30s, "
        "90m, 1h30m or 5400.",
        "seatrial.yaml:13: recipes.small.bench[0].concurrency: '0': expected a number from 1 to 1,048,576, or a "
        "doubling range such as 4..64.",
        "seatrial.yaml:14: recipes.small.accuracy.floor: '93': expected a fraction from 0 to 1, or a percentage with "
        "its sign, such as 0.05 or 5%.",
    ]


def test_an_error_is_also_one_json_document(project):
    assert "seatrial init" in project.run("run", "--json", expect=2).json["error"]
    assert "--stack" in project.run("run", "--json", "--stack", expect=2).json["error"]


LAYERED = """\
version: 1
hardware:
  mi355x: {arch: gfx950}
  h200: {arch: sm90}
defaults:
  recipes:
    model: org/m
    serve: {engine: sglang, args: --trust-remote-code}
    when:
      rocm: {serve: {args: --attention-backend triton}}
      nvidia: {serve: {args: --attention-backend fa3}}
  bench: {isl: 8, osl: 8}
recipes:
  .base:
    bench: {concurrency: 1}
  a:
    extends: .base
    matrix: {size: [2, 4]}
    serve: {tp: {size}, args: ["--page-size={size}", '{"json": {"stays": 1}}']}
  b:
    extends: .base
    hardware: h200
    serve: {args: null}
"""


def test_defaults_extends_when_and_matrix_combine(project):
    jobs = {job["id"]: job for job in plan_of(project, LAYERED)["jobs"]}
    assert {name: job["gpus"] for name, job in jobs.items()} == {
        "a+2@mi355x": 2,
        "a+4@mi355x": 4,
        "a+2@h200": 2,
        "a+4@h200": 4,
        "b": 1,
    }
    added = ' --trust-remote-code --attention-backend {} --page-size=4 {{"json": {{"stays": 1}}}}'
    assert command_of(jobs["a+4@mi355x"]).endswith("--tp-size 4" + added.format("triton"))
    assert command_of(jobs["a+4@h200"]).endswith("--tp-size 4" + added.format("fa3"))
    assert command_of(jobs["b"]).endswith("--port {port}")


@pytest.mark.parametrize(
    ("flags", "jobs"),
    [
        (["--only", "b"], ["b"]),
        (["--only", "b, a+2*"], ["a+2@mi355x", "a+2@h200", "b"]),
        (["--only", "*@h200/bench", "--only", "b/bench/8x8-c1"], ["a+2@h200", "a+4@h200", "b"]),
        (["--only", "a", "--hardware", "mi355x"], ["a+2@mi355x", "a+4@mi355x"]),
    ],
)
def test_only_takes_names_and_globs(project, flags, jobs):
    assert [job["id"] for job in plan_of(project, LAYERED, *flags)["jobs"]] == jobs


@pytest.mark.parametrize(
    "flags", [["--only", "b,c"], ["--only", ""], ["--hardware", "h100"], ["--stack", "x"], ["--onyl"]]
)
def test_a_selection_that_matches_nothing_is_an_error(project, flags):
    project.write("seatrial.yaml", LAYERED)
    assert flags[0] in project.run("plan", *flags, expect=2).err


def test_the_text_plan_shows_gpus_and_gpu_hours(project):
    plan_of(project, CLEAN)
    lines = project.run("plan", "--only", "unit").out.splitlines()
    assert lines[1].split() == ["unit", "mi355x", "1", "1", "0", "1h30m", "1.50", "0.00-3.01"]
    assert "about 1.50 GPU-hours" in lines[-1]


def test_the_schema_accepts_what_seatrial_accepts_and_refuses_unknown_keys(project):
    validator = jsonschema.Draft202012Validator(project.run("schema").json)
    validator.check_schema(validator.schema)
    for text in (
        CLEAN,
        LAYERED.replace("{size},", "'{size}',"),
        (CHECKOUT / "src/seatrial/cli/demo/seatrial.yaml").read_text(),
    ):
        validator.validate(yaml.safe_load(text))
    assert not validator.is_valid(yaml.safe_load(CLEAN.replace("timeout", "timout")))
    assert not validator.is_valid(yaml.safe_load(CLEAN.replace("sglang", "other")))


def test_init_writes_a_starter_that_passes_and_never_overwrites(project):
    project.run("init")
    assert project.run("run", "--json").statuses == {"unit/tests/test_smoke.py": "pass"}
    starter = (project / "seatrial.yaml").read_text()
    assert "already exists" in project.run("init", expect=2).err
    uncommented = re.sub(r"^# (?=[a-z]+:|  )", "", starter, flags=re.MULTILINE)
    assert plan_of(project, uncommented)["baseline"] == "current"


def test_init_takes_up_the_tests_that_are_there(project):
    project.write("src/mine/__init__.py")
    project.write("tests/deep/test_mine.py", "def test_it():\n    import mine\n")
    project.write(".gitignore", "scratch")
    for other in ("tests/scratch", "tests/nested"):
        project.write(f"{other}/test_other.py", "def test_it():\n    assert False\n")
    commit(Project(project / "tests/nested"))
    commit(project)
    project.run("init")
    assert project.run("run", "--json").statuses == {"unit/tests/deep/test_mine.py": "pass"}
