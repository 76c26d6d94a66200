"""What pull requests and merge queues select, through the command line and a workflow's steps."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from helpers.runners import Runners
from helpers.support import Project
from helpers.trials import commit, git, stored, write_manifest
from seatrial.core.records.results import PinnedImage
from seatrial.core.store import Run
from seatrial.planning.build import choose_builds
from seatrial.runner import lifecycle
from seatrial.runner.planning import open_manifest
from seatrial.runner.session import SessionOptions

PULL = ("--event", "pull_request", "--base", "main")
TRIGGERS = {"pr": {"event": "pull_request"}}
BUILD = {"tag": "localhost/a:{sha}", "dockerfile": "docker/Dockerfile"}
OWN = {"repository": {"full_name": "a/b"}}


def start(project, **sections):
    """Commit a library, its test and a Dockerfile on main, and start a branch."""
    project.write("lib/__init__.py", "def add(a, b): return a + b")
    project.write("test_lib.py", "from lib import add; assert add(1, 2) == 3")
    project.write("test_other.py")
    project.write("docker/Dockerfile", "FROM scratch\nCOPY patches/ lib/ docker/ setup.py /opt/")
    project.write("patches/a.patch")
    write_manifest(
        project, **{"suites": {"s": {"files": "test_*.py", "paths": "lib/"}}, "triggers": TRIGGERS} | sections
    )
    commit(project)
    git(project, "branch", "-M", "main")
    git(project, "checkout", "-qb", "change")


def change(project, name, text="print(1)"):
    project.write(name, text)
    commit(project)


def sha(project, ref):
    return subprocess.check_output(["git", "rev-parse", ref], cwd=project.path, text=True).strip()


def request(project, **more):
    head = {"repo": {"full_name": "a/b"}}
    return OWN | {"pull_request": {"base": {"ref": "main", "sha": sha(project, "main")}, "head": head, **more}}


def stored_selection(runners):
    return json.loads(max(runners.store.glob("artifacts/*/*/*/plan.json")).read_text())["selection"]


def test_only_changed_keeps_the_test_that_a_change_of_source_breaks(project):
    start(project, suites={"s": {"files": "test_*.py"}}, triggers={"pr": TRIGGERS["pr"] | {"only_changed": True}})
    change(project, "lib/__init__.py", "def add(a, b): return a - b")
    change(project, "test_other.py")
    assert project.run("run", "--json", *PULL, expect=1).statuses == {
        "s/test_lib.py": "fail",
        "s/test_other.py": "pass",
    }


def test_an_untracked_test_file_counts_as_edited_and_other_untracked_files_do_not(project):
    start(project)
    project.write("test_new.py", "assert False")
    for name in ("lib/notes.log", "lib/env/pyvenv.cfg", "lib/env/bin/activate_this.py", "lib/node_modules/a/b.sh"):
        project.write(name)
    assert project.run("run", "--json", *PULL, expect=1).statuses == {"s/test_new.py": "fail"}


def test_a_change_that_selects_nothing_is_skipped_and_changed_since_obeys_paths(project):
    start(project)
    change(project, "README.md")
    outcome = project.run("run", "--json", *PULL)
    assert outcome.json["verdict"] == "skipped" and not (project / ".seatrial/runs").exists()
    assert "out  job s: no changed file matches lib/" in project.run("plan", *PULL).out
    assert project.run("plan", "--event", "pull_request", "--json").json["jobs"]
    change(project, "test_other.py")
    assert project.run("plan", "--changed-since", "main", "--json").json["jobs"][0]["checks"] == ["s/test_other.py"]


def test_an_unlabelled_pull_request_is_skipped_in_a_workflow(project):
    project.write("checks/test_a.py", "register_rocm_ci(est_time=5, suite='s', labels=['amd'])")
    start(project, suites={"s": {"registered": "s"}}, triggers={"pr": TRIGGERS["pr"] | {"cadence": "regular"}})
    change(project, "lib/more.py")
    runners = Runners(project)
    runners.plan("pull_request", request(project))
    assert runners.outputs == {"unrelated": "true"} and "admits none of its tests" in runners.summary.read_text()


def test_a_trigger_that_can_select_nothing_or_that_waits_for_a_label_is_not_skipped(project):
    suites = {name: {"files": "test_*.py", "hardware": name} for name in "ab"}
    triggers = {"pr": TRIGGERS["pr"] | {"only": "a", "hardware": "b"}}
    start(project, hardware={"a": {}, "b": {}}, suites=suites, triggers=triggers)
    assert "selects nothing here" in project.run("plan", *PULL, expect=2).err
    write_manifest(
        project,
        suites={"s": {"files": "test_*.py"}},
        triggers={"pr": TRIGGERS["pr"] | {"paths": "lib/", "labels": "go"}},
    )
    assert "the label 'go' is missing" in project.run("plan", *PULL, expect=2).err
    commit(project)
    git(project, "branch", "-f", "main")
    assert project.run("plan", *PULL, "--json").json["jobs"] == []
    change(project, "test_other.py")
    assert "the label 'go' is missing" in project.run("plan", *PULL, expect=2).err
    assert project.run("plan", *PULL, "--label", "go", "--json").json["jobs"][0]["checks"] == ["s/test_other.py"]


def test_a_changed_dockerfile_is_no_pass_without_its_image(project):
    start(project, builds={"image": BUILD})
    change(project, "docker/Dockerfile", "FROM scratch")
    runners = Runners(project)
    runners.plan("pull_request", request(project))
    assert runners.gate(expect=3).statuses == {"build/image": "untested"}
    change(project, "test_other.py")
    outcome = project.run("run", "--json", *PULL, expect=3)
    assert outcome.statuses == {"build/image": "untested", "s/test_other.py": "pass"}
    assert "docker/Dockerfile" in outcome.checks["build/image"]["summary"]


@pytest.mark.parametrize(
    ("file", "keys", "stack", "is_unbuilt"),
    [
        ("patches/gone.patch", {}, {}, True),
        ("patches/README.md", {}, {}, False),
        ("lib/__init__.py", {}, {}, True),
        ("lib/__init__.py", {}, {"overlay": "."}, False),
        ("setup.py", {}, {"overlay": "."}, True),
        ("docker/install.py", {}, {"overlay": "."}, True),
        ("docker/Dockerfile", {}, {"build": "image"}, False),
        ("docker/Dockerfile", {"paths": []}, {}, False),
        ("scripts/fetched.sh", {"paths": "scripts/"}, {}, True),
    ],
)
def test_which_changes_need_a_build(project, file, keys, stack, is_unbuilt):
    start(project, builds={"image": BUILD | keys}, stacks={"s": stack})
    document = project.run("plan", "--json", "--event", "pull_request", "--changed", file).json
    assert document.get("unbuilt", {}) == ({"image": file} if is_unbuilt else {})
    # Whatever its `paths`, a suite runs on an image that has changed.
    assert document["jobs"] or "build" not in stack


def test_a_stack_makes_its_changed_image_even_if_no_selected_test_uses_it(project):
    stacks = {"s": {"when": {"mi300": {"build": "image"}}}}
    suites = {"s": {"files": "test_*.py", "hardware": "host"}}
    start(project, hardware={"mi300": {}}, builds={"other": BUILD, "image": BUILD}, stacks=stacks, suites=suites)
    document = project.run("plan", "--json", "--event", "pull_request", "--changed", "docker/Dockerfile").json
    assert ([build["name"] for build in document["builds"]], document["unbuilt"]) == (["image"], {})


def test_a_build_argument_in_the_manifest_is_an_input_too(project):
    start(project, builds={"image": BUILD | {"build_args": {"AITER": "v1"}}})
    text = (project / "seatrial.yaml").read_text()
    change(project, "seatrial.yaml", text + "# a comment\n")
    assert project.run("plan", "--json", *PULL).json["unbuilt"] == {}
    change(project, "seatrial.yaml", text.replace("v1", "v2"))
    assert project.run("plan", "--json", *PULL).json["unbuilt"] == {"image": "seatrial.yaml"}


def test_a_merge_queue_tests_all_that_is_ahead_of_the_branch_and_builds_what_that_changes(project):
    start(project, builds={"image": BUILD}, triggers={"pr": TRIGGERS["pr"] | {"labels": "run-ci"}})
    change(project, "lib/__init__.py", "def add(a, b): return a - b")
    change(project, "README.md")
    group = {"base_ref": "refs/heads/main", "base_sha": sha(project, "HEAD^"), "head_sha": sha(project, "HEAD")}
    runners = Runners(project)
    runners.plan("merge_group", OWN | {"merge_group": group})
    assert [[job["name"] for job in runners.matrix(stage)] for stage in ("build", "test")] == [["build image"], ["s"]]


def test_refs_come_from_the_description_of_a_trusted_pull_request_and_the_image_from_an_input(project):
    stacks = {"s": {"image": "localhost/py:1", "components": {"aiter": "pip install aiter=={ref}"}}}
    start(project, stacks=stacks, suites={"s": {"files": "test_*.py"}})
    runners, body = Runners(project), "ci-aiter-pr: v0.1.12"
    runners.plan("pull_request", request(project, body=body))
    assert stored_selection(runners)["settings"] == {"aiter": "v0.1.12"}
    fork = request(project, body=body, head={"repo": {"full_name": "c/b"}})
    relabelled = fork | {"action": "labeled", "label": {"name": "run-ci"}}
    assert "add the label safe-to-test anew" in runners.plan("pull_request", relabelled, expect=2).err
    runners.plan("pull_request", relabelled | {"label": {"name": "safe-to-test"}})
    runners.plan(image="localhost/py:2")
    assert stored_selection(runners)["images"] == {"": "localhost/py:2"}
    assert "Write IMAGE or ARCH=IMAGE" in runners.plan(image="a:{env.HOME}", expect=2).err


def selected(project, *flags):
    return [check for job in project.run("plan", "--json", *flags).json["jobs"] for check in job["checks"]]


def test_a_resume_selects_by_todays_diff(project):
    start(project)
    change(project, "test_other.py", "assert False")
    project.run("run", *PULL, expect=1)
    git(project, "checkout", "main", "test_other.py")
    assert "selects nothing to run" in project.run("run", "--resume", expect=2).err
    project.write("test_other.py", "assert True")
    project.write("lib/__init__.py", "def add(a, b): return a - b")
    assert "s/test_lib.py is now selected" in project.run("run", "--resume", expect=2).err
    git(project, "checkout", "main", "lib")
    change(project, "README.md")
    assert project.run("run", "--resume", "--json").statuses == {"s/test_other.py": "pass"}


def test_a_resume_asks_the_triggers_again_unless_the_command_line_decided(project):
    triggers = {"image": TRIGGERS["pr"] | {"paths": "patches/"}, "pr": TRIGGERS["pr"] | {"paths": "lib/"}}
    start(project, suites={"s": {"files": "test_*.py"}}, triggers=triggers)
    change(project, "test_other.py")
    project.run("run", *PULL)
    change(project, "lib/more.py")
    assert "s/test_lib.py is now selected" in project.run("run", "--resume", expect=2).err
    flags = [(), ("--trigger", "pr"), ("--changed", "lib/more.py")]
    free, *decided = (project.run("run", "--json", *PULL, *own).json["run"] for own in flags)
    change(project, "patches/a.patch")
    assert "trigger 'image' now takes the change" in project.run("run", "--resume", free, expect=2).err
    for run in decided:
        project.run("run", "--resume", run)


def test_a_resume_does_not_pass_an_image_that_has_changed_since(project):
    start(project, builds={"image": BUILD})
    change(project, "test_other.py")
    project.run("run", *PULL)
    change(project, "docker/Dockerfile", "FROM scratch")
    assert project.run("run", "--resume", "--json", expect=3).statuses["build/image"] == "untested"


def test_a_resume_builds_a_lone_image_again_once_the_checkout_has_changed(project, monkeypatch):
    start(project, builds={"image": BUILD})
    run = Run(stored(project.run("run", "--json"), "."))
    plan = replace(run.plan(), builds=choose_builds(open_manifest(project / "seatrial.yaml"), [], []))
    pins = {plan.builds[0].environment.base_key: PinnedImage(runtime="", id="sha256:1")}
    run.save_info(replace(run.info(), images=pins))
    monkeypatch.setattr(lifecycle, "check_runnable", lambda _: None)
    monkeypatch.setattr(lifecycle, "Session", lambda _options, _run, info: SimpleNamespace(run=lambda: info.images))
    options = SessionOptions(plan=plan, observer=SimpleNamespace(say=print))
    assert lifecycle.resume(run, lambda: options) == pins
    project.write("docker/Dockerfile", "FROM scratch")
    assert lifecycle.resume(run, lambda: options) == {}


def test_a_clone_that_lacks_the_base_resumes_only_the_same_source(project):
    start(project)
    change(project, "test_other.py")
    run, base = project.run("run", "--json", *PULL).json["run"], sha(project, "main")
    (project / f".git/objects/{base[:2]}/{base[2:]}").unlink()
    project.run("run", "--resume", run)
    project.write("lib/__init__.py", "def add(a, b): return a - b")
    assert "git cannot compare it with the base" in project.run("run", "--resume", run, expect=2).err


def test_a_branch_that_only_the_remote_has_serves_as_the_base(project):
    start(project)
    change(project, "test_other.py")
    git(project, "update-ref", "refs/remotes/origin/main", "main")
    git(project, "branch", "-D", "main")
    for flags in (PULL, ("--changed-since", "main")):
        assert selected(project, *flags) == ["s/test_other.py"]


def test_a_shared_configuration_file_selects_tests_only_by_its_settings_for_pytest(project):
    settings = "[project]\nversion = '1'\n[tool.pytest.ini_options]\naddopts = '-x'"
    project.write("pyproject.toml", settings)
    start(project, suites={"s": {"files": "test_lib.py", "run_with": "pytest", "paths": "lib/"}})
    for old, new, expected in [("1", "2", []), ("-x", "-y", ["s/test_lib.py"]), ("]", "", ["s/test_lib.py"])]:
        change(project, "pyproject.toml", settings.replace(old, new))
        assert selected(project, *PULL) == expected


def bump_submodule(project, **sections):
    """Start a branch that changes `vendor/lib/src/a.py`, with git told to hide that."""
    inner = Project(project / "vendor/lib")
    change(inner, "src/a.py")
    project.write(".gitmodules", '[submodule "lib"]\npath = vendor/lib\nurl = ./lib\nignore = all')
    start(project, **sections)
    change(inner, "src/a.py", "print(2)")
    git(project, "update-index", "vendor/lib")
    commit(project)
    git(project, "config", "diff.ignoreSubmodules", "all")


def empty_submodule(project):
    shutil.rmtree(project / "vendor/lib")
    (project / "vendor/lib").mkdir()


def test_a_submodule_selects_by_its_changed_files_or_else_by_all_that_it_could_hold(project):
    globs = {"src": "vendor/lib/src/*.py", "docs": "vendor/lib/docs/", "other": "vendor/other/"}
    bump_submodule(project, suites={name: {"files": "test_lib.py", "paths": glob} for name, glob in globs.items()})
    assert selected(project, *PULL) == ["src/test_lib.py"]
    both = ["src/test_lib.py", "docs/test_lib.py"]
    assert selected(project, "--event", "pull_request", "--changed", "vendor/lib") == both
    shutil.rmtree(project / "vendor/lib/.git")
    commit(Project(project / "vendor/lib"))
    assert selected(project, *PULL) == both
    empty_submodule(project)
    assert selected(project, *PULL) == both


@pytest.mark.parametrize(
    ("source", "ignored", "keys", "is_unbuilt"),
    [
        ("vendor/lib/src", "", {}, True),
        ("vendor/other", "", {}, False),
        ("vendor/other", "", {"paths": "vendor/lib/src/"}, True),
        ("vendor/other", "", {"dockerfile": "vendor/lib/Dockerfile"}, True),
        (".", "vendor\n!README.md", {}, False),
        (".", "*\n!vendor/lib/src", {}, True),
    ],
)
def test_which_builds_a_submodule_that_is_not_checked_out_needs(project, source, ignored, keys, is_unbuilt):
    project.write("Dockerfile", f"FROM scratch\nCOPY {source} /opt/")
    project.write(".dockerignore", ignored)
    bump_submodule(project, builds={"image": BUILD | {"dockerfile": "Dockerfile"} | keys})
    empty_submodule(project)
    assert bool(project.run("plan", "--json", *PULL).json.get("unbuilt")) == is_unbuilt
