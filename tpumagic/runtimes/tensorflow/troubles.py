"""What is known to go wrong with TensorFlow."""

from tpumagic.probing.troubles import Clash, KnownError, batch_error, startup_error

_SAME_FILES = "both install the same files. Uninstall both, then install the one that you want."

CLASHES = (
    Clash(
        ("tensorflow-tpu", "libtpu"),
        "importing TensorFlow, as Keras also does, aborts the kernel. Install libtpu==0.0.17.",
        lambda tensorflow, libtpu: tensorflow[:2] == (2, 20) and libtpu >= (0, 0, 53),
        kills_import_of=("tensorflow", "keras"),
    ),
    *(Clash(("tensorflow-tpu", other), _SAME_FILES) for other in ("tensorflow", "tensorflow-cpu")),
)

KNOWN_ERRORS = (
    batch_error(
        "The replicas were given batches of different sizes, so their results cannot be added up.",
        fragments=("of type AddN must have the same size and shape",),
        needs_uneven_batch=True,
    ),
    startup_error(
        "This build of TensorFlow has no TPU support. Kaggle's TPU image ships tensorflow-cpu.",
        "Restart the kernel and run %tpu_setup keras, which reaches the TPU through JAX and keeps tf.data working.",
        ("No OpKernel was registered to support Op 'ConfigureDistributedTPU'", "No TPU platform found"),
    ),
    startup_error(
        "TensorFlow looked for a remote TPU node, and this host names none.",
        "Replace the set-up code with %tpu_setup tensorflow, or with %tpu_setup keras on Kaggle and Colab.",
        ("Please provide a TPU Name to connect to",),
    ),
    startup_error(
        "TensorFlow did not find libtpu.",
        "Restart the kernel and import libtpu before tensorflow, as %tpu_setup tensorflow does.",
        ("Failed to open libtpu",),
    ),
    startup_error(
        "This TensorFlow cannot be imported with NumPy 2.6 or later.",
        'Run %pip install "numpy<2.6" and restart the kernel.',
        ("'builtin_function_or_method' object has no attribute '_tf_api_names'",),
    ),
    KnownError(
        "The model was built outside the strategy's scope and compiled inside it.",
        "Build and compile the model in the same `with strategy.scope():` block.",
        (
            "must only be passed a variable created in this tf.distribute.Strategy.scope()",
            "was not created in the distribution strategy scope",
        ),
    ),
    KnownError(
        "XLA was asked to compile for the host of a TPU machine, probably by code outside the strategy.",
        "Build the model inside `with strategy.scope():`, and call compiled steps through strategy.run.",
        ("could not find registered transfer manager for platform Host",),
    ),
    KnownError(
        "tf.numpy_function and tf.py_function run Python, which XLA cannot compile.",
        "Move the call into the tf.data pipeline, or write it with TensorFlow operations.",
        ("No registered 'PyFunc' OpKernel for XLA", "No registered 'EagerPyFunc' OpKernel for XLA"),
    ),
    KnownError(
        "The step uses an operation that XLA cannot compile. The message names it.",
        "Move that operation into the tf.data pipeline; string and image-decoding operations belong there.",
        ("Detected unsupported operations when trying to compile graph",),
    ),
    KnownError(
        "A remote TPU node cannot read files on this machine.",
        "Put the data and checkpoints in a Cloud Storage bucket, or use a TPU VM, which reads local files.",
        ("File system scheme '[local]' not implemented",),
    ),
    KnownError(
        "The TPU was initialised a second time, which can lose the variables that were on it.",
        "Initialise once and keep the strategy. %tpu_setup is safe to run again.",
        ("TPU system local has already been initialized",),
    ),
)
