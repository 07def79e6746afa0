"""In the kernel: chooses the globals that a group of workers needs, and pickles each one once.

A forked worker has the whole notebook, and a spawned one has nothing. To send it everything would
be slow, and would fail on the first value that cannot be pickled. So each group of workers (a pool,
a loader, a process) has a `GlobalsSender`, which sends only what the work can reach:

    a task's function --reads--> names --`_bind`--> pickles --whose code reads--> more names ...

`reach` follows that chain to its end. Each name gets a `Binding`, which holds a pickle, or says
that workers have inherited the value, or says why it cannot be sent. Such a refusal becomes an
error only if a worker uses the name. A word that appears only in a string is a *candidate*: it is
sent in case it is needed, if its value is small.

Besides globals there are *steps*: pickled callables that a worker runs in order before its globals
are bound. They repeat the notebook's imports, settings and `%%spawn_safe` cells. A pickle that is
no variable of the user's, such as a dataset or a module's update, is bound under a made-up name
that begins with "<".

The steps and bindings of one moment make a `GlobalsSnapshot`. Each task keeps the one that was
current when it was packed, and `receiver.py` brings a worker up to it. A pool's sender is
*lasting*: each submit begins a new *round* with `refresh`, which pickles rebound names again. A
value that was changed in place is not sent again for that; `stale` finds it, for a warning.

Several threads use a sender: the one that submits or starts a process, and those that answer
workers' requests (`fetch`, `fetch_modules`). What must always hold:

- Those threads hold `lock`. `add`, `forget_globals` and the two fetches take it themselves.
- A snapshot never changes. Whatever changes the steps or the bindings sets `_snapshot` to None.
- An object that two globals share is one object in a worker too: `owners` says which pickle holds
  it, and later pickles refer to that one, unless its copy may be out of date.
- `owners` is keyed by id, so a pickle keeps its objects alive until `_disown` takes them out.
"""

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
from mpnb.state.modules import strays, updates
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
# A candidate with more bytes or more items than these is sent only if a worker asks for it.
_CANDIDATE_LIMIT = 4 << 20
_CANDIDATE_ITEMS = 50_000
_UNCHANGING = paths.ATOMS | {ModuleType}
_has_told_of_rebinding: list[bool] = []  # Not empty once that has been said, by any sender.
_living: weakref.WeakSet[GlobalsSender] = weakref.WeakSet()  # Every sender, for `after_cell`.


class GlobalsSender(SentGlobals):
    """Packs the steps and the globals of one group of workers.

    A `lasting` one is a pool's: it is refreshed at each submit, and notices changes in place. A
    `dry` one only measures, for `mpnb.why`.
    """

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
        self.runs_cell_code = False  # Whether that is known before any such code is packed.
        self.steps: list[PickledGlobal] = []
        self.bindings: dict[str, Binding] = {}
        self.lookups: set[str] = set()  # The indirect ways in which the code sent reads globals.
        self.tasks_packages: set[str] = set()  # Those that the tasks' own pickles need.
        self._snapshot: GlobalsSnapshot | None = None
        self._revision: int | None = None  # Until `prepare`, workers are not kept up to date.
        self._cell_count = 0
        self._forked = False
        self._has_obeyed_getstate = False  # In a pool's `initargs`, before any task was seen.
        self._strays: dict[str, object] = {}  # Entries of `sys.modules` that no import made.
        self._settings: dict[str, Any] = {}  # As the workers have them.
        self._module_versions: set[int] = set()  # Of the cell modules that the workers have.
        self._made_by_cells: dict[str, set[str]] = {}  # Names, by the cell module that makes them.
        self._module_steps: dict[str, PickledGlobal] = {}
        self._runs_cell_modules = False
        self._staleness = StalenessCheck()
        self._sent_in_round: dict[str, int] = {}
        # The work list of `reach`: what some code reads, its pickle, and whether it is a candidate.
        self._unreached = collections.deque[tuple[Reads, PickledGlobal | None, bool]]()
        self._sends_everything = False  # Code indexes `globals()`, so no candidate is too large.
        self._handed_on: list[PickledGlobal] = []  # Modules' updates, from earlier senders.
        self._on_request: set[PickledGlobal] = set()  # Classes that no snapshot lists.
        self.modules = ModulesSender(self)
        _living.add(self)

    @property
    def snapshot(self) -> GlobalsSnapshot:
        """The current steps and bindings. It is the same object until they change."""
        if self._snapshot is None:
            asks = bytecode.EVALUATES in self.lookups
            self._snapshot = GlobalsSnapshot(
                tuple(self.steps), dict(self.bindings), asks, self.modules.catalogue
            )
        return self._snapshot

    # The state of the process.

    def prepare(self, *, forked: bool, runs_cell_modules: bool = True) -> None:
        """Pack the imports, settings and cell modules that a new worker begins with.

        Forked workers inherit all of that but the `--setup` cells, which they run again.
        """
        self._runs_cell_modules, self._forked = runs_cell_modules, forked
        if runs_cell_modules:
            self._module_versions = {
                m.version for m in self._cell_modules.current() if forked and not m.setup
            }
        if not forked:
            plan = self._plan()
            self._add_step(
                plan if self.imports_libraries else plan._replace(modules=[]), "the imports"
            )
            self._catch_up_with_process()
        else:
            if self.lasting:
                self.modules.inherit()
                self._settings = settings.read()
                self._strays = {name: sys.modules.get(name) for name in strays.unwatched}
            self._add_cell_modules(self.consider_cell_modules() if runs_cell_modules else [])
        self._revision, self._cell_count = record.revision, len(record.cells)

    def _plan(self) -> imports.Plan:
        return imports.plan_for_cluster() if self.is_remote else imports.plan()

    def consider_cell_modules(self) -> list[CellModule]:
        """Learn what workers will make for themselves. Returns the modules that are new."""
        due = [m for m in self._cell_modules.current() if m.version not in self._module_versions]
        for module in due:
            self._module_versions.add(module.version)
            self.inherited |= module.own_bindings()
            self._made_by_cells[module.name] = module.names
            self.replayed |= module.replayed_tokens()
        return due

    def _catch_up_with_process(self) -> None:
        """Pack what the workers lack of modules' changes, settings and cell modules."""
        due = self.consider_cell_modules() if self._runs_cell_modules else []
        self.modules.catch_up()
        self._snapshot = None
        self._add_settings()
        self._add_strays()
        self._add_cell_modules(due)
        self._rebind_borrowers()
        self.reach(Reads())

    def _add_strays(self) -> None:
        """Add a step for each module that was put in `sys.modules` by hand, such as a mock."""
        for name in sorted(filter(imports.is_made_by_hand, strays.unwatched)):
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
            is_found_otherwise = is_code or self.modules.references.may_know(id(value))
            if is_found_otherwise and self.owners.get(id(value)) is pickled:
                del self.owners[id(value)]
        self._unreached.append((pickled.reads, pickled, False))
        return pickled

    def set_update(self, module: str, update: PickledGlobal) -> None:
        """Make this pickle the module's current update, in place of any earlier one."""
        name = f"{_UPDATE}{module}>"
        old = self.bindings.get(name)
        shares = any(pickled.shares for pickled in update.needs)
        self.bindings[name] = Binding(1, False, update.reads, update, shares=shares)
        self._snapshot = None
        self._drop([old and old.pickled])

    def cells_defining(self, pickled: PickledGlobal) -> frozenset[str]:
        """Return the cell modules that workers must run before they can unpack this pickle."""
        made = self._made_by_cells.items()
        return frozenset(name for name, names in made if names & pickled.reads.names)

    def _rebind_borrowers(self) -> None:
        """Repack the globals that hold objects of a user's package whose state has changed.

        Workers now get those objects in another way than the old pickles assumed.
        """
        names = [
            name
            for name, binding in self.bindings.items()
            if name[0] != "<" and binding.pickled and self._is_outdated(binding.pickled)
        ]
        if names:
            self._rebind(names)

    def _is_outdated(self, pickled: PickledGlobal) -> bool:
        return any(self.modules.state_of(name) != was for name, was in pickled.borrowed.items())

    def _add_cell_modules(self, due: list[CellModule]) -> None:
        """Add a step for each of these modules, in place of that of its earlier version."""
        for module in due:
            step, reads = module.step()
            if self._add_step(step, f"the cell of module {module.name}"):
                self._remove_step(self._module_steps.get(module.name))
                self._module_steps[module.name] = self.steps[-1]
                self.steps[-1].reads.add(reads)
            self.reach(reads)

    def _add_settings(self) -> None:
        """Add a step for the settings that differ from what the workers have.

        If they cannot be pickled together, each is tried alone, so that one does not stop the rest.
        """
        had, self._settings = self._settings, settings.read()
        if self.is_remote:
            self._settings = settings.for_another_machine(self._settings)
        values = {
            name: line
            for name, line in self._settings.items()
            if name not in had or settings.differs(had[name][1], line[1])
        }
        if values and not self._add_step(functools.partial(settings.apply, values), None):
            for name, value in values.items():
                self._add_step(functools.partial(settings.apply, {name: value}), f"the {name}")

    def _add_step(self, step: object, name: str | None) -> bool:
        """Pack a callable for workers to run. Returns whether it could be pickled.

        If it could not, and it has a `name`, the user is told.
        """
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
        """Remove a step that a later one makes needless, so that reruns of a cell pile none up."""
        if step:
            self.steps.remove(step)
            self._snapshot = None
            self._drop([step])

    def _merge_imports(self) -> None:
        """Of two plans of the imports in a row, keep only the later, which covers both."""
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
        follows_pickle: bool = False,
    ) -> PickledGlobal:
        """Pickle one value, and note its objects and definitions for later pickles to refer to.

        Raises `Refused`, or `TooLarge` if there is a `limit` and the pickle exceeds it.
        """
        pickler = GlobalPickler(root, name, serial, self, self.modules, self._cell_modules)
        pickler.limit, pickler.hands_over = limit, hands_over
        pickler.follows_pickle |= follows_pickle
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
            # What would have reached the workers without mpnb must arrive as it would have.
            as_stock = pickled.bypasses_getstate and not self._needs_the_notebook(pickled)
            if as_stock or self._is_outdated(pickled):
                self._drop([pickled])
                pickled = self._pack(root, name, serials.now(), 0, hands_over, as_stock)
                self._has_obeyed_getstate |= as_stock and self.lasting
            if for_all:
                self._bind_unnamed(pickled)
            self.reach(pickled.reads, pickled)
            if not for_all and self.lasting:
                self._disown(pickled)
            return pickled

    def _needs_the_notebook(self, pickled: PickledGlobal) -> bool:
        """Whether this pickle, or any that the workers are given before it, has a cell's code."""
        earlier = (b.pickled for name, b in self.bindings.items() if not name.startswith(_UPDATE))
        code = (p.functions or p.classes or p.reads.names for p in [pickled, *earlier] if p)
        return self.runs_cell_code or any(code)

    def _bind_unnamed(self, pickled: PickledGlobal) -> None:
        """Bind a pickle under a made-up name, so that snapshots list it."""
        if (name := f"<{pickled.key}>") not in self.bindings:
            self.bindings[name] = Binding(1, False, pickled.reads, pickled, shares=pickled.shares)
            self._snapshot = None

    def offer(self, definition: Any) -> None:
        """Make a class or a function that a task refers to available to workers.

        A class with no name in the notebook is left out of snapshots, as there may be a new one for
        each task. The worker that needs it asks for it.
        """
        if identity.name_of(definition) or identity.token_of(definition) in self.definers:
            self.hold(definition)
            return
        pickled = self._pack(definition, definition.__qualname__, serials.now())
        self._on_request.add(pickled)
        for needed in [pickled] if pickled.shares else pickled.needs:
            self._bind_unnamed(needed)
        self.reach(pickled.reads, pickled)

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

    def _names_to_bind(
        self, reads: Reads, pickled: PickledGlobal | None
    ) -> Iterator[tuple[str, bool]]:
        """Yield each name that this code may read, and whether it is only a candidate."""
        yield from ((name, False) for name in sorted(reads.names))
        new = reads.lookups - self.lookups
        if bytecode.QUERIES in self.lookups | new:
            # Some code calls `query`, so an `@name` in any string may mean a global.
            if bytecode.QUERIES in new:
                searched = self._all_pickles()
            else:
                searched = [pickled] if pickled else []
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
        """Return the user's variables that follow an `@` in the bytes of a pickle."""
        names = scripts.everywhere(bytecode.query_names(data.decode(errors="replace")))
        return set(filter(serials.is_user_name, names))

    def reach(
        self,
        reads: Reads,
        pickled: PickledGlobal | None = None,
        functions: Sequence[FunctionType] = (),
    ) -> None:
        """Bind every name that this code reads, and every name that their values' code reads."""
        if self._has_obeyed_getstate and (reads.names or functions):
            self._has_obeyed_getstate = False
            text = "The `initargs` lack what a `__getstate__` leaves out, unlike under fork."
            journal.finding("state_not_sent", text, "define the initializer in a cell")
        waiting = self._unreached  # Kept, so that what an interrupt cuts short is done next time.
        waiting.append((reads, pickled, False))
        while waiting:
            reads, pickled, is_from_candidate = waiting[0]
            self.modules.reach(reads.packages)
            self._sends_everything |= bytecode.INDEXES_GLOBALS in reads.lookups
            for name, candidate in list(self._names_to_bind(reads, pickled)):
                candidate |= is_from_candidate
                held = self.bindings.get(name)
                if held and (candidate or not held.candidate):
                    continue
                # The name is new, or it was a candidate and is now known to be read.
                if held and (
                    held.inherited or (held.pickled and not self._forget_if_changed(name))
                ):
                    binding = held._replace(candidate=False)
                    if held.inherited and name in variables:
                        self._note_sent_value(name, variables[name], [])
                else:
                    readers = pickled.functions if pickled else functions
                    binding = self._bind(name, candidate, readers)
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
        """Drop a candidate's pickle if its value has changed in place. Returns whether it did.

        A value that was sent in case it was needed must not be older for that, once it is needed.
        """
        sent_value = self._staleness.sent_values.get(name)
        if not sent_value or self._sent_in_round[name] == self.round or name not in variables:
            return False
        if not sent_value.differs(variables[name]):
            return False
        self._snapshot = None
        self._drop([self.bindings.pop(name).pickled])
        return True

    def _hold_subclasses(self) -> None:
        """Send the named subclasses of the classes sent, as some code calls `__subclasses__`."""
        bases = [cls for pickled in self._all_pickles() for cls in pickled.classes]
        bases += self.modules.listed_classes()
        subclasses: list[type] = [*itertools.chain(*map(type.__subclasses__, bases))]
        for subclass in subclasses:
            if (name := identity.name_of(subclass)) and name not in self.bindings:
                self.hold(subclass)

    def _bind(self, name: str, candidate: bool, functions: Sequence[FunctionType]) -> Binding:
        """Decide how workers get one global, and pack it if they need a copy.

        `functions` are those that may read it, so that a refusal can name one.
        """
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
            limit = _CANDIDATE_LIMIT if limited else 0
            pickled = self._pack(value, scripts.bare(name), serial, limit)
        except TooLarge:
            return Binding(serial, True, Reads())
        except paths.Refused as refused:
            recipe = self._cell_modules.recipe(name, refused.failure)
            if recipe is None:
                text = refused.failure.text(needed_by(name, functions))
                return Binding(serial, candidate, Reads(), refusal=text)
            rebuild, reads = recipe
            pickled = self._pack(rebuild, name, serial)
            pickled.reads.add(reads)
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
        """Remember what a value holds now, so that `stale` can notice a change in place."""
        if self.lasting and type(value) not in _UNCHANGING:
            lent = (handle for pickled in pickles for handle in pickled.handles)
            just_packed = pickles[0].containers if pickles else []
            is_inherited = not pickles  # To read all of it would cost more than the fork does.
            self._staleness.sent_values[name] = SentValue(
                value, lent, just_packed, sampled=is_inherited
            )
            self._sent_in_round[name] = self.round

    # Workers that are already running.

    def refresh(self) -> None:
        """At each submit: catch up with what the notebook has imported and rebound."""
        self.round += 1
        moment = record.revision, len(record.cells)
        if self._revision is not None and (self._revision, self._cell_count) != moment:
            if self._revision != record.revision:
                self._add_step(self._plan(), "the imports")
            self._catch_up_with_process()
            self._merge_imports()
            self._revision, self._cell_count = moment
        if self._unreached:
            self.reach(Reads())
        serial = serials.serial  # The loop below runs at each submit, so it is kept tight.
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
        """Say, once, that forked workers get a new value where without mpnb they would not."""
        if self._forked and not _has_told_of_rebinding and not host.in_worker:
            _has_told_of_rebinding.append(True)
            journal.say(
                f"`{scripts.bare(names[0])}` was assigned again after this pool was made. "
                "Its workers get the new value; without mpnb they would keep the old one."
            )

    def forget_globals(self) -> None:
        """Drop the globals, so that the next task takes them and the modules as they then are."""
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
            self.lookups, self._sends_everything, self.tasks_packages = set(), False, set()
            self._snapshot, self._cell_count = None, -1
            self._unreached.clear()
            self._unreached += ((p.reads, p, False) for p in self.snapshot.pickles.values())

    def _rebind(self, names: list[str]) -> None:
        """Pack these names again, each as a candidate if it was one."""
        old = {name: self.bindings.pop(name) for name in names}
        self._snapshot = None
        self._drop(binding.pickled for binding in old.values())
        certain = {name for name, binding in old.items() if not binding.candidate}
        self.reach(Reads(names=certain, candidates=set(old) - certain))

    def _drop(self, pickles: Iterable[PickledGlobal | None]) -> None:
        """Forget those of these pickles that no current step or binding rests on."""
        for pickled in filter(None, list(pickles)):
            if pickled.key not in self.snapshot.pickles and pickled not in self._on_request:
                self._disown(pickled)
                for token in pickled.definitions:
                    if self.definers.get(token) is pickled:
                        del self.definers[token]
                self._drop(pickled.needs)

    def _disown(self, pickled: PickledGlobal) -> None:
        """Let go of the notebook's own objects in a pickle. Its bytes stay."""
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
        """Return the bindings of these names, and of those that their values' code reads."""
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

    def needed_packages(self) -> set[str]:
        """Return the packages without which the work that has been packed could not run."""
        needed = set(self.tasks_packages)
        bindings = (b for name, b in self.bindings.items() if not name.startswith(_UPDATE))
        pickles = [binding.pickled for binding in bindings if not binding.candidate]
        for pickled in filter(None, [*pickles, *self._module_steps.values(), *self._on_request]):
            needed |= pickled.reads.packages - pickled.reads.optional
        return needed

    def stale(self, roots: Iterable[str], *, idle: bool) -> list[str]:
        """Return the names, reached from these, that were changed in place or deleted once sent.

        `idle` is whether the workers had nothing left to do when this submit began.
        """
        if self._staleness.is_resting:
            return []
        since, reached = time.perf_counter(), self.reached(roots)
        deleted = [name for name, b in reached.items() if b.pickled and name not in variables]
        earlier = (name for name in reached if self._sent_in_round.get(name) != self.round)
        values = {name: variables[name] for name in earlier if name in variables}
        return deleted + self._staleness.changed(values, idle=idle, since=since)

    def changed_in_place(self, names: list[str]) -> list[str]:
        """Compare these globals with what was sent, as `stale` does, however long that takes."""
        with self.lock:
            sent = self._staleness.sent_values
            held = [n for n in names if n in sent and n in self.bindings and n in variables]
            current = [name for name in held if self.bindings[name].serial == serials.serial(name)]
            return [name for name in current if sent[name].differs(variables[name])]

    def fetch(self, names: list[str], tokens: list[str], rebinding: bool) -> GlobalsSnapshot:
        """Answer a worker that lacks some names, or the definitions with some tokens.

        With `rebinding`, names that the notebook has assigned again are brought up to date first.
        """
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
        """Answer a worker whose import of a module was not foreseen, or differs from ours."""
        with self.lock:
            self.modules.answer(request)
            self._snapshot = None
            self.reach(Reads())
            return self.snapshot

    def successor(self) -> GlobalsSender:
        """Return a sender that keeps no value alive, for these workers once they have it all."""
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

    def _release_rebound(self) -> None:
        """Let go of the values that their names or their modules no longer hold."""
        self._staleness.wake()
        for name, binding in self.bindings.items():
            if binding.pickled and name[0] != "<" and serials.serial(name) != binding.serial:
                self._disown(binding.pickled)
                self._staleness.sent_values.pop(name, None)
        for pickled in self.modules.drop_lapsed():
            self._disown(pickled)


def _is_plainly_large(value: Any) -> bool:
    """Whether a value is too large for a candidate, as far as shows without pickling it."""
    if type(value) in (list, tuple, dict, set, frozenset):
        return len(value) > _CANDIDATE_ITEMS
    return bool(getattr(type(value), "nbytes", None)) and value.nbytes > _CANDIDATE_LIMIT


def after_cell() -> None:
    """Let deleted and rebound values be freed. A sender that is in use is passed over."""
    senders = list(_living)
    for sender in senders:
        if sender.lock.acquire(blocking=False):
            try:
                sender._release_rebound()
            finally:
                sender.lock.release()
    serials.release(everything=not senders)
    release_unwanted()
