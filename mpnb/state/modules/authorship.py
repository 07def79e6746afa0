"""Whether it was the user's code that made a change to an installed package.

Comparing shows that a change was made, but not by whom. The evidence here is the names that the
user's code uses, and the bytecode of the library's functions that it calls.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from mpnb.base.host import host
from mpnb.namespace.cells import record
from mpnb.serialize import paths
from mpnb.state import imports
from mpnb.state.modules import baseline, exclusions, facets
from mpnb.state.modules.changes import ABSENT, Change
from mpnb.state.modules.facets import class_dict, module_dict

_CALL_DEPTH = 2
_SEARCH_LIMIT = 300
_read: set[bytes] = set()


def is_users_code(value: object) -> bool:
    home = exclusions.home_of(value)
    package = baseline.packages.get(home)
    return home == "__main__" or bool(package and package.is_own)


def parts_of(*values: object) -> Iterator[Any]:
    """The values, and the nearest of what they hold, up to what an import made."""
    waiting, seen = list(values), set()
    for value in itertools.islice(waiting, _SEARCH_LIMIT):
        if type(value) in paths.ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if not (baseline.is_placed(id(value)) or issubclass(type(value), type | ModuleType)):
            for facet in baseline.facets_of(value):
                contents = facet.read(value)
                held = [*contents, *contents.values()] if isinstance(contents, dict) else contents
                waiting += held[-_SEARCH_LIMIT:]


def new_values(change: Change) -> list[Any]:
    if isinstance(change.new, list) and change.key is None and isinstance(change.old, list):
        before = set(map(id, change.old))
        return [value for value in change.new if id(value) not in before]
    return [change.key, change.new]


def holds_users_code(change: Change) -> bool:
    return any(map(is_users_code, parts_of(*new_values(change))))


class _Code(NamedTuple):
    names: frozenset[str]
    stores: frozenset[str]
    loads: frozenset[str]  # Of globals.
    returns_nothing: bool
    makes_on_first_use: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _study(code: CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    stores = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")
    returned = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps)
        if step.opname in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
    ]
    return _Code(
        frozenset(code.co_names),
        frozenset(step.argval for step in steps if step.opname in stores),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        all("CONST" in step.opname and step.argval is None for step in returned),
        frozenset(_made_on_first_use(steps)),
    )


def _made_on_first_use(steps: list[dis.Instruction]) -> Iterator[str]:
    """The globals of `if x is None: x = make()`, where no argument has a say."""
    tested = None
    for before, step in itertools.pairwise(steps):
        if before.opname == "LOAD_GLOBAL" and step.opname.endswith("IF_NOT_NONE"):
            tested = before.argval
        elif "LOAD_FAST" in step.opname:
            tested = None
        elif step.opname == "STORE_GLOBAL" and step.argval == tested:
            yield step.argval


def stores_of(function: FunctionType) -> frozenset[str]:
    return _study(function.__code__).stores


def _function_of(value: Any) -> FunctionType | None:
    if type(value) in (MethodType, classmethod, staticmethod):
        value = value.__func__
    for _ in range(_CALL_DEPTH):
        if type(value) is FunctionType:
            value = vars(value).get("__wrapped__", value)
    return value if type(value) is FunctionType else None


def _returned_by(value: object) -> Any:
    """What a plain getter gives, as in `library.table()["key"] = 1`. Anything else is itself."""
    if type(value) is FunctionType and len(names := value.__code__.co_names) == 1:
        code = _study(value.__code__)
        if not (code.stores or code.returns_nothing or value.__code__.co_argcount):
            return value.__globals__.get(names[0], value)
    return value


def _namespace_of(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return module_dict(value)
    owner = value if issubclass(kind, type) else kind
    return {k: v for base in facets.bases_of(owner)[-2::-1] for k, v in class_dict(base).items()}


def _used_by(function: FunctionType) -> Iterator[object]:
    """The globals that it reads, and what it may take from those that are its package's modules."""
    code = _study(function.__code__)
    for name in code.loads & function.__globals__.keys():
        yield (value := function.__globals__[name])
        is_module = issubclass(type(value), ModuleType)
        if is_module and exclusions.package_of(
            module_dict(value).get("__name__")
        ) == exclusions.home_of(function):
            yield from (module_dict(value)[part] for part in code.names & module_dict(value).keys())


@functools.lru_cache(maxsize=4096)
def _reach(entry: FunctionType) -> tuple[tuple[FunctionType, ...], bool]:
    """Its package's functions that it calls, and whether those keep to Python."""
    found, level, is_pure = {entry: None}, [entry], True
    for depth in range(_CALL_DEPTH + 1):
        used = [value for function in level for value in _used_by(function)]
        is_pure &= not any(map(_may_be_native, used))
        level = [f for f in filter(None, map(_function_of, used)) if f not in found]
        level = [f for f in level if exclusions.home_of(f) == exclusions.home_of(entry)]
        if depth < _CALL_DEPTH:
            found |= dict.fromkeys(level)
    return tuple(found), is_pure and not level


def _may_be_native(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return baseline.is_extension(value) or module_dict(value).get("__name__") == "ctypes"
    if kind is type(len):
        owner = value.__self__
        return owner is not builtins and (
            not issubclass(type(owner), ModuleType) or _may_be_native(owner)
        )
    if issubclass(kind, type):
        return (
            not facets.shows_all_its_state(value)
            and exclusions.home_of(value) not in sys.stdlib_module_names
        )
    return not (
        kind in paths.ATOMS or kind in (FunctionType, frozenset) or baseline.facets_of(value)
    )


class Setter(NamedTuple):
    """A library's function that the user's code calls, and that could have made a change."""

    cell: int | None
    is_pure: bool  # It uses no native code, so its changes stand for nothing in C.
    is_for_effect: bool


# By slot. The search is slow, and its result stands until the user runs more code.
_setters: dict[tuple[int, facets.Facet, Any], list[Setter]] = {}
_setters_for: list[int] = []


class Evidence:
    """For one comparison. Nothing is worked out until it is asked for."""

    @functools.cached_property
    def _used_names(self) -> Any:
        for source in imports.own_sources():
            if source not in _read:
                _read.add(source)
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    record.used_names.read(ast.parse(source))
        return record.used_names

    @functools.cached_property
    def _namespaces(self) -> list[dict[str, Any]]:
        """Those in which the user's names may have been looked up."""
        own = [p.modules.values() for p in baseline.packages.values() if p.is_own]
        found = [host.main_namespace, *(module_dict(m) for m, _ in itertools.chain(*own))]
        seen = set(map(id, found))
        used_names = self._used_names
        names = used_names.edited.keys() | used_names.called.keys()
        for namespace in found:
            for name in namespace.keys() & names:
                value = namespace[name]
                if issubclass(type(value), ModuleType) and id(module_dict(value)) not in seen:
                    seen.add(id(module_dict(value)))
                    found.append(module_dict(value))
        return found

    def _meanings(
        self, used_names: dict[str, int | None], namespaces: Any
    ) -> Iterator[tuple[Any, Any]]:
        for namespace in namespaces:
            yield from (
                (namespace[name], used_names[name]) for name in namespace.keys() & used_names.keys()
            )

    @functools.cached_property
    def _edited(self) -> dict[int, int | None]:
        meanings = self._meanings(self._used_names.edited, self._namespaces)
        return {id(_returned_by(value)): cell for value, cell in meanings}

    @functools.cached_property
    def _called(self) -> list[tuple[FunctionType, int | None]]:
        meanings = self._meanings(self._used_names.called, self._namespaces)
        return [(function, cell) for value, cell in meanings if (function := _function_of(value))]

    def _assigns(self, name: object) -> bool:
        """Not if it does so only on its own objects, as in `arguments.device = …`."""

        def may_be_librarys(root: str) -> bool:
            value = host.main_namespace.get(root, sys)
            return baseline.is_placed(id(value)) or issubclass(type(value), ModuleType | type)

        return type(name) is str and any(map(may_be_librarys, self._used_names.roots.get(name, ())))

    def made_by_user(self, change: Change) -> bool:
        if any(map(is_users_code, new_values(change))):
            return True
        if change.facet.is_named:
            return self._assigns(change.key) and not _is_cached_by_getattr(change)
        return self._edit_of(change) is not None

    def _edit_of(self, change: Change) -> tuple[int | None] | None:
        value = change.owner
        for place in baseline.lineage(value):
            if issubclass(type(value), type | ModuleType) and value is not change.owner:
                break
            if id(value) in self._edited:
                return (self._edited[id(value)],)
            if place.facet.is_named and place.key in self._used_names.edited:
                return (self._used_names.edited[place.key],)
            value = place.owner
        return None

    def setters(self, change: Change) -> list[Setter]:
        if _setters_for[:] != (now := [len(record.cells), record.revision]):
            _setters_for[:] = now
            _setters.clear()
        key = id(change.owner), change.facet, change.key if change.facet.is_named else None
        if key not in _setters:
            _setters[key] = list(self._find_setters(change))
        return _setters[key]

    def _find_setters(self, change: Change) -> Iterator[Setter]:
        line = list(baseline.lineage(change.owner))
        owners = [change.owner, *(place.owner for place in line[:-1])]
        # A method counts only if the user's code names the object, as many share its name.
        is_named = self._edit_of(change) is not None or any(
            id(o) in self._edited for o in owners[:-1]
        )
        holders = [o for o in owners if is_named or issubclass(type(o), ModuleType)]
        namespaces = list(map(_namespace_of, holders))
        meanings = list(self._meanings(self._used_names.called, namespaces))
        for value, cell in self._meanings(self._used_names.assigned, namespaces):
            meanings += [(value.fset, cell), (value.fdel, cell)] if type(value) is property else []
        entries = [(function, cell) for v, cell in meanings if (function := _function_of(v))]
        package = line[-1].package.name if line else ""
        for entry, cell in [*entries, *self._called]:
            if exclusions.home_of(entry) == package:
                reached, is_pure = _reach(entry)
                makers = [
                    function for function in reached if _could_make(function, change, owners, line)
                ]
                if makers:
                    code = _study(entry.__code__)
                    takes_it = (
                        makers[0] is entry
                        and change.facet.is_named
                        and entry.__code__.co_argcount > 0
                        and change.key not in code.makes_on_first_use
                    )
                    yield Setter(cell, is_pure, takes_it or code.returns_nothing)

    def cell_of(self, change: Change) -> int | None:
        if change.facet.is_named and self._assigns(change.key):
            return self._used_names.assigned[change.key]  # type: ignore[no-any-return]
        cells = [setter.cell for setter in self.setters(change)] or self._edit_of(change) or []
        return max(filter(None, cells), default=None)


def _is_cached_by_getattr(change: Change) -> bool:
    """Its names can be any, so they may be some that the user's code assigns elsewhere."""
    if change.facet is not facets.ATTRIBUTES or change.old is not ABSENT:
        return False
    lookup = _function_of(_namespace_of(change.owner).get("__getattr__"))
    return (
        lookup is not None
        and "setattr" in lookup.__code__.co_names
        and exclusions.home_of(change.new) == exclusions.home_of(lookup)
    )


def _stores(code: _Code, change: Change) -> bool:
    """Itself, or through a property of the object."""
    if change.key in code.stores:
        return True
    attributes = _namespace_of(change.owner) if code.stores else {}
    setters = (p.fset for name in code.stores if type(p := attributes.get(name)) is property)
    return any(change.key in stores_of(f) for f in setters if type(f) is FunctionType)


def _could_make(function: FunctionType, change: Change, owners: list[Any], line: list[Any]) -> bool:
    code = _study(function.__code__)
    if change.facet is facets.VARIABLES:
        is_home = function.__globals__ is module_dict(change.owner)
        return change.key in code.stores and (
            is_home or any(v is change.owner for v in _used_by(function))
        )
    held = {id(owner) for owner in owners[:-1]}
    if id(function) in held or any(id(cell) in held for cell in function.__closure__ or ()):
        return True  # It is one of its own defaults, attributes or closure's variables.
    if change.facet.is_named and not (_stores(code, change) or "__setattr__" in code.names):
        return False
    if any(id(value) in held for value in _used_by(function)):
        return True
    is_method = "." in function.__qualname__
    names = [place.key for place in line[:-2] if place.facet.is_named]
    return is_method and (change.facet.is_named or not code.names.isdisjoint(names[:1]))
