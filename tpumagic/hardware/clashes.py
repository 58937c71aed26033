"""Combinations of installed versions that are known to go wrong."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Release = tuple[int, ...]


@dataclass(frozen=True)
class Clash:
    packages: tuple[str, ...]
    applies: Callable[..., bool]  # given the release of each of `packages`
    problem: str
    runtimes: tuple[str, ...] = ()  # those whose set-up it can break
    needs_chips: bool = True
    kills_kernel: bool = False

    def describe(self, versions: Mapping[str, str]) -> str:
        return " with ".join(f"{package} {versions[package]}" for package in self.packages) + f": {self.problem}"


_ONE_TENSORFLOW = "both install the same files. Uninstall both, then install the one that you want."

CLASHES = (
    Clash(
        ("torch", "torch_xla"),
        lambda torch, xla: torch[:2] != xla[:2],
        "torch_xla works only with the torch of its own minor version. Install a matching pair.",
        runtimes=("torch",),
        needs_chips=False,
    ),
    Clash(
        ("jax", "jaxlib"),
        lambda jax, jaxlib: jaxlib[:3] > jax[:3],
        "JAX refuses a jaxlib that is newer than itself. Install the same version of both.",
        runtimes=("jax",),
        needs_chips=False,
    ),
    Clash(
        ("torch_xla", "libtpu"),
        lambda xla, libtpu: xla[:2] == (2, 8) and libtpu >= (0, 0, 23),
        "this libtpu is too new for torch_xla, as happens after upgrading jax[tpu]. Install libtpu==0.0.17.",
        runtimes=("torch",),
    ),
    Clash(
        ("tensorflow-tpu", "libtpu"),
        lambda tensorflow, libtpu: tensorflow[:2] == (2, 20) and libtpu >= (0, 0, 53),
        "importing TensorFlow, as Keras also does, aborts the kernel. Install libtpu==0.0.17.",
        runtimes=("tensorflow",),
        kills_kernel=True,
    ),
    Clash(("tensorflow-tpu", "tensorflow"), lambda *_: True, _ONE_TENSORFLOW, runtimes=("tensorflow",)),
    Clash(("tensorflow-tpu", "tensorflow-cpu"), lambda *_: True, _ONE_TENSORFLOW, runtimes=("tensorflow",)),
    Clash(
        ("libtpu", "python"),
        lambda libtpu, python: libtpu[:3] <= (0, 0, 20) and python >= (3, 12),
        "training is not affected, but importing libtpu.sdk crashes the kernel. Do not import it.",
    ),
    Clash(
        ("jax", "libtpu"),
        lambda jax, libtpu: jax[:3] == (0, 7, 2) and libtpu < (0, 0, 23),
        "training is not affected, but compiling for a jax.experimental.topologies device crashes the kernel. "
        "Use %tpu_fit for that.",
    ),
    *(
        Clash(
            (tensorflow, "torch_xla"),
            lambda *_: True,
            "importing torch_xla after tensorflow or keras crashes the kernel. Import torch_xla first.",
            needs_chips=False,
        )
        for tensorflow in ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
    ),
)


def find_clashes(versions: Mapping[str, str], *, has_chips: bool) -> list[Clash]:
    return [
        clash
        for clash in CLASHES
        if (has_chips or not clash.needs_chips)
        and all(package in versions for package in clash.packages)
        and clash.applies(*(_release(versions[package]) for package in clash.packages))
    ]


def _release(version: str) -> Release:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("+")[0]))
