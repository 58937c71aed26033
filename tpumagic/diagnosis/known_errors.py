"""Error texts that TPU users meet, with what each means and what to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownError:
    """Matches a text that holds one of `fragments`, one of `beside` if any are given, and none of `unless`."""

    code: str  # a finding code
    meaning: str
    fix: str
    fragments: tuple[str, ...]
    beside: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    needs_uneven_batch: bool = False  # the text is generic: trust it only if the batch does not divide evenly

    def matches(self, text: str) -> bool:
        def holds(fragments: tuple[str, ...]) -> bool:
            return any(fragment in text for fragment in fragments)

        return holds(self.fragments) and (not self.beside or holds(self.beside)) and not holds(self.unless)


_SMALLER_STEP = "Halve the batch size, or use %tpu_setup --precision bf16. %tpu_fit tells what fits before you run."
_LESS_HOST_MEMORY = (
    "Keep less in RAM: drop cache() on large datasets, the validation set too, and use fewer loader workers, "
    "a smaller shuffle buffer or a smaller batch."
)
_EVEN_BATCH = (
    "Make the batch a multiple of REPLICAS (%tpu_setup --batch N defines BATCH_SIZE), and drop the short last one: "
    "batch(BATCH_SIZE, drop_remainder=True) or DataLoader(..., drop_last=True)."
)
_USE_SPAWN = "Restart the kernel, run %tpu_setup torch --spawn, and start the workers with launch(fn)."

_MEMORY = (
    KnownError(
        "out-of-memory",
        "A kernel needed more on-chip scratch memory (vmem) than the TPU has. This is not the main device memory.",
        "Use smaller blocks in the custom kernel, or shrink the operation that the message names.",
        ("Ran out of memory in memory space vmem", "CompileTimeScopedVmemOom"),
    ),
    KnownError(
        "out-of-memory",
        "The step needs more device memory (HBM) than the TPU has. Any padding that it lists matters only where the "
        "expansion is above 1.0x.",
        _SMALLER_STEP + " Dimensions that are multiples of 128 need no padding.",
        ("Extra memory due to padding",),
    ),
    KnownError(
        "out-of-memory",
        "The step needs more device memory (HBM) than the TPU has.",
        _SMALLER_STEP,
        (
            "Ran out of memory in memory space hbm",
            "Ran out of memory on HBM",
            "Exceeded hbm capacity by",
            "CompileTimeHbmOom",
            "would exceed memory (size=",
        ),
    ),
    KnownError(
        "out-of-memory",
        "Device memory is full: arrays that are still alive left no room for a new buffer or program.",
        "Delete device arrays that you no longer need, such as an earlier model or a list of outputs. " + _SMALLER_STEP,
        ("Error allocating device buffer", "Error loading program"),
        beside=("RESOURCE_EXHAUSTED", "ResourceExhausted", "Attempting to", "device buffer"),
    ),
    KnownError(
        "out-of-memory",
        "The host ran out of RAM.",
        _LESS_HOST_MEMORY,
        (
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "by allocator cpu",
            "by allocator mklcpu",
            "std::bad_alloc",
            "Cannot allocate memory",
            "MemoryError",
        ),
        unless=("OutOfMemoryError",),
    ),
    KnownError(
        "out-of-memory",
        "The device ran out of memory.",
        _SMALLER_STEP,
        (
            "CUDA out of memory",
            "CUDA error: out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "MPS backend out of memory",
            "OOM when allocating tensor",
            "Out of memory while trying to allocate",
            "Out of memory allocating",
        ),
    ),
    KnownError(
        "out-of-memory",
        "The device ran out of memory.",
        _SMALLER_STEP,
        ("RESOURCE_EXHAUSTED", "ResourceExhaustedError"),
        # Web services and file systems use the same status.
        unless=("quota", "Quota", "429 ", "ate limit", "larger than max", "Too many open files", "No space left"),
    ),
    KnownError(
        "out-of-memory",
        "The system killed a worker process, which usually means that the host ran out of RAM.",
        _LESS_HOST_MEMORY + " Load large objects once, before the workers fork.",
        ("terminated with signal SIGKILL", "is killed by signal: Killed"),
    ),
)

_BATCHES = (
    KnownError(
        "batch-indivisible",
        "A batch cannot be split evenly over the devices. Often it is the short last batch of an epoch.",
        _EVEN_BATCH,
        ("IndivisibleError", "should evenly divide the shape", "batch_size must be divisible by the number of"),
    ),
    KnownError(
        "batch-indivisible",
        "A batch cannot be split evenly over the devices. Often it is the short last batch of an epoch.",
        _EVEN_BATCH,
        ("times, but the dimension size is", "should be divisible by"),
        beside=("is partitioned", "the global size of its dimension"),
    ),
    KnownError(
        "batch-indivisible",
        "The replicas were given batches of different sizes, so their results cannot be added up.",
        _EVEN_BATCH,
        ("of type AddN must have the same size and shape",),
        needs_uneven_batch=True,
    ),
)

_STARTUP = (
    KnownError(
        "startup-error",
        "PyTorch ran a backward pass before torch_xla was imported, and now has no queue for the XLA device.",
        "Restart the kernel, and run %tpu_setup torch before any training.",
        ("device_ready_queues_.size()",),
    ),
    KnownError(
        "startup-error",
        "Kaggle's preset TPU_PROCESS_ADDRESSES describes one process, so a process per chip cannot start.",
        _USE_SPAWN,
        ("slice_builder_worker_addresses specified",),
    ),
    KnownError(
        "startup-error",
        "The XLA device was used in this kernel before the workers were started, so they cannot have it.",
        _USE_SPAWN + " Use the device only inside fn.",
        ("Do not use the XLA device before calling xmp.spawn", "Cannot replicate if number of devices"),
    ),
    KnownError(
        "startup-error",
        "torch_xla chooses the number of workers itself: nprocs can only be 1 or None.",
        "Leave out nprocs. After %tpu_setup torch --spawn, launch(fn) uses every chip.",
        ("Unsupported nprocs", "The number of devices must be either 1 or"),
    ),
    KnownError(
        "startup-error",
        "This kernel is in SPMD mode, where one process drives all chips, so it cannot start a process per chip.",
        "Call the training function directly. Or: " + _USE_SPAWN,
        ("launch function does not support SPMD",),
    ),
    KnownError(
        "startup-error",
        "A worker that starts afresh cannot find a function that was defined in the notebook.",
        'Fork the workers: pass start_method="fork", or use launch(fn) from %tpu_setup torch --spawn.',
        ("on <module '__main__'",),
        beside=("_mp_fn", "multiprocessing", "BrokenProcessPool"),  # loading a pickle can fail in the same words
    ),
    KnownError(
        "startup-error",
        "Another process holds the TPU, and a chip has one owner at a time.",
        "%tpu_status names the process. Stop that kernel, wait up to 30 s for the chip to be released, "
        "then restart this kernel.",
        (
            "The TPU is already in use by",
            "libtpu.so already in used by another process",
            "libtpu.so is already in use by",
            "Couldn't open iommu group",
        ),
    ),
    KnownError(
        "startup-error",
        "The TPU could not be opened, usually because another process holds it.",
        "%tpu_status names the process. Stop that kernel, wait up to 30 s for the chip to be released, "
        "then restart this kernel.",
        ("open(/dev/accel", "open(/dev/vfio/"),
        beside=("Operation not permitted", "Device or resource busy"),
    ),
    KnownError(
        "startup-error",
        "libtpu cannot use its lock file, which another process holds or left behind.",
        "If %tpu_status shows no holder, delete /tmp/libtpu_lockfile and restart the kernel.",
        ("libtpu multi-process lockfile",),
    ),
    KnownError(
        "startup-error",
        "Two frameworks in this kernel both tried to own the TPU.",
        "Restart the kernel and use one framework on the TPU. tf.data beside JAX is fine after %tpu_setup keras.",
        ("ioctl failed",),
        beside=("TPU", "tpu"),
    ),
    KnownError(
        "startup-error",
        "The installed libtpu does not match the framework, as happens after upgrading one of them.",
        "%tpu_status lists the versions that clash. Install the libtpu that the framework asks for, "
        "then restart the kernel.",
        (
            "Unexpected PJRT_Api size",
            "Unexpected PJRT_Plugin_Attributes_Args size",
            "Mismatched PJRT plugin PJRT API version",
            "ConfigureDistributedTpuOp_DoWork not available in this library",
            "Unknown command line flag 'xla_",
        ),
    ),
    KnownError(
        "startup-error",
        "This build of TensorFlow has no TPU support. Kaggle's TPU image ships tensorflow-cpu.",
        "Restart the kernel and run %tpu_setup keras, which reaches the TPU through JAX and keeps tf.data working.",
        ("No OpKernel was registered to support Op 'ConfigureDistributedTPU'", "No TPU platform found"),
    ),
    KnownError(
        "startup-error",
        "TensorFlow looked for a remote TPU node, and this host names none.",
        "Replace the set-up code with %tpu_setup tensorflow, or with %tpu_setup keras on Kaggle and Colab.",
        ("Please provide a TPU Name to connect to",),
    ),
    KnownError(
        "startup-error",
        "TensorFlow did not find libtpu.",
        "Restart the kernel and import libtpu before tensorflow, as %tpu_setup tensorflow does.",
        ("Failed to open libtpu",),
    ),
    KnownError(
        "startup-error",
        "libtpu found no chip that it can open.",
        "Check with %tpu_status that this machine has a TPU, then restart the kernel. "
        "To rehearse without one, use %tpu_setup --emulate 8.",
        ("No ba16c7433 device found", "No jellyfish device found"),
    ),
    KnownError(
        "startup-error",
        "torch_xla failed to start earlier in this kernel, and cannot start twice.",
        "Fix the first error, then restart the kernel.",
        ("InitializeComputationClient() can only be called once",),
    ),
    KnownError(
        "startup-error",
        "JAX has no TPU support here, so it runs on the CPU.",
        'Install it with %pip install "jax[tpu]", then restart the kernel.',
        ("A Google TPU may be present on this machine", "No GPU/TPU found, falling back to CPU"),
    ),
    KnownError(
        "startup-error",
        "The TPU runtime failed to start. The rest of the message gives its reason.",
        "Check the chips, their holder and the versions with %tpu_status, then restart the kernel.",
        ("Unable to initialize backend 'tpu'", "TPU initialization failed", "TPUs not found in the cluster"),
    ),
    KnownError(
        "startup-error",
        "JAX was used before the hosts of the pod were connected.",
        "Restart the kernel on every host and run %tpu_setup first.",
        ("jax.distributed.initialize() must be called before",),
    ),
    KnownError(
        "startup-error",
        "torch_xla's compilation cache can be set once, before any computation.",
        "Restart the kernel and give --cache DIR to the first %tpu_setup.",
        ("Computation cache has already been initialized",),
    ),
    KnownError(
        "startup-error",
        "Keras's PyTorch backend calls a function that this torch_xla no longer has.",
        "Restart the kernel and run %tpu_setup keras, which uses JAX. Or set KERAS_TORCH_DEVICE before the import.",
        ("has no attribute 'xla_device_count'",),
    ),
    KnownError(
        "startup-error",
        "Kaggle's preset TPU_PROCESS_ADDRESSES=local names no port. It stops libtpu's metrics and breaks spawning.",
        "Restart the kernel and run %tpu_setup first, which removes the variable.",
        ("Could not find SliceBuilder port",),
    ),
)

_RUNNING = (
    KnownError(
        "known-error",
        "transformers looks for Hub kernels whenever a model changes mode, and has none for the XLA device.",
        "Call model.train() before model.to(device), or use an earlier transformers.",
        ("Unsupported device type 'xla'",),
    ),
    KnownError(
        "known-error",
        "The TPU worker died, and this message does not say why. With a large model the usual cause is memory.",
        "Restart the kernel, lower the batch size, and do not cache() the validation set.",
        ("Socket closed",),
        beside=("Unavailable", "UNAVAILABLE", "grpc", "RuntimeError"),
        unless=("WebSocket closed",),
    ),
    KnownError(
        "known-error",
        "The TPU worker died or was restarted, and this message does not say why. Running out of memory can do it.",
        "Restart the kernel, lower the batch size, and do not cache() the validation set.",
        ("Unable to find a context_id matching the specified one",),
    ),
    KnownError(
        "known-error",
        "One worker died or skipped a collective operation that the others were waiting in.",
        "Look for an earlier error from one worker. Every worker must run the same steps: keep xm.save and "
        "reductions out of `if rank == 0` blocks.",
        ("Failed to meet rendezvous",),
    ),
    KnownError(
        "known-error",
        "A worker process died. The cause is earlier in the output; if there is none, it is often host RAM.",
        "Read the first error above. With torch_xla, start workers with launch(fn) from %tpu_setup torch --spawn.",
        ("A process in the process pool was terminated abruptly",),
    ),
    KnownError(
        "known-error",
        "The model was built outside the strategy's scope and compiled inside it.",
        "Build and compile the model in the same `with strategy.scope():` block.",
        (
            "must only be passed a variable created in this tf.distribute.Strategy.scope()",
            "was not created in the distribution strategy scope",
        ),
    ),
    KnownError(
        "known-error",
        "XLA was asked to compile for the host of a TPU machine, probably by code outside the strategy.",
        "Build the model inside `with strategy.scope():`, and call compiled steps through strategy.run.",
        ("could not find registered transfer manager for platform Host",),
    ),
    KnownError(
        "known-error",
        "tf.numpy_function and tf.py_function run Python, which XLA cannot compile.",
        "Move the call into the tf.data pipeline, or write it with TensorFlow operations.",
        ("No registered 'PyFunc' OpKernel for XLA", "No registered 'EagerPyFunc' OpKernel for XLA"),
    ),
    KnownError(
        "known-error",
        "The step uses an operation that XLA cannot compile. The message names it.",
        "Move that operation into the tf.data pipeline; string and image-decoding operations belong there.",
        ("Detected unsupported operations when trying to compile graph",),
    ),
    KnownError(
        "known-error",
        "A remote TPU node cannot read files on this machine.",
        "Put the data and checkpoints in a Cloud Storage bucket, or use a TPU VM, which reads local files.",
        ("File system scheme '[local]' not implemented",),
    ),
    KnownError(
        "known-error",
        "A boolean mask gives a shape that depends on the data, and a compiled function needs fixed shapes.",
        "Keep the shape: jnp.where(mask, x, 0) in place of x[mask].",
        ("Array boolean indices must be concrete",),
    ),
    KnownError(
        "known-error",
        "Python asked for a value, as float() and int() do, while the function was being traced for compilation.",
        "Return the array and convert it outside the jitted function, or make the argument static.",
        ("Abstract tracer value encountered where concrete value is expected",),
    ),
    KnownError(
        "known-error",
        "This function has been removed from torch_xla.",
        "Use torch_xla.runtime.world_size() and torch_xla.runtime.global_ordinal().",
        ("has no attribute 'xrt_world_size'", "xla_model' has no attribute 'get_ordinal'"),
    ),
)

# These are logged, and become errors only when warnings do.
_WARNINGS = (
    KnownError(
        "known-error",
        "XLA_USE_BF16 and XLA_DOWNCAST_BF16 still act: weights and sums lose precision too, which can give NaN.",
        "Unset the variable, restart the kernel and use %tpu_setup torch --precision bf16.",
        ("XLA_USE_BF16 will be deprecated", "XLA_DOWNCAST_BF16 will be deprecated"),
    ),
    KnownError(
        "known-error",
        "An operation has no XLA version, so it runs on the host and the device waits.",
        "Replace the operation that the message names, or move it out of the step.",
        ("Op(s) not lowered:",),
    ),
    KnownError(
        "known-error",
        "The host reads a value from the device during the step, and has to wait for it.",
        "Call .item() or print tensors only every 50 steps or so, after torch_xla.sync().",
        (
            "TransferFromServerTime too frequent",
            "TransferFromDeviceTime too frequent",
            "most likely user code trying to access tensor value before",
        ),
    ),
    KnownError(
        "known-error",
        "One compilation is taking long. This is not recompilation.",
        "Let it finish, and keep the result for next time with %tpu_setup --cache DIR.",
        ("Very slow compile?",),
    ),
    KnownError(
        "known-error",
        "The TPU was initialised a second time, which can lose the variables that were on it.",
        "Initialise once and keep the strategy. %tpu_setup is safe to run again.",
        ("TPU system local has already been initialized",),
    ),
    KnownError(
        "known-error",
        "The host has transparent hugepages turned off. This slows the TPU's start-up and nothing else.",
        "Nothing is needed.",
        ("Transparent hugepages are not enabled",),
    ),
)

# A cause comes before the general message that wraps it.
KNOWN_ERRORS = (*_MEMORY, *_BATCHES, *_STARTUP, *_RUNNING, *_WARNINGS)


def explain(error_text: str) -> KnownError | None:
    """What is known about an error, given as "TypeName: message". Plain substring search keeps it linear in time."""
    return next((known for known in KNOWN_ERRORS if known.matches(error_text)), None)
