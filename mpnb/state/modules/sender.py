"""Tracks, in the kernel, what a group of workers has of each module, and packs what it lacks.

Installed packages' changes are packed as the workers start. One of the user's own packages is not
even compared until a pickle has *reached* it, or a worker that has imported it asks.

A unit is packed again only when it changes, and each module's update refers to the pickles that
hold its current units. So an older value is let go of as soon as no unit needs it.

    catch_up, reach, answer     mark packages as due
    send_due                    for each: draft its changes, let the policy select, and pack
    catalogue                   goes in the manifest, and tells workers which updates there are
"""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mpnb.base import log
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.serialize.calls import Call
from mpnb.serialize.pickler import can_cross
from mpnb.serialize.spans import LARGE
from mpnb.state import imports, own_files
from mpnb.state.modules import (
    addresses,
    baseline,
    comparison,
    import_hook,
    late,
    outlines,
    policy,
    strays,
    updates,
)
from mpnb.state.modules.accessors import ITEMS, VARIABLES, Contents
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import Change, Slot
from mpnb.state.modules.drafts import Draft, Unit
from mpnb.state.modules.exclusions import home_of, package_of
from mpnb.state.modules.policy import Problem, Selection
from mpnb.state.modules.references import References, needs_its_module
from mpnb.state.modules.updates import DATA, NEVER, Catalogue, Edit, Notice, Update, Values
from mpnb.state.pickled_globals import PickledGlobal, Reference
from mpnb.state.staleness import SentValue

_DEEP = 3  # Steps from its module, at which a table may be another one in a worker.
_FEW = 64  # Bounds the work on a package's units, a unit's values and a table's keys.

# By slot, the id of a value that a library made for itself and that cannot be pickled. All senders
# share this, so that only the first has to find out.
_refused: dict[Slot, int] = {}


class _Globals(Protocol):
    """The sender of globals, among whose pickles the updates go."""

    dry: bool  # It packs only to report, and sends nothing.
    lasting: bool  # It is a pool's, so it must notice later changes.
    is_remote: bool

    def pack_for_module(self, root: object, roots: paths.Naming) -> PickledGlobal: ...

    def set_update(self, module: str, update: PickledGlobal) -> None: ...

    def hold(self, definition: object) -> None: ...

    def cells_defining(self, pickled: PickledGlobal) -> frozenset[str]: ...


class _ModuleParts(NamedTuple):
    """What one module's update is made from: its units, and the own modules to import first."""

    units: list[Unit]
    makers: list[str]


@dataclass
class _Sent:
    """What the workers have of one package."""

    version: int
    units: dict[Slot, Unit] = field(default_factory=dict)
    modules: dict[str, _ModuleParts] = field(default_factory=dict)
    is_withheld: bool = False  # Whether none of its latest changes could be sent.


class ModulesSender:
    """Packs the module updates of one group of workers, for that group's sender of globals."""

    def __init__(self, globals_sender: _Globals) -> None:
        # A cycle would keep the pool's shared memory until the next collection.
        self._globals: _Globals = weakref.proxy(globals_sender)
        self._token = os.getpid(), id(self)  # A forked worker finds its copy of this by it.
        self._sent: dict[str, _Sent] = {}  # By package.
        self._notices: dict[str, Notice] = {}  # By module.
        self._due: list[str] = []  # The packages that `send_due` is to look at.
        self._polled: set[str] = set()  # Those that are due, and have only just been polled.
        self._corrections: dict[str, int] = {}  # Of each package, when it was last looked at.
        self._uncompared: set[str] = set()  # The modules that workers are to compare.
        self._per_thread: dict[Part, Contents] = {}  # As the thread that gave the work has them.
        self.references = References()
        self.reached: set[str] = set()  # The user's packages that the work needs.
        self.lists_subclasses = False  # Whether their code mentions `__subclasses__`.
        self.catalogue: Catalogue | None = None
        self.withheld: set[tuple[str, str]] = set()  # Unsent variables, as (module, name).
        self.problems: list[Problem] = []
        self.sizes: list[tuple[str, int]] = []  # In a dry run: what would be sent, with its bytes.

    def take_over(self, other: ModulesSender) -> None:
        """Serve the workers of another sender, which have been given all that it packed."""
        self.reached, self._per_thread = other.reached, other._per_thread
        self._corrections, self._uncompared = other._corrections, other._uncompared
        self.catalogue = other.catalogue and other.catalogue._replace(notices={})

    # Forked workers.

    def inherit(self) -> None:
        """Record the current changes as sent, for workers that are about to be forked."""
        updates.senders[self._token] = self
        own_files.watch_modules()
        strays.catch_up()
        for package in list(baseline.packages.values()):
            # The fork is exact regardless. `catch_up` reports what cannot be compared.
            try:
                self._inherit(package)
            except Exception:
                log.logger.debug("Comparing %s failed.", package.name, exc_info=True)

    def _inherit(self, package: Package) -> None:
        with baseline.lock:
            if not (baseline.poll(package) or package.data):
                return
            draft = Draft(package)
            draft.add_changes({}, ())
        units = draft.units(draft.changes)
        self._sent[package.name] = _Sent(package.version, units)
        for unit in units.values():
            unit.is_inherited = True
            if (package.is_own or len(units) < _FEW) and (values := unit.copied_values()):
                unit.sent_value = SentValue(values, sampled=True)

    def inherited(self, module: str) -> list[list[Change]]:
        """Return, in a forked worker, the changes to this module that it began with, by unit."""
        sent = self._sent.get(package_of(module))
        units = sent.units.values() if sent else ()
        return [unit.changes for unit in units if unit.module == module]

    # What is due.

    def catch_up(self) -> None:
        """Pack what the workers lack of installed packages, and of own ones that they need."""
        own_files.watch_modules()
        strays.catch_up()
        self._per_thread = {}
        with baseline.lock:
            self._read_per_thread()
            packages = list(baseline.packages.values())
            self._corrections = {package.name: package.corrections for package in packages}
            self._due = [package.name for package in packages if self._may_be_behind(package)]
            self._polled = set(self._due)
            for name in self._due:
                late.note_use(baseline.packages[name])
            self._uncompared = outlines.due()
        self._make_catalogue()
        self.send_due()

    def _read_per_thread(self) -> None:
        for owner, accessor in baseline.per_thread_parts():
            self._per_thread.setdefault((id(owner), accessor), accessor.read(owner))

    def _may_be_behind(self, package: Package) -> bool:
        if package.is_own and package.name not in self.reached:
            return False
        has_news = baseline.poll(package) or package.effects or package.data
        return bool(has_news) or package.is_own or package.name in self._sent

    def reach(self, packages: Iterable[str]) -> None:
        """Note that the work needs these packages, and the other own packages that they import."""
        waiting = [name for name in packages if name not in self.reached]
        for name in waiting:  # It grows as the loop goes.
            package = baseline.packages.get(name)
            if package and package.is_own and name not in self.reached:
                self.reached.add(name)
                self._due.append(name)
                waiting += own_files.imported_by(name)
                self.lists_subclasses |= own_files.mentions(name, b"__subclasses__")

    def listed_classes(self) -> list[type]:
        """Return the reached packages' classes, with the notebook's subclasses of them.

        The list is empty unless the code of those packages may call `__subclasses__`.
        """
        found: list[type] = []
        for name in self.reached if self.lists_subclasses else ():
            for module, _ in baseline.packages[name].modules.values():
                values = list(vars(module).values())
                found += [v for v in values if issubclass(type(v), type) and home_of(v) == name]
        for cls in found:
            children: list[type] = type.__subclasses__(cls)
            found += [child for child in children if child.__module__ == "__main__"]
        return found

    def answer(self, request: updates.FetchModules) -> None:
        """Act on what a worker reports, and pack the updates that it then needs."""
        needed = set(map(package_of, request.needed))
        if host.in_worker:  # It can pass on only what it has imported itself.
            for name in request.needed:
                imports.import_quietly(name)
            self._read_per_thread()
            self._due += needed & baseline.packages.keys()
        comparison.settle(request.differences)
        for name, reason in request.failures.items():
            self._report_failure(baseline.packages[name], reason)
        compared = set(map(package_of, request.differences))
        self.reach(needed | compared)
        self._due += [name for name in compared.difference(self._due) if self._is_corrected(name)]
        self._make_catalogue()
        self.send_due()

    def _is_corrected(self, name: str) -> bool:
        """Whether a package's baseline has been corrected since this sender last looked at it."""
        return baseline.packages[name].corrections != self._corrections.get(name, 0)

    def _report_failure(self, package: Package, reason: str) -> None:
        chosen = policy.select(package, self._draft(package).changes).follow
        meant = [c for c in chosen if policy.is_meant(package, c) or policy.holds_users_code(c)]
        why = f"it could not be repeated there ({reason}). They keep their own import."
        self._warn(package, Selection([], meant, why))

    def send_due(self) -> bool:
        """Pack the updates of the packages that are due. Return whether there were any."""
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
        unsent = {package.name for package in baseline.own_packages()} - self.reached
        if host.in_worker:
            unsent |= updates.not_imported()
        to_compare = {name: self._corrections[package_of(name)] for name in self._uncompared}
        times = dict(import_hook.imported_at)
        self.catalogue = Catalogue(self._token, dict(self._notices), unsent, to_compare, times)

    # Sending one package.

    def _draft(self, package: Package) -> Draft:
        draft = Draft(package)
        sent = self._sent.get(package.name)
        with baseline.lock:
            if package.name not in self._polled:
                baseline.poll(package)
            self._polled.discard(package.name)
            self._corrections[package.name] = package.corrections
            draft.add_changes(self._per_thread, sent.units if sent else ())
            draft.add_effects()
        return draft

    def _send(self, package: Package) -> None:
        """Bring one package's updates up to date, leaving out what cannot follow."""
        draft = self._draft(package)
        if not (draft.changes or draft.makers or package.name in self._sent):
            return
        sent = self._sent.setdefault(package.name, _Sent(package.version))
        if sent.version != package.version:  # Workers run the module again too.
            sent.version = package.version
            sent.units = {
                (owner_id, accessor, name): unit
                for (owner_id, accessor, name), unit in sent.units.items()
                if baseline.is_placed(owner_id) and accessor is not VARIABLES
            }
        current: dict[Slot, Unit] = {}  # The units that were sent, and are still right.
        inherited: dict[Slot, Unit] = {}
        for slot, unit in draft.units(draft.changes).items():
            if (old := sent.units.get(slot)) is None:
                continue
            if _is_current(package, old, unit):
                current[slot] = old
            # What a fork inherited is not taken back merely because its change cannot follow.
            if old.is_inherited:
                inherited[slot] = old
        unchanged = inherited.keys() & current.keys()
        selection = policy.select(package, [c for c in draft.changes if c.slot not in unchanged])
        if culprits := [c for c in selection.follow if _refused.get(c.slot) == id(c.new)]:
            selection = policy.without(package, selection.follow, culprits, "it cannot be pickled.")
        while True:  # Until what is left can be pickled.
            self._warn(package, selection)
            chosen = draft.units(selection.follow)
            units = inherited | {slot: current.get(slot, unit) for slot, unit in chosen.items()}
            self._note_withheld(package, [c for c in draft.changes if c.slot not in units])
            sent.is_withheld = bool(selection.warned and not selection.follow)
            if sent.is_withheld and sent.units:
                return  # They keep what they have.
            try:
                return self._pack(draft, sent, units)
            except paths.Refused as refused:
                selection = _after_refusal(
                    package, selection.follow, refused, is_remote=self._globals.is_remote
                )

    def _warn(self, package: Package, selection: Selection) -> None:
        if warned := selection.warned:
            cell = policy.cell_of(package, warned)
            self.problems.append(Problem(package.name, policy.listing(warned), cell, selection.why))

    def _note_withheld(self, package: Package, unsent: list[Change]) -> None:
        others = {pair for pair in self.withheld if package_of(pair[0]) != package.name}
        variables = (change for change in unsent if change.accessor is VARIABLES)
        self.withheld = others | {(baseline.module_of(c.owner), c.key) for c in variables}
        self.references.note_withheld(package, unsent)

    def _pack(self, draft: Draft, sent: _Sent, units: dict[Slot, Unit]) -> None:
        """Pack a new update for each module whose units or makers differ from those sent."""
        gone = [unit for slot, unit in sent.units.items() if units.get(slot) is not unit]
        for unit in gone:
            if unit.source:
                unit.source[0].clock = 0  # Later pickles must not refer to its objects.
        outdated = {unit.module for unit in gone}
        names = [*sent.modules, *draft.makers, *outdated, *(u.module for u in units.values())]
        wanted = {name: _ModuleParts([], draft.makers.get(name, [])) for name in names}
        for unit in units.values():
            wanted[unit.module].units.append(unit)
        packed = {}
        for name, parts in wanted.items():
            is_inherited = not parts.makers and all(unit.is_inherited for unit in parts.units)
            had = sent.modules.get(name, parts if is_inherited else None)
            if name and (had != parts or name in outdated):
                packed[name] = self._pack_module(draft.package, parts)
        for name, (pickled, notice) in packed.items():
            self._globals.set_update(name, pickled)
            self._notices[name], sent.modules[name] = notice, wanted[name]
        sent.units = units
        self.reach(package_of(maker) for makers in draft.makers.values() for maker in makers)

    def _pack_module(self, package: Package, parts: _ModuleParts) -> tuple[PickledGlobal, Notice]:
        units = parts.units
        new = [u for u in units if not (u.source or u.is_inherited or u.is_short)]
        # Data that is copied into the worker's own goes apart, so that the rest can refer to that.
        data = [unit for unit in new if unit.is_overwritten]
        for together in filter(None, [data, [unit for unit in new if not unit.is_overwritten]]):
            self._pack_values(package, together)
        changes = [change for unit in units for change in unit.changes]
        lazy_imports = policy.imports_behind(package, changes)
        edits = [edit for unit in units if (edit := self._edit(package, unit))]
        update = Update([*dict.fromkeys(parts.makers), *lazy_imports], edits)
        pickled = self._globals.pack_for_module(update, package.name)
        sources = {unit.source[0] for unit in units if unit.source}
        if not self._globals.dry:
            imports.note_needed(lazy_imports)
        elif changes:
            size = pickled.size + sum(source.size for source in sources)
            self.sizes.append((policy.listing(changes), size))
        after = frozenset().union(*map(self._globals.cells_defining, sources))
        return pickled, Notice(pickled.key, tuple(source.key for source in sources), after)

    def _pack_values(self, package: Package, units: list[Unit]) -> None:
        """Pickle the contents of these units together, apart from any update."""
        for unit in units:
            self.references.note_displaced(unit.first)
            # Each in a pickle of its own, so that no global depends on a module's values.
            for value in filter(identity.is_definition, unit.copied_values()[:_FEW]):
                if identity.name_of(value):
                    with log.ignoring(paths.Refused, doing="pickling a module's definition"):
                        self._globals.hold(value)
        values = Values(unit.content() for unit in units)
        data = {id(unit.first.owner) for unit in units if unit.first.accessor is DATA}
        with self.references.in_update(package.name, data):
            pickled = self._globals.pack_for_module(values, lambda: _roots_of(units))
        pickled.clock = NEVER  # Any later pickle may refer to its objects.
        for index, unit in enumerate(units):
            unit.source = pickled, index
            if self._globals.lasting and (copied := unit.copied_values()):
                unit.sent_value = SentValue(copied, pickled.handles, pickled.containers)

    def _edit(self, package: Package, unit: Unit) -> Edit | None:
        """Return a unit as a worker is sent it, or None if its owner has no address."""
        change = unit.first
        if not (address := addresses.address_of(change.owner)):
            # A later import may have dropped it from its table. Then no name leads to it, by which
            # to judge whether it is a setting.
            is_named = any(place.owner is None for place in baseline.lineage(change.owner))
            is_meant = is_named and policy.is_configured(package, change)
            if package.is_own or is_meant or policy.holds_users_code(change):
                self._warn(package, Selection([], unit.changes, "a worker could not find its own."))
            return None
        content: Any = None
        if unit.source:
            content = Call(operator.getitem, Reference(unit.source[0]), unit.source[1])
        elif not unit.is_inherited:
            content = unit.content()
        expects: tuple[object, ...] = ()
        is_deep_table = change.accessor is ITEMS and len(address.steps) >= _DEEP
        if is_deep_table and not (package.is_own or policy.is_configured(package, change)):
            keys = addresses.as_imported(change.owner, change.accessor)
            expects = tuple(key for key in keys if type(key) in paths.ATOMS)[-_FEW:]
        since = 0 if unit.until else import_hook.changed_since.get(change.slot, NEVER)
        _, _, name = change.slot
        return Edit(address, change.accessor, name, content, since, unit.until, expects)

    def drop_lapsed(self) -> list[PickledGlobal]:
        """Forget the large units that no longer stand, so that their values can be freed.

        Returns their pickles. The next `catch_up` replaces the updates that had them.
        """
        sources = []
        for sent in self._sent.values():
            for slot, unit in list(sent.units.items()):
                if unit.source and unit.source[0].size >= LARGE and unit.has_lapsed():
                    del sent.units[slot]
                    unit.changes, unit.sent_value = [], None
                    sources.append(unit.source[0])
        return sources

    # For what is being packed.

    def state_of(self, name: str) -> object:
        """Return an own package's state. A pickle of its objects is out of date if this changes."""
        is_withheld = name in self._sent and self._sent[name].is_withheld
        return name in self.reached and not is_withheld, baseline.packages[name].version

    def stand_in(self, value: object, borrowed: dict[str, object]) -> Call | None:
        """Return a call that finds the worker's own version of an object, or None to copy it.

        The state of its package is noted in `borrowed`, if that is one of the user's.
        """
        package = baseline.package_holding(value)
        if package and package.is_own:
            if package.name not in self.reached and needs_its_module(value, package):
                self.reach([package.name])
            borrowed.setdefault(package.name, self.state_of(package.name))
            if package.name not in self.reached:
                return None  # A copy serves, and the module need not be imported.
        return self.references.stand_in(value, package)


def _is_current(package: Package, sent: Unit, now: Unit) -> bool:
    """Whether a unit that was sent still stands, with no change in place to its values."""
    if not sent.holds_the_same(now):
        return False
    if sent.sent_value is None:
        return True
    # A library's large cache is compared once in a cell.
    is_thorough = package.is_own or sent.sent_value.claim_thorough_check(idle=True)
    return not sent.sent_value.differs(sent.copied_values(), thorough=is_thorough)


def _after_refusal(
    package: Package, tried: list[Change], refused: paths.Refused, *, is_remote: bool
) -> Selection:
    """Choose what is left to send, after these changes could not be pickled together."""
    culprits = [c for c in tried if not can_cross(Unit([c]).copied_values(), is_remote=is_remote)]
    culprits = culprits or tried
    selection = policy.without(package, tried, culprits, refused.failure.headline)
    if not (selection.warned or is_remote):  # To find out again would slow every pool.
        _refused.update({change.slot: id(change.new) for change in culprits})
    return selection


def _roots_of(units: list[Unit]) -> paths.Roots:
    """Name the units' values, for a report on what cannot cross."""
    changes = [c for unit in units for c in unit.changes if type(c.new) not in paths.ATOMS]
    return [(policy.name_of(c), c.new) for c in changes[:1000]] or [("a module", None)]
