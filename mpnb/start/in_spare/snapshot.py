"""Copies the state of a few modules, and puts it back after each worker.

This is for the modules that the baseline leaves out, because every worker changes them: mpnb's own,
`__main__`, and those of the standard library that describe the process. The copy is shallow, one
object at a time, so each object keeps its identity and is refilled in place.

A library that a worker imports stays, so what its import does to those modules is added to the
copy. `Snapshot.mode` marks such changes as lasting.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.state.modules import accessors, baseline, changes, exclusions
from mpnb.state.modules.accessors import VARIABLES, Accessor, Contents, module_dict
from mpnb.state.modules.baseline import Part
from mpnb.state.modules.batches import SavedSlots, batches_of

# The packages whose instances any snapshot looks into.
_CONTAINERS = {"builtins", "collections", "functools", "types", "weakref", "_weakrefset", "_thread"}


class Snapshot:
    """A copy of the modules that `covers` picks by name, with their instances and containers."""

    def __init__(
        self, covers: Callable[[str], bool], homes: set[str], left_alone: Iterable[object]
    ) -> None:
        """Take the copy. Nothing is copied from, or by way of, the objects in `left_alone`.

        An instance is looked into if its class, or a base of that, is from one of the packages in
        `homes`.
        """
        self._covers, self._homes = covers, homes
        self.seen = {id(value): value for value in left_alone}
        self._names: set[str] = set()  # Of the modules that have been considered.
        self._batches: list[SavedSlots] = []  # Objects that have never changed, checked in bulk.
        self._singles: dict[Part, tuple[Any, Contents]] = {}  # Those that have, with their copies.
        self._caches: dict[Any, int] = {}  # Each `lru_cache`, with its count of misses.
        self._accessors_of_instances = accessors.per_type(self._choose_accessors)
        self._lock = threading.RLock()
        self._modes: dict[int, list[bool]] = {}  # Each thread's stack of `is_lasting`.
        self._before: dict[Part, Contents] | None = None  # The state when lasting changes began.
        self._add([])

    # Taking it.

    def _add(self, values: list[object]) -> None:
        """Copy the state of these objects, and of the modules that are new."""
        new = sys.modules.keys() - self._names
        self._names |= new
        modules = (sys.modules.get(name) for name in new if self._covers(name))
        read: dict[Accessor, list[tuple[object, Contents]]] = collections.defaultdict(list)
        for module in modules:
            if issubclass(type(module), ModuleType) and id(module) not in self.seen:
                self.seen[id(module)] = module
                contents = VARIABLES.read(module)
                read[VARIABLES].append((module, contents))
                values += contents.values()
        for value in values:  # The list grows as it is walked.
            if id(value) not in self.seen and (chosen := self._accessors_of(value)):
                self.seen[id(value)] = value
                for accessor in chosen:
                    read_now = accessor.read(value)
                    values += read_now.values() if isinstance(read_now, dict) else read_now
                    if not accessor.is_fixed:
                        read[accessor].append((value, read_now))
        for accessor, pairs in read.items():
            owners, saved = map(list, zip(*pairs, strict=True))
            self._batches += batches_of(accessor, owners, saved)

    def _accessors_of(self, value: Any) -> tuple[Accessor, ...]:
        """Choose the accessors that read this object's state: none, if it is not to be copied."""
        kind = type(value)
        if kind is FunctionType:
            if not self._covers(module := str(value.__globals__.get("__name__"))):
                return ()
            # Methods, which are most functions, are replaced whole if at all.
            is_patchable = "." not in value.__qualname__ and not module.startswith("mpnb.")
            closure = (accessors.CLOSURE,) if value.__closure__ else ()
            if is_patchable:
                return (*closure, accessors.FUNCTION, accessors.FUNCTION_ATTRIBUTES)
            return closure
        if kind is identity.CachedFunction:
            if self._covers(str(getattr(value, "__module__", ""))):
                self._caches.setdefault(value, value.cache_info().misses)
            return ()
        if issubclass(kind, type):
            is_covered = self._covers(str(accessors.class_dict(value).get("__module__")))
            return accessors.of_definition(value) if is_covered else ()
        chosen: tuple[Accessor, ...] = self._accessors_of_instances(kind)
        return chosen if chosen and not self._is_anothers(value) else ()

    def _choose_accessors(self, kind: type) -> tuple[Accessor, ...]:
        homes = [exclusions.home_of_class(base) for base in accessors.bases_of(kind)]
        is_open = homes[0] in _CONTAINERS or not self._homes.isdisjoint(homes)
        if not is_open or issubclass(kind, ModuleType):
            return ()
        # Each worker runs in a context of its own.
        return tuple(a for a in accessors.of_instances(kind) if a is not accessors.CONTEXT_VALUE)

    def _is_anothers(self, value: object) -> bool:
        """Whether this is a module's namespace, or the baseline watches it for another module."""
        if type(value) is dict and "__spec__" in value:
            name = value.get("__name__")
            module = sys.modules.get(name) if type(name) is str else None
            return issubclass(type(module), ModuleType) and module_dict(module) is value
        is_watched = baseline.is_placed(id(value)) and baseline.accessors_of(value)
        return bool(is_watched) and not self._covers(baseline.module_of(value))

    def _poll(self, *, thoroughly: bool = True) -> dict[Part, Contents]:
        """Read what the objects that have ever changed hold now.

        With `thoroughly`, first search the batches for more such objects.
        """
        for batch in [b for b in self._batches if thoroughly and not b.is_unchanged()]:
            rest, changed = batch.split(lambda _: True)
            self._batches.remove(batch)
            self._batches += rest
            self._singles |= {
                (id(owner), batch.accessor): (owner, saved) for owner, saved in changed
            }
        return {part: part[1].read(owner) for part, (owner, _) in self._singles.items()}

    # What imports add.

    @contextlib.contextmanager
    def mode(self, *, is_lasting: bool) -> Iterator[None]:
        """Say whether the changes that this thread makes inside are to outlast the worker."""
        modes = self._modes.setdefault(threading.get_ident(), [])
        modes.append(is_lasting)
        try:
            self._follow_modes()
            yield
        finally:
            modes.pop()
            self._follow_modes()

    def _follow_modes(self) -> None:
        """Begin or end a period of lasting changes, which runs while any thread is in that mode."""
        with self._lock:
            is_lasting = any(modes[-1:] == [True] for modes in list(self._modes.values()))
            if is_lasting and self._before is None:
                self._before = self._poll()
            elif not is_lasting and (before := self._before) is not None:
                self._before = None
                self._keep_changes_since(before)

    def _keep_changes_since(self, before: dict[Part, Contents]) -> None:
        """Apply to the saved copy what has changed since `before`, so that a reset keeps it."""
        added = []
        for part, now in self._poll().items():
            owner, saved = self._singles[part]
            then = before.get(part, saved)
            if found := changes.between(owner, part[1], then, now, with_machinery=True):
                is_list = isinstance(saved, list)
                kept = _merged(saved, then, now) if is_list else changes.applied(saved, found)
                self._singles[part] = owner, kept
                added += [value for change in found for value in changes.new_values(change)]
        self._add(added)

    # Going back.

    def restore(self, *, thoroughly: bool) -> object:
        """Put back every object that has changed, and clear the caches that have been added to.

        Returns what was displaced. The caller keeps that until all is back, or a finalizer could
        run amid the writes.
        """
        displaced = self._poll(thoroughly=thoroughly)
        for part, now in displaced.items():
            owner, saved = self._singles[part]
            if not changes.are_equal(saved, now):
                changes.put_back(owner, part[1], saved)
        for cache, misses in self._caches.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()
                self._caches[cache] = 0
        return displaced


def _merged(saved: Any, then: Any, now: Any) -> list[object]:
    """Return a saved list, with the additions and removals that led from `then` to `now`."""
    had, has, was_saved = (set(map(id, each)) for each in (then, now, saved))
    of_the_worker = had - was_saved
    removed_by_the_worker = [value for value in saved if id(value) not in had | has]
    return [value for value in now if id(value) not in of_the_worker] + removed_by_the_worker
