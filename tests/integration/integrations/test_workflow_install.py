"""The steps that install Seatrial, with real git, curl and pip, and a small package in Seatrial's place."""

import base64
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers.runners import written
from helpers.support import CHECKOUT, Project
from helpers.trials import commit, write_manifest
from helpers.wheels import make_wheel

TOKEN = "ghp_planted"
WHEEL = "seatrial-9-py3-none-any.whl"
BACKEND = f"""
import os, shutil
def build_wheel(folder, *_, **__):
    assert not any({TOKEN[:-1]!r} in value for value in os.environ.values())
    shutil.copy({WHEEL!r}, folder)
    return {WHEEL!r}
"""


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository and a wheel whose lock file holds a dependency and a build tool below their newest versions."""
    origin = Project(tmp_path_factory.mktemp("origin"))
    for version in (1, 2):
        make_wheel(origin.path, "dependency", version, {"dependency.py": f"def main(): print({version})"})
        make_wheel(origin.path, "backend", version, {"backend.py": BACKEND if version == 1 else ""})
    lock = origin.write("requirements.lock", "dependency==1\nbackend==1\n").read_text()
    files = {"seatrial/requirements.lock": lock, "INFO/entry_points.txt": "[console_scripts]\nseatrial=dependency:main"}
    make_wheel(origin.path, "seatrial", 9, files, "Requires-Dist: dependency\n")
    origin.write("pyproject.toml", '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n')
    commit(origin)
    subprocess.run(["git", "update-server-info"], cwd=origin.path, check=True)
    return origin


def head_of(origin):
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=origin.path, text=True).strip()


@contextlib.contextmanager
def private(directory):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if base64.b64decode(self.headers.get("Authorization", "")[6:]) == f"x-access-token:{TOKEN}".encode():
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="private"')
            return self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def prepare(project, **github):
    project.write("test_a.py")
    triggers = {"pr": {"event": "pull_request"}}
    write_manifest(project, suites={"a": {"files": "test_a.py"}}, triggers=triggers, github=github)
    commit(project)
    return written(project)


def run_step(project, workflows, name, *, secret=TOKEN, **more):
    """Run one step of the plan job as a runner would, with a space in its temporary folder's name."""
    (step,) = (step for step in workflows["seatrial"]["jobs"]["plan"]["steps"] if step.get("name") == name)
    (temporary := project.path.parent / "runner temp").mkdir(exist_ok=True)
    values = {"runner": str(temporary), "secrets": secret, "steps": sys.executable}
    env = {key: re.sub(r"\$\{\{ (\w+).*?\}\}", lambda m: values[m[1]], text) for key, text in step["env"].items()}
    env |= {"RUNNER_TEMP": temporary, "HOME": project.path, "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    env |= {"GITHUB_PATH": project / "path", "GITHUB_OUTPUT": project / "output", "PATH": "/usr/bin:/bin", **more}
    command = [shutil.which("bash"), "-ec", step["run"]]
    return subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("form", ["git+{url}/.git@{commit}", f"seatrial @ {{url}}/{WHEEL}"])
def test_a_private_url_is_installed_at_locked_versions_and_its_token_is_left_nowhere(project, origin, form):
    project.write(".gitconfig", "[credential]\nhelper = store\n")
    with private(origin.path) as url:
        workflows = prepare(project, install=form.format(url=url, commit=head_of(origin)), install_secret="DEPLOY")
        refused = run_step(project, workflows, "Fetch Seatrial", secret="")
        fetched = run_step(project, workflows, "Fetch Seatrial", secret=f"{TOKEN}\n", GIT_TRACE="1")
    assert refused.returncode == 2 and "Check the secret DEPLOY" in refused.stdout
    assert fetched.returncode == 0 and TOKEN not in fetched.stdout + fetched.stderr, fetched.stderr
    assert subprocess.run(["grep", "-rq", TOKEN, project.path.parent], check=False).returncode == 1
    done = run_step(project, workflows, "Install Seatrial", PIP_FIND_LINKS=origin.path)
    assert done.returncode == 0, done.stderr
    (program,) = (project / (project / "path").read_text().strip()).iterdir()
    assert subprocess.check_output([program]) == b"1\n"


def test_a_deploy_key_is_a_private_file_for_as_long_as_git_needs_it(project, origin):
    script = f"""#!/bin/bash
    [[ $(stat -c %a "$2") == 600 && $(cat "$2") == {TOKEN} ]] && exec git upload-pack '{origin.path}'"""
    project.write("bin/ssh", script.replace(TOKEN, f"{TOKEN[:4]}*{TOKEN[5:]}")).chmod(0o755)
    workflows = prepare(project, install=f"git+ssh://git@example.invalid/s@{head_of(origin)}", install_secret="DEPLOY")
    done = run_step(project, workflows, "Fetch Seatrial", PATH=f"{project / 'bin'}:/usr/bin:/bin")
    assert done.returncode == 0 and list(project.path.parent.glob("*/seatrial-source/pyproject.toml")), done.stderr
    assert subprocess.run(["grep", "-rq", TOKEN, project.path.parent], check=False).returncode == 1


def test_every_job_that_runs_seatrial_installs_it_and_only_its_fetch_has_the_secret(project):
    github = {"install": "git+https://example.invalid/s", "install_secret": "DEPLOY", "secrets": ["INDEX", "HUB"]}
    workflows = prepare(project, **github, before_install='echo "$INDEX"', before='echo "$HUB"')
    jobs = {name: job for workflow in workflows.values() for name, job in workflow["jobs"].items()}
    assert sorted(jobs) == ["command", "comment", "label", "plan", "repeat", "test", "verdict"]
    assert "DEPLOY" in workflows["seatrial"]["on"]["workflow_call"]["secrets"]
    for job in jobs.values():
        steps = [(step.get("name"), re.findall(r"secrets\.(\w+)", str(step))) for step in job["steps"]]
        start = steps.index(("Prepare to install", ["INDEX"]))
        assert steps[start + 2] == ("Fetch Python", [])
        assert steps[start + 4 : start + 6] == [("Fetch Seatrial", ["DEPLOY"]), ("Install Seatrial", [])]


def test_python_is_fetched_only_if_the_runners_own_are_too_old(project):
    workflows = prepare(project, install="git+https://example.invalid/s")
    older = f"""#!/bin/sh\nexec '{sys.executable}' -c "import sys; sys.version_info = (3, 10); $2"\n"""
    project.write("bin/python3", older).chmod(0o755)
    assert run_step(project, workflows, "Find Python", PATH=project / "bin").returncode == 0
    assert not (project / "output").exists()
    (project / "bin/python3.13").symlink_to(sys.executable)
    run_step(project, workflows, "Find Python", PATH=project / "bin")
    assert (project / "output").read_text() == "path=python3.13\n"


def test_the_wheel_carries_the_lock_where_the_install_step_looks():
    wheel = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert wheel["force-include"]["requirements.lock"] == "seatrial/requirements.lock"
