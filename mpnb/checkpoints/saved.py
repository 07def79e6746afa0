"""Reads and adds the saved items of a function, and matches them to a task's.

A map may have millions of tiny items, so the loops over them are left to C wherever they can be.
"""

from __future__ import annotations

import collections
import itertools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from mpnb.base.errors import one_line, size_text
from mpnb.checkpoints.file import LARGEST_PICKLE, CheckpointFile, Row
from mpnb.checkpoints.keys import Key, is_failure
from mpnb.namespace.serials import MISSING

_PROTOCOL = 5
_MOST_IN_A_ROW = 10_000  # A row is read whole, even for one of its items.


class Block(Protocol):
    """What a job needs of its `mpnb.checkpoint`."""

    file: CheckpointFile

    def record(self, function: str, digests: dict[str, str], expected: set[str]) -> int: ...

    def items_of(self, name: str, function: int, bound: str) -> SavedItems: ...

    def say(self, text: str, about: object = None) -> None: ...


class SavedItems:
    """The saved items of one function with one set of bound values, as far as a block has read."""

    def __init__(self, block: Block, name: str, function: int, bound: str) -> None:
        self._block, self.name, self._function, self._bound = block, name, function, bound
        self.row_of: dict[Key | None, int] = {}
        self._last_row = 0
        self.has_added = False
        self.catch_up()
        self.last_old_row = self._last_row  # Later rows were saved while the block was open.

    def catch_up(self) -> None:
        for row, inputs in self._block.file.inputs(self._function, self._bound, self._last_row):
            self.row_of.update(zip(pickle.loads(inputs), itertools.repeat(row)))
            self._last_row = row

    def read(self, row: int) -> Iterable[tuple[Key, Any]]:
        """Return the keys and the results of a row, or none if they cannot be unpickled."""
        if not (found := self._block.file.row(row)):
            return ()
        try:
            return zip(*map(pickle.loads, found), strict=True)
        except Exception as error:
            text = f"some saved results of {self.name} could not be read, so they run again"
            self._block.say(f"{text}: {one_line(error)}", text)
            return ()

    def add(self, keys: list[Key], results: list[object]) -> None:
        """Save these results. If they cannot be saved together, save those that can be."""
        problem = "too many"
        if len(keys) <= _MOST_IN_A_ROW:
            try:
                data = pickle.dumps(results, _PROTOCOL)
            except Exception as error:
                problem = f"plain pickle cannot write them ({one_line(error)})"
            else:
                if len(data) <= LARGEST_PICKLE:
                    inputs, self.has_added = pickle.dumps(keys, _PROTOCOL), True
                    self._block.file.add(Row(self._function, self._bound, inputs, data))
                    return
                problem = f"each may have at most {size_text(LARGEST_PICKLE)}"
        if half := len(keys) // 2:
            self.add(keys[:half], results[:half])
            self.add(keys[half:], results[half:])
        else:
            text = f"some results of {self.name} are not saved, and will run again next time"
            self._block.say(f"{text}: {problem}.", text)


class Chunk:
    """The items of one task: the results of those that were saved, and the keys of the rest."""

    def __init__(self) -> None:
        self.results: list[object] = []  # `MISSING` for an item that must run.
        self.to_run: Sequence[int] = ()  # The positions of those.
        self.keys: list[Key | None] = []  # None for an item that cannot be saved.
        self.stores: list[SavedItems | None] = []

    @property
    def restored(self) -> int:
        return len(self.results) - len(self.to_run)

    def save(self, first: int, results: list[object]) -> None:
        """Save the results of consecutive items among those that run, from the one at `first`."""
        rows: dict[SavedItems, tuple[list[Key], list[object]]] = {}
        for position, result in zip(
            self.to_run[first : first + len(results)], results, strict=False
        ):
            key, store = self.keys[position], self.stores[position]
            if key is not None and store and not is_failure(store.name, result):
                keys, values = rows.get(store) or rows.setdefault(store, ([], []))
                keys.append(key)
                values.append(result)
        for store, row in rows.items():
            store.add(*row)

    def merge(self, results: list[object]) -> list[object]:
        """Return all the task's results, given those of the items that ran."""
        merged = self.results[:]
        for position, result in zip(self.to_run, results, strict=True):
            merged[position] = result
        return merged


class Reading:
    """One job's way through some `SavedItems`. It takes each key at most once."""

    def __init__(self, saved: SavedItems) -> None:
        saved.catch_up()
        self.saved, self.repeats_the_block = saved, False
        self._may_repeat = saved.has_added
        self._seen: set[int | str | None] = set()
        self._repeats: collections.Counter[int | str] = collections.Counter()
        self._rows_read: set[int | None] = {None}
        self._untaken: dict[Key | None, object] = {}

    def numbered(self, inputs: Sequence[int | str | None]) -> list[Key | None]:
        """Return a key for each input, pairing one that the job has had before with its number."""
        distinct = set(inputs)
        if len(distinct) == len(inputs) and self._seen.isdisjoint(distinct):
            self._seen |= distinct
            return list(inputs)
        keys: list[Key | None] = []
        for each in inputs:
            if each is not None and each in self._seen:
                self._repeats[each] += 1
                keys.append((each, self._repeats[each]))
            else:
                self._seen.add(each)
                keys.append(each)
        return keys

    def take(self, keys: list[Key | None]) -> list[object]:
        """Return the saved result for each key, or `MISSING`."""
        for row in sorted(filter(None, set(map(self.saved.row_of.get, keys)) - self._rows_read)):
            self._rows_read.add(row)
            self._untaken.update(self.saved.read(row))
            self.repeats_the_block |= self._may_repeat and row > self.saved.last_old_row
        return list(map(self._untaken.pop, keys, itertools.repeat(MISSING)))
