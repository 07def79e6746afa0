"""Which of a package's changes follow to workers, and which are warned of.

A package in Python gives them all, or none. One with native code may keep in Python a flag that
stands for state in C, so it gives only what is public or *configured*: a name that its own code
never assigns, what holds the user's code, and what a public function stored from its arguments.
Only what was configured is worth a warning. The rest, a worker makes for itself on first use.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.namespace import identity, ownership
from mpnb.namespace.cells import record
from mpnb.serialize import caches, paths
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import accessors, baseline, exclusions, library_code, native_state
from mpnb.state.modules.accessors import VARIABLES, Accessor
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change, new_values

_NAMED_AT_MOST = 3
_SEARCH_LIMIT = 300


# What is no change at all, as far as workers go.


def is_noise(change: Change) -> bool:
    return _is_kernels(change) or _is_derived(change)


def _is_kernels(change: Change) -> bool:
    """The shell's doing, or mpnb's, or a setting that follows some other way."""
    module = baseline.module_of(change.owner) if change.accessor is VARIABLES else ""
    if module and change.key in exclusions.LEFT_ALONE.get(module, ()):
        return True
    values = [change.old] if change.new is ABSENT else new_values(change)[:_SEARCH_LIMIT]
    homes = {exclusions.home_of(value) for value in values if type(value) not in paths.ATOMS}
    return bool(homes) and homes <= exclusions.KERNEL_PACKAGES - {"__main__", "__mp_main__"}


def _is_derived(change: Change) -> bool:
    """What a worker works out for itself: a lazy import or attribute, or a hash."""
    owner, accessor, key, old, new, _ = change
    if not accessor.is_named:
        return False
    if key in _hashed_names(type(owner)):
        return True
    if (
        accessor is accessors.THREAD_LOCAL
        and callable(new)
        and key in _initialized_names(type(owner))
    ):
        return type(new) is type(old) and not holds_users_code(change)  # Made anew for each thread.
    is_imported = issubclass(type(new), ModuleType) or identity.is_definition(new)
    if is_imported and "lazy" in f"{exclusions.home_of(old)}.{type(old).__name__}".lower():
        return not _is_users(new)  # A proxy has given way to what it stood for.
    if old is not ABSENT or type(new) in paths.ATOMS:
        return False
    if accessor is VARIABLES and issubclass(type(new), ModuleType):
        return sys.modules.get(f"{baseline.module_of(owner)}.{key}") is new
    tables = [accessors.class_dict(base) for base in accessors.bases_of(type(owner))]
    tables += [accessors.module_dict(owner)] if accessor is VARIABLES else []
    look_up = next((table["__getattr__"] for table in tables if "__getattr__" in table), None)
    if type(look_up) is not FunctionType:
        return False
    # `__getattr__` has kept what it found.
    can_keep = not {"setattr", "globals", "__dict__", "vars"}.isdisjoint(look_up.__code__.co_names)
    home = exclusions.home_of(new)
    return can_keep and home in (
        exclusions.home_of(look_up),
        exclusions.package_of(baseline.module_of(owner)),
    )


def _names_assigned_by(method_name: str, kind: type) -> frozenset[str]:
    methods = (accessors.class_dict(base).get(method_name) for base in accessors.bases_of(kind))
    codes = (method.__code__ for method in methods if type(method) is FunctionType)
    return frozenset().union(*(library_code.study(code).assigns for code in codes))


_hashed_names = accessors.per_type(functools.partial(_names_assigned_by, "__hash__"))
_initialized_names = accessors.per_type(functools.partial(_names_assigned_by, "__init__"))


# What a change is.


def _is_users(value: object) -> bool:
    home = exclusions.home_of(value)
    package = baseline.packages.get(home)
    return home == "__main__" or bool(package and package.is_own)


def _parts_of(change: Change) -> Iterator[Any]:
    """Its new values, and the nearest of what they hold, up to what an import made."""
    waiting, seen = new_values(change)[-_SEARCH_LIMIT:], set()
    for value in itertools.islice(waiting, 2 * _SEARCH_LIMIT):
        if type(value) in paths.ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if baseline.is_placed(id(value)) or issubclass(type(value), ModuleType):
            continue
        if issubclass(type(value), type):  # A library may have made it for a class of the user's.
            if not (identity.is_native(value) or _is_users(value)):
                waiting += [*accessors.bases_of(value)[1:], *accessors.class_dict(value).values()]
            continue
        for accessor in (
            accessors.of_definition(value)
            if type(value) is FunctionType
            else baseline.accessors_of(value)
        ):
            if _is_short(value):
                contents = accessor.read(value)
                waiting += [*contents, *contents.values()] if type(contents) is dict else contents


def _is_short(value: Any) -> bool:
    return type(value) not in (list, dict, set, tuple) or len(value) < baseline.LONG


def holds_users_code(change: Change) -> bool:
    return any(map(_is_users, _parts_of(change)))


def is_process_bound(change: Change) -> bool:
    """Whether it holds a thread, a process, a thread's queue or a resource that no import made."""
    kinds = (type(part) for part in _parts_of(change) if not baseline.is_placed(id(part)))
    return isinstance(change.accessor, native_state.Use) or any(
        exclusions.is_running(kind) or exclusions.owns_a_resource(kind) for kind in kinds
    )


class _Verdict:
    """What the package's code says of one slot. Each answer is worked out on first use."""

    def __init__(self, package: Package, owner: Any, accessor: Accessor, key: object) -> None:
        line = baseline.lineage(owner)[:-1]  # The last is the module's own.
        self.package, self._owners = package, [owner, *(place.owner for place in line)]
        steps = [(accessor, key), *((place.accessor, place.key) for place in line)]
        named = [(f, k) for f, k in steps if f.is_named or f is accessors.CLOSURE]
        names = [str(k) for f, k in named if f is not accessors.FUNCTION]
        self.name = names[0] if names else ""
        self.is_in_place = not accessor.is_named and steps[1:2] != [(accessors.CLOSURE, self.name)]
        self._names, self._is_in_closure = names, any(f is accessors.CLOSURE for f, _ in named)

    @functools.cached_property
    def is_public(self) -> bool:
        """Whether public names lead to it, from its module or from a package that exports it."""
        is_hidden = self._is_in_closure or any(name.startswith("_") for name in self._names[:-1])
        return not is_hidden and self.is_in_public_variable

    @functools.cached_property
    def is_in_public_variable(self) -> bool:
        variable = self._names[-1] if self._names else "_"
        module = baseline.module_of(self._owners[0])
        if "._" not in f".{module}.{variable}":
            return True
        if len(self._owners) < 2:
            return False
        parents = itertools.accumulate(module.split("."), "{}.{}".format)
        tables = (
            vars(sys.modules[name])
            for name in parents
            if "._" not in f".{name}" and name in sys.modules
        )
        exported = (
            value for table in tables for name, value in list(table.items()) if name[:1] != "_"
        )
        held = self._owners[-2]
        return any(value is held for value in exported) or library_code.is_returned_by_a_getter(
            variable, module
        )

    @functools.cached_property
    def _nearby(self) -> list[library_code.Function]:
        return library_code.near(self._owners)

    @functools.cached_property
    def is_never_written(self) -> bool:
        file = ownership.file_of(self._owners[-1])
        if not (self.is_public or (file and file.endswith((".py", ".pyc")))):
            return False  # Its code is in C, and cannot be read.
        classes = accessors.bases_of(type(self._owners[0]))
        if any(
            accessors.is_descriptor(type(accessors.class_dict(c).get(self.name))) for c in classes
        ):
            is_slot = "__slots__" in accessors.class_dict(type(self._owners[0]))
            if not is_slot and type(self._owners[0]) is not FunctionType:
                return False  # Such as a `cached_property`.
        return not library_code.is_written(
            self.name, self.package, self._nearby, in_place=self.is_in_place
        )

    @functools.cached_property
    def setters(self) -> list[library_code.Function]:
        return library_code.setters_of(self.name, self.package, self._nearby)

    @functools.cached_property
    def is_commanded(self) -> bool:
        return self.is_public and library_code.is_set_by_a_command(self.name, self._nearby)

    @functools.cached_property
    def is_tied(self) -> bool:
        """Whether the code that assigns it also uses a connection, a thread or a native library."""
        assigners = library_code.assigners_of(self.name, self._nearby)
        return any(library_code.uses_a_handle(function, self._nearby) for function in assigners)


_verdicts: dict[tuple[object, ...], _Verdict] = {}


def _verdict(package: Package, change: Change) -> _Verdict:
    key = *change.slot, package.version
    if key not in _verdicts or _verdicts[key]._owners[0] is not change.owner:
        if package.is_own:  # It would keep their data alive.
            return _Verdict(package, change.owner, change.accessor, change.key)
        _verdicts[key] = _Verdict(package, change.owner, change.accessor, change.key)
    return _verdicts[key]


def is_public(package: Package, change: Change) -> bool:
    return _verdict(package, change).is_public


def _is_packages_code(package: Package, change: Change) -> bool:
    """A function that the library has wrapped or bound for itself."""
    new = change.new
    new = new.__func__ if type(new) in (staticmethod, classmethod) else new
    if not (change.accessor.is_named and identity.is_definition(new)):
        return False
    if type(new) is FunctionType and new.__code__.co_filename == "<string>":
        return False  # Anyone may have run `exec` in its module.
    return exclusions.home_of(new) == package.name and not baseline.is_placed(id(new))


def is_configured(package: Package, change: Change) -> bool:
    """Whether someone else made it, and not the package in the course of its work."""
    if change.accessor in (native_state.CACHE, accessors.CLASS) or change.key == "__doc__":
        return package.is_own
    if exclusions.describes_process(baseline.module_of(change.owner)):
        if not change.accessor.is_named:
            return False
        is_function = identity.is_definition(change.new) or callable(change.new)
        return (is_function and _is_users(change.new)) or _verdict(package, change).is_never_written
    verdict = _verdict(package, change)
    if not package.is_own and _is_packages_code(package, change):
        return holds_users_code(change) or (verdict.is_public and bool(verdict.setters))
    return bool(verdict.setters) or holds_users_code(change) or verdict.is_never_written


def _is_flag(package: Package, change: Change) -> bool:
    """Whether it may stand for something that the package's own code did outside Python."""
    is_atom = change.accessor.is_named and type(change.new) in (bool, int)
    if not is_atom or change.accessor is accessors.FUNCTION:
        return False
    verdict = _verdict(package, change)
    return not verdict.is_public and verdict.is_tied


def _is_worth_caching(package: Package, cache: Any) -> bool:
    """A library's cache is filled again by use, unless filling it has effects or draws arrays."""
    function = vars(cache).get("__wrapped__")
    if type(function) is not FunctionType:
        return False
    if has_effects(function):
        return True
    results = [entry.result for entry in caches.entries_of(cache)]
    is_data = any(native_state.is_data_type(type(result)) for result in results)
    return (package.is_own or (is_data and not package.is_native)) and can_cross(results)


def has_effects(function: FunctionType) -> bool:
    code: CodeType = function.__code__
    study, namespace = library_code.study(code), function.__globals__
    written = (study.assigns | study.edits) & namespace.keys()
    return any(type(namespace[name]) in (list, dict, set, *paths.ATOMS) for name in written)


class Selection(NamedTuple):
    follow: list[Change]
    warned: list[Change] = []  # noqa: RUF012 - it is never changed.
    why: str = ""


def select(package: Package, found: list[Change]) -> Selection:
    """The changes to try to send."""
    found = [
        change
        for change in found
        if change.accessor is not native_state.CACHE or _is_worth_caching(package, change.owner)
    ]
    if package.is_native or package.name in exclusions.PROCESS_PACKAGES:
        found = [change for change in found if _follows_from_native(package, change)]
        flags = [c for c in found if _is_flag(package, c) and _verdict(package, c).setters]
        if flags:
            why = "its setter also calls native code, which a copy would not."
            return Selection([c for c in found if not any(c is flag for flag in flags)], flags, why)
    else:
        found = [c for c in found if not _is_in_process_module(c) or is_configured(package, c)]
        if flags := [change for change in found if _is_flag(package, change)]:
            why = "it may stand for a connection, a thread or state in C."
            if package.is_own and len(flags) == len(found) and not _any_setters(package, flags):
                return Selection([])  # A worker sets them for itself.
            return without(package, found, flags, why)
    if bound := list(filter(is_process_bound, found)):
        return without(package, found, bound, "it holds a thread, a process or something open.")
    return Selection(found)


def _any_setters(package: Package, some: list[Change]) -> bool:
    return any(_verdict(package, change).setters for change in some)


def _is_in_process_module(change: Change) -> bool:
    return exclusions.describes_process(baseline.module_of(change.owner))


def _follows_from_native(package: Package, change: Change) -> bool:
    if _is_in_process_module(change):
        return is_configured(package, change)
    if isinstance(change.accessor, native_state.Generator) or change.accessor is native_state.CACHE:
        return change.accessor is not native_state.CACHE or package.is_own
    return _is_open(package, change) or is_configured(package, change)


def _is_open(package: Package, change: Change) -> bool:
    """Public, and not the library's record of its own objects or of a call that it made in C."""
    if not is_public(package, change) or _is_packages_code(package, change):
        return False
    if change.accessor.is_named and type(change.new) in (bool, int):
        return not _verdict(package, change).is_tied
    new = (part for part in _parts_of(change) if not baseline.is_placed(id(part)))
    is_its = (
        exclusions.home_of(part) == package.name and not identity.is_definition(part)
        for part in new
    )
    return change.accessor.is_named or not any(is_its)


def without(package: Package, found: list[Change], culprits: list[Change], why: str) -> Selection:
    """What is left to send when these changes cannot be."""
    if meant := [change for change in culprits if is_meant(package, change)]:
        return Selection([], meant, f"{why} They keep their own import of {package.name}.")
    # The library made them on first use, as it will in a worker, along with what goes with them.
    rest = [change for change in found if not any(change is other for other in culprits)]
    return Selection([c for c in rest if _stands_alone(package, c)])


def is_meant(package: Package, change: Change) -> bool:
    """Whether it is worth a warning if it cannot follow."""
    verdict = _verdict(package, change)
    if package.is_own or verdict.is_commanded:
        return True
    if not is_configured(package, change):
        return False
    # A cache holds the user's objects too, so only one that is stored directly counts here.
    is_direct = any(map(identity.is_definition, filter(_is_users, new_values(change)[-1:])))
    # A method that writes to a private table is called by the library itself, as a rule.
    has_setter = any(
        "." not in setter.code.co_qualname or verdict.is_in_public_variable
        for setter in verdict.setters
    )
    return is_direct or has_setter or verdict.is_never_written


def _stands_alone(package: Package, change: Change) -> bool:
    is_random = isinstance(change.accessor, native_state.Generator)
    return is_random or (is_configured(package, change) and not is_process_bound(change))


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is ABSENT or type(value) in paths.ATOMS


def needs_its_import(package: Package, change: Change) -> bool:
    """Of an own module's effect on a package: whether workers must import that module for it."""
    if is_noise(change) or change.new is UNKNOWN or native_state.of_instances(type(change.owner)):
        return False
    if package.is_own:
        return True
    is_open = not _is_in_process_module(change) and _is_open(package, change)
    return is_open or is_configured(package, change)


def imports_behind(package: Package, some: list[Change]) -> list[str]:
    """Lazy imports made by code that uses what has changed: a flag may stand for one of them."""
    if package.is_native or not package.lazy_imports:
        return []
    names = {_verdict(package, change).name for change in some}
    return [name for name, used in list(package.lazy_imports.items()) if used & names]


# Telling the user.


def name_of(change: Change) -> str:
    line = baseline.lineage(change.owner)[::-1]
    if not line:
        return f"a {type(change.owner).__name__}"
    steps = "".join(place.accessor.text(place.key) for place in line[1:])
    return f"{line[0].key}{steps}{change.accessor.text(change.key)}"


def listing(some: list[Change]) -> str:
    names = list(dict.fromkeys(map(name_of, some[: 10 * _NAMED_AT_MOST])))
    more = len(names) - _NAMED_AT_MOST + len(some[10 * _NAMED_AT_MOST :])
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")


def cell_of(package: Package, some: list[Change]) -> int | None:
    """The last cell that names one of them, or its setter."""
    verdicts = [_verdict(package, change) for change in some[:_NAMED_AT_MOST]]
    names = {v.name for v in verdicts} | {f.code.co_name for v in verdicts for f in v.setters}
    return record.last_cell_naming(names)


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
