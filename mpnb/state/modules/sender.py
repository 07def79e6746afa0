"""What one group of workers has of the modules here, and the updates that bring it up to date.

Installed packages' changes are packed as the workers start. One of the user's own packages is not
even compared until a pickle has *reached* it, or a worker that has imported it asks.

A unit of changes is packed again only when it changes, and each module's update refers to the
pickles that hold its current units. So an older value is let go of as soon as no unit needs it.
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
from mpnb.state import imports
from mpnb.state.modules import (
    addresses,
    baseline,
    comparison,
    import_hook,
    outlines,
    policy,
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

_DEEP = 3  # Steps from its module.
_FEW = 64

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


class _ModuleParts(NamedTuple):
    units: list[Unit]
    makers: list[str]


@dataclass
class _Sent:
    """What the workers have of one package."""

    version: int
    units: dict[Slot, Unit] = field(default_factory=dict)
    modules: dict[str, _ModuleParts] = field(default_factory=dict)
    is_withheld: bool = False


class ModulesSender:
    def __init__(self, globals_sender: _Globals) -> None:
        # A cycle would keep the pool's shared memory until the next collection.
        self._globals: _Globals = weakref.proxy(globals_sender)
        self._token = os.getpid(), id(self)
        self._sent: dict[str, _Sent] = {}
        self._notices: dict[str, Notice] = {}
        self._due: list[str] = []
        self._polled: set[str] = set()  # Those that are due, and have only just been polled.
        self._corrections: dict[str, int] = {}  # Of each package, when it was last looked at.
        self._uncompared: set[str] = set()  # Modules, as of then.
        self._per_thread: dict[Part, Contents] = {}  # As the thread that gave the work has them.
        self.references = References()
        self.reached: set[str] = set()
        self.lists_subclasses = False  # Whether the code of those packages may.
        self.catalogue: Catalogue | None = None
        self.withheld: set[tuple[str, str]] = set()  # Variables, each with its module's name.
        self.problems: list[Problem] = []
        self.sizes: list[tuple[str, int]] = []

    def take_over(self, other: ModulesSender) -> None:
        """Serve the workers of another sender, which have been given all that it packed."""
        self.reached, self._per_thread = other.reached, other._per_thread
        self._corrections, self._uncompared = other._corrections, other._uncompared
        self.catalogue = other.catalogue and other.catalogue._replace(notices={})

    # Forked workers.

    def inherit(self) -> None:
        """For workers that are about to be forked, and so to have it all."""
        updates.senders[self._token] = self
        imports.watch_modules()
        import_hook.catch_up()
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
        """In a forked worker: the changes that it began with."""
        sent = self._sent.get(package_of(module))
        units = sent.units.values() if sent else ()
        return [unit.changes for unit in units if unit.module == module]

    # What is due.

    def catch_up(self) -> None:
        """Pack what the workers lack of installed packages, and of own ones that they need."""
        imports.watch_modules()
        import_hook.catch_up()
        self._per_thread = {}
        with baseline.lock:
            self._read_per_thread()
            packages = list(baseline.packages.values())
            self._corrections = {package.name: package.corrections for package in packages}
            self._due = [package.name for package in packages if self._may_be_behind(package)]
            self._polled = set(self._due)
            for name in self._due:
                comparison.note_use(baseline.packages[name])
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
        """The classes of the packages that are reached, with the notebook's subclasses of them."""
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
        return baseline.packages[name].corrections != self._corrections.get(name, 0)

    def _report_failure(self, package: Package, reason: str) -> None:
        chosen = policy.select(package, self._draft(package).changes).follow
        meant = [c for c in chosen if policy.is_meant(package, c) or policy.holds_users_code(c)]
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
        unsent = {package.name for package in baseline.own_packages()} - self.reached
        unsent |= updates.not_imported() if host.in_worker else set()
        to_compare = {name: self._corrections[package_of(name)] for name in self._uncompared}
        times = dict(import_hook.imported_at)
        self.catalogue = Catalogue(self._token, dict(self._notices), unsent, to_compare, times)

    # Sending one package.

    def _draft(self, package: Package) -> Draft:
        draft, sent = Draft(package), self._sent.get(package.name)
        with baseline.lock:
            if package.name not in self._polled:
                baseline.poll(package)
            self._polled.discard(package.name)
            self._corrections[package.name] = package.corrections
            draft.add_changes(self._per_thread, sent.units if sent else ())
            draft.add_effects()
        return draft

    def _send(self, package: Package) -> None:
        draft = self._draft(package)
        if not (draft.changes or draft.makers or package.name in self._sent):
            return
        sent = self._sent.setdefault(package.name, _Sent(package.version))
        if sent.version != package.version:  # Workers run the module again too.
            is_kept = (s for s in sent.units if baseline.is_placed(s[0]) and s[1] is not VARIABLES)
            sent.version, sent.units = package.version, {slot: sent.units[slot] for slot in is_kept}
        had = {
            s: (sent.units[s], u) for s, u in draft.units(draft.changes).items() if s in sent.units
        }
        current = {slot: old for slot, (old, new) in had.items() if _is_current(package, old, new)}
        # What a fork inherited is not taken back merely because its change cannot follow.
        inherited = {slot: old for slot, (old, _) in had.items() if old.is_inherited}
        unchanged = inherited.keys() & current.keys()
        selection = policy.select(package, [c for c in draft.changes if c.slot not in unchanged])
        if culprits := [c for c in selection.follow if _refused.get(c.slot) == id(c.new)]:
            selection = policy.without(package, selection.follow, culprits, "it cannot be pickled.")
        while True:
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
                selection = _after_refusal(package, selection.follow, refused)

    def _warn(self, package: Package, selection: Selection) -> None:
        if warned := selection.warned:
            cell = policy.cell_of(package, warned)
            self.problems.append(Problem(package.name, policy.listing(warned), cell, selection.why))

    def _note_withheld(self, package: Package, some: list[Change]) -> None:
        others = {pair for pair in self.withheld if package_of(pair[0]) != package.name}
        variables = (change for change in some if change.accessor is VARIABLES)
        self.withheld = others | {(baseline.module_of(c.owner), c.key) for c in variables}
        self.references.note_withheld(package, some)

    def _pack(self, draft: Draft, sent: _Sent, units: dict[Slot, Unit]) -> None:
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
        if new := [u for u in units if not (u.source or u.is_inherited or u.is_short)]:
            self._pack_values(package, new)
        changes = [change for unit in units for change in unit.changes]
        lazy_imports = policy.imports_behind(package, changes)
        edits = [edit for unit in units if (edit := self._edit(package, unit))]
        update = Update([*dict.fromkeys(parts.makers), *lazy_imports], edits)
        pickled = self._globals.pack_for_module(update, package.name)
        sources = {unit.source[0] for unit in units if unit.source}
        if not self._globals.dry:
            imports.note_needed(lazy_imports)
        elif changes:
            self.sizes.append(
                (policy.listing(changes), pickled.size + sum(s.size for s in sources))
            )
        after = frozenset().union(*map(self._globals.cells_defining, sources))
        return pickled, Notice(pickled.key, tuple(source.key for source in sources), after)

    def _pack_values(self, package: Package, units: list[Unit]) -> None:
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
        change = unit.first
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
        is_deep_table = change.accessor is ITEMS and len(address.steps) >= _DEEP
        if is_deep_table and not (package.is_own or policy.is_configured(package, change)):
            keys = addresses.as_imported(change.owner, change.accessor)
            expects = tuple(key for key in keys if type(key) in paths.ATOMS)[-_FEW:]
        since = 0 if unit.until else import_hook.changed_since.get(change.slot, NEVER)
        return Edit(address, change.accessor, change.slot[2], content, since, unit.until, expects)

    # For what is being packed.

    def state_of(self, name: str) -> object:
        """Of an own package. A pickle that holds its objects is out of date if this changes."""
        is_withheld = name in self._sent and self._sent[name].is_withheld
        return name in self.reached and not is_withheld, baseline.packages[name].version

    def stand_in(self, value: object, borrowed: dict[str, object]) -> Call | None:
        """What finds the worker's own version of an import's object, if it is to have one.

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
    if not sent.holds_the_same(now):
        return False
    if sent.sent_value is None:
        return True
    # A library's large cache is compared once in a cell.
    is_thorough = package.is_own or sent.sent_value.take_turn(idle=True)
    return not sent.sent_value.differs(sent.copied_values(), thorough=is_thorough)


def _after_refusal(package: Package, tried: list[Change], refused: paths.Refused) -> Selection:
    culprits = [
        change for change in tried if not can_cross(Unit([change]).copied_values())
    ] or tried
    selection = policy.without(package, tried, culprits, refused.failure.headline)
    if not selection.warned:  # To find out again would slow every pool.
        _refused.update({change.slot: id(change.new) for change in culprits})
    return selection


def _roots_of(units: list[Unit]) -> paths.Roots:
    """For a report on what cannot cross."""
    changes = [c for unit in units for c in unit.changes if type(c.new) not in paths.ATOMS]
    return [(policy.name_of(c), c.new) for c in changes[:1000]] or [("a module", None)]
