"""Copies gmpy2's context to workers."""

from __future__ import annotations

from types import ModuleType

from mpnb.state.settings import Entries, Table


def _read(gmpy2: ModuleType) -> dict[str, object]:
    context = gmpy2.get_context()
    parts = {name: getattr(context, name) for name in dir(context) if not name.startswith("_")}
    return {name: part for name, part in parts.items() if isinstance(part, int)}


def _put(gmpy2: ModuleType, name: str, value: object) -> None:
    setattr(gmpy2.get_context(), name, value)


SETTINGS: Table = {"gmpy2 context": Entries("gmpy2", _read, _put)}
