"""Setting a framework up for this host, and describing the host."""

from tpumagic.bootstrap.start import setup
from tpumagic.bootstrap.survey import status

__all__ = ["setup", "status"]
