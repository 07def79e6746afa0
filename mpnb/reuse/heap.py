"""A checkpoint of every Python object that the loaded modules reach, and the way back to it.

`sys.modules` is one of them, so to go back also forgets the modules that were imported since.
"""

from __future__ import annotations

import _thread
import collections
import functools
import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.reuse import buffers
from mpnb.reuse.buffers import Buffer
from mpnb.state.modules import baseline, changes, facets, native_state
from mpnb.state.modules.batches import Batch, batches_of
from mpnb.state.modules.facets import Contents, Facet

_BATCH = 256
_IMMUTABLE_TYPE = 1 << 8
_Cache: Any = type(functools.cache(len))
_LOCKS: dict[type, Callable[[Any], bool]] = {
    _thread.LockType: operator.methodcaller("locked"),
    _thread.RLock: operator.methodcaller("_is_owned"),
}


class Irreversible(Exception):
    """Something has changed that cannot be put back. Its text says what."""


def _is_same(now: Any, saved: Any) -> bool:
    if len(now) != len(saved) or not all(map(operator.is_, now, saved)):
        return False
    return type(now) is list or all(map(operator.is_, now.values(), saved.values()))


def _put_back(owner: Any, facet: Facet, now: Any, saved: Any) -> bool:
    """Returns whether anything differed."""
    dropped: list[Any]
    if type(now) is dict and len(now) >= len(saved) and all(map(operator.is_, now, saved)):
        # As usual, keys have only been added. A large table is then compared at the speed of C.
        dropped = list(itertools.islice(now, len(saved), None))
        differs = map(operator.is_not, now.values(), saved.values())
        put = list(itertools.compress(saved.items(), differs))
    else:
        found = changes.between(owner, facet, now, saved, with_machinery=True)
        dropped = [change.key for change in found if change.moved or change.new is changes.ABSENT]
        put = [(change.key, change.new) for change in found if change.new is not changes.ABSENT]
    for key in dropped:
        facet.drop(owner, key)
    for key, value in put:
        facet.put(owner, key, value)
    return bool(dropped or put)


@facets.per_type
def _facets_of_instances(kind: type) -> tuple[Facet, ...]:
    return (*facets.of_instances(kind), *buffers.of_instances(kind))


def _held_by_cache(cache: Any) -> list[Any]:
    """A bounded one keeps its dict in step with a list in C, so that must not be written to."""
    parts = gc.get_referents(cache)
    if cache.cache_info().maxsize is None:
        return parts
    links = (part for part in parts if type(part) is dict)
    table = next((d for d in links if all("_lru_list" in type(v).__name__ for v in d.values())), 0)
    return [part for part in parts if part is not table]


class Heap:
    def __init__(self, left_alone: Iterable[object]) -> None:
        self._read: dict[Facet, tuple[list[Any], list[Any]]] = collections.defaultdict(
            lambda: ([], [])
        )
        self._locks: list[Any] = []
        self._caches: list[Any] = []
        self._buffers: list[tuple[Any, Buffer, Contents, object]] = []
        # Its entries are dropped by their objects' deaths, which may come after a roll-back.
        seen = {id(weakref.finalize._registry), *map(id, left_alone)}  # type: ignore[attr-defined]
        # These are large, and are compared only if the baseline says that it has changed.
        self._tables = [(table, table.copy()) for table in baseline.tables()]
        self._revision = baseline.revision()
        seen.update(map(id, baseline.tables()))
        self._seen = seen
        self._walk(seen)
        self._batches: list[Batch] = []
        self._classes: dict[Batch, list[type]] = {}
        for facet, (owners, saved) in self._read.items():
            self._add_batches(facet, owners, saved)
        del self._read, self._seen
        self._held_locks = self._locked()
        self._misses = [cache.cache_info().misses for cache in self._caches]
        # Those that have changed once are likely to again, so they are compared one by one.
        self._restless: list[tuple[Any, Facet, Contents]] = []

    def _save(self, owner: Any, facet: Facet) -> Contents:
        contents = facet.read(owner)
        if not facet.is_fixed:
            owners, saved = self._read[facet]
            owners.append(owner)
            saved.append(contents)
        return contents

    def _walk(self, seen: set[int]) -> None:
        visitors: dict[int, Callable[[Any, list[Any]], object] | None] = {}
        layer: list[Any] = [sys.modules]
        met = []  # Kept, or another object could be given the id of one.
        while layer:
            below: list[Any] = []
            for value in layer:
                try:
                    visit = visitors[id(type(value))]
                except KeyError:
                    visit = visitors[id(type(value))] = self._visitor(type(value))
                    below.append(type(value))
                if visit and id(value) not in seen:
                    seen.add(id(value))
                    visit(value, below)
            met.append(layer)
            layer = below

    def _visitor(self, kind: type) -> Callable[[Any, list[Any]], object] | None:
        if kind is FunctionType:
            return self._visit_function
        if kind is tuple or kind is frozenset:
            return lambda value, below: below.extend(value)
        if issubclass(kind, type):
            return self._visit_class
        if issubclass(kind, ModuleType):
            return self._visit_module
        if kind is _Cache:
            return self._visit_cache
        if kind is Batch:  # They are many, and never change.
            return None
        if any(kind is lock for lock in _LOCKS):
            return lambda lock, _: self._locks.append(lock)
        if some := _facets_of_instances(kind):
            return functools.partial(self._visit, some)
        return None

    def _visit(self, some: tuple[Facet, ...], owner: Any, below: list[Any]) -> None:
        for facet in some:
            if facet is facets.CONTEXT_VALUE:  # Each worker runs in a context of its own.
                below += facets.slots_of(facet.read(owner))
                continue
            if isinstance(facet, Buffer):
                if not native_state.is_foreign_memory(owner):
                    self._buffers.append((owner, facet, facet.read(owner), facet.copy_of(owner)))
                continue
            contents = self._save(owner, facet)
            if not facet.is_named:
                below += contents
            if type(contents) is dict:
                below += contents.values()

    def _visit_module(self, module: ModuleType, below: list[Any]) -> None:
        if (key := id(identity.module_dict(module))) not in self._seen:
            self._seen.add(key)
            below += self._save(module, facets.VARIABLES).values()  # type: ignore[union-attr]

    def _visit_function(self, function: Any, below: list[Any]) -> None:
        below += function.__closure__ or ()
        below += function.__defaults__ or ()
        # Most functions are methods, which are replaced whole if at all.
        if "." not in function.__qualname__:
            below.append(function.__kwdefaults__)
            self._save(function, facets.FUNCTION)
            below += self._save(function, facets.FUNCTION_ATTRIBUTES).values()  # type: ignore[union-attr]

    def _visit_class(self, cls: Any, below: list[Any]) -> None:
        below += facets.bases_of(cls)
        if not vars(type)["__flags__"].__get__(cls) & _IMMUTABLE_TYPE:
            contents: Any = self._save(cls, facets.CLASS_ATTRIBUTES)
            below += contents.values()

    def _visit_cache(self, cache: Any, below: list[Any]) -> None:
        below += _held_by_cache(cache)
        if cache.cache_info().maxsize is not None:
            self._caches.append(cache)

    def _locked(self) -> list[bool]:
        return [_LOCKS[type(lock)](lock) for lock in self._locks]

    def _find_restless(self) -> None:
        for batch in [batch for batch in self._batches if not batch.is_unchanged()]:
            facet, owners, saved = batch.facet, [], []
            has_same_classes = all(
                map(operator.is_, map(type, batch.owners), self._classes.pop(batch))
            )
            if not has_same_classes and facet is not facets.VARIABLES:  # `__main__` is given one.
                raise Irreversible("an object's class was replaced")
            for owner, contents in batch.items():
                if _is_same(facet.read(owner), contents):
                    owners.append(owner)
                    saved.append(contents)
                else:
                    self._restless.append((owner, facet, contents))
            self._batches.remove(batch)
            # If none differs, one is often written to, and smaller batches will close in on it.
            self._add_batches(
                facet,
                owners,
                saved,
                len(owners) // 8 + 1 if len(owners) == len(batch.owners) else _BATCH,
            )

    def _add_batches(
        self, facet: Facet, owners: list[Any], saved: list[Any], size: int = _BATCH
    ) -> None:
        for batch in batches_of(facet, owners, saved, size):
            self._batches.append(batch)
            self._classes[batch] = list(map(type, batch.owners))

    def roll_back(self, *, thoroughly: bool = True) -> list[Any]:
        """Returns the objects that had changed. Unless `thoroughly`, it looks only at those that
        have changed before."""
        if thoroughly:
            self._check_c_state()
            self._find_restless()
        if baseline.revision() != self._revision:
            for table, saved in self._tables:
                _put_back(table, facets.ITEMS, table.copy(), saved)
        # Nothing is freed until all is back, since a finalizer could run amid the writes.
        displaced = [facet.read(owner) for owner, facet, _ in self._restless]
        return [
            owner
            for (owner, facet, saved), now in zip(self._restless, displaced, strict=True)
            if not _is_same(now, saved) and _put_back(owner, facet, now, saved)
        ]

    def _check_c_state(self) -> None:
        if self._locked() != self._held_locks:
            raise Irreversible("a module's lock is still held")
        for owner, facet, digest, copy in self._buffers:
            if facet.read(owner) != digest:
                if copy is None:
                    raise Irreversible(f"a module's {facet.name} was changed")
                facet.put(owner, None, copy)
        for number, cache in enumerate(self._caches):
            if cache.cache_info().misses != self._misses[number]:
                cache.cache_clear()
                self._misses[number] = 0
