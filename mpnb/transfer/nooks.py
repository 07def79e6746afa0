"""Where a library's function could have put what it was given: the variables that its code names.

Asking the collector who holds a definition would take a tenth of a second once torch is loaded.
"""

from __future__ import annotations

import collections
import dis
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from mpnb.base.host import host
from mpnb.transfer import identity, imports

CONTAINERS = (dict, list, set, collections.deque)
Names = dict[str, bool]  # Those in some code, with whether it assigns them.
_MAX_VISITS = 200
_STORES = {dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_ATTR"]}
# What a library can work out again is no registry, and often cannot be copied.
_IS_SCRATCH = re.compile("cache|memo|^__.*__$", re.IGNORECASE).search


class Nook(NamedTuple):
    """A way from a module to a value. A number is a place in a function's closure."""

    module: str
    steps: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return ".".join([self.module, *(step for step in self.steps if isinstance(step, str))])

    def then(self, *steps: str | int) -> Nook:
        return Nook(self.module, (*self.steps, *steps))

    @property
    def owner(self) -> Nook:
        return Nook(self.module, self.steps[:-1])

    def value(self) -> Any:
        value: Any = sys.modules.get(self.module) or importlib.import_module(self.module)
        for step in self.steps:
            is_cell = isinstance(step, int)
            value = value.__closure__[step].cell_contents if is_cell else getattr(value, str(step))
        return value


def home_of(definition: Any) -> Nook | None:
    if identity.is_definition(definition) and identity.is_importable(definition):
        return Nook(definition.__module__, tuple(definition.__qualname__.split(".")))
    return None


def is_dispatcher(value: Any) -> bool:
    """Whether `functools.singledispatch` made it."""
    return type(value) is FunctionType and type(vars(value).get("registry")) is MappingProxyType


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _names_assigned_in(code: CodeType) -> set[str]:
    """Straight from the bytes, as `dis` is slow."""
    pairs = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    inner = (_names_assigned_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return {code.co_names[index] for opcode, index in pairs if opcode in _STORES}.union(*inner)


def _attributes(value: Any) -> Iterator[Mapping[str, Any]]:
    """Its namespaces, so that no property is run."""
    is_class = issubclass(type(value), type)
    if not is_class and type(value).__dictoffset__:
        yield object.__getattribute__(value, "__dict__")
    for base in (value if is_class else type(value)).__mro__[:-1]:
        yield vars(base)


class Search:
    """Follows calls within one library, or within the user's own modules, `depth` deep."""

    def __init__(self, package: str, depth: int) -> None:
        self.containers: dict[Nook, None] = {}
        self.variables: dict[Nook, None] = {}  # Those that it assigns.
        self.classes: dict[Nook, None] = {}  # The user's own, which may have been given anything.
        self._package, self._depth = package, depth
        self._seen: set[tuple[int, int]] = set()

    def _is_within(self, module: Any) -> bool:
        if not isinstance(module, str):
            return False
        return module.partition(".")[0] == self._package or imports.is_users(module)

    def call(self, nook: Nook, function: Any, on: Nook | None = None, depth: int = 0) -> None:
        """`on` is the object or the class that it is a method of."""
        if type(function) is MethodType:
            on = home_of(function.__self__) or on or nook.then("__self__")
        if type(function) in (MethodType, classmethod, staticmethod):
            function = function.__func__
        if type(function) is not FunctionType or function.__globals__ is host.main_namespace:
            return
        key = id(function), hash(on)
        if key in self._seen or depth > self._depth or len(self._seen) > _MAX_VISITS:
            return
        self._seen.add(key)
        names = dict.fromkeys(_names_in(function.__code__), False)
        names |= dict.fromkeys(_names_assigned_in(function.__code__), True)
        module = function.__globals__.get("__name__")
        if self._is_within(module) and identity.is_importable_module(module):
            self._look_in(Nook(str(module)), sys.modules[str(module)], names, depth, 3)
        if on:
            self._look_in(on, on.value(), names, depth, 2)
        for index, cell in enumerate(function.__closure__ or ()):
            try:
                value = cell.cell_contents
            except ValueError:
                continue
            self._meet(nook.then(index), value, names, on, depth, 1)

    def _look_in(self, nook: Nook, owner: Any, names: Names, depth: int, reach: int) -> None:
        is_module = isinstance(owner, ModuleType)
        if issubclass(type(owner), type) and imports.is_users(owner.__module__):
            self.classes[nook] = None
        left = set(names)
        for namespace in [vars(owner)] if is_module else _attributes(owner):
            for name in sorted(name for name in left if name in namespace):
                left.discard(name)
                if _IS_SCRATCH(name):
                    continue
                if names[name]:
                    self.variables[nook.then(name)] = None
                else:
                    on = None if is_module else nook
                    self._meet(nook.then(name), namespace[name], names, on, depth, reach - 1)

    def _meet(
        self, nook: Nook, value: Any, names: Names, on: Nook | None, depth: int, reach: int
    ) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType):
            if reach and self._is_within(vars(value).get("__name__")):
                self._look_in(nook, value, names, depth, reach)
        elif issubclass(kind, type) and (home := home_of(value)):
            if reach and self._is_within(home.module):
                self._look_in(home, value, names, depth, reach)
        elif kind in (FunctionType, MethodType, classmethod, staticmethod):
            self.call(nook, value, on, depth + 1)
        else:
            if issubclass(kind, CONTAINERS):
                self.containers[nook] = None
            if reach and self._is_within(kind.__module__):
                self._look_in(nook, value, names, depth, reach)
