"""The `seatrial bisect` command, after a run with local changes."""

from helpers.trials import commit, git, write_manifest


def test_local_changes_are_the_newest_candidate_while_the_checkout_has_them(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    project.write("test_a.py")
    write_manifest(project, suites={"s": {"files": "test_a.py"}})
    commit(project)
    commit(project)
    project.write("test_a.py", "import gone")
    project.run("run", expect=1)
    search = ("bisect", "--good", "HEAD~", "--confidence", "60%")
    found = project.run(*search).out
    assert "the cause is in the local changes" in found and "they are in test_a.py" in found
    git(project, "commit", "-qam", "keep")
    assert "the run also had local changes, in test_a.py" in project.run("bisect", "--good", "HEAD~2", expect=3).out
