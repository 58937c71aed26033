"""Telling optax's objects without importing optax, which need not be installed."""

from typing import Any


def is_from_optax(value: Any) -> bool:
    return type(value).__module__.startswith("optax.")


def is_optimizer(value: Any) -> bool:
    return is_from_optax(value) and hasattr(value, "update") and hasattr(value, "init")
