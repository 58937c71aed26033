"""The error that tpumagic raises on purpose."""


class TpumagicError(Exception):
    """A request that cannot be met. The message names the value and the way out; magics show it without a traceback."""


class InvalidValue(TpumagicError, ValueError):
    """An argument, option or file that cannot be used."""
