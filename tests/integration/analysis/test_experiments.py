"""A pull request's failures are blamed by experiment: at the merge base, and again on the candidate."""

import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from helpers.browsers import Document
from helpers.registries import real_registry
from helpers.slurm import HARDWARE
from helpers.support import wait_until
from helpers.trials import SUMS, add_server, commit, git, launches, recipe, served, write_manifest
from seatrial.core.records.selection import Selection
from seatrial.runner import lifecycle
from seatrial.runner.planning import make_plan, open_manifest
from seatrial.runner.preflight_job import prepare_remotely
from seatrial.runner.session import SessionOptions

PULL = ("run", "--json", "--event", "pull_request", "--base", "released")
TRIGGERS = {"pr": {"event": "pull_request"}}
NEEDS_GPU = "os.path.exists('gpu') or self.skipTest('no GPU')"
# Each run of a file is noted outside the checkout. `tries` counts those of this file and this version of `lib`.
NOTED = """
import os, sys, unittest, lib
with open(os.environ["RAN"], "a+") as file:
    print(line := f"{os.path.basename(__file__)} {lib.VERSION}", file=file)
    file.seek(0)
    tries = file.read().splitlines().count(line)
"""


@pytest.fixture(autouse=True)
def ran(tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return lambda: (tmp_path / "ran").read_text().splitlines()


def cases(**bodies):
    methods = "".join(f"    def test_{name}(self): {body}\n" for name, body in bodies.items())
    return f"{NOTED}class T(unittest.TestCase):\n{methods}unittest.main()\n"


def main_branch(project, files, suite=None, **sections):
    for name, text in {"lib.py": "VERSION = 1", **files}.items():
        project.write(name, text)
    write_manifest(project, suites={"s": {"files": "test_*.py", **(suite or {})}}, triggers=TRIGGERS, **sections)
    commit(project)
    git(project, "branch", "released")


def pull_request(project, files=None):
    for name, text in {"lib.py": "VERSION = 2", **(files or {})}.items():
        project.write(name, text)
    commit(project)


def blames(outcome):
    return sorted((check[2:], group["blame"]) for group in outcome.json["causes"] for check in group["checks"])


def test_each_test_is_blamed_by_its_own_run_at_the_merge_base(project, ran, tmp_path):
    same_error = "assert lib.VERSION == {}, 'no kernel image'"
    files = {
        "test_both.py": cases(known=same_error.format(0), broken=same_error.format(1)),
        "test_flaky.py": cases(race="assert (lib.VERSION, tries) != (2, 1)"),
        "test_other.py": cases(error="{}[1] if lib.VERSION == 1 else [][1]"),
        "test_path.py": cases(data="open(os.path.abspath('data.json'))"),
        "test_passes.py": cases(fine="pass"),
    }
    main_branch(project, files)
    pull_request(project, {"test_new.py": cases(new="import missing_kernels")})
    outcome = project.run(*PULL, expect=1)
    assert blames(outcome) == [
        ("test_both.py", "already-failing"),
        ("test_both.py", "change"),
        ("test_flaky.py", "flaky"),
        ("test_new.py", "change"),
        ("test_other.py", "unknown"),
        ("test_path.py", "already-failing"),
    ]
    assert outcome.statuses["s/test_flaky.py"] == "fail"
    assert [ran().count(f"test_{name}.py 2") for name in ("both", "flaky", "new", "path")] == [4, 2, 2, 1]
    assert "test_passes.py 1" not in ran()
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project.path) == b""
    assert not list(tmp_path.glob("cache/checkouts/*"))

    (flaky,) = project.run("history", "flaky", "--json").json["tests"]
    assert (flaky["test"], flaky["flakes"], flaky["runs"]) == ("T::test_race", 1, 1)
    project.run("history", "site", "-o", tmp_path / "site", "--reports", "0")
    assert "T::test_race host 1 of 1 100%" in Document((tmp_path / "site/index.html").read_text()).text["flaky"]
    entry = project.run("history", "flaky").out.partition("\nquarantine:")[2]
    project.write("seatrial.yaml", f"{(project / 'seatrial.yaml').read_text()}quarantine:{entry}")
    (tmp_path / "ran").unlink()
    assert project.run(*PULL, "--only", "test_flaky.py,test_passes.py").checks["s/test_flaky.py"]["quarantine"]


def test_a_declared_baseline_runs_the_merge_base_s_source_and_bisect_starts_there(project):
    stacks = {"old": {}, "new": {"env": {"X": "1"}}}
    main_branch(project, {"test_a.py": f"{NOTED}lib.VERSION == 1 or __import__('gone')"}, baseline="old", stacks=stacks)
    pull_request(project)
    outcome = project.run(*PULL, expect=1)
    assert blames(outcome) == [("test_a.py", "change")]
    assert "compare" not in outcome.json["causes"][0]["cause"]["advice"].lower()
    assert project.run("bisect", "--confidence", "60%", "--json").json["culprit"] == outcome.json["source"]["commit"]
    # With no merge base to be found, a failure on both stacks excuses nothing.
    assert blames(project.run(*PULL[:4], expect=1)) == [("test_a.py", "unknown")]


def test_a_declared_baseline_does_not_blame_a_pull_request_for_a_stack_that_was_broken_already(project):
    stacks = {"old": {}, "new": {"env": {"BROKEN": "1"}}}
    main_branch(project, {"test_a.py": f"{NOTED}assert 'BROKEN' not in os.environ"}, baseline="old", stacks=stacks)
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")]


def test_stored_results_of_the_merge_base_spare_a_run_unless_the_stack_was_another(project, ran):
    main_branch(project, {"test_a.py": f"{NOTED}import gone"})
    project.run("run", expect=1)
    pull_request(project)
    outcome = project.run(*PULL, expect=1)
    assert blames(outcome) == [("test_a.py", "already-failing")] and ran().count("test_a.py 1") == 1
    project.run(*PULL, expect=1, env={"AITER_BACKEND": "other"})
    assert ran().count("test_a.py 1") == 2


def test_a_stored_result_serves_only_with_the_same_untracked_files(project):
    project.write("data.txt", "1")
    main_branch(project, {".gitignore": "data.txt", "test_a.py": "assert open('data.txt').read().strip() == '1'"})
    project.run("run")
    project.write("data.txt", "2")
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")]


def test_a_stored_result_serves_without_the_inputs_that_a_workflow_s_history_drops(project, ran):
    main_branch(project, {"test_a.py": f"{NOTED}import gone"})
    project.run("run", expect=1)
    shutil.rmtree(next(project.path.glob(".seatrial/runs/*/inputs")))
    pull_request(project)
    assert (
        blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")] and ran().count("test_a.py 1") == 1
    )


def test_a_run_with_new_untracked_code_is_no_result_of_its_commit(project):
    main_branch(project, {"test_a.py": "import os\nos.path.exists('patch.py') and __import__('gone')"})
    project.write("patch.py", "")
    project.run("run", expect=1)
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "change")]


def test_a_resume_runs_the_merge_base_instead_of_trusting_its_stored_failure(project):
    main_branch(project, {"test_a.py": f"{NOTED}lib.VERSION == 1 and tries > 1 or __import__('gone')"})
    project.run("run", expect=1)
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")]
    assert blames(project.run("run", "--resume", "--json", expect=1)) == [("test_a.py", "change")]


def test_each_side_builds_its_own_outputs_in_every_run(project):
    build = "os.makedirs('out', exist_ok=True); os.path.exists('out/built.py') or shutil.copy('lib.py', 'out/built.py')"
    test = f"import os, shutil\n{build}\nfrom out.built import VERSION\nVERSION == 1 or __import__('gone')"
    main_branch(project, {".gitignore": "out", "test_a.py": test})
    pull_request(project)
    for _ in range(2):
        project.run(*PULL, expect=1)
        assert blames(project.run("run", "--resume", "--json", expect=1)) == [("test_a.py", "change")]
    assert (project / "out/built.py").read_text() == (project / "lib.py").read_text()


def test_a_failure_that_was_moved_renamed_or_met_again_is_not_the_change_s(project):
    fails = "self.assertIsNone('odd')"
    files = {"test_old.py": cases(a=fails), "test_renames.py": cases(old=fails), "test_imports.py": "import gone"}
    main_branch(project, files)
    git(project, "mv", "test_old.py", "test_moved.py")
    pull_request(project, {"test_renames.py": cases(new=fails), "test_new.py": "# New.\nimport os, gone"})
    assert blames(project.run(*PULL, expect=1)) == [
        ("test_imports.py", "already-failing"),
        ("test_moved.py", "unknown"),
        ("test_new.py", "unknown"),
        ("test_renames.py", "unknown"),
    ]


@pytest.mark.parametrize(("shapes", "expected"), [("7, 1, -2", "unknown"), ("-2, 1", "unknown"), ("-1, 2", "change")])
def test_a_failing_parameter_may_only_have_moved(project, shapes, expected):
    test = "import pytest\n@pytest.mark.parametrize('s', [[n] for n in ({})])\ndef test_p(s): assert s[0] > 0"
    main_branch(project, {"test_a.py": test.format("1, -2")}, {"run_with": "pytest"})
    pull_request(project, {"test_a.py": test.format(shapes)})
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", expected)]


def test_a_file_that_no_longer_loads_is_the_change_s_even_if_one_of_its_tests_failed_before(project):
    main_branch(project, {"test_a.py": cases(known="assert 1 == 2", fine="pass")})
    pull_request(project, {"lib.py": "VERSION = ("})
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "change")]


def test_the_merge_base_s_values_are_shown_if_they_differ(project):
    main_branch(project, {"test_a.py": cases(a="self.assertEqual('x' * lib.VERSION, 'y')")})
    pull_request(project)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert "'xx' != 'y'" in group["cause"]["text"] and "'x' != 'y';" in group["evidence"][0]


def test_a_test_that_a_pull_request_makes_skip_is_lost_with_no_history(project, ran):
    files = {
        "test_always.py": cases(a="pass", b=NEEDS_GPU),
        "test_lost.py": cases(a="pass", b="lib.VERSION == 1 or self.skipTest('no kernels')"),
        "test_plain.py": cases(a="pass"),
    }
    main_branch(project, files)
    git(project, "mv", "test_lost.py", "test_moved.py")
    pull_request(project)
    outcome = project.run(*PULL, expect=3)
    assert outcome.statuses == {"s/test_always.py": "pass", "s/test_moved.py": "untested", "s/test_plain.py": "pass"}
    assert "ran at the merge base" in outcome.checks["s/test_moved.py"]["summary"]
    assert "test_always.py 1" in ran() and "test_plain.py 1" not in ran()


def test_a_skip_of_a_test_that_is_newer_than_the_stored_run_is_tried_at_the_merge_base(project):
    main_branch(project, {"test_a.py": cases(a="pass")})
    project.run("run")
    project.write("test_a.py", cases(a="pass", b="lib.VERSION == 1 or self.skipTest('no kernels')"))
    commit(project)
    git(project, "branch", "-f", "released")
    pull_request(project)
    assert project.run(*PULL, expect=3).statuses == {"s/test_a.py": "untested"}


def test_a_test_that_the_change_disables_is_not_run_at_the_merge_base(project, ran):
    text = cases(a="pass", b=NEEDS_GPU, hang="print('hang', file=open(os.environ['RAN'], 'a'))")
    main_branch(project, {"test_a.py": text})
    pull_request(
        project, {"test_a.py": text.replace("    def test_hang", "    @unittest.skip('hangs')\n    def test_hang")}
    )
    project.run(*PULL)
    assert "test_a.py 1" in ran() and "hang" not in ran()


def test_a_skip_at_the_merge_base_for_want_of_another_test_s_output_blames_nobody(project):
    reads = cases(a="os.path.exists('data') or self.skipTest('no data'); assert 1 == 2")
    main_branch(project, {"test_a_fetch.py": "open('data', 'w')", "test_b.py": reads})
    pull_request(project)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == "unknown" and group["evidence"][0].endswith("which lacks data")


def test_source_that_a_step_installs_is_no_other_stack_and_a_test_s_output_is_no_source(project):
    test = """
        import pkg, pytest
        @pytest.mark.parametrize("model", pkg.MODELS)
        def test_model(model): open("pkg/result.json", "w")
        def test_gpu(): pytest.importorskip("gone")
    """
    files = {
        "test_a.py": test,
        "pkg/__init__.py": "MODELS = 'ab'",
        "pyproject.toml": "[project]\nname='p'\nversion='1'",
    }
    stacks = {"s": {"python": sys.executable, "setup": {"p": "true pip install ."}}}
    main_branch(project, files, {"run_with": "pytest"}, stacks=stacks)
    pull_request(project, {"pkg/__init__.py": "MODELS = 'a'"})
    for _ in range(2):
        assert "removed from the source" in project.run(*PULL).checks["s/test_a.py"]["summary"]


def test_a_resume_is_refused_once_the_merge_base_has_moved(project):
    main_branch(project, {"test_a.py": "import gone"})
    pull_request(project)
    project.run(*PULL, expect=1)
    git(project, "branch", "-f", "released")
    assert "the merge base has moved" in project.run("run", "--resume", expect=2).err


def test_a_skip_does_not_hold_back_the_repair_of_a_stack(project):
    stacks = {"s": {"setup": {"deps": "python3 -c 'import gone'"}}}
    main_branch(project, {"test_a.py": cases(a="pass", b=NEEDS_GPU)}, stacks=stacks)
    pull_request(project, {"seatrial.yaml": (project / "seatrial.yaml").read_text().replace("import gone", "pass")})
    assert "the merge base could not check its skips" in project.run(*PULL).checks["s/test_a.py"]["summary"]


def test_a_copy_of_today_s_source_at_the_merge_base_excuses_nothing(project, tmp_path):
    main_branch(project, {"test_a.py": "import gone"})
    pull_request(project)
    origin = f'{{"url": "file://{project.path}", "dir_info": {{}}}}'
    project.write(tmp_path / "site/engine-1.dist-info/METADATA", "Name: engine\nVersion: 1\n")
    project.write(tmp_path / "site/engine-1.dist-info/direct_url.json", origin)
    (group,) = project.run(*PULL, expect=1, env={"PYTHONPATH": tmp_path / "site"}).json["causes"]
    assert group["blame"] == "unknown" and "pip install -e" in group["evidence"][0]


def test_a_fault_that_follows_the_candidate_fails_the_run_and_an_outage_does_not(project):
    fault = f"{NOTED}if lib.VERSION == 2 and {{}}: raise OSError('[Errno 98] Address already in use')".replace
    main_branch(project, {"test_bug.py": fault("{}", "True"), "test_outage.py": fault("{}", "tries < 3")})
    pull_request(project)
    outcome = project.run(*PULL, expect=1)
    assert outcome.statuses == {"s/test_bug.py": "fail", "s/test_outage.py": "inconclusive"}
    assert blames(outcome) == [("test_bug.py", "change"), ("test_outage.py", "infrastructure")]


@pytest.mark.parametrize(("other", "expected"), [("test_a.py", "unknown"), ("test_z.py", "change")])
def test_a_new_file_s_repeated_fault_is_not_excused_as_the_infrastructure_s(project, other, expected):
    main_branch(project, {other: "pass"})
    pull_request(project, {"test_new.py": "raise OSError('[Errno 98] Address already in use')"})
    assert blames(project.run(*PULL, expect=3)) == [("test_new.py", expected)]


def test_a_server_whose_port_is_always_taken_on_the_candidate_alone_fails(project):
    served(project, old={}, new={"CLASH": "1"}, questions=2, accuracy=SUMS)
    server = project / "server.py"
    clash = "import os\nif os.environ.get('CLASH'): raise OSError('[Errno 98] Address already in use')\n"
    server.write_text(clash + server.read_text())
    assert [group["blame"] for group in project.run("run", "--json", expect=1).json["causes"]] == ["change"]


def test_an_exception_in_a_kind_s_own_code_is_not_the_machine_s_and_is_not_retried(project):
    served(project, questions=2, accuracy=SUMS)
    project.write("hooks/sitecustomize.py", "import sys; sys.modules['seatrial.checks.accuracy.measure'] = None")
    outcome = project.run("run", "--json", expect=70, env={"PYTHONPATH": project / "hooks"})
    assert [group["blame"] for group in outcome.json["causes"]] == ["unknown"]
    assert len(launches(project)) == 1


def test_a_narrow_miss_is_measured_again_until_three_measurements_agree(project, ran):
    values = {"noisy": "88.9 if tries == 1 else 84", "slow": "84 if tries == 2 else 88.9", "gross": "150"}
    files = {f"test_{name}.py": cases(ttft=f"self.assertLess({value}, 86)") for name, value in values.items()}
    main_branch(project, files)
    project.run("run", expect=1)
    for _ in range(2):
        outcome = project.run("run", "--resume", "--json", expect=1)
        assert outcome.statuses == {"s/test_gross.py": "fail", "s/test_noisy.py": "pass", "s/test_slow.py": "fail"}
        assert [ran().count(f"test_{name}.py 1") for name in values] == [4, 4, 1]
    assert "3 of its 4 measurements met the limit" in outcome.checks["s/test_noisy.py"]["summary"]


def test_a_reported_metric_that_misses_its_limit_is_held_against_the_merge_base_s(project):
    report = "import seatrial; seatrial.report_metric('tps', {})"
    files = {"test_slowed.py": NOTED + report.format("2100 - 100 * lib.VERSION"), "test_slow.py": report.format(900)}
    main_branch(project, files, {"metrics": {"tps": {"better": "higher", "min": 2000}}})
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_slow.py", "already-failing"), ("test_slowed.py", "change")]


@pytest.mark.containers
def test_a_container_sees_the_merge_base_and_confirm_puts_a_build_argument_back(project, podman):
    dockerfile = "FROM localhost/py:1\nARG OTHER='a b' KERNELS={}\nENV KERNELS=$KERNELS\n"
    test = "import os, lib; print('version', lib.VERSION); os.environ['KERNELS'] == 'v1' or __import__('gone')"
    sections = {"builds": {"b": {"tag": "localhost/blame:1", "runtime": "podman"}}, "stacks": {"s": {"build": "b"}}}
    main_branch(project, {"test_a.py": test, "Dockerfile": dockerfile.format("v1")}, **sections)
    pull_request(project, {"Dockerfile": dockerfile.format("v2")})
    outcome = project.run(*PULL, expect=1, env=podman)
    assert blames(outcome) == [("test_a.py", "change")]
    assert "changed in the Dockerfile: ARG KERNELS=v1 to v2" in outcome.json["causes"][0]["evidence"]
    (log,) = project.path.glob(".seatrial/runs/*/checks/*/*-baseline/output.log")
    assert log.read_text() == "version 1\n"
    said = project.run("blame", "--confirm", env=podman).out
    assert "with KERNELS put back to v1" in said and ", confirmed)" in said and "Keep KERNELS at v1" in said
    searched = project.run("bisect", "--max-tries", "1", expect=3, env=podman).err
    assert "candidates of KERNELS, from v1 to v2" in searched and "[1] good" in searched


def test_bisect_gives_each_commit_the_stack_of_its_own_manifest(project):
    test = "import os; os.environ['MODE'] == 'old' or __import__('gone')"
    main_branch(project, {"test_a.py": test}, {"env": {"MODE": "old"}})
    pull_request(project, {"seatrial.yaml": (project / "seatrial.yaml").read_text().replace("old", "new")})
    project.run(*PULL, expect=1)
    (stage,) = project.run("bisect", "--json", "--max-tries", "1", expect=3).json["stages"]
    assert stage["over"] == "source" and [one["result"] for one in stage["tries"]] == ["good"]


@pytest.mark.parametrize(
    ("old", "expected"), [("pass", "change"), ("import gone", "already-failing"), ("import lost", "unknown")]
)
def test_a_stack_that_cannot_be_set_up_is_tried_at_the_merge_base(project, old, expected):
    main_branch(project, {"test_a.py": "pass"}, stacks={"s": {"setup": {"deps": f"python3 -c '{old}'"}}})
    pull_request(project, {"seatrial.yaml": (project / "seatrial.yaml").read_text().replace(old, "import gone")})
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == expected and "at the merge base" in group["evidence"][0]


def test_bisect_gives_each_commit_the_recipe_of_its_own_manifest(project):
    served(project, serve={"env": {"HARMLESS": "KeyError: 1"}}, questions=2, accuracy=SUMS)
    commit(project)
    project.write("seatrial.yaml", (project / "seatrial.yaml").read_text().replace("HARMLESS", "DIE_AT_START"))
    commit(project)
    project.run("run", expect=1)
    (stage,) = project.run("bisect", "--good", "HEAD~", "--json", "--max-tries", "1", expect=3).json["stages"]
    assert stage["over"] == "source" and [one["result"] for one in stage["tries"]] == ["good"]


def test_a_kept_set_up_does_not_stand_for_the_merge_base_and_is_not_lost(project, tmp_path):
    (upstream := tmp_path / "upstream").touch()
    main_branch(project, {"test_a.py": "pass"}, stacks={"s": {"setup": {"deps": f"cat {upstream}; test $? = 0"}}})
    project.run("run")
    upstream.unlink()
    pull_request(project, {"seatrial.yaml": (project / "seatrial.yaml").read_text().replace("= 0", "-eq 0")})
    assert [group["blame"] for group in project.run(*PULL, expect=1).json["causes"]] == ["already-failing"]
    git(project, "checkout", "-q", "released")
    project.run("run")


def test_a_set_up_that_fails_by_chance_is_flaky(project, tmp_path):
    main_branch(project, {"test_a.py": "pass"}, stacks={"s": {"setup": {"deps": f"! mkdir {tmp_path}/tried"}}})
    pull_request(project)
    assert [group["blame"] for group in project.run(*PULL, expect=1).json["causes"]] == ["flaky"]


@pytest.mark.containers
def test_a_cached_build_does_not_stand_for_the_merge_base(project, podman):
    # An upstream that breaks for everyone: a port on which nothing listens any more.
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        fetch = f"import socket; socket.socket().connect_ex({upstream.getsockname()}) and __import__('gone')"
        dockerfile = f'FROM localhost/py:1\nARG NOTE={{}}\nRUN python3 -c "{fetch}"\n'
        builds = {"b": {"tag": "localhost/drift:1", "runtime": "podman"}}
        files = {"test_a.py": "pass", "Dockerfile": dockerfile.format("a")}
        main_branch(project, files, builds=builds, stacks={"s": {"build": "b"}})
        project.run("run", env=podman)
        pull_request(project, {"Dockerfile": dockerfile.format("b") + "RUN python3 -c 'import guilty'"})
        (group,) = project.run(*PULL, expect=1, env=podman).json["causes"]
        assert group["blame"] == "change" and "changed in the Dockerfile: ARG NOTE=a to b" in group["evidence"]
    pull_request(project, {"Dockerfile": dockerfile.format("c")})
    (group,) = project.run("run", "--json", expect=1, env=podman).json["causes"]
    assert "changed in the Dockerfile: ARG NOTE=a to c" in group["evidence"], "since it last passed"
    for flags in (PULL, ("run", "--json", "--baseline-ref", "released")):
        (group,) = project.run(*flags, expect=1, env=podman).json["causes"]
        assert group["blame"] == "already-failing"


def test_an_earlier_set_up_does_not_blame_a_pull_request_that_has_only_servers(project, tmp_path):
    (upstream := tmp_path / "upstream").touch()
    add_server(project, 2)
    setup = {"deps": f"test -e {upstream} || python3 -c 'import gone'"}
    write_manifest(project, stacks={"s": {"setup": setup}}, recipes={"m": recipe(accuracy=SUMS)}, triggers=TRIGGERS)
    commit(project)
    git(project, "branch", "released")
    project.run("run")
    upstream.unlink()
    pull_request(project, {"seatrial.yaml": (project / "seatrial.yaml").read_text().replace("test -e", "test -f")})
    assert [group["blame"] for group in project.run(*PULL, expect=1).json["causes"]] == ["unknown"]


@pytest.mark.slurm
def test_a_run_that_is_left_on_slurm_makes_the_same_experiments(project, cluster):
    guilty = "lib.VERSION == 1 or __import__('gone')"
    bodies = {"guilty": guilty, "broken": "assert 1 == 2", "flaky": "assert tries >= lib.VERSION"}
    files = {f"test_{name}.py": cases(a=body) for name, body in bodies.items()}
    main_branch(project, files, {"gpus": 1}, hardware=HARDWARE)
    pull_request(project)
    project.run(*PULL, "--executor", "slurm", "--detach", expect=3, env=cluster)
    wait_until(lambda: not cluster.unfinished(), 90)
    early = project.run("blame").out
    assert "--resume" in early and "--baseline" not in early
    found = blames(project.run("run", "--resume", "--json", expect=1, env=cluster))
    assert found == [("test_broken.py", "already-failing"), ("test_flaky.py", "flaky"), ("test_guilty.py", "change")]


@pytest.mark.containers
def test_a_cluster_gets_another_commit_s_build_through_the_registry_under_a_name_of_its_own(project, podman):
    with real_registry() as registry:
        build = {"tag": f"{registry.host}/app:ci", "tags": f"{registry.host}/app:dev", "push": True}
        files = {"test_a.py": "pass", "Dockerfile": "FROM localhost/py:1\nENV A=1"}
        main_branch(project, files, builds={"b": build | {"runtime": "podman"}}, stacks={"s": {"build": "b"}})
        plan = make_plan(open_manifest(project / "seatrial.yaml"), Selection(baseline_ref="released"))
        run = lifecycle.create(SessionOptions(plan=plan, observer=SimpleNamespace(say=print)))
        node = ["env", *(f"{name}={value}" for name, value in podman.items())]
        assert prepare_remotely(run, project.path, plan.jobs, "baseline", node, print) == {}
        image = run.info().images[plan.jobs[0].steps[0].baseline.base_key]
        assert image.digest.startswith(f"{registry.host}/app@")
        assert [tag.rpartition("-")[0] for tag in registry.tags("app")] == ["ci-unofficial"]


def own_environment(project, place):
    """A virtual environment in which the project's `src` is installed as editable."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", place], check=True)
    project.write(next(place.glob("lib/*/site-packages")) / "engine.pth", str(project / "src"))
    return {"s": {"python": str(place / "bin/python")}}


def test_old_code_changes_nothing_that_the_user_keeps_in_the_repository(project):
    test = """
        import os, shutil, subprocess, sys, lib
        if lib.VERSION == 1:
            for name in ("weights.bin", "node_modules/a/index.js", ".venv/kept"):
                os.truncate(name, 0)
            shutil.rmtree("node_modules/a")
            os.remove(os.path.join(sys.prefix, "installed"))
            subprocess.run([".venv/bin/uninstall"], check=True)
        assert lib.VERSION == 1
    """
    stacks = own_environment(project, project / ".venv")
    main_branch(project, {".gitignore": ".venv\nnode_modules\n*.bin", "test_a.py": test}, stacks=stacks)
    names = ("weights.bin", "node_modules/a/index.js", ".venv/kept", ".venv/installed", ".venv/package")
    kept = [project.write(name, "mine") for name in names]
    os.truncate(kept[0], 65 << 20)
    uninstall = f"#!{project.path}/.venv/bin/python\nimport os, sys; os.remove(sys.prefix + '/package')"
    project.write(".venv/bin/uninstall", uninstall).chmod(0o755)
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "change")]
    assert [path.exists() and path.stat().st_size for path in kept] == [65 << 20, 4, 4, 4, 4]


def test_a_failure_is_already_failing_only_if_it_repeats_at_the_merge_base(project, ran):
    passes = {
        "broken": "False",
        "flaky": "tries > 1",
        "guilty": "lib.VERSION == 1 and tries > 1",
        "often": "(lib.VERSION, tries) == (1, 2)",
    }
    main_branch(project, {f"test_{name}.py": cases(a=f"assert {when}, 'race'") for name, when in passes.items()})
    pull_request(project)
    outcome = project.run(*PULL, expect=1)
    assert [blame for _, blame in blames(outcome)] == ["already-failing", "flaky", "change", "unknown"]
    assert set(outcome.statuses.values()) == {"fail"}
    runs = [[ran().count(f"test_{name}.py {version}") for version in (1, 2)] for name in passes]
    assert runs == [[2, 1], [3, 2], [3, 4], [3, 4]]


def test_a_flake_in_main_s_stored_run_excuses_no_change_and_a_break_is_confirmed_once(project, ran):
    guilty = cases(a="assert lib.VERSION == 1 and tries > 1, 'race'")
    main_branch(project, {"test_broken.py": cases(a="assert 1 == 2"), "test_guilty.py": guilty})
    project.run("run", expect=1)
    pull_request(project)
    for _ in range(2):
        found = blames(project.run(*PULL, expect=1))
        assert found == [("test_broken.py", "already-failing"), ("test_guilty.py", "change")]
        assert [ran().count(f"test_{name}.py 1") for name in ("broken", "guilty")] == [2, 3]


def test_a_failure_that_is_known_to_come_and_go_gets_more_tries(project):
    main_branch(project, {"test_a.py": cases(a="assert lib.VERSION == 1 and tries not in (1, 3, 4), 'race'")})
    project.run("run", expect=1)
    project.run("run")
    commit(project)
    git(project, "branch", "-f", "released")
    pull_request(project)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == "change" and "3 of 5 tries" in group["evidence"][0]


def test_a_metric_that_was_low_by_chance_at_the_merge_base_excuses_no_change(project):
    report = "import seatrial; seatrial.report_metric('tps', 3000 if lib.VERSION == 1 and tries > 1 else 900)"
    main_branch(project, {"test_a.py": NOTED + report}, {"metrics": {"tps": {"better": "higher", "min": 2000}}})
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "change")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports which files are opened")
@pytest.mark.parametrize(
    ("place", "change", "expected"),
    [(".venv", "edit", "change"), ("env", "edit", "unknown"), ("env", "delete", "unknown")],
)
def test_a_subprocess_with_its_own_python_path_does_not_excuse_a_change(project, tmp_path, place, change, expected):
    # The first subprocess leaves bytecode, so that no later one opens the source.
    child = "subprocess.run([sys.executable, '-c', 'import engine.a'], env={'PYTHONPATH': 'tools'}, check=True)"
    files = {"test_a.py": f"import subprocess, sys\n{child}", "src/engine/__init__.py": "", "src/engine/a.py": "pass"}
    stacks = own_environment(project, tmp_path / "env" if place == "env" else project / ".venv")
    main_branch(project, files | {".gitignore": ".venv\n__pycache__"}, stacks=stacks)
    if change == "delete":
        git(project, "rm", "src/engine/a.py")
    pull_request(project, {"src/engine/a.py": "import gone"} if change == "edit" else {})
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == expected
    assert ("today's src/engine" in group["evidence"][0]) == (expected == "unknown")
    # That result was one pull request's, and says nothing of the merge base to another.
    pull_request(project, {"src/engine/a.py": "pass", "test_a.py": files["test_a.py"] + "\nimport gone"})
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "change")]


def test_a_subprocess_that_loads_none_of_the_change_leaves_a_failure_excused(project, tmp_path):
    child = "subprocess.run([sys.executable, '-c', 'import engine'], env={'PYTHONPATH': 'tools'}, check=True)"
    files = {"test_a.py": f"import subprocess, sys, lib\n{child}", "src/engine.py": "import gone"}
    main_branch(project, files, stacks=own_environment(project, tmp_path / "env"))
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")]


def test_an_ignored_file_that_is_rewritten_unchanged_keeps_a_stored_result(project, ran):
    project.write("data.txt", "1")
    main_branch(project, {".gitignore": "data.txt", "test_a.py": f"{NOTED}import gone"})
    project.run("run", expect=1)
    project.write("data.txt", "1")
    pull_request(project)
    assert blames(project.run(*PULL, expect=1)) == [("test_a.py", "already-failing")]
    assert ran().count("test_a.py 1") == 1


@pytest.mark.parametrize("third", ["None", "{}[1]"])
def test_tries_that_fail_in_different_ways_do_not_agree(project, third):
    body = f"assert (lib.VERSION, tries) in ((1, 2), (1, 3)); {{}}[1] if tries == 2 else {third}"
    main_branch(project, {"test_a.py": cases(a=body)})
    pull_request(project)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == "unknown" and group["evidence"][0].endswith("but only in 1 of 3 tries")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports which files are opened")
def test_a_try_that_reads_the_change_is_not_repeated(project, ran):
    main_branch(project, {"test_a.py": cases(a=f"open({str(project / 'lib.py')!r}).close(); assert 1 == 2")})
    project.run("run", expect=1)
    pull_request(project)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == "unknown" and "today's lib.py" in group["evidence"][0]
    assert [ran().count(f"test_a.py {version}") for version in (1, 2)] == [2, 1]


def test_the_merge_base_has_the_packages_of_a_set_up_that_is_cached_in_the_repository(project):
    step = """python3 -c 'import site; open(site.getsitepackages()[0] + "/dep.py", "w")'"""
    files = {".gitignore": ".cache", "test_a.py": "import dep, lib\nlib.VERSION == 1 or __import__('gone')"}
    main_branch(project, files, stacks={"s": {"setup": {"deps": step}}})
    pull_request(project)
    outcome = project.run(*PULL, expect=1, env={"SEATRIAL_CACHE": project / ".cache"})
    assert blames(outcome) == [("test_a.py", "change")]


def test_a_skip_at_the_merge_base_for_want_of_data_that_came_with_a_script_blames_nobody(project):
    main_branch(project, {"test_a.py": cases(a="os.path.exists('data/rows.csv') or self.skipTest('no'); assert 0")})
    pull_request(project)
    for name in ("data/rows.csv", "data/fetch.sh"):
        project.write(name)
    (group,) = project.run(*PULL, expect=1).json["causes"]
    assert group["blame"] == "unknown" and group["evidence"][0].endswith("which lacks data/")
