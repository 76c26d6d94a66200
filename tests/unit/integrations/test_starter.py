"""The manifest that `init` proposes."""

import pytest

from seatrial.core.records.selection import Event, Selection
from seatrial.integrations.starter.text import propose
from seatrial.planning.build import build_plan, choose_builds
from seatrial.planning.manifest.load import load_manifest
from seatrial.planning.triggers import apply_trigger

WORKFLOW = """
    jobs:
      vision:
        runs-on: linux-mi325-2gpu-engine
        steps:
          - run: |
              python3 run_suite.py --hw amd --suite nightly-amd-vlm \\
                --auto-partition-size 2
      called:
        uses: ./.github/workflows/gpu.yml
        with:
          runs_on: '["h200", "4gpu"]'
          command: python3 run_suite.py --hw cuda --suite base-c-test-4-gpu-h200
"""


def proposed(project):
    project.write("seatrial.yaml", propose(project.path).manifest)
    return load_manifest(project.path)


def register(project, name, *calls):
    project.write(f"test/registered/test_{name}.py", "\n".join(["from engine.ci import *", *calls]))


def test_suites_hardware_gpus_and_shards_come_from_the_calls_and_the_workflows(project):
    project.write("python/engine/__init__.py")
    project.write("test/run_suite.py")
    project.write("test/registered/cpu/utils.py")
    project.write(".github/workflows/nightly.yml", WORKFLOW)
    project.write(".github/workflows/broken.yml", "jobs: [")
    for name in "abc":
        register(
            project,
            name,
            "register_cuda_ci(3000, stage='base-c', runner_config='4-gpu-h200')",
            "register_amd_ci(10, 'nightly-amd-vlm', nightly=True)",
        )
    register(project, "d", "register_cpu_ci(5, 'both')", "register_amd_ci(5, 'both')", "register_npu_ci(5, 'a-1-npu')")
    register(project, "e", "register_cuda_ci(5, '8-gpu-b200', disabled='no runner')")
    manifest = proposed(project)
    jobs = build_plan(manifest, Selection(), {}).jobs
    assert [(job.id, job.hardware.name, job.gpus, len(job.checks)) for job in jobs] == [
        ("both-cpu", "host", 0, 1),
        ("both-rocm", "rocm", 1, 1),
        ("nightly-amd-vlm/shard-1", "mi325", 2, 2),
        ("nightly-amd-vlm/shard-2", "mi325", 2, 1),
        *((f"base-c-test-4-gpu-h200/shard-{number}", "h200", 4, 1) for number in (1, 2, 3)),
    ]
    runners = [manifest.hardware[name].runner for name in ("mi325", "h200")]
    assert runners == ["linux-mi325-{gpus}gpu-engine", "h200, {gpus}gpu"]
    assert (jobs[0].environments[0].overlay, jobs[0].checks[0].cwd) == (["python"], "test")
    on_pulls = build_plan(manifest, apply_trigger(manifest.triggers, Selection(event=Event(kind="pull_request"))), {})
    assert {check.entry for _, check in on_pulls.checks()} == {"both-cpu", "both-rocm", "base-c-test-4-gpu-h200"}
    text = (project / "seatrial.yaml").read_text()
    assert "'a-1-npu', as Seatrial does not allocate" in text and "'8-gpu-b200', as all its tests are disabled" in text


def test_each_vendor_gets_its_dockerfile_with_its_context_and_architecture(project):
    register(
        project, "a", *(f"register_{hw}_ci(5, '1-gpu-{model}')" for hw, model in (("cuda", "h100"), ("amd", "mi35x")))
    )
    project.write("docker/Dockerfile", "FROM nvidia/cuda:13\nCOPY python /src")
    project.write("docker/gateway.Dockerfile", "FROM nvidia/cuda:13")
    project.write("docker/rocm.Dockerfile", "ARG GPU_ARCH=gfx942\nFROM ubuntu\nCOPY fix.patch /")
    project.write("docker/fix.patch")
    project.write("python/a.py")
    manifest = proposed(project)
    assert {(one.dockerfile, one.context, *one.args.items()) for one in choose_builds(manifest, [], [])} == {
        ("docker/Dockerfile", "."),
        ("docker/rocm.Dockerfile", "docker", ("GPU_ARCH", "gfx950")),
    }
    jobs = build_plan(manifest, Selection(), {}).jobs
    assert {job.hardware.name: job.environments[0].build.name for job in jobs} == {"h100": "cuda", "mi35x": "rocm"}


def test_a_repository_without_calls_gets_one_suite_on_the_host_whatever_its_directories_are_called(project):
    project.write("tests/fast/test_a.py")
    project.write("tests/e2e/test_b.py")
    project.write("Dockerfile", "FROM python")
    manifest = proposed(project)
    (job,) = build_plan(manifest, Selection(), {}).jobs
    assert (len(job.checks), job.environments[0].image, [one.entry for one in manifest.builds]) == (2, None, ["image"])


def planned_files(project, *names, text="def test_it(): pass"):
    for name in names:
        project.write(name, text)
    return {check.file for _, check in build_plan(proposed(project), Selection(), {}).checks()}


def test_a_repository_without_calls_gets_every_file_that_pytest_collects(project):
    wanted = {"test_top.py", "pkg/test_x.py", "pkgs/a/tests/io_test.py", "my [tests]/deep/test_x.py"}
    project.write("pkgs/a/env/pyvenv.cfg")
    project.write("pkg/test_utils.py", "def helper(): pass")
    project.write("pkg/test_imported.py", "from cases import *")
    others = ("pkgs/a/env/test_x.py", "pkgs/a/build/lib/test_x.py", "pkg/third_party/z/test_x.py", ".tox/test_x.py")
    assert planned_files(project, *wanted, *others) == wanted | {"pkg/test_imported.py"}
    text = (project / "seatrial.yaml").read_text()
    assert "'pkg/third_party', as it holds" in text and "'pkg/test_utils.py', as it has no test" in text
    assert not propose(project.path).files
    project.write("pkg/new/test_later.py")
    later = build_plan(load_manifest(project.path), Selection(), {})
    assert "pkg/new/test_later.py" in {check.file for _, check in later.checks()}


@pytest.mark.parametrize(
    ("name", "settings", "wanted"),
    [
        ("pytest.ini", "[pytest]\npython_files = check_*.py", "a/check_x.py"),
        ("pyproject.toml", "[tool.pytest.ini_options]\ntestpaths = ['b/c', 'v*r']", "b/c/test_x.py vendor/test_x.py"),
        ("pyproject.toml", "[tool.pytest]\ntestpaths = ['a/check_x.py']", "a/check_x.py"),
        ("setup.cfg", "[tool:pytest]\nnorecursedirs = b/c", "a/test_x.py b/test_x.py"),
        ("tox.ini", "[pytest]\naddopts = -q --ignore=b/ --ignore-glob '*/no*'", "a/test_x.py"),
        ("conftest.py", "collect_ignore = ['a/']\ncollect_ignore.append('b/test_x.py')", "b/c/test_x.py"),
        ("b/conftest.py", "collect_ignore_glob: list = ['*_x.py']", "a/test_x.py"),
        (
            "b/conftest.py",
            "collect_ignore = ['c']\nif no_gpu: collect_ignore += ['test_x.py']",
            "a/test_x.py b/test_x.py",
        ),
        ("pyproject.toml", "[broken", "a/test_x.py b/test_x.py b/c/test_x.py"),
    ],
)
def test_pytests_settings_choose_the_files(project, name, settings, wanted):
    project.write(name, settings)
    files = ("a/check_x.py", "a/test_x.py", "b/test_x.py", "b/c/test_x.py", "vendor/test_x.py")
    assert planned_files(project, *files) == set(wanted.split())


@pytest.mark.parametrize(
    ("options", "text", "is_taken"),
    [
        ("-m 'not slow'", "pytestmark = [pytest.mark.slow]\ndef test_a(): ...", False),
        ("-m'not (slow or gpu) and unit'", "@mark.gpu(2)\nclass TestA:\n def test_a(self): ...", False),
        ("-m 'not slow'", "@pytest.mark.slow\ndef test_a(): ...\ndef test_b(): ...", True),
        ("-m 'not slow'", "from cases import *\n@pytest.mark.slow\ndef test_a(): ...", True),
        ("-m 'not slow or smoke'", "@pytest.mark.slow\n@alias\ndef test_a(): ...", True),
        ("-m 'not slow' -m ''", "@pytest.mark.slow\ndef test_a(): ...", True),
        ("-m 'not slow'\npython_functions = test_*", "@pytest.mark.slow\ndef test_a(): ...", False),
        ("-m 'not slow'\npython_functions = test it", "@pytest.mark.slow\ndef test_a(): ...\ndef it_b(): ...", True),
        ("-m 'not ('", "@pytest.mark.slow\ndef test_a(): ...", True),
    ],
)
def test_a_file_is_left_out_only_if_addopts_surely_deselects_all_its_tests(project, options, text, is_taken):
    project.write("pytest.ini", f"[pytest]\naddopts = {options}")
    project.write("test_marked.py", text)
    assert ("test_marked.py" in planned_files(project, "test_plain.py")) == is_taken


@pytest.mark.parametrize(
    ("source", "uses_pytest"),
    [("class TestA(unittest.TestCase): ...", False), ("def test_it(): ...", True), ("from . import TestA", True)],
)
def test_files_run_as_scripts_only_if_they_need_no_pytest(project, source, uses_pytest):
    project.write("tests/test_a.py", f"{source}\nif __name__ == '__main__': unittest.main()")
    ((_, check),) = build_plan(proposed(project), Selection(), {}).checks()
    assert ("pytest" in check.argv) == uses_pytest


def test_a_repository_without_calls_gets_an_overlay_of_its_own_packages_and_takes_pull_requests(project):
    project.write("tests/test_a.py", "def test_it():\n    import app")
    project.write("src/app/__init__.py", "import shared\nimport kernels\nimport foreign")
    for place, package in {"libs/s": "src/shared", "libs/u": "unused", "k": "kernels", "vendor/f": "foreign"}.items():
        project.write(f"{place}/pyproject.toml")
        project.write(f"{place}/{package}/__init__.py")
    project.write("k/csrc/a.cu")
    manifest = proposed(project)
    (job,) = build_plan(
        manifest, apply_trigger(manifest.triggers, Selection(event=Event(kind="pull_request"))), {}
    ).jobs
    assert job.environments[0].overlay == ["src", "libs/s/src"]
