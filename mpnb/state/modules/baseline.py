"""Each package as its import left it, and which of its objects have changed since."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import enum
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.namespace import identity, ownership
from mpnb.serialize import paths
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.state import imports
from mpnb.state.modules import buffers, changes, exclusions, facets, likeness
from mpnb.state.modules.batches import Batch, Batches, Summary
from mpnb.state.modules.changes import Change
from mpnb.state.modules.facets import (
    CLASS_ATTRIBUTES,
    FUNCTION,
    VARIABLES,
    Contents,
    Facet,
    module_dict,
)

_BATCH, _MODULES_IN_A_BATCH = 128, 16
# Past this many objects in a module, an installed package's tables are watched only at the top.
_OBJECTS_PER_MODULE = 1000
_OBJECTS_PER_OWN_MODULE = 50_000
_TABLE = 64  # Of a longer collection in a native package, the entries are not looked into.
_SHARED_LIBRARIES = {id(getattr(ctypes, name, None)) for name in ("CDLL", "PyDLL", "WinDLL")}
_UNPLACED = paths.ATOMS | {ModuleType, frozenset, range, type(...)}
_UNPLACED_IF_INSTALLED = _UNPLACED | {
    BuiltinFunctionType,
    CodeType,
    *map(type, [str.join, str.__add__, int.real, slice.start]),
}
_FUNCTIONS = _UNPLACED_IF_INSTALLED | {FunctionType, property, staticmethod, classmethod}


class Address(NamedTuple):
    """The way to an object in a fresh import."""

    module: str
    steps: tuple[tuple[Facet, Any], ...] = ()
    after: tuple[str, ...] = ()  # Other imports that it takes.
    likenesses: tuple[tuple[int, likeness.Likeness], ...] = ()  # For the steps that index a list.

    def __str__(self) -> str:
        return self.module + "".join(facet.text(key) for facet, key in self.steps)

    def then(self, facet: Facet, key: object) -> Address:
        return self._replace(steps=(*self.steps, (facet, key)))


class Package:
    def __init__(self, name: str, *, is_own: bool) -> None:
        self.name, self.is_own = name, is_own
        self.is_native = False
        self.is_late = False  # It may have changed between its import and its baseline.
        self.modules: dict[str, tuple[ModuleType, object]] = {}  # With each one's spec.
        # What its functions imported when they ran, with the names that those functions use.
        self.lazy_imports: dict[str, set[str]] = {}
        self.changed: dict[tuple[int, Facet], Any] = {}
        self.calm: Batches = ()  # They have never changed.
        self.restless: list[Batch] = []
        self.unmarked: dict[Facet, list[Any]] = collections.defaultdict(list)

    def seal(self) -> None:
        """Mark what is newly watched. It must be as its original is."""
        while self.unmarked:
            facet, owners = self.unmarked.popitem()
            size = _MODULES_IN_A_BATCH if facet is VARIABLES else _BATCH
            starts = range(0, len(owners), size)
            self.calm += tuple(Batch(facet, owners[start : start + size]) for start in starts)

    def poll(self, unchanged: Container[int] = ()) -> list[tuple[Any, Facet]]:
        """Its objects that have been seen to change. They are read in full from then on.

        `unchanged` is from `survey`.
        """
        for index, batch in enumerate(self.restless):
            if not batch.is_unchanged():
                self.restless[index] = self._look_into(batch)
        for batch in () if id(self.calm) in unchanged else self.calm:
            if not batch.is_unchanged():
                self.restless.append(self._look_into(batch))
                self.calm = tuple(other for other in self.calm if other is not batch)
        return [(owner, facet) for (_, facet), owner in list(self.changed.items())]

    def _look_into(self, batch: Batch) -> Batch:
        # Marked before they are read, so that a change in between shows the next time.
        fresh = Batch(facet := batch.facet, batch.owners)
        unchanged = (o for o in batch.owners if (id(o), facet) not in self.changed)
        self.changed |= {(id(o), facet): o for o in unchanged if differences(o, facet)}
        return fresh

    def unwatch(self, ids: set[int]) -> None:
        def without(batches: Iterable[Batch]) -> Iterator[Batch]:
            for batch in batches:
                if owners := [owner for owner in batch.owners if id(owner) not in ids]:
                    yield Batch(batch.facet, owners)

        self.poll()
        self.changed = {key: owner for key, owner in self.changed.items() if key[0] not in ids}
        self.calm, self.restless = tuple(without(self.calm)), list(without(self.restless))
        if not self.is_own:
            _summary.clear()  # It would keep them alive.


class Place(NamedTuple):
    package: Package
    owner: Any  # None for a module, whose key is its name.
    facet: Facet
    key: Any


lock = threading.RLock()
packages: dict[str, Package] = {}
_places: dict[int, tuple[Package, Any, Facet, Any]] = {}
_placed: dict[int, Any] = {}  # Kept alive, or a new object could be given the id of one.
_originals: dict[Facet, dict[int, Contents]] = collections.defaultdict(dict)
_made_by_imports: dict[int, list[str]] = {}  # Other than their own modules'.
_remembered: list[Any] = []
_summary = Summary()


def survey() -> set[int]:
    """Spares the polls that follow most of their work. Call with `lock` held."""
    return _summary.unchanged([package.calm for package in packages.values() if not package.is_own])


def place_of(value: object) -> Place | None:
    found = _places.get(id(value))
    return Place(*found) if found else None


is_placed = _places.__contains__  # By id.


def places_any(ids: dict[int, Any]) -> bool:
    return not ids.keys().isdisjoint(_places.keys())


def original(owner: Any, facet: Facet) -> Contents | None:
    return _originals[facet].get(id(owner))


def remember(owner: Any, facet: Facet) -> None:
    """Before a worker overwrites it, so that addresses still lead where they did."""
    if id(owner) not in _originals[facet]:
        _originals[facet][id(owner)] = facet.read(owner)
        _remembered.append(owner)


def differences(owner: Any, facet: Facet) -> list[Change]:
    return changes.between(owner, facet, _originals[facet][id(owner)], facet.read(owner))


def changes_in(package: Package) -> list[Change]:
    with lock:
        return [change for owner, facet in package.poll() for change in differences(owner, facet)]


def lineage(value: object) -> Iterator[Place]:
    """Its place, its owner's, and so on up to its module's."""
    while value is not None and (place := place_of(value)):
        yield place
        value = place.owner


def is_portable(key: Any) -> bool:
    """Whether another process can look it up in a dict that it made for itself."""
    kind = type(key)
    if kind is tuple:
        return all(map(is_portable, key))
    if issubclass(kind, enum.Enum):
        return identity.is_importable(kind)
    return kind in paths.ATOMS or (identity.is_definition(key) and identity.is_importable(key))


def address_of(value: object) -> Address | None:
    line = list(lineage(value))
    if not line or line[-1].owner is not None or not all(is_portable(p.key) for p in line):
        return None
    steps = tuple((place.facet, place.key) for place in line[-2::-1])
    on_the_way = [value, *(place.owner for place in line)]
    after = (name for part in on_the_way for name in _made_by_imports.get(id(part), ()))
    likenesses = tuple(
        (len(steps) - 1 - n, likeness.of(element, len(elements), original))
        for n, (element, place) in enumerate(zip(on_the_way, line[:-1], strict=False))
        if not place.package.is_own
        if isinstance(elements := original(place.owner, place.facet), list)
    )
    return Address(line[-1].key, steps, tuple(dict.fromkeys(after)), likenesses)


def resolve(address: Address, kind: str | None = None) -> Any:
    """What this worker's import made there, whatever has been put there since."""
    value: Any = importlib.import_module(address.module)
    for name in address.after:
        imports.import_quietly(name)
    likenesses = dict(address.likenesses)
    try:
        for n, (facet, key) in enumerate(address.steps):
            before = original(value, facet)
            if n in likenesses:
                is_current = before is None or (address.after and key >= len(before))
                elements: Any = facet.read(value) if is_current else before
                value = likeness.find(elements, key, likenesses[n], original)
            elif before is None or (address.after and key not in dict(facets.slots_of(before))):
                value = facet.get(value, key)
            else:
                value = before[key]
    except (LookupError, TypeError, AttributeError, ValueError):
        raise LookupError(f"a fresh import makes no {address}") from None
    if kind is not None and type(value).__name__ != kind:
        raise LookupError(f"a fresh import makes another kind of {address}")
    return value


def reduce_replaced(_pickler: BasePickler, value: object) -> Reduction:
    """A built-in or a class that has been replaced in its module, and that a wrapper calls."""
    address = _address_of_replaced(value)
    return (resolve, (address,)) if address else NotImplemented


def _address_of_replaced(value: Any) -> Address | None:
    name, key = getattr(value, "__module__", None), value.__qualname__
    module = sys.modules.get(name) if type(name) is str else None
    if not issubclass(type(module), ModuleType) or module_dict(module).get(key) is value:
        return None
    before: Any = original(module, VARIABLES) or {}
    if before.get(key) is value or (
        before.get(key) is changes.UNKNOWN and type(value) is type(len)
    ):
        return Address(str(name)).then(VARIABLES, key)
    return None


def facets_of(value: object) -> tuple[Facet, ...]:
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type):
        return facets.of_definition(value)
    return (VARIABLES,) if issubclass(kind, ModuleType) else _facets_of_instances(kind)


@facets.per_type
def _facets_of_instances(kind: type) -> tuple[Facet, ...]:
    if exclusions.is_machinery(kind):
        return ()
    return (*facets.of_instances(kind), *buffers.of_instances(kind))


def _belongs_elsewhere(definition: object, package: Package) -> bool:
    if (
        type(definition) is FunctionType
        and definition.__globals__.get("__name__") in package.modules
    ):
        return False
    home = exclusions.home_of(definition)
    if home == package.name:
        return False
    if home == "__main__" or home in exclusions.KERNEL_PACKAGES:
        return True
    if type(definition) is FunctionType:  # A library's decorator may have made it for this package.
        return exclusions.package_of(definition.__module__) != package.name
    return home in sys.modules and not (package.is_own and not identity.is_importable(definition))


def _place(package: Package, owner: Any, facet: Facet, slots: Iterable[Any]) -> list[Any]:
    """Give a place to each value that has none yet, and return those."""
    in_class, found, new = facet is CLASS_ATTRIBUTES, _places, []
    skipped = _UNPLACED
    if not package.is_own:
        is_shallow = in_class or package.name in exclusions.PROCESS_PACKAGES
        skipped = _FUNCTIONS if is_shallow else _UNPLACED_IF_INSTALLED
    for key, value in slots:
        try:
            if (kind := type(value)) in skipped or id(value) in found:
                continue
            if kind is tuple and paths.ATOMS.issuperset(map(type, value)):
                continue
        except TypeError:  # Its metaclass has no hash, so pickle refuses it too.
            continue
        if kind is FunctionType or issubclass(kind, type):
            if _belongs_elsewhere(value, package):
                continue
        elif issubclass(kind, ModuleType) or value is changes.UNKNOWN:
            continue
        if not (in_class and facets.describes_class(key, value)):
            found[id(value)], _placed[id(value)] = (package, owner, facet, key), value
            new.append(value)
    return new


def record(package: Package, waiting: list[Any]) -> None:
    """Keep a copy of what these placed objects hold, and of what that holds in turn."""
    limit = _OBJECTS_PER_OWN_MODULE if package.is_own else _OBJECTS_PER_MODULE
    is_thorough = package.is_own or not (
        package.is_native or package.name in exclusions.PROCESS_PACKAGES
    )
    for owner in waiting:
        for facet in () if owner is exclusions.FINALIZERS else facets_of(owner):
            try:
                contents = facet.read(owner)
            except Exception:  # A half-made object, or one that another thread is changing.
                continue
            if _originals[facet].setdefault(id(owner), contents) is not contents:
                package.changed[id(owner), facet] = owner  # A worker has been given its changes.
                contents = _originals[facet][id(owner)]
            if not facet.is_fixed:
                package.unmarked[facet].append(owner)
            if not is_thorough and facet is FUNCTION and "__wrapped__" in contents:
                break  # Most of a large library's objects are inside its decorators.
            if len(waiting) < limit and (is_thorough or facet.is_named or len(contents) < _TABLE):
                slots = contents.items() if type(contents) is dict else enumerate(contents)
                waiting += _place(package, owner, facet, slots)


def is_extension(value: object) -> bool:
    namespace = module_dict(value) if issubclass(type(value), ModuleType) else {}
    file = namespace.get("__file__")
    return type(file) is str and file.endswith(tuple(EXTENSION_SUFFIXES))


def _has_native_code(module: ModuleType) -> bool:
    """Itself, or as the Python face of another package's extension or of a shared library."""
    values = list(module_dict(module).values())
    if is_extension(module) or not _SHARED_LIBRARIES.isdisjoint(map(id, map(type, values))):
        return True
    return any(
        is_extension(value) and exclusions.package_of(value.__name__) not in sys.stdlib_module_names
        for value in values
        if type(value) is ModuleType
    )


def _package_for(name: str) -> Package:
    top = exclusions.package_of(name)
    if top not in packages:
        packages[top] = Package(top, is_own=ownership.is_users(name))
    packages[top].is_own |= ownership.is_users(name)  # A namespace package has no file of its own.
    return packages[top]


def _set_aside(package: Package, name: str, module: ModuleType) -> None:
    namespace = module_dict(module)
    for key in exclusions.LEFT_ALONE.get(name, ()):
        if key in namespace and type(namespace[key]) not in paths.ATOMS:
            _places.setdefault(id(namespace[key]), (package, module, VARIABLES, key))
            _placed[id(namespace[key])] = namespace[key]


def _is_watchable(name: str, module: object) -> bool:
    return (
        issubclass(type(module), ModuleType)
        and exclusions.package_of(name) not in exclusions.KERNEL_PACKAGES
        and id(module) not in _places
        and "__notebook_names__" not in module_dict(module)
        and identity.is_importable_module(name)
    )


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """This makes many objects and no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def add(names: Iterable[str], *, late: bool = False) -> None:
    """Take the baseline of these modules, or of none. What two hold belongs to the first."""
    new: dict[str, Package] = {}
    with lock, _uncollected():
        try:
            _add(names, new, late=late)
        except BaseException:
            for package in set(new.values()):
                package.unmarked.clear()
                remove(package, new.keys() & package.modules.keys())
            raise


def _add(names: Iterable[str], new: dict[str, Package], *, late: bool) -> None:
    for name in names:
        if _is_watchable(name, module := sys.modules.get(name)):
            assert module
            package = new[name] = _package_for(name)
            package.is_late |= late
            package.modules[name] = module, module_dict(module).get("__spec__")
            _places[id(module)] = package, None, VARIABLES, name
            _set_aside(package, name, module)
    for name, package in new.items():
        if not (package.is_native or package.name in sys.stdlib_module_names):
            package.is_native = _has_native_code(package.modules[name][0])
    for name, package in sorted(new.items(), key=lambda pair: pair[1].is_own):
        record(package, [package.modules[name][0]])
    for package in set(new.values()):
        package.seal()


def absorb(package: Package, some: list[Change], name: str) -> None:
    """Make what importing `name` did to one object a part of its baseline."""
    owner, facet = some[0].owner, some[0].facet
    before = _originals[facet][id(owner)]
    if isinstance(before, list) and changes.between(owner, facet, before, some[0].old):
        return  # It had been changed already, and a list goes whole.
    after = _originals[facet][id(owner)] = changes.applied(before, some)
    new = (
        facets.slots_of(after)
        if isinstance(after, list)
        else [(c.key, c.new) for c in some if c.new is not changes.ABSENT]
    )
    placed = _place(package, owner, facet, new)
    for value in [*placed, *[owner] * isinstance(after, list)]:
        _made_by_imports.setdefault(id(value), []).append(name)
    record(package, placed)
    if not differences(owner, facet):
        del package.changed[id(owner), facet]
    package.seal()


def all_places() -> list[tuple[Package, Any, Facet, Any]]:
    """An owner comes before what it holds."""
    return list(_places.values())


def _forget(gone: set[int]) -> None:
    """These objects, and all that was placed under them, are not what a fresh import makes."""
    for key, (_, owner, *_) in list(_places.items()):
        if id(owner) in gone:
            gone.add(key)
    for package in {_places.pop(key)[0] for key in gone & _places.keys()}:
        package.unwatch(gone)
    tables: list[dict[int, Any]] = [*_originals.values(), _made_by_imports, _placed]
    for table in tables:
        for key in gone & table.keys():
            del table[key]


def correct(corrections: list[tuple[Any, Facet, Contents]]) -> list[Change]:
    """Replace originals that were taken too late. Returns what they had missed."""
    missed, gone = [], set()
    for owner, facet, contents in corrections:
        before = _originals[facet][id(owner)]
        missed += changes.between(owner, facet, contents, before)
        kept = dict(facets.slots_of(contents))
        for key, value in facets.slots_of(before):
            place = _places.get(id(value))
            if place and place[1] is owner and place[3] is key and kept.get(key) is not value:
                gone.add(id(value))
        if facet.is_fixed:
            continue
        _originals[facet][id(owner)] = contents
        _places[id(owner)][0].changed[id(owner), facet] = owner
    if gone:
        _forget(gone)
    return missed


def _held_by(some: set[Package]) -> Iterator[tuple[Place, object]]:
    """Each object that these packages' objects held, with the slot that held it."""
    for facet, originals in list(_originals.items()):
        for key, contents in list(originals.items()):
            if (place := _places.get(key)) and (package := place[0]) in some:
                owner = _placed[key] if key in _placed else package.modules[place[3]][0]
                for name, value in facets.slots_of(contents):
                    if type(value) not in paths.ATOMS:
                        yield Place(package, owner, facet, name), value


def rehome(former: dict[int, Package], some: set[Package]) -> set[Package]:
    """Give these objects, which have lost their places, to other packages that hold them."""
    heirs = set()
    for (package, owner, facet, key), value in _held_by(some) if former else ():
        if former.get(id(value), package) is not package and (
            placed := _place(package, owner, facet, [(key, value)])
        ):
            record(package, placed)
            package.seal()
            heirs.add(package)
    return heirs


def reclaim(some: set[Package], is_rebound: Callable[[Place], bool]) -> None:
    """A late baseline takes whoever first holds an object for its maker. Undo the likely errors:
    a name that was rebound to its sibling's value, and a holder as remote as `mock`'s patches."""
    remote = {}
    for slot, value in _held_by(some):
        place = place_of(value)
        if place and place.package is not slot.package and place.package.is_late:
            theirs, ours = len([*lineage(place.owner)]), len([*lineage(slot.owner)])
            if theirs > min(max(ours, 2), 3):
                remote[id(value)] = place.package
    if remote:
        _forget(set(remote))
        rehome(remote, some)
    for slot, value in _held_by(some):
        place = place_of(value)
        if place and place.owner is slot.owner and is_rebound(place) and not is_rebound(slot):
            _places[id(value)] = slot


def tables() -> list[dict[int, Any]]:
    """Its largest dicts. Their entries are replaced, and never changed."""
    return [_places, _placed, *_originals.values()]


def packages_by_id() -> dict[int, Package]:
    return {key: place[0] for key, place in _places.items()}


def remove(package: Package, names: set[str]) -> None:
    """Forget modules that have been run again, or taken out of `sys.modules`."""
    _forget({id(package.modules.pop(name)[0]) for name in names})


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
