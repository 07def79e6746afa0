"""What one group of workers has of the modules here, and the updates that bring it up to date.

Installed packages' changes are packed as the workers start. One of the user's own packages is not
even compared until a pickle has *reached* it, or a worker that has imported it asks.

The changes to one variable, attribute or container are a *unit*. A unit is packed again only when
it changes, and each module's update refers to the pickles that hold its current units. So an older
value is let go of as soon as no unit needs it.
"""

from __future__ import annotations

import operator
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from mpnb.base import log
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import identity
from mpnb.serialize import caches, paths, reducers
from mpnb.serialize.calls import Call
from mpnb.serialize.pickler import can_cross
from mpnb.state import imports
from mpnb.state.modules import (
    addresses,
    baseline,
    changes,
    comparison,
    exclusions,
    facets,
    import_hook,
    native_state,
    policy,
    setups,
    updates,
)
from mpnb.state.modules.addresses import Address
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change, Slot
from mpnb.state.modules.exclusions import package_of
from mpnb.state.modules.facets import VARIABLES, Contents
from mpnb.state.modules.policy import Problem, Selection
from mpnb.state.modules.updates import DATA, Catalogue, Content, Edit, Notice, Update, Values
from mpnb.state.pickled_globals import PickledGlobal, Reference
from mpnb.state.staleness import SentValue

_SHALLOW = 3  # A module, its variable, and an attribute of that.
_KEYS = 64

# By slot, the id of a value that a library made for itself and that cannot be pickled.
_refused: dict[Slot, int] = {}


class _Globals(Protocol):
    """The sender of globals, among whose pickles the updates go."""

    dry: bool
    lasting: bool

    def pack_for_module(self, root: object, roots: paths.Naming) -> PickledGlobal: ...

    def set_update(self, module: str, update: PickledGlobal) -> None: ...

    def hold(self, definition: object) -> None: ...

    def cells_defining(self, pickled: PickledGlobal) -> frozenset[str]: ...


@dataclass(eq=False)
class _Unit:
    changes: list[Change]
    until: str | None = None
    sent_value: SentValue | None = None
    source: tuple[PickledGlobal, int] | None = None  # Its pickle, and its place in that.
    is_inherited: bool = False

    def values(self) -> list[Any]:
        owner, facet, *_ = self.changes[0]
        if facet is native_state.CACHE:
            return caches.entries_of(owner)
        found = (value for change in self.changes for value in _held(change))
        return [v for v in found if type(v) not in paths.ATOMS and (facet is DATA or not baseline.is_placed(id(v)))]

    def is_like(self, other: _Unit) -> bool:
        pairs = zip(self.changes, other.changes, strict=False)
        return (self.until, len(self.changes)) == (other.until, len(other.changes)) and all(
            changes.same(a.key, b.key) and b.leaves(a.new) for a, b in pairs
        )

    def content(self) -> Content:
        owner, facet, *_ = self.changes[0]
        if facet is native_state.CACHE:
            return Content([(None, caches.entries_of(owner))], [])
        put = [(change.key, change.new) for change in self.changes if change.new is not ABSENT]
        dropped = [change.key for change in self.changes if change.new is ABSENT]
        has_moved = any(change.moved for change in self.changes)
        return Content(put, dropped, list(facet.read(owner)) if has_moved else None)


def _held(change: Change) -> list[Any]:
    return change.new if change.is_list else [change.key, *[change.new] * (change.new is not ABSENT)]


@dataclass
class _Sent:
    """What the workers have of one package."""

    version: int
    units: dict[Slot, _Unit] = field(default_factory=dict)
    updates: dict[str, tuple[list[_Unit], list[str]]] = field(default_factory=dict)  # By module.
    is_withheld: bool = False


class ModulesSender:
    def __init__(self, globals_sender: _Globals) -> None:
        # A cycle would keep the pool's shared memory until the next collection.
        self._globals: _Globals = weakref.proxy(globals_sender)
        self._token = os.getpid(), id(self)
        self._sent: dict[str, _Sent] = {}
        self._notices: dict[str, Notice] = {}
        self.reached: set[str] = set()
        self._corrections: dict[str, int] = {}  # Of each package, when it was last compared.
        self._due: list[str] = []
        self._displaced: dict[int, tuple[object, Address]] = {}
        self._diverged: dict[str, set[int]] = {}
        self._copying: set[int] = set()
        self._is_packing = False
        self.per_thread: dict[Part, Contents] = {}  # As the thread that gave the work has them.
        self.catalogue: Catalogue | None = None
        self.withheld: set[tuple[str, str]] = set()  # Variables, each with its module's name.
        self.lists_subclasses = False
        self.problems: list[Problem] = []
        self.sizes: list[tuple[str, int]] = []

    def take_over(self, other: ModulesSender) -> None:
        """Serve the workers of another sender, which have been given all that it packed."""
        self.reached, self._corrections = other.reached, other._corrections
        self.per_thread, self.catalogue = other.per_thread, other.catalogue and other.catalogue._replace(notices={})

    # What has changed.

    def _changes_of(self, package: Package) -> tuple[list[Change], dict[Slot, str]]:
        """With the names of the imports and setup cells that make some of them for themselves."""
        found, until = [], {}
        for owner, facet in baseline.poll(package):
            now = self.per_thread.get((id(owner), facet))
            before: Any = baseline.original(owner, facet)
            some = changes.between(owner, facet, before, facet.read(owner) if now is None else now)
            for change, cell in setups.before_setups(some):
                if not policy.is_noise(change) and not (cell and not can_cross(_held(change))):
                    found.append(change)
                    until |= {change.slot: cell} if cell else {}
        was_sent = self._sent[package.name].units if package.name in self._sent else {}
        data = [*package.data, *(slot[0] for slot in was_sent if slot[1] is DATA)]
        data += [id(change.owner) for change in found if change.facet is native_state.BYTES]
        found = [change for change in found if change.facet is not native_state.BYTES]
        for value in map(baseline.placed, dict.fromkeys(data)):
            if value is not UNKNOWN and (package.is_own or baseline.original(value, native_state.BYTES) or not package.is_native):
                found.append(Change(value, DATA, None, UNKNOWN, value))
        return found, until

    def _effects_on(self, package: Package, found: list[Change], until: dict[Slot, str]) -> dict[str, list[str]]:
        """What the user's imports did to it. A plain value is added to `found`. For anything else
        a worker must import the module that made it, so those are returned."""
        needed: dict[str, list[str]] = {}
        changed, first_maker = {change.slot for change in found}, dict[int, str]()
        for maker, owner, facet, keys in package.effects:
            before: Any = baseline.original(owner, facet)
            for key in keys if before is not None and maker in sys.modules else ():
                new = before if isinstance(before, list) else baseline.strong(before.get(key, ABSENT))
                change = Change(owner, facet, key, [] if isinstance(before, list) else ABSENT, new)
                if not policy.needs_its_import(package, change):
                    continue
                if not (facet.is_named and policy.is_plain(new)):
                    needed.setdefault(baseline.module_of(owner), []).append(maker)
                    # A worker may import several makers of one list in another order.
                    if change.is_list and first_maker.setdefault(id(owner), maker) != maker:
                        found += [change] * (change.slot not in changed and _are_distinct(new))
                        changed.add(change.slot)
                elif change.slot not in changed:
                    found[:] = [other for other in found if other.slot != change.slot]
                    found.append(change)
                    until[change.slot] = maker
        return needed

    def _draft(self, package: Package) -> tuple[list[Change], dict[Slot, str], dict[str, list[str]]]:
        with baseline.lock:
            found, until = self._changes_of(package)
            return found, until, self._effects_on(package, found, until)

    @staticmethod
    def _units(chosen: list[Change], until: dict[Slot, str]) -> dict[Slot, _Unit]:
        units: dict[Slot, _Unit] = {}
        for change in chosen:
            units.setdefault(change.slot, _Unit([], until.get(change.slot))).changes.append(change)
        return units

    # Forked workers.

    def inherit(self) -> None:
        """For workers that are about to be forked, and so to have it all."""
        updates.senders[self._token] = self
        imports.watch_modules()
        import_hook.catch_up()
        for package in list(baseline.packages.values()):
            if not package.data and baseline.is_untouched(package):
                continue
            # The fork is exact regardless. `catch_up` reports what cannot be compared.
            with log.ignoring(Exception, doing=f"noting what fork gives of {package.name}"):
                with baseline.lock:
                    found, until = self._changes_of(package)
                if units := self._units(found, until):
                    self._sent[package.name] = _Sent(package.version, units)
                for unit in units.values():
                    unit.is_inherited = True
                    if (package.is_own or len(units) < _KEYS) and (values := unit.values()):
                        unit.sent_value = SentValue(values, sampled=True)

    def inherited(self, module: str) -> list[list[Change]]:
        """In a forked worker: the changes that it began with."""
        units = self._sent[package_of(module)].units if package_of(module) in self._sent else {}
        return [u.changes for u in units.values() if baseline.module_of(u.changes[0].owner) == module]

    # Sending.

    def catch_up(self) -> None:
        """Pack what the workers lack of installed packages, and of own ones that they need."""
        imports.watch_modules()
        import_hook.catch_up()
        self.per_thread = {(id(o), facet): facet.read(o) for o, facet in baseline.per_thread_parts()}
        with baseline.lock:
            self._due = [p.name for p in list(baseline.packages.values()) if self._is_worth_a_look(p)]
        self._make_catalogue()
        self.send_due()

    def _is_worth_a_look(self, package: Package) -> bool:
        if package.is_own:
            return package.name in self.reached
        self._corrections[package.name] = package.corrections
        return bool(package.name in self._sent or package.effects or package.data or not baseline.is_untouched(package))

    def reach(self, packages: Iterable[str]) -> None:
        """The work needs these, and so the other own packages that they import."""
        waiting = [name for name in packages if name not in self.reached]
        for name in waiting:
            package = baseline.packages.get(name)
            if package and package.is_own and name not in self.reached:
                self.reached.add(name)
                self._due.append(name)
                waiting += imports.imported_by(name)
                self.lists_subclasses |= imports.mentions(name, b"__subclasses__")

    def listed_classes(self) -> list[type]:
        """The classes of the user's packages, and their descendants, if their code may list those."""
        modules = (m for name in self.reached if self.lists_subclasses for m, _ in baseline.packages[name].modules.values())
        values = (value for module in modules for value in list(vars(module).values()))
        found = [v for v in values if issubclass(type(v), type) and exclusions.home_of(v) in self.reached]
        for cls in found:
            found += [child for child in type.__subclasses__(cls) if child.__module__ == "__main__"]
        return found

    def answer(self, request: updates.FetchModules) -> None:
        if host.in_worker:
            for name in request.needed:
                imports.import_quietly(name)
            for owner, facet in baseline.per_thread_parts():
                self.per_thread.setdefault((id(owner), facet), facet.read(owner))
            self._due += baseline.packages.keys() & set(map(package_of, request.needed))
        comparison.settle(request.differences)
        for name, reason in request.failures.items():
            self._report_failure(baseline.packages[name], reason)
        self.reach(map(package_of, [*request.needed, *request.differences]))
        for name in set(map(package_of, request.differences)).difference(self._due):
            self._due += [name] * (baseline.packages[name].corrections != self._corrections.get(name, 0))
        self._make_catalogue()
        self.send_due()

    def _report_failure(self, package: Package, reason: str) -> None:
        chosen = policy.select(package, self._draft(package)[0]).follow
        if meant := [c for c in chosen if package.is_own or policy.is_configured(package, c)]:
            why = f"it could not be repeated there ({reason}). They keep their own import."
            self._warn(package, Selection([], meant, why))

    def send_due(self) -> bool:
        """Returns whether there was anything to look at."""
        if not (self.catalogue and self._due):
            return False  # Forked workers have it all, until a later cell.
        while self._due:
            package = baseline.packages[self._due.pop(0)]
            try:
                self._send(package)
            except Exception as error:  # One odd object must not stop every pool.
                log.logger.debug("Comparing %s failed.", package.name, exc_info=True)
                why = f"it could not be compared with its import ({one_line(error)})."
                self.problems.append(Problem(package.name, package.name, None, why))
        self._make_catalogue()
        return True

    def _make_catalogue(self) -> None:
        own = {package.name for package in baseline.own_packages()}
        times = dict(import_hook.imported_at)
        unsent = frozenset(own - self.reached | (updates.not_imported() if host.in_worker else set()))
        self.catalogue = Catalogue(self._token, dict(self._notices), unsent, comparison.due(), times)

    def _send(self, package: Package) -> None:
        self._corrections[package.name] = package.corrections
        found, until, needed = self._draft(package)
        if not (found or needed or package.name in self._sent):
            return
        sent = self._sent.setdefault(package.name, _Sent(package.version))
        if sent.version != package.version:
            sent.units = {s: u for s, u in sent.units.items() if baseline.is_placed(s[0]) and s[1] is not VARIABLES}
            sent.version = package.version
        known = {s: u for s, u in self._units(found, until).items() if self._is_current(package, sent.units.get(s), u)}
        inherited = {slot for slot in known if sent.units[slot].is_inherited}
        selection = policy.select(package, [c for c in found if c.slot not in inherited])
        if culprits := [c for c in selection.follow if _refused.get(c.slot) == id(c.new)]:
            selection = policy.without(package, selection.follow, culprits, "it cannot be pickled.")
        while True:
            self._warn(package, selection)
            sent.is_withheld = bool(selection.warned and not selection.follow)
            units = self._units(selection.follow, until)
            units |= {slot: sent.units[slot] for slot in units.keys() & known.keys()}
            # What a fork inherited is not taken back merely because its change cannot follow.
            units = {c.slot: unit for c in found if (unit := sent.units.get(c.slot)) and unit.is_inherited} | units
            self._note_withheld(package, [change for change in found if change.slot not in units])
            if sent.is_withheld and sent.units:
                return  # They keep what they have.
            try:
                return self._pack(package, sent, units, needed)
            except paths.Refused as refused:
                selection = self._after_refusal(package, selection.follow, refused)

    def _is_current(self, package: Package, sent: _Unit | None, now: _Unit) -> bool:
        if sent is None or not sent.is_like(now):
            return False
        if sent.sent_value is None:
            return True
        is_thorough = package.is_own or sent.sent_value.take_turn(idle=True)
        return not sent.sent_value.differs(sent.values(), thorough=is_thorough)

    def _after_refusal(self, package: Package, tried: list[Change], refused: paths.Refused) -> Selection:
        culprits = [c for c in tried if not can_cross(_Unit([c]).values())] or tried
        selection = policy.without(package, tried, culprits, refused.failure.headline)
        if not selection.warned:  # To find out again would slow every pool.
            _refused.update({change.slot: id(change.new) for change in culprits})
        return selection

    def _warn(self, package: Package, selection: Selection) -> None:
        if warned := selection.warned:
            cell = policy.cell_of(package, warned)
            self.problems.append(Problem(package.name, policy.listing(warned), cell, selection.why))

    def _note_withheld(self, package: Package, some: list[Change]) -> None:
        self.withheld = {pair for pair in self.withheld if package_of(pair[0]) != package.name}
        self.withheld |= {(baseline.module_of(c.owner), c.key) for c in some if c.facet is VARIABLES}
        diverged = self._diverged[package.name] = set()
        for change in some:
            owner = change.owner if change.facet is not native_state.CACHE else None
            while owner is not None and type(owner) is not str:
                diverged.add(id(owner))
                owner = baseline.holder_of(owner)

    def _pack(self, package: Package, sent: _Sent, units: dict[Slot, _Unit], needed: dict[str, list[str]]) -> None:
        wanted = {module: (list[_Unit](), needed.get(module, [])) for module in [*sent.updates, *needed]}
        for slot, unit in units.items():
            wanted.setdefault(baseline.module_of(baseline.placed(slot[0])), ([], []))[0].append(unit)
        for slot, unit in sent.units.items():
            if unit.source and units.get(slot) is not unit:
                unit.source[0].clock = 0  # Later pickles must not refer to its objects.
        reverted = {baseline.module_of(u.changes[0].owner) for s, u in sent.units.items() if s not in units}
        packed = {}
        for module in filter(None, dict.fromkeys([*wanted, *reverted])):
            some, makers = wanted.setdefault(module, ([], []))
            is_inherited = not makers and all(unit.is_inherited for unit in some)
            had = sent.updates.get(module, (some, makers) if is_inherited else None)
            if had != (some, makers) or module in reverted:
                packed[module] = self._pack_module(package, some, makers)
        for module, (pickled, notice) in packed.items():
            self._globals.set_update(module, pickled)
            self._notices[module], sent.updates[module] = notice, wanted[module]
        sent.units = units
        self.reach(package_of(maker) for makers in needed.values() for maker in makers)

    def _pack_module(self, package: Package, units: list[_Unit], needed: list[str]) -> tuple[PickledGlobal, Notice]:
        all_changes = [change for unit in units for change in unit.changes]
        new = [unit for unit in units if not (unit.source or unit.is_inherited or _is_inline(unit))]
        self._is_packing = True
        try:
            if new:
                self._pack_values(package, new)
            edits = [edit for unit in units if (edit := self._edit(package, unit))]
            lazy = policy.imports_behind(package, all_changes)
            if not self._globals.dry:
                imports.note_needed(lazy)
            update = Update([*dict.fromkeys(needed), *lazy], edits)
            pickled = self._globals.pack_for_module(update, package.name)
        finally:
            self._is_packing, self._copying = False, set()
        sources = {unit.source[0] for unit in units if unit.source}
        if self._globals.dry and all_changes:
            self.sizes.append((policy.listing(all_changes), sum(p.size for p in [pickled, *sources])))
        after = frozenset().union(*map(self._globals.cells_defining, sources))
        return pickled, Notice(pickled.key, tuple(source.key for source in sources), after)

    def _pack_values(self, package: Package, units: list[_Unit]) -> None:
        for unit in units:
            self._note_displaced(unit.changes)
            # Each in a pickle of its own, so that no global depends on a module's values.
            for value in unit.values()[:_KEYS]:
                if identity.is_definition(value) and identity.name_of(value):
                    with log.ignoring(paths.Refused, doing="pickling a definition that a module holds"):
                        self._globals.hold(value)
        self._copying = {id(unit.changes[0].owner) for unit in units if unit.changes[0].facet is DATA}
        pickled = self._globals.pack_for_module(Values(unit.content() for unit in units), lambda: _roots_of(units))
        self._copying = set()
        pickled.clock = updates.NEVER
        for index, unit in enumerate(units):
            unit.source = pickled, index
            if self._globals.lasting and (values := unit.values()):
                unit.sent_value = SentValue(values, pickled.handles, pickled.containers)

    def _edit(self, package: Package, unit: _Unit) -> Edit | None:
        change = unit.changes[0]
        if not (address := addresses.address_of(change.owner)):
            if package.is_own or policy.is_configured(package, change):
                self._warn(package, Selection([], unit.changes, "a worker could not find its own."))
            return None
        content: Any = None
        if unit.source:
            content = Call(operator.getitem, Reference(unit.source[0]), unit.source[1])
        elif not unit.is_inherited:
            content = unit.content()
        expects: tuple[Any, ...] = ()
        is_table = change.facet is facets.ITEMS and len(address.steps) >= _SHALLOW
        if is_table and not package.is_own and not policy.is_configured(package, change):
            keys: Any = baseline.original(change.owner, change.facet)
            expects = tuple(key for key in keys if type(key) in paths.ATOMS)[-_KEYS:]
        since = 0 if unit.until else import_hook.changed_since.get(change.slot, updates.NEVER)
        return Edit(address, change.facet, change.slot[2], content, since, unit.until, expects)

    def _note_displaced(self, some: list[Change]) -> None:
        """A method that has been replaced may be called by what replaced it."""
        for owner, facet, key, old, *_ in some:
            is_method = facet is facets.CLASS_ATTRIBUTES and facets.is_descriptor(type(old))
            if is_method and not baseline.is_placed(id(old)) and (address := addresses.address_of(owner)):
                self._displaced[id(old)] = old, address.then(facet, key)

    # References from what is being packed.

    def may_know(self, key: int) -> bool:
        return (baseline.is_placed(key) or key in self._displaced) and key not in self._copying

    def may_know_any(self, keys: dict[int, Any]) -> bool:
        return baseline.places_any(keys) and (not self._copying or any(map(self.may_know, keys)))

    def state_of(self, name: str) -> object:
        """Of an own package. A pickle that holds its objects is out of date if this changes."""
        is_withheld = name in self._sent and self._sent[name].is_withheld
        return name in self.reached and not is_withheld, baseline.packages[name].version

    def stand_in(self, value: Any, pickler: Any) -> Call | None:
        """What finds the worker's own version of this object, if it is to have one."""
        key, is_definition = id(value), identity.is_definition(value)
        if key in self._displaced:
            address: Address | None = self._displaced[key][1] if self._is_packing else None
            return Call(addresses.resolve, address, type(value).__name__) if address else None
        package = baseline.package_holding(value)
        if package is None or issubclass(type(value), ModuleType):
            return None
        if package.is_own:
            self.reach(pickler.reads.packages)
            if package.name not in self.reached and (is_definition or _needs_its_module(value)):
                pickler.reads.packages.add(package.name)
                self.reach([package.name])
            pickler.borrowed.setdefault(package.name, self.state_of(package.name))
        if is_definition and not self._is_packing and identity.is_importable(value):
            return None
        if package.is_own and package.name not in self.reached:
            return None  # A copy serves, and the module need not be imported.
        if not (self._is_packing or is_definition) and key in self._diverged.get(package.name, ()):
            return None
        address = addresses.address_of(value)
        if address is None or not _is_dependable(value, address, package):
            return None
        if not (package.is_own or self._is_packing or _is_resident(value, address)):
            return None
        if address.module in package.late and not (self._is_packing or is_definition):
            # What is there may turn out to be a change that was made before mpnb was loaded.
            is_there = all(p.owner is None or _holds_still(p) for p in baseline.lineage(value))
            return Call(addresses.resolve_as_now, address) if is_there else None
        return Call(addresses.resolve, address, type(value).__name__)

    def is_as_imported(self, definition: Any) -> bool:
        """Whether its name leads to it before an update has been applied, as well as after."""
        if not self._is_packing or not identity.is_importable(definition):
            return True
        if issubclass(type(definition), type) and identity.is_native(definition):
            return True
        value: Any = sys.modules[definition.__module__]
        for name in definition.__qualname__.split("."):
            facet = VARIABLES if issubclass(type(value), ModuleType) else facets.CLASS_ATTRIBUTES
            before: Any = baseline.original(value, facet)
            now: Any = facet.read(value)
            if before is not None and name in now and before.get(name) is not now[name]:
                return False
            value = getattr(value, name)
        return True


def _are_distinct(elements: list[Any]) -> bool:
    features = [addresses.features_of(e) for e in elements if baseline.is_placed(id(e))]
    return len(set(features)) == len(features)


def _is_inline(unit: _Unit) -> bool:
    change = unit.changes[0]
    return change.facet.is_named and not change.moved and (change.new is ABSENT or (type(change.new) in paths.ATOMS and sys.getsizeof(change.new) < 1000))


def _roots_of(units: list[_Unit]) -> paths.Roots:
    """For a report on what cannot cross."""
    changed = [change for unit in units for change in unit.changes if type(change.new) not in paths.ATOMS]
    return [(policy.name_of(change), change.new) for change in changed[:1000]] or [("a module", None)]


def _needs_its_module(value: object) -> bool:
    """Whether a copy of this object of the user's module would not serve."""
    kind = type(value)
    if kind in (list, dict, set, tuple) or native_state.is_data_type(kind):
        return False
    is_own = exclusions.home_of(value) == exclusions.package_of(baseline.module_of(value))
    is_handle = kind is object or reducers.is_opaque(kind) or exclusions.is_running(kind)
    return is_own or is_handle or not can_cross(value)


def _is_dependable(value: object, address: Address, package: Package) -> bool:
    """Not a constant, nor deep in what may have been filled since its import, such as a cache."""
    if type(value) is tuple and len(address.steps) > 1 and addresses.is_portable(value):
        return False
    is_doubtful = package.name in exclusions.PROCESS_PACKAGES or (address.module in package.late and not package.is_own)
    return len(address.steps) == 1 or not is_doubtful


def _holds_still(place: baseline.Place) -> bool:
    return not any(change.key in (None, place.key) for change in baseline.differences(*place[:2]))


def _is_resident(value: Any, address: Address) -> bool:
    """Whether a global that holds this library's object is to hold the worker's own."""
    kind = type(value)
    if identity.is_definition(value) or kind is object:
        return True
    is_set_aside = address.steps[0].key in exclusions.LEFT_ALONE.get(address.module, ())
    if is_set_aside or native_state.of_instances(kind) or baseline.original(value, native_state.BYTES):
        return not reducers.is_opaque(kind)
    if baseline.facets_of(value) and facets.shows_all_its_state(kind):
        return True
    return len(address.steps) == 1 and not reducers.is_opaque(kind) and (callable(value) or not can_cross(value))
