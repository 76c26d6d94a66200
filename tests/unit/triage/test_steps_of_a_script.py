"""A script that goes on after a step has failed puts several programs in one log."""

import pytest

from helpers.triage import cause_of

SERVING = ["INFO:     Application startup complete.", *['INFO:     127.0.0.1:1 - "POST /generate HTTP/1.1" 200 OK'] * 5]
TRAINING = [f"step {step}: loss 0.5" for step in range(200)]
LATER_WORK = {
    "serving": SERVING,
    "requests": SERVING[1:],
    "training": TRAINING,
    "a step that passes": ["✅ Export passed"],
    "tests that pass": ["==== 3 passed in 0.20s ===="],
}
GAP = ["loading"] * 300
MACHINE = {
    "disk": "OSError: [Errno 28] No space left on device",
    "port-in-use": "OSError: [Errno 98] Address already in use",
    "gpu-hardware": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "network": "socket.gaierror: [Errno -3] Temporary failure in name resolution",
}
MISTAKE = "ValueError: the lid is open"


def died(message, file="/ci/prepare.py", line=30, function="<module>"):
    return f'Traceback (most recent call last):\n  File "{file}", line {line}, in {function}\n    main()\n{message}'


@pytest.mark.parametrize("work", LATER_WORK)
def test_no_later_work_clears_the_exception_that_ended_a_script(work):
    assert cause_of(died(MISTAKE), *LATER_WORK[work], *GAP) == ("code-error", MISTAKE)


def test_only_a_short_inline_program_is_a_probe():
    assert cause_of(died(MISTAKE, "<stdin>", 1), *SERVING) == ("none", "")
    assert cause_of(died(MISTAKE, "<stdin>", 12), *SERVING) == ("code-error", MISTAKE)


@pytest.mark.parametrize("work", ["serving", "requests", "training", "a step that passes"])
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("gpu-oom", "Could not set up rank 0: CUDA out of memory. Tried to allocate 2.00 GiB"),
        ("bad-config", "bench.py: error: unrecognized arguments: --lid"),
        ("dependency", "/opt/bin/python3: No module named lid"),
        ("host-oom", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."),
    ],
)
def test_a_known_fault_counts_when_nothing_else_failed(kind, fault, work):
    assert cause_of(fault, *LATER_WORK[work], *GAP) == (kind, fault)


def test_tests_that_pass_clear_the_death_of_a_server_that_they_started():
    server = died("RuntimeError: CUDA out of memory", "<frozen runpy>", 198, "_run_module_as_main")
    assert cause_of(server, "==== 3 passed in 0.20s ====") == ("none", "")


def test_a_request_that_fails_validation_is_no_refused_launch():
    refusal = ["1 validation error for Request", "  Input should be a valid list [type=list_type, input_value=3]"]
    assert cause_of(*SERVING, *refusal, *SERVING[1:]) == ("none", "")
    assert cause_of(*refusal, *SERVING)[0] == "bad-config"


@pytest.mark.parametrize("kind", MACHINE)
def test_a_fault_of_the_machine_does_not_excuse_another_program(kind):
    machine = died(MACHINE[kind], "/ci/fetch.py")
    assert cause_of(machine) == (kind, MACHINE[kind])
    assert cause_of(died(MISTAKE), *GAP, machine) == ("code-error", MISTAKE)
    assert cause_of(machine, *GAP, died(MISTAKE)) == ("code-error", MISTAKE)


@pytest.mark.parametrize(
    ("kind", "consequence"),
    [
        ("disk", "EOFError: Ran out of input"),
        ("port-in-use", "RuntimeError: the server is not there"),
        ("gpu-hardware", "RuntimeError: no device is left"),
        ("network", "FileNotFoundError: [Errno 2] No such file or directory: 'model/config.json'"),
    ],
)
def test_a_fault_of_the_machine_still_explains_what_it_set_off_in_a_later_step(kind, consequence):
    assert cause_of(died(MACHINE[kind], "/ci/fetch.py"), *GAP, died(consequence))[0] == kind


def test_a_failed_collective_follows_only_from_a_fault_that_is_near():
    lost = died("RuntimeError: NCCL error: unhandled system error")
    assert cause_of(lost, died(MACHINE["disk"]))[0] == "disk"
    assert cause_of(lost, *GAP, died(MACHINE["disk"]))[0] == "collective"


def test_an_error_near_the_end_counts_unless_work_or_a_recovery_follows():
    error = "12:00:01 ERROR the pipeline's file was not found"
    closing = ["[Step 2] Writing the report", "[Step 3] Tidying", "Cycle completed successfully"]
    assert cause_of(error, *closing) == ("code-error", "the pipeline's file was not found")
    assert cause_of(error, *TRAINING[:10], *closing) == ("none", "")
    assert cause_of(error, "the pipeline has recovered", *closing) == ("none", "")
    assert cause_of(error, 'INFO: 127.0.0.1:1 - "POST /v1/x HTTP/1.1" 404 Not Found') == ("none", "")
    assert cause_of("fatal: not a git repository", *closing) == ("none", "")


@pytest.mark.parametrize("error", ["12:00:01 ERROR ❌ BASE_FAILED: no metrics", "--> LID FATAL IO ERROR: it is open"])
def test_an_error_in_capitals(error):
    assert cause_of(error, "Starting the next benchmark", "It has 3 parts")[0] == "code-error"


def test_a_scripts_first_error_counts_however_long_the_log_goes_on():
    error = "Error: wrong values in 139 of 256 cells"
    assert cause_of(error, *GAP) == ("test-assertion", error)
    for work in LATER_WORK.values():
        assert cause_of(error, *work, *GAP) == ("none", "")
    assert cause_of("Export test PASSED", error, *GAP) == ("none", "")


@pytest.mark.parametrize("first", ["ConnectionResetError: [Errno 104] Connection reset", "asyncio.CancelledError"])
def test_a_chain_of_exceptions_does_not_take_in_an_earlier_programs(first):
    chain = [died(first, function="send"), "\nDuring handling of the above exception, another exception occurred:\n"]
    mistake = "KeyError: 'lid'"
    assert cause_of(died(mistake), *GAP, *chain, died(MACHINE["network"])) == ("code-error", mistake)


def test_a_message_that_begins_on_the_next_line_still_ends_its_program():
    assert cause_of(died("ValueError:"), "    The lid is open.", *GAP, died("KeyError: 'x'"))[1] == "ValueError:"
    reason = "ImportError: /lib/lid.so: undefined symbol: open_lid"
    assert cause_of(died("ImportError:"), *["No library could be loaded."] * 9, reason) == ("dependency", reason)


def test_a_traceback_below_the_word_failed_is_that_steps_cause():
    caught = died("NameError: name 'lid' is not defined", function="run")
    assert cause_of("small: FAILED, because:", caught, *GAP, died(MISTAKE))[1].startswith("NameError")


@pytest.mark.parametrize(
    "lines",
    [
        [died("ModuleNotFoundError: No module named 'torch'", "<string>", 1), "-- no torch", "Successfully built lid"],
        ["srun: error: node7: task 0: Killed", "Sweep completed successfully"],
        ["curl: (6) Could not resolve host: example.org", "Retrying in 1s [Retry 1/5].", "loaded"],
        ["The server became ready after 249s"],
        ["The port 8888 is already in use, trying another port."],
        ["ib_verbs.h:84 UCX  ERROR ibv_exp_query_device(mlx5_0) returned 38: No space left on device"],
        ["12:00:01 ERROR /tmp/ray is over 95% full, available space: 15 GB. Object creation will fail."],
        ["localhost:  [WARNING]  libaio was not found."],
        ["She panicked at his sudden return.", *TRAINING],
        ["12:00:01 ERROR failed call to cuInit: UNKNOWN ERROR (303)", "qps=0.67"],
    ],
)
def test_routine_errors_of_healthy_jobs(lines):
    assert cause_of(*lines) == ("none", "")


def test_wrong_sums_in_a_test_of_collectives():
    assert cause_of("# Out of bounds values : 13 FAILED")[0] == "collective"
    assert cause_of("# Out of bounds values : 0 OK")[0] == "none"
