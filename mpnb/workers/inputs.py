"""Describes a task's input as the user would write it, in the kernel or in a worker.

The text is short, and is made without running any `repr` of the user's.
"""

from __future__ import annotations

import enum
import itertools
import pathlib
import sys
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

MOST = 200  # The most characters in the text of a call.
_MAX_TEXT, _MAX_PARTS, _MAX_DEPTH = 80, 6, 3
_BRACKETS: dict[type, str] = {tuple: "()", list: "[]", set: "{}", frozenset: "{}"}
# Modules whose types have a quick `repr`.
_QUICK_REPR = ("datetime", "decimal", "fractions", "uuid")


def call_text(prefix: str, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
    """Return a call as text. `prefix` is the function's name and its opening bracket."""
    try:
        return _cut(f"{prefix}{_listed(_arguments(args, kwargs, _MAX_DEPTH), 12)})", MOST)
    except Exception:  # To name an input must never fail its task.
        return f"{prefix}...)"


def value_text(value: object) -> str:
    try:
        return _cut(_text(value, _MAX_DEPTH), _MAX_TEXT)
    except Exception:
        return "..."


def _cut(text: str, most: int) -> str:
    """Shorten text in the middle, since it is the ends that tell two paths or calls apart."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-most // 2 + 1 :]}"


def _listed(parts: Iterable[str], most: int = _MAX_PARTS) -> str:
    shown = list(itertools.islice(parts, most + 1))
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "..."])


def _arguments(args: Iterable[object], kwargs: Mapping[str, object], depth: int) -> Iterable[str]:
    for value in args:
        yield _text(value, depth)
    for name, value in kwargs.items():
        yield f"{name}={_text(value, depth)}"


def _text(value: Any, depth: int) -> str:
    kind = type(value)
    if kind is int:
        return repr(value) if value.bit_length() < 200 else f"<int of {value.bit_length()} bits>"
    if kind in (float, bool, complex, range) or value is None:
        return repr(value)
    if kind in (str, bytes):
        ends = value if len(value) <= 2 * _MAX_TEXT else value[:_MAX_TEXT] + value[-_MAX_TEXT:]
        return _cut(repr(ends), _MAX_TEXT)
    if kind in _BRACKETS and depth:
        opening, closing = tuple(_BRACKETS[kind])
        comma = "," if kind is tuple and len(value) == 1 else ""
        return opening + _listed(_text(part, depth - 1) for part in value) + comma + closing
    if issubclass(kind, dict) and depth:
        pairs = (f"{_text(k, 0)}: {_text(v, depth - 1)}" for k, v in dict.items(value))
        return "{" + _listed(pairs) + "}"
    return _object_text(value, kind, depth)


def _object_text(value: Any, kind: Any, depth: int) -> str:
    name, numpy = kind.__name__, sys.modules.get("numpy")
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return str(value.__name__)
    if issubclass(kind, enum.Enum):
        return f"{name}.{value._name_}"
    if issubclass(kind, pathlib.PurePath):
        return f"Path({_text(str(value), 0)})"
    if kind.__module__ in _QUICK_REPR:
        return _cut(repr(value), _MAX_TEXT)
    if numpy and issubclass(kind, numpy.generic):
        return str(value) if issubclass(kind, numpy.number) else _text(value.item(), 0)
    if numpy and kind is numpy.ndarray and value.size <= _MAX_PARTS and depth:
        return f"array({_text(value.tolist(), depth)})"
    if kind.__module__.partition(".")[0] in ("numpy", "torch", "pandas") and hasattr(kind, "shape"):
        return f"<{name} of shape {tuple(value.shape)}>"
    if depth and (fields := _fields(value, kind)):
        return f"{name}({_listed(_arguments((), fields, depth - 1))})"
    return f"<{name}>"


def _fields(value: Any, kind: Any) -> dict[str, object]:
    """Return an object's first public fields, read past any `__getattribute__` of its own."""
    if issubclass(kind, tuple):
        return dict(zip(getattr(kind, "_fields", ()), value, strict=False))
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        names = getattr(kind, "__dataclass_fields__", ())
        own = {name: object.__getattribute__(value, name) for name in names}
    public = ((k, v) for k, v in own.items() if type(k) is str and not k.startswith("_"))
    return dict(itertools.islice(public, _MAX_PARTS + 1))


def add_note(error: BaseException, text: str) -> None:
    """Add a note to the error once, even if its class refuses new attributes."""
    notes = object.__getattribute__(error, "__dict__").setdefault("__notes__", [])
    if type(notes) is list and text not in notes:
        notes.append(text)
