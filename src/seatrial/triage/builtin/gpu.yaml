# GPUs, their memory, their kernels and the links between them.
version: 1
rules:
  - id: gpu-broken
    role: decisive
    kind: gpu-hardware
    contains: [fallen off the bus, uncorrectable ECC error, uncorrectable NVLink error, ECC_UNCORRECTABLE, ECCUncorrectable, GPU is lost,
      Unable to determine the device handle, uncorrectable hardware error, GPU requires reset, double bit ECC, "Xid "]
    # Xid 13, 31, 43 and 45 are raised by faulty programs.
    pattern: '(?P<signature>fallen off the bus)|uncorrectable|is lost|device handle|requires reset|double bit|Xid( \(\S+\):)? (48|6[234]|74|79|9[245]|119|120|140|149|154)\b'
    unless: '\b0 uncorrectable'
  - id: no-gpu
    kind: gpu-hardware
    contains: [No HIP GPUs are available, No CUDA GPUs are available, no CUDA-capable device, no ROCm-capable device,
      Found no NVIDIA driver, "couldn't communicate with the NVIDIA driver", Failed to initialize NVML, ErrorNoDevice,
      CUDA_ERROR_NO_DEVICE, ROCk module is NOT loaded, Unable to open /dev/kfd, system not yet initialized,
      CUDA driver initialization failed, CUDA unknown error, Driver/library version mismatch, NVMLError_Unknown,
      "amdgpu not found in modules", Fatal error during GPU init, RmInitAdapter failed, Failed to infer device type,
      "No accelerator (", No AMD GPUs, No NVIDIA GPU, "No devices were found", Failed to get device count]
    unless: '^ggml_cuda_init|failed call to cuInit|using (the )?CPU'
  - id: gpu-occupied
    kind: gpu-busy
    contains: [memory capacity is unbalanced, less than desired GPU memory utilization, busy or unavailable, PU is already in use,
      ErrorDevicesUnavailable, GPUs still draining, occupied by other processes, VRAM usage is still, VRAM cleanup failed, Error in memory profiling,
      still not idle, Device or resource busy]
    unless: '^(?!.*/dev/(vfio|kfd|dri|nvidia)).*Device or resource busy'
  - id: no-room-for-cache
    kind: gpu-oom
    contains: [No available memory for the cache blocks, To serve at least one request, Not enough memory. Please,
      that can be stored in KV cache, leave no GPU memory for the KV cache, larger than the available KV cache,
      Not enough GPU memory, insufficient GPU memory]
    advice: The weights leave too little room for the KV cache. Raise the memory fraction or the number of GPUs, or shorten the context.
  - id: negative-cache-size
    role: fallout
    kind: gpu-oom
    in_warnings: true
    contains: ["Available KV cache memory: -"]
  - id: gpu-allocation
    kind: gpu-oom
    contains: [out of memory, OutOfMemory, _OUT_OF_MEMORY, HSA_STATUS_ERROR_OUT_OF_RESOURCES,
      _STATUS_ALLOC_FAILED, ErrorMemoryAllocation, OutOfDeviceMemory, Failed to CUDA calloc, UR_RESULT_ERROR_OUT_OF,
      Device memory allocation of]
    pattern: 'cuda|hip|gpu|[xnt]pu|hbm|mps|torch|hsa_|blas|device|prefill|decode|UR_RESULT|to allocate|Error Code|(?-i:\bFAIL)'
    unless: '^(E\s+)?(AssertionError|assert )|it is possible|^(when|ggml.*pinned memory)\b'
  - id: allocation-refused      # any wording of a refusal, beside a name of a device or of what lives on one
    kind: gpu-oom
    contains: [failed to alloc, unable to alloc, not allocate, "n't allocate", not be allocated, when allocating,
      while allocating, error allocating, alloc failed, allocation fail, not enough memory,
      insufficient memory, insufficient device memory, enough free memory, RESOURCE_EXHAUSTED]
    pattern: '^(?=.*(fail|unable|n.t |error|OOM|insufficient|exhausted)|.*not enough).*(cuda|\bhip|rocm|vulkan|sycl|metal|[gxnt]pu|hbm|vram|device|kv.cache|allocate (\w+ )?(buffer|compute|graph)|AllocationFailure)'
    unless: '^(E\s+)?(AssertionError|assert )|pinned|host|(?<![a-z])CPU|shared mem|ibv_|rdma|NCCL|slurm|srun|\bports?\b|allocate (\d+ )?GPUs|reserving|/dev/'
  - id: wrong-device-number
    kind: bad-config
    contains: [invalid device ordinal, Duplicate GPU detected, Invalid device id, Cannot provide a placement group,
      "error: invalid device:", not enough slots available]
    advice: More GPUs were asked for than are visible. Check the parallel sizes and the *_VISIBLE_DEVICES variables.
  - id: too-few-gpus
    role: suspect
    kind: bad-config
    in_warnings: true
    contains: [required GPUs exceeds the total]
  - id: not-built-for-this-gpu
    kind: dependency
    contains: [no kernel image is available, invalid device function, hipErrorNoBinaryForGpu, unsupported toolchain,
      driver version is insufficient, NVIDIA driver on your system is too old, unsupported display driver,
      forward compatibility was attempted, "Cannot read TensileLibrary", "rocBLAS error: Cannot read",
      not compiled with CUDA enabled, device kernel image is invalid, ErrorNoKernelImage, ErrorUnsupportedPtx,
      ErrorInsufficientDriver, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX]
    advice: The build does not fit this GPU or its driver. Use an image built for them.

  - id: compiler-assertion
    kind: kernel-build
    contains: ["Assertion `"]
    pattern: 'mlir::|llvm::|/triton/|llvm-project'
  - id: compiler-error
    kind: kernel-build
    contains: [": error: ", ": fatal error: ", "nvcc fatal", "ptxas fatal", "ptxas error", "LLVM ERROR"]
    pattern: '\.(cuh?|[ch]pp|cc|[ch]|hip|inl|cxx)(:\d+|\(\d+\))(:\d+)?: (fatal )?error|\.py"?:\d+:\d+\)?: error|^\s*(nvcc|ptxas|LLVM)|(clang|hipcc|gcc|g\+\+|c\+\+|ld\.lld)\S*: (fatal )?error'
  - id: rust-compiler-error
    kind: code-error
    contains: ["error[E"]
    pattern: '^\s*(?-i:error\[E\d+\]): '
  - id: kernel-compile
    kind: kernel-build
    contains: ["out of resource: shared memory", OutOfResources, CompilationError, "PassManager::run failed", PTXASError,
      NVCC compilation failed, CppCompileError, Failed to find C compiler, NVRTC_ERROR,
      "ld: cannot find", "nvcc: not found", Could not find nvcc, Could not find CUDA installation, InductorError,
      CUDA_HOME environment variable is not set, Unsupported gpu architecture, Unsupported target for,
      BackendCompilerFailed, triton.compiler.errors, CMake Error, "undefined reference to"]
  - id: build-failed
    role: fallout
    kind: kernel-build
    contains: [Error building extension, Ninja build failed, "ninja: build stopped", Error compiling objects,
      "failed build jit", "failed jit build", "build [module_", "returned non-zero exit status", "torch._dynamo.exc.", "torch._inductor.exc.",
      Failed building wheel, "× Failed to build", JIT compilation failed, Triton compilation failed]
    unless: '^(?!.*(ninja|gcc|nvcc|hipcc|ptxas|make\b)).*returned non-zero|(start|finish) build'
  - id: build-target-failed
    role: fallout
    kind: kernel-build
    contains: ["FAILED: "]
    pattern: '^(?-i:FAILED): (\[code=\d+\] )?\S+\.(o|so)\b'

  - id: hint-names-a-fault
    role: symptom
    kind: gpu-fault
    contains: ["Search for `"]
    pattern: '^(E\s+)?\s*Search for .(cuda|hip)Error'
  - id: ggml-call-failed
    role: fallout
    kind: gpu-fault
    contains: [": CUDA error", ": ROCm error"]
    pattern: '\.cu:\d+: \w+ error$'
  - id: gpu-memory-fault
    kind: gpu-fault
    contains: [Memory access fault by GPU, illegal memory access, ILLEGAL_ADDRESS, device-side assert triggered,
      unspecified launch failure, misaligned address, an illegal instruction was encountered, HSA_STATUS_ERROR,
      HW Exception by GPU, GPU Hang, "Invalid __global__",
      Device-side assertion, "Invalid access of peer GPU memory"]
    unless: '^(E\s+)?(AssertionError|assert )|^Device-side assertions (are|were)'
  - id: driver-saw-a-fault
    role: fallout
    kind: gpu-fault
    contains: ["page fault (src_id", PROTECTION_FAULT_STATUS, GPU reset begin, amdgpu_job_timedout, "NVRM: Xid",
      MES failed to respon, ErrorDeviceLost, DeviceLostError, "DEVICE_LOST", "qcm fence wait loop timeout", GPU core dump,
      GPU coredump]
    unless: 'dumps? (is |are )?(en|dis)abled'
  - id: kernel-assertion
    kind: gpu-fault
    contains: ["Assertion `", Assertion failed, Assertion error, GGML_ASSERT, "device assertion"]
    pattern: '\.(cuh?|hpp|hip)\b|block: \[|kernel|aiter|cuda|hip|rocm|gemm'
  - id: gpu-call-failed
    kind: gpu-fault
    contains: [CUDA error, CUDART error, HIP error, CUDA driver error, CUDA runtime error, CUBLAS_STATUS_, HIPBLAS_STATUS_, CUDNN_STATUS_,
      "Triton Error [", rocBLAS error, miopenStatus, "cuDNN error", "cutlass error", "ROCm error", CUDA_ERROR_,
      "get_heuristic_kernel", cannot get heuristic kernel, "Error Internal", "fail to call hip", "Cuda failure",
      "HIP failure", hipError, cudaError, "CUDA call failed", "CUDA exception", "== cudaSuccess"]
    pattern: 'error\]? ?[:(\[]|error \d|fail to call|(cuda|hip) (failure|call failed|exception)|Failed: Cuda|(?-i:(hip|cuda)Error(?!NotReady|PeerAccessAlready)[A-Z])|_STATUS_(?!SUCCESS)|miopenStatus(?!Success)|CUDA_ERROR_(?!NOT_READY)|cannot get|Error Internal|failed.*== cudaSuccess'
    unless: 'unhandled ?cuda ?error|^Cuda failure|[NR]CCL WARN|^(E\s+)?(AssertionError|assert )|failed call to cuInit'

  - id: peer-gone
    role: fallout
    kind: collective
    contains: [remote process exited, ncclRemoteError, Connection closed by peer, Connection closed by remote peer,
      collective operation timeout, NCCL operations have failed, NCCL communicator was aborted, DistStoreError,
      DistNetworkError, "gloo/transport", Timed out waiting, client socket has timed out, "DeepEP timeout",
      "DeepEP error", "watchdog got stuck", "store->get", "clients joined", "monitoredBarrier"]
    pattern: '(?P<signature>collective operation timeout|remote process exited|closed by (remote )?peer)|ccl|dist|gloo|socket|deepep|store|joined|barrier'
    unless: 'waiting for engine|^(?!.*(error|fail|time)).*(clients joined|monitoredBarrier)'
  - id: nccl-warning
    role: suspect
    kind: collective
    in_warnings: true
    contains: [NCCL WARN, RCCL WARN]
    pattern: 'fail|error|completion|timed? ?out|abort|no socket|truncated|mismatch|unable'
  - id: nccl-error
    role: fallout
    kind: collective
    contains: [NCCL error, RCCL error, NCCL failure, RCCL failure, ncclSystemError, ncclInternalError,
      ncclUnhandledCudaError, ncclInvalidUsage, DistBackendError, "Gloo connectFullMesh"]
  - id: wrong-collective-result  # nccl-tests and rccl-tests
    kind: collective
    contains: [Out of bounds values]
    pattern: 'FAILED'
  - id: rdma-or-transfer
    kind: collective
    contains: [ibv_post_send, ibv_reg_mr, ibv_create, ibv_modify_qp, KVTransferError, transfer failed, bootstrap failed,
      transport retry counter exceeded, Failed to register memory, NIXL_ERR, "UCX  ERROR", nvshmem, "RDMA ",
      Mooncake Transfer Engine, Failed to send kv chunk, Failed to get kvcache, "Session::", Failed to transfer KV,
      "Failed to connect to segment", "Worker: Process failed for slice", KV transfer]
    pattern: '\bfail(ed|ure)|error\b|exceeded|NIXL_ERR|no (\w+ ){1,2}found'
    unless: 'init failed for transport|ImportError|ModuleNotFound|hf_transfer|\.so\b|metrics|^(Value|Type|Attribute|Assertion)Error'
