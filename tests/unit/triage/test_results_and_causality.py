"""Results that are known by their shape, and the order of causes, consequences and clean-up. The logs are invented."""

import io

import pytest

from seatrial.triage import diagnose_source
from seatrial.triage.reading import LogSource

TIDYING = ["[ci] Posting the summary", "✅ Message sent", "[ci] Releasing the lock"]
FAULT = "Memory access fault by GPU node-1 (Agent handle: 0x1) on address 0x2. Reason: Unknown."
NOT_READY = "ERROR: the server did not become ready within 300 seconds"
KILLED = "serve.sh: line 9:   41 Killed   python3 serve.py"
PULL_FAILED = 'Get "https://registry.example.org/v2/": dial tcp 192.0.2.9:443: i/o timeout'


def raised(message):
    return f'Traceback (most recent call last):\n  File "/ci/client.py", line 3, in <module>\n    main()\n{message}'


def check(kind, *lines):
    """The cause must be of this kind, and end the line that is marked with `>>`."""
    log = "\n".join([*(line.removeprefix(">>") for line in lines), ""])
    cause = diagnose_source(LogSource("log", io.BytesIO(log.encode())))
    marked = next((line[2:].splitlines()[-1].strip() for line in lines if line.startswith(">>")), "")
    assert (cause.kind, cause.text) == (kind, marked)


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("accuracy", "Mean accuracy (0.412) is below the threshold (0.9). Skipping the speed tests."),
        ("accuracy", "[eval] WARNING: gsm8k 61.0% is under the required 85%"),
        ("accuracy", "WARNING: accuracy 0.61 is below the threshold"),
        ("accuracy", "mmlu score 0.55 does not meet the threshold of 0.6"),
        ("accuracy", "accuracy 0.70 < threshold 0.8"),
        ("accuracy", "perplexity 14.2 exceeds the limit 9.0"),
        ("accuracy", "  Best accuracy: 0.66 (required: 0.75)"),
        ("accuracy", "exact match = 66.0%, threshold = 0.75"),
        ("accuracy", "tiny-7b: FAIL (accuracy: 0.31, latency: 4.0 s)"),
        ("accuracy", "- step 4 - accuracy: 0.0000 [FAIL]"),
        ("accuracy", "Accuracy: 0.000"),
        ("accuracy", "Run 2: Accuracy: 0.010"),
        ("accuracy", "[eval] mmlu accuracy too low: 0.52"),
        ("accuracy", "Accuracy 0.52 did not pass the threshold"),
        ("accuracy", "gsm8k: 0.71 (expected >= 0.9)"),
        ("accuracy", "Below threshold: accuracy=0.71"),
        ("accuracy", "accuracy 0.71 missed the 0.9 target"),
        ("performance", "Throughput dropped by 25%"),
        ("code-error", "[smoke] ✗ Chat completion failed"),
        ("code-error", "The server (pid 41) is no longer running"),
        ("code-error", "Successful requests:     0"),
        ("code-error", "ray.exceptions.RayTaskError(KeyError): ray::Actor.step() (pid=41, ip=192.0.2.1)"),
        ("code-error", "A worker died. Among the potential root causes are SIGKILL by OOM killer and SIGSEGV."),
        ("test-assertion", "FAILURE: test_scan"),
        ("kernel-build", "FAILED: [code=1] attention.cuda.o"),
        ("collective", "node-1: Test NCCL failure ring.cu:40 'internal error'"),
        ("gpu-busy", "[ci] ERROR: the GPUs are still busy after 900 s"),
        ("performance", "p99 TTFT 410.5 ms exceeds the budget of 300 ms"),
        ("performance", "Throughput 812.0 tok/s is below the baseline"),
        ("gpu-oom", "tiny-7b: FAIL (out of memory)"),
        ("startup-timeout", "tiny-7b: FAIL (server not ready after 90.0s)"),
        ("hang", "tiny-7b: FAIL (timeout after 600s)"),
        ("hang", "[ci] smoke step failed (exit code: 124)"),
        ("host-oom", "Exit status: 137"),
        ("test-assertion", "[smoke] streaming: FAILED"),
        ("test-assertion", "tests/test_api.py::test_stream FAILED [ 50%]"),
        ("test-assertion", "Total: 3/4 cases passed"),
        ("code-error", "[ci] === Conversion failed (exit code: 2) ==="),
        ("code-error", "[ci] ERROR: the tables are out of phase"),
        ("code-error", "Status: failed"),
        ("code-error", "[smoke] ✗ Streaming test failed"),
        ("model-load", "ERROR: tokenizer directory not found: /models/a"),
        ("image", "[ci] ERROR: unable to find a usable image for today"),
        ("runner", "[ci] ERROR: another job is still running on this node"),
    ],
)
def test_a_result_is_known_by_its_shape(kind, line):
    check(kind, "❌ No earlier results are stored.", "Starting the server", f">>{line}", *TIDYING)


@pytest.mark.parametrize(
    "line",
    [
        "Mean accuracy 0.93 meets the threshold (0.9).",
        "accuracy 0.93 is not below the threshold",
        "accuracy 0.93 exceeds the threshold 0.9",
        "TTFT 120.0 ms is below the limit of 300 ms",
        "Accuracy: 0.750 (required: 0.750)",
        "Accuracy: 75.2% (required: 0.75)",
        "PASS: accuracy 0.74 (threshold: 0.75, tolerance: 0.02)",
        "The job will stop if accuracy is below the threshold",
        "GPU memory use 0.4 is below the threshold",
        "Python 3.10 is below the recommended 3.11",
        "WARNING: latency 9.1 s exceeds the threshold",
        "PASSED: 12, FAILED: 0",
        "12 PASSED, 0 FAILED",
        "Each row shows PASS or FAIL",
        "FAIL_FAST=1 ON_ERROR=FAIL",
        'echo "smoke test FAILED"',
        "Exit code: 0",
        "No accuracy regression detected",
        "gsm8k: 0.95 (expected >= 0.9)",
        "Checking whether the server crashed",
        "# exit code 3 means that the port is taken",
        "Overall: 4/4 models passed",
        "WARN: the notification failed (exit code: 7)",
        "❌ Upload failed: 404",
    ],
)
def test_lines_that_only_resemble_a_failure(line):
    check("none", line, *TIDYING)


def test_a_late_miss_among_many_lines_of_the_same_shape():
    passes = ["Best accuracy: 0.95 (required: 0.75)"] * 40
    check("accuracy", *passes, ">>Best accuracy: 0.15 (required: 0.75)", *passes, *["loading"] * 20_000)


def test_one_try_counts_until_its_job_passes():
    tries = ["Try 1: FAIL (accuracy: 0.70)", "Try 2: PASS (accuracy: 0.81)"]
    check("none", *tries, "tiny-7b: PASS")
    check("accuracy", f">>{tries[0]}", tries[1], "tiny-7b: FAIL", "tiny-9b: PASS")


def test_an_assertion_says_more_than_the_result_printed_before_it():
    check("accuracy", "accuracy 0.70 is below the threshold", ">>" + raised("AssertionError: accuracy 0.7 < 0.8"))


@pytest.mark.parametrize(
    "later",
    [
        "Failed to write the GPU core dump: No space left on device",
        raised("OSError: [Errno 28] No space left on device"),
        raised("OSError: [Errno 98] Address already in use"),
        "##[error]The runner has received a shutdown signal.",
        "Error response from daemon: container 4f is paused",
        PULL_FAILED,
        NOT_READY,
        KILLED,
        "Watchdog timeout (self.watchdog_timeout=300)",
        "accuracy 0.0 is below the threshold",
    ],
)
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("gpu-fault", FAULT),
        ("gpu-fault", "Fatal Python error: Segmentation fault"),
        ("code-error", "Scheduler hit an exception: " + raised("TypeError: 'int' is no tensor")),
        ("gpu-oom", "tiny-7b: FAIL (out of memory)"),
    ],
)
def test_nothing_after_a_real_fault_replaces_it(kind, fault, later):
    check(kind, f">>{fault}", later, "##[error]Process completed with exit code 1.")


@pytest.mark.parametrize(
    "death",
    [
        "Received sigquit from a child process.",
        "Scheduler hit an exception: Traceback (most recent call last):",
        "FATAL: the pool is inside out",
    ],
)
def test_a_server_that_died_did_not_time_out(death):
    check("code-error", "Waiting for the server", f">>{death}", NOT_READY)


def test_a_death_in_the_quoted_log_explains_a_time_out():
    check("code-error", NOT_READY, "The server's log:", ">>Received sigquit from a child process.")


def test_a_fault_of_the_machine_does_not_cover_other_faults():
    check("gpu-fault", PULL_FAILED, f">>{FAULT}")
    check("gpu-oom", "a: FAIL (server not ready after 90s)", ">>b: FAIL (out of memory)")
    check("code-error", "a: FAIL (server not ready after 90s)", "b: PASS", ">>Server process died", "c: FAIL")
    check("test-assertion", ">>streaming: FAIL", "Error response from daemon: container 4f is paused")


def test_a_fault_of_the_machine_that_explains_everything_keeps_its_kind():
    refused = raised("ConnectionRefusedError: [Errno 111] Connection refused")
    check("port-in-use", ">>" + raised("OSError: [Errno 98] Address already in use"), refused, "smoke: FAIL")
    check("port-in-use", "Exit code: 3", "Output:", ">>cannot listen: address already in use")
    check("gpu-hardware", "smoke: FAIL", "Its log:", ">>" + raised("RuntimeError: No HIP GPUs are available"))
    check("startup-timeout", refused, f">>{NOT_READY}", KILLED, "Result: FAILED")
    check("runner", "##[error]Process completed with exit code 143.", ">>The runner has received a shutdown signal.")
    check("network", f">>{PULL_FAILED}", "ERROR: could not pull the image", *TIDYING)


def test_a_fault_of_the_machine_that_was_overcome_is_no_cause():
    check("none", PULL_FAILED, "Successfully pulled the image", *TIDYING)
    check("code-error", PULL_FAILED, "Successfully pulled the image", ">>Exit code: 3")


def test_a_kill_counts_unless_the_job_sent_it():
    check("none", "[ci] Stopping the server (pid 41)", "waiting", KILLED, *TIDYING)
    check("host-oom", "[ci] Stopping old containers", "Starting the server", f">>{KILLED}", *TIDYING)
    check("code-error", ">>serve.sh: line 9:   41 Killed   python3 -m sglang.launch_server")


def test_a_lost_server_comes_before_what_its_client_makes_of_it():
    lost = raised("http.client.RemoteDisconnected: Remote end closed connection without response")
    check("code-error", f">>{lost}", raised("KeyError: 'text'"), "Mean accuracy 0.0 is below the threshold")


def test_the_first_failed_step_is_the_cause():
    check("accuracy", ">>a: FAIL (accuracy: 0.2)", "b: PASS", "c: FAIL (out of memory)", "Overall: 1/3 passed")
    check("code-error", ">>Server process died", "a: FAIL", "b: PASS", "c: FAIL (out of memory)")


def test_a_crash_is_not_outlived_by_the_other_ranks():
    check("gpu-fault", f">>{FAULT}", *["Decode batch, #running-req: 4"] * 9)


def test_a_message_on_the_line_of_a_progress_bar():
    cause = diagnose_source(LogSource("log", io.BytesIO(f"Graphs:  4%|▍  | 2/52 [00:01<?, ?it/s]{FAULT}".encode())))
    assert cause.text == FAULT


@pytest.mark.parametrize("symptom", [raised("ConnectionRefusedError: [Errno 111]"), "helper exited with code 1"])
def test_a_complaint_is_outlived_along_with_its_symptom(symptom):
    check("none", "the warm-up request failed", symptom, "The server is fired up and ready to roll!")


def test_an_error_in_reporting_a_pass_is_no_failure():
    check("none", "[ci] Smoke test PASSED", "Error: no chart to post", *TIDYING)
    check("code-error", "[ci] Smoke test PASSED", "Starting the export", ">>Error: the tables differ", *TIDYING)


def test_a_shell_error_that_steps_have_survived_is_noise():
    noise = "run.sh: line 8: STARTED: unbound variable"
    check("none", noise, "✓ Streaming passed", noise, *TIDYING)
    check("code-error", "✓ Streaming passed", f">>{noise}", *TIDYING)


def test_a_quoted_crash_says_more_than_its_wrapper():
    wrapper = ["The server hit a fatal error", "Errors found in server.log:"]
    check("gpu-fault", *wrapper, ">>Fatal Python error: Aborted", *TIDYING)


@pytest.mark.parametrize("result", ["test_a.py returned exit code -11", "✗ FAILED: test_a.py (exit code 1)"])
def test_the_next_file_of_a_suite_does_not_clear_a_crash(result):
    check("gpu-fault", f">>{FAULT}", result, "Ran 2 tests in 0.1s", "OK")


def test_errors_that_a_wrapper_saw_are_not_a_time_out():
    warning = "WARNING: server errors detected after 20s, see serve.log"
    check("code-error", warning, warning, ">>a: FAIL (server not ready after 90s)")
    check("gpu-oom", warning, ">>a: FAIL (out of memory)")
    check("none", warning, "Server ready in 31s", "a: PASS")
    check("startup-timeout", "No server errors detected", f">>{NOT_READY}")


def test_an_error_that_a_service_never_got_over():
    error, stop = "ERROR router::pool: could not add a worker: probe failed", "INFO router: starting graceful shutdown"

    def kind(*lines):
        log = "".join(f"2026-01-02 03:04:05 {line}\n" for line in [*lines, "WARN router::pool: queue closed"])
        return diagnose_source(LogSource("log", io.BytesIO(log.encode()))).kind

    assert kind(error, stop) == "code-error"
    assert kind(error, "INFO router::pool: worker 1 is healthy", stop) == "none"
    assert kind(stop, error) == "none"


def test_a_failed_pull_does_not_explain_an_error_in_the_product():
    frames = 'Traceback (most recent call last):\n  File "/opt/sglang/srt/layer.py", line 3, in forward\n    f()\n'
    for excuse in (PULL_FAILED, "Error response from daemon: the name is taken"):
        check("code-error", excuse, f">>{frames}RuntimeError: the ranks disagree", "Exit code: 1")
    check("network", f">>{PULL_FAILED}", f"{frames}RuntimeError: nothing was downloaded", "Exit code: 1")


def test_exit_code_137_yields_to_any_reason():
    check("code-error", ">>ERROR: the pool is inside out", "Exit code: 137")
    check("code-error", ">>Received sigquit from a child process.", "Exit code: 137")


def test_a_log_that_ends_inside_a_traceback():
    check("code-error", ">>Traceback (most recent call last):", '  File "/ci/client.py", line 3, in <module>')


def test_progress_long_after_an_error_still_counts():
    work = ["Decode batch, #running-req: 4"] * 20
    check("none", *work, "ValueError: one bad request", *["loading"] * 20_000, *work, *["loading"] * 20_000)


def test_a_rust_panic_is_told_by_its_message():
    place = "thread 'main' panicked at src/pool.rs:12:9:"
    check("code-error", place, ">>the pool is inside out", raised("RuntimeError: the router did not start"))
    check("port-in-use", place, ">>no exporter: Address already in use (os error 98)")


def test_the_signals_that_ray_guesses_at_hide_no_exception():
    guesses = "(raylet) A worker died. There are some potential root causes. (3) It crashed due to SIGSEGV."
    check("code-error", guesses, f">>{raised('RuntimeError: the pool is inside out')}", *["tidying"] * 100)


def test_a_message_long_before_the_end_is_not_the_cause():
    cancelled = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***"
    check("runner", "No module named 'extras'", *["step 7: loss 0.4"] * 2000, f">>{cancelled}")
    check("dependency", ">>No module named 'extras'", cancelled)


def test_an_engine_that_is_out_of_memory_means_the_device():
    frames = 'Traceback (most recent call last):\n  File "/opt/sglang/srt/pool.py", line 3, in take\n    f()\n'
    check("gpu-oom", f">>{frames}RuntimeError: Out of memory. Try to lower the batch size.")


def test_a_server_that_is_stopped_may_find_its_workers_gone():
    lines = [
        "The output handler failed.",
        "Traceback (most recent call last):",
        '  File "/opt/vllm/vllm/v1/engine.py", line 6, in handle',
        "    outputs = await core.get()",
        "              ^^^^^^^^^^^^^^^^",
        "vllm.EngineDeadError: the core is gone",
    ]
    logged = [f"ERROR 01-02 03:04:05 [engine.py:7] {line}" for line in lines]

    def cause(first):
        return diagnose_source(LogSource("log", io.BytesIO("\n".join([first, *logged, ""]).encode())))

    assert cause("INFO 01-02 03:04:04 [launcher.py:1] [shutdown] API server: shutdown triggered").kind == "none"
    assert cause("Worker 1 died unexpectedly").text == "Worker 1 died unexpectedly"
    assert cause("").text == lines[-1]


def test_a_step_with_a_cross_and_an_exit_code():
    check("host-oom", ">>✖ [rocm] big-model failed (exit 137)")
    check("gpu-fault", ">>/src/ggml-cuda.cu:9: ROCm error", "✖ [rocm] big-model failed (exit 0)")


def test_a_fault_of_the_machine_that_much_work_follows_excuses_nothing():
    limited = "HTTP Error 429 thrown while requesting HEAD https://hub.example.org/config.json"
    check("code-error", limited, *["step 7: loss 0.4"] * 2000, f">>{raised('FileNotFoundError: the results are gone')}")
    check("none", limited, *["step 7: loss 0.4"] * 2000)
    check("network", f">>{limited}")


def test_an_error_anywhere_below_a_loader_of_weights_is_the_models():
    frames = [f'  File "/opt/sglang/srt/layer.py", line 3, in {name}\n    f()' for name in ("weight_loader", "_slice")]
    check("model-load", "Traceback (most recent call last):", *frames, ">>RuntimeError: the slice is too long")


def test_a_model_that_was_not_inspected_yields_to_the_reason():
    wrapped = raised("ValueError: Model architectures ['Tiny'] failed to be inspected.")
    check("dependency", f">>{raised('ImportError: cannot import name Attrs')}", wrapped)
    check("model-load", f">>{wrapped}")


@pytest.mark.parametrize(
    "noise",
    [
        "/opt/vllm/version.py:8: RuntimeWarning: Could not read the commit:\nNo module named 'vllm._version'",
        "[INFO|loader.py:9] 2026-01-02 03:04:05,678 >> /models/tiny does not appear to have a file named head.bin",
        "UCX  ERROR inotify_add_watch(/tmp) failed: No space left on device",
    ],
)
def test_noise_yields_to_the_exception_that_ends_the_log(noise):
    check("code-error", noise, f">>{raised('NotImplementedError')}")


def test_a_hang_up_is_the_runners_and_a_termination_is_not():
    ended = "torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: "
    check("runner", f">>{raised(ended + '1')}")
    check("code-error", f">>{raised(ended + '15')}")


@pytest.mark.parametrize("waiting", ["Waiting for the weights", "step 3: retrying in 5 s"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [("network", PULL_FAILED), ("network", "fetch: Network is unreachable"), ("dependency", "No module named 'pool'")],
)
def test_a_message_that_the_job_stalled_on_is_not_forgotten(kind, message, waiting):
    check(kind, *["step 1: loss 0.9"] * 5, f">>{message}", *[waiting] * 9000)
    check("none", message, *["step 7: loss 0.4"] * 9000, *[waiting] * 9000)


def test_an_interrupt_counts_unless_it_stops_a_server_that_was_ready():
    interrupt = raised("KeyboardInterrupt")
    check("runner", "step 7: loss 0.4", f">>{interrupt}")
    check("runner", "Loading the weights", f">>{interrupt}: terminated")
    check("none", "The server is fired up and ready to roll!", interrupt)
    check("gpu-fault", f">>{FAULT}", interrupt)
    check("test-assertion", ">>streaming: FAIL", interrupt)
