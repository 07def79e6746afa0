"""Each module as its import left it, and what has changed in it since.

As an import ends, its modules are walked. Each object that the walk meets first is *placed*: its
holder is noted, so that the way to it from its module is known. What each placed object holds is
kept as its *original*. A change is a slot that no longer holds its original, judged by identity.

Looking must be harmless. So arrays, tensors and frames are held weakly and not read, and whatever
else is large is let go of, by `release`, once its module has let go of it.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base.collector import uncollected
from mpnb.namespace import identity, ownership
from mpnb.serialize import paths
from mpnb.state.modules import changes, exclusions, facets, native_state
from mpnb.state.modules.batches import Batch
from mpnb.state.modules.changes import UNKNOWN, Change, Weak
from mpnb.state.modules.facets import CLASS_ATTRIBUTES, VARIABLES, Contents, Facet, module_dict

LONG = 10_000  # The entries of a longer container are not looked into.
_BATCH, _MODULES_IN_A_BATCH = 512, 32
_OBJECTS_PER_MODULE, _OBJECTS_PER_OWN_MODULE = 1000, 20_000
_TABLE = 64  # Nor, in a native package, are those of a container this long.
_LONG_TEXT = 1 << 16
_SHARED_LIBRARIES = {id(getattr(ctypes, name, None)) for name in ("CDLL", "PyDLL", "WinDLL")}
_CONSTANTS = {
    *paths.ATOMS, frozenset, range, type(...), CodeType, BuiltinFunctionType,
    *map(type, [str.join, str.__add__, int.real, slice.start]),
}  # fmt: skip
_METHODS = {FunctionType, property, staticmethod, classmethod}
# By id, since a metaclass may have no hash.
_UNPLACED = frozenset(map(id, [*_CONSTANTS, ModuleType]))
_UNPLACED_IN_A_CLASS = _UNPLACED | frozenset(map(id, _METHODS))
_ATOMS = frozenset(map(id, paths.ATOMS))
_SIZED_CONSTANTS = frozenset(map(id, [str, bytes, tuple, frozenset]))
_FILE: Any = io.IOBase.__base__  # The real base class: checking against the abstract one is slow.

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


class _Heavy(NamedTuple):
    """A slot through which the baseline holds something large, or something with a finalizer."""

    place: Place
    value: Any
    length: int = 0


lock = threading.RLock()
packages: dict[str, Package] = {}
files: list[Weak] = []  # That imports opened.
_placed: dict[int, tuple[Any, Any]] = {}  # Each with its holder, or a module with its name.
_originals: dict[Facet, dict[int, Batch | Contents]] = collections.defaultdict(dict)
_made_by_imports: dict[int, tuple[str, ...]] = {}  # Other than their own modules'.
_heavy: dict[int, _Heavy] = {}

is_placed = _placed.__contains__  # By id.


def places_any(ids: dict[int, Any]) -> bool:
    return not ids.keys().isdisjoint(_placed.keys())


def own_packages() -> list[Package]:
    return [package for package in list(packages.values()) if package.is_own]


def strong(value: Any) -> Any:
    """What a slot of an original holds."""
    if type(value) is not Weak:
        return value
    return UNKNOWN if (found := value()) is None else found


def placed(key: int) -> Any:
    return strong(_placed.get(key, (UNKNOWN,))[0])


def holder_of(value: object) -> Any:
    return _placed.get(id(value), (None, None))[1]


def made_by_imports(value: object) -> tuple[str, ...]:
    return _made_by_imports.get(id(value), ())


def original(owner: Any, facet: Facet) -> Contents | None:
    if facet.is_fixed:
        return facet.read(owner) if id(owner) in _placed else None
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


def _keep(package: Package, facet: Facet, owners: list[Any], contents: list[Contents], size: int = _BATCH) -> None:
    for start in range(0, len(owners), size):
        batch = Batch(facet, owners[start : start + size], contents[start : start + size])
        package.batches.append(batch)
        _originals[facet].update(dict.fromkeys(map(id, batch.owners), batch))


def _keep_single(package: Package, owner: Any, facet: Facet, contents: Contents) -> None:
    package.singles[id(owner), facet], _originals[facet][id(owner)] = owner, contents


def _split(package: Package, batch: Batch, *, gone: Iterable[int] = ()) -> None:
    """Take out of a batch the objects that have changed, and those that are `gone`."""
    facet, owners, contents = batch.facet, [], []
    for owner, before in batch.items():
        if id(owner) in gone or _originals[facet].get(id(owner)) is not batch:
            continue
        if _holds(facet.read(owner), before):
            owners.append(owner)
            contents.append(before)
        else:
            _keep_single(package, owner, facet, before)
    # If none differs, one is written to in some other way, and smaller batches close in on it.
    if len(owners) == len(batch.owners) == 1:
        _keep_single(package, owners[0], facet, contents[0])
    else:
        size = len(owners) // 4 + 1 if len(owners) == len(batch.owners) else _BATCH
        _keep(package, facet, owners, contents, size)
    package.batches.remove(batch)


def _holds(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(changes.same, before, now)):
        return False
    return type(now) is list or all(map(changes.same, before.values(), now.values()))


def poll(package: Package) -> list[tuple[Any, Facet]]:
    """Its objects that may have changed. Call with `lock` held."""
    for batch in [batch for batch in package.batches if not batch.is_unchanged()]:
        _split(package, batch)
    return [(owner, facet) for (_, facet), owner in list(package.singles.items())]


def is_untouched(package: Package) -> bool:
    return not package.singles and all(map(Batch.is_unchanged, package.batches))


def changes_in(package: Package) -> list[Change]:
    with lock:
        return [change for owner, facet in poll(package) for change in differences(owner, facet)]


# Taking the baseline.


def _belongs_elsewhere(definition: Any, package: Package) -> bool:
    is_function = type(definition) is FunctionType
    if is_function and definition.__globals__.get("__name__") in package.modules:
        return False
    home = exclusions.home_of(definition)
    if home == package.name:
        return False
    if home == "__main__" or home in exclusions.KERNEL_PACKAGES:
        return True
    if is_function:  # A library's decorator may have made it for this package.
        return exclusions.package_of(definition.__module__) != package.name
    return home in sys.modules and not (package.is_own and not identity.is_importable(definition))


class _Walk:
    """Places what some objects of one package hold, and keeps their originals."""

    def __init__(self, package: Package) -> None:
        self.package, self._module = package, ""
        self._is_shallow = package.name in exclusions.PROCESS_PACKAGES
        self._is_thorough = package.is_own or not (package.is_native or self._is_shallow)
        self._limit = _OBJECTS_PER_OWN_MODULE if package.is_own else _OBJECTS_PER_MODULE
        self._owners: dict[Facet, list[Any]] = collections.defaultdict(list)
        self._contents: dict[Facet, list[Contents]] = collections.defaultdict(list)
        self._heavy: list[Any] = []
        self._weakened: Contents | None = None  # The last that was given a weak reference.

    def place(self, owner: Any, facet: Facet, contents: Any, keys: Any = None) -> list[Any]:
        """Returns the values that had no place yet. Data among them becomes weak in `contents`."""
        package, new, in_class = self.package, [], facet is CLASS_ATTRIBUTES
        # `%autoreload` changes methods in place. In a library, they are most of its objects.
        skips_methods = (in_class and not package.is_own) or self._is_shallow
        skipped = _UNPLACED_IN_A_CLASS if skips_methods else _UNPLACED
        slots = facets.slots_of(contents) if keys is None else ((k, contents[k]) for k in keys)
        for key, value in slots:
            kind = type(value)
            if id(kind) in skipped:
                continue
            if id(value) in _placed:
                self._weaken(contents, value, key)
                continue
            if facet.is_named and (
                key in facet.machinery or (in_class and facets.describes_class(key, value))
            ):
                continue
            if kind is tuple:
                if _ATOMS.issuperset(map(id, map(type, value))):
                    continue
            elif kind is FunctionType or issubclass(kind, type):
                if _belongs_elsewhere(value, package):
                    continue
            elif issubclass(kind, ModuleType) or kind is Weak or value is UNKNOWN:
                continue
            elif native_state.is_data_type(kind):
                self._place_data(value, owner)
                self._weaken(contents, value, key)
                continue
            _placed[id(value)] = value, owner
            new.append(value)
        return new

    def _weaken(self, contents: Any, value: object, key: object) -> None:
        if type(weak := _placed[id(value)][0]) is Weak:
            contents[key], self._weakened = weak, contents

    def _place_data(self, value: Any, owner: Any) -> None:
        key, is_foreign = id(value), native_state.is_foreign_memory(value)
        if not is_foreign and native_state.is_watchable(value):
            _placed[key] = value, owner
            if type(owner) is ModuleType:
                self.package.with_data.add(self._module)
            self._add(value, native_state.BYTES, native_state.BYTES.read(value))
            return
        tables = _placed, self.package.data, _made_by_imports
        can_be_weak = type(value).__weakrefoffset__
        _placed[key] = Weak(value, functools.partial(_pop, tables, key)) if can_be_weak else value, owner
        if not is_foreign:
            self.package.data[key] = self._module
        self._heavy.append(owner if can_be_weak else value)

    def _add(self, owner: Any, facet: Facet, contents: Contents) -> None:
        self._owners[facet].append(owner)
        self._contents[facet].append(contents)

    def visit(self, module: str, waiting: list[Any]) -> None:
        """Keep the originals of these placed objects, and of what they hold in turn."""
        self._module, is_own = module, self.package.is_own
        for count, owner in enumerate(waiting):
            kind, has_room = type(owner), is_own or len(waiting) < self._limit
            if kind is FunctionType and not self._is_thorough:
                waiting += self._visit_bare_function(owner)
            elif count > self._limit and is_own and _is_container(owner):
                self._note_data(owner)
            elif owner is not exclusions.FINALIZERS:
                for facet in facets_of(owner):
                    waiting += self._visit_facet(owner, facet, has_room=has_room)
                if kind is not FunctionType:
                    self._note_resources(owner, kind)
        self.package.size += len(waiting)

    def _visit_bare_function(self, function: Any) -> list[Any]:
        """Of a native package, most of whose objects are inside its decorators."""
        new: list[Any] = []
        if (attributes := vars(function)) and "__wrapped__" in attributes:
            return new
        if function.__defaults__ or function.__kwdefaults__:
            new += self._visit_facet(function, facets.FUNCTION, has_room=True)
        if attributes:
            new += self._visit_facet(function, facets.FUNCTION_ATTRIBUTES, has_room=True)
        if function.__closure__:
            new += self._visit_facet(function, facets.CLOSURE, has_room=True)
        return new

    def _visit_facet(self, owner: Any, facet: Facet, *, has_room: bool) -> list[Any]:
        try:
            contents = facet.read(owner)
        except Exception:  # A half-made object, or one that another thread is changing.
            return []
        if len(contents) >= LONG and not facet.is_named:
            self._visit_long(owner, facet, contents)
            return []
        is_open = has_room and (self._is_thorough or facet.is_named or len(contents) < _TABLE)
        new = self.place(owner, facet, contents) if is_open and contents else []
        if type(facet) is native_state.Generator:
            self.package.random[id(owner)] = self._module
            self.package.with_data.add(self._module)
        if contents is self._weakened and not facet.is_fixed:
            _keep_single(self.package, owner, facet, contents)
        elif not facet.is_fixed:
            self._add(owner, facet, contents)
        return new

    def _note_resources(self, owner: Any, kind: type) -> None:
        if issubclass(kind, _FILE):
            files.append(Weak(owner))
        if not self.package.is_own:
            return
        if exclusions.home_of_class(kind) == self.package.name:
            self._add(owner, facets.CLASS, facets.CLASS.read(owner))
        if issubclass(kind, ModuleType):
            for name, value in list(module_dict(owner).items()):
                if id(type(value)) in _SIZED_CONSTANTS and len(value) >= _LONG_TEXT:
                    _heavy[id(value)] = _Heavy(Place(owner, VARIABLES, name), value)
        elif not issubclass(kind, type) and _may_be_heavy(kind):
            self._heavy.append(owner)

    def _note_data(self, owner: object) -> None:
        self.package.data[id(owner)] = self._module
        self._heavy.append(owner)

    def _visit_long(self, owner: Any, facet: Facet, contents: Any) -> None:
        values = contents if type(contents) is list else contents.values()
        kinds = set(map(id, map(type, values)))
        if self.package.is_own and (id(float) in kinds or not kinds <= _ATOMS):
            self._note_data(owner)
            return
        self._heavy.append(owner)
        if not facet.is_fixed:
            _keep(self.package, facet, [owner], [contents])

    def finish(self) -> None:
        for facet, owners in self._owners.items():
            size = _MODULES_IN_A_BATCH if facet is VARIABLES else _BATCH
            _keep(self.package, facet, owners, self._contents[facet], size)
        for value in self._heavy:
            _note_heavy(value)


def _pop(tables: Iterable[dict[int, Any]], key: int, _reference: object) -> None:
    for table in tables:
        table.pop(key, None)


def _is_container(value: object) -> bool:
    return type(value) is list or type(value) is dict or type(value) is set


@facets.per_type
def _may_be_heavy(kind: type) -> bool:
    has_finalizer = any("__del__" in facets.class_dict(base) for base in facets.bases_of(kind))
    is_stock = exclusions.home_of_class(kind) in sys.stdlib_module_names
    return has_finalizer or not (is_stock or facets.shows_all_its_state(kind))


def _note_heavy(value: Any) -> None:
    """Note every slot on the way to it."""
    length = len(value) if _is_container(value) and len(value) >= LONG else 0
    while id(value) not in _heavy and (place := place_of(value)) and place.owner is not None:
        _heavy[id(value)] = _Heavy(place, value, length)
        value, length = place.owner, 0


def is_extension(value: object) -> bool:
    namespace = module_dict(value) if issubclass(type(value), ModuleType) else {}
    file = namespace.get("__file__")
    return type(file) is str and file.endswith(tuple(EXTENSION_SUFFIXES))


def _has_native_code(module: ModuleType, kinds: set[int], package: Package) -> bool:
    """Itself, or as the Python face of a shared library or of another package's extension."""
    if is_extension(module) or not _SHARED_LIBRARIES.isdisjoint(kinds):
        return True
    return not package.is_own and any(
        is_extension(value) and exclusions.package_of(value.__name__) not in sys.stdlib_module_names
        for value in list(module_dict(module).values())
        if type(value) is ModuleType
    )


def _is_watchable(name: str, module: object) -> bool:
    return (
        issubclass(type(module), ModuleType)
        and exclusions.package_of(name) not in exclusions.KERNEL_PACKAGES
        and id(module) not in _placed
        and "__notebook_names__" not in module_dict(module)
        and identity.is_importable_module(name)
    )


def _enlist(name: str, module: ModuleType) -> Package:
    top = exclusions.package_of(name)
    package = packages.get(top) or packages.setdefault(top, Package(top, is_own=False))
    package.is_own |= ownership.is_users(name)  # A namespace package has no file of its own.
    if name in package.modules:
        remove(package, {name})
    namespace = module_dict(module)
    package.modules[name], _placed[id(module)] = (module, namespace.get("__spec__")), (module, name)
    for key in exclusions.LEFT_ALONE.get(name, ()):  # Placed, so that they are not walked.
        if id(type(value := namespace.get(key))) not in _ATOMS:
            _placed.setdefault(id(value), (value, module))
    if top not in sys.stdlib_module_names:
        kinds = set(map(id, map(type, list(namespace.values()))))
        package.is_native = package.is_native or _has_native_code(module, kinds, package)
        if id(float) in kinds:
            package.with_data.add(name)
    return package


def add(names: Iterable[str]) -> None:
    """Take the baseline of these modules, or of none. What two hold belongs to the first."""
    new: dict[str, Package] = {}
    with lock, uncollected():
        try:
            for name in names:
                if _is_watchable(name, module := sys.modules.get(name)):
                    new[name] = _enlist(name, module)  # type: ignore[arg-type]
            walks = {package: _Walk(package) for package in new.values()}
            for name, package in sorted(new.items(), key=lambda pair: pair[1].is_own):
                walks[package].visit(name, [package.modules[name][0]])
            for walk in walks.values():
                walk.finish()
        except BaseException:
            for package in set(new.values()):
                remove(package, new.keys() & package.modules.keys())
            raise


def _revise(package: Package, owner: Any, facet: Facet, contents: Contents) -> None:
    before = _originals[facet][id(owner)]
    _keep_single(package, owner, facet, contents)
    if isinstance(before, Batch):
        _split(package, before)


def absorb(package: Package, some: list[Change], maker: str) -> bool:
    """Make what the import of `maker` did to one object a part of its original."""
    owner, facet = some[0].owner, some[0].facet
    if (before := original(owner, facet)) is None:
        return False
    if isinstance(before, list) and changes.between(owner, facet, before, some[0].old):
        return False  # It had been changed already, and a list goes whole.
    after = changes.applied(before, some)
    keys = None if isinstance(after, list) else [c.key for c in some if c.new is not changes.ABSENT]
    walk = _Walk(package)
    new = walk.place(owner, facet, after, keys)
    _revise(package, owner, facet, after)
    for value in [*new, *[owner] * isinstance(after, list)]:
        _made_by_imports[id(value)] = (*made_by_imports(value), maker)
    walk.visit(module_of(owner), new)
    walk.finish()
    return True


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
    stale = {id(found): found for table in _originals.values() for key in gone if isinstance(found := table.get(key), Batch)}
    for batch in stale.values():
        _split(package, batch, gone=gone)
    tables: list[dict[int, Any]] = [*_originals.values(), _placed, _made_by_imports, _heavy]
    for key in gone:
        _pop([*tables, package.data, package.random], key, None)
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
    _revise(package, owner, facet, after)
    kept = {id(strong(value)) for _, value in facets.slots_of(after)}
    return _forget(package, [v for v in displaced if holder_of(v) is owner and id(v) not in kept])


def holders_of(objects: dict[int, Any], among: Iterable[Package]) -> Iterator[tuple[Any, list[str]]]:
    """The modules whose imports left any of these objects in their variables, with those names."""
    for package in among if objects else ():
        for module, _ in list(package.modules.values()):
            variables: Any = original(module, VARIABLES) or {}
            if names := [name for name, value in variables.items() if id(strong(value)) in objects]:
                yield module, names


def rehome(objects: dict[int, Any], among: Iterable[Package]) -> None:
    """Place these again, under other modules that hold them."""
    for module, names in holders_of(objects, among):
        if package := package_holding(module):
            walk = _Walk(package)
            walk.visit(module_of(module), walk.place(module, VARIABLES, original(module, VARIABLES), names))
            walk.finish()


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


def _is_still_held(heavy: _Heavy) -> bool:
    owner, facet, key = heavy.place
    try:
        return facet.get(owner, key) is heavy.value
    except LookupError:
        return False


def release() -> None:
    """Stop holding the large objects that their modules have replaced, deleted or emptied."""
    with lock:
        for key, heavy in list(_heavy.items()):
            is_emptied = heavy.length and len(heavy.value) < heavy.length / 2
            if key not in _heavy or (_is_still_held(heavy) and not is_emptied):
                continue
            others = list(holders_of({key: heavy.value}, own_packages()))
            now = (module_dict(module).get(name) for module, names in others for name in names)
            if is_emptied or not any(value is heavy.value for value in now):
                del _heavy[key]
                for module, names in others:
                    correct(module, VARIABLES, dict.fromkeys(names, UNKNOWN))
                correct(heavy.place.owner, heavy.place.facet, {heavy.place.key: UNKNOWN})


def per_thread_parts() -> list[tuple[Any, Facet]]:
    """The watched objects that read differently in each thread."""
    some = facets.THREAD_LOCAL, facets.CONTEXT_VALUE
    return [(placed(key), facet) for facet in some for key in list(_originals[facet])]


def tables() -> list[dict[int, Any]]:
    """Its largest dicts. Their entries are replaced, and never changed."""
    return [_placed, *_originals.values()]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
