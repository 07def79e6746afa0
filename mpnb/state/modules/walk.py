"""Takes the baseline of modules: places the objects that they hold, and keeps their originals.

The walk goes breadth first from each module, in the kernel and in workers alike. It is thorough for
the user's packages and for libraries in Python. For native packages, and those that describe the
process, it skips more.
"""

from __future__ import annotations

import _thread
import collections
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from mpnb.base.collector import gc_paused
from mpnb.namespace import identity, ownership
from mpnb.serialize import paths
from mpnb.serialize.paths import FILE
from mpnb.state.modules import accessors, baseline, batches, changes, exclusions, native_state
from mpnb.state.modules.accessors import (
    CLASS_ATTRIBUTES,
    VARIABLES,
    Accessor,
    module_dict,
)
from mpnb.state.modules.baseline import Package, Place
from mpnb.state.modules.changes import UNKNOWN, Change, Weak

_MODULES_IN_A_BATCH = 32
_OBJECTS_PER_MODULE = 1000  # Past this many, no more are placed.
_OBJECTS_PER_OWN_MODULE = 20_000  # Past this many, containers count as data.
_TABLE = 64  # In a native package, the entries of a container this long are not looked into.
_LONG_TEXT = 1 << 16  # A constant this long is let go of when its module lets go of it.
_SHARED_LIBRARIES = {id(getattr(ctypes, name, None)) for name in ("CDLL", "PyDLL", "WinDLL")}
_CONSTANTS = {
    *paths.ATOMS, frozenset, range, type(...), CodeType, BuiltinFunctionType,
    *map(type, [str.join, str.__add__, int.real, slice.start]),
}  # fmt: skip
_METHODS = {FunctionType, property, staticmethod, classmethod}
# These sets hold the ids of types, since a metaclass may have no hash.
_UNPLACED = frozenset(map(id, [*_CONSTANTS, ModuleType]))
_UNPLACED_IN_A_CLASS = _UNPLACED | frozenset(map(id, _METHODS))
_SIZED_CONSTANTS = frozenset(map(id, [str, bytes, tuple, frozenset]))
_LOCKS = id(_thread.LockType), id(_thread.RLock)
_are_atoms = paths.ATOM_IDS.issuperset  # It takes the ids of types.


def _belongs_elsewhere(definition: Any, package: Package) -> bool:
    """Whether a function or class is another package's, and so is not to be placed in this one."""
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


class _Kind:
    """What the walk must know of one type, so that it need not ask for each instance."""

    __slots__ = "accessors", "is_class", "is_data", "is_local", "is_resource", "is_unplaced"

    def __init__(self, kind: type) -> None:
        self.is_class = issubclass(kind, type)
        self.is_unplaced = kind is Weak or issubclass(kind, ModuleType)
        self.is_data = native_state.is_data_type(kind)
        self.is_local = "<locals>" in accessors.qualified_name_of(kind)
        self.is_resource = issubclass(kind, FILE) or id(kind) in _LOCKS
        self.accessors = baseline.accessors_of_instances(kind)


_kind_of: Callable[[type], _Kind] = accessors.per_type(_Kind)


class _Walk:
    """Places what the objects of one package hold, and keeps their originals.

    It sees every object of every import, so its loops make as few calls as they can.
    """

    def __init__(self, package: Package) -> None:
        self.package = package
        self._module = ""  # The one that is being walked.
        self._is_shallow = package.name in exclusions.PROCESS_PACKAGES
        self._is_thorough = package.is_own or not (package.is_native or self._is_shallow)
        self._limit = _OBJECTS_PER_OWN_MODULE if package.is_own else _OBJECTS_PER_MODULE
        self._skipped = _UNPLACED_IN_A_CLASS if self._is_shallow else _UNPLACED
        # `%autoreload` changes methods in place. In a library, they are most of its objects.
        self._skipped_in_a_class = self._skipped if package.is_own else _UNPLACED_IN_A_CLASS
        # Each owner, followed by its original.
        self._unbatched: dict[Accessor, list[Any]] = collections.defaultdict(list)
        self._heavy: list[object] = []  # What the baseline must not keep alive for long.

    def place(
        self, owner: object, accessor: Accessor, contents: Any, new: list[object], keys: Any = None
    ) -> bool:
        """Place the values under `keys`, or all of them, and add to `new` those to be visited.

        Large data is replaced in `contents` by a weak reference. Returns whether any was.
        """
        # `slots_of` and `put_in_place` are written out here, as calling them slows the whole walk.
        placed, holders, machinery = baseline.placed, baseline.holders, accessor.machinery
        in_class = accessor is CLASS_ATTRIBUTES
        skipped = self._skipped_in_a_class if in_class else self._skipped
        commonest = FunctionType if skipped is _UNPLACED_IN_A_CLASS else int  # After `str`.
        is_weakened = False
        if keys is not None:
            slots: Any = ((key, contents[key]) for key in keys)
        else:
            slots = contents.items() if type(contents) is dict else enumerate(contents)
        for key, value in slots:
            kind = type(value)
            if kind is str or kind is commonest or id(kind) in skipped:
                continue
            if machinery and key in machinery:
                continue
            address = id(value)
            if address not in placed:
                if in_class and accessors.describes_class(key, value):
                    continue
                if kind is tuple:
                    if _are_atoms(map(id, map(type, value))):
                        continue
                elif kind is FunctionType:
                    if _belongs_elsewhere(value, self.package):
                        continue
                elif kind is not list and kind is not dict:
                    known = _kind_of(kind)
                    if known.is_unplaced or value is UNKNOWN:
                        continue
                    if known.is_class and _belongs_elsewhere(value, self.package):
                        continue
                    if known.is_data:
                        self._place_data(value, owner)
                if address not in placed:
                    holders[address], placed[address] = owner, value
                    new.append(value)
                    continue
            if type(placed[address]) is Weak:
                contents[key], is_weakened = placed[address], True
        return is_weakened

    def _place_data(self, value: object, owner: object) -> None:
        """Place an array, a tensor or a frame. Only a small buffer is watched."""
        key = id(value)
        is_foreign = native_state.is_foreign_memory(value)
        if not is_foreign and native_state.is_watchable(value):
            baseline.put_in_place(key, value, owner)
            if type(owner) is ModuleType:
                self.package.with_data.add(self._module)
            self._unbatched[native_state.BYTES] += value, native_state.BYTES.read(value)
            return
        tables = baseline.placed, baseline.holders, self.package.data, baseline.makers
        can_be_weak = type(value).__weakrefoffset__
        on_freed = functools.partial(accessors.drop_key, tables, key)
        baseline.put_in_place(key, Weak(value, on_freed) if can_be_weak else value, owner)
        if not is_foreign:
            self.package.data[key] = self._module
        self._heavy.append(owner if can_be_weak else value)

    def _make_batches(self, *, only_full: bool) -> None:
        """Store the originals that have gathered, since they take less memory in batches."""
        for accessor, pairs in self._unbatched.items():
            size = _MODULES_IN_A_BATCH if accessor is VARIABLES else batches.SIZE
            if end := len(pairs) - (len(pairs) % (2 * size) if only_full else 0):
                made = batches.batches_of(accessor, pairs[:end:2], pairs[1:end:2], size)
                baseline.keep(self.package, made)
                del pairs[:end]

    def visit(self, module: str, waiting: list[Any]) -> None:
        """Keep the originals of these placed objects, and of what they hold in turn."""
        self._module = module
        is_own, limit, visit_accessor = self.package.is_own, self._limit, self._visit_accessor
        for count, owner in enumerate(waiting):  # It grows as the loop goes.
            kind = type(owner)
            if kind is FunctionType and not self._is_thorough:
                # Most of a native package's objects are inside its decorators, so skip wrappers.
                if "__wrapped__" not in (attributes := owner.__dict__):
                    if owner.__defaults__ or owner.__kwdefaults__:
                        visit_accessor(owner, accessors.FUNCTION, waiting, True)
                    if attributes:
                        visit_accessor(owner, accessors.FUNCTION_ATTRIBUTES, waiting, True)
                    if owner.__closure__:
                        visit_accessor(owner, accessors.CLOSURE, waiting, True)
            elif is_own and count > limit and _is_container(owner):
                self._note_data(owner)
            elif owner is not exclusions.FINALIZERS:
                known, has_room = _kind_of(kind), is_own or len(waiting) < limit
                parts = known.accessors
                for accessor in accessors.of_definition(owner) if parts is None else parts:
                    visit_accessor(owner, accessor, waiting, has_room)
                if known.is_local or (is_own and kind is not FunctionType):
                    self._visit_class_of(owner, kind, waiting)
                if known.is_resource or (is_own and kind is not FunctionType):
                    self._note_resources(owner, kind)
        self.package.size += len(waiting)
        self._make_batches(only_full=True)

    def _visit_accessor(
        self, owner: object, accessor: Accessor, new: list[object], has_room: bool
    ) -> None:
        """Keep one original, and add to `new` the objects in it that are newly placed."""
        try:
            contents = accessor.read(owner)
        except Exception:  # A half-made object, or one that another thread is changing.
            return
        is_open = has_room
        if not accessor.is_named and len(contents) >= _TABLE:
            if len(contents) >= baseline.LONG:
                self._visit_long(owner, accessor, contents)
                return
            is_open = has_room and self._is_thorough
        is_weakened = is_open and contents and self.place(owner, accessor, contents, new)
        if accessor.is_fixed:
            return
        if type(accessor) is native_state.Generator:
            self.package.random[id(owner)] = self._module
            self.package.with_data.add(self._module)
        if is_weakened:
            baseline.keep_single(self.package, owner, accessor, contents)
        else:
            self._unbatched[accessor] += owner, contents

    def _visit_class_of(self, owner: object, kind: type, new: list[object]) -> None:
        """Watch which class an object has, and place that class if it is a local one.

        A class that was made for one object holds part of that object's state.
        """
        is_local = _kind_of(kind).is_local and not baseline.is_placed(id(kind))
        is_watched = is_local or self.package.is_own
        if is_watched and exclusions.home_of_class(kind) == self.package.name:
            contents = accessors.CLASS.read(owner)
            if is_local:
                self.place(owner, accessors.CLASS, contents, new)
            self._unbatched[accessors.CLASS] += owner, contents

    def _note_resources(self, owner: Any, kind: type) -> None:
        """Note an object that is a file, a library's lock, or something heavy of the user's."""
        if issubclass(kind, FILE):
            baseline.files.append(Weak(owner))
        if not self.package.is_own:
            if id(kind) in _LOCKS:
                baseline.locks.append(owner)
            return
        if issubclass(kind, ModuleType):
            for name, value in list(module_dict(owner).items()):
                if id(type(value)) in _SIZED_CONSTANTS and len(value) >= _LONG_TEXT:
                    place = Place(owner, VARIABLES, name)
                    baseline.heavy_slots[id(value)] = baseline.Heavy(place, value)
        elif not issubclass(kind, type) and _may_be_heavy(kind):
            self._heavy.append(owner)

    def _note_data(self, owner: object) -> None:
        self.package.data[id(owner)] = self._module
        self._heavy.append(owner)

    def _visit_long(self, owner: object, accessor: Accessor, contents: Any) -> None:
        """Watch a long container without placing its entries, or else count it as data."""
        values = contents if type(contents) is list else contents.values()
        kinds = set(map(id, map(type, values)))
        if self.package.is_own and (id(float) in kinds or not kinds <= paths.ATOM_IDS):
            self._note_data(owner)
            return
        self._heavy.append(owner)
        if not accessor.is_fixed:
            baseline.keep(self.package, batches.batches_of(accessor, [owner], [contents]))

    def finish(self) -> None:
        """Store the last batches, and note the slots that lead to heavy objects."""
        self._make_batches(only_full=False)
        for value in self._heavy:
            _note_heavy(value)


def _is_container(value: object) -> bool:
    return type(value) is list or type(value) is dict or type(value) is set


@accessors.per_type
def _may_be_heavy(kind: type) -> bool:
    """Whether this class's instances have a finalizer, or may hold memory that cannot be seen."""
    has_finalizer = any(
        "__del__" in accessors.class_dict(base) for base in accessors.bases_of(kind)
    )
    is_stock = exclusions.home_of_class(kind) in sys.stdlib_module_names
    return has_finalizer or not (is_stock or accessors.shows_all_its_state(kind))


def _note_heavy(value: Any) -> None:
    """Note every slot on the way to a heavy object, for `baseline.release`."""
    length = len(value) if _is_container(value) and len(value) >= baseline.LONG else 0
    while id(value) not in baseline.heavy_slots:
        place = baseline.place_of(value)
        if place is None or place.owner is None:
            return
        baseline.heavy_slots[id(value)] = baseline.Heavy(place, value, length)
        value, length = place.owner, 0


def is_extension(value: object) -> bool:
    namespace = module_dict(value) if issubclass(type(value), ModuleType) else {}
    file = namespace.get("__file__")
    return type(file) is str and file.endswith(tuple(EXTENSION_SUFFIXES))


def _kinds_in(module: ModuleType) -> Iterator[int]:
    """Yield the id of the type of each of a module's variables."""
    return map(id, map(type, list(module_dict(module).values())))


def _has_native_code(module: ModuleType, package: Package) -> bool:
    """Whether a module is an extension, or the Python face of one or of a shared library."""
    if is_extension(module) or not _SHARED_LIBRARIES.isdisjoint(_kinds_in(module)):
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
        and not baseline.is_placed(id(module))
        and "__notebook_names__" not in module_dict(module)
        and identity.is_importable_module(name)
    )


def _register(name: str, module: ModuleType) -> Package:
    """Enter a module in its package's record, ready to be walked."""
    top = exclusions.package_of(name)
    package = baseline.packages.get(top)
    if package is None:
        package = baseline.packages.setdefault(top, Package(top, is_own=False))
    package.is_own |= ownership.is_users(name)  # A namespace package has no file of its own.
    if name in package.modules:
        baseline.remove(package, {name})
    namespace = module_dict(module)
    package.modules[name] = module, namespace.get("__spec__")
    baseline.put_in_place(id(module), module, name)
    for key in exclusions.LEFT_ALONE.get(name, ()):  # Placed, so that they are not walked.
        value = namespace.get(key)
        if id(type(value)) not in paths.ATOM_IDS and not baseline.is_placed(id(value)):
            baseline.put_in_place(id(value), value, module)
    if not (package.is_native or top in sys.stdlib_module_names):
        package.is_native = _has_native_code(module, package)
    return package


def add(names: Iterable[str]) -> None:
    """Take the baseline of all these modules or, on a failure, of none.

    What two modules hold belongs to the first, and libraries are walked before the user's modules.
    """
    new: dict[str, Package] = {}
    with baseline.lock, gc_paused():
        try:
            for name in names:
                if _is_watchable(name, module := sys.modules.get(name)):
                    new[name] = _register(name, module)  # type: ignore[arg-type]
            walks = {package: _Walk(package) for package in new.values()}
            for name, package in sorted(new.items(), key=lambda pair: pair[1].is_own):
                module, _ = package.modules[name]
                if package.name not in sys.stdlib_module_names and id(float) in _kinds_in(module):
                    package.with_data.add(name)
                walks[package].visit(name, [module])
            for walk in walks.values():
                walk.finish()
        except BaseException:
            for package in set(new.values()):
                baseline.remove(package, new.keys() & package.modules.keys())
            raise


def absorb(package: Package, effects: list[Change], makers: list[str]) -> bool:
    """Make what the imports of `makers` did to one object a part of its baseline.

    Returns whether that could be done.
    """
    owner, accessor = effects[0].owner, effects[0].accessor
    if (before := baseline.original(owner, accessor)) is None:
        return False
    if isinstance(before, list) and changes.between(owner, accessor, before, effects[0].old):
        return False  # It had been changed already, and a list goes whole.
    after = changes.applied(before, effects)
    keys = (
        None if isinstance(after, list) else [c.key for c in effects if c.new is not changes.ABSENT]
    )
    walk = _Walk(package)
    new: list[object] = []
    walk.place(owner, accessor, after, new, keys)
    baseline.revise(package, owner, accessor, after)
    made = [*new, owner] if isinstance(after, list) else new
    for value in made:
        baseline.makers[id(value)] = (*baseline.made_by_imports(value), *makers)
    walk.visit(baseline.module_of(owner), new)
    walk.finish()
    return True


def rehome(objects: dict[int, object]) -> None:
    """Place these objects again, under other modules that hold them."""
    for module, names in baseline.holders_of(objects, list(baseline.packages.values())):
        if package := baseline.package_holding(module):
            walk = _Walk(package)
            new: list[object] = []
            walk.place(module, VARIABLES, baseline.original(module, VARIABLES), new, names)
            walk.visit(baseline.module_of(module), new)
            walk.finish()
