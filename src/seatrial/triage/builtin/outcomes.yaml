# Time limits, deaths, verdicts and signs of health.
version: 1
rules:
  - id: watchdog
    kind: hang
    contains: [watchdog timeout, "Timeout (0:", "Timeout >", "+++ Timeout +++", "Timeout (>", deadlock detected, Hang detected after]
    pattern: 'watchdog timeout \(|^Timeout \(\d+:|Failed: Timeout|\+ Timeout \+|deadlock|hang detected'
  - id: never-ready
    role: fallout
    kind: startup-timeout
    contains: [failed to start, did not start, not ready, become ready, become healthy, became ready, became healthy,
      waiting for, "to be ready", "start in time", "start on time", startup timeout, startup timed out, "did not come up",
      health check failed, health check timed, failed to become, did not respond, to respond, get healthy]
    pattern: '^(?=.*(start|ready|health|open|come up|respond (with)?in|initial message|waiting for (the )?(\w+ )?server\b(?! to)))(?=.*(server|engine|vllm|sglang|health|service|worker|router|ports|ready))(.*(timed? ?out|within|[io]n time|never became|(did not|failed to) (become|get|wait))|.*(after|start in) [\d.]+ ?(s|m|attempts|retries))'
    unless: '(?<!never )\b(became|is|was) (ready|healthy) after|died|exited|crashed|\.\.\.$|timeout[=:] ?\d|\byet\b|\(max|up to|health check failed(?! after)'
  - id: time-limit
    role: fallout
    kind: hang
    contains: [exceeded the maximum execution time, "TIMEOUT: ", ": TIMEOUT", TimeoutExpired, "Timeout after", timed out,
      time limit, RayChannelTimeoutError, GetTimeoutError, "execution took longer than", "Too long with no output",
      "killed: walltime", TERM_RUNLIMIT]
    pattern: '(?P<signature>DUE TO TIME LIMIT|killed: walltime|TERM_RUNLIMIT|maximum execution time)|action .* timed out|(error|exception|fail|test|step|benchmark|trial|job).*(time(d )?out after|(?-i:TIMED OUT)|exceeded .*time limit)|(?-i:: TIMEOUT)\b(?!=)|RPC call.*timed out|iteration timed out|TIMEOUT: \S+ after|TimeoutExpired|TimeoutError|took longer|no output'
  - id: no-answer
    role: fallout
    kind: hang
    contains: [TimeoutError, ReadTimeout, Read timed out, "couldn't get a response from detokenizer"]
    pattern: '^(E\s+)?[\w.]*Timeout\w*(:|$)|detokenizer'
  - id: death-with-guesses      # Ray lists every signal that might have done it
    role: symptom
    kind: code-error
    contains: [potential root causes, Possible reasons include]
  - id: killed-at-start
    role: fallout
    kind: host-oom
    contains: [OOM killer, died during initialization, "Signal 9 (SIGKILL) received", "terminated with signal SIGKILL",
      "killed by signal: Killed", "exitcode: -9", "Signals.SIGKILL", exited on signal 9]
    pattern: '-9\b|SIGKILL|Killed'
    unless: 'exit code: (?!-9\b)'
    advice: SIGKILL with no other error usually comes from the kernel's OOM killer. Confirm it with dmesg.
  - id: native-crash
    role: fallout
    kind: gpu-fault
    contains: [Segmentation fault, SIGSEGV, Segfault encountered, "Caught signal 11", "Fatal Python error: Bus error",
      "Fatal Python error: Floating", "exit code -11", "exitcode: -11"]
    unless: '^(E\s+)?(AssertionError|assert )'
  - id: illegal-instruction
    role: fallout
    kind: dependency
    contains: [Illegal instruction]
    advice: The build uses instructions that this CPU lacks. Use a build for it.
  - id: node-lost               # a node also goes silent when a process on it exhausts its memory
    role: fallout
    kind: runner
    in_warnings: true
    contains: [has been marked dead]
    pattern: '(?P<signature>marked dead).*heartbeats'
  - id: cancelled
    role: cancel
    kind: runner
    contains: [The operation was canceled, CANCELLED AT, "The run was canceled", "Received cancellation signal",
      "higher priority waiting request", "got signal: 1", "solve: Canceled"]
    pattern: '(?P<signature>cancel+(ed|ation)|higher priority)|SignalException: .* got signal: 1$'
  - id: interrupted
    role: interrupt
    kind: runner
    contains: [KeyboardInterrupt, "got signal: 2"]
    pattern: '^KeyboardInterrupt(: terminated)?$|SignalException: .* got signal: 2$'
    advice: Something sent a signal. If that was because the job hung, the frames show where it waited.
  - id: own-interrupt
    role: harmless
    contains: [KeyboardInterrupt]
    unless: '^(E\s+)?AssertionError'

  - id: native-test-failed
    role: suspect
    kind: test-assertion
    contains: ["[  FAILED  ]", "--- FAIL: ", "***Failed"]

  - id: killed-step
    role: job-failed
    kind: host-oom
    contains: [completed with exit code 137, exited with status 137]
    advice: Exit code 137 is SIGKILL, which usually comes from the kernel's OOM killer. Confirm it with dmesg.
  - id: job-failed
    role: job-failed
    contains: [Process completed with exit code, The command exited with status, failed with exit code, "' failed",
      "user command error", "ERROR: Job failed"]
    pattern: '(completed with exit code|command exited with status|entrypoint command failed with exit code) -?[1-9]|^Job \S+ failed|user command error|ERROR: Job failed'
  - id: job-passed
    role: job-passed
    contains: ["' succeeded", Job succeeded]
    pattern: '^Job( \S+)? succeeded'
  - id: tests-failed
    role: failed
    contains: ["FAILED (", " failed in ", " failed, ", " error in ", " errors in ", "make: ***"]
    pattern: '^FAILED \((err|fail|unex)|^=* ?(\d+ \w+, )*[1-9]\d* (failed|errors?)\b.* in [\d.]+s|^make: \*\*\*'
  - id: tests-passed
    role: passed
    contains: [" passed in ", " passed, ", tests passed, checks passed, "Result: PASSED", exited with code 0, exit code 0]
    pattern: '^=* ?\d+ passed\b.* in [\d.]+s|Result: PASSED|^exited with code 0|completed with exit code 0|^\W*all (\d+ )?(tests|checks) passed'
    unless: '\b[1-9]\d* (failed|errors?)\b'
  - id: work-finished
    role: passed
    contains: ["writing image sha256:", Successfully tagged, Final validation metrics]
  - id: process-crashed
    role: crash
    contains: [Fatal Python error, core dumped, Aborted, Bus error]
    pattern: 'Fatal Python|core dumped|^(.*: line \d+: +\d+ )?(?-i:Aborted|Bus error)($|  )'
    unless: '^(E\s+)?[\w.]+(Error|Exception):'
  - id: child-killed            # SGLang kills its children first, so its orderly end can say this too
    role: kill
    kind: code-error
    contains: ["unexpectedly failed with exitcode=9."]
    advice: A process of the server got SIGKILL. Read the server's log, and dmesg.
  - id: container-exited        # a row of `docker ps -a`, which also lists old containers
    role: kill
    kind: code-error
    contains: [" Exited ("]
    pattern: '(?P<signature>Exited \((?!0\)|143\))\d+\)) (\d+|about a) (second|minute)'
    advice: A container ended before its server was ready. Read its log.
  - id: process-died
    role: symptom
    contains: [sigquit, EngineDeadError, Engine core initialization failed, WorkerProc initialization failed,
      died unexpectedly, unexpectedly failed with, with exit code, Process died, died during, DiedError, RayActorError, ChildFailedError, Engine process failed,
      Background loop has, Background loop is, exited with code,
      core dumped, terminate called, exiting due to, "retry() exceed", Failed to init server, exited unexpectedly,
      terminated unexpectedly, non-zero exit status, ProcessExitedException, ProcessRaisedException, BrokenProcessPool,
      "scheduler is dead", Application startup failed, did not complete successfully, subprocess-exited-with-error,
      "See stack trace", " in ggml_abort ", "(ggml_abort+", "500 Internal Server Error", "RuntimeError: cancelled", "Executor failed",
      ActorUnavailableError, WorkerCrashedError, "process has died",
      "Server process exited", "exited with return code", "exits with return code", metadata-generation-failed,
      MPI_ABORT was invoked]
    unless: 'code(:| =)? 0\b|SIGQUIT handler|^(E\s+)?AssertionError'
  - id: killed-itself           # SGLang ends its own process tree with SIGKILL when a child dies
    role: symptom
    kind: code-error
    contains: [Killed]
    pattern: ': line \d+: +\d+ (?P<signature>Killed) .*sglang'
    advice: SGLang kills itself when one of its processes dies. Read the server's log, and dmesg if that shows nothing.
  - id: killed
    role: symptom
    kind: host-oom
    contains: [Killed]
    pattern: '^Killed$|: line \d+: +\d+ (?P<signature>Killed)'
    advice: SIGKILL with no other error usually comes from the kernel's OOM killer. Confirm it with dmesg.
  - id: start-failed
    role: symptom
    contains: [failed to start, critical error, fatal error, " crashed", " has died", is no longer running, during startup]
    pattern: '\b(server|service|engine|router|worker)\b.* (failed to start|(encountered|hit) (a )?(critical|fatal) error|crashed|has died|is no longer running|(terminated|exited|stopped) during startup)'
    unless: '\b(if|whether|when|in case)\b'
  - id: errors-in-another-log
    role: relayed
    kind: code-error
    in_warnings: true
    contains: [errors detected, error detected, errors found]
    pattern: '^\W*(\[[\w -]+\] |warn\w*: )*(\w+ )?((server|engine|worker) errors? (detected|found)|(errors?) (detected|found) in .*(server|engine|worker))'
    unless: '\b(no|0|checking)( \w+)? errors?|:$'
    advice: The server logged errors, so more time would not help. Run triage on its log.
  - id: nothing-served
    role: symptom
    contains: ["Successful requests:", "Benchmarks completed:", "Runs completed:"]
    pattern: '(requests|completed): +0$'
  - id: peer-unreachable
    role: disconnect
    contains: [ConnectionRefusedError, ConnectionResetError, BrokenPipeError, EOFError, ConnectionError, ConnectError,
      MaxRetryError, RemoteDisconnected, ProtocolError, ChunkedEncodingError,
      ServerDisconnectedError, ClientConnectorError, ClientOSError, ClientPayloadError, IncompleteRead, URLError, TransferEncodingError]
    pattern: '^(E\s+)?[\w.]+(:|$)|(?-i:ERROR): (\w+: )?\w+(Error|Disconnected): |Traceback.*\\n[\w.]+(Error|Disconnected): '
    advice: The other side went away or was never there. Read its log.

  - id: step-error
    role: symptom
    contains: ["##[error]"]

  - id: server-ready
    role: ready
    contains: [fired up and ready, Application startup complete, Uvicorn running on, server is listening on,
      "Server is ready", "listening on http"]
  - id: orderly-stop
    role: stopping
    contains: [SIGTERM received, Gracefully exiting, Shutting down, Finished server process, graceful shutdown,
      shutdown triggered, received signal 15, received SIGTERM]
    pattern: '^(INFO:\s+)?(SIGTERM received|Gracefully exiting|Shutting down( FastAPI HTTP server\.)?$|Finished server)|starting graceful shutdown|: shutdown triggered$|received (signal 15|SIGTERM)\b.*(exiting|shutting down)'
    unless: '\b(error|fatal)\b'
  - id: another-log
    role: quoting
    contains: ["log:", "logs:", "log tail:", "log errors:"]
    pattern: '[ .]logs?( tail| errors)?:$'
  - id: start-up-goes-on        # stages that no rank finishes if another has died
    role: progress
    contains: [Init torch distributed ends, KV Cache is allocated, Memory pool end, cuda graph end]
  - id: work-goes-on
    role: progress
    contains: ['HTTP/1.1" 200', "Decode batch", "Prefill batch", "Avg generation throughput", "Successful requests:",
      "400 Bad Request", "stop processing: n_"]
    unless: '"GET |/(sleep|wake_up)|throughput: 0\.0 |requests: +0'
