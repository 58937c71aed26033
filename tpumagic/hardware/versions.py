"""Versions of the packages that matter on a TPU host, read from metadata: importing one can kill the kernel."""

import platform
from contextlib import suppress
from importlib import metadata

PACKAGES = (
    "jax",
    "jaxlib",
    "libtpu",
    "libtpu-nightly",
    "keras",
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-tpu",
    "torch",
    "torch_xla",
    "flax",
    "optax",
    "numpy",
    "tpu-info",
    "ipython",
    "ipywidgets",
    "plotly",
    "tpumagic",
)


def package_versions() -> dict[str, str]:
    """Python's version, then that of each of PACKAGES that is installed."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
