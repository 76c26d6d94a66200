"""Speed and memory of triage on generated logs, beside a line-by-line search of the same file for a few words.

Times are CPU times, since triage uses one core.

With `--logs`, it scores triage on the real logs that triage_labels.csv names. The labels are model-labelled, and give
each line and each kind that counts as right. It then puts other lines and other logs around each log, and
times triage on the logs joined into one.
triage_public_labels.csv names each log by its git blob, which `git cat-file blob` prints in a clone of its repository.

Usage: python benchmarks/triage.py [MEGABYTES | --logs DIRECTORY [LABELS]]
"""

import csv
import io
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter, defaultdict
from pathlib import Path

CAUSE = "Memory access fault by GPU node-3 (Agent handle: 0x55d0) on address 0x7f12. Reason: Unknown."
TARGET_MB_S = 50
LABELS = Path(__file__).with_name("triage_labels.csv")
WORDS = ["the", "model", "server", "token", "cache", "request", "layer", "batch", "answer", "because", "twelve"]


# Lines that are put before and after a failed log, none of which changes its cause.
SURROUNDINGS = {
    "a closing word": ("", "Done.\n"),
    "a clean-up that succeeds": ("", "Stopping server\nCleanup completed successfully\n"),
    "a long epilogue": ("", "Resource usage: none\n" * 150),
    "a cancellation": ("", "##[error]The operation was canceled.\n"),
    "an earlier server's stop": ("Application startup complete.\nSIGTERM received. Shutting down...\n", ""),
    "a port that was taken earlier": ("OSError: [Errno 98] Address already in use\n" + "Loading the data\n" * 100, ""),
    "an earlier failed download": ("curl: (6) Could not resolve host: example.org\nStarting the job\n", ""),
}


def server(rng):
    stamp = f"2026-03-09T04:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(10**7):07}Z"
    return rng.choice(
        [
            f"{stamp} [2026-03-09 04:27:44 TP{rng.randrange(8)}] Decode batch, #running-req: {rng.randrange(99)}, "
            f"token usage: {rng.random():.2f}, gen throughput (token/s): {rng.random() * 9000:.2f}\n",
            f'{stamp} \x1b[32mINFO\x1b[0m:     127.0.0.1:{rng.randrange(65536)} - "POST /generate HTTP/1.1" 200 OK\n',
            f"{stamp} INFO 03-09 04:27:44 [logger.py:42] Added request cmpl-{rng.getrandbits(128):032x}.\n",
        ]
    )


def prose(rng):
    return " ".join(rng.choices(WORDS, k=16)) + "\n"


def tracebacks(rng):
    frames = "".join(f'  File "/app/layer.py", line {rng.randrange(999)}, in step\n    run()\n' for _ in range(8))
    return f"Traceback (most recent call last):\n{frames}ValueError: bad size {rng.randrange(9999)}\n{server(rng)}"


def distinct_errors(rng):
    return f"ERROR 03-09 04:27:44 [api.py:7] request {rng.getrandbits(128):032x} failed with error: {prose(rng)}"


def test_suites(rng):
    lines = [f"tests/test_api.py::test_{'_'.join(rng.choices(WORDS, k=5))} PASSED [ 40%]\n" for _ in range(200)]
    return f"{''.join(lines)}==== 200 passed in {rng.random():.2f}s ====\n"


def short_lines(rng):
    return f"step {rng.randrange(999)}\n"


def progress_bars(rng):
    return f"Loading shards: {rng.randrange(100)}%|####      | {rng.randrange(163)}/163 [01:08<04:49, 0.46it/s]\r"


def one_line(rng):
    return prose(rng).replace("\n", " error: ")


def write(path, make, megabytes):
    """The cause goes in the middle, where neither the head nor the tail of the log would show it."""
    rng = random.Random(0)
    end = " " if make is one_line else "\n"
    with path.open("w") as file:
        for half in (1, 2):
            while file.tell() < megabytes * 500_000 * half:
                file.write("".join(make(rng) for _ in range(50)))
            file.write(f"{CAUSE}{end}Fatal Python error: Aborted{end}FAILED (errors=1){end}" if half == 1 else "")


def measure(path):
    from seatrial.triage import diagnose

    started = time.process_time()
    cause = diagnose(path)
    seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
    print(json.dumps({"seconds": seconds, "peak": peak, "found": CAUSE in cause.text}))


def plain_search(path):
    alarming = re.compile(rb"error|exception|traceback|fault|out of memory", re.IGNORECASE)
    started = time.process_time()
    with path.open("rb") as file:
        for line in iter(lambda: file.readline(1 << 16), b""):
            alarming.findall(line)
    return time.process_time() - started


def in_new_process(path):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--measure", path]))


def main(megabytes):
    print(f"{'log':<16}{'MB/s':>6}{'x plain search':>16}{'peak MiB':>10}{'at 1/10 size':>14}  cause found")
    met = True
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "job.log"
        for make in (server, prose, tracebacks, distinct_errors, progress_bars, one_line, test_suites, short_lines):
            write(path, make, megabytes / 10)
            small = in_new_process(path)
            write(path, make, megabytes)
            full = in_new_process(path)
            speed, ratio = path.stat().st_size / 1e6 / full["seconds"], plain_search(path) / full["seconds"]
            print(
                f"{make.__name__:<16}{speed:>6.0f}{ratio:>16.1f}{full['peak']:>10.0f}{small['peak']:>14.0f}"
                f"  {'yes' if full['found'] else 'NO'}"
            )
            met &= full["found"] and speed >= TARGET_MB_S
    return 0 if met else 1


def score(directory, labels_file=LABELS):
    from seatrial.core.records.cause import INFRASTRUCTURE_KINDS
    from seatrial.triage import diagnose

    counts, excuses = defaultdict(Counter), {"none", *INFRASTRUCTURE_KINDS}
    with labels_file.open() as file:
        labels = list(csv.DictReader(file))
    for label in labels:
        if not (path := directory / label["file"]).is_file():
            return f"{path} is missing. Give the directory that holds the labelled logs."
        cause, kinds = diagnose(path), label["kinds"].split()
        line, kind = str(cause.line or "") in label["lines"].split(" "), cause.kind in kinds
        excused = cause.kind in excuses and not excuses & set(kinds)
        counts[label["part"]].update(logs=1, right_line=int(line), right_kind=int(kind), excused=int(excused))
        if not (line and kind):
            print(f"{path.name}: {cause.kind} at {cause.line}, labelled {label['kinds']} at {label['lines'][:40]}")
    for part, count in counts.items():
        print(f"{part}: " + ", ".join(f"{name.replace('_', ' ')} {number}" for name, number in count.items()))
    score_surroundings([directory / label["file"] for label in labels])
    for copies in (1, 6):
        megabytes, speed = joined_speed([directory / label["file"] for label in labels] * copies)
        print(f"{copies} x joined: {megabytes:.0f} MB at {speed:.0f} MB/s")
    return 0


def score_surroundings(paths):
    """Count the logs with a real fault that are excused once other lines, or another real log, surround them."""
    from seatrial.core.records.cause import INFRASTRUCTURE_KINDS
    from seatrial.triage import diagnose_source
    from seatrial.triage.reading import LogSource

    def sort_of(text):
        kind = diagnose_source(LogSource("log", io.BytesIO(text))).kind
        return "healthy" if kind == "none" else "infrastructure" if kind in INFRASTRUCTURE_KINDS else "real"

    def report(name, texts):
        excused = sum(sort_of(text) != "real" for text in texts)
        print(f"with {name}: {excused} of {len(logs['real'])} real faults excused")

    logs = defaultdict(list)
    for text in map(text_of, paths):
        logs[sort_of(text)].append(text + b"\n")
    for name, (before, after) in SURROUNDINGS.items():
        report(name, (before.encode() + text + after.encode() for text in logs["real"]))
    for sort in filter(logs.get, ("healthy", "infrastructure")):
        others = random.Random(0).choices(logs[sort], k=len(logs["real"]))
        report(f"an earlier {sort} log", map(bytes.__add__, others, logs["real"]))
        report(f"a later {sort} log", map(bytes.__add__, logs["real"], others))


def text_of(path):
    from seatrial.triage.reading import LogSource

    with path.open("rb") as file:
        return b"".join(LogSource(str(path), file).blocks())


def joined_speed(paths):
    """The size of these logs joined into one, and the median speed of five readings."""
    from seatrial.triage import diagnose

    with tempfile.NamedTemporaryFile() as joined:
        joined.writelines(map(text_of, paths))
        joined.flush()
        seconds = timeit.repeat(lambda: diagnose(Path(joined.name)), "import gc; gc.enable()", time.process_time, 5, 1)
        megabytes = joined.tell() / 1e6
    return megabytes, megabytes / statistics.median(seconds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(Path(sys.argv[2]))
    elif sys.argv[1:2] == ["--logs"]:
        sys.exit(score(*map(Path, sys.argv[2:4])))
    else:
        sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 100))
