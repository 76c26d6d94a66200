# The node, its storage and network, the scheduler and the container runtime.
version: 1
rules:
  - id: oom-killer
    role: decisive
    kind: host-oom
    in_warnings: true
    contains: [out of memory, oom-kill, oom_kill event, OOMKilled, killed due to memory pressure,
      node running low on memory, Exceeded job memory limit, exceeds the memory usage threshold]
    pattern: '(?P<signature>out of memory: kill|cgroup out of memory|oom[-_]kill(er:|:| event)|OOMKilled(?!\W+false)|memory pressure|memory usage threshold|low on memory|job memory limit|task \d+: out of memory)'
    unless: '\b0 Workers \(tasks'
  - id: shared-memory-full
    kind: host-oom
    contains: [insufficient shared memory, "/dev/shm", "unable to write to file </torch_", "unable to allocate shared memory"]
    pattern: 'insufficient shared|no space left|unable to (write|allocate)'
    unless: 'NCCL'
    advice: Give the container more shared memory (--shm-size or --ipc=host).
  - id: host-allocation
    kind: host-oom
    contains: [DefaultCPUAllocator, "std::bad_alloc", Cannot allocate memory, MemoryError, Not enough host memory,
      Killed signal terminated program, "virtual memory exhausted", "memory allocation of", "to allocate CPU", cpu_buffer_type_alloc]
    pattern: 'DefaultCPU|bad_alloc|cannot allocate|(?<![a-z])(_?Array)?MemoryError|host memory|Killed signal|exhausted|allocation of \d+ bytes failed|allocate CPU|cpu_buffer.*failed'
    unless: 'static TLS|ibv_|register memory|NCCL'
  - id: disk-full
    kind: disk
    contains: [No space left on device, Disk quota exceeded, ENOSPC, not enough space on the disk, No usable temporary,
      "enough free space in", "low on resource: ephemeral-storage"]
    pattern: '(?P<signature>no space left|quota exceeded|ENOSPC|enough (free )?space|ephemeral-storage|no usable temporary)'
    unless: 'core ?dump|NCCL|ibv_|inotify|shared memory|file watchers|^(E\s+)?(AssertionError|assert )'
  - id: no-room-to-download     # Hugging Face warns, and then tries anyway
    role: suspect
    kind: disk
    in_warnings: true
    contains: [Not enough free disk space to download]
  - id: storage-fault
    role: suspect
    kind: disk
    contains: [Stale file handle, "[Errno 5] Input/output error", Too many levels of symbolic links, Read-only file system,
      Transport endpoint is not connected, PytorchStreamWriter failed writing]
    unless: 'NCCL|socket|gloo'
    advice: The shared file system failed. Retry, and lock or stage the files that jobs fetch at the same time.
  - id: port-taken
    kind: port-in-use
    contains: [address already in use, EADDRINUSE, "couldn't bind", port is already allocated, already in use,
      is not available in, is used by a process already, "failed to bind"]
    pattern: '(?P<signature>address already in use|EADDRINUSE|couldn.t bind.*socket|already allocated)|port.*(already|is not available)|failed to bind.*port'
    unless: 'container name|cannot assign|permission denied|^(E\s+)?(AssertionError|assert )'

  - id: runner-lost
    kind: runner
    contains: [runner has received a shutdown signal, lost communication with the server, DUE TO NODE FAILURE,
      DUE TO PREEMPTION, Node failure on, DUE TO JOB REQUEUE, agent lost, "was not acquired by Runner",
      "The node was low on resource", "spot instance interruption"]
    pattern: '(?P<signature>shutdown signal|lost communication|node failure|preemption|requeue|agent lost|not acquired|low on resource|interruption)'
  - id: slurm-refused
    kind: runner
    contains: [Task launch for, Unable to allocate resources, Batch job submission failed, Unable to contact slurm,
      Job credential expired, Kill task failed, Unable to confirm allocation, Unable to create step,
      "Socket timed out on send/recv", "Prolog failure", Munge encode failed, Munge decode failed,
      Could not establish a configuration source, "slurm_script: No such file", Zero Bytes were transmitted,
      " launch failed: ", "Slurm temporarily unable", "Nodes required for job are DOWN", "Required node not available",
      "Job step aborted before step completely launched", "Protocol authentication error", "Job allocation failed"]
    unless: 'Task launch for(?!.*fail)|^(?!.*(srun|salloc|sbatch|slurm|application)).* launch failed: |Invalid (partition|account|generic resource|qos)|configuration is not available|More processors requested|already completing'
  - id: slurm-request
    kind: bad-config
    contains: [Invalid partition, Invalid account, Invalid generic resource, Invalid qos,
      node configuration is not available, More processors requested]
  - id: engine-unreachable
    kind: runner
    contains: [permission denied while trying to connect to the docker, Cannot connect to the Docker daemon]
  - id: workspace-not-ours
    kind: runner
    contains: ["EACCES: permission denied"]
    pattern: 'unlink|rmdir|scandir'
    advice: An earlier job left files that belong to root. Remove them, and write outside the workspace.

  - id: image-missing
    kind: image
    contains: [manifest unknown, manifest for, pull access denied, no matching manifest, ErrImagePull, ImagePullBackOff,
      failed to resolve source metadata, failed to resolve reference, failed to pull image, error pulling image,
      invalid reference format, Invalid image reference, "unauthorized: authentication required",
      "requested access to the resource is denied"]
    unless: '^(E\s+)?(AssertionError|assert )|toomanyrequests|429|timeout|no such host|connection re|manifest for(?!.*not found)'
  - id: registry-limit
    kind: network
    contains: [toomanyrequests, pull rate limit]
    advice: Log in to the registry or use a mirror, then retry.
  - id: hub-refused
    kind: model-load
    contains: [GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError, access a gated repo,
      is not a valid model identifier, is not a local folder]
    advice: Check the model's name and revision, and that HF_TOKEN belongs to an account that may read it.
  - id: remote-http-error
    kind: network
    contains: [Too Many Requests, Server Error, "HTTP Error 5", "HTTP Error 429",
      "returned error: 5", "returned error: 429", rate limit exceeded]
    pattern: '\b(429|50[0234])\b.*https?://|HTTP Error (429|50[234])|unable to access|API rate limit'
    unless: '://(localhost|[\d.]+|\[|[\w-]+[:/])|HTTP/1\.[01]"'
  - id: download-failed
    kind: network
    contains: [Temporary failure in name resolution, Could not resolve host, Temporary failure resolving,
      NameResolutionError, no such host, TLS handshake timeout, "couldn't connect to 'http", CERTIFICATE_VERIFY_FAILED,
      CAS service error, "RPC failed; curl", "fetch-pack: unexpected disconnect", "E: Failed to fetch",
      CondaHTTPError, "Client.Timeout exceeded", "dns error", "Failed to download action", "gnutls_handshake() failed",
      "RPC failed; HTTP 5", "Unable to make request: E", before secure TLS connection, "getaddrinfo EAI_AGAIN",
      "unexpected HTTP status: 5", "GnuTLS recv error", "Hash Sum mismatch", "npm ERR! network"]
    unless: '^(E\s+)?(AssertionError|assert )|gloo|c10d'
  - id: remote-connection
    kind: network
    contains: [HTTPSConnectionPool, "Failed to connect to", "dial tcp", "unable to access 'http", Failed to download,
      Failed to fetch, "error sending request for url (https"]
    pattern: 'HTTPSConnectionPool|port 443|:443|https://'
    unless: 'localhost|127\.0\.0\.1|\b40[134]\b|^Starting new'
  - id: no-route
    role: suspect
    kind: network
    contains: [Network is unreachable, Name or service not known, LocalEntryNotFoundError, "urlopen error", "curl: (28)",
      "curl: (18)", "curl: (35)", "curl: (92)", "ssh: connect to host"]
    unless: 'gloo|c10d|NCCL|with 0 bytes received|Connection refused|disk cache and outgoing|offline|urlopen error (?!.*(Errno -|Errno 1[01][01]|ssl))|localhost|127\.0\.0\.1'
  - id: container-summary     # pyxis prints these around the reason
    role: fallout
    kind: image
    contains: ["pyxis: child", "pyxis: failed to import", "pyxis: couldn't start", "pyxis: container start failed",
      "pyxis: failed to create container", "pyxis: printing", spank_pyxis]
    pattern: 'error: '
  - id: container-start
    kind: image
    contains: [Error response from daemon, OCI runtime, "error: pyxis: ", "enroot-", "[ERROR] URL http",
      nvidia-container-cli, failed to register layer, failed to create shim, "Error: crun", "exec format error",
      "Error: initializing source", "while extracting", "FATAL:   ", starting container process, "Error: short-name",
      "Error: copying system image", "Error: creating container", "Error: runc", unresolvable CDI devices,
      "cannot set up namespace", "cannot clone: ", could not select device driver, "Error: statfs", image not known,
      "Error: writing blob", "Error: unable to start container", "File already exists: ", CreateContainerError]
    pattern: 'daemon|OCI runtime \w+ (failed|denied)|^Error: |container process|CDI|newuidmap|cannot clone|device driver|\.sqsh|CreateContainer|pyxis|\benroot-\w+: |\] URL|container-cli.*error|layer|shim|crun|^exec \S+: exec format|initializing source|FATAL:.*(image|container)'
    unless: '(kill|stop).*is not running|removal of container|No such (image|volume)|\[(INFO|WARN)\]'
