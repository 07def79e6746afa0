"""Chooses which of a package's changes follow to workers, and which are warned of.

A package in Python gives them all, or none. One with native code may keep in Python a *flag* that
stands for state in C, so it gives only what is public or *configured*: a name that its own code
never assigns, what holds the user's code, and what a public function stored from its arguments.

Only what was configured is worth a warning. The rest, a worker makes for itself on first use.

`select` is the way in. It runs in the kernel, and in a spare that chooses what to put back.
"""

from __future__ import annotations

import copyreg
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.namespace import identity
from mpnb.namespace.cells import record
from mpnb.serialize import caches, paths, reducers
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import (
    accessors,
    baseline,
    exclusions,
    exit_handlers,
    library_code,
    native_state,
)
from mpnb.state.modules.accessors import VARIABLES
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change, new_values
from mpnb.state.modules.usage import usage_of

_NAMED_AT_MOST = 3  # In a warning.
_SEARCH_LIMIT = 300  # How many of a change's new values are looked at.


# What is no change at all, as far as workers go.


def is_noise(change: Change) -> bool:
    """Whether a change is neither to be sent nor warned of."""
    return _is_kernels_doing(change) or _is_derived(change)


def _is_kernels_doing(change: Change) -> bool:
    """Whether a change is the shell's doing or mpnb's, or a setting that follows another way."""
    module = baseline.module_of(change.owner) if change.accessor is VARIABLES else ""
    if module and change.key in exclusions.LEFT_ALONE.get(module, ()):
        return True
    old = baseline.dereference(change.old)
    values = [old] if change.new is ABSENT else new_values(change)[:_SEARCH_LIMIT]
    homes = {exclusions.home_of(value) for value in values if type(value) not in paths.ATOMS}
    return bool(homes) and homes <= exclusions.KERNEL_PACKAGES - {"__main__", "__mp_main__"}


def _is_derived(change: Change) -> bool:
    """Whether a worker works this out for itself: a lazy import or attribute, or a hash."""
    owner, accessor, key, old, new, _ = change
    if not accessor.is_named:
        return False
    if key in _hashed_names(type(owner)):
        return True
    is_local_callable = accessor is accessors.THREAD_LOCAL and callable(new)
    if is_local_callable and key in _initialized_names(type(owner)):
        return type(new) is type(old) and not holds_users_code(change)  # Made anew for each thread.
    is_imported = issubclass(type(new), ModuleType) or identity.is_definition(new)
    if is_imported and "lazy" in f"{exclusions.home_of(old)}.{type(old).__name__}".lower():
        return not _is_users(new)  # A proxy has given way to what it stood for.
    if old is not ABSENT or type(new) in paths.ATOMS:
        return False
    if accessor is VARIABLES and issubclass(type(new), ModuleType):
        return sys.modules.get(f"{baseline.module_of(owner)}.{key}") is new
    tables = [accessors.class_dict(base) for base in accessors.bases_of(type(owner))]
    if accessor is VARIABLES:
        tables.append(accessors.module_dict(owner))
    look_up = next((table["__getattr__"] for table in tables if "__getattr__" in table), None)
    if type(look_up) is not FunctionType:
        return False
    # `__getattr__` has kept what it found.
    can_keep = not {"setattr", "globals", "__dict__", "vars"}.isdisjoint(look_up.__code__.co_names)
    home = exclusions.home_of(new)
    if not can_keep:
        return False
    return home in (exclusions.home_of(look_up), exclusions.package_of(baseline.module_of(owner)))


def _names_assigned_by(method_name: str, kind: type) -> frozenset[str]:
    methods = (accessors.class_dict(base).get(method_name) for base in accessors.bases_of(kind))
    codes = (method.__code__ for method in methods if type(method) is FunctionType)
    return frozenset().union(*(library_code.facts_of(code).assigns for code in codes))


_hashed_names = accessors.per_type(functools.partial(_names_assigned_by, "__hash__"))
_initialized_names = accessors.per_type(functools.partial(_names_assigned_by, "__init__"))


# What a change is.


def _is_users(value: object) -> bool:
    home = exclusions.home_of(value)
    package = baseline.packages.get(home)
    return home == "__main__" or bool(package and package.is_own)


def _parts_of(change: Change) -> Iterator[Any]:
    """Yield a change's new values and the nearest of what they hold, stopping at placed objects."""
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
        for accessor in baseline.accessors_of(value):
            if _is_short(value):
                contents = accessor.read(value)
                waiting += [*contents, *contents.values()] if type(contents) is dict else contents


def _is_short(value: Any) -> bool:
    return type(value) not in (list, dict, set, tuple) or len(value) < baseline.LONG


def holds_users_code(change: Change) -> bool:
    return any(map(_is_users, _parts_of(change)))


def is_process_bound(change: Change) -> bool:
    """Whether a change holds something that belongs to this process, and that no import made.

    That is a thread, a process, a thread's queue or a resource. To have advanced a module's
    generator counts too.
    """
    kinds = (type(part) for part in _parts_of(change) if not baseline.is_placed(id(part)))
    return isinstance(change.accessor, native_state.Use) or any(
        exclusions.is_running(kind) or _owns_a_resource(kind) for kind in kinds
    )


@accessors.per_type
def _owns_a_resource(kind: type) -> bool:
    """Whether this class has a finalizer in Python, and no pickling of its own."""
    hooks = {"__reduce__", "__reduce_ex__", "__getstate__"}
    tables = [accessors.class_dict(base) for base in accessors.bases_of(kind)[:-1]]
    has_finalizer = any(type(table.get("__del__")) is FunctionType for table in tables)
    is_prepared = any(hooks & table.keys() for table in tables) or kind in copyreg.dispatch_table
    return has_finalizer and not is_prepared and not reducers.is_opaque(kind)


def is_public(package: Package, change: Change) -> bool:
    return usage_of(package, change).is_public


def has_setter(package: Package, change: Change) -> bool:
    return bool(usage_of(package, change).setters)


def _is_packages_code(package: Package, change: Change) -> bool:
    """Whether a change stores a function or class that the package made after its import.

    The library may have wrapped or bound it for itself.
    """
    new = change.new
    new = new.__func__ if type(new) in (staticmethod, classmethod) else new
    if not (change.accessor.is_named and identity.is_definition(new)):
        return False
    if type(new) is FunctionType and new.__code__.co_filename == "<string>":
        return False  # Anyone may have run `exec` in its module.
    return exclusions.home_of(new) == package.name and not baseline.is_placed(id(new))


def is_configured(package: Package, change: Change) -> bool:
    """Whether someone else made this change, and not the package in the course of its work."""
    if change.accessor in (native_state.CACHE, accessors.CLASS) or change.key == "__doc__":
        return package.is_own
    if exclusions.describes_process(baseline.module_of(change.owner)):
        if not change.accessor.is_named:
            return False
        is_function = identity.is_definition(change.new) or callable(change.new)
        return (is_function and _is_users(change.new)) or usage_of(package, change).is_never_written
    usage = usage_of(package, change)
    if not package.is_own and _is_packages_code(package, change):
        return holds_users_code(change) or (usage.is_public and bool(usage.setters))
    return bool(usage.setters) or holds_users_code(change) or usage.is_never_written


def _is_flag(package: Package, change: Change) -> bool:
    """Whether a change is to a private number or a guard, which may stand for something open."""
    is_atom = change.accessor.is_named and type(change.new) in (bool, int)
    if not is_atom or change.accessor is accessors.FUNCTION:
        return False
    usage = usage_of(package, change)
    return (not usage.is_public or usage.is_guard) and usage.is_tied_to_a_handle


def _is_outsiders(package: Package, change: Change) -> bool:
    """Whether none of the package's own code can have made this change."""
    return change.accessor is not native_state.CACHE and usage_of(package, change).is_never_written


def _is_setting(package: Package, change: Change) -> bool:
    """Whether the package never writes this slot, or only assigns it a setter's argument."""
    is_assigned = change.accessor.is_named and usage_of(package, change).is_assigned_an_argument
    return is_assigned or _is_outsiders(package, change)


def _is_note_for_exit(package: Package, change: Change) -> bool:
    """Whether the package has noted this for an exit handler, which is to run in this process."""
    module = baseline.module_of(change.owner)
    if exclusions.describes_process(module):
        return False
    # Deeper in a library, a handler shuts down what the user has set up, such as a log's sinks.
    is_in_a_variable = type(baseline.holder_of(change.owner)) is ModuleType
    if not (package.is_own or change.accessor is VARIABLES or is_in_a_variable):
        return False
    if not (names := exit_handlers.names_used(module, package)):
        return False
    return usage_of(package, change).name in names and not _is_setting(package, change)


def _other_than(found: list[Change], some: list[Change]) -> list[Change]:
    """Leave some changes out, by identity, since `==` would compare the user's objects."""
    left_out = set(map(id, some))
    return [change for change in found if id(change) not in left_out]


def _without_notes(package: Package, found: list[Change], notes: list[Change]) -> Selection:
    """Choose only the settings, and warn of the rest unless a worker will make it for itself."""
    settings = [change for change in found if _is_setting(package, change)]
    left, noted = _other_than(found, settings), set(map(id, notes))

    def is_missed(change: Change) -> bool:
        is_exposed = is_public(package, change) or has_setter(package, change)
        return is_meant(package, change) and (is_exposed or id(change) not in noted)

    why = "an exit handler would act on it in each of them."
    return Selection(settings, left if any(map(is_missed, left)) else [], why)


def _is_worth_caching(package: Package, cache: Any) -> bool:
    """Whether to send an `lru_cache`'s entries.

    A library's cache is filled again by use, unless filling it has effects or draws arrays.
    """
    function = vars(cache).get("__wrapped__")
    if type(function) is not FunctionType:
        return False
    if has_effects(function):
        return True
    results = [entry.result for entry in caches.entries_of(cache)]
    is_data = any(native_state.is_data_type(type(result)) for result in results)
    return (package.is_own or (is_data and not package.is_native)) and can_cross(results)


def has_effects(function: FunctionType) -> bool:
    """Whether a function writes to a constant or a plain container among its globals."""
    code: CodeType = function.__code__
    facts = library_code.facts_of(code)
    namespace = function.__globals__
    written = (facts.assigns | facts.edits) & namespace.keys()
    return any(type(namespace[name]) in (list, dict, set, *paths.ATOMS) for name in written)


class Selection(NamedTuple):
    """The changes to send, and those to warn of, with the reason for the warning."""

    follow: list[Change]
    warned: list[Change] = []  # noqa: RUF012 - it is never changed.
    why: str = ""


def select(package: Package, found: list[Change]) -> Selection:
    """Choose which of a package's changes to try to send."""
    found = [
        change
        for change in found
        if change.accessor is not native_state.CACHE or _is_worth_caching(package, change.owner)
    ]
    if _has_unseen_state(package):
        found = [change for change in found if _follows_from_native(package, change)]
    else:
        found = [c for c in found if not _is_in_process_module(c) or is_configured(package, c)]
    if not (notes := [change for change in found if _is_note_for_exit(package, change)]):
        return _without_what_is_open(package, found)
    settings = _without_notes(package, found, notes)
    chosen = _without_what_is_open(package, settings.follow)
    return chosen if chosen.warned else settings._replace(follow=chosen.follow)


def _has_unseen_state(package: Package) -> bool:
    return package.is_native or package.name in exclusions.PROCESS_PACKAGES


def _without_what_is_open(package: Package, found: list[Change]) -> Selection:
    """Leave out the changes that hold, or may stand for, something of this process's."""
    if _has_unseen_state(package):
        flags = [c for c in found if _is_flag(package, c) and has_setter(package, c)]
        if flags:
            why = "its setter also calls native code, which a copy would not."
            return Selection(_other_than(found, flags), flags, why)
    elif flags := [change for change in found if _is_flag(package, change)]:
        why = "it may stand for a connection, a thread or state in C."
        rest = _other_than(found, flags)
        are_apart = all(_is_outsiders(package, change) for change in rest)
        if not (package.is_own and are_apart) or any(has_setter(package, f) for f in flags):
            return without(package, found, flags, why)
        found = rest  # A worker sets the flags for itself.
    if bound := list(filter(is_process_bound, found)):
        return without(package, found, bound, "it holds a thread, a process or something open.")
    return Selection(found)


def _is_in_process_module(change: Change) -> bool:
    return exclusions.describes_process(baseline.module_of(change.owner))


def _follows_from_native(package: Package, change: Change) -> bool:
    """Whether a change to a native package, or to one that describes the process, is sent."""
    if _is_in_process_module(change):
        return is_configured(package, change)
    if isinstance(change.accessor, native_state.Generator) or change.accessor is native_state.CACHE:
        return change.accessor is not native_state.CACHE or package.is_own
    return _is_public_state(package, change) or is_configured(package, change)


def _is_public_state(package: Package, change: Change) -> bool:
    """Whether a change is public, and not the library's record of its objects or of a call in C."""
    if not is_public(package, change) or _is_packages_code(package, change):
        return False
    if change.accessor.is_named and type(change.new) in (bool, int):
        return not usage_of(package, change).is_tied_to_a_handle
    new = (part for part in _parts_of(change) if not baseline.is_placed(id(part)))
    are_its_objects = (
        exclusions.home_of(part) == package.name and not identity.is_definition(part)
        for part in new
    )
    return change.accessor.is_named or not any(are_its_objects)


def without(package: Package, found: list[Change], culprits: list[Change], why: str) -> Selection:
    """Choose what is left to send when the `culprits` cannot be sent."""
    if meant := [change for change in culprits if is_meant(package, change)]:
        return Selection([], meant, f"{why} They keep their own import of {package.name}.")
    # The library made them on first use, as it will in a worker, along with what goes with them.
    return Selection([c for c in _other_than(found, culprits) if _stands_alone(package, c)])


def is_meant(package: Package, change: Change) -> bool:
    """Whether the user meant this change, so that it is worth a warning if it cannot follow."""
    usage = usage_of(package, change)
    if package.is_own or usage.is_set_by_a_command:
        return True
    if not is_configured(package, change):
        return False
    # A cache holds the user's objects too, so only one that is stored directly counts here.
    is_direct = any(map(identity.is_definition, filter(_is_users, new_values(change)[-1:])))
    # A method that writes to a private table is called by the library itself, as a rule.
    is_set = any(
        "." not in setter.code.co_qualname or usage.is_in_public_variable
        for setter in usage.setters
    )
    return is_direct or is_set or usage.is_never_written


def _stands_alone(package: Package, change: Change) -> bool:
    """Whether a change can be sent without those that the library made for itself."""
    is_random = isinstance(change.accessor, native_state.Generator)
    return is_random or (is_configured(package, change) and not is_process_bound(change))


def is_plain(value: object) -> bool:
    """Whether a value is an atom, a tuple of plain values, or `ABSENT`."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is ABSENT or type(value) in paths.ATOMS


def needs_its_import(package: Package, change: Change) -> bool:
    """Whether an import's effect on a package is one that workers must have too."""
    if is_noise(change) or change.new is UNKNOWN or native_state.of_instances(type(change.owner)):
        return False
    if package.is_own:
        return True
    is_public_state = not _is_in_process_module(change) and _is_public_state(package, change)
    return is_public_state or is_configured(package, change)


def imports_behind(package: Package, found: list[Change]) -> list[str]:
    """Return the package's lazy imports that were made by code which uses what has changed.

    A flag may stand for one of them, so workers must import them too.
    """
    if package.is_native or not package.lazy_imports:
        return []
    names = {usage_of(package, change).name for change in found}
    return [name for name, used in list(package.lazy_imports.items()) if used & names]


# Telling the user.


def name_of(change: Change) -> str:
    """Return the path to a changed slot, such as `config.CODECS['zip']`."""
    places = baseline.lineage(change.owner)[::-1]
    if not places:
        return f"a {type(change.owner).__name__}"
    steps = "".join(place.accessor.text(place.key) for place in places[1:])
    return f"{places[0].key}{steps}{change.accessor.text(change.key)}"


def listing(found: list[Change]) -> str:
    """Name the first few of these changes, and count the rest."""
    names = list(dict.fromkeys(map(name_of, found[: 10 * _NAMED_AT_MOST])))
    more = len(names) - _NAMED_AT_MOST + len(found[10 * _NAMED_AT_MOST :])
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")


def cell_of(package: Package, found: list[Change]) -> int | None:
    """Return the number of the last cell that names one of these slots, or its setter."""
    usages = [usage_of(package, change) for change in found[:_NAMED_AT_MOST]]
    names = {u.name for u in usages} | {f.code.co_name for u in usages for f in u.setters}
    return record.last_cell_naming(names)


class Problem(NamedTuple):
    """A warning that some of a package's changes do not reach workers."""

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
