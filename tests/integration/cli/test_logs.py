"""The `seatrial logs` command."""

from helpers.support import wait_until
from helpers.trials import SUMS, commit, git, served, suite_of, write_manifest

WAITS = """
    import os, time
    print("first")
    for _ in range(6000):
        if os.path.exists(os.environ["GO"]):
            break
        time.sleep(0.02)
    print("second")
"""


def test_it_shows_a_named_check_or_else_what_failed(project):
    suite_of(project, {"test_a.py": "print('all is well')", "test_b.py": "print('about to fail'); exit(1)"})
    project.run("run", expect=1)
    assert project.run("logs", "test_a.py").out == "all is well\n"
    (log,) = project.run("logs", "--json").json["logs"]
    assert (log["check"], log["text"]) == ("s/test_b.py", "about to fail\n")
    assert "Did you mean 's/test_a.py'" in project.run("logs", "s/test_a.pi", expect=2).err
    assert "no such log" in project.run("logs", "test_a.py", "--attempt", "9", expect=2).err
    assert "use --follow" in project.run("logs", "-f", "test_a.py::x", expect=2).err


def test_it_follows_a_running_check_to_its_end(project, tmp_path):
    suite_of(project, {"test_a.py": WAITS})
    with project.start("run", env={"GO": tmp_path / "go"}) as run:
        try:
            wait_until(
                lambda: any(log.read_text() for log in project.path.glob(".seatrial/runs/*/checks/*/*/*.log")), 120
            )
            assert project.run("logs", "test_a.py").out == "first\n"
            follower = project.start("logs", "test_a.py", "--follow")
            assert follower.stdout.readline() == b"first\n"
        finally:
            (tmp_path / "go").touch()
        assert (follower.communicate(timeout=120)[0], follower.returncode) == (b"second\n", 0)
        run.communicate(timeout=120)


def test_a_served_check_has_its_servers_log_and_a_held_back_one_that_of_the_failed_step(project, tmp_path):
    served(project, accuracy=SUMS, questions=2)
    project.run("run", expect=None)
    assert "/jobs/" in project.run("logs", "m", "--json").json["logs"][0]["path"]
    project.write("test_a.py")
    stacks = {"s": {"setup": {"deps": "echo no such package; exit 1"}}}
    write_manifest(project, stacks=stacks, suites={"s": {"files": "test_a.py"}})
    project.run("run", expect=1, env={"SEATRIAL_CACHE": tmp_path / "cache"})
    assert project.run("logs", "test_a.py").out == "no such package\n"


def test_the_baseline_of_a_pull_request_is_its_experiment_at_the_merge_base(project, tmp_path):
    project.write("lib.py", "VERSION = 1")
    project.write("test_a.py", "import lib; print(lib.VERSION); exit(lib.VERSION - 1)")
    write_manifest(project, suites={"s": {"files": "test_a.py"}}, triggers={"pr": {"event": "pull_request"}})
    commit(project)
    git(project, "branch", "released")
    project.write("lib.py", "VERSION = 2  # broken")
    pull, env = ("run", "--json", "--event", "pull_request", "--base", "released"), {"SEATRIAL_CACHE": tmp_path / "c"}
    first = project.run(*pull, expect=1, env=env).json["run"]
    assert project.run("logs").out == "2\n"
    for flags in (["--baseline"], ["test_a.py", "--baseline", "--follow"], ["--attempt", "2"]):
        assert project.run("logs", *flags).out == "1\n"
    project.run(*pull, expect=1, env=env)
    assert f"it took that result from run {first}" in project.run("logs", "--baseline", expect=2).err
