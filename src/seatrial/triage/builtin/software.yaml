# Packages, models and settings.
version: 1
rules:
  - id: binary-mismatch
    kind: dependency
    contains: [undefined symbol, "version `GLIBC", "version `CXXABI", error while loading shared libraries,
      binary incompatibility, "compiled using NumPy 1", compiled with different CUDA,
      "mismatches the version that was used to compile"]
    pattern: '(?P<signature>undefined symbol: \S+)|.'
    advice: A compiled package was built against other libraries than those installed. Install builds that match.
  - id: unresolvable-packages
    kind: dependency
    contains: [ResolutionImpossible, conflicting dependencies, Could not find a version that satisfies,
      No matching distribution found, No solution found when resolving, Unable to locate package, unmet dependencies,
      is not a supported wheel, "' requires a different Python", "not our ref", Failed to generate package metadata,
      "Cannot uninstall", externally-managed-environment, "can't find Rust compiler", DO NOT MATCH THE HASHES,
      "dpkg: error processing"]

  - id: bad-weights
    kind: model-load
    contains: [SafetensorError, Error while deserializing header, error loading model, failed to open GGUF file,
      invalid magic, PytorchStreamReader failed, "Error(s) in loading state_dict", size mismatch for,
      not initialized from checkpoint, Downcasting not allowed, Cannot find any model weights, "no file named",
      There is no module or parameter named, Attempted to load weight, Weights only load failed, invalid load key,
      "tensor data is not within", "does not appear to have a file named", "not found on ALL allocated nodes"]
  - id: unknown-model
    kind: model-load
    contains: [does not recognize this architecture, "Model architectures", has no SGlang implementation, unknown model architecture,
      Unrecognized model in, Unrecognized configuration class, Unknown quantization method, "Unsupported architecture",
      "trust_remote_code=True", "Can't load tokenizer", "Can't load the configuration", Failed to load the tokenizer,
      Invalid repository ID or local directory, Repo id must, "Unsupported model", "Cannot find the config file",
      "`rope_scaling` must", "did not match any variant of untagged enum", "Incorrect path_or_model_id",
      "No supported config format", "Could not locate the", "Unrecognized processing class"]
    pattern: '^(E\s+|\s*)\S*(error|exception)|error'
    unless: 'failed to be inspected|TypeError'
  - id: loader-gave-up          # the reason, if there is one, is above
    role: fallout
    kind: model-load
    contains: [failed to load model, unable to load model]
    pattern: '^(?![\w.]+(Error|Exception):).*load model\W*(from )?(\S*[/.]\S*)?$'
    unless: 'fit params|(?-i:\bSKIP)'
  - id: model-not-loaded
    role: suspect
    kind: model-load
    contains: [failed to load model, Model path does not exist, Tokenizer path does not exist,
      unable to load model, ".safetensors", ".gguf", config.json, EntryNotFoundError, "model not found"]
    pattern: 'load model|does not exist|No such file|NotFoundError|model not found'
    unless: 'fit params|(?-i:\bSKIP)'
  - id: model-not-inspected     # vLLM logs the reason first
    role: symptom
    kind: model-load
    contains: [failed to be inspected]

  - id: module-not-built-yet    # aiter builds a module when its import fails
    role: fallout
    kind: kernel-build
    contains: ["No module named 'aiter.jit."]
  - id: module-not-run          # python -m
    kind: dependency
    contains: [": No module named", ": Error while finding module"]
    pattern: '(^|[ /])python[\d.]*: '
  - id: missing-module
    role: suspect
    kind: dependency
    contains: [ModuleNotFoundError, ImportError, No module named, PackageNotFoundError, DistributionNotFound,
      VersionConflict, cannot open shared object file, "_OpNamespace", "AttributeError: module ", "error 'module ", "failed: module '",
      "AttributeError: partially initialized module", "is already used by a Transformers config", "Could not import module",
      "NotImplementedError: Could not run '"]
    unless: '^ImportError while|^(?!.*(error|exception|fail)).*(unavailable|not available|disabl)|^(E\s+)?(AssertionError|assert )'
  - id: changed-signature
    role: suspect
    kind: dependency
    contains: [unexpected keyword argument, required positional argument, positional arguments but, positional argument but,
      required keyword-only argument, incompatible function arguments, "argument(s) but received", is missing value for argument,
      "() Expected a value of type", was specified but unrecognised, Mismatched number of arguments, Mismatched type on argument]
    advice: A caller and its callee disagree, as they do when one of two packages is bumped alone. Align their versions.
  - id: flag-run-as-a-command
    role: suspect
    kind: code-error
    contains: [command not found]
    pattern: ': --?\w[^\s:]*: command not found$'
    advice: The line above this flag lacks its final backslash, or has a space or a comment after it.
  - id: missing-program
    role: suspect
    kind: dependency
    contains: [command not found, ": not found"]
    pattern: '(?P<signature>[^\s:]+: (command )?not found)$'
    unless: '^(?!(.*\s)?\S*sh: |\S+: line \d+|\S+: \d+: |\S+: command not found$)'
    advice: Install the program in the image, or correct its name or PATH.
  - id: program-not-launched     # by nohup, timeout, env, srun and the like
    role: suspect
    kind: dependency
    contains: [failed to run command, failed to execute, "execve(): ", "env: "]
    pattern: '(\w: failed to (run command|execute)|execve\(\):|\benv:) (?P<signature>\S+): No such file'
    advice: Install the program in the image, or correct its name or PATH.

  - id: bad-flag
    kind: bad-config
    contains: ["error: unrecognized arguments", "error: argument ", "the following arguments are required",
      "error: ambiguous option", No such option, "error: invalid argument:", "error: invalid parameter", "error: unknown argument",
      "error: unexpected argument", "error while handling argument", "Invalid value for '", "unknown flag:",
      "unrecognized option", "FAILED: usage: ", "Unknown argument: ", "Missing option '", "Error: No such command", "Unknown option"]
    unless: '^(E\s+)?(AssertionError|assert |(Value|Type)Error: argument [^-])|error: argument ''\w+'': '
  - id: invalid-setting
    kind: bad-config
    contains: ["Value error, ", "Assertion failed, ", "Input should be"]
    pattern: '^(E\s+|\s+)(?P<signature>(Value error|Assertion failed|Input should be).*?)( \[type=|$)'
  - id: invalid-settings        # the reason is on a later line
    role: fallout
    kind: bad-config
    contains: [validation error for, validation errors for]
    pattern: 'for \w*(Config|Args|Arguments|Settings)$'
  - id: native-assertion
    kind: code-error
    contains: ["Assertion `", "Assertion '", "Assertion failed: ", GGML_ASSERT, "Check failed: ", "panicked at", "what():", "panic: "]
    pattern: 'Assertion (`|.*. failed)|(?-i:Assertion failed: )|GGML_ASSERT|(?-i:Check failed: )|panicked at (\S+:\d|'')|^\s*what\(\):|^panic: '
    unless: '^(E\s+)?AssertionError|Broken pipe|Connection reset|what\(\):\s*$'
  - id: script-aborted
    kind: code-error
    contains: [syntax error near, unexpected end of file, bad interpreter, unexpected EOF]
    pattern: '^(\S*sh|\S+: line \d+|\S+: \d+): '
  - id: shell-error
    role: suspect
    kind: code-error
    contains: [syntax error, Permission denied, No such file or directory, bad substitution, unbound variable,
      division by 0, can only be used in a function, ambiguous redirect, bad array subscript, readonly variable,
      parameter null or not set, Argument list too long, Is a directory]
    pattern: '^(\S*sh|\S+: line \d+|\S+: \d+|\S*python[\d.]*): '
