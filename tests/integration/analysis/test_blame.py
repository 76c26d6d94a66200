"""Whose fault a failure is, and which commit brought it in."""

import os
import shutil
import subprocess

import pytest

from helpers.trials import SUMS, commit, served, write_manifest
from helpers.wheels import make_wheel
from seatrial.core.placeholders import shell_command
from seatrial.core.records.environment import Environment, Layer
from seatrial.runner.bisect.reinstalling import install_step

BY_MODE = """
    import os, sys
    print(os.environ["SEATRIAL_STACK"], sys.argv[0], file=open("ran", "a"))
    if error := os.environ.get("ERROR"):
        sys.exit(error)
"""
KEY, VALUE = "KeyError: 'rope_theta'", "ValueError: too many values to unpack"
TPS = "seatrial.report_metric('tps', 1)"


def blames(outcome):
    return [(group["blame"], len(group["checks"])) for group in outcome.json["causes"]]


@pytest.mark.parametrize(("old", "blame"), [("", "change"), (KEY, "already-failing"), (VALUE, "unknown")])
def test_each_failed_file_is_run_on_the_baseline_and_no_blame_excuses_a_failure(project, old, blame):
    for name in "abc":
        project.write(f"test_{name}.py", BY_MODE)
    stacks = {"old": {"env": {"ERROR": old}}, "new": {"env": {"ERROR": KEY}}}
    write_manifest(project, baseline="old", stacks=stacks, suites={"s": {"files": "test_*.py"}})
    outcome = project.run("run", "--json", expect=1)
    assert blames(outcome) == [(blame, 3)]
    reruns = {"change": ["new"] * 9, "already-failing": ["old"] * 3, "unknown": []}[blame]
    stacks = [line.split()[0] for line in (project / "ran").read_text().splitlines()]
    assert stacks == ["new"] * 3 + ["old"] * 3 + reruns
    assert project.run("blame", "--json").json["causes"] == outcome.json["causes"]


def test_without_a_baseline_history_decides_and_without_history_nothing_does(project):
    project.write("test_a.py", "import helper")
    write_manifest(project, suites={"s": {"files": "test_a.py"}})
    assert blames(project.run("run", "--json", expect=1)) == [("unknown", 1)]
    project.write("helper.py")
    commit(project)
    project.run("run")
    project.write("helper.py", "import missing_kernels")
    commit(project)
    assert blames(project.run("run", "--json", expect=1)) == [("change", 1)]
    assert blames(project.run("run", "--json", expect=1)) == [("already-failing", 1)]
    assert "has failed in this way since run" in project.run("report", "--format", "markdown").out


def blamed(project, *flags, expect=1):
    return [blame for blame, _ in blames(project.run("run", "--json", *flags, expect=expect))]


STACKS = {"old": {"env": {"M": "old"}}, "new": {"env": {"M": "new"}}}


def test_a_commit_that_fails_on_both_stacks_is_not_already_failing(project):
    project.write("test_a.py", "import helper")
    write_manifest(project, baseline="old", stacks=STACKS, suites={"s": {"files": "test_a.py"}})
    project.write("helper.py")
    commit(project)
    project.run("run")
    project.write("helper.py", "{}['rope_theta']")
    commit(project)
    assert blamed(project) == ["change"]


def test_a_file_that_fails_in_silence_is_excused_only_by_its_own_run_on_the_baseline(project):
    project.write("test_a.py", "raise SystemExit(1)")
    project.write("test_b.py", "import os, time; time.sleep(0.1); raise SystemExit(int(os.environ['M'] == 'new'))")
    write_manifest(project, baseline="old", stacks=STACKS, suites={"s": {"files": "test_*.py"}})
    groups = project.run("run", "--json", expect=1).json["causes"]
    assert {g["blame"]: g["checks"] for g in groups} == {"change": ["s/test_b.py"], "already-failing": ["s/test_a.py"]}


def test_a_pass_of_another_stack_or_before_an_edit_makes_no_failure_flaky(project):
    project.write("test_a.py", "import helper")
    project.write("helper.py", "import os; {'old': 1}[os.environ['M']]")
    write_manifest(project, stacks=STACKS, suites={"s": {"files": "test_a.py"}})
    commit(project)
    project.run("run", "--stack", "new", expect=1)
    project.run("run", "--stack", "old")
    assert blamed(project, "--stack", "new") == ["already-failing"]
    project.write("helper.py", "import os; {}[os.environ['M']]")
    project.run("run", "--stack", "old", expect=1)
    assert blamed(project, "--stack", "old") == ["already-failing"]


def test_a_score_is_already_failing_only_near_its_earlier_figure(project):
    write_manifest(project, suites={"s": {"files": "test_a.py", "metrics": {"tps": {"better": "higher", "min": 2000}}}})
    for figure, blame in ((1990, "unknown"), (1980, "already-failing"), (1000, "unknown")):
        project.write("test_a.py", f"import seatrial; seatrial.report_metric('tps', {figure})")
        assert blamed(project) == [blame]


def test_a_fault_of_the_baseline_alone_is_not_the_change_s(project):
    project.write("test_a.py", f"import os, seatrial\nos.environ['M'] == 'old' and __import__('old_kernels')\n{TPS}")
    write_manifest(project, stacks=STACKS, suites={"s": {"files": "test_a.py", "metrics": {"tps": "higher"}}})
    project.run("run", "--stack", "new")
    commit(project)
    assert blamed(project, "--stack", "new", "--baseline", "old", expect=3) == ["already-failing"]


@pytest.mark.parametrize(("old", "blame"), [("0", "change"), ("10", "already-failing")])
def test_a_missed_floor_is_held_against_the_baseline_s_own_score(project, old, blame):
    served(project, old={"WRONG_BELOW": old}, new={"WRONG_BELOW": "10"}, accuracy=SUMS | {"floor": 0.9})
    assert blames(project.run("run", "--json", expect=1)) == [(blame, 1)]


def history_of(project, helpers):
    """A commit for each text of helper.py, a run that passes on the first, and one that fails on the last."""
    project.write(".gitignore", "data\ntries\n__pycache__\n")
    project.write("data/input.txt")
    commits = []
    for number, helper in enumerate(helpers):
        project.write("helper.py", f"{helper}\n# {number}\n")
        commit(project)
        commits.append(subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.path, text=True).strip())
        if number in (0, len(helpers) - 1):
            project.run("run", expect=1 if number else 0)
    return commits


def test_bisect_steps_round_another_failure_and_resumes(project):
    project.write("test_a.py", "open('data/input.txt'); import helper")
    write_manifest(project, suites={"s": {"files": "test_a.py"}})
    commits = history_of(
        project, ["", "", "", "def broken(:", "", "{}['rope_theta']", "{}['rope_theta']", "{}['rope_theta']"]
    )
    paused = project.run("bisect", "--max-tries", "2", "--json", expect=3).json
    assert paused["culprit"] is None and len(paused["stages"][0]["tries"]) == 2
    found = project.run("bisect", "--json").json
    (stage,) = found["stages"]
    assert found["culprit"] == commits[5] and found["probability"] >= 0.95 and stage["last_good"] == commits[4]
    assert stage["tries"][:2] == paused["stages"][0]["tries"]
    assert {one["result"] for one in stage["tries"] if one["candidate"] == commits[3]} == {"skip"}
    assert f"the first bad commit is {commits[5]}" in project.run("bisect").out
    assert len(project.run("history", "--json").json["runs"]) == 2
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project.path) == b""


def test_bisect_finds_a_slowdown_by_its_figure(project):
    project.write("test_a.py", "import helper, seatrial; seatrial.report_metric('latency', helper.MS)")
    write_manifest(
        project, suites={"s": {"files": "test_a.py", "metrics": {"latency": {"better": "lower", "max": 90}}}}
    )
    commits = history_of(project, ["MS = 80", "MS = 83", "MS = 160", "MS = 155"])
    assert project.run("bisect", "test_a.py", "--json").json["culprit"] == commits[2]


def test_bisect_names_no_culprit_that_no_passing_try_supports(project):
    project.write("test_a.py", "import helper")
    write_manifest(project, suites={"s": {"files": "test_a.py"}})
    for helper in ("def broken(:", "import missing_kernels"):
        project.write("helper.py", helper)
        commit(project)
    project.run("run", expect=1)
    said = project.run("bisect", "--good", "HEAD~", "--confidence", "90%", expect=3).out
    assert "no first bad commit is shown" in said and "last good" not in said


def test_bisect_says_what_it_lacks(project):
    project.write("test_a.py", "import os; os.stat('mended')")
    write_manifest(project, suites={"s": {"files": "test_a.py"}})
    commit(project)
    project.run("run", expect=1)
    assert "Name one with --good" in project.run("bisect", expect=2).err
    assert "no component 'aiter'" in project.run("bisect", "--over", "aiter", expect=2).err
    assert "nothing to swap back" in project.run("blame", "--confirm", expect=2).err
    project.write("mended")
    project.run("run")
    assert "no check failed" in project.run("bisect", expect=2).err


@pytest.mark.parametrize(
    ("step", "stack"),
    [
        ("pip install --no-index --find-links wheels trial-kernels", {}),
        ("cd ci && pip install -r requirements.txt", {}),
        ("pip install wheels/trial_kernels-VERSION-py3-none-any.whl", {}),
        ("pip install -f {env.WHEELS} trial-kernels==VERSION", {}),
        ("export PIP_FIND_LINKS={env.WHEELS}; pip install trial-kernels==VERSION", {}),
        ("pip install trial-kernels==VERSION", {"env": {"PIP_FIND_LINKS": "{env.WHEELS}"}}),
    ],
)
def test_confirm_gets_the_old_package_from_where_the_old_stack_did(project, tmp_path, step, stack):
    env = {"SEATRIAL_CACHE": tmp_path / "cache", "WHEELS": tmp_path / "wheels", "PIP_NO_INDEX": "1"}
    project.write("test_a.py", "import trial_kernels")
    project.write("ci/requirements.txt", "--no-index\n-f ../wheels\ntrial-kernels")
    for version, source in (("1", ""), ("2", "import gone")):
        shutil.rmtree(project / "wheels", ignore_errors=True)
        for directory in (project / "wheels", tmp_path / "wheels"):
            directory.mkdir(exist_ok=True)
            make_wheel(directory, "trial_kernels", version, {"trial_kernels.py": source})
        stacks = {"s": {"setup": {"deps": step.replace("VERSION", version)}, **stack}}
        suites, triggers = {"s": {"files": "test_a.py"}}, {"pr": {"event": "pull_request"}}
        write_manifest(project, stacks=stacks, suites=suites, triggers=triggers)
        commit(project)
    project.run("run", "--event", "pull_request", "--base", "HEAD~", expect=1, env=env)
    assert "Keep trial-kernels at 1" in project.run("blame", "--confirm", env=env).out


@pytest.mark.parametrize(
    ("login", "given"),
    [("me:${TOKEN}", "me:hunter2"), ("${TOKEN}", "hunter2"), ("me:hunter2$x", None), ("${TOKEN}:hunter2", None)],
)
def test_confirm_neither_stores_an_index_s_password_nor_puts_it_on_a_command_line(project, login, given):
    project.write("requirements.txt", f"--index-url https://{login}@index.invalid/\n-f wheels")
    layer = Layer(name="deps", argv=shell_command("pip install -r requirements.txt", {}), timeout=1)
    step = install_step("kernels", "1", Environment(stack="s", layers=[layer]), project.path)
    (python := project.write("python", '#!/bin/sh\necho "$*"; echo "$PIP_INDEX_URL"')).chmod(0o755)
    argv = [*step.argv[:-1], python]
    words, index = subprocess.check_output(argv, env={"TOKEN": "hunter2", "PATH": os.defpath}, text=True).splitlines()
    assert "hunter2" not in repr(step) + words and words.endswith("--find-links=wheels")
    assert index == (f"https://{given}@index.invalid/" if given else "")


@pytest.mark.parametrize(
    ("script", "tries"),
    [
        ("pip install -i https://own.invalid/ kernels", ["https://own.invalid/"]),
        ("PIP_INDEX_URL=https://own.invalid/ pip install kernels", ["https://own.invalid/"]),
        ("pip install numpy; pip install -i https://own.invalid/ torch", ["https://own.invalid/", "default"]),
        ("pip install -i https://me:hunter2@own.invalid/ kernels", ["default --no-index"]),
        ("pip install -i 'https://own.invalid/?token=hunter2' kernels", ["default --no-index"]),
        ("make install", ["default"]),
    ],
)
def test_confirm_asks_the_default_index_only_if_the_stack_may_have(project, script, tries):
    layer = Layer(name="deps", argv=shell_command(script, {}), timeout=1)
    step = install_step("kernels", "1", Environment(stack="s", layers=[layer]), project.path)
    (python := project.write("python", '#!/bin/sh\nshift 5; echo "${PIP_INDEX_URL:-default}" "$@"; false')).chmod(0o755)
    done = subprocess.run(
        [*step.argv[:-1], python], env={"PATH": os.defpath}, capture_output=True, text=True, check=False
    )
    assert done.stdout.splitlines() == tries
    assert "hunter2" not in repr(step)
