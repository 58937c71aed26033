"""%tpu_status: what this machine has, and what is wrong with it."""

from argparse import Namespace
from typing import Any

from tpumagic.magics.options import MagicParser

PARSER = MagicParser(
    "%tpu_status",
    "Show the platform, chips, memory, who holds the TPU, versions and known bad combinations. Starts no runtime.",
    "%tpu_status --markdown",
)
PARSER.add_argument("--markdown", action="store_true", help="print it for a forum post, with nothing private in it")


def run(shell: Any, options: Namespace) -> None:
    from tpumagic.bootstrap import status

    if options.markdown:
        print(status().markdown())
    else:
        status().show()
