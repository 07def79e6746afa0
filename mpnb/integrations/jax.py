"""Copies jax's options, as the reading thread sees them, to workers."""

from __future__ import annotations

import enum
from types import ModuleType
from typing import Any

from mpnb.state.settings import Entries, Table

_PLAIN = frozenset({bool, int, float, str, type(None)})


def _plain(value: Any) -> object:
    """Replace an enum or a device with built-in values, so that a worker need not import jax."""
    if isinstance(value, enum.Enum):
        return value.value
    return (value.platform, value.id) if hasattr(value, "device_kind") else value


def _read(jax: ModuleType) -> dict[str, object]:
    return {n: v if type(v) in _PLAIN else _plain(v) for n, v in jax.config.values.items()}


def _put(jax: ModuleType, name: str, value: object) -> None:
    if name not in (values := jax.config.values):
        return  # It belongs to a part of jax that no cell imported.
    if isinstance(values[name], enum.Enum):
        value = type(values[name])(value)
    elif name == "jax_default_device" and isinstance(value, tuple):
        platform, number = value
        value = next(device for device in jax.devices(platform) if device.id == number)
    jax.config.update(name, value)


SETTINGS: Table = {"jax options": Entries("jax", _read, _put)}
