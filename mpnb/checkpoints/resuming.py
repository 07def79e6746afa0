"""Finds which of a job's items are saved already, and saves the others as they finish.

A map may have millions of tiny items, so the loops over them are left to C wherever they can be.
"""

from __future__ import annotations

import collections
import itertools
import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from mpnb.base.errors import one_line, size_text
from mpnb.checkpoints.dependencies import Dependencies, Initializer
from mpnb.checkpoints.digests import Digester, Unreadable
from mpnb.checkpoints.file import LARGEST_PICKLE, CheckpointFile, Row
from mpnb.checkpoints.keys import Callee, Key
from mpnb.namespace.serials import MISSING
from mpnb.state.payloads import FOR_EACH, FOR_EACH_TUPLE, ONCE, TaskCall

_PROTOCOL = 5
_MOST_IN_A_ROW = 10_000  # A row is read whole, even for one of its items.


class Block(Protocol):
    """What a job needs of its `mpnb.checkpoint`."""

    file: CheckpointFile

    def record(self, function: str, digests: dict[str, str]) -> int: ...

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

    def add(self, keys: list[Key], results: list[Any]) -> None:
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
        self.results: list[Any] = []  # `MISSING` for an item that must run.
        self.to_run: Sequence[int] = ()  # The positions of those.
        self.keys: list[Key | None] = []  # None for an item that cannot be saved.
        self.stores: list[SavedItems | None] = []

    @property
    def restored(self) -> int:
        return len(self.results) - len(self.to_run)

    def save(self, first: int, results: list[Any]) -> None:
        """Save the results of consecutive items among those that run, from the one at `first`."""
        rows: dict[SavedItems, tuple[list[Key], list[Any]]] = {}
        for position, result in zip(
            self.to_run[first : first + len(results)], results, strict=False
        ):
            if (key := self.keys[position]) is not None and (store := self.stores[position]):
                keys, values = rows.get(store) or rows.setdefault(store, ([], []))
                keys.append(key)
                values.append(result)
        for store, row in rows.items():
            store.add(*row)

    def merge(self, results: list[Any]) -> list[Any]:
        """Return all the task's results, given those of the items that ran."""
        merged = self.results[:]
        for position, result in zip(self.to_run, results, strict=True):
            merged[position] = result
        return merged


class _Reading:
    """One job's way through some `SavedItems`. It takes each key at most once."""

    def __init__(self, saved: SavedItems) -> None:
        saved.catch_up()
        self.saved, self.repeats_the_block = saved, False
        self._may_repeat = saved.has_added
        self._seen: set[int | str | None] = set()
        self._repeats: collections.Counter[int | str] = collections.Counter()
        self._rows_read: set[int | None] = {None}
        self._untaken: dict[Key | None, Any] = {}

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

    def take(self, keys: list[Key | None]) -> list[Any]:
        """Return the saved result for each key, or `MISSING`."""
        for row in sorted(filter(None, set(map(self.saved.row_of.get, keys)) - self._rows_read)):
            self._rows_read.add(row)
            self._untaken.update(self.saved.read(row))
            self.repeats_the_block |= self._may_repeat and row > self.saved.last_old_row
        return list(map(self._untaken.pop, keys, itertools.repeat(MISSING)))


class ResumedJob:
    """What the user sees as one job, as far as it concerns a checkpoint.

    `outdated` is given names of globals, and returns those that the workers have older values of.
    """

    def __init__(
        self, block: Block, initializer: Initializer, outdated: Callable[[list[str]], list[str]]
    ) -> None:
        self._block, self._initializer, self._outdated = block, initializer, outdated
        self._dependencies: dict[tuple[str, int], tuple[Dependencies, object]] = {}
        self._ids: dict[Dependencies, int] = {}
        self._unsaved: set[Dependencies] = set()
        self._readings: dict[tuple[int, str], _Reading] = {}

    def check(self, function: object) -> None:
        """Raise now if the function's dependencies differ, though no input is known yet."""
        callee = Callee(function)
        self._record(callee, self._dependencies_of(callee))

    def look_up(self, calls: Iterable[TaskCall]) -> list[Chunk]:
        """Return a chunk for each of these tasks. Raises if the dependencies differ."""
        digesters: dict[Dependencies, Digester] = {}  # They read an object once for all its items.
        chunks = []
        for function, way, arguments in calls:
            chunk = Chunk()
            if way in (ONCE, FOR_EACH, FOR_EACH_TUPLE):
                self._add(
                    chunk, function, way, [arguments] if way == ONCE else arguments, digesters
                )
            else:
                for each, *given in arguments:
                    self._add(chunk, each, ONCE, [given], digesters)
            is_missing = map(operator.is_, chunk.results, itertools.repeat(MISSING))
            chunk.to_run = list(itertools.compress(itertools.count(), is_missing))
            chunks.append(chunk)
        return chunks

    def _dependencies_of(self, callee: Callee) -> Dependencies:
        # Closures of one function are many objects with one code.
        code = getattr(callee.function, "__code__", None) if callee.is_local else callee.function
        known, _ = self._dependencies.get((callee.name, id(code)), (None, None))
        if known is None or known.is_rebound():
            known = Dependencies(callee, self._initializer)
            self._dependencies[callee.name, id(code)] = known, code
        return known

    def _record(self, callee: Callee, dependencies: Dependencies) -> int:
        """Compare and record the dependencies that are new, and return the function's id."""
        try:
            if digests := dependencies.follow():
                self._ids[dependencies] = self._block.record(callee.name, digests)
                for name in self._outdated(dependencies.names):
                    self._unsaved.add(dependencies)
                    self._block.say(
                        f"the results of {callee.name} are not saved, as its workers have an older "
                        f"value of `{name}` than the notebook. Start a new pool."
                    )
        except BaseException:
            self._dependencies.clear()  # Or the next submit would take them to have been checked.
            raise
        return self._ids[dependencies]

    def _add(
        self,
        chunk: Chunk,
        function: object,
        way: int,
        items: Sequence[Any],
        digesters: dict[Dependencies, Digester],
    ) -> None:
        """Add items of one function to a chunk."""
        callee = Callee(function)
        dependencies = self._dependencies_of(callee)
        digester = digesters.setdefault(dependencies, Digester(dependencies.reached))
        try:
            bound = digester.digest(callee.bound) if callee.bound else ""
            inputs = self._inputs(callee, way, items, digester)
        except Unreadable as error:
            self._tell_of_unreadable_input(callee, error)
            bound, inputs = "", [None] * len(items)
        number = self._record(callee, dependencies)
        if not (reading := self._readings.get((number, bound))):
            saved = self._block.items_of(callee.name, number, bound)
            reading = self._readings[number, bound] = _Reading(saved)
        keys = reading.numbered(inputs)
        results = reading.take(keys)
        chunk.keys += keys
        chunk.results += results
        chunk.stores += [None if dependencies in self._unsaved else reading.saved] * len(keys)
        if any(result is not MISSING for result in results):
            self._tell_of_doubts(callee, dependencies, reading)

    def _inputs(
        self, callee: Callee, way: int, items: Sequence[Any], digester: Digester
    ) -> Sequence[int | str | None]:
        if way == FOR_EACH and all(map(operator.is_, map(type, items), itertools.repeat(int))):
            return items
        inputs: list[int | str | None] = []
        for item in items:
            try:
                if way == FOR_EACH_TUPLE and iter(item) is item:  # To read it would use it up.
                    raise Unreadable("an iterator")
                args, kwargs = item if way == ONCE else ((item,) if way == FOR_EACH else item, {})
                inputs.append(callee.key(digester, tuple(args), kwargs))
            except Unreadable as error:
                self._tell_of_unreadable_input(callee, error)
                inputs.append(None)
            except TypeError:  # A `starmap` item that is no sequence, which its task will report.
                inputs.append(None)
        return inputs

    def _tell_of_unreadable_input(self, callee: Callee, error: Unreadable) -> None:
        self._block.say(
            f"some items of {callee.name} are not saved, and run every time: their input holds "
            f"{error}, which cannot be compared between runs."
        )

    def _tell_of_doubts(
        self, callee: Callee, dependencies: Dependencies, reading: _Reading
    ) -> None:
        """Say why restored results may not be what running the items would give."""
        for label, what in dependencies.unreadable.items():
            self._block.say(
                f"{callee.name} uses {label} ({what}), which cannot be compared between runs. "
                "Saved results are used even if it has changed."
            )
        if reading.repeats_the_block:
            self._block.say(
                f"{callee.name} was given inputs that it has had earlier in this block, and got "
                "the same results. To repeat a random trial, put its number in the input."
            )
