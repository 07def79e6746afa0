"""Gathers one package's changes into units, in the kernel, before any is chosen or packed."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mpnb.serialize import caches, paths
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import addresses, baseline, changes, native_state, policy, setups
from mpnb.state.modules.accessors import Contents
from mpnb.state.modules.baseline import Effect, Package, Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change, Slot
from mpnb.state.modules.updates import DATA, Content
from mpnb.state.pickled_globals import PickledGlobal
from mpnb.state.staleness import SentValue

_SHORT = 1000  # Bytes. A smaller constant goes in the update itself.
_LOOKED_AT = 64  # Of a unit's changes, at the end of each cell.


def _held_by(change: Change) -> list[object]:
    """Return the objects that are sent for a change. For a list, that is every element."""
    return list(change.new) if change.is_list else changes.new_values(change)


@dataclass(eq=False)
class Unit:
    """The changes to one variable, attribute or container."""

    changes: list[Change]
    until: str | None = None  # The module or setup cell that makes it for itself, if it is run.
    sent_value: SentValue | None = None  # Tells whether its values have been changed in place.
    source: tuple[PickledGlobal, int] | None = None  # Its pickle, and its place in that.
    is_inherited: bool = False  # Whether the workers were forked with it.

    @property
    def first(self) -> Change:
        return self.changes[0]

    @property
    def module(self) -> str:
        return baseline.module_of(self.first.owner)

    @property
    def is_short(self) -> bool:
        """Whether it is one small constant, which needs no pickle of its own."""
        new = self.first.new
        is_constant = new is ABSENT or (type(new) in paths.ATOMS and sys.getsizeof(new) < _SHORT)
        return is_constant and self.first.accessor.is_named and not self.first.moved

    @property
    def is_overwritten(self) -> bool:
        """Whether it is data that a worker copies into the object which its own import made."""
        return self.first.accessor is DATA and native_state.can_overwrite(self.first.owner)

    def copied_values(self) -> list[Any]:
        """Return the objects in this unit that workers get copies of."""
        if self.first.accessor is native_state.CACHE:
            return caches.entries_of(self.first.owner)
        if self.first.accessor is DATA:
            return [self.first.owner]
        held = (value for change in self.changes for value in _held_by(change))
        return [v for v in held if type(v) not in paths.ATOMS and not baseline.is_placed(id(v))]

    def holds_the_same(self, other: Unit) -> bool:
        """Whether two units put the same objects in the same slots."""
        if (self.until, len(self.changes)) != (other.until, len(other.changes)):
            return False
        pairs = zip(self.changes, other.changes, strict=True)
        return all(changes.same(a.key, b.key) and b.leaves(a.new) for a, b in pairs)

    def has_lapsed(self) -> bool:
        """Whether the module has let go of something that this unit holds."""
        owner, accessor, *_ = self.first
        if accessor is DATA:
            places = baseline.lineage(owner)
            return not (places and all(map(baseline.is_unchanged, places[:-1])))
        if self.first.is_list:
            return not self.first.leaves(accessor.read(owner))
        held = (change for change in self.changes[:_LOOKED_AT] if change.new is not ABSENT)
        try:
            return not all(change.leaves(accessor.get(owner, change.key)) for change in held)
        except LookupError:
            return True

    def content(self) -> Content:
        """Return what a worker must write and remove to repeat these changes."""
        owner, accessor, *_ = self.first
        if accessor is native_state.CACHE:
            return Content([(None, caches.entries_of(owner))], [])
        put = [(change.key, change.new) for change in self.changes if change.new is not ABSENT]
        dropped = [change.key for change in self.changes if change.new is ABSENT]
        # Where the baseline does not know what an import has, it does not know the order either.
        is_table = accessor.is_ordered and not accessor.is_named
        has_moved = any(c.moved or (is_table and c.old is UNKNOWN) for c in self.changes)
        return Content(put, dropped, list(accessor.read(owner)) if has_moved else None)


@dataclass
class Draft:
    """All that a package's workers should be given, if the policy allows it."""

    package: Package
    changes: list[Change] = field(default_factory=list)
    until: dict[Slot, str] = field(default_factory=dict)  # See `Unit.until`.
    # By module: the user's modules whose imports put their own objects in it.
    makers: dict[str, list[str]] = field(default_factory=dict)

    def units(self, chosen: Iterable[Change]) -> dict[Slot, Unit]:
        """Group some of the draft's changes into units."""
        units: dict[Slot, Unit] = {}
        for change in chosen:
            if change.slot not in units:
                units[change.slot] = Unit([], self.until.get(change.slot))
            units[change.slot].changes.append(change)
        return units

    def add_changes(self, per_thread: dict[Part, Contents], sent: Iterable[Slot]) -> None:
        """Add the changes that the package's last poll found, and the data that is not watched.

        `per_thread` is read in place of the objects that differ in each thread. `sent` has the
        slots of the units that the workers have been given.
        """
        package = self.package
        data = list(package.data) if package.is_own or not package.is_native else []
        # Data that has been sent once goes again, since it may have been changed back.
        data += [key for key, accessor, _ in sent if accessor is DATA]
        for owner, accessor in baseline.touched(package):
            part = id(owner), accessor
            before = addresses.as_imported(owner, accessor)
            now = per_thread[part] if part in per_thread else accessor.read(owner)
            for change, cell in setups.before_setups(changes.between(owner, accessor, before, now)):
                if accessor is native_state.BYTES:
                    data.append(id(owner))
                elif not policy.is_noise(change) and (not cell or can_cross(_held_by(change))):
                    self._add(change, cell)
        for value in map(baseline.placed_object, dict.fromkeys(data)):
            if value is not UNKNOWN:
                self._add(Change(value, DATA, None, UNKNOWN, value))

    def _add(self, change: Change, until: str | None = None) -> None:
        self.changes.append(change)
        if until:
            self.until[change.slot] = until

    def add_effects(self) -> None:
        """Add what the imports of the user's modules did to this package.

        A plain value is sent, which spares workers the import. For anything else they import its
        maker.
        """
        changed = {change.slot for change in self.changes}
        by_slot: dict[Slot, tuple[Change, list[str]]] = {}  # With the modules that made each.
        for effect in self.package.effects:
            for change in _changes_by(effect):
                if policy.needs_its_import(self.package, change):
                    _, makers = by_slot.setdefault(change.slot, (change, []))
                    makers.append(effect.maker)
        for slot, (change, makers) in by_slot.items():
            if change.accessor.is_named and policy.is_plain(change.new):
                if slot not in changed:
                    self._add(change, until=makers[-1])
                continue
            self.makers.setdefault(baseline.module_of(change.owner), []).extend(makers)
            # A worker may import the makers of one list in another order.
            is_shared_list = change.is_list and len(set(makers)) > 1
            if is_shared_list and slot not in changed and _can_be_told_apart(change.new):
                self.changes.append(change)


def _changes_by(effect: Effect) -> list[Change]:
    """Return an effect as changes, with the values that the baseline has now."""
    maker, owner, accessor, keys = effect
    after = baseline.original(owner, accessor)
    if after is None or maker not in sys.modules:
        return []
    if isinstance(after, list):
        return [Change(owner, accessor, None, [], after)]
    return [
        Change(owner, accessor, k, ABSENT, baseline.dereference(after.get(k, ABSENT))) for k in keys
    ]


def _can_be_told_apart(elements: list[object]) -> bool:
    """Whether a worker could find each placed element by its features, whatever their order."""
    features = [addresses.features_of(e) for e in elements if baseline.is_placed(id(e))]
    return len(set(features)) == len(features)
