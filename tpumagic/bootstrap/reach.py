"""Why a runtime cannot reach the TPU."""

import os
from collections.abc import Mapping

from tpumagic.bootstrap.runtimes import TITLES, is_installed
from tpumagic.hardware.host import Host

_GET_A_TPU = {
    "Kaggle": "Choose a TPU under Settings > Accelerator. If one is chosen, Kaggle started a CPU machine anyway, "
    "as it does for unverified accounts and pinned environments.",
    "Colab": "Choose one under Runtime > Change runtime type.",
}


def obstacle(runtime: str, host: Host, versions: Mapping[str, str]) -> str | None:
    """The reason, with its way out; None if nothing is known to be in the way."""
    if host.node_address:
        if runtime == "tensorflow":
            return None
        return f"{TITLES[runtime]} cannot use a remote TPU node. Use %tpu_setup tensorflow, or move to a TPU VM."
    if not host.chips:
        return "This machine has no TPU. " + _GET_A_TPU.get(host.platform, "To rehearse for one, use --emulate 8.")
    if runtime == "tensorflow":
        return _tensorflow_obstacle(host, versions)
    if runtime == "torch" and not is_installed("torch_xla"):
        return 'PyTorch needs torch_xla to reach the TPU. Run %pip install "torch_xla[tpu]" and restart the kernel.'
    variable = "JAX_PLATFORMS" if runtime == "jax" else "PJRT_DEVICE"
    if (value := os.environ.get(variable)) and "tpu" not in value.lower():
        return f"{variable}={value!r} rules out the TPU. Unset it and restart the kernel."
    if not (versions.keys() & {"libtpu", "libtpu-nightly"} or os.environ.get("TPU_LIBRARY_PATH")):
        package = "jax" if runtime == "jax" else "torch_xla"
        return f'libtpu is not installed. Run %pip install "{package}[tpu]" and restart the kernel.'
    return None


def _tensorflow_obstacle(host: Host, versions: Mapping[str, str]) -> str | None:
    if "tensorflow-tpu" in versions:
        return None
    build = next((f"{name} {versions[name]}" for name in ("tensorflow-cpu", "tensorflow") if name in versions), None)
    where = "Kaggle's TPU image ships" if host.platform == "Kaggle" else "This machine has"
    return (
        f"{where} {build or 'no tensorflow-tpu'}, {'which' if build else 'so TensorFlow'} cannot reach the TPU. "
        "Use %tpu_setup keras: it runs Keras on the TPU through JAX, and strategy.scope() and tf.data keep working. "
        "If TensorFlow has been imported, restart the kernel first."
    )
