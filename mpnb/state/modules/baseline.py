"""Keeps each module as its import left it, and finds what has changed in it since.

`walk` fills the tables here with the holder of each placed object, and with its originals. A change
is a slot that no longer holds its original, judged by identity. An original starts out in a batch,
which is quick to check. Once its object has changed, it is kept singly and compared slot by slot.

The baseline stands for what a worker's fresh import would make. So it is revised when another
import has an effect on a module, and corrected when a fresh import turns out to differ.

Looking must be harmless. So large arrays, tensors and frames are held weakly and not read, and
whatever else is large is let go of, by `release`, once its module has let go of it.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.state.modules import accessors, changes, exclusions, native_state
from mpnb.state.modules.accessors import VARIABLES, Accessor, Contents, module_dict
from mpnb.state.modules.batches import SavedSlots
from mpnb.state.modules.changes import UNKNOWN, Change, Weak

LONG = 10_000  # The entries of a longer container are not looked into.

Part = tuple[int, Accessor]  # An object's id, and one of its accessors.


class Place(NamedTuple):
    """A slot that an import filled."""

    owner: Any  # None for a module, whose key is its name.
    accessor: Accessor
    key: Any


class Effect(NamedTuple):
    """What the import of one module did to an object of another."""

    maker: str
    owner: Any
    accessor: Accessor
    keys: list[object]


class Package:
    """The baseline's record of one top-level package, or of a module that is in none."""

    def __init__(self, name: str, *, is_own: bool) -> None:
        self.name = name
        self.is_own = is_own
        self.is_native = False
        self.modules: dict[str, tuple[ModuleType, object]] = {}  # With each one's spec.
        self.late: set[str] = set()  # Modules that may have changed before their baseline.
        self.maybe_late: set[str] = set()  # Others that a late package may have used by then.
        self.version = 0  # Goes up when one of its modules is run again.
        self.corrections = 0  # Goes up when a worker's import shows that the baseline differs.
        self.compared: set[str] = set()  # Modules that have been compared with a fresh import.
        self.with_data: set[str] = set()  # Modules that have floats, small arrays or generators.
        self.size = 0  # How many objects are watched.
        self.batches: list[SavedSlots] = []  # The originals of objects that have never changed.
        self.singles: dict[Part, object] = {}  # The other objects, which are read one by one.
        self.data: dict[int, str] = {}  # By id, the module of data that is too large to watch.
        self.random: dict[int, str] = {}  # By id, the module of each random generator.
        self.effects: list[Effect] = []  # What imports of the user's own modules did to it.
        # What its functions imported when they ran, with the names that those functions use.
        self.lazy_imports: dict[str, set[str]] = {}


class Heavy(NamedTuple):
    """A slot through which the baseline holds something large, or something with a finalizer."""

    place: Place
    value: Any
    length: int = 0  # Of a long container, to tell when it has been emptied.


# These tables describe the process's imports, so they last as long as it does: a fork inherits
# them, and a spare's reset takes out only the user's modules. `_forget` removes objects from them.
lock = threading.RLock()
packages: dict[str, Package] = {}  # By top-level name.
files: list[Weak] = []  # The files that imports opened.
locks: list[object] = []  # The thread locks that installed modules hold.
# By id: each placed object, or a `Weak` to it, and its holder. A module's holder is its name. There
# are two tables, since a pair for each of so many objects would take more memory.
placed: dict[int, Any] = {}
holders: dict[int, Any] = {}
# By accessor and the owner's id: the original, or the batch that has it.
_originals: dict[Accessor, dict[int, SavedSlots | Contents]] = collections.defaultdict(dict)
# By id: the modules whose imports put an object in another module, or added to a list there.
makers: dict[int, tuple[str, ...]] = {}
heavy_slots: dict[int, Heavy] = {}  # By the id of the value.

is_placed = placed.__contains__  # It takes an id.


def put_in_place(key: int, value: object, holder: object) -> None:
    """Record that the object with this id, or a `Weak` to it, was first found in `holder`."""
    holders[key], placed[key] = holder, value


def places_any(ids: dict[int, object]) -> bool:
    """Whether any of the objects with these ids is placed."""
    return not ids.keys().isdisjoint(placed.keys())


def own_packages() -> list[Package]:
    return [package for package in list(packages.values()) if package.is_own]


def dereference(value: object) -> object:
    """Return the object that a slot of an original stands for, or `UNKNOWN` if it is freed."""
    if type(value) is not Weak:
        return value
    found = value()
    return UNKNOWN if found is None else found


def placed_object(key: int) -> Any:
    """Return the placed object that has this id, or `UNKNOWN`."""
    return dereference(placed.get(key, UNKNOWN))


def holder_of(value: object) -> object:
    """Return the object under which this one is placed. For a module, return its name."""
    return holders.get(id(value))


def made_by_imports(value: object) -> tuple[str, ...]:
    """Return the other modules whose imports put this object in its place, or added to it."""
    return makers.get(id(value), ())


def original(owner: object, accessor: Accessor) -> Contents | None:
    """Return what this accessor held as the import ended, or None if it is not watched."""
    if accessor.is_fixed:
        return accessor.read(owner) if id(owner) in placed else None
    found = _originals[accessor].get(id(owner))
    return found.contents_of(owner) if isinstance(found, SavedSlots) else found


def watched_accessors(owner: object) -> list[Accessor]:
    """Return the accessors of this object that have originals, and its fixed ones."""
    found = [accessor for accessor, owners in list(_originals.items()) if id(owner) in owners]
    return found + [accessor for accessor in accessors_of(owner) if accessor.is_fixed]


def place_of(value: object) -> Place | None:
    """Return the slot in which an import left this object, or None if it is not placed."""
    if (holder := holder_of(value)) is None:
        return None
    if type(holder) is str:
        return Place(None, VARIABLES, holder)
    for accessor in watched_accessors(holder):
        for key, held in accessors.slots_of(original(holder, accessor) or []):
            if held is value or (type(held) is Weak and held() is value):
                return Place(holder, accessor, key)
    return None


def lineage(value: object) -> list[Place]:
    """Return an object's place, its holder's, and so on up to its module's."""
    places = []
    while value is not None and (place := place_of(value)):
        places.append(place)
        value = place.owner
    return places


def module_of(value: object) -> str:
    """Return the name of the module under which an object is placed, or "" if it is not."""
    holder = holder_of(value)
    while holder is not None and type(holder) is not str:
        holder = holder_of(holder)
    return holder or ""


def package_holding(value: object) -> Package | None:
    return packages.get(exclusions.package_of(module_of(value)))


def accessors_of(value: object) -> tuple[Accessor, ...]:
    """Return the accessors by which the baseline would watch this object."""
    found = accessors_of_instances(type(value))
    return accessors.of_definition(value) if found is None else found


@accessors.per_type
def accessors_of_instances(kind: type) -> tuple[Accessor, ...] | None:
    """Return the accessors that all of a type's instances have, or None for definitions."""
    if kind is FunctionType or issubclass(kind, type):
        return None
    if issubclass(kind, ModuleType):
        return (VARIABLES,)
    if exclusions.is_machinery(kind) or native_state.is_data_type(kind):
        return ()
    return (*accessors.of_instances(kind), *native_state.of_instances(kind))


# What has changed.


def differences(owner: object, accessor: Accessor) -> list[Change]:
    """Return the changes to one accessor of an object since its import."""
    before = original(owner, accessor)
    return [] if before is None else changes.between(owner, accessor, before, accessor.read(owner))


def is_unchanged(place: Place) -> bool:
    """Whether a slot holds what the import left in it."""
    found = differences(place.owner, place.accessor)
    return not any(change.key is None or change.key == place.key for change in found)


def keep(package: Package, batches: Iterable[SavedSlots]) -> None:
    """Store originals that are to be checked in batches."""
    for batch in batches:
        package.batches.append(batch)
        _originals[batch.accessor].update(dict.fromkeys(map(id, batch.owners), batch))


def keep_single(package: Package, owner: object, accessor: Accessor, contents: Contents) -> None:
    """Store an original that is to be compared on its own."""
    package.singles[id(owner), accessor] = owner
    _originals[accessor][id(owner)] = contents


def _split(package: Package, batch: SavedSlots, *, gone: Iterable[int] = ()) -> None:
    """Take out of a batch the objects that have changed, and those that are `gone`."""
    table = _originals[batch.accessor]
    rest, changed = batch.split(lambda o: id(o) not in gone and table.get(id(o)) is batch)
    keep(package, rest)
    for owner, before in changed:
        keep_single(package, owner, batch.accessor, before)
    package.batches.remove(batch)


def poll(package: Package) -> list[tuple[object, Accessor]]:
    """Compare a package with its baseline, and return `touched`. Call with `lock` held."""
    for batch in [batch for batch in package.batches if not batch.is_unchanged()]:
        _split(package, batch)
    return touched(package)


def touched(package: Package) -> list[tuple[Any, Accessor]]:
    """Return the objects that may have changed, as of the package's last poll."""
    return [(owner, accessor) for (_, accessor), owner in list(package.singles.items())]


def changes_in(package: Package) -> list[Change]:
    """Return all the changes to a package since its import."""
    with lock:
        return [
            change for owner, accessor in poll(package) for change in differences(owner, accessor)
        ]


def revise(package: Package, owner: object, accessor: Accessor, contents: Contents) -> None:
    """Replace one original with `contents`."""
    before = _originals[accessor][id(owner)]
    keep_single(package, owner, accessor, contents)
    if isinstance(before, SavedSlots):
        _split(package, before)


# Forgetting.


def _forget(package: Package, values: list[object]) -> dict[int, object]:
    """Take these objects, and all that is placed under them, out of the baseline.

    They are not what a fresh import makes. Returns them all, by id.
    """
    gone = {id(value): value for value in values}
    for owner in values:  # It grows as the loop goes.
        for accessor in watched_accessors(owner):
            for _, saved in accessors.slots_of(original(owner, accessor) or []):
                held = dereference(saved)
                if holder_of(held) is owner and id(held) not in gone:
                    gone[id(held)] = held
                    values.append(held)
    stale_batches = {
        id(found): found
        for table in _originals.values()
        for key in gone
        if isinstance(found := table.get(key), SavedSlots)
    }
    for batch in stale_batches.values():
        _split(package, batch, gone=gone)
    tables: list[dict[int, Any]] = [*_originals.values(), placed, holders, makers, heavy_slots]
    for key in gone:
        accessors.drop_key([*tables, package.data, package.random], key, None)
    package.singles = {part: o for part, o in package.singles.items() if part[0] not in gone}
    package.effects = [effect for effect in package.effects if id(effect.owner) not in gone]
    return gone


def correct(owner: object, accessor: Accessor, slots: dict[Any, Any]) -> dict[int, object]:
    """Record what a fresh import has in some slots: `ABSENT`, or `UNKNOWN` for something else.

    Whatever they hold now is a change from then on. Returns the objects that lost their places.
    """
    package, before = package_holding(owner), original(owner, accessor)
    if package is None or before is None:
        return {}
    if accessor.is_fixed:  # So it is the whole of it that differs.
        place = place_of(owner)
        return correct(place.owner, place.accessor, {place.key: UNKNOWN}) if place else {}
    after: Any = before.copy()
    displaced = [dereference(value) for key, value in accessors.slots_of(before) if key in slots]
    for key, value in slots.items():
        if isinstance(after, list):
            after[key : key + 1] = [UNKNOWN]
        elif value is changes.ABSENT:
            after.pop(key, None)
        else:
            after[key] = value
    revise(package, owner, accessor, after)
    kept = {id(dereference(value)) for _, value in accessors.slots_of(after)}
    return _forget(package, [v for v in displaced if holder_of(v) is owner and id(v) not in kept])


def take_back(effects: list[Change]) -> None:
    """Undo `walk.absorb`, so that what an import did to one object counts as a change again."""
    owner, accessor = effects[0].owner, effects[0].accessor
    package, before = package_holding(owner), original(owner, accessor)
    if package and before is not None:
        after = changes.applied(before, changes.reversed_(effects))
        revise(package, owner, accessor, after)
        added = (value for effect in effects for value in changes.new_values(effect))
        _forget(package, [v for v in added if holder_of(v) is owner and made_by_imports(v)])


def holders_of(
    objects: dict[int, object], among: Iterable[Package]
) -> Iterator[tuple[object, list[str]]]:
    """Yield each module whose import left any of these objects in variables, with their names."""
    for package in among if objects else ():
        for module, _ in list(package.modules.values()):
            variables: Any = original(module, VARIABLES) or {}
            if names := [
                name for name, value in variables.items() if id(dereference(value)) in objects
            ]:
                yield module, names


def remove(package: Package, names: set[str]) -> None:
    """Forget modules that have been run again, or taken out of `sys.modules`."""
    gone = _forget(package, [package.modules.pop(name)[0] for name in names])
    package.late -= names
    package.compared -= names
    package.with_data -= names
    package.version += 1
    # A fresh import of these would get the new definitions, where they have kept the old.
    stale = {key: value for key, value in gone.items() if not issubclass(type(value), ModuleType)}
    for module, held in holders_of(stale, own_packages()):
        correct(module, VARIABLES, dict.fromkeys(held, UNKNOWN))


def remove_own_packages() -> None:
    """Forget the user's modules, which are to be imported afresh."""
    for package in own_packages():
        _forget(package, [module for module, _ in package.modules.values()])
        del packages[package.name]
    for package in packages.values():
        package.effects.clear()
    files[:] = [file for file in files if is_placed(id(file()))]


def _is_still_held(heavy: Heavy) -> bool:
    owner, accessor, key = heavy.place
    try:
        return accessor.get(owner, key) is heavy.value
    except LookupError:
        return False


def release() -> None:
    """Stop holding the large objects that their modules have replaced, deleted or emptied."""
    with lock:
        for key, heavy in list(heavy_slots.items()):
            is_emptied = heavy.length and len(heavy.value) < heavy.length / 2
            if key not in heavy_slots or (_is_still_held(heavy) and not is_emptied):
                continue
            others = list(holders_of({key: heavy.value}, own_packages()))
            now = (module_dict(module).get(name) for module, names in others for name in names)
            if is_emptied or not any(value is heavy.value for value in now):
                del heavy_slots[key]
                for module, names in others:
                    correct(module, VARIABLES, dict.fromkeys(names, UNKNOWN))
                correct(heavy.place.owner, heavy.place.accessor, {heavy.place.key: UNKNOWN})


def per_thread_parts() -> list[tuple[object, Accessor]]:
    """Return the watched objects that read differently in each thread, with their accessors."""
    per_thread = accessors.THREAD_LOCAL, accessors.CONTEXT_VALUE
    return [
        (placed_object(key), accessor)
        for accessor in per_thread
        for key in list(_originals[accessor])
    ]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
