import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpumagic.diagnosis.known_errors import KNOWN_ERRORS, explain

MEMORY, BATCH, STARTUP, KNOWN = "out-of-memory", "batch-indivisible", "startup-error", "known-error"
TEXTS = [
    ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.00G of 15.75G hbm.", MEMORY, "HBM"),
    ("RESOURCE_EXHAUSTED: E1000: CompileTimeHbmOom: Ran out of memory on HBM", MEMORY, "HBM"),
    ("RESOURCE_EXHAUSTED: Allocation (size=4294967296) would exceed memory (size=17179869184)", MEMORY, "HBM"),
    ("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem", MEMORY, "scratch"),
    ("ValueError: RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2G", MEMORY, "alive"),
    ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 4294967296 bytes.", MEMORY, "device"),
    ("ResourceExhaustedError: OOM when allocating tensor with shape[9] by allocator mklcpu", MEMORY, "host"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", MEMORY, "host"),
    ("MemoryError: Unable to allocate 74.5 GiB for an array", MEMORY, "host"),
    ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", MEMORY, "device"),
    ("Exception: process 3 terminated with signal SIGKILL", MEMORY, "RAM"),
    ("ValueError: Unsupported device type 'xla'. Supported device types are: cpu, cuda, mps", KNOWN, "kernels"),
    ("UnavailableError: Socket closed", KNOWN, "memory"),
    ("InvalidArgumentError: Unable to find a context_id matching the specified one (7)", KNOWN, "memory"),
    ("IndivisibleError: Sharding implies that array axis 0 is partitioned 8 times", BATCH, "evenly"),
    ("ValueError: the global size of its dimension 0 should be divisible by 8, but it is equal to 52", BATCH, "evenly"),
    ("IndivisibleError: spec=P('model', None) implies that array axis 0 is partitioned 8 times", KNOWN, "weight"),
    ("ValueError: the global size of its dimension 1 should be divisible by 8, but it is equal to 3", KNOWN, "weight"),
    ("Invalid --2a886c8_slice_builder_worker_addresses specified. Expected 8 worker addresses", STARTUP, "Kaggle"),
    ("Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.", STARTUP, "before"),
    ("ValueError: Unsupported nprocs (8). Please use nprocs=1 or None", STARTUP, "nprocs"),
    ("AttributeError: Can't get attribute '_mp_fn' on <module '__main__' (built-in)>", STARTUP, "notebook"),
    ("BrokenProcessPool: A process in the process pool was terminated abruptly", KNOWN, "worker"),
    ("Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process with pid 7", STARTUP, "holds"),
    ("TPU initialization failed: open(/dev/accel0): Operation not permitted", STARTUP, "holds"),
    ("TPU initialization failed: No ba16c7433 device found.", STARTUP, "no chip"),
    ("Unable to initialize backend 'tpu': INTERNAL: something new", STARTUP, "failed to start"),
    ("Unexpected PJRT_Plugin_Attributes_Args size: expected 32, got 24", STARTUP, "libtpu"),
    ("AttributeError: 'builtin_function_or_method' object has no attribute '_tf_api_names'", STARTUP, "NumPy"),
    (
        "TPUs not found in the cluster. No OpKernel was registered to support Op 'ConfigureDistributedTPU'",
        STARTUP,
        "tensorflow-cpu",
    ),
    (
        "Detected unsupported operations when trying to compile graph: No registered 'PyFunc' OpKernel for XLA_CPU_JIT",
        KNOWN,
        "numpy_function",
    ),
]


@pytest.mark.parametrize(("text", "code", "word"), TEXTS)
def test_known_texts(text, code, word):
    known = explain(text)
    assert known.code == code
    assert word in known.meaning
    assert not known.needs_uneven_batch


def test_the_generic_addn_text_is_marked():
    known = explain("InvalidArgumentError: Inputs to operation AddN of type AddN must have the same size and shape")
    assert (known.code, known.needs_uneven_batch) == (BATCH, True)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ZeroDivisionError: division by zero",
        "ClientError: 429 RESOURCE_EXHAUSTED. You exceeded your current quota",
        "ResourceExhaustedError: data.tfrec; Too many open files",
        "ConnectionError: Socket closed",
        "RuntimeError: WebSocket closed",
        "AttributeError: Can't get attribute 'Net' on <module '__main__'>",
        "OSError: ioctl failed",
        "OSError: [Errno 16] Device or resource busy: '.nfs0001'",
        "ValueError: embed_dim should be divisible by num_heads",
        "RuntimeError: Error loading program: no such file",
    ],
)
def test_unrelated_errors_are_left_alone(text):
    assert explain(text) is None


def test_no_entry_is_hidden_by_an_earlier_one():
    for known in KNOWN_ERRORS:
        for fragment in known.fragments:
            assert explain(" ".join([fragment, *known.beside[:1]])) is known


@given(st.sampled_from(TEXTS), st.text("abc \n(.*"), st.text("abc \n(.*"))
def test_surrounding_text_changes_nothing(case, before, after):
    assert explain(before + case[0] + after) is explain(case[0])


def test_a_match_is_found_at_the_end_of_a_huge_text_of_near_misses():
    assert explain("Ran out of memory in " * 200_000 + "UNAVAILABLE: Socket closed").code == KNOWN
