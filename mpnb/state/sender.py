"""What one group of workers has been given: each global packed once, and again when rebound."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

from mpnb.base import journal
from mpnb.base.host import host
from mpnb.namespace import bytecode, identity, scripts, serials
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.cells import record
from mpnb.namespace.scripts import variables
from mpnb.serialize import inspection, paths
from mpnb.serialize.base_pickler import TooLarge
from mpnb.serialize.spans import Spans
from mpnb.state import imports, settings
from mpnb.state.containers.packed import release_unwanted
from mpnb.state.global_pickler import GlobalPickler
from mpnb.state.modules import baseline, import_hook, updates
from mpnb.state.modules.sender import ModulesSender
from mpnb.state.pickled_globals import (
    Binding,
    CellModule,
    CellModules,
    GlobalsSnapshot,
    PickledGlobal,
    SentGlobals,
    needed_by,
)
from mpnb.state.receiver import receiver
from mpnb.state.staleness import SentValue, StalenessCheck

_UPDATE = "<module "  # Begins the name under which a module's update is bound.
_CANDIDATE_LIMIT = 4 << 20
_CANDIDATE_ITEMS = 50_000
_UNCHANGING = paths.ATOMS | {ModuleType}
_has_told_of_rebinding: list[bool] = []
_living: weakref.WeakSet[GlobalsSender] = weakref.WeakSet()


class GlobalsSender(SentGlobals):
    """A `lasting` one is a pool's: it is refreshed at each submit, and notices changes in place."""

    def __init__(
        self,
        cell_modules: CellModules,
        inherited: dict[str, int] | None = None,
        *,
        lasting: bool = False,
        dry: bool = False,
    ) -> None:
        super().__init__(inherited or {}, dry=dry)
        self.lock = threading.RLock()
        self.lasting, self._cell_modules = lasting, cell_modules
        self.imports_libraries = True  # Whether workers begin by importing the notebook's.
        self.steps: list[PickledGlobal] = []
        self.bindings: dict[str, Binding] = {}
        self.lookups: set[str] = set()
        self.by_key: weakref.WeakValueDictionary[int, PickledGlobal] = weakref.WeakValueDictionary()
        self._snapshot: GlobalsSnapshot | None = None
        self._revision: int | None = None  # Until `prepare`, workers are not kept up to date.
        self._cell_count = 0
        self._forked = False
        self._strays: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        self._module_versions: set[int] = set()
        self._made_by_cells: dict[str, set[str]] = {}  # Names, by the cell module that makes them.
        self._module_steps: dict[str, PickledGlobal] = {}
        self._runs_cell_modules = False
        self._staleness = StalenessCheck()
        self._sent_in_round: dict[str, int] = {}
        self._unreached = collections.deque[tuple[Reads, PickledGlobal | None, bool]]()
        self._sends_everything = False
        self._handed_on: list[PickledGlobal] = []
        self._on_request: set[PickledGlobal] = set()  # Classes that no snapshot lists.
        self.modules = ModulesSender(self)
        _living.add(self)

    @property
    def snapshot(self) -> GlobalsSnapshot:
        if self._snapshot is None:
            asks = bytecode.EVALUATES in self.lookups
            self._snapshot = GlobalsSnapshot(
                tuple(self.steps), dict(self.bindings), asks, self.modules.catalogue
            )
        return self._snapshot

    # The state of the process.

    def prepare(self, *, forked: bool, runs_cell_modules: bool = True) -> None:
        """Take the imports, settings and cell modules that a new worker begins with."""
        self._runs_cell_modules, self._forked = runs_cell_modules, forked
        if runs_cell_modules:
            self._module_versions = {
                m.version for m in self._cell_modules.current() if forked and not m.setup
            }
        if not forked:
            plan = imports.plan()
            self._add_step(
                plan if self.imports_libraries else plan._replace(modules=[]), "the imports"
            )
            self._follow_process()
        else:
            if self.lasting:
                self.modules.inherit()
                self._settings = settings.read()
                self._strays = {name: sys.modules.get(name) for name in import_hook.strays}
            self._run_cell_modules(self.consider_cell_modules() if runs_cell_modules else [])
        self._revision, self._cell_count = record.revision, len(record.cells)

    def consider_cell_modules(self) -> list[CellModule]:
        """Learn what workers will make for themselves. Returns the modules that are new."""
        due = [m for m in self._cell_modules.current() if m.version not in self._module_versions]
        for module in due:
            self._module_versions.add(module.version)
            self.inherited |= module.own_bindings()
            self._made_by_cells[module.name] = module.names
            self.replayed |= module.replayed_tokens()
        return due

    def _follow_process(self) -> None:
        due = self.consider_cell_modules() if self._runs_cell_modules else []
        self.modules.catch_up()
        self._snapshot = None
        self._add_settings()
        self._add_strays()
        self._run_cell_modules(due)
        self._rebind_borrowers()
        self.reach(Reads())

    def _add_strays(self) -> None:
        """What has been put in `sys.modules` by hand, such as a mock."""
        for name in sorted(filter(imports.is_made_by_hand, import_hook.strays)):
            module = sys.modules.get(name)
            if module is not None and self._strays.get(name) is not module:
                self._strays[name] = module
                self._add_step(
                    functools.partial(imports.put, name, module), f"sys.modules[{name!r}]"
                )

    def pack_for_module(self, root: object, roots: paths.Naming) -> PickledGlobal:
        """Pack a module's changes, which a worker unpacks only if it imports the module."""
        pickled = self._pack(root, roots, serials.now())
        for value in pickled.objects:  # A global that is code must not depend on all of them.
            is_code = identity.is_definition(value) or issubclass(type(value), ModuleType)
            if (is_code or self.modules.references.may_know(id(value))) and self.owners.get(
                id(value)
            ) is pickled:
                del self.owners[id(value)]
        self._unreached.append((pickled.reads, pickled, False))
        return pickled

    def set_update(self, module: str, update: PickledGlobal) -> None:
        old = self.bindings.get(name := f"{_UPDATE}{module}>")
        shares = any(pickled.shares for pickled in update.needs)
        self.bindings[name], self._snapshot = (
            Binding(1, False, update.reads, update, shares=shares),
            None,
        )
        self._drop([old and old.pickled])

    def cells_defining(self, pickled: PickledGlobal) -> frozenset[str]:
        """The cell modules that workers must run before they can unpack it."""
        made = self._made_by_cells.items()
        return frozenset(name for name, names in made if names & pickled.reads.names)

    def _rebind_borrowers(self) -> None:
        """Those that hold objects of an own package, which workers now get in another way."""
        bindings = self.bindings.items()
        if names := [
            n for n, b in bindings if n[0] != "<" and b.pickled and self._is_outdated(b.pickled)
        ]:
            self._rebind(names)

    def _is_outdated(self, pickled: PickledGlobal) -> bool:
        return any(self.modules.state_of(name) != was for name, was in pickled.borrowed.items())

    def _run_cell_modules(self, due: list[CellModule]) -> None:
        for module in due:
            step, reads = module.step()
            if self._add_step(step, f"the cell of module {module.name}"):
                self._remove_step(self._module_steps.get(module.name))
                self._module_steps[module.name] = self.steps[-1]
                self.steps[-1].reads.add(reads)
            self.reach(reads)

    def _add_settings(self) -> None:
        """Those that differ from what the workers have."""
        had, self._settings = self._settings, settings.read()
        values = {
            name: line
            for name, line in self._settings.items()
            if name not in had or settings.differs(had[name][1], line[1])
        }
        if values and not self._add_step(functools.partial(settings.apply, values), None):
            for name, value in values.items():
                self._add_step(functools.partial(settings.apply, {name: value}), f"the {name}")

    def _add_step(self, step: object, name: str | None) -> bool:
        parts = [(name or "", part) for part in getattr(step, "args", [step])[-1:]]
        try:
            pickled = self._pack(step, lambda: parts, serials.now())
        except paths.Refused as refused:
            if name:
                failure = refused.failure
                text = f"{failure.headline} Workers do without it."
                fix = "set it in a cell that starts with %%spawn_safe --setup"
                journal.finding("cannot_cross", text, fix)
            return False
        if CellType in map(type, pickled.objects):  # A closure may share an object with a global.
            serials.stamp_all()
            pickled.clock = serials.now()
        self.steps.append(pickled)
        self._snapshot = None
        self.reach(pickled.reads, pickled)
        return True

    def _remove_step(self, step: PickledGlobal | None) -> None:
        """One that a later step makes needless, or a cell that is run often would pile them up."""
        if step:
            self.steps.remove(step)
            self._snapshot = None
            self._drop([step])

    def _merge_imports(self) -> None:
        for earlier, later in list(itertools.pairwise(self.steps)):
            if type(earlier.root) is type(later.root) is imports.Plan:
                self._remove_step(earlier)

    # Globals.

    def _pack(
        self,
        root: object,
        name: paths.Naming,
        serial: int,
        limit: int = 0,
        hands_over: bool = False,
    ) -> PickledGlobal:
        pickler = GlobalPickler(root, name, serial, self, self.modules, self._cell_modules)
        pickler.limit, pickler.hands_over = limit, hands_over
        pickled = pickler.pack_global()
        if limit and pickled.size > limit:
            raise TooLarge
        self.by_key[pickled.key] = pickled
        self.owners.update(dict.fromkeys(pickler.met, pickled))
        self.definers.update(dict.fromkeys(pickled.definitions, pickled))
        self.nested.update((packed, pickled) for packed in pickled.containers if packed.is_nested)
        if pickled.containers:  # One cell may make a new list for each epoch.
            release_unwanted()
        if pickled.spans:
            self.with_memory.append(pickled)
        return pickled

    def add(
        self, root: object, name: paths.Naming, *, for_all: bool = True, hands_over: bool = False
    ) -> PickledGlobal:
        """Pack something that is not a global, with all that it reaches. Raises `Refused`."""
        with self.lock:
            pickled = self._pack(root, name, serials.now(), hands_over=hands_over)
            if pickled.borrowed:
                self.reach(pickled.reads, pickled)
            if self._is_outdated(pickled):
                self._drop([pickled])
                pickled = self._pack(root, name, serials.now(), hands_over=hands_over)
            if for_all:
                self._bind_unnamed(pickled)
            self.reach(pickled.reads, pickled)
            if not for_all and self.lasting:
                self._disown(pickled)
            return pickled

    def _bind_unnamed(self, pickled: PickledGlobal) -> None:
        if (name := f"<{pickled.key}>") not in self.bindings:
            self.bindings[name] = Binding(1, False, pickled.reads, pickled, shares=pickled.shares)
            self._snapshot = None

    def offer(self, definition: Any) -> None:
        """For a task. A worker asks for an unnamed class, as there may be a new one each time."""
        if identity.name_of(definition) or identity.token_of(definition) in self.definers:
            return self.hold(definition)
        pickled = self._pack(definition, definition.__qualname__, serials.now())
        self._on_request.add(pickled)
        for needed in [pickled] if pickled.shares else pickled.needs:
            self._bind_unnamed(needed)
        return self.reach(pickled.reads, pickled)

    def hold(self, definition: Any) -> None:
        """See to it that workers have a class or a named function."""
        token = identity.token_of(definition)
        if token in self.definers:
            return
        if name := identity.name_of(definition):
            top = name.partition(".")[0]
            if top not in self.bindings or self.bindings[top].candidate:
                self.reach(Reads(names={top}))
            if token in self.definers or self.bindings[top].inherited:
                return
        self.add(definition, definition.__qualname__)

    def _all_pickles(self) -> list[PickledGlobal]:
        return [*self.snapshot.pickles.values(), *self._on_request]

    def _wanted(self, reads: Reads, pickled: PickledGlobal | None) -> Iterator[tuple[str, bool]]:
        yield from ((name, False) for name in sorted(reads.names))
        new = reads.lookups - self.lookups
        if bytecode.QUERIES in self.lookups | new:
            searched = (
                self._all_pickles() if bytecode.QUERIES in new else [*filter(None, [pickled])]
            )
            queried = reads.queried.union(*(p.reads.queried for p in searched))
            yield from ((name, False) for name in sorted(filter(serials.is_user_name, queried)))
            for data in [p.data for p in searched if len(p.data) < inspection.SMALL]:
                yield from ((name, False) for name in self.names_in_queries(data))
        if bytecode.INDEXES_GLOBALS in new or bytecode.EVALUATES in new:
            yield from ((name, True) for name in serials.user_names())
        candidates = filter(serials.is_user_name, reads.candidates | reads.queried)
        yield from ((name, True) for name in sorted(candidates))

    @staticmethod
    def names_in_queries(data: bytes) -> set[str]:
        names = scripts.everywhere(bytecode.query_names(data.decode(errors="replace")))
        return set(filter(serials.is_user_name, names))

    def reach(
        self,
        reads: Reads,
        pickled: PickledGlobal | None = None,
        functions: Sequence[FunctionType] = (),
    ) -> None:
        """Bind every name that this code reads, and every name that their values' code reads."""
        waiting = self._unreached  # Kept, so that what an interrupt cuts short is done next time.
        waiting.append((reads, pickled, False))
        while waiting:
            reads, pickled, doubtful = waiting[0]
            self.modules.reach(reads.packages)
            self._sends_everything |= bytecode.INDEXES_GLOBALS in reads.lookups
            for name, candidate in list(self._wanted(reads, pickled)):
                candidate |= doubtful
                held = self.bindings.get(name)
                if held and (candidate or not held.candidate):
                    continue
                if held and (
                    held.inherited or (held.pickled and not self._forget_if_changed(name))
                ):
                    binding = held._replace(candidate=False)
                    if held.inherited and name in variables:
                        self._note_sent_value(name, variables[name], [])
                else:
                    binding = self._bind(
                        name, candidate, pickled.functions if pickled else functions
                    )
                self.bindings[name], self._snapshot = binding, None
                waiting.append((binding.reads, binding.pickled, candidate))
            if not reads.lookups <= self.lookups:
                self.lookups, self._snapshot = self.lookups | reads.lookups, None
            waiting.popleft()
        if self.modules.send_due():
            self._snapshot = None
            self._rebind_borrowers()
            self.reach(Reads())
        while self.modules.problems and not self.dry:
            self.modules.problems.pop(0).report()
        if bytecode.LISTS_SUBCLASSES in self.lookups or self.modules.lists_subclasses:
            self._hold_subclasses()

    def _forget_if_changed(self, name: str) -> bool:
        """A value that was sent in case it was needed must not be older for that, once it is."""
        sent_value = self._staleness.sent_values.get(name)
        if not sent_value or self._sent_in_round[name] == self.round or name not in variables:
            return False
        if not sent_value.differs(variables[name]):
            return False
        self._snapshot = None
        self._drop([self.bindings.pop(name).pickled])
        return True

    def _hold_subclasses(self) -> None:
        bases = [cls for pickled in self._all_pickles() for cls in pickled.classes]
        bases += self.modules.listed_classes()
        subclasses: list[type] = [*itertools.chain(*map(type.__subclasses__, bases))]
        for subclass in subclasses:
            if (name := identity.name_of(subclass)) and name not in self.bindings:
                self.hold(subclass)

    def _bind(self, name: str, candidate: bool, functions: Sequence[FunctionType]) -> Binding:
        refusal = receiver.make_present(name) if host.in_worker and not candidate else None
        serial, value = serials.serial(name), variables.get(name)
        self._staleness.sent_values.pop(name, None)
        if refusal:
            return Binding(-1, candidate, Reads(), refusal=refusal)
        if serial == serials.UNBOUND or host.hidden.get(name, serials.MISSING) is value:
            return Binding(serials.UNBOUND, candidate, Reads())
        if scripts.bare(name) in ("__name__", "__builtins__"):
            return Binding(serial, True, Reads(), inherited=True)
        if self.inherits(name):
            reads, shares = inspection.survey(value)
            if not candidate:  # A forked worker has it anyway, so it is worth no time.
                self._note_sent_value(name, value, [])
            return Binding(serial, candidate, reads, inherited=True, shares=shares)
        limited = candidate and not self._sends_everything
        try:
            if limited and _is_plainly_large(value):
                raise TooLarge
            pickled = self._pack(value, scripts.bare(name), serial, _CANDIDATE_LIMIT * limited)
        except TooLarge:
            return Binding(serial, True, Reads())
        except paths.Refused as refused:
            recipe = self._cell_modules.recipe(name, refused.failure)
            if recipe is None:
                text = refused.failure.text(needed_by(name, functions))
                return Binding(serial, candidate, Reads(), refusal=text)
            pickled = self._pack(recipe[0], name, serial)
            pickled.reads.add(recipe[1])
            return Binding(serial, candidate, pickled.reads, pickled, rebuilt=True)
        if type(value) is str:  # It may be a formula.
            pickled.reads.add_text(value)
        self._note_sent_value(name, value, [pickled, *pickled.needs])
        pickled.fingerprint = inspection.fingerprint(value) if self.lasting else None
        if pickled.fingerprint is None and self.lasting and pickled.size > inspection.SMALL:
            serials.stamp_all()  # So that we can tell which bindings are older than this copy.
            pickled.clock = serials.now()
        return Binding(serial, candidate, pickled.reads, pickled, shares=pickled.shares)

    def _note_sent_value(self, name: str, value: object, pickles: list[PickledGlobal]) -> None:
        if self.lasting and type(value) not in _UNCHANGING:
            lent = (handle for pickled in pickles for handle in pickled.handles)
            just_packed = pickles[0].containers if pickles else []
            is_inherited = not pickles  # To read all of it would cost more than the fork does.
            self._staleness.sent_values[name] = SentValue(
                value, lent, just_packed, sampled=is_inherited
            )
            self._sent_in_round[name] = self.round

    # Living workers.

    def refresh(self) -> None:
        """At each submit: catch up with what the notebook has imported and rebound."""
        self.round += 1
        moment = record.revision, len(record.cells)
        if self._revision is not None and (self._revision, self._cell_count) != moment:
            if self._revision != record.revision:
                self._add_step(imports.plan(), "the imports")
            self._follow_process()
            self._merge_imports()
            self._revision, self._cell_count = moment
        if self._unreached:
            self.reach(Reads())
        serial = serials.serial
        rebound = [
            name
            for name, binding in self.bindings.items()
            if (now := serial(name)) != binding.serial and now
            if host.hidden.get(name, serials.MISSING) is not variables.get(name)
        ]
        if rebound:
            self._tell_of_rebinding(rebound)
            self._rebind(rebound)

    def _tell_of_rebinding(self, names: list[str]) -> None:
        """Without mpnb, forked workers would have kept the old value. That is said once."""
        if self._forked and not _has_told_of_rebinding and not host.in_worker:
            _has_told_of_rebinding.append(True)
            journal.say(
                f"`{scripts.bare(names[0])}` was assigned again after this pool was made. "
                "Its workers get the new value; without mpnb they would keep the old one."
            )

    def forget_globals(self) -> None:
        """So that the next task takes its globals, and the modules, as they are by then."""
        with self.lock:
            held, self._on_request = self._all_pickles(), set()
            self.bindings = {n: b for n, b in self.bindings.items() if n.startswith(_UPDATE)}
            kept = [*self.steps, *filter(None, (b.pickled for b in self.bindings.values()))]
            kept += [
                need
                for pickled in kept
                for need in pickled.needs
                if type(need.root) is updates.Values
            ]
            for pickled in set(held).difference(kept):
                self._disown(pickled)
            self.definers = {t: pickled for t, pickled in self.definers.items() if pickled in kept}
            self._staleness.sent_values.clear()
            self.lookups, self._sends_everything = set(), False
            self._snapshot, self._cell_count = None, -1
            self._unreached.clear()
            self._unreached += ((p.reads, p, False) for p in self.snapshot.pickles.values())

    def _rebind(self, names: list[str]) -> None:
        old = {name: self.bindings.pop(name) for name in names}
        self._snapshot = None
        self._drop(binding.pickled for binding in old.values())
        certain = {name for name, binding in old.items() if not binding.candidate}
        self.reach(Reads(names=certain, candidates=set(old) - certain))

    def _drop(self, pickles: Iterable[PickledGlobal | None]) -> None:
        """Forget those of them that no current binding rests on."""
        for pickled in filter(None, list(pickles)):
            if pickled.key not in self.snapshot.pickles and pickled not in self._on_request:
                self._disown(pickled)
                for token in pickled.definitions:
                    if self.definers.get(token) is pickled:
                        del self.definers[token]
                self._drop(pickled.needs)

    def _disown(self, pickled: PickledGlobal) -> None:
        """Let go of the notebook's own objects. The packed bytes stay."""
        for value in pickled.objects:
            if self.owners.get(id(value)) is pickled:
                del self.owners[id(value)]
        for packed in pickled.containers:
            if self.nested.get(packed) is pickled:
                del self.nested[packed]
        if pickled in self.with_memory:
            self.with_memory.remove(pickled)
        pickled.root, pickled.objects, pickled.fingerprint = None, [], None
        pickled.spans, pickled.containers = Spans(), []
        vars(pickled).pop("places", None)

    def reached(self, roots: Iterable[str]) -> dict[str, Binding]:
        """The bindings of these names, and of those that their values' code reads."""
        found: dict[str, Binding] = {}
        waiting, seen = list(roots), set[PickledGlobal]()
        while waiting:
            if (name := waiting.pop()) not in found and (binding := self.bindings.get(name)):
                found[name] = binding
                waiting += binding.reads.names
                for pickled in binding.pickled.needs - seen if binding.pickled else ():
                    seen.add(pickled)
                    waiting += pickled.reads.names
        return found

    def stale(self, roots: Iterable[str], *, idle: bool) -> list[str]:
        """Of the names that these reach, those changed in place or deleted since they were sent.

        `idle` is whether the workers had nothing left to do when this submit began.
        """
        if self._staleness.is_resting:
            return []
        since, reached = time.perf_counter(), self.reached(roots)
        deleted = [name for name, b in reached.items() if b.pickled and name not in variables]
        earlier = (name for name in reached if self._sent_in_round.get(name) != self.round)
        values = {name: variables[name] for name in earlier if name in variables}
        return deleted + self._staleness.changed(values, idle=idle, since=since)

    def fetch(self, names: list[str], tokens: list[str], rebinding: bool) -> GlobalsSnapshot:
        """For a worker that has found that it lacks something."""
        with self.lock:
            offered = self._on_request & {self.definers.get(token) for token in tokens}
            if offered and not names:
                return GlobalsSnapshot(tuple(offered), {}, False)
            if rebinding:
                self.refresh()
            for definition in filter(None, map(identity.find, tokens)):
                self.hold(definition)
            self.reach(Reads(names=set(names)))
            return self.snapshot

    def fetch_modules(self, request: updates.FetchModules) -> GlobalsSnapshot:
        """For a worker that has imported a module that nothing showed it would, or another way."""
        with self.lock:
            self.modules.answer(request)
            self._snapshot = None
            self.reach(Reads())
            return self.snapshot

    def successor(self) -> GlobalsSender:
        """A sender for the same workers that keeps nothing alive, once they have it all."""
        sent = {name: b.serial for name, b in self.bindings.items() if b.pickled}
        successor = GlobalsSender(self._cell_modules, self.inherited | sent)
        successor.modules.take_over(self.modules)
        # A worker fetches a module's changes when it imports the module, which may be much later.
        for_modules = {n: b for n, b in self.bindings.items() if n.startswith(_UPDATE)}
        successor._handed_on = [
            *GlobalsSnapshot((), for_modules, False).pickles.values(),
            *self._handed_on,
        ]
        for pickled in successor._handed_on:
            self._disown(pickled)
            successor.by_key[pickled.key] = pickled
        return successor

    def _sweep(self) -> None:
        self._staleness.wake()
        for name, binding in self.bindings.items():
            if binding.pickled and name[0] != "<" and serials.serial(name) != binding.serial:
                self._disown(binding.pickled)
                self._staleness.sent_values.pop(name, None)


def _is_plainly_large(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set, frozenset):
        return len(value) > _CANDIDATE_ITEMS
    return bool(getattr(type(value), "nbytes", None)) and value.nbytes > _CANDIDATE_LIMIT


def after_cell() -> None:
    """Let deleted and rebound values be freed."""
    senders = list(_living)
    for sender in senders:
        if sender.lock.acquire(blocking=False):
            try:
                sender._sweep()
            finally:
                sender.lock.release()
    baseline.release()
    serials.release(everything=not senders)
    release_unwanted()
