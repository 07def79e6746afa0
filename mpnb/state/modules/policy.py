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
from mpnb.namespace import identity
from mpnb.namespace.cells import record
from mpnb.serialize import paths
from mpnb.state.modules import authorship, baseline, exclusions, facets
from mpnb.state.modules.authorship import Evidence
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import ABSENT, Change
from mpnb.state.modules.marks import pointers

_NAMED_AT_MOST = 3

# Slots that this worker was given. They go on to workers of its own.
received: set[tuple[int, Any, Any]] = set()


def slot_of(owner: Any, facet: facets.Facet, key: object) -> tuple[int, Any, Any]:
    return id(owner), facet, key if facet.is_named else None


def is_kernels(change: Change) -> bool:
    """The shell's doing, or mpnb's, or a setting that follows some other way."""
    if change.facet is facets.VARIABLES:
        place = baseline.place_of(change.owner)
        if place and change.key in exclusions.LEFT_ALONE.get(place.key, ()):
            return True
    values = [change.old] if change.new is ABSENT else authorship.new_values(change)
    homes = {exclusions.home_of(value) for value in values if type(value) not in paths.ATOMS}
    return bool(homes) and homes <= exclusions.KERNEL_PACKAGES - {"__main__", "__mp_main__"}


def is_derived(change: Change) -> bool:
    """What a worker works out for itself: a lazy import, or a hash, which differs there."""
    owner, new = change.owner, change.new
    if change.facet is not facets.VARIABLES:
        return is_hash(change)
    if change.old is not ABSENT:
        return False
    if issubclass(type(new), ModuleType):
        return sys.modules.get(f"{owner.__name__}.{change.key}") is new
    is_lazy = "__getattr__" in facets.module_dict(owner) or "__getattr__" in vars(type(owner))
    place = baseline.place_of(new)
    is_own_name = place is not None and change.key in (
        place.key,
        getattr(new, "__name__", None) if identity.is_definition(new) else None,
    )
    return is_lazy and is_own_name and place.package.name == exclusions.package_of(owner.__name__)  # type: ignore[union-attr]


def is_hash(change: Change) -> bool:
    return change.facet.is_named and change.key in hashed_names(type(change.owner))


@facets.per_type
def hashed_names(kind: type) -> frozenset[str]:
    """The attributes in which its `__hash__` keeps its result."""
    methods = (facets.class_dict(base).get("__hash__") for base in facets.bases_of(kind))
    stores = (authorship.stores_of(method) for method in methods if type(method) is FunctionType)
    return frozenset().union(*stores)


def module_of(change: Change) -> str:
    return (
        str([*baseline.lineage(change.owner)][-1].key)
        if baseline.is_placed(id(change.owner))
        else ""
    )


def imports_behind(package: Package, some: list[Change]) -> list[str]:
    """Lazy imports made by code that uses what has changed: a flag may stand for one of them."""
    if not package.lazy_imports:
        return []
    names = {change.key for change in some if change.facet.is_named}
    for owner in {id(c.owner): c.owner for c in some if not c.facet.is_named}.values():
        names.update(place.key for place in baseline.lineage(owner) if place.facet.is_named)
    return [name for name, used in list(package.lazy_imports.items()) if used & names]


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
    return any(exclusions.is_running(type(part)) for part in parts)


class Verdict(NamedTuple):
    required: list[Change]  # To be sent, or else warned of.
    optional: list[Change]  # Harmless, and of no interest if they cannot be sent.
    configured: list[Change]  # Not safe to send, and so to be warned of.


REQUIRED, OPTIONAL, CONFIGURED, IGNORED = range(4)


# Judging is slow, so a verdict stands until the user runs more code.
_judged: dict[tuple[Any, ...], int] = {}


def judge(package: Package, changes: list[Change], evidence: Evidence) -> Verdict:
    if _judged.get(()) != (now := len(record.cells) + record.revision):
        _judged.clear()
        _judged[()] = now
    sorted_out: tuple[list[Change], ...] = [], [], [], []
    for change in changes:
        owner, facet, key, old, new, _ = change
        values = pointers(new) if type(old) is list and key is None else id(new)
        if (slot := (id(owner), facet, id(key), values, type(new))) not in _judged:
            _judged[slot] = _judge(package, change, evidence)
        sorted_out[_judged[slot]].append(change)
    return Verdict(*sorted_out[:IGNORED])


def _judge(package: Package, change: Change, evidence: Evidence) -> int:
    if slot_of(*change[:3]) in received or _is_from_outside(change, package):
        return REQUIRED
    if evidence.made_by_user(change):
        return REQUIRED
    if exclusions.describes_process(module_of(change)) or is_derived(change):
        return IGNORED
    if change.facet.is_named and change.key == "__doc__":  # As SciPy's import adds to NumPy's.
        return IGNORED
    setters = evidence.setters(change)
    if authorship.holds_users_code(change):
        return REQUIRED if setters else OPTIONAL
    is_for_effect = any(setter.is_for_effect for setter in setters)
    if setters and all(setter.is_pure for setter in setters):
        return REQUIRED if is_for_effect else OPTIONAL
    if change.old is ABSENT and identity.is_definition(change.new) and change.facet.is_named:
        return IGNORED  # Its own function, wrapped or bound on first use.
    is_routine = is_like_first_use(change) or _is_found_late(change)
    return CONFIGURED if is_for_effect or not is_routine else IGNORED


def _is_from_outside(change: Change, package: Package) -> bool:
    """A method that another library has added to its class, as `tqdm.pandas()` does."""
    is_method = change.facet is facets.CLASS_ATTRIBUTES and type(change.new) is FunctionType
    return is_method and exclusions.home_of(change.new) not in (
        package.name,
        "",
        *sys.stdlib_module_names,
    )


def _is_found_late(change: Change) -> bool:
    """It differs from another process's, as a time or an id does without anyone's doing."""
    return slot_of(*change[:3]) in found_late


found_late: set[tuple[int, Any, Any]] = set()


def is_environments(change: Change, evidence: Evidence) -> bool:
    """Found late, and most likely chosen by the import itself because it ran in a notebook."""
    new = change.new
    is_code = identity.is_definition(new) or issubclass(type(new), ModuleType)
    is_librarys = is_code and not authorship.is_users_code(new)
    if not (_is_found_late(change) and is_librarys):
        return False
    return not (evidence.made_by_user(change) or evidence.setters(change))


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
