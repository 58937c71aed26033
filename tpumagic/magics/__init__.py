"""Registers the magics. Each lives in a module with a `PARSER` and a `run(shell, options)`."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from IPython.core.error import UsageError

from tpumagic.errors import TpumagicError
from tpumagic.magics.options import HelpShown

LINE_MAGICS = ("setup", "status", "report", "compare", "monitor", "fit")


def _line_magic(shell: Any, module: ModuleType) -> Callable[[str], Any]:
    def magic(line: str) -> Any:
        try:
            return module.run(shell, module.PARSER.parse_line(line))
        except HelpShown:
            return None
        except TpumagicError as problem:
            raise UsageError(str(problem)) from None

    magic.__doc__ = module.PARSER.format_help()
    return magic


def register(shell: Any) -> None:
    for name in LINE_MAGICS:
        if find_spec(f"tpumagic.magics.{name}"):
            module = import_module(f"tpumagic.magics.{name}")
            shell.register_magic_function(_line_magic(shell, module), "line", f"tpu_{name}")


def unregister(shell: Any) -> None:
    for name in LINE_MAGICS:
        shell.magics_manager.magics["line"].pop(f"tpu_{name}", None)
