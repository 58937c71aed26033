"""Which processes have the TPU open. A chip has one owner at a time."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROCESSES = Path("/proc")
CHIP_NODE = re.compile(r"/dev/(accel|vfio/)\d+")  # /dev/vfio/vfio is not a chip


@dataclass(frozen=True)
class Holder:
    pid: int
    name: str  # of the program only: a command line can hold a secret

    @property
    def is_this_process(self) -> bool:
        return self.pid == os.getpid()

    def __str__(self) -> str:
        return f"this kernel (pid {self.pid})" if self.is_this_process else f"pid {self.pid} ({self.name})"


def chip_holders() -> list[Holder]:
    """Holders among the processes that this user may inspect."""
    holders = []
    for process in PROCESSES.glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or belongs to someone else
            if any(_is_chip(link) for link in (process / "fd").iterdir()):
                holders.append(Holder(int(process.name), (process / "comm").read_text(errors="replace").strip()))
    return sorted(holders, key=lambda holder: holder.pid)


def _is_chip(link: Path) -> bool:
    try:
        return bool(CHIP_NODE.fullmatch(os.readlink(link)))
    except FileNotFoundError:  # closed since the listing
        return False


def libtpu_is_loaded() -> bool:
    """Whether this process has loaded libtpu, which stays loaded even if starting it failed."""
    return b"/libtpu.so" in (PROCESSES / "self" / "maps").read_bytes()
