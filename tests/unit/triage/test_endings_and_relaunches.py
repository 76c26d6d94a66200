"""What a job prints before and after its fault neither hides the fault nor excuses it. The logs are invented."""

import pytest

from helpers.triage import cause_of
from seatrial.triage.rules import Rule, builtin_rules

READY = "INFO:     Application startup complete."
STOPPED = "SIGTERM received. Draining requests and shutting down..."
NO_HOST = "curl: (6) Could not resolve host: example.org"
NO_IMAGE = "Error response from daemon: manifest for engine:v1 not found: manifest unknown"


def traceback(message, *functions, file="/opt/sglang/python/sglang/srt/pool.py"):
    frames = (f'  File "{file}", line 3, in {function}\n    f()' for function in functions or ("<module>", "fill"))
    return "\n".join(["Traceback (most recent call last):", *frames, message])


def chain(first, second):
    link = "\nDuring handling of the above exception, another exception occurred:\n"
    return "\n".join([traceback(first, "fill"), link, traceback(second)])


FAULTS = {
    "uncaught": ("code-error", "ValueError: the pool is odd", traceback),
    "chained": ("code-error", "ValueError: the pool is odd", lambda message: chain(message, "KeyError: 3")),
    "device": ("gpu-fault", "RuntimeError: HIP error: an illegal memory access was encountered", traceback),
    "flag": ("bad-config", "serve.py: error: unrecognized arguments: --pools", str),
}
AROUND = {
    "a closing word": ([], ["Done."]),
    "a clean-up that works": ([], ["Stopping the server", "Cleanup completed successfully"]),
    "a wrapper that claims success": ([], ["[ci] Script completed successfully"]),
    "a long epilogue": ([], [f"Resource {number}: used" for number in range(200)]),
    "an earlier server's stop": ([READY, STOPPED], []),
    "a later server's start": ([], [READY]),
    "a failed download": ([NO_HOST], []),
    "a failed pull": ([NO_IMAGE], []),
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stands(fault, around):
    (kind, message, report), (before, after) = FAULTS[fault], AROUND[around]
    assert cause_of(*before, report(message), *after) == (kind, message)


def test_a_closing_word_clears_a_complaint_only_if_the_script_did_something_in_between():
    missing = "run.sh: line 4: conda: command not found"
    assert cause_of(missing, "Done.") == ("dependency", missing)
    assert cause_of(missing, "Throughput: 900 tokens/s", "Done.")[0] == "none"


def test_a_failed_download_explains_the_file_that_is_then_missing():
    assert cause_of(NO_HOST, traceback("FileNotFoundError: No such file or directory: 'a.json'"))[0] == "network"


@pytest.mark.parametrize("message", [NO_HOST, NO_IMAGE])
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("dependency", traceback("ModuleNotFoundError: No module named 'pool'")),
        ("code-error", "ERROR: the lid is open"),
    ],
)
def test_a_failed_download_that_the_script_went_on_from_explains_only_a_bare_failure(message, kind, fault):
    assert cause_of(message, "Running the tests", fault)[0] == kind
    assert cause_of(message, "Running the tests", "Process completed with exit code 1.")[1] == message


def test_the_exception_that_ends_the_retries_is_the_cause():
    final = "ValueError: port 21234 is not available in 30 seconds"
    assert cause_of("port 21234 is used by a process already", traceback(final)) == ("port-in-use", final)


@pytest.mark.parametrize(
    "lines",
    [
        [traceback("ValueError: odd", "fill"), *(f"step {n}: loss 0.9" for n in range(200)), "Done."],
        [traceback("ImportError: no kernels", "<module>", file="<string>"), READY],
        [READY, STOPPED, traceback("ValueError: the socket is closed", "handle_loop")],
        ["Exception in thread Thread-1 (_report_usage_worker):", traceback("ValueError: odd", "_bootstrap_inner")],
        ["rocBLAS error: No hipBLASLt solution found", "", "rocBLAS warning: falling back to tensile.", "pp512 133.5"],
        ["cleanup", "run.sh: line 9: 4242 Killed   vllm serve model", "all sweeps ended"],
    ],
    ids=["work follows", "a probe", "a stopping server", "usage statistics", "another library", "own kill"],
)
def test_an_error_that_ended_nothing_is_no_failure(lines):
    assert cause_of(*lines)[0] == "none"


@pytest.mark.parametrize(
    "ending",
    [
        [],
        ["", "real\t0m12.419s", "user\t0m5.593s", "sys\t0m2.994s"],
        ["usage: pool [options]", "", "options:", "  -h, --help"],
        ["See 'pool --help'.", "[ci] Cleaning up the lock"],
    ],
)
@pytest.mark.parametrize(
    "message", ["pool serve: error: the lid is open", "Pool init error: the lid is open", "Pumping failed."]
)
def test_last_words_that_give_a_reason_need_no_rule(message, ending):
    assert cause_of("Filling the pool", message, *ending) == ("code-error", message)
    assert cause_of(message, "Filling the pool", "The pool is full")[0] == "none"


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("performance", "  1024: tok/s 82.4 -> 69.3 [REGRESSION]"),
        ("accuracy", "Finished workload 7 status=INCORRECT_NUMERICAL elapsed=0.6s"),
        ("code-error", "Finished workload 7 status=RUNTIME_ERROR"),
        ("code-error", "error[E0412]: cannot find type `Arc` in this scope"),
        ("code-error", "  153K tokens      ERROR: Remote end closed connection"),
        ("dependency", "ERROR: Unable to locate a modulefile for 'cuda/12.6'"),
        ("disk", "hub.py:731: UserWarning: Not enough free disk space to download the file."),
        ("none", "nvshmemi_transport_init:282: init failed for transport: IBGDA"),
        ("none", "Question 7: INCORRECT"),
        ("none", "scanning logs for RDMA transfer failures"),
    ],
)
def test_a_harness_has_its_own_words_for_a_result(kind, line):
    assert cause_of(line, "Results saved")[0] == kind


@pytest.mark.parametrize(("count", "kind"), [(30, "code-error"), (2, "none")])
def test_a_storm_of_failed_requests_fails_a_run_that_completes(count, kind):
    failures = [f"bench.runner ERROR Case {n} failed: 404 Not Found" for n in range(count)]
    assert cause_of(*failures, "Predictions saved", "Run complete.")[0] == kind


def test_aiters_missing_module_only_starts_its_build():
    error = "/src/mla.hpp:12:5: error: static assertion failed"
    assert cause_of(traceback("ModuleNotFoundError: No module named 'aiter.jit.module_mla'"), error) == (
        "kernel-build",
        error,
    )


UNREACHED = "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='chat.example.org', port=443)"


@pytest.mark.parametrize(
    "notification",
    [
        ["[ci] Sending Teams notification...", "OCI runtime exec failed: unable to start container process"],
        [traceback("KeyError: 'latency'", file="/ci/send_teams_notification.py")],
        [chain("socket.gaierror: Name or service not known", UNREACHED).replace("srt/pool.py", "notify.py")],
        [
            traceback("socket.gaierror: Name or service not known", "connect"),
            "\nDuring handling of the above exception, another exception occurred:\n",
            traceback(UNREACHED, file="/ci/notify.py"),
        ],
    ],
)
def test_a_failed_notification_neither_fails_a_job_nor_replaces_its_fault(notification):
    shell = "run.sh: line 9: 5 / 0: division by 0"
    assert cause_of("llama: PASS", *notification)[0] == "none"
    assert cause_of(shell, *notification) == ("code-error", shell)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("code-error", "f8aa   engine:v1   Exited (137) 5 minutes ago   decode"),
        ("code-error", "Server errors detected at 30s"),
        ("startup-timeout", "f8aa   engine:v1   Exited (0) 5 minutes ago   decode"),
        ("startup-timeout", "f8aa   engine:v1   Exited (1) 3 days ago   decode"),
    ],
)
def test_a_death_that_shows_after_a_time_out_is_not_excused(kind, row):
    assert cause_of("ERROR: Health check failed after 60 attempts", row)[0] == kind


@pytest.mark.parametrize(("count", "kind"), [(8, "code-error"), (1, "none")])
def test_batches_do_not_excuse_requests_that_keep_failing(count, kind):
    request = [
        "ERROR:    Exception in ASGI application",
        traceback("TypeError: odd", "run_asgi"),
        *["Decode batch."] * 4,
    ]
    assert cause_of(READY, *request * count)[0] == kind


def test_a_look_for_an_event_loop_is_not_the_start_of_a_chain():
    assert cause_of(chain("RuntimeError: no running event loop", "KeyError: 'reward'"))[1] == "KeyError: 'reward'"


def test_a_kill_counts_if_the_server_then_logs_errors():
    killed = "Child process unexpectedly failed with exitcode=9. pid=7"
    refused = ['INFO:     127.0.0.1:5 - "POST /generate HTTP/1.1" 400 Bad Request'] * 5
    assert cause_of(READY, killed, "ERROR:engine.manager:The scheduler is gone", *refused) == ("code-error", killed)
    assert cause_of(READY, killed)[0] == "none"


def test_a_folder_called_test_does_not_make_the_product_a_test():
    report = traceback("AssertionError", "<module>", "create", file="/home/me/test/vllm/vllm/factory.py")
    assert cause_of(report) == ("code-error", "AssertionError")


def test_a_chain_in_a_ray_worker_starts_with_its_cause():
    full = "RuntimeError: PytorchStreamWriter failed writing file data/7: file write failed"
    report = chain(full, "RuntimeError: unexpected pos 9 vs 4")
    assert cause_of(report.replace("Traceback (most recent call last):", "ray::Worker.save() (pid=4)")) == (
        "disk",
        full,
    )


@pytest.mark.parametrize("margin", ["Mar 03 10:00:00 ", "[server] ", "gpu-node-12: "])
def test_a_wrappers_margin_before_an_engines_own_prefix_is_removed(margin):
    lines = traceback("ValueError: the pool is odd").splitlines()
    warning = f"{margin}WARNING 03-03 10:00:00 [pool.py:3] CUDA out of memory in one trial"
    report = [f"{margin}(Worker pid=4) ERROR 03-03 10:00:00 [pool.py:3] {line}" for line in lines]
    assert cause_of(warning, *report) == ("code-error", "ValueError: the pool is odd")


def test_a_users_rule_can_have_a_special_role():
    rules = (Rule(id="hung-up", contains=("PoolHungUp",), role="disconnect"), *builtin_rules())
    log = traceback("PoolHungUpError: no reply", "ask"), traceback("KeyError: 'answer'", "<module>")
    assert cause_of(*log, rules=rules) == ("code-error", "PoolHungUpError: no reply")


CANCELLED = "##[error]The operation was canceled."
KILLED = "run.sh: line 29:   155 Killed                  python3 train.py"
REFUSED = "ConnectionRefusedError: [Errno 111] Connect call failed ('127.0.0.1', 8000)"
FILLER = [f"Resource {number}: used" for number in range(100)]


@pytest.mark.parametrize("excuse", [NO_HOST, NO_IMAGE])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (KILLED, "host-oom"),
        ("run.sh: line 2:   15 Killed   docker run bench --url http://localhost:8000", "host-oom"),
        ("Exit code: 137", "host-oom"),
        (REFUSED, "code-error"),
        ("FAILED tests/test_router.py::test_routes", "test-assertion"),
        ("FAILED tests/test_router.py::test_image_survives_a_reconnect", "test-assertion"),
    ],
)
def test_a_failed_download_does_not_excuse_a_later_step(excuse, fault, kind):
    assert cause_of(excuse, "Starting the job", fault) == (kind, fault)


def test_a_failed_download_explains_a_bare_failure_of_a_later_step():
    assert cause_of(NO_HOST, "Starting the job", "Exit code: 1") == ("network", NO_HOST)


def test_only_a_download_that_raised_explains_a_kill():
    raised = "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='example.org', port=443): Read timed out."
    assert cause_of(traceback(raised), "Exit code: 137") == ("network", raised)
    assert cause_of(NO_HOST, "Exit code: 137") == ("host-oom", "Exit code: 137")


@pytest.mark.parametrize(("fault", "kind"), [(KILLED, "host-oom"), (REFUSED, "code-error")])
def test_a_cancellation_explains_only_what_comes_just_before_it(fault, kind):
    assert cause_of(fault, CANCELLED) == ("runner", CANCELLED)
    assert cause_of(fault, *FILLER, CANCELLED) == (kind, fault)


def test_a_lost_node_explains_a_lost_connection_long_before_it():
    lost = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-09T04:27:44 DUE TO NODE FAILURE ***"
    assert cause_of(REFUSED, *FILLER, lost) == ("runner", lost)


@pytest.mark.parametrize("last_words", ["Profiling execution failed.", "❌ The repair did not hold"])
def test_a_failure_at_the_end_of_a_log_is_one_before_a_cancellation(last_words):
    assert cause_of(last_words) == cause_of(last_words, CANCELLED) == ("code-error", last_words)


DEATHS = [
    traceback("ValueError: the pool is odd", "handle_loop"),
    "run.sh: line 9: 4242 Segmentation fault      python -m pool",
    "Received sigquit from a child process. It usually means the child failed.",
]


@pytest.mark.parametrize("death", [*DEATHS, "Pool init error: the lid is open"])
def test_an_orderly_stop_covers_no_error_of_the_next_step(death):
    expected = cause_of("Launching the second server", death)
    assert expected[0] != "none"
    assert cause_of(READY, STOPPED, "Launching the second server", death) == expected


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize(
    "line", ["INFO:     Waiting for application shutdown.", "Running cleanup hooks", "Starting the shutdown sequence"]
)
def test_the_steps_of_an_orderly_stop_belong_to_it(line, death):
    assert cause_of(READY, STOPPED, line, death)[0] == "none"


@pytest.mark.parametrize("step", ["Running test_shutdown.py", "Running the shutdown tests", "Running cleanup"])
def test_a_script_goes_on_from_a_failed_download_whatever_its_next_step_is_called(step):
    assert cause_of(NO_HOST, step, traceback("ModuleNotFoundError: No module named 'pool'"))[0] == "dependency"


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("file", ["test_shutdown.py", "tests/cleanup/a.py", "teardown/a.py"])
def test_a_file_s_name_does_not_make_its_step_part_of_a_stop(file, death):
    assert cause_of(READY, STOPPED, f"Running {file}", death)[0] == cause_of(death)[0] != "none"


def test_tests_of_shutting_down_are_a_step_of_their_own():
    assert cause_of(READY, STOPPED, "Running the shutdown tests", DEATHS[0])[0] == "code-error"


GAVE_UP_WAITING = "ERROR: the server is not ready after 5 seconds"


@pytest.mark.parametrize("fault", ["ERROR: the pipeline has no steps", "Conversion failed: the lid is open"])
def test_a_wait_that_gave_up_explains_no_error_of_a_later_step(fault):
    assert cause_of(GAVE_UP_WAITING, "Starting the conversion", fault) == ("code-error", fault)


@pytest.mark.parametrize("later", [REFUSED, "Exit code: 1", "Running cleanup", GAVE_UP_WAITING])
def test_a_wait_that_gave_up_explains_a_later_step_that_gives_no_reason_of_its_own(later):
    assert cause_of(GAVE_UP_WAITING, "Starting the benchmark", later) == ("startup-timeout", GAVE_UP_WAITING)


def test_a_failed_download_yields_to_an_unrelated_fault_of_the_machine():
    taken = "OSError: [Errno 98] Address already in use"
    assert cause_of(NO_HOST, traceback(taken)) == ("port-in-use", taken)


def test_a_wrapper_that_gives_no_reason_does_not_restate_its_cause():
    first, wrapper = "ValueError: odd pool", "PoolError: An error occurred while filling the pool"
    link = "\nThe above exception was the direct cause of the following exception:\n"
    assert cause_of(traceback(first, "fill"), link, traceback(wrapper)) == ("code-error", first)


@pytest.mark.parametrize("own", ["pools.PoolInvalid: the pool is odd", "StopIteration"])
def test_the_exception_of_a_ray_worker_is_found_whatever_its_name(own):
    wrapper = traceback("ray.exceptions.RayTaskError(Odd): ray::Pool.fill() (pid=7, ip=10.0.0.2)")
    assert cause_of(wrapper, '  File "/app/pool.py", line 3, in fill', "    f()", own) == ("code-error", own)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("ERROR - sweep - Model 2 failed, skipping it.", "dependency"),
        ("ERROR - sweep - Model 2 failed: moving on", "dependency"),
        ("WARNING - sweep - The plug-in failed to load, skipping it.", "none"),
    ],
)
def test_work_on_other_items_does_not_make_up_for_one_that_was_dropped(report, expected):
    missing = traceback("ModuleNotFoundError: No module named 'pool'", "sweep")
    work = [f"step {number} loss 0.5" for number in range(1200)]
    assert cause_of(f"2026-03-09 04:27:44 {report}", missing, *work)[0] == expected


PORT_TAKEN = "OSError: [Errno 98] Address already in use"
DISK_FULL = "cp: error writing 'cache': No space left on device"


@pytest.mark.parametrize("excuse", [PORT_TAKEN, DISK_FULL])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_machine_that_the_job_got_far_past_excuses_nothing(excuse, fault):
    kind, message, written = FAULTS[fault]
    assert cause_of(excuse, *FILLER, written(message)) == (kind, message)


@pytest.mark.parametrize(
    ("kind", "excuse", "consequence"),
    [
        ("port-in-use", PORT_TAKEN, "RuntimeError: the server did not answer"),
        ("disk", DISK_FULL, "RuntimeError: unexpected EOF in the weights"),
    ],
)
def test_a_fault_of_the_machine_explains_what_it_sets_off_much_later(kind, excuse, consequence):
    assert cause_of(excuse, *FILLER, traceback(consequence)) == (kind, excuse)


def test_a_port_in_use_explains_no_fault_of_the_software_whatever_its_wording():
    refused = "serve.py: error: unrecognized arguments: --port 1"
    assert cause_of(PORT_TAKEN, *FILLER, refused) == ("bad-config", refused)


def test_an_error_that_the_job_got_past_does_not_hide_its_last_words():
    assert cause_of("run.sh: line 3: module: command not found", *FILLER, "❌ No pool is left")[0] != "none"


@pytest.mark.parametrize("margin", ["", "17:13:49 ", "17:13:49 | ", "2026-03-09 17:13:49 - "])
@pytest.mark.parametrize("line", ["Command failed with code 2", "ValueError: the pool is odd"])
def test_a_clock_before_a_line_changes_nothing(margin, line):
    assert cause_of(margin + line) == ("code-error", line)


@pytest.mark.parametrize("excuse", [PORT_TAKEN, DISK_FULL])
def test_a_fault_of_the_machine_far_behind_does_not_excuse_a_failed_step_with_a_reason(excuse):
    missing = "ModuleNotFoundError: No module named 'pool'"
    assert cause_of(excuse, *FILLER, traceback(missing), "Exit code: 1") == ("dependency", missing)


def test_a_full_disk_far_behind_does_not_hide_a_script_s_own_error():
    assert cause_of(DISK_FULL, *FILLER, "ERROR: the pool is odd") == ("code-error", "ERROR: the pool is odd")
