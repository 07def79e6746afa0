"""Which changes to an installed package go to workers, and which are warned of.

A package in Python gets them all. One with native code may use Python state to describe C state
that a worker lacks, so it gets only those that are known to be safe. So does a package in Python
whose changes cannot all be sent.
"""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.state import authorship, baseline, facets, places
from mpnb.state.authorship import Evidence
from mpnb.state.baseline import Package
from mpnb.state.changes import ABSENT, Change
from mpnb.transfer import identity, paths

_NAMED_AT_MOST = 3

# Slots that this worker was given. They go on to workers of its own.
received: set[tuple[int, Any, Any]] = set()


def slot_of(owner: Any, facet: facets.Facet, key: Any) -> tuple[int, Any, Any]:
    return id(owner), facet, key if facet.is_named else None


def is_kernels(change: Change) -> bool:
    """The shell's doing, or mpnb's, or a setting that follows some other way."""
    if change.facet is facets.VARIABLES:
        place = baseline.place_of(change.owner)
        if place and change.key in places.LEFT_ALONE.get(place.key, ()):
            return True
    values = [change.old] if change.new is ABSENT else authorship.new_values(change)
    homes = {places.home_of(value) for value in values if type(value) not in paths.ATOMS}
    return bool(homes) and homes <= places.KERNEL_PACKAGES - {"__main__", "__mp_main__"}


def is_lazy_import(change: Change) -> bool:
    new = change.new
    if change.facet is not facets.VARIABLES or change.old is not ABSENT:
        return False
    if issubclass(type(new), ModuleType):
        return sys.modules.get(f"{change.owner.__name__}.{change.key}") is new
    if "__getattr__" not in facets.module_dict(change.owner):
        return False
    place = baseline.place_of(new)  # As a module's `__getattr__` leaves it.
    return (
        place is not None
        and place.key == change.key
        and place.package is baseline.place_of(change.owner).package
    )  # type: ignore[union-attr]


def is_like_first_use(change: Change) -> bool:
    """A cache that grows, a counter that goes up, or something made when it is first needed."""
    old, new = change.old, change.new
    if old is ABSENT or old is None or old is False or change.moved:
        return True
    if type(old) is int and type(new) is int:
        return new > old
    if not change.facet.is_named:
        return new is ABSENT or type(old) is bytes or type(new) not in paths.ATOMS
    return not (type(new) in paths.ATOMS and type(old) in paths.ATOMS)


def is_process_bound(change: Change) -> bool:
    parts = authorship.parts_of(*authorship.new_values(change))
    return any(places.is_running(type(part)) for part in parts)


class Verdict(NamedTuple):
    required: list[Change]  # To be sent, or else warned of.
    optional: list[Change]  # Harmless, and of no interest if they cannot be sent.
    configured: list[Change]  # Not safe to send, and so to be warned of.


REQUIRED, OPTIONAL, CONFIGURED, IGNORED = range(4)


def judge(package: Package, changes: list[Change], evidence: Evidence) -> Verdict:
    sorted_out: tuple[list[Change], ...] = [], [], [], []
    for change in changes:
        sorted_out[_judge(package, change, evidence)].append(change)
    return Verdict(*sorted_out[:IGNORED])


def _judge(package: Package, change: Change, evidence: Evidence) -> int:
    is_process = package.name in places.PROCESS_PACKAGES
    if slot_of(*change[:3]) in received or _is_from_outside(change, package):
        return REQUIRED
    if evidence.made_by_user(change, directly=is_process):
        return REQUIRED
    if is_process or is_lazy_import(change):
        return IGNORED
    setters = evidence.setters(change)
    is_for_effect = any(setter.is_for_effect for setter in setters)
    if setters and all(setter.is_pure for setter in setters):
        return REQUIRED if is_for_effect else OPTIONAL
    is_routine = is_like_first_use(change) or _is_found_late(change)
    return CONFIGURED if is_for_effect or not is_routine else IGNORED


def _is_from_outside(change: Change, package: Package) -> bool:
    """A method that another library has added to its class, as `tqdm.pandas()` does."""
    is_method = change.facet is facets.CLASS_ATTRIBUTES and type(change.new) is FunctionType
    return is_method and places.home_of(change.new) not in (package.name, "", *sys.stdlib_module_names)


def _is_found_late(change: Change) -> bool:
    """It differs from another process's, as a time or an id does without anyone's doing."""
    return slot_of(*change[:3]) in found_late


found_late: set[tuple[int, Any, Any]] = set()


def is_environments(change: Change) -> bool:
    """Found late, and most likely chosen by the import itself because it ran in a notebook."""
    new = change.new
    is_code = identity.is_definition(new) or issubclass(type(new), ModuleType)
    is_librarys = is_code and not authorship.is_users_code(new)
    return _is_found_late(change) and is_librarys


def name_of(change: Change) -> str:
    line = list(baseline.lineage(change.owner))[::-1]
    if not line:
        return f"a {type(change.owner).__name__}"
    steps = "".join(place.facet.text(place.key) for place in line[1:])
    return f"{line[0].key}{steps}{change.facet.text(change.key)}"


def listing(changes: list[Change]) -> str:
    names = list(dict.fromkeys(map(name_of, changes)))
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")


class Problem(NamedTuple):
    package: str
    what: str
    cell: int | None
    why: str

    def __str__(self) -> str:
        where = f" in cell {self.cell}" if self.cell else ""
        return f"Workers do not get the change{where} to {self.what}: {self.why}"

    def report(self) -> None:
        cell = f"cell {self.cell}" if self.cell else "the cell that makes the change"
        fix = f"start {cell} with %%spawn_safe --setup, so each worker runs it"
        journal.finding("state_not_sent", str(self), fix, about=(self.package, self.what))
