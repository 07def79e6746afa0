"""Finds an instance's attributes that only stand for a handle, and mean nothing in another process.

A descriptor or a C pointer is a plain integer, and a flag may say that a handle is open. The value
cannot show that, so the code of the instance's class must.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import os
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from mpnb.namespace import identity

_OPENERS = frozenset({"O_RDONLY", "O_WRONLY", "O_RDWR", "mkstemp", "fileno", "dup", "pipe"})
_LOADERS = frozenset({"CDLL", "WinDLL", "LoadLibrary", "load_library", "cdll", "windll"})
_LOWEST_POINTER = 1 << 16  # No system maps memory below this.
_SET_EVERYTHING = {"__init__", "__getstate__", "__setstate__"}


def _methods(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        for value in identity.class_dict(base).values():
            function = value.fget if type(value) is property else value
            if type(function) is FunctionType:
                yield function


def _globals_of(functions: Iterable[FunctionType]) -> list[Any]:
    return [f.__globals__.get(name) for f in functions for name in f.__code__.co_names]


def _assigned(method: FunctionType) -> set[str]:
    """Return the attributes that a method assigns."""
    return {each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"}


def _is_open(descriptor: int) -> bool:
    try:
        return descriptor > 2 and bool(os.fstat(descriptor))
    except (OSError, OverflowError):
        return False


class HandleUse:
    """How a class's methods, and the functions that they call by name, use handles."""

    def __init__(self, cls: type) -> None:
        self._methods = methods = list(_methods(cls))
        functions = methods + [f for f in _globals_of(methods) if type(f) is FunctionType]
        names = {name for function in functions for name in function.__code__.co_names}
        self._opens = not _OPENERS.isdisjoint(names)
        self._calls_c = not _LOADERS.isdisjoint(names) or any(
            issubclass(type(value), ctypes.CDLL) for value in _globals_of(functions)
        )

    @functools.cached_property
    def _assignments(self) -> list[set[str]]:
        return [_assigned(each) for each in self._methods if each.__name__ not in _SET_EVERYTHING]

    def is_handle(self, value: Any) -> bool:
        """Whether an attribute's value is a descriptor or a pointer, or a collection of those."""
        if type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            return bool(items) and all(map(self._is_one, items))
        return self._is_one(value)

    def _is_one(self, value: object) -> bool:
        return type(value) is int and (
            (self._opens and _is_open(value)) or (self._calls_c and value >= _LOWEST_POINTER)
        )

    def is_flag_for(self, handles: set[str], name: str, value: object) -> bool:
        """Whether an attribute is a boolean that a method assigns along with one of these."""
        return (
            bool(handles)
            and type(value) is bool
            and any(name in names and not handles.isdisjoint(names) for names in self._assignments)
        )
