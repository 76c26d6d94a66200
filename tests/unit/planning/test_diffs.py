"""Which checks a change selects."""

import pytest

from helpers.trials import POINT, recipe, write_manifest
from seatrial.core.errors import UsageError
from seatrial.core.records.selection import Diff, Event, Selection, from_payload
from seatrial.planning.build import build_plan
from seatrial.planning.manifest.load import load_manifest
from seatrial.planning.overrides import with_described_refs
from seatrial.planning.triggers import apply_trigger

SUITES = {
    "kernels": {"files": "tests/test_k*.py", "paths": ["kernels/", "!**/*.md"]},
    "api": {"files": "tests/test_api.py", "paths": "api/**"},
}


def planned(project, *changed, event=None, only=(), **sections):
    for name in ("k1", "k2", "api"):
        project.write(f"tests/test_{name}.py")
    write_manifest(project, **{"suites": SUITES, "triggers": {"pr": {"event": "pull_request"}}, **sections})
    manifest, event = (
        load_manifest(project.path),
        Event(**{"kind": "pull_request", **(event or {})}, changed=[*changed]),
    )
    selection = Selection(event=event, diff=Diff(files=event.changed), only=list(only))
    return build_plan(manifest, apply_trigger(manifest.triggers, selection), {})


def ids(plan):
    return [check.id.replace("tests/test_", "").removesuffix(".py") for _, check in plan.checks()]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (["kernels/deep/a.cu"], ["kernels/k1", "kernels/k2"]),
        (["kernels/README.md"], []),
        (["tests/test_k2.py"], ["kernels/k2"]),
        (["tests/test_k2.py", "api/a.py"], ["kernels/k2", "api/api"]),
        (["seatrial.yaml"], ["kernels/k1", "kernels/k2", "api/api"]),
    ],
)
def test_paths_select_suites_and_an_edited_file_runs_alone(project, changed, expected):
    assert ids(planned(project, *changed)) == expected


@pytest.mark.parametrize(
    ("paths", "is_selected"),
    [
        ("vendor/lib", True),
        ("vendor/lib/", True),
        ("vendor/lib/*.py", True),
        ("vendor/*/csrc/a.cu", True),
        ("**/*.cu", True),
        (["vendor/", "!**/*.md"], True),
        (["**", "!vendor/", "vendor/lib/src/"], True),
        (["**", "!vendor/"], False),
        ("vendor/*.py", False),
        ("vendor/library/**", False),
    ],
)
def test_a_submodule_with_unknown_changes_matches_what_could_lie_in_it(project, paths, is_selected):
    suite, trigger = {"files": "tests/test_api.py"}, {"event": "pull_request"}
    assert bool(planned(project, "vendor/lib/", suites={"s": suite | {"paths": paths}}).jobs) == is_selected
    plan = planned(project, "vendor/lib/", suites={"s": suite}, triggers={"pr": trigger | {"paths": paths}})
    assert bool(plan.jobs) == is_selected


def test_a_submodule_with_unknown_changes_selects_the_tests_and_inputs_in_it(project):
    project.write("vendor/lib/test_own.py")
    project.write("vendor/lib/requirements.txt")
    suites = SUITES | {"own": {"files": "vendor/lib/test_*.py", "paths": "api/"}}
    assert [job.id for job in planned(project, "vendor/lib/", suites=suites).jobs] == ["own"]
    stacks = {"s": {"setup": {"deps": "pip install -r vendor/lib/requirements.txt"}}}
    assert len(planned(project, "vendor/lib/", stacks=stacks).jobs) == 2


TEST_SIDE = {
    "src/product.py": "",
    "conftest.py": "",
    "pytest.ini": "[pytest]\naddopts = -p tests.plugins.report",
    "tests/plugins/report.py": "",
    "tests/a/conftest.py": "pytest_plugins = [\n    'tests.plugins.gpu',\n]",
    "tests/a/test_plain.py": "import os, product",
    "tests/a/test_relative.py": "from ..util import (\n    first,  # (one)\n    second as other,\n)",
    "tests/b/test_chain.py": "import os; from test_orphan import helper",
    "tests/b/test_orphan.py": "def helper():\n    # Lazy import (see #1)\n    from deleted import x\n    f()",
    "tests/b/test_path.py": "sys.path.append(TOOLS); import tool, shared.mock",
    "tests/b/setup.cfg": "[flake8]\nx = 1",
    "tests/plugins/gpu.py": "",
    "tests/tools/tool.py": "",
    "tests/util/second.py": "from . import third",
    "tests/util/third.py": "",
    "tests/util/unused.py": "",
    "common/checks.py": "import sibling",
    "common/sibling.py": "",
}


@pytest.mark.parametrize("has_paths", ["suite", "trigger"])
@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("conftest.py", "plain relative chain link orphan path"),
        ("pytest.ini", "plain relative chain link orphan path"),
        ("tests/plugins/report.py", "plain relative chain link orphan path"),
        ("tests/a/conftest.py", "plain relative"),
        ("tests/a/__init__.py", "plain relative"),
        ("tests/plugins/gpu.py", "plain relative"),
        ("tests/util/third.py", "relative"),
        ("tests/b/deleted.py", "chain orphan"),
        ("tests/b/test_orphan.py", "chain orphan"),
        ("tests/tools/tool.py", "path"),
        ("tests/shared/", "path"),
        ("common/checks.py", "link"),
        ("common/sibling.py", "link"),
        ("tests/util/unused.py", ""),
        ("tests/b/setup.cfg", ""),
        ("src/product.py", ""),
    ],
)
def test_a_change_of_the_tests_own_code_overrules_paths(project, has_paths, changed, expected):
    for name, text in TEST_SIDE.items():
        project.write(name, text)
    (project / "tests/b/test_link.py").symlink_to("../../common/checks.py")
    keys = {"suite": {"files": "tests/*/test_*.py", "run_with": "pytest"}, "trigger": {"event": "pull_request"}}
    keys[has_paths]["paths"] = "csrc/"
    plan = planned(project, changed, suites={"s": keys["suite"]}, triggers={"pr": keys["trigger"]})
    assert [name.rpartition("_")[2] for name in ids(plan)] == expected.split()


def test_a_conftest_selects_no_plain_script_and_nothing_that_labels_or_the_trigger_leave_out(project):
    project.write("tests/e2e/test_main.py", "register_rocm_ci(1, 's')\npytest.main([__file__])")
    project.write("tests/e2e/test_lora.py", "register_rocm_ci(1, 's', labels=['lora'])\npytest.main([__file__])")
    project.write("tests/e2e/test_script.py", "register_rocm_ci(1, 's')")
    suites = {"s": {"registered": "s", "paths": "api/"}, "other": {"files": "tests/test_api.py", "run_with": "pytest"}}
    triggers = {"t": {"event": "pull_request", "cadence": "regular", "only": "s"}}
    plan = planned(project, "tests/conftest.py", suites=suites, triggers=triggers)
    assert [check.file for _, check in plan.checks()] == ["tests/e2e/test_main.py"]


def test_a_change_of_a_set_up_steps_input_selects_the_suites_that_use_the_step(project):
    project.write("requirements.txt")
    suites = SUITES | {"api": SUITES["api"] | {"skip_setup": "deps"}}
    stacks = {"s": {"setup": {"deps": "pip install -r requirements.txt"}}}
    assert ids(planned(project, "requirements.txt", suites=suites, stacks=stacks)) == ["kernels/k1", "kernels/k2"]


def test_a_pull_request_that_edits_the_manifest_is_tested_whatever_its_trigger_watches(project):
    triggers = {"pr": {"event": "pull_request", "paths": "api/"}}
    assert ids(planned(project, "README.md", triggers=triggers)) == []
    assert ids(planned(project, "seatrial.yaml", triggers=triggers)) == ["kernels/k1", "kernels/k2", "api/api"]


def test_recipes_take_paths_too(project):
    recipes = {"m": recipe(bench=POINT, paths="models/")}
    assert [len(planned(project, file, recipes=recipes).jobs) for file in ("models/a.py", "a.py")] == [1, 0]


@pytest.mark.parametrize(
    "trigger",
    [{"only": "api"}, {"paths": "api/"}, {"hardware": "a"}, {"only": "kernels/tests/test_k1.py::test_one"}],
)
def test_a_pull_request_runs_an_edited_file_whatever_its_trigger_selects(project, trigger):
    suites = {name: suite | {"hardware": place} for (name, suite), place in zip(SUITES.items(), "ba", strict=True)}
    sections = {"hardware": {"a": {}, "b": {}}, "suites": suites}
    plan = planned(project, "tests/test_k1.py", triggers={"pr": {"event": "pull_request", **trigger}}, **sections)
    assert ids(plan) == ["kernels/k1"] and plan.jobs[0].checks[0].tests == []


def test_an_edited_file_runs_outside_the_trigger_only_if_it_does_not_run_inside(project):
    suites = SUITES | {"nightly": {"files": "tests/test_*.py"}}
    triggers = {"pr": {"event": ["pull_request", "push"], "only": "kernels"}}
    edits = ("tests/test_k1.py", "tests/test_api.py")
    assert ids(planned(project, *edits, suites=suites, triggers=triggers)) == ["kernels/k1", "api/api", "nightly/api"]
    assert ids(planned(project, *edits, suites=suites, triggers=triggers, event={"kind": "push"})) == ["kernels/k1"]
    assert ids(planned(project, *edits, suites=suites, triggers=triggers, only=["kernels"])) == ["kernels/k1"]


def test_an_edited_file_needs_no_label_and_no_cadence(project):
    for name, more in {"lora": "labels=['lora']", "late": "nightly=True", "other": "labels=['lora']"}.items():
        project.write(f"tests/e2e/test_{name}.py", f"register_rocm_ci(1, 's', {more})")
    sections = {
        "suites": {"s": {"registered": "s"}},
        "triggers": {"t": {"event": "pull_request", "cadence": "regular"}},
    }
    edits = ["tests/e2e/test_late.py", "tests/e2e/test_lora.py"]
    assert [check.file for _, check in planned(project, *edits, **sections).checks()] == edits


def test_a_label_that_asks_for_a_suite_overrules_its_paths(project):
    triggers = {"pr": {"event": "pull_request", "with_label": {"more": {"add": "api"}}}}
    assert ids(planned(project, "a.md", triggers=triggers, event={"labels": ["more"]})) == ["api/api"]
    assert len(ids(planned(project, "a.md", triggers=triggers, event={"labels": ["run-ci-all"]}))) == 3


def test_a_merge_queue_takes_the_trigger_that_needs_fewest_labels_unless_one_is_its_own(project):
    triggers = {
        "sweep": {"event": "pull_request", "labels": ["run-ci", "sweep"]},
        "pr": {"event": "pull_request", "labels": "run-ci"},
    }
    queued = {"is_queued": True}
    assert planned(project, "api/a.py", triggers=triggers, event=queued).selection.trigger == "pr"
    triggers["queue"] = {"event": "merge_group"}
    assert planned(project, "api/a.py", triggers=triggers, event=queued).selection.trigger == "queue"
    assert planned(project, "api/a.py", triggers=triggers, event={"labels": ["run-ci"]}).selection.trigger == "pr"


def test_a_stack_that_does_not_suit_an_entry_is_a_mistake_only_if_that_is_selected(project):
    sections = {
        "hardware": {"mi300": {"arch": "gfx942"}},
        "builds": {"rocm": {"tag": "localhost/a:1"}},
        "stacks": {"s": {"build": "rocm"}},
        "recipes": {"m": recipe(bench=POINT, hardware="host")},
    }
    triggers = {"pr": {"event": "pull_request", "only": "api"}}
    assert ids(planned(project, "api/a.py", triggers=triggers, **sections)) == ["api/api"]
    with pytest.raises(UsageError, match="names the build 'rocm', which is not made for hardware host"):
        planned(project, "api/a.py", **sections)


@pytest.mark.parametrize(
    ("call", "keys", "seconds"),
    [
        ("register_rocm_ci(9000, 's')", {}, 11250),
        ("register_rocm_ci(9000, 's')", {"timeout": "2s"}, 11250),
        ("register_rocm_ci(60, 's')", {}, 1800),
        ("register_rocm_ci(60, 's')", {"timeout": "10m"}, 600),
        ("register_amd_ci(60, 's')", {}, 1200),
        ("register_amd_ci(9000, 's')", {}, 11250),
        ("register_amd_ci(9000, 's')", {"timeout": "2s"}, 2),
    ],
)
def test_a_registered_file_gets_its_limit_from_its_estimate(project, call, keys, seconds):
    project.write("checks/test_a.py", call)
    (job,) = planned(project, suites={"s": {"registered": "s", **keys}}).jobs
    assert job.checks[0].timeout == seconds


def described(project, body):
    write_manifest(project, stacks={"s": {"components": {"SGLang": "pip install a=={ref}"}, "vars": {"flag": "x"}}})
    event = from_payload("pull_request", {"pull_request": {"body": body}})
    return with_described_refs(load_manifest(project.path), Selection(event=event)).settings


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("Text\r\nci-sglang-pr: #123\r\n", {"SGLang": "refs/pull/123/head"}),
        ("CI-SGLang-ref:   `release/v0.5.1`  ", {"SGLang": "release/v0.5.1"}),
        ("<!--\nci-sglang-pr: <ref>\n-->\n```\nci-sglang-pr: main\n```\n> ci-sglang-pr: main", {}),
        ("ci-sglang-pr:\nmain", {}),
        ("ci-flag-pr: --rm\nci-other-pr: $(x)", {}),
        (None, {}),
    ],
)
def test_a_description_chooses_the_refs_of_components_and_nothing_else(project, body, settings):
    assert described(project, body) == settings


@pytest.mark.parametrize("ref", ["$(id)", "a;b", "--upload-pack=x", "{env.HOME}", "a/../b", "a b", "a:b", "x" * 300])
def test_text_that_is_no_ref_is_refused(project, ref):
    with pytest.raises(UsageError, match="is no branch, tag, commit or #NUMBER"):
        described(project, f"ci-sglang-pr: {ref}")
