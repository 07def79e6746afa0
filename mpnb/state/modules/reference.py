"""Finds what was changed in a library before mpnb was loaded, by importing it in a new process."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import spawn
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import ownership
from mpnb.namespace.cells import record
from mpnb.serialize import paths
from mpnb.state import imports
from mpnb.state.modules import authorship, baseline, exclusions, facets, policy
from mpnb.state.modules.baseline import Package, Place
from mpnb.state.modules.changes import ABSENT, UNKNOWN
from mpnb.state.modules.facets import Contents, Facet
from mpnb.system.janitor import python_command

_PATIENCE = 300  # Seconds.

# An object: the number of its owner or None for a module, the step to it, and what to read.
Entry = tuple[int | None, Facet, Any, tuple[Facet, ...]]
Outline = list[tuple[Any, Any]]
Answer = tuple[list[bool], list[dict[Facet, Outline]]]  # Which are there, and what they hold.

_unverified: dict[str, None] = {}
_rehomed: set[Package] = set()  # Verified a second time, which is the last.


def note_early_use() -> None:
    """As mpnb is loaded: which libraries the cells so far have used, and not only imported."""
    used_names, names = record.used_names, []
    for name in (
        host.main_namespace.keys() & {*used_names.edited, *used_names.called} - host.hidden.keys()
    ):
        value = host.main_namespace[name]
        place = baseline.place_of(value)
        is_module = issubclass(type(value), ModuleType)
        names.append(
            exclusions.package_of(value.__name__) if is_module else exclusions.home_of(value)
        )
        names += [place.package.name] if place else []
    if any(name == "__main__" or ownership.is_users(name) for name in names) or used_names.roots:
        # Their code may use a library that the cells name nowhere else.
        names += map(exclusions.package_of, imports.libraries())
    for name in names:
        package = baseline.packages.get(name)
        if package and package.is_late and not package.is_own and _is_of_interest(package):
            _unverified[name] = None


def _is_of_interest(package: Package) -> bool:
    if package.name not in exclusions.PROCESS_PACKAGES:
        return True
    used_names = record.used_names.assigned.keys()
    return any(used_names & facets.module_dict(m).keys() for m, _ in package.modules.values())


def _summary(value: Any, numbers: dict[int, int]) -> tuple[object, ...]:
    """Equal in two processes if, as far as can be told, it is the same thing."""
    kind = type(value)
    if kind in paths.ATOMS:
        return kind.__name__, value.hex() if kind is float else value
    if kind in (property, classmethod, staticmethod):
        return kind.__name__, _summary(value.fget if kind is property else value.__func__, {})
    if kind is FunctionType:
        value, kind = value.__code__, CodeType
    if kind is CodeType:
        name = f"{value.co_qualname}:{value.co_firstlineno}:{os.path.basename(value.co_filename)}"
    elif issubclass(kind, ModuleType):
        name = str(facets.module_dict(value).get("__name__"))
    elif issubclass(kind, type) or kind is type(len):
        name = value.__qualname__
    elif kind in (tuple, frozenset) and id(value) not in numbers:
        return kind.__name__, kind(_summary(part, numbers) for part in value)
    else:
        name = kind.__name__
    return name, numbers.get(id(value))


def _outline(contents: Contents, numbers: dict[int, int]) -> Outline:
    slots = list(facets.slots_of(contents))
    return [(_summary(key, {}), _summary(value, numbers)) for key, value in slots]


def _entries(packages: set[Package]) -> tuple[list[Entry], list[Any]]:
    entries: list[Entry] = []
    objects: list[Any] = []
    numbers: dict[int, int] = {}
    value: Any
    for package, owner, facet, key in baseline.all_places():
        if package not in packages or type(key) not in paths.ATOMS:
            continue
        if owner is None:
            value = package.modules[key][0]
        elif id(owner) in numbers and (before := baseline.original(owner, facet)) is not None:
            value = before.get(key, ABSENT) if isinstance(before, dict) else before[key : key + 1]
            value = value[0] if isinstance(before, list) and value else value
        else:
            continue
        if baseline.is_placed(id(value)) and id(value) not in numbers:
            read = [f for f in baseline.facets_of(value) if baseline.original(value, f) is not None]
            entries.append((numbers.get(id(owner)), facet, key, tuple(read)))
            numbers[id(value)] = len(objects)
            objects.append(value)
    return entries, objects


class _Rebinding:
    """Of two names for one object, or of two that an import gives one, this tells which changed."""

    def __init__(self) -> None:
        self._stored: dict[int, set[str]] = {}

    def is_likely(self, place: Place) -> bool:
        _, owner, facet, key = place
        if owner is None or type(key) is not str:
            return False
        if facet is facets.VARIABLES and id(owner) not in self._stored:
            functions = (
                v for v in [*facets.module_dict(owner).values()] if type(v) is FunctionType
            )
            self._stored[id(owner)] = set().union(*map(authorship.stores_of, functions))
        return key in record.used_names.assigned or key in self._stored.get(id(owner), ())


def main() -> None:
    """In the new process: outline each object that is asked about."""
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        sys.path[:], names, entries, rebound = pickle.load(sys.stdin.buffer)
        for name in names:
            imports.import_quietly(name)
        objects: list[Any] = []
        for owner, facet, key, _ in entries:
            try:
                objects.append(
                    sys.modules[key] if owner is None else facet.get(objects[owner], key)
                )
            except Exception:
                objects.append(ABSENT)
        likeliest_first = sorted(range(len(objects)), key=rebound.__contains__)
        numbers = {id(objects[number]): number for number in reversed(likeliest_first)}
        found = [value is not ABSENT for value in objects]
        outlines = [
            {
                f: _outline(f.read(value), numbers)
                for f in entry[3]
                if f in baseline.facets_of(value)
            }
            for entry, value in zip(entries, objects, strict=True)
        ]
        pickle.dump((found, outlines), answer)
    os._exit(0)


def _ask(names: list[str], entries: list[Entry], rebound: set[int]) -> list[Answer]:
    """Of two processes, since what they disagree on, such as a set's order, tells nothing."""
    command = python_command(__name__, os.fsdecode(spawn.get_executable()))
    request = pickle.dumps(([p for p in sys.path if isinstance(p, str)], names, entries, rebound))

    def ask(_: int) -> Any:
        done = subprocess.run(
            command, input=request, capture_output=True, timeout=_PATIENCE, check=True
        )
        return pickle.loads(done.stdout)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(ask, range(2)))


def _agreed(ours: Outline, one: Outline, other: Outline, *, is_list: bool) -> Outline:
    """Ours stands in for whatever differs from one import to the next."""
    if one == other:
        return one
    if is_list:
        return one if len(one) == len(other) != len(ours) else ours
    first, second = dict(one), dict(other)
    is_stable = first.keys() == second.keys()
    kept = [
        (key, first[key] if key in first and first[key] == second.get(key) else value)
        for key, value in ours
        if key in first or not is_stable
    ]
    known = dict(ours)
    return kept + [slot for slot in one if is_stable and slot[0] not in known]


def _as_imported(here: Contents, ours: Outline, theirs: Outline) -> Contents:
    """What a fresh import holds, in this process's own objects wherever they are the same."""
    slots = list(facets.slots_of(here))
    agreed = {key: (slot, value) for slot, (key, value) in zip(slots, ours, strict=True)}
    result = {}
    for key, value in theirs:
        slot, summary = agreed.get(key, (None, None))
        is_atom = value[0] in ("str", "int", "bool", "bytes", "NoneType")
        if slot and summary == value:
            result[slot[0]] = slot[1]
        elif slot or key[0] in ("str", "int"):
            result[slot[0] if slot else key[1]] = value[1] if is_atom else UNKNOWN
    return list(result.values()) if isinstance(here, list) else result


def _shuffled(entries: list[Entry], first: list[Any], second: list[Any]) -> set[int]:
    """What lies under a list whose order differs between imports, as one made from a set does."""
    is_element = [type(key) is int and facet is not facets.ITEMS for _, facet, key, _ in entries]
    lists, found = set(), set()
    for number, (owner, *_) in enumerate(entries):
        if is_element[number] and first[number] != second[number]:
            lists.add(owner)
    for number, (owner, *_) in enumerate(entries):
        if owner in found or (is_element[number] and owner in lists):
            found.add(number)
    return found


def verify() -> list[policy.Problem]:
    """Correct the baseline of those libraries, once."""
    problems = []
    while _unverified:
        problems += _verify([baseline.packages[name] for name in _unverified])
    return problems


def _verify(packages: list[Package]) -> list[policy.Problem]:
    is_rebound = _Rebinding().is_likely
    with baseline.lock:
        baseline.reclaim(set(packages), is_rebound)
        entries, objects = _entries(set(packages))
        places = map(baseline.place_of, objects)
        rebound = {number for number, place in enumerate(places) if place and is_rebound(place)}
    names = [*imports.libraries(), *(name for p in packages for name in p.modules)]
    try:
        answers = _ask(names, entries, rebound)
    except (OSError, subprocess.SubprocessError, pickle.PickleError, EOFError) as error:
        _unverified.clear()
        why = f"if one was made before mpnb was loaded, it could not be found ({one_line(error)})."
        return [policy.Problem(p.name, p.name, None, why) for p in packages]
    _unverified.clear()
    (found, first), (_, second) = answers
    numbers = {id(value): number for number, value in enumerate(objects) if found[number]}
    shuffled = _shuffled(entries, first, second)
    with baseline.lock:
        corrected = []
        for number, (value, one, other) in enumerate(zip(objects, first, second, strict=True)):
            for facet in () if number in shuffled else one.keys() & other.keys():
                if (here := baseline.original(value, facet)) is None:
                    continue
                ours = _outline(here, numbers)
                theirs = _agreed(ours, one[facet], other[facet], is_list=isinstance(here, list))
                if theirs != ours and not (facet is facets.MEMBERS and dict(theirs) == dict(ours)):
                    corrected.append((value, facet, _as_imported(here, ours, theirs)))
        homes = baseline.packages_by_id() if corrected else {}
        for change in baseline.correct(corrected):
            policy.found_late.add(policy.slot_of(*change[:3]))
        # A cell gave one library's object to another, which was then taken for its maker.
        lost = {key: home for key, home in homes.items() if not baseline.is_placed(key)}
        heirs = baseline.rehome(lost, set(packages))
        _unverified.update((heir.name, None) for heir in heirs if heir not in _rehomed)
        _rehomed.update(heirs)
    for package in packages:
        package.is_late = False
    return []
