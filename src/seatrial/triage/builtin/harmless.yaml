# Lines that sound alarming in healthy logs.
version: 1
rules:
  - id: passing-test
    role: progress
    contains: [".py::", "... ok"]
    pattern: '(?-i:::.* (PASSED|XFAIL|SKIPPED)\b|^(\[gw\d+\] \[.*\] )?PASSED \S+::)|\.\.\. ok$'
  - id: tolerated
    role: tolerated
    contains: [ignore import error, ignoring, will ignore, (ignored), error ignored, falling back, fall back to,
      fallback to, will retry, will_retry, retrying, trying again, non-fatal, skipping, skip it,
      proceeding, trying port, trying another, " anyway", continuing with, as expected, expected error, expected failure,
      this warning, "#retracted_reqs", "libibverbs: Warning"]
    unless: '^(E\s+)?[\w.]+(Error|Exception):|unexpected (error|failure)|not as expected|(?-i:\bERROR: ).*\bfailed to (start|become).*skipping'
  - id: settings-dump
    role: harmless
    contains: ["server_args=", "non-default args", "Namespace(", "with config:", " ..........", "HEAD is now at"]
    unless: '^(E\s+)?[\w.]+(Error|Exception):'
  - id: place-of-exception       # pytest ends a report with this, below the exception and its message
    role: harmless
    contains: [".py:"]
    pattern: '^\S+\.py:\d+: \w+$'
  - id: debugging-hint
    role: harmless
    contains: [might be asynchronously reported, to enable device-side assertions, For debugging consider passing,
      "Search for `", "frame #", Exception raised from, Possible solutions]
    pattern: '^(E\s+)?\s*((CUDA|HIP) kernel errors|Compile with|For debugging|Search for|frame #|Exception raised|Possible)'
    unless: 'Error(Illegal|LaunchFail|Assert|Misaligned)'
  - id: start-up-noise
    role: harmless
    contains: [Unable to register cu, amdgpu.ids, "iommu=pt", "Performing Test ", "-- Could NOT find", "-- Looking for",
      NET/Plugin, libnccl-net, librccl-net, "NET/IB : No device found", Could not find TensorRT, "TF-TRT Warning",
      "Could not load dynamic library", NUMA auto balancing, Failed to open libibverbs, "dependency resolver does not",
      "debconf: ", "task/cgroup: unable to add task", "couldn't chdir to",
      computation placer already registered, "Error retrieving safetensors: ", "ERROR inotify_add_watch", send telemetry,
      Fail to load tokenizer config, failed call to cuInit, ibv_exp_query_device, "% full, available space"]
  - id: polling-a-local-server
    role: harmless
    contains: ["curl: (7)", "curl: (52)", "curl: (56)", "curl: (22)", Waiting for]
    pattern: '^curl: .*(127\.0\.0\.1|localhost|0\.0\.0\.0|Empty reply|error: 503)|^\W*(\[.*\] )?waiting for'
  - id: clean-up
    role: harmless
    contains: [No such container, No such object, No such process, Terminate orphan process, "destroy_process_group() was not called",
      leaked semaphore, leaked shared_memory, "KeyError: '/psm_", "KeyError: '/mp-", Event loop is closed,
      No such network, "cannot kill container", "no process found", MessageRouterClosedError, SockClientClosedError]
    unless: 'launch'
  - id: reporting
    role: aside
    contains: [notification, webhook, " to Teams", " to Slack", " alert", " upload", " plot"]
    pattern: '\b(notifications?|webhook|teams|slack|alert|upload\w*|plots?)\b'
    unless: '^(E\s+)?[\w.]+(Error|Exception):|test|(?-i:FAIL)'
  - id: removing-a-container
    role: aside
    contains: [Error response from daemon, Error from server]
    pattern: '(cannot|could not|unable to) (stop|kill|remove|delete)|when deleting'
  - id: cancelled-request
    role: harmless
    contains: [CancelledError, ClientDisconnect, GeneratorExit, "SystemExit", "anyio.WouldBlock",
      "anyio.EndOfStream", "ExceptionGroup: unhandled errors", SkipTest]
    unless: '^(E\s+)?(AssertionError|SystemExit: (?!None)[^\d-])'
  - id: rejected-request
    role: harmless
    contains: ["maximum context length is", "is longer than the model's context length",
      "longer than the maximum model length", "exceeds the model's maximum context", VLLMValidationError,
      "exceeds the available context size"]
    unless: 'BadRequestError|HTTPError|AssertionError|^E\s|max_model_len \('
  - id: soft-watchdog
    role: harmless
    contains: ["soft=True"]
  - id: ray-wrapper             # the worker's own exception follows, unless the log is cut short
    role: symptom
    contains: ["ray.exceptions.RayTaskError"]
    pattern: 'ray::'
