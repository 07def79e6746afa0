"""Each module as its import left it, and what has changed in it since.

As an import ends, its modules are walked. Each object that the `walk` meets first is *placed*: its
holder is noted, so that the way to it from its module is known. What each placed object holds is
kept as its *original*. A change is a slot that no longer holds its original, judged by identity.

Looking must be harmless. So arrays, tensors and frames are held weakly and not read, and whatever
else is large is let go of, by `release`, once its module has let go of it.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.state.modules import changes, exclusions, facets, native_state
from mpnb.state.modules.batches import Batch
from mpnb.state.modules.changes import UNKNOWN, Change, Weak
from mpnb.state.modules.facets import VARIABLES, Contents, Facet, module_dict

LONG = 10_000  # The entries of a longer container are not looked into.

Part = tuple[int, Facet]  # An object's id, and one of its facets.


class Place(NamedTuple):
    """A slot that an import filled."""

    owner: Any  # None for a module, whose key is its name.
    facet: Facet
    key: Any


class Effect(NamedTuple):
    """What the import of one module did to an object of another."""

    maker: str
    owner: Any
    facet: Facet
    keys: list[Any]


class Package:
    def __init__(self, name: str, *, is_own: bool) -> None:
        self.name, self.is_own = name, is_own
        self.is_native = False
        self.modules: dict[str, tuple[ModuleType, object]] = {}  # With each one's spec.
        self.late: set[str] = set()  # Modules that may have changed before their baseline.
        self.maybe_late: set[str] = set()  # Others that a late package may have used by then.
        self.version = 0  # Goes up when one of its modules is run again.
        self.corrections = 0  # Goes up when a worker's import shows that the baseline differs.
        self.compared: set[str] = set()  # Modules that have been compared with a fresh import.
        self.with_data: set[str] = set()  # Modules that have floats, small arrays or generators.
        self.size = 0  # How many objects are watched.
        self.batches: list[Batch] = []  # Of objects that have never changed.
        self.singles: dict[Part, Any] = {}  # The others, which are read one by one.
        self.data: dict[int, str] = {}  # Ids of what is not watched, each with its module.
        self.random: dict[int, str] = {}  # Likewise, of random generators.
        self.effects: list[Effect] = []  # Of imports by the user's own modules.
        # What its functions imported when they ran, with the names that those functions use.
        self.lazy_imports: dict[str, set[str]] = {}


class Heavy(NamedTuple):
    """A slot through which the baseline holds something large, or something with a finalizer."""

    place: Place
    value: Any
    length: int = 0


lock = threading.RLock()
packages: dict[str, Package] = {}
files: list[Weak] = []  # That imports opened.
locks: list[Any] = []  # That installed modules hold.
placements: dict[int, tuple[Any, Any]] = {}  # Each with its holder, or a module with its name.
_originals: dict[Facet, dict[int, Batch | Contents]] = collections.defaultdict(dict)
makers: dict[int, tuple[str, ...]] = {}  # Other than their own modules'.
heavy_slots: dict[int, Heavy] = {}

is_placed = placements.__contains__  # By id.


def places_any(ids: dict[int, Any]) -> bool:
    return not ids.keys().isdisjoint(placements.keys())


def own_packages() -> list[Package]:
    return [package for package in list(packages.values()) if package.is_own]


def strong(value: Any) -> Any:
    """What a slot of an original holds."""
    if type(value) is not Weak:
        return value
    return UNKNOWN if (found := value()) is None else found


def placed(key: int) -> Any:
    return strong(placements.get(key, (UNKNOWN,))[0])


def holder_of(value: object) -> Any:
    return placements.get(id(value), (None, None))[1]


def made_by_imports(value: object) -> tuple[str, ...]:
    return makers.get(id(value), ())


def original(owner: Any, facet: Facet) -> Contents | None:
    if facet.is_fixed:
        return facet.read(owner) if id(owner) in placements else None
    found = _originals[facet].get(id(owner))
    return found.contents_of(owner) if isinstance(found, Batch) else found


def watched_facets(owner: object) -> list[Facet]:
    found = [facet for facet, owners in list(_originals.items()) if id(owner) in owners]
    return found + [facet for facet in facets_of(owner) if facet.is_fixed]


def place_of(value: object) -> Place | None:
    if (holder := holder_of(value)) is None:
        return None
    if type(holder) is str:
        return Place(None, VARIABLES, holder)
    for facet in watched_facets(holder):
        for key, part in facets.slots_of(original(holder, facet) or ()):  # type: ignore[arg-type]
            if part is value or (type(part) is Weak and part() is value):
                return Place(holder, facet, key)
    return None


def lineage(value: object) -> list[Place]:
    """Its place, its holder's, and so on up to its module's."""
    line = []
    while value is not None and (place := place_of(value)):
        line.append(place)
        value = place.owner
    return line


def module_of(value: object) -> str:
    """The name of the module under which it is placed."""
    while (value := holder_of(value)) is not None and type(value) is not str:
        pass
    return value or ""


def package_holding(value: object) -> Package | None:
    return packages.get(exclusions.package_of(module_of(value)))


def facets_of(value: object) -> tuple[Facet, ...]:
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type):
        return facets.of_definition(value)
    return (VARIABLES,) if issubclass(kind, ModuleType) else _facets_of_instances(kind)


@facets.per_type
def _facets_of_instances(kind: type) -> tuple[Facet, ...]:
    if exclusions.is_machinery(kind) or native_state.is_data_type(kind):
        return ()
    return (*facets.of_instances(kind), *native_state.of_instances(kind))


# What has changed.


def differences(owner: Any, facet: Facet) -> list[Change]:
    before = original(owner, facet)
    return [] if before is None else changes.between(owner, facet, before, facet.read(owner))


def keep(package: Package, batches: Iterable[Batch]) -> None:
    for batch in batches:
        package.batches.append(batch)
        _originals[batch.facet].update(dict.fromkeys(map(id, batch.owners), batch))


def keep_single(package: Package, owner: Any, facet: Facet, contents: Contents) -> None:
    package.singles[id(owner), facet], _originals[facet][id(owner)] = owner, contents


def _split(package: Package, batch: Batch, *, gone: Iterable[int] = ()) -> None:
    """Take out of a batch the objects that have changed, and those that are `gone`."""
    table = _originals[batch.facet]
    rest, changed = batch.split(lambda o: id(o) not in gone and table.get(id(o)) is batch)
    keep(package, rest)
    for owner, before in changed:
        keep_single(package, owner, batch.facet, before)
    package.batches.remove(batch)


def poll(package: Package) -> list[tuple[Any, Facet]]:
    """Compare a package with its baseline, and return `touched`. Call with `lock` held."""
    for batch in [batch for batch in package.batches if not batch.is_unchanged()]:
        _split(package, batch)
    return touched(package)


def touched(package: Package) -> list[tuple[Any, Facet]]:
    """The objects that may have changed, as of the package's last poll."""
    return [(owner, facet) for (_, facet), owner in list(package.singles.items())]


def changes_in(package: Package) -> list[Change]:
    with lock:
        return [change for owner, facet in poll(package) for change in differences(owner, facet)]


def drop_key(tables: Iterable[dict[int, Any]], key: int, _reference: object) -> None:
    for table in tables:
        table.pop(key, None)


def revise(package: Package, owner: Any, facet: Facet, contents: Contents) -> None:
    before = _originals[facet][id(owner)]
    keep_single(package, owner, facet, contents)
    if isinstance(before, Batch):
        _split(package, before)


# Forgetting.


def _forget(package: Package, values: list[Any]) -> dict[int, Any]:
    """These objects, and all that is placed under them, are not what a fresh import makes."""
    gone = {id(value): value for value in values}
    for owner in values:
        for facet in watched_facets(owner):
            for _, part in facets.slots_of(original(owner, facet) or []):
                if holder_of(part := strong(part)) is owner and id(part) not in gone:
                    gone[id(part)] = part
                    values.append(part)
    stale = {
        id(found): found
        for table in _originals.values()
        for key in gone
        if isinstance(found := table.get(key), Batch)
    }
    for batch in stale.values():
        _split(package, batch, gone=gone)
    tables: list[dict[int, Any]] = [*_originals.values(), placements, makers, heavy_slots]
    for key in gone:
        drop_key([*tables, package.data, package.random], key, None)
    package.singles = {part: o for part, o in package.singles.items() if part[0] not in gone}
    package.effects = [effect for effect in package.effects if id(effect.owner) not in gone]
    return gone


def correct(owner: Any, facet: Facet, slots: dict[Any, Any]) -> dict[int, Any]:
    """Say what a fresh import has in some slots: `ABSENT`, or `UNKNOWN` for something else.

    Whatever they hold now is a change from then on. Returns the objects that lost their places.
    """
    package, before = package_holding(owner), original(owner, facet)
    if package is None or before is None:
        return {}
    if facet.is_fixed:  # So it is the whole of it that differs.
        place = place_of(owner)
        return correct(place.owner, place.facet, {place.key: UNKNOWN}) if place else {}
    after: Any = before.copy()
    displaced = [strong(value) for key, value in facets.slots_of(before) if key in slots]
    for key, value in slots.items():
        if isinstance(after, list):
            after[key : key + 1] = [UNKNOWN]
        elif value is changes.ABSENT:
            after.pop(key, None)
        else:
            after[key] = value
    revise(package, owner, facet, after)
    kept = {id(strong(value)) for _, value in facets.slots_of(after)}
    return _forget(package, [v for v in displaced if holder_of(v) is owner and id(v) not in kept])


def take_back(effects: list[Change]) -> None:
    """Undo `walk.absorb`: what an import did to this object counts as a change again."""
    owner, facet = effects[0].owner, effects[0].facet
    package, before = package_holding(owner), original(owner, facet)
    if package and before is not None:
        after = changes.applied(before, changes.reversed_(effects))
        revise(package, owner, facet, after)
        added = (value for effect in effects for value in changes.new_values(effect))
        _forget(package, [v for v in added if holder_of(v) is owner and made_by_imports(v)])


def holders_of(
    objects: dict[int, Any], among: Iterable[Package]
) -> Iterator[tuple[Any, list[str]]]:
    """The modules whose imports left any of these objects in their variables, with those names."""
    for package in among if objects else ():
        for module, _ in list(package.modules.values()):
            variables: Any = original(module, VARIABLES) or {}
            if names := [name for name, value in variables.items() if id(strong(value)) in objects]:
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
    owner, facet, key = heavy.place
    try:
        return facet.get(owner, key) is heavy.value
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
                correct(heavy.place.owner, heavy.place.facet, {heavy.place.key: UNKNOWN})


def per_thread_parts() -> list[tuple[Any, Facet]]:
    """The watched objects that read differently in each thread."""
    some = facets.THREAD_LOCAL, facets.CONTEXT_VALUE
    return [(placed(key), facet) for facet in some for key in list(_originals[facet])]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
