"""Puts installed packages back as their imports left them, and forgets the user's modules.

The rule is the kernel's, run backwards: a change is put back if it would have been sent to a
worker. So a package in Python loses all its changes, and a native one keeps its private state.
"""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.start.reuse import Irreversible, rule_out
from mpnb.state.modules import (
    accessors,
    baseline,
    changes,
    import_hook,
    native_state,
    policy,
    strays,
    updates,
)
from mpnb.state.modules.accessors import Contents
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change, Slot

IMPORT_IT = "import it in a cell too, so that workers have it from the start"
_SEARCH_LIMIT = 20_000  # Objects.


def held_by(roots: Iterable[object]) -> Iterator[object]:
    """Yield these objects and what they refer to, nearest first, up to a limit.

    The search does not go through code, modules or frames.
    """
    waiting, seen = list(roots), set()
    for value in itertools.islice(waiting, _SEARCH_LIMIT):
        if type(value) not in paths.ATOMS and id(value) not in seen:
            seen.add(id(value))
            yield value
            if not (
                identity.is_definition(value) or issubclass(type(value), ModuleType | FrameType)
            ):
                waiting += gc.get_referents(value)


def _is_locked(lock: Any) -> bool:
    return bool(lock._is_owned() if hasattr(lock, "_is_owned") else lock.locked())


class Libraries:
    """Puts installed packages back, by comparing them with the baseline that their imports left."""

    def __init__(self, is_elsewhere: Callable[[str], bool]) -> None:
        """`is_elsewhere` picks the packages that a snapshot puts back."""
        self._is_elsewhere = is_elsewhere
        self._versions = {name: package.version for name, package in baseline.packages.items()}
        self._free_locks = [lock for lock in baseline.locks if not _is_locked(lock)]
        self._random_states: dict[int, object] = {}
        self._kept: dict[Part, Contents] = {}  # What the last reset left, where that is a change.
        self._effects: list[list[Change]] = []  # Of this worker's imports of the user's modules.
        self._given: set[Slot] = set()  # What the kernel's updates have set in this worker.
        self.shut_down: set[str] = set()  # The packages that gave this worker an exit handler.
        self.note_random_states()

    def _installed(self) -> list[Package]:
        packages = list(baseline.packages.values())
        return [p for p in packages if not (p.is_own or self._is_elsewhere(p.name))]

    # While a worker runs.

    def note_random_states(self) -> None:
        """Save the state of the generators that imports have made.

        The baseline has only their digests.
        """
        for package in self._installed():
            for key in package.random.keys() - self._random_states.keys():
                generator = baseline.placed_object(key)
                for accessor in native_state.of_instances(type(generator)):
                    self._random_states[key] = accessor.get_state(generator)

    def note_effect(self, of_object: list[Change], stage: import_hook.Stage) -> None:
        """Note that an import has changed one object of a module that was there before it.

        The effect of the user's own module is undone at the reset. That of a library which a task
        imports would stay, so it may rule out reuse.
        """
        package = baseline.package_holding(of_object[0].owner)
        if stage.is_own:
            self._effects.append(of_object)
        elif stage.is_by_user and package and not package.is_own:
            changed = [change for change in of_object if policy.needs_its_import(package, change)]
            if changed:
                what = policy.listing(changed)
                rule_out(f"a task imported {stage.name}, which changes {what}", IMPORT_IT)

    def kept_objects(self) -> set[int]:
        """Return the ids of what packages have stored since their imports, and what that holds."""
        found = (change for package in self._installed() for change in baseline.changes_in(package))
        stored = (changes.new_values(change) for change in found)
        return {id(value) for values in stored for value in held_by(values)}

    def check(self) -> None:
        """Raise if the packages cannot be put back.

        Call it while this worker's updates are still known.
        """
        self._given = updates.given_slots()
        for package in list(baseline.packages.values()):
            if package.is_own and package.is_native:
                raise Irreversible(f"your {package.name} has native code, which cannot be unloaded")
            if package.version != self._versions.get(package.name, 0) and not package.is_own:
                raise Irreversible(f"{package.name} was imported a second time")
        if any(map(_is_locked, self._free_locks)):
            raise Irreversible("a module's lock is still held")

    # The reset.

    def restore(self) -> None:
        with baseline.lock:
            while self._effects:
                baseline.take_back(self._effects.pop())
            for package in self._installed():
                if touched := baseline.poll(package):
                    self._restore_package(package, touched)
            self._forget_own_modules()
        self.shut_down.clear()

    def _restore_package(
        self, package: Package, touched: list[tuple[object, accessors.Accessor]]
    ) -> None:
        """Put back the chosen changes to a package, skipping what is as the last reset left it."""
        parts = [
            (owner, accessor)
            for owner, accessor in touched
            if (kept := self._kept.get((id(owner), accessor))) is None
            or not changes.are_equal(kept, accessor.read(owner))
        ]
        found = [change for part in parts for change in baseline.differences(*part)]
        for of_object in changes.by_object(self._chosen(package, found)):
            self._put_back(package, of_object)
        self._kept |= {(id(owner), accessor): accessor.read(owner) for owner, accessor in parts}

    def _chosen(self, package: Package, found: list[Change]) -> list[Change]:
        """Choose which of a package's changes to undo, or raise if one must be and cannot."""
        given = [change for change in found if change.slot in self._given]
        rest = [c for c in found if not (c.slot in self._given or policy.is_noise(c))]
        if package.name in self.shut_down:
            if package.is_native:
                raise Irreversible(f"the exit handler of {package.name} has run")
            return given + rest
        selection = policy.select(package, rest) if rest else policy.Selection([])
        if selection.warned:
            raise Irreversible(f"the change to {policy.listing(selection.warned)} cannot be undone")
        # A result in a cache may rest on a setting that is being put back.
        caches = [c for c in rest if c.accessor is native_state.CACHE and not package.is_native]
        chosen = {id(change): change for change in (*given, *selection.follow, *caches)}
        return list(chosen.values())

    def _put_back(self, package: Package, of_object: list[Change]) -> None:
        """Undo the changes to one object."""
        owner, accessor, _, old, *_ = of_object[0]
        is_lost = any(baseline.dereference(change.old) is UNKNOWN for change in of_object)
        is_registered = accessor is accessors.DISPATCH and any(c.old is ABSENT for c in of_object)
        if accessor is native_state.CACHE:
            owner.cache_clear()
        elif isinstance(accessor, native_state.Generator):
            accessor.set_state(owner, self._random_states[id(owner)])
        elif is_lost or isinstance(accessor, native_state.Use):
            raise Irreversible(f"the change to {policy.listing(of_object)} cannot be undone")
        elif accessor is native_state.BYTES:
            accessor.put(owner, None, old)
        else:
            if is_registered:
                _unregister(owner, [change.key for change in of_object if change.old is ABSENT])
            self._put_back_slots(owner, accessor, of_object)

    @staticmethod
    def _put_back_slots(
        owner: object, accessor: accessors.Accessor, of_object: list[Change]
    ) -> None:
        """Restore a list whole, or the changed entries of a table, in their imported order."""
        imported: Any = baseline.original(owner, accessor)
        if isinstance(imported, list):
            accessor.put(owner, None, list(map(baseline.dereference, imported)))
            return
        undone: Any = changes.applied(accessor.read(owner), changes.reversed_(of_object))
        in_order = {key: undone[key] for key in imported if key in undone} | undone
        changes.put_back(owner, accessor, {k: baseline.dereference(v) for k, v in in_order.items()})

    def _forget_own_modules(self) -> None:
        for package in baseline.own_packages():
            for name in package.modules:
                sys.modules.pop(name, None)
        baseline.remove_own_packages()
        strays.forget_removed()

    def clear_caches_holding(self, is_unwanted: Callable[[object], bool]) -> None:
        """Clear each `lru_cache` that holds an unwanted object.

        Those of native packages are otherwise left as they are.
        """
        for package in self._installed():
            for cache, accessor in baseline.touched(package):
                if accessor is native_state.CACHE and any(
                    map(is_unwanted, held_by(gc.get_referents(cache)))
                ):
                    cache.cache_clear()


def _unregister(function: Any, kinds: list[type]) -> None:
    """Remove types from a `singledispatch` function, whose table shows only as a read-only view."""
    [registry] = gc.get_referents(function.registry)
    for kind in kinds:
        del registry[kind]
    function._clear_cache()
