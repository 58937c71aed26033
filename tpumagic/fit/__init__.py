"""Will a step fit on a TPU? Asked of the real TPU compiler, from any machine."""

from tpumagic.fit.check import check_fit

__all__ = ["check_fit"]
