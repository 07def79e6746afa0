"""Checks a job's dependencies, and finds which of its items are saved already."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpnb.checkpoints.dependencies import Dependencies, Initializer
from mpnb.checkpoints.digests import Digester, Unreadable
from mpnb.checkpoints.keys import Callee
from mpnb.checkpoints.saved import Block, Chunk, Reading
from mpnb.namespace.serials import MISSING
from mpnb.state.payloads import FOR_EACH, FOR_EACH_CALL, ONCE, TaskCall

# Names the dependencies of which a pool's workers have older versions than the notebook.
Outdated = Callable[[Dependencies], list[str]]


class _Items(NamedTuple):
    """Consecutive items of one task and one function. An input that cannot be read is None."""

    callee: Callee
    dependencies: Dependencies
    bound: str
    inputs: Sequence[int | str | None]


class ResumedJob:
    """What the user sees as one job, as far as it concerns a checkpoint."""

    def __init__(self, block: Block, initializer: Initializer, outdated: Outdated) -> None:
        self._block, self._initializer, self._outdated = block, initializer, outdated
        self._dependencies: dict[tuple[str, int], tuple[Dependencies, object]] = {}
        self._ids: dict[str, int] = {}  # By function.
        self._unsaved: set[Dependencies] = set()  # Their items can still be restored.
        self._unreliable: set[Dependencies] = set()  # Their digests no longer hold at all.
        self._readings: dict[tuple[int, str], Reading] = {}

    def check(self, function: object) -> None:
        """Raise now if the function's dependencies differ, though no input is known yet."""
        callee = Callee(function)
        self._record(callee, self._dependencies_of(callee))

    def look_up(self, calls: Iterable[TaskCall], *, is_submit: bool) -> list[Chunk]:
        """Return a chunk for each of these tasks. Raises if the dependencies differ.

        With `is_submit`, the notebook has run since the last call, and may have changed a global.
        """
        for dependencies, _ in self._dependencies.values() if is_submit else ():
            self._check_in_place(dependencies)
        digesters: dict[Dependencies, Digester] = {}  # They read an object once for all its items.
        tasks = [
            [self._read(each, ONCE, [given], digesters) for each, *given in arguments]
            if way == FOR_EACH_CALL
            else [self._read(function, way, [arguments] if way == ONCE else arguments, digesters)]
            for function, way, arguments in calls
        ]
        # Any input may show a change, so all are checked before a result is taken.
        for items in itertools.chain.from_iterable(tasks):
            self._record(items.callee, items.dependencies)
        return list(map(self._chunk_of, tasks))

    def _check_in_place(self, dependencies: Dependencies) -> None:
        if dependencies not in self._unreliable and (changed := dependencies.changed_in_place()):
            self._unreliable.add(dependencies)
            self._block.say(
                f"`{changed[0]}` was changed in place in the middle of a job, so the rest of that "
                "job is neither restored nor saved. Pass what varies as an argument."
            )

    def _dependencies_of(self, callee: Callee) -> Dependencies:
        # Closures of one function are many objects with one code.
        code = getattr(callee.function, "__code__", None) if callee.is_local else callee.function
        known, _ = self._dependencies.get((callee.name, id(code)), (None, None))
        if known is None or known.is_rebound():
            known = Dependencies(callee, self._initializer)
            self._dependencies[callee.name, id(code)] = known, code
        return known

    def _record(self, callee: Callee, dependencies: Dependencies) -> None:
        """Compare and record the dependencies that are new."""
        try:
            if digests := dependencies.follow():
                expected = dependencies.assigned_in_modules
                self._ids[callee.name] = self._block.record(callee.name, digests, expected)
                for name in self._outdated(dependencies):
                    self._unsaved.add(dependencies)
                    self._block.say(
                        f"the results of {callee.name} are not saved, as its workers have an older "
                        f"version of `{name}` than the notebook. Start a new pool."
                    )
        except BaseException:
            self._dependencies.clear()  # Or the next submit would take them to have been checked.
            raise

    def _read(
        self,
        function: object,
        way: int,
        items: Sequence[Any],
        digesters: dict[Dependencies, Digester],
    ) -> _Items:
        callee = Callee(function)
        dependencies = self._dependencies_of(callee)
        digester = digesters.setdefault(dependencies, Digester(dependencies.reached))
        try:
            if dependencies not in self._unreliable:
                bound = digester.digest(callee.bound) if callee.bound else ""
                return _Items(
                    callee, dependencies, bound, self._inputs(callee, way, items, digester)
                )
        except Unreadable as error:
            self._tell_of_unreadable_input(callee, error)
        return _Items(callee, dependencies, "", [None] * len(items))

    def _chunk_of(self, task: list[_Items]) -> Chunk:
        chunk = Chunk()
        for callee, dependencies, bound, inputs in task:
            number = self._ids[callee.name]
            if not (reading := self._readings.get((number, bound))):
                saved = self._block.items_of(callee.name, number, bound)
                reading = self._readings[number, bound] = Reading(saved)
            keys = reading.numbered(inputs)
            results = reading.take(keys)
            chunk.keys += keys
            chunk.results += results
            chunk.stores += [None if dependencies in self._unsaved else reading.saved] * len(keys)
            if any(result is not MISSING for result in results):
                self._tell_of_doubts(callee, dependencies, reading)
        is_missing = map(operator.is_, chunk.results, itertools.repeat(MISSING))
        chunk.to_run = list(itertools.compress(itertools.count(), is_missing))
        return chunk

    def _inputs(
        self, callee: Callee, way: int, items: Sequence[Any], digester: Digester
    ) -> Sequence[int | str | None]:
        if way == FOR_EACH and all(map(operator.is_, map(type, items), itertools.repeat(int))):
            return items
        inputs: list[int | str | None] = []
        for item in items:
            try:
                args, kwargs = item if way == ONCE else ((item,) if way == FOR_EACH else item, {})
                if iter(args) is args:  # To read it would use it up.
                    raise Unreadable("an iterator")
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

    def _tell_of_doubts(self, callee: Callee, dependencies: Dependencies, reading: Reading) -> None:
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
