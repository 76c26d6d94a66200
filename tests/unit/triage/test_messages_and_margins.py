"""Messages that span lines, unknown prefixes, and lines that only stand near a cause. The logs are invented."""

import pytest

from helpers.triage import cause_of

READY = "INFO:     Application startup complete."
BUSY = "ValueError: Free memory on device is less than desired GPU memory utilization"
NO_TOKENIZER = "Error loading tokenizer: tiny is not a local folder"


def raised(message):
    return f'Traceback (most recent call last):\n  File "/opt/sglang/srt/pool.py", line 3, in run\n    f()\n{message}'


@pytest.mark.parametrize("margin", ["[worker-0] ", "node1: ", "12:01:0{} | ", "<a.b> "])
def test_a_traceback_is_read_behind_any_prefix(margin):
    lines = raised("TypeError: no tensor").split("\n")
    assert cause_of(*(margin.format(n) + line for n, line in enumerate(lines))) == ("code-error", lines[-1])


@pytest.mark.parametrize(
    ("kind", "first", "below"),
    [
        ("gpu-oom", "RuntimeError: the step could not run:", "CUDA out of memory"),
        ("dependency", "ERROR: Failed to load model:", "The processor requires the Pillow library"),
        ("bad-config", "RuntimeError: the step could not run:", "The backend must be one of a, b"),
        (
            "gpu-fault",
            "RuntimeError: The following operation failed in the TorchScript interpreter.",
            "Traceback of TorchScript:\n    y = f(x)\nRuntimeError: out-of-bounds memory access",
        ),
    ],
)
def test_the_rest_of_a_message_gives_its_kind(kind, first, below):
    found = cause_of(first, below)
    assert found in ((kind, first), (kind, below.splitlines()[-1]))


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("gpu-fault", "Search for `cudaErrorIllegalInstruction' in the manual"),
        ("gpu-fault", "RuntimeError: Check failed: (status == cudaSuccess) is false"),
        ("dependency", "RuntimeError: the launch gave cudaErrorNoKernelImageForDevice"),
        ("dependency", "AttributeError: TokenizersBackend has no attribute extras"),
        ("gpu-hardware", "RuntimeError: cudaErrorECCUncorrectable"),
        ("gpu-oom", "ValueError: RESOURCE_EXHAUSTED: RuntimeBufferAllocationFailure"),
        ("runner", "ERROR: failed to solve: Canceled: context canceled"),
        ("bad-config", "error: invalid parameter for argument: -x"),
        ("bad-config", "TypeError: --left requires --right"),
        ("code-error", "ERROR: 5 requests were lost, above --lost-limit"),
        ("hang", "[TRT-LLM] [E] Hang detected after 60 seconds."),
        ("hang", "case 3 rc=124"),
        ("startup-timeout", "ERROR: the server did not get healthy in 600 seconds"),
        ("startup-timeout", "Exception: the server did not start on time"),
        ("code-error", "run.sh: line 4: --pool-size: command not found"),
        ("code-error", "ValueError: Invalid format specifier"),
        ("host-oom", "mpirun noticed that rank 1 exited on signal 9 (Killed)."),
        ("code-error", "run.sh: line 4:  12 Aborted      ./bench"),
        ("code-error", "vector.h:12: Assertion 'n < size()' failed."),
        ("test-assertion", "result=FAIL"),
        ("none", "case 3 rc=0 src=2"),
        ("none", "    Double Bit ECC            : N/A"),
        ("none", "host:1:1 [0] NVSHMEM INFO status 0 cudaErrorInvalidValue 1"),
        ("none", "01:02:03.456 WARNING  CUDA error: the probe is off"),
        ("none", "Fused layers are unavailable (No module named 'fused')."),
    ],
)
def test_one_line(kind, line):
    assert cause_of(line)[0] == kind


def test_the_reason_beats_the_place_of_a_failed_call():
    reason = "CUDA error: out of memory"
    assert cause_of("/src/ggml-cuda.cu:9: CUDA error", reason, "Aborted (core dumped)") == ("gpu-oom", reason)


def test_a_dump_of_state_is_no_cause():
    dump = "ERROR 01-02 03:04:05 [dump.py:7] Dumping the scheduler's output: Output(requests=[])"
    reset = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert cause_of(dump, raised(reset), raised("EngineDeadError: the engine is gone")) == ("code-error", reset)


def test_a_complaint_long_after_a_death_follows_from_it():
    death = "EngineDeadError: the engine is gone"
    later = ["ERROR: results.json is missing", "the replay exited with code 1"]
    assert cause_of(raised(death), *["summary"] * 100, *later) == ("code-error", death)


def test_a_fallback_below_advice_clears_only_its_own_subject():
    assert cause_of(NO_TOKENIZER, "Log in first.", "Falling back to the default tokenizer.")[0] == "none"
    assert cause_of(NO_TOKENIZER, "Log in first.", "Falling back to plain output.")[0] == "model-load"


def test_a_bare_farewell_does_not_undo_an_exception():
    timeout = "TimeoutError: Server failed to start within the timeout period."
    assert cause_of(raised(timeout), "Finished test case a.py") == ("startup-timeout", timeout)


def test_a_retry_wrapper_does_not_outrank_its_time_out():
    timeout = "RuntimeError: Failed to wait for all nodes to be ready"
    chain = "During handling of the above exception, another exception occurred:"
    wrapper = raised("Exception: retry() exceed maximum number of retries.")
    assert cause_of(raised(timeout), chain, wrapper) == ("startup-timeout", timeout)


def test_a_second_launch_that_serves_and_stops_clears_a_busy_gpu():
    first = "EngineCore failed to start.", raised(BUSY)
    assert cause_of(*first, READY, "INFO:     Shutting down")[0] == "none"
    assert cause_of(*first, READY) == ("gpu-busy", BUSY)


def test_an_interrupt_does_not_excuse_asking_for_too_many_gpus():
    warning = "WARNING: The number of required GPUs exceeds the total number of available GPUs"
    assert cause_of(warning, *["idle"] * 100, raised("KeyboardInterrupt")) == ("bad-config", warning)
    assert cause_of(warning, READY)[0] == "none"


def test_finished_training_clears_the_death_of_a_worker():
    assert cause_of("Fatal Python error: Aborted", "'Final validation metrics: None'")[0] == "none"


def test_a_container_that_stops_during_work_is_no_fault_of_the_image():
    stopped = "Error response from daemon: container 4f is not running"
    assert cause_of("3/125 [00:23, 5.6s/it]", stopped) == ("code-error", stopped)
