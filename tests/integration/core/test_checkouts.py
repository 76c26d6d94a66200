"""Private checkouts of other commits, from repositories as people really have them."""

import os
import shutil
import subprocess
import sys

import pytest

from helpers.support import Project
from helpers.trials import commit, git
from seatrial.core import sharing, untracked
from seatrial.core.checkouts import check_out, checkout_for, note_untracked, remove_checkouts, withheld_file
from seatrial.core.errors import InfrastructureError
from seatrial.core.git import resolve_commit
from seatrial.core.records.environment import Environment, Target
from seatrial.infra.containers.node import NodeContext


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))


def two_commits(project, name="lib.py"):
    for text in ("V = 'old'", "V = 'new'"):
        project.write(name, text)
        commit(project)
    return resolve_commit(project.path, "HEAD^")


def state_of(project):
    files = (path for path in project.path.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_a_checkout_shares_data_but_no_new_work_and_changes_nothing(project):
    project.write(".gitignore", "models\n_version.py\n")
    old = two_commits(project, "ci/lib.py")
    for name in (
        "models/weights",
        "ci/_version.py",
        "ci/conftest.py",
        "ci/result.txt",
        "ci/staged.py",
        "ci/pytest.toml",
        "ci/run.sh",
        "ci/gemm.cu",
    ):
        project.write(name, "today")
    for name in ("ci/new/deep/test_a.py", "env/pyvenv.cfg", "env/lib/a.py", "data/rows.csv", "models/modeling.py"):
        project.write(name, "today")
    git(project, "add", "ci/staged.py")
    project.write("ci/lib.py", "V = 'uncommitted'")
    before = state_of(project)
    checkout = checkout_for("owner", project / "ci", old)
    assert {path.name for path in checkout.root.iterdir()} == {"lib.py", "_version.py", "result.txt"}
    assert (checkout.root / "lib.py").read_text() == "V = 'old'"
    for name in ("models/weights", "env/lib/a.py", "data/rows.csv"):
        assert (checkout.top / name).read_text() == "today"
    assert resolve_commit(checkout.root, "HEAD") == old
    (checkout.root / "result.txt").write_text("the baseline's")
    (checkout.top / "data/rows.csv").write_text("the baseline's")
    (checkout.top / "models/weights").unlink()
    shutil.rmtree(checkout.top / "models")
    (checkout.top / "env/lib/a.py").write_text("the baseline's")
    assert state_of(project) == before


def test_a_checkout_lacks_what_runs_have_written(project):
    project.write(".gitignore", "out\n")
    old = two_commits(project)
    for name in ("kept", "earlier", "rewritten"):
        project.write(f"out/{name}", "before")
    project.write("out/made/earlier", "before")
    (project / "out/empty").mkdir()
    note_untracked("owner", project.path, lambda path, _: path.name == "earlier")
    for name in ("rewritten", "created"):
        project.write(f"out/{name}", "the candidate's")
    shared = checkout_for("owner", project.path, old).top / "out"
    assert {path.name for path in shared.iterdir()} == {"kept", "rewritten", "empty"}
    assert withheld_file("owner", project.path) == "out/created"
    remove_checkouts("owner", project.path)
    assert not list(project.path.glob(".seatrial/*"))


def test_an_environment_beside_a_run_s_outputs_is_copied(project):
    old = two_commits(project)
    for name in ("build/env/pyvenv.cfg", "build/log.txt"):
        project.write(name)
    note_untracked("owner", project.path, lambda path, _: path.name == "log.txt")
    assert [path.name for path in checkout_for("owner", project.path, old).top.glob("build/**/*.*")] == ["pyvenv.cfg"]


def test_other_users_cannot_reach_the_copies(project):
    assert checkout_for("owner", project.path, two_commits(project)).top.parent.stat().st_mode & 0o077 == 0


def test_a_model_is_whole_even_if_a_run_downloaded_it(project, monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_COPIED_BYTES", 1 << 20)
    old = two_commits(project)
    project.write("model/config.json", "{}")
    for name in ("model/weights.gguf", "build/kernels.so"):
        project.write(name)
        os.truncate(project / name, 1 << 30)
    note_untracked("owner", project.path, lambda *_: True)
    checkout = checkout_for("owner", project.path, old)
    sizes = {path.name: path.stat().st_size for path in (checkout.top / "model").iterdir()}
    assert sizes == {"config.json": 2, "weights.gguf": 1 << 30} and not (checkout.top / "build").exists()
    assert checkout.translate_mount(f"{project.path}/model:/model") == f"{project.path}/model:/model"
    assert checkout.translate_mount(f"{project.path}:/work") == f"{checkout.top}:/work"


def test_only_the_largest_of_too_many_directories_is_linked(project, monkeypatch):
    monkeypatch.setattr(untracked, "_MAX_ENTRIES", 5)
    old = two_commits(project)
    for name in ("many/1", "many/2", "many/3", "few/1", "node_modules/1"):
        project.write(name, "x")
    top = checkout_for("owner", project.path, old).top
    assert [(top / name).is_symlink() for name in ("many", "few", "node_modules")] == [True, False, False]


def test_data_is_copied_before_packages_and_what_does_not_fit_can_be_deleted_safely(project, monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_COPIED_BYTES", 4)
    old = two_commits(project)
    for name, text in {"data/small": "1234", "data/large": "12345", "node_modules/a/b": "1"}.items():
        project.write(name, text)
    before, top = state_of(project), checkout_for("owner", project.path, old).top
    assert [(top / name).read_text() for name in ("data/large", "node_modules/a/b")] == ["12345", "1"]
    (top / "data/small").write_text("old")
    (top / "data/large").unlink()
    shutil.rmtree(top / "node_modules/a")
    assert state_of(project) == before


def test_an_untracked_link_into_the_repository_leads_to_the_old_source(project):
    old = two_commits(project, "src/lib.py")
    (project / "current").symlink_to(project / "src")
    assert (checkout_for("owner", project.path, old).top / "current/lib.py").read_text() == "V = 'old'"


def test_a_shallow_and_sparse_clone_gives_the_whole_commit_or_says_what_it_lacks(project, tmp_path):
    oldest = two_commits(project, "deep/lib.py")
    commit(project)
    git(project, "clone", "-q", "--depth=2", "--sparse", f"file://{project.path}", str(tmp_path / "clone"))
    checkout = check_out(tmp_path / "clone", resolve_commit(project.path, "HEAD^"), tmp_path / "old")
    assert (checkout.root / "deep/lib.py").read_text() == "V = 'new'"
    with pytest.raises(InfrastructureError, match="Fetch it, or clone with more history"):
        check_out(tmp_path / "clone", oldest, tmp_path / "old")


def test_a_submodule_is_at_the_commit_that_was_recorded(project, tmp_path):
    kernels = Project(project / "kernels")
    kernels.write("lib.py", "V = 'old'")
    commit(kernels)
    commit(project)
    kernels.write("lib.py", "V = 'new'")
    commit(kernels)
    commit(project)
    kernels.write("tuning.csv", "untracked")
    checkout = check_out(project.path, resolve_commit(project.path, "HEAD^"), tmp_path / "old")
    assert (checkout.root / "kernels/lib.py").read_text() == "V = 'old'"
    assert (checkout.root / "kernels/tuning.csv").read_text() == "untracked"
    assert (kernels / "lib.py").read_text() == "V = 'new'"


FINDER = """
    import importlib.util, sys
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, {!r}) if name == "lib" else None
    sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("way", ["overlay", "inherited", "pth", "finder"])
def test_python_imports_the_old_source_however_it_finds_the_repository(project, tmp_path, monkeypatch, way):
    old, user = two_commits(project, "python/lib.py"), Project(tmp_path / "user")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.path], check=True)
    site = next(user.path.glob("lib/*/site-packages"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONPATH", str(project / "python") if way == "inherited" else "")
    if way == "pth":
        user.write(site / "lib.pth", str(project / "python"))
    if way == "finder":
        user.write(site / "lib.pth", "import __editable___lib_finder")
        user.write(site / "__editable___lib_finder.py", FINDER.format(str(project / "python/lib.py")))
    node = NodeContext.without_gpus(project.path, tmp_path, "owner", Target(name="host"), {})
    for source, expected in ((None, "new"), (old, "old")):
        overlay = ["python"] if way == "overlay" else []
        environment = Environment(stack="s", source=source, python=str(user / "bin/python"), overlay=overlay)
        command = node.command(environment, ["{python}", "-c", "import lib; print(lib.V)"], late={})
        assert subprocess.check_output(command.argv, cwd=command.cwd, env=command.env, text=True).strip() == expected
