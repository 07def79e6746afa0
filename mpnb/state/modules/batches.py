"""Saves what many objects hold, so that all can be checked for a change at the speed of C.

A large library has very many watched objects, and nearly all never change. To compare each with
`changes.between` would be too slow, so they are checked a batch at a time, and only a batch that
fails is looked into. The chains of `map` here are deliberate: they run no Python for each slot.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

from mpnb.state.modules import accessors, changes
from mpnb.state.modules.accessors import Accessor, Contents

SIZE = 512  # Objects in a batch.
_FUNCTION_PARTS = operator.attrgetter(*accessors.FUNCTION_PARTS)


def _are_identical(one: Iterable[object], other: Iterable[object]) -> bool:
    return all(map(operator.is_, one, other))


def _last_keys(tables: list[dict[object, object]]) -> Iterator[object]:
    """Yield the last key of each dict, or None for an empty one."""
    return map(next, map(dict.__reversed__, tables), repeat(None))


class SavedSlots:
    """What one accessor read from each of a batch of owners, at one moment.

    What is saved never changes: `split` makes new batches.
    """

    def __init__(self, accessor: Accessor, owners: list[Any], contents: list[Any]) -> None:
        self.accessor, self.owners = accessor, owners
        # The slots lie end to end, since a dict for each owner would take twice the memory.
        self._lengths = list(map(len, contents))
        self._is_list = type(contents[0]) is list
        self._keys = () if self._is_list else tuple(chain.from_iterable(contents))
        values = contents if self._is_list else map(dict.values, contents)
        self._values = tuple(chain.from_iterable(values))
        self._tables = list(map(accessor.table, owners)) if accessor.table else None
        is_namespace = accessor.is_named and accessor.table
        self._last_keys = list(_last_keys(contents)) if is_namespace else None
        self._referents = tuple(gc.get_referents(*owners)) if accessor.shows_in_referents else None
        self._referents_are_values = True  # Until a check finds otherwise.

    @staticmethod
    def _refer_to(containers: list[Any], referents: tuple[object, ...]) -> bool:
        """Whether the collector lists exactly these referents for the containers."""
        now = gc.get_referents(*containers)
        return len(now) == len(referents) and _are_identical(now, referents)

    def _slice(self, start: int, end: int) -> Contents:
        values = self._values[start:end]
        if self._is_list:
            return list(values)
        return dict(zip(self._keys[start:end], values, strict=True))

    def contents_of(self, owner: object) -> Contents:
        """Return what one owner held."""
        index = operator.indexOf(map(operator.is_, self.owners, repeat(owner)), True)
        start = sum(self._lengths[:index])
        return self._slice(start, start + self._lengths[index])

    def items(self) -> Iterator[tuple[object, Contents]]:
        """Yield each owner, with what it held."""
        start = 0
        for owner, length in zip(self.owners, self._lengths, strict=True):
            yield owner, self._slice(start, start + length)
            start += length

    def split(
        self, is_wanted: Callable[[Any], bool]
    ) -> tuple[list[SavedSlots], list[tuple[Any, Any]]]:
        """Sort the wanted owners into those that have changed and those that have not.

        Returns new batches of the unchanged, and a list of the changed with what each held.
        """
        owners, contents, changed = [], [], []
        for owner, before in self.items():
            if not is_wanted(owner):
                continue
            if changes.are_equal(before, self.accessor.read(owner)):
                owners.append(owner)
                contents.append(before)
            else:
                changed.append((owner, before))
        if len(owners) < len(self.owners):
            return list(batches_of(self.accessor, owners, contents)), changed
        # No owner differs, so one sets off false alarms. Smaller batches close in on it.
        if len(owners) == 1:
            return [], [(owners[0], contents[0])]
        return list(batches_of(self.accessor, owners, contents, len(owners) // 4 + 1)), []

    def is_unchanged(self) -> bool:
        """Whether every owner still holds what was saved.

        False can be a false alarm: something other than this accessor's slots may have changed.
        """
        try:
            if self._referents is not None and not self._refer_to(self.owners, self._referents):
                return False
            if self._tables is None:
                return self._has_same_contents()
            return self._has_same_tables(self._tables)
        except RuntimeError:  # Another thread is changing one.
            return False

    def _has_same_tables(self, tables: list[dict[Any, Any]]) -> bool:
        """Check owners whose slots are in these dicts."""
        if list(map(dict.__len__, tables)) != self._lengths:
            return False
        if not self._values:
            return True
        if self._last_keys is None:
            keys = chain.from_iterable(map(dict.__iter__, tables))
            has_same_keys = _are_identical(keys, self._keys)
        else:  # A name that takes the place of another comes last, so the last is enough.
            has_same_keys = _are_identical(_last_keys(tables), self._last_keys)
        # The collector lists a dict's values in half the time that iterating takes. But it lists
        # keys that are not text too, so it can serve only where there are none.
        if self._referents_are_values and self._refer_to(tables, self._values):
            return has_same_keys
        self._referents_are_values = False
        values = chain.from_iterable(map(dict.values, tables))
        return has_same_keys and _are_identical(values, self._values)

    def _has_same_contents(self) -> bool:
        """Check owners whose slots are not in a dict."""
        accessor, owners = self.accessor, self.owners
        if accessor is accessors.FUNCTION:
            return _are_identical(chain.from_iterable(map(_FUNCTION_PARTS, owners)), self._values)
        if base := accessor.base:
            elements = chain.from_iterable(map(base.__iter__, owners))
            is_as_long = list(map(base.__len__, owners)) == self._lengths
            return is_as_long and _are_identical(elements, self._keys or self._values)
        if accessor.shows_in_referents:  # `is_unchanged` has compared those.
            return True
        now = list(map(accessor.read, owners))
        values = chain.from_iterable(map(dict.values, now))  # type: ignore[arg-type]
        return list(map(len, now)) == self._lengths and all(map(changes.same, self._values, values))


def batches_of(
    accessor: Accessor, owners: list[Any], contents: list[Any], size: int = SIZE
) -> Iterator[SavedSlots]:
    """Save these owners' contents in batches of at most `size`.

    Where there are many, empty ones go together, since those need only be counted.
    """
    if len(owners) > size:
        has_slots = list(map(bool, contents))
        order = sorted(range(len(owners)), key=has_slots.__getitem__)
        owners, contents = [owners[n] for n in order], [contents[n] for n in order]
    for start in range(0, len(owners), size):
        yield SavedSlots(accessor, owners[start : start + size], contents[start : start + size])
