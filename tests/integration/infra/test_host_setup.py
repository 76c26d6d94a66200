"""Set-up steps of a stack that runs on the host."""

import sys

import pytest

from helpers.support import Project
from helpers.trials import commit, write_manifest
from helpers.wheels import make_wheel

USES_PACKAGE = """
    import subprocess
    def test_it():
        import extra
        assert extra.VERSION == open("expected.txt").read()
        # A program of the stack's own Python sees the package too.
        assert subprocess.run(["pytest", "-p", "extra", "--collect-only", __file__]).returncode == 0
"""


@pytest.fixture
def env(tmp_path):
    return {"SEATRIAL_CACHE": tmp_path / "cache", "COUNT": tmp_path / "count"}


def add_wheel(project, version):
    make_wheel(project.path, "extra", version, {"extra.py": f"VERSION = '{version}'"})
    project.write("requirements.txt", f"./extra-{version}-py3-none-any.whl")
    project.write("expected.txt", version)


def test_steps_run_once_and_again_when_an_input_changes_and_leave_the_stacks_python_alone(project, env):
    project.write("test_a.py", USES_PACKAGE)
    add_wheel(project, "1")
    step = {"run": 'echo >>"$COUNT"; pip install -q --no-index -r requirements.txt; touch litter', "inputs": "*.whl"}
    stacks = {"h": {"python": sys.executable, "setup": {"deps": step}}}
    write_manifest(project, stacks=stacks, suites={"s": {"files": "test_a.py", "run_with": "pytest"}})
    assert project.run("run", "--json", env=env).checks["s/test_a.py"]["image"] is None
    project.run("image", "check", env=env)
    assert env["COUNT"].read_text() == "\n" and not (project / "litter").exists()
    add_wheel(project, "2")
    project.run("run", env=env)
    assert env["COUNT"].read_text() == "\n\n"
    with pytest.raises(ImportError):
        __import__("extra")
    assert [one["place"] for one in project.run("image", "prune", "--all", "--json", env=env).json["images"]] == [
        "host"
    ] * 2
    assert not list(env["SEATRIAL_CACHE"].glob("setup/*"))


def test_a_failed_step_fails_the_run_and_is_not_kept_where_other_hardware_has_an_image(project, env):
    project.write("test_a.py")
    stack = {"setup": {"deps": 'echo >>"$COUNT"; exit 1'}, "when": {"amd": {"image": "localhost/none:1"}}}
    suites = {"s": {"files": "test_a.py", "hardware": "host"}}
    write_manifest(project, hardware={"mi350": {"arch": "gfx950"}}, stacks={"h": stack}, suites=suites)
    for flags in ([], ["--resume"]):
        statuses = project.run("run", "--json", *flags, env=env, expect=1).statuses
        assert statuses == {"preflight/h@host/setup": "fail", "s/test_a.py": "untested"}
    assert env["COUNT"].read_text() == "\n\n"


def test_a_step_that_installs_the_checkout_gets_only_its_source_and_runs_again_when_that_changes(project, env):
    project.write("test_a.py", "import pkg, sys; sys.exit(pkg.CODE)")
    project.write("pyproject.toml", "[project]\nname = 'pkg'\nversion = '1'")
    project.write("src/pkg/__init__.py", "from .nested.code import CODE")
    project.write(".gitignore", "data")
    for name in ("data/big", "env/pyvenv.cfg"):
        project.write(name)
    project.write("lib/code.py", "CODE = 0")
    commit(Project(project / "lib"))
    for link, target in {"src/pkg/nested": "../../lib", "src/pkg/weights": "../../data"}.items():
        (project / link).symlink_to(target)
    step = """echo >>"$COUNT"; [ -z "$(find . -name big -o -name pyvenv.cfg -o -name .git)" ]
        pip install -q --no-index --no-build-isolation ."""
    stacks = {"h": {"python": sys.executable, "setup": {"pkg": step}}}
    write_manifest(project, stacks=stacks, suites={"s": {"files": "test_a.py"}})
    commit(project)
    project.run("run", env=env)
    project.write("run.log")
    project.run("image", "check", env=env)
    assert env["COUNT"].read_text() == "\n"
    project.write("lib/code.py", "CODE = 1")
    assert project.run("run", "--json", env=env, expect=1).statuses == {"s/test_a.py": "fail"}


@pytest.mark.parametrize("script", ["cd kernels", "cat kernels/*.cu", "{python} -m kernels.build"])
def test_a_step_that_misses_a_file_is_told_of_inputs(project, env, script):
    for name in ("test_a.py", "kernels/a.cu", "kernels/build.py"):
        project.write(name)
    write_manifest(project, stacks={"h": {"setup": {"k": script}}}, suites={"s": {"files": "test_a.py"}})
    assert "add that to its `inputs`" in project.run("run", env=env, expect=1).out


@pytest.mark.parametrize(
    ("place", "step"),
    [
        ("python/", "pip install -q --no-index --no-build-isolation ./python"),
        ("", "pip install -q --no-index --no-build-isolation ."),
        ("python/", {"run": "cp -r python/pkg $VIRTUAL_ENV/lib/*/site-packages", "inputs": "python"}),
    ],
)
def test_deleting_a_file_that_a_step_installs_selects_its_tests_and_can_be_bisected(project, env, place, step):
    project.write("tests/test_a.py", "import pkg.kernels")
    project.write(f"{place}pyproject.toml", "[project]\nname = 'pkg'\nversion = '1'")
    project.write(f"{place}pkg/__init__.py")
    project.write(f"{place}pkg/kernels.py")
    stacks = {"h": {"python": sys.executable, "setup": {"pkg": step}}}
    suites = {"s": {"files": "tests/test_a.py", "paths": "docs/"}}
    write_manifest(project, stacks=stacks, suites=suites, triggers={"pr": {"event": "pull_request"}})
    commit(project)
    (project / f"{place}pkg/kernels.py").unlink()
    commit(project)
    outcome = project.run("run", "--json", "--event", "pull_request", "--base", "HEAD~", env=env, expect=1)
    assert [group["blame"] for group in outcome.json["causes"]] == ["change"]
    (stage,) = project.run("bisect", "--json", "--max-tries", "1", env=env, expect=3).json["stages"]
    assert [one["result"] for one in stage["tries"]] == ["good"]
