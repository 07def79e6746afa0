"""Marks: values that differ whenever any of many objects does, taken at the speed of C.

To visit each value that a library's dicts hold takes tens of milliseconds. Where this CPython keeps
a count of changes in each dict, that is read in its place. Only the fixed part of an object that
is alive is ever read, at offsets that are found by trial.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from mpnb.namespace import identity

Mark = tuple[Any, ...]  # Of bytes and lists, each of which goes through the objects in order.
Marker = Callable[[], Mark]

_MANY = 256
_WORD = ctypes.sizeof(ctypes.c_void_p)
_LIST_ITEMS = list.__basicsize__ // _WORD - 2  # Only its capacity comes after.
_memory: Any = memoryview((ctypes.c_char * (sys.maxsize // _WORD * _WORD)).from_address(0))
_memory = _memory.cast("B").cast("P")


def pointers(objects: Iterable[Any]) -> bytes:
    """Equal for the very same objects. To compare lists would call their `__eq__`."""
    held = tuple(objects)
    return ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * _WORD)


def _words(value: object) -> list[int]:
    start = id(value) // _WORD
    return list(_memory[start : start + type(value).__basicsize__ // _WORD])


def _version_offsets() -> list[int]:
    """Python 3.14 no longer counts, and 3.13 misses a store to an instance's attribute."""
    probe = {"a": 0}
    before = _words(probe)
    probe["a"] = 1
    found = [n for n, word in enumerate(_words(probe)) if word != before[n]]
    return found if len(found) == 1 and _WORD == 8 and sys.version_info < (3, 13) else []


def _function_offsets() -> list[int]:
    def probe(a: int = 0, *, b: int = 0) -> None: ...

    parts = probe.__code__, probe.__defaults__, probe.__kwdefaults__, vars(probe)
    return [_words(probe).index(id(part)) for part in parts]


_VERSION, _FUNCTION = _version_offsets(), _function_offsets()


def _ndarray() -> Any:
    """NumPy's, if it has been imported. No patch can have changed a type that is written in C."""
    numpy = sys.modules.get("numpy")
    found = vars(numpy).get("ndarray") if type(numpy) is ModuleType else None
    return found if type(found) is type and identity.is_native(found) else None


def _of_fields(objects: Sequence[Any], offsets: list[int]) -> Marker:
    if not objects:
        return lambda: (b"",)
    # It is several times faster, but each call may lose the GIL to a busy thread.
    if len(objects) >= _MANY and (ndarray := _ndarray()):
        # It takes address 0 for no memory. The array gets no name, as its repr would be a crash.
        take = ndarray(len(_memory) - 1, "P", _memory[1:]).take
        indices = ndarray((len(objects), 1), "p", pointers(objects)) // _WORD + offsets - 1
        return lambda: (objects and take(indices).tobytes(),)
    places = [address // _WORD + offset for address in map(id, objects) for offset in offsets]
    read, pack = operator.itemgetter(*places), struct.Struct(f"{len(places)}P").pack
    if len(places) == 1:
        return lambda: (objects and pack(read(_memory)),)
    return lambda: (objects and pack(*read(_memory)),)  # Which also keeps them alive.


def _referents(objects: Sequence[Any]) -> bytes:
    found = gc.get_referents(*objects)
    return ctypes.string_at(_memory[id(found) // _WORD + _LIST_ITEMS], len(found) * _WORD)


def of_referents(objects: Sequence[Any]) -> Marker:
    return lambda: (_referents(objects),)


def of_containers(containers: Sequence[Any], length: Callable[[Any], int]) -> Marker:
    return lambda: (_referents(containers), list(map(length, containers)))


def of_contents(dicts: Sequence[Any]) -> Mark:
    # The collector skips a dict's keys if they are all strings.
    keys = itertools.chain.from_iterable(map(dict.keys, dicts))
    return _referents(dicts), pointers(keys), list(map(dict.__len__, dicts))


def of_dicts(dicts: Sequence[Any]) -> Marker:
    return _of_fields(dicts, _VERSION) if _VERSION else lambda: of_contents(dicts)


def of_namespaces(dicts: Sequence[Any]) -> Marker:
    if _VERSION:
        return of_dicts(dicts)
    # A name that replaces another comes last.
    return lambda: (_referents(dicts), pointers([next(reversed(names), None) for names in dicts]))


def of_functions(functions: Sequence[Any]) -> Marker:
    attributes = [vars(function) for function in functions if has_attributes(function)]
    return both(_of_fields(functions, _FUNCTION), of_dicts(attributes))


def has_attributes(function: object) -> bool:
    """To ask for its `__dict__` would give it one."""
    return bool(_memory[id(function) // _WORD + _FUNCTION[-1]])


def both(one: Marker, other: Marker) -> Marker:
    return lambda: one() + other()


def joined(marks: Iterable[Mark]) -> Mark:
    """What one marker for all their objects would have given."""
    return tuple(
        b"".join(parts) if type(parts[0]) is bytes else [*itertools.chain.from_iterable(parts)]
        for parts in zip(*marks, strict=True)
    )
