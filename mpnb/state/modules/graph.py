"""The objects that a package's update holds, and how each of them gets to a worker.

One that the package's import made is matched with the worker's own, which is then given its
contents: whatever else refers to it there stays right. Any other goes by value.
"""

from __future__ import annotations

import collections
import contextvars
import copyreg
import sys
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import paths, reducers
from mpnb.serialize.calls import Call
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import baseline, changes, exclusions, facets, policy, updates
from mpnb.state.modules.authorship import new_values
from mpnb.state.modules.baseline import Address, Package
from mpnb.state.modules.buffers import Buffer
from mpnb.state.modules.facets import Contents, Facet
from mpnb.state.modules.setups import Setups
from mpnb.state.staleness import SentValue

_MANY = 5000  # A collection of more objects than this goes by value, and is not looked into.
_SHALLOW = 3  # A module, its variable, and an attribute of that.
_KEYS = 64
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"}
_crosses: dict[int, tuple[Any, bool]] = {}


@facets.per_type
def _is_plain(kind: type) -> bool:
    """Whether to copy its facets is to copy it."""
    if not facets.shows_all_its_state(kind) or exclusions.is_machinery(kind):
        return False
    if reducers.for_type(kind)[1] or kind in copyreg.dispatch_table:
        return False
    return not any(
        _PICKLING & facets.class_dict(base).keys()
        for base in facets.bases_of(kind)
        if not identity.is_native(base)
        and exclusions.home_of_class(base) not in ("collections", "_thread", "types", "functools")
        if not _is_dataclass_pickling(base)
    )


def _is_dataclass_pickling(cls: type) -> bool:
    return exclusions.home_of(facets.class_dict(cls).get("__getstate__")) == "dataclasses"


def home_module(function: FunctionType) -> str | None:
    name = function.__globals__.get("__name__")
    is_home = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__  # type: ignore[arg-type]
    return name if is_home and identity.is_importable_module(name) else None


def is_as_imported(definition: Any) -> bool:
    """Whether its name leads to it in a fresh import too, and not only here."""
    if not identity.is_importable(definition):
        return False
    value: Any = sys.modules[definition.__module__]
    for name in definition.__qualname__.split("."):
        facet = facets.VARIABLES if issubclass(type(value), ModuleType) else facets.CLASS_ATTRIBUTES
        before: Any = baseline.original(value, facet)
        if before is None:
            return True
        now: Any = facet.read(value) if name not in before else {name: facet.get(value, name)}
        if before.get(name) is not now.get(name):
            return False
        value = getattr(value, name)
    return True


def _crosses_by_value(value: Any) -> bool:
    if id(value) not in _crosses:
        _crosses[id(value)] = value, can_cross(value)
    return _crosses[id(value)][1]


class Node:
    """An object that is followed, and what the workers have of it."""

    def __init__(self, value: Any, package: Package, address: Address | None) -> None:
        self.value, self.package, self.address = value, package, address
        self.contents: dict[Facet, Contents] = {}
        self.is_kept = False  # The worker's import makes it, and it is not copied.
        self.sent_value: SentValue | None = (
            None  # Of one that goes by value and is not looked into.
        )
        self.is_holder = False  # Like a tuple, it changes only if what it holds does.
        self.pickled: Any = None

    @property
    def is_matched(self) -> bool:
        return self.address is not None and not self.is_kept

    def stand_in(self, token: updates.Token) -> Call:
        """For its first appearance, if it has an address."""
        value, kind = self.value, type(self.value)
        if self.is_kept or issubclass(kind, type | ModuleType | contextvars.ContextVar):
            return Call(baseline.resolve, self.address, kind.__name__)
        if kind is CellType:
            return Call(updates.match_cell, token, self.address)
        if kind is not FunctionType:
            is_deque = issubclass(kind, collections.deque)
            return Call(
                updates.match_object,
                token,
                self.address,
                kind,
                *[value.maxlen] if is_deque else (),
            )
        home = home_module(value)
        if not (self.package.is_late and home) or facets.DISPATCH in self.contents:
            return Call(baseline.resolve, self.address, kind.__name__)
        return Call(
            updates.match_function, token, self.address, value.__code__, home, value.__closure__
        )


class Walk:
    """Finds the nodes that some values lead to, and reads each as it is now."""

    def __init__(
        self,
        package: Package,
        known: dict[int, Node],
        pending: dict[int, Node],
        setups: Setups,
        has_address: Callable[[Any], bool],
    ) -> None:
        self.package, self._known, self._pending = package, known, pending
        self._read, self._has_address = setups.read, has_address
        self.nodes: dict[int, Node] = {}
        self.holders: list[tuple[Any, list[Any]]] = []  # They cannot change, as a tuple cannot.
        self.notebooks: list[Any] = []  # Definitions from cells.
        self._seen = set(setups.made_by_workers)

    def visit(self, values: Iterable[Any]) -> None:
        waiting, atoms = list(values), paths.ATOMS
        for value in waiting:
            if type(value) not in atoms and id(value) not in self._seen:
                self._seen.add(id(value))
                waiting += self._visit(value)

    def _visit(self, value: Any) -> list[Any]:
        kind, place = type(value), baseline.place_of(value)
        known = self._known.get(id(value))
        if (other := known or self._pending.get(id(value))) and other.package is not self.package:
            return []
        if place and not known and not (place.package is self.package and self.package.is_own):
            return []
        is_definition = kind is FunctionType or issubclass(kind, type)
        if exclusions.home_of(value) == "__main__":
            self.notebooks.append(value if identity.is_definition(value) else kind)
            if is_definition:
                return []
        if not (place or known) and (issubclass(kind, ModuleType) or kind is frozenset):
            return []
        if is_definition and not (place or known) and self._is_found_by_name(value):
            return []
        if exclusions.is_running(kind):
            return []
        address = known.address if known else baseline.address_of(value)
        if address and not (known or self._has_address(value) or issubclass(kind, ModuleType)):
            address = None
        node = Node(value, self.package, address)
        if (
            issubclass(kind, type)
            and self.package.is_late
            and not (known or identity.is_importable(value))
        ):
            node.address = None
        if is_definition or issubclass(kind, ModuleType) or _is_plain(kind):
            return self._look_into(node)
        return self._leaf(node)

    def _is_found_by_name(self, definition: Any) -> bool:
        is_native = type(definition) is not FunctionType and identity.is_native(definition)
        return is_native or is_as_imported(definition)

    def _look_into(self, node: Node) -> list[Any]:
        value, held = node.value, []
        for facet in baseline.facets_of(value):
            contents = self._read(value, facet)
            parts = [
                part
                for key, part in facets.slots_of(contents)
                if type(part) not in paths.ATOMS
                if not (facet is facets.CLASS_ATTRIBUTES and facets.describes_class(key, part))
            ]
            if isinstance(contents, dict) and not facet.is_named:
                parts += [key for key in contents if type(key) not in paths.ATOMS]
            if len(parts) > _MANY and not facet.is_named:
                node.contents = {}
                return self._leaf(node)
            held += parts
            if not facet.is_fixed:
                node.contents[facet] = contents
        kind = type(value)
        if not identity.is_native(kind) and not issubclass(kind, type | ModuleType):
            held.append(kind)
            if node.contents and kind is not identity.CachedFunction:
                node.contents[facets.CLASS] = facets.CLASS.read(value)
        base = facets.of_instances(kind)[:1]
        if (base and base[0].is_fixed) or kind is object:
            node.contents = {}
            self.holders.append((value, held))
            # A descriptor or a sentinel that its import made stays the one that it is.
            is_code = facets.is_descriptor(kind) and not self.package.is_late
            node.is_holder, node.is_kept = True, bool(node.address) and (kind is object or is_code)
            if not node.is_kept:
                node.address = None
            if kind is tuple and not held:
                return []
        self.nodes[id(value)] = node
        return held

    def _leaf(self, node: Node) -> list[Any]:
        value, kind = node.value, type(node.value)
        if kind is CodeType:
            return []
        self.nodes[id(value)] = node
        wrapped = []
        if facets.ATTRIBUTES in baseline.facets_of(value):
            wrapped = [facets.ATTRIBUTES.read(value).get("__wrapped__")]
        is_code = facets.is_descriptor(kind) or any(w is not None for w in wrapped)
        node.is_kept = bool(node.address) and (
            is_code or (not _crosses_by_value(value) and not self._is_used(value))
        )
        if not node.is_kept:
            node.address = None
        return wrapped if is_code else []

    def _is_used(self, value: Any) -> bool:
        """Whether something in it has been seen to change since its import."""
        for owner, facet in self.package.poll():
            is_inside = owner is value or any(p.owner is value for p in baseline.lineage(owner))
            if is_inside and baseline.differences(owner, facet):
                return True
        return False


def first_edit(node: Node, facet: Facet, setups: Setups) -> updates.Edit | None:
    """What makes the worker's own object the same as this one."""
    contents, made = node.contents[facet], setups.made_by_workers
    if facet is facets.CLASS:
        return None
    if isinstance(contents, list):
        return updates.Edit(node.value, facet, [], [(None, contents)])
    before: Any = baseline.original(node.value, facet) or {}
    is_late, in_class = node.package.is_late, facet is facets.CLASS_ATTRIBUTES

    def is_there(key: object, value: Any) -> bool:
        kind = type(value)
        if id(value) in made or exclusions.is_running(kind):
            return True
        if facet.is_named and key in policy.hashed_names(type(node.value)):
            return True
        if before.get(key, changes.ABSENT) is not value:
            return False
        if in_class and facets.describes_class(key, value):
            return True
        if facet is facets.FUNCTION and value is None:
            return not is_late
        return not is_late and (
            identity.is_definition(value)
            or issubclass(kind, ModuleType | CodeType)
            or (in_class and facets.is_descriptor(kind))
        )

    if facet is facets.ITEMS or facet is facets.MEMBERS:
        put = [(k, v) for k, v in contents.items() if id(v) not in made]
    else:
        put = [(key, value) for key, value in contents.items() if not is_there(key, value)]
        if not (put or is_late) and contents.keys() == before.keys():
            return None
    return updates.Edit(node.value, facet, [], put, list(contents))


def descendants(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [found for child in children for found in (child, *descendants(child))]


def is_dependable(address: Address) -> bool:
    """Not deep in what may have been filled since its import, such as a cache."""
    package = baseline.packages[exclusions.package_of(address.module)]
    is_doubtful = package.is_late or package.name in exclusions.PROCESS_PACKAGES
    return len(address.steps) == 1 or not is_doubtful


def is_resident(value: Any, address: Address) -> bool:
    """Whether a global that holds this library's object is to hold the worker's own."""
    kind = type(value)
    if identity.is_definition(value) or kind is object:
        return True
    found = baseline.facets_of(value)
    if any(isinstance(facet, Buffer) for facet in found) or address.steps[0][
        1
    ] in exclusions.LEFT_ALONE.get(address.module, ()):
        return not reducers.is_opaque(kind)
    if found and facets.shows_all_its_state(kind):
        return True
    return (
        len(address.steps) == 1
        and not reducers.is_opaque(kind)
        and (callable(value) or not _crosses_by_value(value))
    )


def can_send(change: changes.Change) -> bool:
    values = [change.key, change.facet.export(change.owner, change.new)]
    if isinstance(change.new, list) and change.key is None:
        values = new_values(change)
    return can_cross(
        [v for v in values if v is not changes.ABSENT and not baseline.is_placed(id(v))]
    )


def roots_of(edits: list[updates.Edit]) -> paths.Roots:
    """For a report on what cannot cross."""
    return [
        (policy.name_of(changes.Change(owner, facet, key, None, None)), value)
        for owner, facet, _, put, *_ in edits
        for key, value in put
        if type(value) not in paths.ATOMS
    ] or [("a module", None)]


def identifying_keys(some: list[changes.Change]) -> tuple[object, ...]:
    """Some that a table deep in a package held at its import, to know the worker's own by.

    An import can pick up an object that had been used before it. In a worker the same address may
    then lead to another object, such as the default that all its class's instances share.
    """
    owner, facet = some[0].owner, some[0].facet
    if facet.is_named or len([*baseline.lineage(owner)]) <= _SHALLOW:
        return ()
    before = baseline.original(owner, facet)
    keys = before if isinstance(before, dict) else ()
    return tuple(key for key in keys if type(key) in paths.ATOMS)[-_KEYS:]


def edit_for(some: list[changes.Change]) -> updates.Edit:
    owner, facet = some[0].owner, some[0].facet
    dropped = [change.key for change in some if change.moved or change.new is changes.ABSENT]
    put = [(c.key, facet.export(owner, c.new)) for c in some if c.new is not changes.ABSENT]
    return updates.Edit(owner, facet, dropped, put)
