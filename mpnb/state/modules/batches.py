"""What many objects held at one moment, kept so that all can be checked at the speed of C."""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any

from mpnb.state.modules import changes
from mpnb.state.modules.facets import Contents, Facet


def _are_identical(one: Iterable[object], other: Iterable[object]) -> bool:
    return all(map(operator.is_, one, other))


def _last_keys(tables: list[dict[Any, Any]]) -> Iterator[object]:
    return map(next, map(reversed, tables), repeat(None))  # type: ignore[arg-type]


class Batch:
    """One facet of some objects. Their slots lie end to end, as a dict for each would take twice
    the memory. A batch never changes."""

    def __init__(self, facet: Facet, owners: list[Any], contents: list[Any]) -> None:
        self.facet, self.owners = facet, owners
        self._is_list = type(contents[0]) is list
        self._lengths = list(map(len, contents))
        self._keys = () if self._is_list else tuple(chain.from_iterable(contents))
        values = contents if self._is_list else map(dict.values, contents)
        self._values = tuple(chain.from_iterable(values))
        self._tables = list(map(facet.table, owners)) if facet.table else None
        self._last_keys = tuple(_last_keys(contents)) if facet.is_named and facet.table else None
        self._referents = gc.get_referents(*owners) if facet.shows_in_referents else None

    def _between(self, start: int, end: int) -> Contents:
        values = self._values[start:end]
        return list(values) if self._is_list else dict(zip(self._keys[start:end], values, strict=True))

    def contents_of(self, owner: object) -> Contents:
        index = operator.indexOf(map(operator.is_, self.owners, repeat(owner)), True)
        start = sum(self._lengths[:index])
        return self._between(start, start + self._lengths[index])

    def items(self) -> Iterator[tuple[Any, Contents]]:
        """Each owner, with what it held."""
        start = 0
        for owner, length in zip(self.owners, self._lengths, strict=True):
            yield owner, self._between(start, start + length)
            start += length

    def is_unchanged(self) -> bool:
        """False may also mean that something beside this facet has changed."""
        try:
            return self._has_same_referents() and self._has_same_slots()
        except RuntimeError:  # Another thread is changing one.
            return False

    def _has_same_referents(self) -> bool:
        if self._referents is None:
            return True
        now = gc.get_referents(*self.owners)
        return len(now) == len(self._referents) and _are_identical(now, self._referents)

    def _has_same_slots(self) -> bool:
        facet, owners = self.facet, self.owners
        if (tables := self._tables) is not None:
            if list(map(dict.__len__, tables)) != self._lengths:
                return False
            if not self._values:
                return True
            if self._last_keys is None:
                has_same_keys = _are_identical(chain.from_iterable(map(dict.keys, tables)), self._keys)
            else:  # A name that takes the place of another comes last.
                has_same_keys = _are_identical(_last_keys(tables), self._last_keys)
            values = chain.from_iterable(map(dict.values, tables))
            return has_same_keys and _are_identical(values, self._values)
        if base := facet.base:
            elements = chain.from_iterable(map(base.__iter__, owners))
            is_as_long = list(map(base.__len__, owners)) == self._lengths
            return is_as_long and _are_identical(elements, self._keys or self._values)
        return facet.shows_in_referents or not any(
            changes.between(owner, facet, old, facet.read(owner)) for owner, old in self.items()
        )
