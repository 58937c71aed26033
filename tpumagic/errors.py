"""The error that tpumagic raises on purpose."""

from numbers import Integral


class TpumagicError(Exception):
    """A request that cannot be met. The message names the value and the way out; magics show it without a traceback."""


class InvalidValue(TpumagicError, ValueError):
    """An argument, option or file that cannot be used."""


def whole_number(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise InvalidValue(f"{name} must be a whole number from {lowest} to {highest:,}, got {value!r}.")
    return int(value)
