"""Answers, for `policy`, what a package's own code does with one slot, and whether it is public."""

from __future__ import annotations

import functools
import itertools
import sys
from types import FunctionType

from mpnb.namespace import ownership
from mpnb.state.modules import accessors, baseline, library_code
from mpnb.state.modules.accessors import Accessor
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import Change


class SlotUsage:
    """How the package's code uses one slot. Each answer is worked out on first use."""

    def __init__(self, package: Package, owner: object, accessor: Accessor, key: object) -> None:
        places = baseline.lineage(owner)[:-1]  # The last is the module's own.
        self.package = package
        # These lists go from the slot outwards, and end at the module and its variable.
        self._owners = [owner, *(place.owner for place in places)]
        steps = [(accessor, key), *((place.accessor, place.key) for place in places)]
        named = [(a, k) for a, k in steps if a.is_named or a is accessors.CLOSURE]
        self._names = [str(k) for a, k in named if a is not accessors.FUNCTION]
        self._is_in_closure = any(a is accessors.CLOSURE for a, _ in named)
        self.name = self._names[0] if self._names else ""  # The name to look for in the code.
        # A change to a container edits what the name holds, but one to a cell assigns the name.
        is_cell = steps[1:2] == [(accessors.CLOSURE, self.name)]
        self.is_in_place = not (accessor.is_named or is_cell)

    @functools.cached_property
    def is_public(self) -> bool:
        """Whether public names lead to the slot, from its module or a package that exports it."""
        is_hidden = self._is_in_closure or any(name.startswith("_") for name in self._names[:-1])
        return not is_hidden and self.is_in_public_variable

    @functools.cached_property
    def is_in_public_variable(self) -> bool:
        """Whether the module's variable that leads to the slot is public, exported or given out."""
        variable = self._names[-1] if self._names else "_"
        module = baseline.module_of(self._owners[0])
        if "._" not in f".{module}.{variable}":
            return True
        if len(self._owners) < 2:
            return False
        parents = itertools.accumulate(module.split("."), "{}.{}".format)
        tables = (
            vars(sys.modules[name])
            for name in parents
            if "._" not in f".{name}" and name in sys.modules
        )
        exported = (
            value for table in tables for name, value in list(table.items()) if name[:1] != "_"
        )
        held = self._owners[-2]
        if any(value is held for value in exported):
            return True
        return library_code.is_returned_by_a_getter(variable, module)

    @functools.cached_property
    def _nearby(self) -> list[library_code.Function]:
        return library_code.functions_near(self._owners)

    @functools.cached_property
    def _assigners(self) -> list[library_code.Function]:
        return library_code.assigners_of(self.name, self._nearby)

    @functools.cached_property
    def is_never_written(self) -> bool:
        """Whether the package's own code never writes to the slot, so that someone else did."""
        file = ownership.file_of(self._owners[-1])
        if not (self.is_public or (file and file.endswith((".py", ".pyc")))):
            return False  # Its code is in C, and cannot be read.
        kind = type(self._owners[0])
        in_classes = (accessors.class_dict(c).get(self.name) for c in accessors.bases_of(kind))
        if any(accessors.is_descriptor(type(value)) for value in in_classes):
            is_slot = "__slots__" in accessors.class_dict(kind)
            if not is_slot and kind is not FunctionType:
                return False  # Such as a `cached_property`.
        return not library_code.is_written(
            self.name, self.package, self._nearby, in_place=self.is_in_place
        )

    @functools.cached_property
    def setters(self) -> list[library_code.Function]:
        return library_code.setters_of(self.name, self.package, self._nearby)

    @functools.cached_property
    def is_assigned_an_argument(self) -> bool:
        """Whether a setter assigns the name, where others only add to what it holds."""
        return bool(library_code.setters_of(self.name, self.package, self._assigners))

    @functools.cached_property
    def is_set_by_a_command(self) -> bool:
        return self.is_public and library_code.is_set_by_a_command(self.name, self._nearby)

    @functools.cached_property
    def is_tied_to_a_handle(self) -> bool:
        """Whether the code that assigns it also uses a connection, a thread or a native library."""
        return any(
            library_code.uses_a_handle(function, self._nearby) for function in self._assigners
        )

    @functools.cached_property
    def is_guard(self) -> bool:
        """Whether the package sets it only to remember that it has done something."""
        return not self.setters and any(
            library_code.is_guard(self.name, f) for f in self._assigners
        )


# By slot and package version, for installed packages only. It is never cleared.
_usages: dict[tuple[object, ...], SlotUsage] = {}


def usage_of(package: Package, change: Change) -> SlotUsage:
    """Return the usage of the slot that a change is to."""
    key = *change.slot, package.version
    if key not in _usages or _usages[key]._owners[0] is not change.owner:
        if package.is_own:  # To cache it would keep the user's data alive.
            return SlotUsage(package, change.owner, change.accessor, change.key)
        _usages[key] = SlotUsage(package, change.owner, change.accessor, change.key)
    return _usages[key]
