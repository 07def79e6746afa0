"""What some built-in containers hold, and whether they still hold the very same objects.

Identity decides, since `1 == 1.0`. No step runs Python code for each item.
"""

from __future__ import annotations

import array
import ctypes
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

LONG = 1000
MUTABLE = frozenset({list, dict, set})
CONTAINERS = MUTABLE | {tuple, frozenset}
LEAVES = frozenset({str, int, float, bool, bytes, type(None)})
_MAX_DEPTH = 20
_WORD = ctypes.sizeof(ctypes.c_void_p)

# Unlike `CDLL`, this keeps the GIL, so no thread can move a list's items meanwhile.
_memcmp = ctypes.PyDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def _first_item(items: tuple[object, ...]) -> int:
    return id(items) + tuple.__basicsize__


def _are_same(now: tuple[object, ...], then: tuple[object, ...]) -> bool:
    size = len(then) * _WORD
    return len(now) == len(then) and not _memcmp(_first_item(now), _first_item(then), size)


def _list_holds(container: list[object], items: tuple[object, ...]) -> bool:
    """To copy it would write to each item. One call reads its length, its address and its items."""
    array = ctypes.c_void_p.from_address(id(container) + list.__basicsize__ - 2 * _WORD)
    if_as_long = compress([array], map(len(items).__eq__, map(len, [container])))
    return list(map(_memcmp, if_as_long, [_first_item(items)], [len(items) * _WORD])) == [0]


class _Versions:
    """Until Python 3.14, the word after a dict's length counts its changes."""

    _start = object.__basicsize__ + _WORD
    _words: Any = memoryview((ctypes.c_char * (sys.maxsize // 8 * 8)).from_address(_start))
    _words = _words.cast("B").cast("Q")

    def __init__(self, dicts: Sequence[object]) -> None:
        self._places = array.array("Q", map(operator.rshift, map(id, dicts), repeat(3)))
        self._seen = self._read()

    def _read(self) -> array.array[int]:
        return array.array("Q", map(self._words.__getitem__, self._places))

    def are_same(self) -> bool:
        return self._read() == self._seen


def _is_counted(probe: object, change: Callable[[int], object]) -> bool:
    """Again and again, since Python takes shortcuts in code that has run often."""
    if sys.version_info >= (3, 14) or _WORD != 8:
        return False
    for value in range(1, 64):
        versions = _Versions([probe])
        change(value)
        if versions.are_same():
            return False
    return True


@functools.cache
def _dicts_with_versions() -> float:
    """The length from which they can be trusted. A short one may be an instance's attributes."""

    class Instance:
        def assign(self, value: int) -> None:
            self.a = value

    plain, instance = dict[str, int](), Instance()
    instance.assign(0)
    if not _is_counted(plain, functools.partial(plain.__setitem__, "a")):
        return math.inf
    return 0 if _is_counted(vars(instance), instance.assign) else LONG


def _items_of(containers: Sequence[Any]) -> Iterator[object]:
    """They are all of one type."""
    items: Iterator[object] = chain.from_iterable(containers)
    if isinstance(containers[0], dict):
        return chain(items, chain.from_iterable(map(dict.values, containers)))
    return items


class Watch:
    """Containers of one type. It keeps their items alive, or a new one could take an address."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.containers = containers
        self._kind = dict if isinstance(containers[0], dict) else type(containers[0])
        is_counted = self._kind is dict and min(map(len, containers)) >= _dicts_with_versions()
        self._versions = _Versions(containers) if is_counted else None
        self.items, self.lengths = map(tuple, self.readers())

    def readers(self) -> list[Iterable[Any]]:
        return [_items_of(self.containers), map(len, self.containers)]

    def matches(self, items: tuple[object, ...], lengths: tuple[int, ...]) -> bool:
        return lengths == self.lengths and _are_same(items, self.items)

    def is_unchanged(self) -> bool:
        if self._versions and self._versions.are_same():
            return True
        if self._kind is list and len(self.containers) == 1:
            return _list_holds(self.containers[0], self.items)
        return self.matches(*map(tuple, self.readers()))


class Survey(NamedTuple):
    """Of a container in which there is only plain data."""

    watches: list[Watch]
    tuples: list[dict[int, object]]  # By id, for each depth. Frozen sets are among them.
    places: dict[int, int]  # Where each mutable container is among those of the watches, by id.
    count: int  # type: ignore[assignment]
    has_sets: bool

    def at_one_moment(self, read: Callable[[Any], bytes], value: object) -> bytes | None:
        """What `read` gives, if the containers are as they were surveyed. No thread runs between
        the two, so it cannot make a change and take it back unseen."""
        readers = [reader for watch in self.watches for reader in watch.readers()]
        (data,), *now = map(tuple, [map(read, [value]), *readers])
        return data if all(map(Watch.matches, self.watches, now[::2], now[1::2])) else None


def survey(root: Any) -> Survey | None:
    """None unless it holds only numbers, text, and containers of them with no cycle."""
    watches, tuples, places = list[Watch](), list[dict[int, object]](), dict[int, int]()
    level = {dict if isinstance(root, dict) else type(root): {id(root): root}}
    count, has_sets = 0, False
    for _ in range(_MAX_DEPTH):
        below: dict[type, dict[int, Any]] = {}
        for kind, by_id in level.items():
            containers = list(by_id.values())
            if kind in MUTABLE:
                if not places.keys().isdisjoint(by_id.keys()):  # Met higher up: perhaps a cycle.
                    return None
                places.update(zip(by_id, range(len(places), len(places) + len(by_id)), strict=True))
                watches.append(Watch(containers))
                items = watches[-1].items
            else:
                tuples.append(by_id)
                items = tuple(_items_of(containers))
            count, has_sets = count + len(items), has_sets or kind is set or kind is frozenset
            try:
                kinds = set(map(type, items))
            except TypeError:  # A metaclass can make a class unhashable.
                return None
            if not kinds <= LEAVES | CONTAINERS:
                return None
            for inner in kinds & CONTAINERS:
                is_inner = map(operator.is_, map(type, items), repeat(inner))
                some = items if len(kinds) == 1 else tuple(compress(items, is_inner))
                below.setdefault(inner, {}).update(zip(map(id, some), some, strict=True))
        if not (level := below):
            return Survey(watches, tuples, places, count, has_sets)
    return None
