"""The files that `github workflow` writes, and the manifests that it refuses."""

import re
import subprocess

import pytest

from helpers.runners import SUITES, WHEEL, Runners, lint, two_suites, written
from helpers.support import Project
from helpers.trials import POINT, commit, git
from seatrial.core.errors import UsageError
from seatrial.core.records.selection import Selection
from seatrial.integrations.github.workflows.matrix import matrix_jobs
from seatrial.planning.build import build_plan
from seatrial.planning.manifest.load import load_manifest

REQUESTS = {"pr": {"event": "pull_request", "paths": "src/**"}}


def steps_of(workflow):
    return [step for job in workflow["jobs"].values() for step in job["steps"]]


def test_the_smallest_manifest_runs_by_hand_or_when_called(project):
    two_suites(project)
    ((name, workflow),) = written(project).items()
    assert (name, list(workflow["on"])) == ("seatrial", ["workflow_dispatch", "workflow_call"])
    assert list(workflow["jobs"]) == ["plan", "test", "verdict"]
    assert workflow["on"]["workflow_dispatch"]["inputs"]["job"]["options"] == ["(all)", "a", "b"]
    assert "pip" not in str(workflow)


def test_workflows_take_least_and_hold_no_expression_in_a_script(project):
    stacks = {"s": {"secrets": "HF_TOKEN", "env": {"API_KEY": "written-in-the-manifest"}}}
    two_suites(project, triggers=REQUESTS, stacks=stacks, github={"install": WHEEL})
    workflows = written(project)
    trial = workflows.pop("seatrial")
    assert trial["permissions"] == {"contents": "read"} and "paths" not in trial["on"]["pull_request"]
    assert trial["jobs"]["verdict"]["if"].startswith("always()")
    assert re.findall(r"secrets\.(\w+)", str(trial)) == ["HF_TOKEN"] and "written-in" not in str(trial)
    for step in [step for workflow in (trial, *workflows.values()) for step in steps_of(workflow)]:
        assert "${{" not in step.get("run", "")
        assert "uses" not in step or re.fullmatch(r"actions/[\w/-]+@[0-9a-f]{40}", step["uses"])
    assert sorted(workflows) == ["seatrial-command", "seatrial-comment"]
    for companion in workflows.values():
        assert [step["with"] for step in steps_of(companion) if "checkout" in step.get("uses", "")] == [
            {"persist-credentials": "false"}
        ]
        assert [job["permissions"]["checks"] for job in companion["jobs"].values()] == ["read"]
    assert "event == 'workflow_dispatch'" in workflows["seatrial-comment"]["jobs"]["comment"]["if"]


@pytest.mark.parametrize(
    ("triggers", "paths", "do_pushes_cancel"),
    [
        ([{"paths": ["v.py", "k/**", "!k/*.md"]}], ["v.py", "v.py/**", "k/**", "!k/*.md"], True),
        ([{"paths": "k/", "only": "a"}, {"paths": "d/", "only": "b"}], ["k/**", "d/**"], False),
        ([{"paths": ["/k/*.{py,[ch]}", "!k/*.p?"]}], ["k/*.py", "k/*.*"], False),
        ([{"only_changed": True}], None, False),
    ],
)
def test_a_run_cancels_only_one_whose_work_it_does(project, triggers, paths, do_pushes_cancel):
    two_suites(project, triggers={f"t{n}": {"event": "push", **own} for n, own in enumerate(triggers)})
    workflow = written(project)["seatrial"]
    group = workflow["concurrency"]["group"]
    assert (workflow["on"]["push"].get("paths"), "'push'" not in group) == (paths, do_pushes_cancel)
    assert "inputs.only" in group and group.index("pull_request.number") < group.index("github.ref")


def with_submodule_and_lfs(project, lfs, install=WHEEL):
    project.write("lib/pyproject.toml")
    commit(Project(project / "lib"))
    project.write(".gitmodules", '[submodule "lib"]\npath = lib\nurl = ./lib')
    project.write("data/a.bin")
    project.write(".gitattributes", f"{lfs} filter=lfs")
    two_suites(project, triggers=REQUESTS, github={"install": install})


@pytest.mark.parametrize(
    ("lfs", "install", "to_test", "to_install"),
    [
        ("*.bin", WHEEL, {"submodules": "recursive", "lfs": "true"}, {}),
        ("*.whl", WHEEL, {"submodules": "recursive", "lfs": "true"}, {"lfs": "true"}),
        ("*.none", "./lib", {"submodules": "recursive"}, {"submodules": "recursive"}),
    ],
)
def test_jobs_fetch_the_submodules_and_lfs_files_that_they_need(project, lfs, install, to_test, to_install):
    with_submodule_and_lfs(project, lfs, install)
    for name, job in (item for workflow in written(project).values() for item in workflow["jobs"].items()):
        for inputs in (step["with"] for step in job["steps"] if "checkout" in step.get("uses", "")):
            wanted = (to_test if name in ("plan", "test") else to_install) | {"persist-credentials": "false"}
            assert {key: value for key, value in inputs.items() if key not in ("ref", "fetch-depth")} == wanted


@pytest.mark.parametrize(("glob", "expected"), [("lib/*.py", ["lib/*.py", "lib"]), ("src/*.py", ["src/*.py"])])
def test_a_push_that_moves_a_watched_submodule_starts_the_workflow(project, glob, expected):
    with_submodule_and_lfs(project, "*.none")
    two_suites(project, triggers={"push": {"event": "push", "paths": glob}})
    (filters,) = (workflow["on"]["push"] for workflow in written(project).values() if "push" in workflow["on"])
    assert filters["paths"] == expected


def test_a_clone_without_its_submodules_gives_the_same_workflows(project, tmp_path):
    with_submodule_and_lfs(project, "*.bin")
    git(project, "clone", "-q", ".", str(tmp_path / "clone"))
    assert written(Project(tmp_path / "clone")) == written(project)


@pytest.mark.actions
def test_workflows_that_fetch_submodules_and_lfs_files_pass_actionlint(project):
    with_submodule_and_lfs(project, "*.bin")
    project.run("github", "workflow", "-o", "out")
    lint(project / "out")


@pytest.mark.parametrize(("is_moved", "depth"), [(False, "2"), (True, "0")])
def test_jobs_get_all_history_if_a_pull_request_moves_a_submodule(project, is_moved, depth):
    with_submodule_and_lfs(project, "*.none")
    base = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.path, text=True).strip()
    if is_moved:
        commit(Project(project / "lib"))
    project.write("src/a.py")
    commit(project)
    runners = Runners(project)
    runners.plan("merge_group", {"merge_group": {"base_sha": base, "base_ref": "refs/heads/target"}})
    assert runners.outputs["depth"] == depth


def test_check_finds_stale_missing_and_unneeded_files(project):
    def states(*flags, expect=0):
        files = project.run("github", "workflow", "-o", "out", "--json", *flags, expect=expect).json["files"]
        return [file["state"] for file in files]

    two_suites(project, triggers=REQUESTS)
    assert states("--check", expect=1) == ["missing"] * 3 and not (project / "out").exists()
    assert states() == ["written"] * 3
    path = project / "out/seatrial.yml"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert states("--check") == ["current"] * 3
    two_suites(project)
    assert states("--check", expect=1) == ["stale", "unneeded", "unneeded"]
    assert states() == ["written", "removed", "removed"]
    path.write_text("name: mine")
    assert "was not written by Seatrial" in project.run("github", "workflow", "-o", "out", expect=2).err
    assert path.read_text() == "name: mine"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"hardware": "auto", "github": {"executor": "slurm"}}, "Name each kind of runner"),
        ({"github": {"install": "git+https://ghp_token@example.invalid/s"}}, "a login would be written"),
        ({"github": {"install": "git+http://example.invalid/s", "install_secret": "T"}}, "unencrypted"),
        ({"github": {"install": "git+ssh://git@example.invalid/s@main", "install_secret": "T"}}, "a full commit"),
        ({"github": {"install": WHEEL, "install_secret": "T"}}, "is for an HTTPS or git+ssh URL"),
        ({"github": {"permissions": {"contents": "write"}}}, "id-token"),
        ({"hardware": {"h": {"runner": "gpu-{gpu}"}}}, "only {gpus} is filled in"),
        ({"builds": {"b": {"tag": "b:1"}}, "stacks": {"s": {"build": "b"}}}, "Give it `push: true`"),
        ({"github": {"install": "seatrial==1"}}, "may be somebody else's"),
        ({"github": {"before": "echo ${{ github.head_ref }}"}}, "GitHub would evaluate"),
        ({"triggers": {"t": {"event": "push", "paths": "${{ x }}"}}}, "cannot stand in a workflow"),
        ({"triggers": {"t": {"event": "push", "paths": "../x"}}}, "outside the repository"),
        ({"github": {"repository": "serving"}}, "expected OWNER/NAME"),
        ({"github": {"install": "ci/nosuch.whl"}}, "does not exist"),
        ({"github": {"install": "ci/"}}, "has no pyproject.toml"),
        (
            {
                "hardware": {"h": {"arch": "gfx950"}},
                "recipes": {"r": {"model": "m", "serve": {"engine": "sglang", "tp": 16}, "bench": POINT}},
            },
            "needs 2 nodes, and a runner is one",
        ),
    ],
)
def test_what_cannot_work_on_github_is_refused(project, sections, message):
    two_suites(project, **sections)
    with pytest.raises(UsageError, match=re.escape(message)):
        written(project)


def test_a_refused_manifest_writes_nothing(project):
    two_suites(project, github={"install": "ci/nosuch.whl"})
    assert "does not exist" in project.run("github", "workflow", "-o", "out", expect=2).err
    assert not (project / "out").exists()


def test_the_smallest_manifest_gives_a_workflow_and_says_what_its_runners_lack(project):
    two_suites(project, github={})
    said = project.run("github", "workflow", "-o", "out").err
    assert "ubuntu-latest, which is GitHub's and has no Seatrial" in said and (project / "out/seatrial.yml").exists()


def test_a_recipe_without_hardware_asks_for_a_gpu_runner_of_its_size(project):
    recipes = {f"tp{n}": {"model": "m", "serve": {"engine": "sglang", "tp": n}, "bench": POINT} for n in (1, 4)}
    for github, labels in (({}, ["self-hosted", "gpu-4"]), ({"gpu_runner": "h100-{gpus}"}, ["h100-4"])):
        two_suites(project, suites={"a": SUITES["a"]}, recipes=recipes, github=github)
        said = project.run("github", "workflow", "-o", "out").err
        assert ("labelled gpu-1 or gpu-4" in said) == (not github)
        manifest = load_manifest(project.path)
        runner_of = {cell.name: cell.runner for cell in matrix_jobs(manifest, build_plan(manifest, Selection(), {}))}
        assert (runner_of["a"], runner_of["tp4"]) == (["ubuntu-latest"], labels)


def test_only_the_build_may_push_to_ghcr_and_only_before_has_the_jobs_identity(project):
    builds = {"b": {"tag": "ghcr.io/acme/b:1", "push": True}}
    two_suites(project, builds=builds, stacks={"s": {"build": "b"}}, github={"permissions": {"id-token": "write"}})
    jobs = written(project)["seatrial"]["jobs"]
    pulls = {"contents": "read", "id-token": "write", "packages": "read"}
    assert {name: job.get("permissions") for name, job in jobs.items()} == {
        "plan": pulls,
        "build": pulls | {"packages": "write"},
        "test": pulls,
        "verdict": None,
    }
    (work,) = (step for step in jobs["test"]["steps"] if "github job" in step.get("run", ""))
    project.write("bin/seatrial", "#!/bin/sh\nenv\n").chmod(0o755)
    env = {"PATH": f"{project / 'bin'}:/usr/bin:/bin", "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "planted"}
    seen = subprocess.check_output(["bash", "-ec", work["run"]], env=env, text=True)
    assert "PATH=" in seen and "planted" not in seen


@pytest.mark.parametrize(("cron", "is_needed"), [("0 6 * * 6", True), ("0 6 * * *", False)])
def test_history_is_read_often_enough_for_github_to_keep_it(project, cron, is_needed):
    two_suites(project, triggers={"t": {"event": "schedule", "cron": cron}})
    workflows = written(project)
    caches = [step["with"] for own in workflows.values() for step in steps_of(own) if "cache/" in step.get("uses", "")]
    assert ("seatrial-history" in workflows) == is_needed
    assert {cache["path"] for cache in caches} == {".seatrial-history"}
