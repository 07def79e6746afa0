"""Chooses, in the kernel, whether a pickle gives a placed object by its address or as a copy.

By address, the worker gets the object that its own import made, so that a global and the module
still share one object.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import reducers
from mpnb.serialize.calls import Call
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import accessors, addresses, baseline, exclusions, native_state, policy
from mpnb.state.modules.accessors import CLASS_ATTRIBUTES, VARIABLES
from mpnb.state.modules.addresses import Address
from mpnb.state.modules.baseline import Package, Place
from mpnb.state.modules.changes import ABSENT, Change


class References:
    """The choices for one group of workers."""

    def __init__(self) -> None:
        self._updating = ""  # The package whose update is being packed.
        self._copied: set[int] = set()  # The data that the update is to overwrite.
        self._displaced: dict[int, tuple[object, Address]] = {}  # By id: replaced methods.
        self._diverged: dict[str, set[int]] = {}  # By package: objects whose changes are not sent.

    @contextlib.contextmanager
    def in_update(self, package: str, copied: set[int]) -> Iterator[None]:
        """Mark the pickling in the body as that of a package's update."""
        self._updating, self._copied = package, copied
        try:
            yield
        finally:
            self._updating, self._copied = "", set()

    def note_displaced(self, change: Change) -> None:
        """Remember the address of a replaced method, since its replacement may call it."""
        owner, accessor, key, old, *_ = change
        is_method = accessor is CLASS_ATTRIBUTES and accessors.is_descriptor(type(old))
        if not is_method or baseline.is_placed(id(old)):
            return
        if address := addresses.address_of(owner):
            self._displaced[id(old)] = old, address.then(accessor, key)

    def note_withheld(self, package: Package, withheld: list[Change]) -> None:
        """Note the objects whose changes are not sent, and all that hold them.

        A global that holds one of these gets a copy, which has the changes.
        """
        diverged = self._diverged[package.name] = set()
        for owner in (c.owner for c in withheld if c.accessor is not native_state.CACHE):
            while owner is not None and type(owner) is not str:
                diverged.add(id(owner))
                owner = baseline.holder_of(owner)

    def may_know(self, key: int) -> bool:
        """Whether `stand_in` may have something for the object with this id."""
        return (baseline.is_placed(key) or key in self._displaced) and key not in self._copied

    def may_know_any(self, keys: dict[int, Any]) -> bool:
        return baseline.places_any(keys) and (not self._copied or any(map(self.may_know, keys)))

    def stand_in(self, value: object, package: Package | None) -> Call | None:
        """Return a call that finds the worker's own version, or None to pickle it as usual."""
        kind = type(value)
        is_definition = identity.is_definition(value)
        if id(value) in self._displaced and self._updating:
            return self._call_finding(self._displaced[id(value)][1], kind)
        if package is None or issubclass(kind, ModuleType) or package.name == "sys":
            return None  # What `sys` holds, such as a stream, is of another kind in a worker.
        is_data_of_global = not (self._updating or is_definition)
        if is_definition and not self._updating and identity.is_importable(value):
            return None
        if is_data_of_global and id(value) in self._diverged.get(package.name, ()):
            return None
        address = addresses.address_of(value)
        if address is None or not _is_dependable(value, address, package):
            return None
        if is_data_of_global and not (package.is_own or _goes_by_address(value, address)):
            return None
        if is_data_of_global and address.module in package.late:
            # What is there may turn out to be a change that was made before mpnb was loaded.
            is_there = all(map(baseline.is_unchanged, baseline.lineage(value)[:-1]))
            return Call(addresses.resolve_as_now, address) if is_there else None
        return self._call_finding(address, kind)

    def _call_finding(self, address: Address, kind: type) -> Call:
        if self._updating:
            return Call(addresses.resolve_in_update, self._updating, address, kind.__name__)
        return Call(addresses.resolve, address, kind.__name__)

    def is_made_by_the_update(self, definition: Any) -> bool:
        """Whether a definition must be sent by value, though it can be imported here.

        That is so if its name leads to it only once its module's update is applied, and that update
        cannot come first: it is the one being packed, or it needs the notebook's code.
        """
        if not identity.is_importable(definition):
            return False
        if not (self._updating or _is_tied_to_a_cell(definition)):
            return False
        if issubclass(type(definition), type) and identity.is_native(definition):
            return False
        holder: object = sys.modules[definition.__module__]
        for name in definition.__qualname__.split("."):
            accessor = VARIABLES if issubclass(type(holder), ModuleType) else CLASS_ATTRIBUTES
            if not baseline.is_unchanged(Place(holder, accessor, name)):
                return True
            holder = getattr(holder, name)
        return False


def needs_its_module(value: object, package: Package) -> bool:
    """Whether a copy of this object of the user's module would not serve."""
    kind = type(value)
    if kind in (list, dict, set, tuple) or native_state.is_data_type(kind):
        return False
    is_code = identity.is_definition(value) or exclusions.home_of(value) == package.name
    is_handle = kind is object or reducers.is_opaque(kind) or exclusions.is_running(kind)
    return is_code or is_handle or not can_cross(value)


def _is_tied_to_a_cell(definition: object) -> bool:
    """Whether this is a class that no import made, and that holds the user's code.

    A metaclass may make such a helper for a cell's class, and keep it in its own module.
    """
    if baseline.is_placed(id(definition)) or not issubclass(type(definition), type):
        return False
    if exclusions.home_of(definition) == "mpnb":  # Every pickle has some, and the search is slow.
        return False
    module = sys.modules[definition.__module__]
    return policy.holds_users_code(Change(module, VARIABLES, None, ABSENT, definition))


def _is_dependable(value: object, address: Address, package: Package) -> bool:
    """Whether a worker should look for this object at its address.

    It should not for a nested constant, nor deep in what may have been filled since its import,
    such as a cache.
    """
    if len(address.steps) == 1:
        return True
    is_constant = type(value) is tuple and addresses.is_portable(value)
    is_late_library = address.module in package.late and not package.is_own
    return not (is_constant or is_late_library or package.name in exclusions.PROCESS_PACKAGES)


def _goes_by_address(value: Any, address: Address) -> bool:
    """Whether a global that holds this library's object is to hold the worker's own."""
    kind = type(value)
    is_set_aside = address.steps[0].key in exclusions.LEFT_ALONE.get(address.module, ())
    has_state_in_c = native_state.of_instances(kind) or baseline.original(value, native_state.BYTES)
    if is_set_aside or has_state_in_c:
        return not reducers.is_opaque(kind)
    if kind is object or (baseline.accessors_of(value) and accessors.shows_all_its_state(kind)):
        return True
    is_variable = len(address.steps) == 1 and not reducers.is_opaque(kind)
    return is_variable and (callable(value) or not can_cross(value))
