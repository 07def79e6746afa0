"""Records what some built-in containers hold, and tells whether they hold the very same objects.

Identity decides, since `1 == 1.0`. The chains of `map` here are for speed: no step runs Python code
for each item.
"""

from __future__ import annotations

import datetime
import operator
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

LONG = 1000  # Items. A shorter container is left to pickle.
MUTABLE = frozenset({list, dict, set})
CONTAINERS = MUTABLE | {tuple, frozenset}
LEAVES = frozenset({str, int, float, bool, bytes, type(None)})
# These never change either, but only pickle can write them.
_VALUES = frozenset({
    pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath,
    datetime.date, datetime.timedelta,
})  # fmt: skip
_MAX_DEPTH = 20


def _are_same(now: Iterable[object], then: Iterable[object]) -> bool:
    return all(map(operator.is_, now, then))


def _items_of(containers: Sequence[Any]) -> Iterator[object]:
    """Iterate over the items of containers of one type. Of dicts: all keys, then all values."""
    items: Iterator[object] = chain.from_iterable(containers)
    if isinstance(containers[0], dict):
        return chain(items, chain.from_iterable(map(dict.values, containers)))
    return items


class Watch:
    """Remembers the items of some containers of one type, to tell later whether they changed.

    It keeps those items alive, or a new object could take the address of one.
    """

    def __init__(self, containers: Sequence[Any]) -> None:
        self.containers = containers
        self.items, self.lengths = map(tuple, self.readers())

    def readers(self) -> list[Iterable[Any]]:
        """Return lazy iterators over the containers' present items, and over their lengths."""
        return [_items_of(self.containers), map(len, self.containers)]

    def matches(self, items: tuple[object, ...], lengths: tuple[int, ...]) -> bool:
        return lengths == self.lengths and _are_same(items, self.items)

    def is_unchanged(self) -> bool:
        if len(self.containers) == 1 and type(only := self.containers[0]) is list:
            return _are_same(only, self.items) and len(only) == len(self.items)
        items, lengths = self.readers()
        return _are_same(items, self.items) and tuple(lengths) == self.lengths


class Survey(NamedTuple):
    """What `survey` found in a container that holds only plain data."""

    watches: list[Watch]
    # The tuples and frozen sets, which need no watch: an `{id: object}` for each type and depth.
    tuples: list[dict[int, object]]
    # For the id of each list, dict and set: its index in all the watches' `containers`, laid end
    # to end. Another global that holds the same container refers to it by that index.
    places: dict[int, int]
    count: int  # type: ignore[assignment]  # Of the items, at every depth.
    needs_pickle: bool  # marshal is the quicker, but it sorts sets, and knows few types.
    has_sets_of_text: bool  # Their order differs from one process to the next.

    def at_one_moment(self, read: Callable[[Any], bytes], value: object) -> bytes | None:
        """Return `read(value)`, or None if the containers are no longer as they were surveyed.

        One chain of C calls does both the reading and the copying for the check. No thread runs
        between the two, so none can make a change and take it back unseen.
        """
        readers = [reader for watch in self.watches for reader in watch.readers()]
        lazy_read = map(read, [value])  # Like the readers, this does nothing until it is iterated.
        # `tuple` runs each in turn. This must stay one statement, with no Python code in between.
        results, *copies = map(tuple, [lazy_read, *readers])
        (data,) = results
        items, lengths = copies[::2], copies[1::2]  # Each watch gave two readers.
        return data if all(map(Watch.matches, self.watches, items, lengths)) else None


def survey(root: object) -> Survey | None:
    """Walk a container, one depth at a time, and watch the mutable containers in it.

    Returns None unless it holds only numbers, text, paths, dates, and containers of them with no
    cycle.
    """
    watches, tuples, places = list[Watch](), list[dict[int, object]](), dict[int, int]()
    level = {dict if isinstance(root, dict) else type(root): {id(root): root}}
    count, needs_pickle, has_sets_of_text = 0, False, False
    for _ in range(_MAX_DEPTH):
        below: dict[type, dict[int, object]] = {}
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
            count += len(items)
            try:
                kinds = set(map(type, items))
            except TypeError:  # A metaclass can make a class unhashable.
                return None
            if not kinds <= LEAVES | _VALUES | CONTAINERS:
                return None
            needs_pickle |= kind in (set, frozenset) or not kinds.isdisjoint(_VALUES)
            has_sets_of_text |= kind in (set, frozenset) and not kinds <= {int, bool, float}
            for inner in kinds & CONTAINERS:
                is_inner = map(operator.is_, map(type, items), repeat(inner))
                some = items if len(kinds) == 1 else tuple(compress(items, is_inner))
                below.setdefault(inner, {}).update(zip(map(id, some), some, strict=True))
        level = below
        if not level:
            return Survey(watches, tuples, places, count, needs_pickle, has_sets_of_text)
    return None
