"""Under the real act, a pull request's comment says whose fault each failure is."""

import io
import re
import zipfile

import pytest

from fakes.github_server import REPO, job, serving
from helpers.runners import act
from helpers.trials import commit, git, write_manifest
from seatrial.core.git import resolve_commit

READS = """
    import os, unittest
    class T(unittest.TestCase):
        def test_a(self): os.path.exists("data") or self.skipTest("no data"); assert 1 == 2
    unittest.main()
"""


@pytest.mark.actions
def test_the_comment_tells_a_guilty_change_from_a_broken_main_and_from_a_flake(project, tmp_path):
    project.write("lib.py", "OPS = {'gemm': 1}")
    project.write("test_guilty.py", "import lib; lib.OPS['gemm']")
    project.write("test_broken.py", "import missing_kernels")
    marker = tmp_path / "tried"
    project.write("test_flaky.py", f"import os\nif not os.path.exists('{marker}'): os.mkdir('{marker}'); assert False")
    project.write("test_a_fetch.py", "open('data', 'w')")
    project.write("test_reads.py", READS)
    triggers = {"pr": {"event": "pull_request"}}
    write_manifest(project, github={"runner": "self-hosted"}, suites={"s": {"files": "test_*.py"}}, triggers=triggers)
    project.run("github", "workflow", "-o", ".github/workflows")
    commit(project)
    base = resolve_commit(project.path, "HEAD")
    git(project, "checkout", "-qb", "topic")
    project.write("lib.py", "OPS = {}")
    commit(project)
    # GitHub checks out the merge of the pull request into its base.
    git(project, "checkout", "-qb", "merged", base)
    git(project, "merge", "-q", "--no-ff", "topic", "-m", "merge")
    head = {"sha": resolve_commit(project.path, "topic"), "repo": {"full_name": "nektos/act"}}
    request = {"number": 7, "head": head, "base": {"ref": "main", "sha": base}}
    outcome = act(project, "pull_request", {"action": "opened", "number": 7, "pull_request": request})
    assert outcome.code == 1, outcome.out + outcome.err

    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.write(tmp_path / "github/artifacts/seatrial-run/report.json", "report.json")
    with serving() as hub:
        hub.add_pull()
        run = hub.add_run(job("verdict", conclusion="failure"), artifact=packed.getvalue())
        project.run("github", "comment", "--run-id", run, env=hub.env)
        flaky = project.run("history", "flaky", "--repo", REPO, "--json", env=hub.env).json["tests"]
    (comment,) = hub.comments
    blames = re.findall(r"^\| ([a-z ]+) \(1 check\) \|.*? in s/test_(\w+)\.py", comment["body"], re.MULTILINE)
    assert blames == [
        ("caused by the change", "guilty"),
        ("cause of unknown origin", "reads"),
        ("already failing", "broken"),
        ("flaky", "flaky"),
    ]
    assert [test["check"] for test in flaky] == ["s/test_flaky.py"]
