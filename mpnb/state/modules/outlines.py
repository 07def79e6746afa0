"""Finds where the kernel's import of a module and another process's have made different things.

The kernel makes an *outline* of its baseline. A worker or a warm process holds that against its own
baseline and reports the differences, on which `comparison` then acts.

`changes` cannot serve here, since it goes by identity. An outline holds *summaries* instead, which
are equal in two processes if, as far as can be told, they are of the same thing.
"""

from __future__ import annotations

import enum
import marshal
import pickle
import sys
import zlib
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base.collector import gc_paused
from mpnb.base.messages import Request
from mpnb.serialize import paths
from mpnb.state.modules import accessors, addresses, baseline, exclusions, native_state
from mpnb.state.modules.accessors import VARIABLES, Accessor, module_dict
from mpnb.state.modules.addresses import Step
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN

ALL = ("all",)  # The one key of a long container's slots.
# Instances of these packages' classes are summarised by their `repr`.
_AS_TEXT = {"pathlib", "datetime", "decimal", "fractions", "uuid", "re"}
_LONG_TEXT = 1000  # Text this long is summarised by a checksum.

Summary = Any  # An atom, or a tuple whose first part says what it stands for.
Slots = dict[Any, Summary]

_offered: set[str] = set()  # In the kernel: the modules that `offer` has given out, once each.


class Entry(NamedTuple):
    """One object, as the kernel's import left it."""

    key: int  # Its id there.
    holder: int  # Its holder's number among the entries.
    step: Step | None  # None for the module.
    slots: dict[Accessor, Slots]
    is_partial: bool  # Some slots are left out, so others are no difference.


class Outline(NamedTuple):
    """What the kernel's import of one module made. The first entry is the module itself."""

    entries: list[Entry]
    is_late: bool
    is_own: bool  # If so, every worker compares it.
    corrections: int  # Its package's count of them.


class Difference(NamedTuple):
    """The slots of one object in which two imports differ."""

    key: int  # The object's id in the kernel.
    accessor: Accessor
    ours: Slots  # The kernel's, where they differ.
    theirs: Slots


def summary(value: Any, numbers: dict[int, int]) -> Summary:
    """Return a small picklable value that stands for this one in any process.

    `numbers` gives, by id, the position of each of the outline's own objects, which tells them
    apart.
    """
    kind = type(value)
    if kind is FunctionType:
        value, kind = value.__code__, CodeType
    if kind is CodeType:
        return "code", value.co_name, value.co_firstlineno
    if kind is str or kind is bytes:
        return value if len(value) < _LONG_TEXT else ("long", zlib.crc32(marshal.dumps(value, 2)))
    if kind is int or value is None:
        return value
    if kind is float or kind is bool or kind is complex:
        return kind.__name__, repr(value)
    if issubclass(kind, type):
        return "code", accessors.name_of_class(value)
    if kind is BuiltinFunctionType:
        return "code", value.__name__
    if issubclass(kind, ModuleType):
        return "module", str(module_dict(value).get("__name__"))
    if kind is property or kind is classmethod or kind is staticmethod:
        return summary(value.fget if kind is property else value.__func__, numbers)
    if (kind is tuple or kind is frozenset) and id(value) not in numbers:
        return kind.__name__, kind(summary(part, numbers) for part in value)
    if issubclass(kind, enum.Enum):
        return "member", vars(value).get("_name_")
    if exclusions.home_of_class(kind) in _AS_TEXT and kind.__repr__ is not object.__repr__:
        return "text", repr(value)
    return "object", kind.__name__, numbers.get(id(value))


def _summarise_slots(owner: Any, accessor: Accessor, numbers: dict[int, int]) -> Slots:
    """Summarise one original. A long container gets a single summary, under the key `ALL`."""
    contents = addresses.as_imported(owner, accessor)
    if len(contents) >= baseline.LONG and not accessor.is_named:
        parts = [*contents, *contents.values()] if isinstance(contents, dict) else contents
        is_flat = accessor is not accessors.MEMBERS and paths.ATOMS.issuperset(map(type, parts))
        return {ALL: ("long", len(contents), is_flat and zlib.crc32(marshal.dumps(parts, 2)))}
    slots = {
        key if type(key) is str else summary(key, {}): summary(baseline.dereference(value), numbers)
        for key, value in accessors.slots_of(contents)
        if not (accessor.is_named and key in accessor.machinery)
    }
    is_attributes = accessor in (accessors.ATTRIBUTES, accessors.SLOTS)
    if is_attributes and (defaults := _defaults_of(type(owner))):
        # An instance that still shares its class's table must not be given another's entries.
        slots |= {key: ("default",) for key, value in contents.items() if id(value) in defaults}
    return slots


@accessors.per_type
def _defaults_of(kind: type) -> frozenset[int]:
    """Return the ids of the containers that a class and its bases hold."""
    values = (v for base in accessors.bases_of(kind) for v in accessors.class_dict(base).values())
    return frozenset(id(value) for value in values if issubclass(type(value), dict | list | set))


# The kernel's side.


def _compared_accessors(owner: object, *, is_late: bool) -> list[Accessor]:
    if type(owner) is FunctionType and not (is_late or owner.__closure__ or owner.__defaults__):
        return []
    left_out = (accessors.CLASS,) if is_late else (accessors.CLASS, native_state.CACHE)
    return [accessor for accessor in baseline.watched_accessors(owner) if accessor not in left_out]


def _objects_in(module: ModuleType, *, is_late: bool) -> list[tuple[object, int, Step | None]]:
    """List the objects that a module's own import made, each with its holder's number and step."""
    objects: list[tuple[object, int, Step | None]] = [(module, 0, None)]
    seen = set[int]()
    for number, (owner, _, _) in enumerate(objects):
        for accessor in _compared_accessors(owner, is_late=is_late):
            contents = addresses.as_imported(owner, accessor)
            if len(contents) >= baseline.LONG:
                continue
            for key, value in accessors.slots_of(contents):
                is_its = baseline.holder_of(value) is owner and not baseline.made_by_imports(value)
                if is_its and addresses.is_portable(key) and id(value) not in seen:
                    seen.add(id(value))
                    objects.append((value, number, addresses.step_to(value, accessor, key)))
    return objects


def _all_entries(package: Package, name: str) -> list[Entry]:
    """Outline a whole module, without the slots that the imports of other modules filled."""
    is_late = name in package.late
    filled: dict[Part, set[Summary]] = {}
    for _, owner, accessor, keys in package.effects:
        filled.setdefault((id(owner), accessor), set()).update(summary(key, {}) for key in keys)
    objects = _objects_in(package.modules[name][0], is_late=is_late)
    numbers = {id(owner): number for number, (owner, _, _) in enumerate(objects)}
    entries = []
    for owner, holder, step in objects:
        compared = _compared_accessors(owner, is_late=is_late)
        slots = {accessor: _summarise_slots(owner, accessor, numbers) for accessor in compared}
        added_to = [accessor for accessor in slots if (id(owner), accessor) in filled]
        for accessor in added_to:
            left_out = filled[id(owner), accessor]  # A list has only the key None.
            slots[accessor] = {k: v for k, v in slots[accessor].items() if not left_out & {k, None}}
        entries.append(Entry(id(owner), holder, step, slots, bool(added_to)))
    return entries


def _data_entries(package: Package, name: str) -> list[Entry]:
    """Outline only a module's random generators, and its variables that are floats or arrays."""
    module = package.modules[name][0]
    variables = addresses.as_imported(module, VARIABLES)
    floats = {key: summary(value, {}) for key, value in variables.items() if type(value) is float}
    entries = [Entry(id(module), 0, None, {VARIABLES: floats}, is_partial=True)]
    numbers = {id(module): 0}

    def enter(value: object) -> int:
        """Return an object's number, after adding entries for it and its holders if need be."""
        if id(value) not in numbers and (place := baseline.place_of(value)):
            holder = enter(place.owner)
            step = addresses.step_to(value, place.accessor, place.key)
            numbers[id(value)] = len(entries)
            entries.append(Entry(id(value), holder, step, {}, is_partial=True))
        return numbers[id(value)]

    arrays = [value for value in variables.values() if baseline.original(value, native_state.BYTES)]
    generators = [
        baseline.placed_object(key) for key, home in package.random.items() if home == name
    ]
    for value in [*arrays, *generators]:
        if (address := addresses.address_of(value)) and address.module == name:
            for accessor in native_state.of_instances(type(value)) or [native_state.BYTES]:
                entries[enter(value)].slots[accessor] = _summarise_slots(value, accessor, {})
    return entries


def _outline_of(name: str) -> Outline | None:
    with baseline.lock:
        package = baseline.packages.get(exclusions.package_of(name))
        if package is None or name not in package.modules:
            return None
        if package.is_own or name in package.late:
            entries = _all_entries(package, name)
        else:
            entries = [] if name in package.compared else _data_entries(package, name)
        return Outline(entries, name in package.late, package.is_own, package.corrections)


def _pickled(modules: list[str]) -> bytes:
    with gc_paused():
        return pickle.dumps({name: found for name in modules if (found := _outline_of(name))})


def _due_in(package: Package) -> set[str]:
    if package.is_own:
        return set(package.modules)
    return (package.late | package.with_data) - package.compared


def due() -> set[str]:
    """Return the modules that a worker is to compare. An installed one is compared only once."""
    return set().union(*map(_due_in, list(baseline.packages.values())))


def unoffered() -> list[str]:
    """Return the installed modules that are due, and that no warm process has been offered."""
    installed = [package for package in list(baseline.packages.values()) if not package.is_own]
    return [name for package in installed for name in _due_in(package) - _offered]


def offer() -> bytes | None:
    """Pickle the outlines of `unoffered` for a warm process, to spare the first worker."""
    names = unoffered()
    _offered.update(names)
    return _pickled(names) if names else None


class FetchOutlines(Request[bytes]):
    """A worker's request for the outlines of modules that it has imported."""

    modules: list[str]

    def answer(self) -> bytes:
        return _pickled(self.modules)


# The other process's side.


def compare(outlines: bytes, known: dict[str, int]) -> dict[str, list[Difference]]:
    """Compare the kernel's outlines with this process's imports. Return the news, by module.

    `known` has each module's count of corrections as of the worker's updates. A module with no
    differences is listed too if that count has changed, or if it is to be compared only once.
    """
    news = {}
    with gc_paused():
        for name, outline in pickle.loads(outlines).items():
            if baseline.is_placed(id(sys.modules.get(name))):
                found = _differences(name, outline)
                is_asked_once = outline.is_late or not outline.is_own
                if found or is_asked_once or outline.corrections != known.get(name):
                    news[name] = found
    return news


def _counterparts(name: str, entries: list[Entry]) -> list[object]:
    """Return this process's object for each entry, or `UNKNOWN` where it has none."""
    found: list[object] = []
    for _, holder, step, *_ in entries:
        try:
            found.append(addresses.take(found[holder], step) if step else sys.modules[name])
        except LookupError:
            found.append(UNKNOWN)
    return found


def _differences(name: str, outline: Outline) -> list[Difference]:
    objects = _counterparts(name, outline.entries)
    found = []
    numbers = {id(value): number for number, value in reversed(list(enumerate(objects)))}
    for entry, value in zip(outline.entries, objects, strict=True):
        is_data = native_state.is_data_type(type(value))
        available = {native_state.BYTES} if is_data else baseline.accessors_of(value)
        for accessor in entry.slots.keys() & available:
            ours, theirs = entry.slots[accessor], _summarise_slots(value, accessor, numbers)
            if entry.is_partial or (accessor.is_named and not outline.is_late):
                theirs = {key: theirs[key] for key in ours.keys() & theirs.keys()}
            if ours != theirs:
                only_ours, only_theirs = _slots_not_in(ours, theirs), _slots_not_in(theirs, ours)
                found.append(Difference(entry.key, accessor, only_ours, only_theirs))
            elif outline.is_late and accessor.is_ordered and not accessor.is_named:
                is_reordered = list(ours) != list(theirs)
                if is_reordered:
                    found.append(Difference(entry.key, accessor, ours, theirs))
    return found


def _slots_not_in(one: Slots, other: Slots) -> Slots:
    """Return the slots of `one` that `other` lacks, or in which it has something else."""
    return {key: value for key, value in one.items() if other.get(key, ABSENT) != value}
