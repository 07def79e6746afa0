"""Compares what the kernel's import of a module made with what a worker's made.

Two imports can differ. Floats, arrays and random generators are data, so the kernel's baseline is
corrected, and its values follow as changes do. Integers and text may stand for something that the
import opened, so they stay the worker's own.

The same comparison finds what was changed before mpnb was loaded, when there was no baseline. There
a difference is also a change if the module's text spells out what the worker has.
"""

from __future__ import annotations

import enum
import marshal
import pickle
import sys
import zlib
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.collector import uncollected
from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.namespace import serials
from mpnb.namespace.cells import record
from mpnb.serialize import paths
from mpnb.state.modules import (
    addresses,
    baseline,
    exclusions,
    facets,
    library_code,
    native_state,
    policy,
)
from mpnb.state.modules.addresses import Step
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change
from mpnb.state.modules.facets import VARIABLES, Facet, module_dict

_AS_TEXT = {"pathlib", "datetime", "decimal", "fractions", "uuid", "re"}  # Their values are in C.
_LONG_TEXT = 1000
_ALL = ("all",)  # The one key of a long container's slots.

_offered: set[str] = set()

Summary = Any  # An atom, or a tuple whose first part says what it stands for.
Slots = dict[Any, Summary]


class Entry(NamedTuple):
    """One object, as the kernel's import left it."""

    key: int  # Its id there.
    holder: int  # Its holder's number among the entries.
    step: Step | None  # None for the module.
    slots: dict[Facet, Slots]
    is_added_to: bool = False  # By other imports, whose slots are left out.


class Outline(NamedTuple):
    entries: list[Entry]
    is_whole: bool  # Not if it has only the data of an installed module.
    is_late: bool
    corrections: int  # Its package's count of them.


class Difference(NamedTuple):
    key: int
    facet: Facet
    ours: Slots  # The kernel's, where they differ.
    theirs: Slots


# Summaries, which are equal in two processes if, as far as can be told, it is the same thing.


def _checksum(data: bytes) -> tuple[object, ...]:
    return "long", len(data), zlib.crc32(data)


def _summary(value: Any, numbers: dict[int, int]) -> Summary:
    kind = type(value)
    if kind is FunctionType:
        value, kind = value.__code__, CodeType
    if kind is CodeType:
        return "code", value.co_name, value.co_firstlineno
    if kind is str or kind is bytes:
        return value if len(value) < _LONG_TEXT else _checksum(marshal.dumps(value, 2))
    if kind is int or value is None:
        return value
    if kind is float or kind is bool or kind is complex:
        return kind.__name__, repr(value)
    if issubclass(kind, type):
        return "code", vars(type)["__name__"].__get__(value)
    if kind is BuiltinFunctionType:
        return "code", value.__name__
    if issubclass(kind, ModuleType):
        return "module", str(module_dict(value).get("__name__"))
    if kind is property or kind is classmethod or kind is staticmethod:
        return _summary(value.fget if kind is property else value.__func__, numbers)
    if (kind is tuple or kind is frozenset) and id(value) not in numbers:
        return kind.__name__, kind(_summary(part, numbers) for part in value)
    if issubclass(kind, enum.Enum):
        return "member", vars(value).get("_name_")
    if exclusions.home_of_class(kind) in _AS_TEXT and kind.__repr__ is not object.__repr__:
        return "text", repr(value)
    return "object", kind.__name__, numbers.get(id(value))


def _slots(owner: Any, facet: Facet, numbers: dict[int, int]) -> Slots:
    contents, strong = addresses.as_imported(owner, facet), baseline.strong
    if len(contents) >= baseline.LONG and not facet.is_named:
        parts = [*contents, *contents.values()] if isinstance(contents, dict) else contents
        is_flat = facet is not facets.MEMBERS and paths.ATOMS.issuperset(map(type, parts))
        return {_ALL: ("long", len(contents), is_flat and zlib.crc32(marshal.dumps(parts, 2)))}
    return {
        key if type(key) is str else _summary(key, {}): _summary(strong(value), numbers)
        for key, value in facets.slots_of(contents)
        if not (facet.is_named and key in facet.machinery)
    }


# The kernel's side.


def _compared_facets(owner: Any, *, is_late: bool) -> list[Facet]:
    if type(owner) is FunctionType and not (is_late or owner.__closure__ or owner.__defaults__):
        return []
    left_out = (facets.CLASS,) if is_late else (facets.CLASS, native_state.CACHE)
    return [facet for facet in baseline.watched_facets(owner) if facet not in left_out]


def _whole_outline(package: Package, name: str) -> Outline:
    is_late, filled = name in package.late, dict[Part, set[Any]]()
    for _, owner, facet, keys in package.effects:
        filled.setdefault((id(owner), facet), set()).update(keys)
    objects: list[tuple[Any, int, Step | None]] = [(package.modules[name][0], 0, None)]
    numbers = {id(objects[0][0]): 0}
    for number, (owner, _, _) in enumerate(objects):
        for facet in _compared_facets(owner, is_late=is_late):
            contents = addresses.as_imported(owner, facet)
            for key, value in facets.slots_of(contents) if len(contents) < baseline.LONG else ():
                is_its = baseline.holder_of(value) is owner and not baseline.made_by_imports(value)
                if is_its and addresses.is_portable(key) and id(value) not in numbers:
                    numbers[id(value)] = len(objects)
                    objects.append((value, number, addresses.step_to(value, facet, key)))
    entries = []
    for owner, holder, step in objects:
        slots, is_added_to = {}, False
        for facet in _compared_facets(owner, is_late=is_late):
            slots[facet] = _slots(owner, facet, numbers)
            for key in filled.get((id(owner), facet), ()):
                slots[facet].clear() if key is None else slots[facet].pop(_summary(key, {}), None)
                is_added_to = True
        entries.append(Entry(id(owner), holder, step, slots, is_added_to))
    return Outline(entries, True, is_late, package.corrections)


def _data_outline(package: Package, name: str) -> Outline:
    """Of an installed module: only its random generators, and its variables that are data."""
    module = package.modules[name][0]
    variables: Any = baseline.original(module, VARIABLES) or {}
    floats = {k: _summary(v, {}) for k, v in variables.items() if type(v) is float}
    entries, numbers = [Entry(id(module), 0, None, {VARIABLES: floats})], {id(module): 0}

    def enter(value: object) -> int:
        if id(value) not in numbers and (place := baseline.place_of(value)):
            holder, step = enter(place.owner), addresses.step_to(value, place.facet, place.key)
            numbers[id(value)] = len(entries)
            entries.append(Entry(id(value), holder, step, {}))
        return numbers[id(value)]

    arrays = [v for v in variables.values() if baseline.original(v, native_state.BYTES)]
    generators = [baseline.placed(key) for key, home in package.random.items() if home == name]
    for value in [*arrays, *generators]:
        if baseline.module_of(value) == name and all(type(p.key) in paths.ATOMS for p in baseline.lineage(value)):
            some = (f for f in baseline.watched_facets(value) if not f.is_named and not f.is_fixed)
            entries[enter(value)].slots.update({facet: _slots(value, facet, {}) for facet in some})
    return Outline(entries, False, False, package.corrections)


def due() -> dict[str, int]:
    """The modules that a worker is to compare, each with its package's count of corrections."""
    return {
        name: package.corrections
        for package in list(baseline.packages.values())
        for name in (package.modules if package.is_own else (package.late | package.with_data) - package.compared)
    }


def _outline_of(name: str) -> Outline | None:
    with baseline.lock:
        package = baseline.packages.get(exclusions.package_of(name))
        if package is None or name not in package.modules:
            return None
        if package.is_own or name in package.late:
            return _whole_outline(package, name)
        is_done = name in package.compared
        return Outline([], False, False, package.corrections) if is_done else _data_outline(package, name)


def outlines_of(modules: list[str]) -> bytes:
    with uncollected():
        return pickle.dumps({name: found for name in modules if (found := _outline_of(name))})


def unoffered() -> list[str]:
    """The installed modules that are due, and that no warm process has been asked to compare."""
    names = (name for name in due() if name not in _offered)
    return [name for name in names if not baseline.packages[exclusions.package_of(name)].is_own]


def offer() -> bytes | None:
    """Their outlines. To compare them ahead of time spares the first worker that."""
    _offered.update(names := unoffered())
    return outlines_of(names) if names else None


class FetchOutlines(Request[bytes]):
    """Of modules that a worker has imported."""

    modules: list[str]

    def answer(self) -> bytes:
        return outlines_of(self.modules)


def note_early_use() -> None:
    """As mpnb is loaded: the packages that earlier code can have changed, since it holds them."""
    values = [host.main_namespace[name] for name in serials.user_names()]
    for package in baseline.own_packages():
        values += [v for module, _ in package.modules.values() for v in [module, *module_dict(module).values()]]
    names = {exclusions.package_of(name) for name in record.imports if values}
    for value in values:
        is_module = issubclass(type(value), ModuleType)
        names.add(exclusions.package_of(module_dict(value).get("__name__")) if is_module else exclusions.home_of(value))
        names.add(exclusions.package_of(baseline.module_of(value)))
    for name in names & baseline.packages.keys():
        package = baseline.packages[name]
        package.late |= {m for m in package.modules if m == name or not exclusions.describes_process(m)} - package.compared


# The worker's side.


def compare(outlines: bytes, known: dict[str, int]) -> dict[str, list[Difference]]:
    """What the kernel must hear, by module. `known` has the counts of corrections so far."""
    news = {}
    with uncollected():
        for name, outline in pickle.loads(outlines).items():
            if baseline.is_placed(id(sys.modules.get(name))):
                found = _differences(name, outline)
                is_asked_once = outline.is_late or not outline.is_whole
                if found or is_asked_once or outline.corrections != known.get(name):
                    news[name] = found
    return news


def _differences(name: str, outline: Outline) -> list[Difference]:
    objects: list[Any] = []
    for entry in outline.entries:
        try:
            holder = objects[entry.holder] if entry.step else None
            objects.append(addresses.take(holder, entry.step) if entry.step else sys.modules[name])
        except LookupError:
            objects.append(UNKNOWN)
    numbers = {id(value): number for number, value in reversed(list(enumerate(objects)))}
    found = []
    for entry, value in zip(outline.entries, objects, strict=True):
        some = (native_state.BYTES,) if native_state.is_data_type(type(value)) else baseline.facets_of(value)
        for facet in entry.slots.keys() & set(some):
            ours, theirs = entry.slots[facet], _slots(value, facet, numbers)
            if entry.is_added_to or not outline.is_whole or (facet.is_named and not outline.is_late):
                theirs = {key: theirs[key] for key in ours.keys() & theirs.keys()}
            if ours != theirs:
                keys = {k for k in ours.keys() | theirs.keys() if ours.get(k, ABSENT) != theirs.get(k, ABSENT)}
                found.append(Difference(entry.key, facet, *({k: v for k, v in s.items() if k in keys} for s in (ours, theirs))))
            elif outline.is_late and facet.is_ordered and list(ours) != list(theirs) and not facet.is_named:
                found.append(Difference(entry.key, facet, ours, theirs))
    return found


# The kernel's side again.


def _kind(summary: Summary) -> object:
    return summary[0] if type(summary) is tuple else type(summary)


def _is_data(ours: Summary, theirs: Summary) -> bool:
    """Whether they differ only in floats."""
    if _kind(ours) == _kind(theirs) == "tuple" and len(ours[1]) == len(theirs[1]):
        return all(a == b or _is_data(a, b) for a, b in zip(ours[1], theirs[1], strict=True))
    return _kind(ours) == _kind(theirs) and _kind(ours) in ("float", "complex")


def _constant(summary: Summary) -> object:
    return tuple(map(_constant, summary[1])) if _kind(summary) == "tuple" else summary


def _was_changed(change: Change, ours: Summary, theirs: Summary, module: str) -> bool:
    """Of a slot with no baseline: whether this difference cannot be the import's own doing."""
    if exclusions.describes_process(module) and (ours is ABSENT or type(change.new) not in paths.ATOMS):
        return policy.holds_users_code(change)
    is_library = not baseline.packages[exclusions.package_of(module)].is_own
    if is_library and change.facet is VARIABLES and library_code.is_chosen(module, change.key):
        if _kind(ours) in ("code", "bool") and not policy.holds_users_code(change):
            return False  # As a library does by whether it is in a notebook.
    if theirs is ABSENT:
        return not exclusions.describes_process(module)
    if ours is ABSENT:
        return _kind(theirs) != "module" and (change.facet is VARIABLES or library_code.is_literal(change.key, module))
    if _kind(ours) != _kind(theirs) or _kind(ours) in ("bool", "code", "member", "object"):
        return True
    variable = change.key if change.facet is VARIABLES else None
    return library_code.is_literal(_constant(theirs), module, variable)


def _settle(package: Package, difference: Difference, *, is_late: bool) -> list[Change]:
    """Correct the baseline where the kernel's value is to follow. Returns the slots that stay."""
    key, facet, ours, theirs = difference
    owner = baseline.placed(key)
    if (contents := baseline.original(owner, facet)) is None:
        return []
    module, held = baseline.module_of(owner), dict(facets.slots_of(contents))
    keys = {_summary(k, {}): k for k in held}
    is_list, corrections, own = isinstance(contents, list), {}, []
    if facet is native_state.BYTES or facet in native_state.of_instances(type(owner)):
        corrections, ours, theirs = {None: UNKNOWN}, {}, {}
    elif _ALL in ours or _ALL in theirs:
        if not (is_late and (place := baseline.place_of(owner))):
            return [Change(owner, facet, None, UNKNOWN, UNKNOWN)] * (facet is not facets.MEMBERS)
        owner, facet, corrections, ours, theirs = place.owner, place.facet, {place.key: UNKNOWN}, {}, {}
    is_reordered = is_list and sorted(map(repr, ours.values())) == sorted(map(repr, theirs.values()))
    has_other_keys = bool(ours.keys() - theirs.keys() and theirs.keys() - ours.keys())
    for slot in ours.keys() | theirs.keys():
        one, other, name = ours.get(slot, ABSENT), theirs.get(slot, ABSENT), keys.get(slot, slot)
        change = Change(owner, facet, name, UNKNOWN, baseline.strong(held.get(name, ABSENT)))
        if change.new is UNKNOWN or (one is ABSENT and type(slot) not in (str, int)):
            continue
        if one == other:
            corrections[name] = UNKNOWN  # The order differs.
        elif _is_data(one, other) or (is_list and {_kind(one), _kind(other)} == {"float", object}):
            corrections[name] = UNKNOWN
        elif policy.is_noise(change._replace(old=ABSENT)) or "module" in (_kind(one), _kind(other)):
            continue
        elif is_late and not is_reordered and (facet.is_named or not has_other_keys) and (
            (is_list and ABSENT in (one, other)) or _was_changed(change, one, other, module)
        ):
            corrections[name] = ABSENT if other is ABSENT else UNKNOWN
        else:
            own.append(change)
    if corrections:
        package.corrections += 1
        gone = baseline.correct(owner, facet, corrections)
        baseline.rehome(gone, [each for each in baseline.packages.values() if each.late])
    return own


def settle(differences: dict[str, list[Difference]]) -> None:
    """Act on what a worker has found in these modules."""
    unsettled: dict[Package, list[Change]] = {}
    with baseline.lock:
        for name, some in differences.items():
            package = baseline.packages[exclusions.package_of(name)]
            if name in package.compared and not package.is_own:
                continue  # Another worker was first.
            is_late = name in package.late
            own = [change for each in some for change in _settle(package, each, is_late=is_late)]
            if package.is_own or (is_late and not (exclusions.describes_process(name) or library_code.has_varying_import(name))):
                unsettled.setdefault(package, []).extend(c for c in own if _is_worth_saying(package, c))
            package.compared.add(name)
        for name in differences:
            baseline.packages[exclusions.package_of(name)].late.discard(name)
    for package, changes in unsettled.items():
        if changes:
            _warn(package, changes)


def _is_worth_saying(package: Package, change: Change) -> bool:
    is_visible = type(change.new) in (*paths.ATOMS, tuple) or _kind(_summary(change.new, {})) == "text"
    is_variable = package.is_own or change.facet.is_named
    return (is_visible or not change.facet.is_named) and is_variable and policy.is_public(package, change)


def _warn(package: Package, some: list[Change]) -> None:
    text = (
        f"Workers have their own {policy.listing(some)}: their import of {package.name} "
        "gave another value than the notebook has."
    )
    fix = "if they need the notebook's, pass it as an argument, or set it in a %%spawn_safe --setup cell"
    journal.finding("state_not_sent", text, fix, about=(package.name, "import"))
