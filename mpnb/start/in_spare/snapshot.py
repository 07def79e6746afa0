"""A copy of the state of a few modules, and the way back to it.

It is for the modules that the baseline leaves out, because every worker changes them: mpnb's own,
`__main__`, and those of the standard library that describe the process. A library that is imported
during a life stays, so what its import does to them is added to the copy.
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
    """Of the modules that `covers` picks by name, and of their instances and containers."""

    def __init__(
        self, covers: Callable[[str], bool], homes: set[str], left_alone: Iterable[object]
    ) -> None:
        """Instances are looked into if their class, or a base of it, is from one of `homes`."""
        self._covers, self._homes = covers, homes
        self.seen = {id(value): value for value in left_alone}
        self._names: set[str] = set()
        self._batches: list[SavedSlots] = []
        self._singles: dict[Part, tuple[Any, Contents]] = {}  # Those that have ever changed.
        self._caches: dict[Any, int] = {}  # Each `lru_cache`, with its count of misses.
        self._accessors_of_instances = accessors.per_type(self._choose_accessors)
        self._lock, self._modes = threading.RLock(), dict[int, list[bool]]()
        self._before: dict[Part, Contents] | None = None  # While changes are lasting.
        self._add([])

    # Taking it.

    def _add(self, values: list[Any]) -> None:
        """Copy the state of these objects, and of the modules that are new."""
        new = sys.modules.keys() - self._names
        self._names |= new
        modules = (sys.modules.get(name) for name in new if self._covers(name))
        read: dict[Accessor, list[tuple[Any, Contents]]] = collections.defaultdict(list)
        for module in modules:
            if issubclass(type(module), ModuleType) and id(module) not in self.seen:
                self.seen[id(module)] = module
                read[VARIABLES].append((module, contents := VARIABLES.read(module)))
                values += contents.values()
        for value in values:
            if id(value) not in self.seen and (some := self._accessors_of(value)):
                self.seen[id(value)] = value
                for accessor in some:
                    read_now = accessor.read(value)
                    values += read_now.values() if isinstance(read_now, dict) else read_now
                    if not accessor.is_fixed:
                        read[accessor].append((value, read_now))
        for accessor, pairs in read.items():
            owners, saved = map(list, zip(*pairs, strict=True))
            self._batches += batches_of(accessor, owners, saved)

    def _accessors_of(self, value: Any) -> tuple[Accessor, ...]:
        kind = type(value)
        if kind is FunctionType:
            if not self._covers(module := str(value.__globals__.get("__name__"))):
                return ()
            # Methods, which are most functions, are replaced whole if at all.
            is_patchable = "." not in value.__qualname__ and not module.startswith("mpnb.")
            closure = (accessors.CLOSURE,) * bool(value.__closure__)
            return (
                (*closure, accessors.FUNCTION, accessors.FUNCTION_ATTRIBUTES)
                if is_patchable
                else closure
            )
        if kind is identity.CachedFunction:
            if self._covers(str(getattr(value, "__module__", ""))):
                self._caches.setdefault(value, value.cache_info().misses)
            return ()
        if issubclass(kind, type):
            is_covered = self._covers(str(accessors.class_dict(value).get("__module__")))
            return accessors.of_definition(value) if is_covered else ()
        some: tuple[Accessor, ...] = self._accessors_of_instances(kind)
        return some if some and not self._is_anothers(value) else ()

    def _choose_accessors(self, kind: type) -> tuple[Accessor, ...]:
        homes = [exclusions.home_of_class(base) for base in accessors.bases_of(kind)]
        is_open = homes[0] in _CONTAINERS or not self._homes.isdisjoint(homes)
        if not is_open or issubclass(kind, ModuleType):
            return ()
        # Each worker runs in a context of its own.
        return tuple(f for f in accessors.of_instances(kind) if f is not accessors.CONTEXT_VALUE)

    def _is_anothers(self, value: Any) -> bool:
        """A module's namespace, or an object that the baseline watches for another module."""
        if type(value) is dict and "__spec__" in value:
            module = sys.modules.get(name) if type(name := value.get("__name__")) is str else None
            return issubclass(type(module), ModuleType) and module_dict(module) is value
        is_watched = baseline.is_placed(id(value)) and baseline.accessors_of(value)
        return bool(is_watched) and not self._covers(baseline.module_of(value))

    def _poll(self, *, thoroughly: bool = True) -> dict[Part, Contents]:
        """What the objects that have ever changed hold now. Only `thoroughly` does it find more."""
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
        with self._lock:
            is_lasting = any(modes[-1:] == [True] for modes in list(self._modes.values()))
            if is_lasting and self._before is None:
                self._before = self._poll()
            elif not is_lasting and (before := self._before) is not None:
                self._before = None
                self._keep_changes_since(before)

    def _keep_changes_since(self, before: dict[Part, Contents]) -> None:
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
        """Returns what it has displaced. Keep that until all is back, or a finalizer could run
        amid the writes."""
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


def _merged(saved: Any, then: Any, now: Any) -> list[Any]:
    """A saved list, with the additions and removals that took the live one from `then` to `now`."""
    had, has, was_saved = (set(map(id, each)) for each in (then, now, saved))
    of_the_worker = had - was_saved
    removed_by_the_worker = [value for value in saved if id(value) not in had | has]
    return [value for value in now if id(value) not in of_the_worker] + removed_by_the_worker
