"""What one group of workers has of the modules here, and the updates that bring it up to date."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from mpnb.base import log
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.serialize.calls import Call
from mpnb.state import imports
from mpnb.state.modules import (
    baseline,
    changes,
    exclusions,
    facets,
    graph,
    import_hook,
    policy,
    reference,
    updates,
)
from mpnb.state.modules.authorship import Evidence, new_values
from mpnb.state.modules.baseline import Address, Package
from mpnb.state.modules.changes import ABSENT, Change
from mpnb.state.modules.facets import VARIABLES, Contents, Facet
from mpnb.state.modules.graph import Node, Walk
from mpnb.state.modules.policy import Problem
from mpnb.state.modules.setups import Setups
from mpnb.state.pickled_globals import PickledGlobal
from mpnb.state.staleness import SentValue


class _Globals(Protocol):
    """The sender of globals, among whose pickles an update goes."""

    dry: bool
    lasting: bool

    def add_update(
        self, update: updates.Update, roots: paths.Naming, after: PickledGlobal | None
    ) -> PickledGlobal: ...

    def hold(self, definition: object) -> None: ...


@dataclass
class Draft:
    """A package's update, before it is packed."""

    package: Package
    walk: Walk
    chosen: list[Change]  # To objects that the workers already have.
    imports: list[str] = field(default_factory=list)
    is_whole: bool = False  # It has all the changes to an installed package.
    new: dict[int, Node] = field(default_factory=dict)
    inner: list[Change] = field(default_factory=list)  # To nodes that were sent before.


class ModulesSender:
    def __init__(self, globals_sender: _Globals) -> None:
        # A cycle would keep the pool's shared memory until the next collection.
        self._globals: _Globals = weakref.proxy(globals_sender)
        self._pid = os.getpid()
        self._nodes: dict[int, Node] = {}
        self._pending: dict[int, Node] = {}
        # Of an installed package's objects, where the workers' differ from a fresh import's.
        self._held: dict[tuple[int, Facet], Contents] = {}
        self._sent: set[tuple[int, Facet, Any]] = set()
        self._displaced: dict[int, Address] = {}
        self._diverged: set[int] = set()
        self.withheld: set[tuple[str, str]] = set()  # Variables, each with its module's name.
        self._specs: dict[str, object] = {}
        self._last: dict[str, PickledGlobal] = {}
        self._setups = Setups([], before=False)
        self._is_packing = False
        self.problems: list[Problem] = []
        self.sizes: list[tuple[str, int]] = []

    # What has changed.

    def _worth_a_look(self, unchanged: set[int]) -> list[Package]:
        sent = self._last
        return [
            p
            for p in list(baseline.packages.values())
            if id(p.calm) not in unchanged or p.changed or p.restless or p.is_own or p.name in sent
        ]

    def _changes_of(self, package: Package, unchanged: set[int]) -> list[Change]:
        found = []
        for owner, facet in package.poll(unchanged):
            held = self._held.get((id(owner), facet), baseline.original(owner, facet))
            some = changes.between(owner, facet, held, self._setups.read(owner, facet))  # type: ignore[arg-type]
            found += [change for change in some if not policy.is_kernels(change)]
        return found

    def _has_address(self, value: Any) -> bool:
        """Not if its module has run again: workers may have imported the text before that."""
        *_, (package, _, _, name) = baseline.lineage(value)
        spec = package.modules.get(name, (None, None))[1]
        return self._specs.setdefault(name, spec) is spec

    def _draft(self, package: Package, chosen: list[Change], names: Iterable[str] = ()) -> Draft:
        walk = Walk(package, self._nodes, self._pending, self._setups, self._has_address)
        if package.is_own:
            walk.visit(module for module, _ in package.modules.values())
        known = [node.value for node in self._nodes.values() if node.package is package]
        # `%autoreload` changes old definitions in place, for the sake of those who hold them.
        walk.visit(filter(identity.is_definition, known) if package.is_own else known)
        walk.visit(
            value for change in chosen for value in new_values(change) if value is not ABSENT
        )
        draft = Draft(package, walk, chosen, list(names))
        stale = self._stale(walk)
        for key, node in walk.nodes.items():
            if key not in self._nodes or key in stale:
                draft.new[key] = node
                continue
            for facet, held in self._nodes[key].contents.items():
                some = changes.between(
                    node.value, facet, held, node.contents.get(facet, held), stale
                )
                draft.inner += [
                    c for c in some if not (exclusions.is_running(type(c.new)) or policy.is_hash(c))
                ]
        if stale and not package.is_own:
            for owner, facet in package.poll():
                now = self._held.get((id(owner), facet), {})
                draft.inner += changes.between(owner, facet, now, now, stale)
        self._pending |= draft.new
        return draft

    def _stale(self, walk: Walk) -> set[int]:
        """What went by value and has changed since, and the tuples and the like that hold it."""
        stale = {
            key
            for key, node in walk.nodes.items()
            if (known := self._nodes.get(key))
            if known.is_kept != node.is_kept
            or known.contents.keys() != node.contents.keys()
            or (known.sent_value and known.sent_value.differs(node.value))
        }
        for holder, parts in reversed(walk.holders if stale else ()):
            if any(id(part) in stale for part in parts):
                stale.add(id(holder))
        return stale

    # Sending.

    def inherit(self) -> None:
        """For workers that are about to be forked, and so to have it all."""
        updates.senders.add(self)
        imports.watch_modules()
        import_hook.catch_up()
        with baseline.lock:
            unchanged = baseline.survey()
            for package in self._worth_a_look(unchanged):
                # The fork is exact regardless. `catch_up` reports what cannot be compared.
                with log.ignoring(Exception, doing=f"noting what fork gives of {package.name}"):
                    self._inherit(package, unchanged)

    def _inherit(self, package: Package, unchanged: set[int]) -> None:
        if package.is_own:
            self._commit(self._draft(package, []), None)
            return
        found = self._changes_of(package, unchanged)
        self._hold(found)
        if found and not (package.is_native or package.name in exclusions.PROCESS_PACKAGES):
            self._commit(self._draft(package, found), None)

    def inherited(self, token: updates.Token) -> tuple[object, ...] | None:
        node = self._nodes.get(token[1]) if token[0] == self._pid else None
        return node.value if node else None

    def catch_up(self, setups: Setups, *, forked: bool) -> list[updates.Notice]:
        """Pack what the workers lack. The result tells them of it."""
        if host.in_worker:
            updates.deliver_all()
        import_hook.catch_up()
        if not forked:
            self.problems += reference.verify()
        self._setups, self._diverged, evidence = setups, set(), Evidence()
        self.withheld = set()
        for some in setups.done_in_workers():
            self._hold(some)
        drafts, notices = [], []
        try:
            with baseline.lock:
                unchanged = baseline.survey()
                for package in self._worth_a_look(unchanged):
                    try:
                        found = [] if package.is_own else self._changes_of(package, unchanged)
                        if draft := self._first_draft(package, found, evidence):
                            drafts.append((draft, found))
                    except Exception as error:  # One odd object must not stop every pool.
                        why = f"it could not be compared with its import ({one_line(error)})."
                        self.problems.append(Problem(package.name, package.name, None, why))
            for draft, found in drafts:
                if not setups.must_wait(draft.walk.notebooks):
                    notices += self._send(draft, found, evidence)
        finally:
            self._pending = {}
        return notices

    def _first_draft(
        self, package: Package, found: list[Change], evidence: Evidence
    ) -> Draft | None:
        if package.is_own:
            return self._draft(package, [])
        found[:] = [c for c in found if not policy.is_environments(c, evidence)]
        found[:] = [c for c in found if not policy.is_derived(c)]
        if not found:
            return self._draft(package, []) if package.name in self._last else None
        if package.is_native or package.name in exclusions.PROCESS_PACKAGES:
            return self._cautious_draft(package, found, evidence)
        found[:] = [
            change
            for change in found
            if not exclusions.describes_process(policy.module_of(change))
            or self._verdict(package, [change], evidence).required
        ]
        if culprits := list(filter(policy.is_process_bound, found)):
            why = "it holds a thread or a process."
            return self._draft_without(package, found, evidence, culprits, why)
        draft = self._draft(package, found, policy.imports_behind(package, found))
        draft.is_whole = True
        return draft

    def _verdict(self, package: Package, found: list[Change], evidence: Evidence) -> policy.Verdict:
        again = [change for change in found if policy.slot_of(*change[:3]) in self._sent]
        rest = [change for change in found if policy.slot_of(*change[:3]) not in self._sent]
        verdict = policy.judge(package, rest, evidence)
        verdict.required.extend(again)
        return verdict

    def _cautious_draft(self, package: Package, found: list[Change], evidence: Evidence) -> Draft:
        verdict = self._verdict(package, found, evidence)
        if verdict.configured:
            why = "the library's own code made it, and it may stand for state in this process."
            self._warn(package, verdict.configured, evidence, why)
        failed = {policy.module_of(c) for c in verdict.optional if not graph.can_send(c)}
        optional = [c for c in verdict.optional if policy.module_of(c) not in failed]
        wanted = set(map(id, verdict.required + optional))
        self._note_withheld([change for change in found if id(change) not in wanted])
        chosen = [change for change in found if id(change) in wanted]
        return self._draft(package, chosen, policy.imports_behind(package, chosen))

    def _draft_without(
        self,
        package: Package,
        found: list[Change],
        evidence: Evidence,
        culprits: list[Change],
        why: str,
    ) -> Draft | None:
        """For a package in Python, some of whose changes cannot be sent."""
        verdict = self._verdict(package, culprits, evidence)
        if not (meant := verdict.required + verdict.configured):
            # The library made them on first use, as it will in a worker.
            return self._cautious_draft(package, found, evidence)
        self._warn(package, meant, evidence, f"{why} They keep their own import of {package.name}.")
        self._note_withheld(found)
        return None

    def _warn(self, package: Package, some: list[Change], evidence: Evidence, why: str) -> None:
        cell = next(filter(None, map(evidence.cell_of, some[:10])), None)
        self.problems.append(Problem(package.name, policy.listing(some), cell, why))

    def _note_withheld(self, some: list[Change]) -> None:
        self.withheld |= {(c.owner.__name__, c.key) for c in some if c.facet is VARIABLES}
        for owner in {id(change.owner): change.owner for change in some}.values():
            self._diverged |= {id(owner), *(id(place.owner) for place in baseline.lineage(owner))}

    def _send(self, draft: Draft, found: list[Change], evidence: Evidence) -> list[updates.Notice]:
        package = draft.package
        try:
            pickled = self._pack(draft, evidence)
        except paths.Refused as refused:
            self._pending = {k: node for k, node in self._pending.items() if k not in draft.new}
            why = refused.failure.headline
            if package.is_own:
                culprits = baseline.changes_in(package)
            else:
                culprits = draft.chosen + draft.inner
            culprits = [change for change in culprits if not graph.can_send(change)]
            if draft.is_whole and culprits:
                again = self._draft_without(package, found, evidence, culprits, why)
                return self._send(again, found, evidence) if again else []
            self._note_withheld(found)
            if not package.is_own:
                verdict = self._verdict(package, draft.chosen + draft.inner, evidence)
                if culprits and not (verdict.required or verdict.configured):
                    return []  # The library's own doing, in an object that a fork inherited.
            why += f" They keep their own import of {package.name}."
            if culprits:
                self._warn(package, culprits, evidence, why)
            else:
                self.problems.append(Problem(package.name, package.name, None, why))
            return []
        self._commit(draft, pickled)
        self._sent.update(policy.slot_of(*change[:3]) for change in draft.chosen)
        if pickled is None:
            return []
        changed = baseline.changes_in(package) if package.is_own else draft.chosen
        what = policy.listing([c for c in changed if not policy.is_derived(c)]) or package.name
        self.sizes.append((what, pickled.size))
        matters = not draft.is_whole or self._matters(package, draft, evidence)
        return [updates.Notice(package.name, pickled.key, what, matters)]

    def _matters(self, package: Package, draft: Draft, evidence: Evidence) -> bool:
        """Not if it all comes of first use, which a worker would repeat for itself."""
        return any(policy.judge(package, draft.chosen + draft.inner, evidence))

    def _pack(self, draft: Draft, evidence: Evidence) -> PickledGlobal | None:
        package = draft.package
        edits: list[updates.Edit] = []
        for node in draft.new.values():
            if node.is_matched:
                edits += filter(
                    None, (graph.first_edit(node, f, self._setups) for f in node.contents)
                )
        for some in changes.by_object(draft.chosen + draft.inner):
            self._note_displaced(some)
            edit = graph.edit_for(some)
            if id(edit.owner) not in self._nodes and (keys := graph.identifying_keys(some)):
                verdict = self._verdict(package, some, evidence)
                if not (verdict.required or verdict.configured):
                    edit = edit._replace(only_if_it_has=keys)
            edits.append(edit)
        if not edits:
            return None
        self._hold_definitions(draft)
        by_value = [(self._token(n.value), n.value) for n in draft.new.values() if not n.address]
        update = updates.Update(draft.imports, edits, Call(updates.register, by_value))
        self._is_packing = True
        try:
            pickled = self._globals.add_update(
                update, lambda: graph.roots_of(edits), self._last.get(package.name)
            )
        finally:
            self._is_packing = False
        self._last[package.name] = pickled
        return pickled

    def _hold_definitions(self, draft: Draft) -> None:
        """Each in a pickle of its own, so that no global depends on a package's update."""
        wanted = draft.walk.notebooks
        if draft.package.is_own and any(b"__subclasses__" in s for s in imports.own_sources()):
            classes = (
                n.value for n in draft.walk.nodes.values() if issubclass(type(n.value), type)
            )
            wanted = wanted + [cls for base in classes for cls in graph.descendants(base)]
        for definition in filter(identity.name_of, wanted):
            with log.ignoring(paths.Refused, doing="pickling a definition that a module holds"):
                self._globals.hold(definition)

    def _note_displaced(self, some: list[Change]) -> None:
        """What these slots first held may be put back, or be called by what replaced it."""
        owner, facet = some[0].owner, some[0].facet
        before, address = baseline.original(owner, facet), baseline.address_of(owner)
        if before is None or address is None or id(owner) in self._nodes:
            return
        keys = {change.key for change in some} if isinstance(before, dict) else range(len(before))
        for key, value in facets.slots_of(before):
            if key not in keys:
                continue
            # An address is made of constants and keys, and must not need itself to be unpacked.
            is_constant = not identity.is_definition(value) and baseline.is_portable(value)
            if baseline.is_portable(key) and not (is_constant or value is key):
                self._displaced.setdefault(id(value), address.then(facet, key))

    def _commit(self, draft: Draft, pickled: PickledGlobal | None) -> None:
        for key, node in draft.walk.nodes.items():
            if key in draft.new:
                node.pickled, self._nodes[key] = pickled, self._pending.pop(key, node)
                is_whole = not (node.contents or node.address or identity.is_definition(node.value))
                if is_whole and not node.is_holder and self._globals.lasting:
                    node.sent_value = SentValue(node.value, pickled.handles if pickled else ())
            else:
                self._nodes[key].contents = node.contents
        self._hold(draft.chosen)

    def _hold(self, done: list[Change]) -> None:
        for some in changes.by_object(done):
            owner, facet = some[0].owner, some[0].facet
            if node := self._nodes.get(id(owner)):
                if facet in node.contents:
                    node.contents[facet] = changes.applied(node.contents[facet], some)
            elif (
                held := self._held.get((id(owner), facet), baseline.original(owner, facet))
            ) is not None:
                self._held[id(owner), facet] = changes.applied(held, some)

    # References from what is being packed.

    def _token(self, value: Any) -> updates.Token:
        return self._pid, id(value)

    def may_know_any(self, keys: dict[int, Any]) -> bool:
        tables: list[dict[int, Any]] = [self._nodes, self._pending, self._displaced]
        return baseline.places_any(keys) or any(keys.keys() & table.keys() for table in tables)

    def may_know(self, key: int) -> bool:
        return (
            baseline.is_placed(key)
            or key in self._nodes
            or key in self._pending
            or key in self._displaced
        )

    def may_be_shared(self, value: Any) -> bool:
        """Whether a global may refer to this part of an update, and so depend on all of it."""
        kind = type(value)
        is_code = identity.is_definition(value) or issubclass(kind, ModuleType)
        return not (is_code or self.may_know(id(value))) and bool(baseline.facets_of(value))

    def goes_by_value(self, definition: object) -> bool:
        """Whether it is one that its name will find only once this update has been applied."""
        node = self._pending.get(id(definition))
        return self._is_packing and node is not None and node.address is None

    def stand_in(self, value: Any, needs: set[PickledGlobal]) -> Call | None:
        """What finds the worker's own version of this object, if it will have one."""
        key, token = id(value), self._token(value)
        if issubclass(type(value), ModuleType):
            if self._is_packing and not self._globals.dry:
                imports.note_needed(value.__name__)
            return None
        if not self._is_packing and identity.is_definition(value) and identity.is_importable(value):
            return None
        if node := self._pending.get(key):
            if node.address is None:
                return None
            return (
                node.stand_in(token)
                if self._is_packing
                else Call(updates.find, token, node.address)
            )
        if node := self._nodes.get(key):
            if node.address is None and node.pickled:
                needs.add(node.pickled)
            return Call(updates.find, token, node.address)
        if self._is_packing and key in self._displaced:
            return Call(baseline.resolve, self._displaced[key], type(value).__name__)
        place = baseline.place_of(value)
        if place is None or place.package.is_own or not (address := baseline.address_of(value)):
            return None
        is_constant = (
            type(value) is tuple and len(address.steps) > 1 and baseline.is_portable(value)
        )
        if is_constant or not graph.is_dependable(address):
            return None
        if self._is_packing and not self._globals.dry:
            imports.note_needed(address.module)
        if self._is_packing or (key not in self._diverged and graph.is_resident(value, address)):
            return Call(baseline.resolve, address, type(value).__name__)
        return None
