# Kinds for a cause that no rule with phrases knew, from its wording or from where it was raised.
# Words that name a subject come first, then places, then wording that only suggests a kind.
version: 1
rules:
  - id: failed-check
    kind: test-assertion
    pattern: '^\W*(?-i:FAIL(ED)?\b|not ok)|^(?![\w.]+(Error|Exception):)(?=.*\bexpected\b).*\b(got|found|was)\b|^\W*(?-i:MISMATCH)\b|^AssertionError: CI check|allclose.* failed|\b(incorrect|wrong) (results?|values)\b'
    unless: '\bGPUs\b'
  - id: remote-fetch
    kind: network
    pattern: 'Connect|Timeout|URLError|SSL|IncompleteRead|Protocol|ChunkedEncoding|Consistency check failed'
    frames: 'https_open|huggingface_hub/(file_download|_snapshot_download|hf_api)|torch/hub\.py|pip/_internal/network|datasets/(load|download|utils/file_utils)'
  - id: scheduler-error
    kind: runner
    pattern: '^(srun|sbatch|salloc|slurmstepd\S*): (error|fatal): .*(munge|auth|socket|controller|communicat|connect|prolog|slurmd)'
  - id: another-job
    kind: runner
    pattern: '\b(another|other|previous) (instance|job|run|copy)\b.* (already|still) (running|in progress)|^(?!\S*\w(Error|Exception):).*(\bdocker daemon\b|(access|reach|connect to) docker\b(?! hub)|\block ?file (already )?exists|(acquire|obtain|get) (the )?lock\b|received SIG(INT|HUP))'
  - id: no-image
    kind: image
    pattern: '^(?!\S*\w(Error|Exception):).*\b((could not|cannot|unable to|failed to) ((find|obtain)\b.{0,40}\bimages?|pull\b.*(image|\w:\w)\w*|(start|create) (the |docker )*container)|(no|missing) (\S+ ){0,3}images?|(docker |image )pull failed|(images?( \S+)?|(?<=\s)[\w.-]+/[\w.-]+:[a-z][\w.-]+( -|:)?) (is |are |was )?(missing|unavailable|not (found|available)))\b'
    unless: '\.(png|jpe?g)|image (file|token|url|data|input|processor)|plot|prompt|request|response|generat|kernel'
  - id: gpu-still-busy
    kind: gpu-busy
    pattern: '^(?!\S*\w(Error|Exception):).*\b(GPUs?|GPU memory|VRAM) (is |are )?(still )?(busy|in use|occupied|(not|to (be|become)) (idle|free))\b'
  - id: no-gpu-listed
    kind: gpu-hardware
    pattern: '\bno [GT]PUs? (memory values |devices? |was |were )?(found|detected)'
  - id: short-of-disk
    kind: disk
    pattern: '(insufficient|not enough|low|out of) (free )?disk space|\[Errno (28|122)\]'
  - id: no-model
    kind: model-load
    pattern: '\b(model|tokenizer|checkpoint) (path|dir\w*|folder|files?)\b.*\b(not (be )?found|does not exist|missing)'
  - id: any-download
    kind: network
    pattern: '(fail\w*|unable) to download|error downloading|\b(hub|registry|github)\b.*\b(HTTP|status)\W+(429|50[234])\b'
    unless: '\b40[134]\b|not found|offline|image|media|video|audio'
  - id: job-refused
    kind: bad-config
    pattern: '^(sbatch|salloc): (error|fatal): '
  - id: unfit-package
    kind: dependency
    pattern: '(pip3?|apt(-get)?|conda) install|locate a modulefile|module\(s\) are unknown|\b(please|to|try|must) (re|up|down)?(install|grade)(ing)?\b|\binstall (it|the|with)\b|not installed|be installed|outdated|too old|installed with version|version mismatch|(requires?|required|needs?|expected)\b.*(version\D{0,12}|(torch|triton|cuda|rocm|transformers|python|flashinfer|numpy)\S* ?[>=]= ?)v?\d+\.\d|(requires?|needs?) [\w-]+ ?>= ?\d+\.\d+\.\d|\d\.\d+ (or|and) (higher|newer|later|above)|but found [\w-]+==|incompatible (\S+ ){0,2}versions?|VersionError|version .*(does not match|is (not supported|incompatible))|, but you have \S+ \d|operator \w+::\w+ does not exist|requires the \S+ (library|package)|not (built|compiled) with|Tokenizer\w* has no attribute|(failed|unable) to import|could not import|(find|load) (the )?(shared )?librar|\.so[.\d]*\b.*(not found|cannot|no such)'
    unless: 'capability|SM ?>=|Command .*returned'
  - id: missing-tool
    kind: dependency
    pattern: 'No such file or directory'
    frames: '_execute_child$'
  - id: breaks-on-import
    kind: dependency
    pattern: 'AttributeError|TypeError|RuntimeError|OSError|ValueError|KeyError'
    frames: '(-packages/(?!.*(__main__|launch|server|cli)).* in <module>|ctypes/__init__.*| in (load_library|import_module))(\n.*){0,2}\Z'
    unless: 'exit|died|initialization failed'
  - id: any-collective
    kind: collective
    pattern: '\b[hnrx]ccl\b.*(error|fail)|(error|fail).*\b([hnrx]ccl|gloo|rdma|nixl|mooncake|mori|ucx|infiniband|TCPStore|rendezvous)\b.*(error|fail|time)|fail.*\b(mooncake|nixl|rdma|rendezvous|[hnrx]ccl)\b|operator name is [hn]ccl|Rendezvous\w+Error|ProcessGroup(NCCL|Gloo)\.cpp|\bgloo/|\bibv_\w+|MPI_(Init|ERR)|mismatch between collectives|fail.*\bbootstrap server'
  - id: any-compile
    kind: kernel-build
    pattern: '(fail(ed|ure)|unable) to (compile|link|legalize)|(compilation|compile|jit build) (failed|error|terminated)|\b(compiling|linking) \S+ failed|errors? generated|undeclared identifier|\b(nvcc|hipcc|ptxas|ninja|nvrtc)\b.*(fail|error|not found|required)|(denied|no such file.*): .(\S*/)?(nvcc|hipcc|ptxas)\b'
    unless: 'grammar|regex|schema|template'
  - id: any-device-fault
    kind: gpu-fault
    pattern: 'kernel (launch|task|execution).{0,40}(fail|error)|ai ?core (timeout|error|exception)|vector core|error code( is |:)507\d{3}|vmfault|memory (access )?fault|out.of.bounds memory access|\bsegfault|\bE[EZ]\d{4}\b|(?-i:\b(cuda|hip|cu|aclnn|cublas|hipblas|cudnn)[A-Z]\w+).{0,40} (failed|returned)|(failed with error( code)?|graph failed:) (invalid (argument|configuration|resource)|operation not|too many resources)|(cudnn|cublas|cutlass|hipblaslt).{0,30}(fail|error)|error .*running .*gemm|fail\w* to (launch|run) .*(kernel|gemm)'
  - id: any-device-memory
    kind: gpu-oom
    pattern: '(not enough|insufficient|ran out of|no (free|available)|exceeds? (the )?(available|free)) (\w+ )?(gpu|device|cuda|hip|vram|kv.cache|hbm)\W*(memory|space|blocks)|(?-i:\b(CUDA|HIP|GPU) OOM\b|\bFAIL.*\(OOM\b(?![ -]kill))|memory pool.* too small|free (hbm|vram|(gpu|device) memory) is (below|less)'
  - id: any-host-memory
    kind: host-oom
    pattern: '(not enough|insufficient|out of) (\w+ )?((host|cpu|system|pinned) memory|ram\b)|ObjectStoreFull|unable to mmap|can.t start new thread'
  - id: any-memory              # an engine that does not say which memory means the device's
    kind: gpu-oom
    pattern: '\bout of memory\b|\bOOM\b(?! killer)'
    frames: 'sglang|vllm|torch|megatron|tensorrt_llm'
    unless: '\b(e\.g\.|such as|likely|may be|might)[^.]*\bOOM'
  - id: any-stall
    kind: hang
    pattern: '\b(deadlock(ed)?|hung|is stuck|got stuck|stalled|no progress|unresponsive|((no|not receive( a)?) response|not respond) .{0,40}within)\b'
  - id: hub-declined
    kind: model-load
    pattern: '\b40[134] Client Error.*(/resolve/|/api/models/)|OfflineModeIsEnabled|HFValidationError|outgoing traffic has been disabled'
  - id: source-missing
    kind: dependency
    pattern: 'find remote ref|reference is not a tree|Remote branch .* not found|(failed to|could not) (build|install|resolve) .*(wheel|package|dependenc|requirement|`[\w-]+==)|HTTP error 404 while getting'

  - id: while-compiling
    kind: kernel-build
    frames: '(triton/(compiler|backends/\w+/compiler|runtime/build|language)|utils/cpp_extension|_inductor/(codecache|codegen|compile_fx|lowering|scheduler|async_compile)|flashinfer/jit/|tvm_ffi/cpp/|tilelang/(engine|jit)|cutlass/base_dsl/).*(\n.*){0,3}\Z|in (build_module|compile_lib)$'
    unless: 'Permission|Errno'
  - id: native-abort            # unless a script or a test aborted by itself
    kind: gpu-fault
    pattern: 'Fatal Python error: Aborted'
    frames: '\A(?![\s\S]* in (<module>|main|test\w*)\Z)'
  - id: while-communicating
    kind: collective
    pattern: '^(Runtime|OS)Error|Dist\w*Error'
    frames: '(torch/distributed/(distributed_c10d|rendezvous|elastic/rendezvous/\w+|_symmetric_memory/\w+)|device_communicators/\w+|deep_ep/\w+|mori/.*|(nixl|mooncake)/\w+|\w*transfer_engine)\.py:\d+ in \S+\Z'
    unless: 'tensor|dtype|not been initialized|support'
  - id: unfit-model
    kind: model-load
    pattern: '\b(checkpoints?|safetensors|gguf|state_dict|architectures?|model[ _]type|tiktoken|sentencepiece|(unexpected|missing) (weights?|keys?)|loaded[ _]weight|load(ing)? (the )?(model|tokenizer|weights|processor)|(model|weights?) load(ing)? failed|(quantization|rope)[ _](config|scaling)|rope.type)\b|config\.json|config file .*valid JSON|Can.t load \w+ (processor )?for|KeyError: .*\.(weight|bias|\w*scale\w*|qweight)|\wConfig. object has no attribute(?! .to_)|Tokenizer\w*. object has no attribute|Tokenizer class'
    unless: '(gpu|cuda|device|in this) arch|(?<![\w-])--[a-z]|^.{200,}checkpoint|^((?!checkpoint|load|weight|model).)*\. .*checkpoint|^omegaconf|^FileExistsError'
  - id: bad-setting
    kind: bad-config
    pattern: '(divisible|divide|not (yet |currently )?(supported|compatible|allowed|set|available|enabled)|incompatible|only support|(does|do) not (yet )?support|cannot be|mutually exclusive|must be|requires?|unknown|invalid|unsupported|greater than|larger than|smaller than|exceeds?|does not match|no valid|no longer).*(heads|parallel|\b[tdpe]p([_ ]size|\b)|world.size|block_[nk]|max.model.len|context.length|chat.template|GPUs|backend|quantization|capability|speculative|kv.cache.dtype|parser|batch.size|max_num_tokens|\bSM ?\d)|(heads|parallel|\b[tdpe]p[_ ]size|world.size|partition|max.model.len|context.length|chat.template|GPUs|backend|quantization|capability|speculative|kv.cache.dtype|parser|environment variable|batch.size).*(divisible|divide|not (yet |currently )?(supported|compatible|allowed|set|enabled)|incompatible|only support|not (yet )?support|must be|requires|greater than|larger than|smaller than|exceeds|does not match|no longer|n.t exist)|^(?=.*(\wError:|requir|must|need|not\b|n.t\b|invalid|unknown|support|only|\b(set|use|pass|try)\b|specif|missing|conflict)).*(?<![\w-])--[a-z][\w-]+|Valid options|^AssertionError: \d+ is not divisible by \d+|^ValueError: .*(Invalid \w+_\w+ value|\w_\w+=(True|False)|\bset \w+_\w+|is required (for|when|with))|(enable|set|setting|export|with) `?(?-i:[A-Z]+_[A-Z_]+=)|must be one of|(?-i:\b[A-Z]+_[A-Z_]+\b).* (not|must be) set|^KeyError: .(?-i:[A-Z]+_[A-Z_]+|RANK).$|^(omegaconf|hydra|yaml|argparse)\.|Config(uration)?Error|\bERROR: (unsupported|unknown|invalid) (\w+ )?(type|mode|option|value)\b'
    unless: 'Command .*(returned|died|timed out)|., .--[\w-]+., .|exit(ed)? (with )?code|^(Type|Attribute|Index|Name)Error(?!.* --[a-z])|^KeyError: .(?-i:[a-z])\S*$|\bshape\b|contiguous|DTensor|\baten\b|must be equal to \w+$'
  - id: while-loading-a-model
    kind: model-load
    frames: '(?m) in (\w*load_weights?|\w*weight_loader\w*|process_weights_after_loading|_?from_pretrained|_?load_state_dict\w*|get_(tokenizer|config|processor|quant_config|model_architecture)|load_\w+_weight|\w+_weights_iterator|_?load_(\w+_)?checkpoint|load_lora\w*)$|torch/serialization\.py:\d+ in _?load|safetensors/|tokenizer\.py:\d+ in __init__|dist_checkpointing/.* in \w*load'
    unless: '^NameError|^UnboundLocalError'
  - id: while-reading-settings
    kind: bad-config
    pattern: '^(Value|Assertion|NotImplemented|Runtime|FileNotFound)Error|^Exception|ValidationError|JSONDecodeError'
    frames: '(((\b|_)(args|arg_utils|arguments|config|settings|envs|environ|argparser?)|/(config|arg_groups|hparams|platforms)/\w+)\.py:\d+ in \S+| in \w*(valid|check|verify|parse|resolve|handle)\w*_(args|arguments|config|settings|options|backend|environment|compatibility|quantization|support)\w*)\Z'
    unless: 'not (been )?(set yet|initiali[sz]ed)'
  - id: refused-at-set-up
    kind: bad-config
    pattern: '^(Value|Assertion|NotImplemented|Runtime)Error: .*(support|compatible|requir|needs?\b|\bonly\b|\bmust\b|should|cannot|can.t|divisible|multiple of|unknown|invalid|not (a )?valid|not (found|allowed|enabled|available)|exclusive)|^NotImplementedError: '
    frames: ' in (__(post_)?init__|_?(init|initialize|create|setup|configure|select|resolve|build)(?!_forward|\w*metadata)(_\w+)?|\w*get_\w*(backend|class|cls|method|impl|platform)\w*)\Z'
    unless: '\b(shape|tensors?|contiguous|stride|is None|re-initialize|not implemented for)\b'
  - id: while-building-a-model
    kind: model-load
    pattern: '^(Key|Attribute|Value|Assertion|Type|NotImplemented)Error'
    frames: ' in (_?initialize_model|load_model)\n(.*\n)*.*(/models/|quantization/|rotary_embedding).* in \S+\Z'
  - id: no-settings-file
    kind: bad-config
    pattern: '^FileNotFoundError: .*\.(ya?ml|toml).$'
  - id: refused-combination
    kind: bad-config
    pattern: '^(Value|Assertion|NotImplemented|Runtime)Error: .*((not (yet |currently )?(supported|compatible|allowed)|unsupported|incompatible|cannot be (used|enabled|combined)|only (supported|valid|available|works)) (together )?(with|when|for|on|in|by)\b|exclusive|find a kernel that can|at most \d+ \S+ may be|at the same time|cannot (specify|set|use|enable) both|(please|try to|consider) (set|specify|enabl|disabl|pass|choos|lower|reduc|increas|decreas|rais)|(must|ha(s|ve) to|should) be divisible|((max|num)_\w+|\w_size) \(\d+\) (exceeds|must|is (greater|larger|smaller)))'
    unless: '\b(shapes?|tensors?|contiguous|stride|operand|view size|operation)\b|Ellipsis'
  - id: refused-value           # outside the hot path, a value that is unknown or unsupported came from the user
    kind: bad-config
    pattern: '^(Value|NotImplemented)Error: .*(\b(un|not (yet |currently )?|only )support|\b(unknown|unrecognized|invalid|not a valid|is required|requires|one of|choose from)\b|must (be )?(set|provide|specif|enable|disable|positive|at least|between))|^AssertionError: .*\b(un|not )supported'
    frames: '\A(?![\s\S]* in _?(forward|apply|__call__|run_batch|prepare|sample)\w*\Z)(?![\s\S]*/(torch|jax|numpy|aiter|triton|flashinfer|json)/.*\Z)'
    unless: '\b(shapes?|tensors?|contiguous|stride|operand|literal|format specifier|index|DTensor|kernel name)\b'
