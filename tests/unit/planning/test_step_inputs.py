"""The files of the checkout that a set-up step gets."""

import pytest

from helpers.trials import write_manifest
from seatrial.core.records.selection import Selection
from seatrial.planning.build import build_plan
from seatrial.planning.manifest.load import load_manifest
from seatrial.planning.step_inputs import advice_on_inputs, script_inputs

PYTHON = {"python/pyproject.toml", "python/pkg/a.py"}
REQUIREMENTS = {"req/all.txt", "req/base.txt", "pins.txt", "wheels/a.whl", *PYTHON}
EVERYTHING = {"setup.py", *REQUIREMENTS}


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("pip install .", EVERYTHING),
        ("{python} -m pip install -q --no-deps '.[test]' >/dev/null 2>&1", EVERYTHING),
        ("uv pip install \\\n  ./python  # not .", PYTHON),
        ('pip3 install -ve "python[all]"', PYTHON),
        ("pip install 'pkg[x] @ file:./python'", PYTHON),
        ("if true; then cd python && pip install .; fi", PYTHON),
        ("(cd /opt && make); pushd /opt\npopd; pip install python/", PYTHON),
        ("pip install -Ur req/all.txt", REQUIREMENTS),
        ("pip install --requirement=req/all.txt", REQUIREMENTS),
        ("uv pip sync req/all.txt", REQUIREMENTS),
        ("pip install python --target ./wheels; echo .", set()),
        ("git clone $URL other && cd other && pip install .", set()),
        ('cd "$(mktemp -d)"; pip install . ../python /opt/x', set()),
        ("cat <<E\nit's\nE\ncat pins.txt", {"pins.txt"}),
    ],
)
def test_a_step_gets_what_pip_will_read(project, script, wanted):
    for name in (*EVERYTHING, "python/env/pyvenv.cfg", "python/pkg/__pycache__/a.pyc", ".seatrial/runs/a.json"):
        project.write(name)
    project.write("req/all.txt", "-r base.txt  # not -r setup.py\n-c ../pins.txt\n-f wheels\nnumpy; os_name == 'posix'")
    project.write("req/base.txt", "-r all.txt\n-e ./python[all]")
    assert set(script_inputs(script, project.path).hashes) == wanted


def test_the_source_of_an_installed_project_is_not_searched_for_mounts(project):
    for name in ("setup.py", "test_a.py", "pins.txt", "notes.txt"):
        project.write(name)
    stack = {"image": "localhost/a:1", "setup": {"own": {"run": "pip install -c pins.txt .", "inputs": "notes.txt"}}}
    write_manifest(project, stacks={"s": stack}, suites={"s": {"files": "test_a.py"}})
    (job,) = build_plan(load_manifest(project.path), Selection(), {}).jobs
    (layer,) = job.environments[0].layers
    assert "seatrial.yaml" in layer.inputs and layer.named == ["notes.txt", "pins.txt"]


@pytest.mark.parametrize(
    ("line", "is_advised"),
    [
        ("sh: 1: cd: can't cd to kernels", True),
        ("make: *** No targets specified and no makefile found.  Stop.", True),
        ("FileNotFoundError: [Errno 2] No such file or directory: '../VERSION'", True),
        ("ERROR: No matching distribution found for dep==3", False),
        ("bash: cmake: command not found", False),
    ],
)
def test_inputs_are_advised_only_for_a_missing_file(project, line, is_advised):
    project.write("step.log", line)
    assert bool(advice_on_inputs(project / "step.log")) == is_advised
