"""The namespaces of scripts: files that were run, as by `%run`, and that no worker can import.

Each has a token, and one namespace in each worker. Its globals cross as the notebook's do, under
qualified names such as `3fa9c2-1:rate`. The notebook's own names have no prefix.
"""

from __future__ import annotations

import builtins
import itertools
import os
import sys
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base.host import host
from mpnb.namespace import bytecode
from mpnb.namespace.bytecode import Reads

Namespace = dict[str, Any]


class Heading(NamedTuple):
    """The arguments of `module_for`."""

    prefix: str
    basics: Namespace


_counter = itertools.count(1)


class Script:
    """A dict takes no weak reference, so it is reached through its module or its functions."""

    def __init__(self, prefix: str, *, known_above: bool) -> None:
        self.prefix, self.known_above = prefix, known_above
        self.anchors: dict[int, weakref.ref[Any]] = {}
        self.kept: ModuleType | None = None
        _scripts[prefix] = self

    def hold(self, anchor: Any) -> None:
        if (key := id(anchor)) not in self.anchors:
            self.anchors[key] = weakref.ref(anchor, lambda _: self._release(key))

    def _release(self, key: int) -> None:
        self.anchors.pop(key, None)
        if not self.anchors and _scripts and _scripts.get(self.prefix) is self:
            del _scripts[self.prefix]

    def _living(self) -> list[object]:
        return [a for reference in list(self.anchors.values()) if (a := reference()) is not None]

    @property
    def namespace(self) -> Namespace:
        for reference in list(self.anchors.values()):
            if (anchor := reference()) is not None:
                return anchor.__globals__ if type(anchor) is FunctionType else vars(anchor)
        return {}

    @property
    def module(self) -> Any:
        found = next((a for a in self._living() if type(a) is not FunctionType), None)
        return View(self.namespace) if found is None else found

    @property
    def heading(self) -> Heading:
        namespace = self.namespace
        basics: Namespace = {k: namespace[k] for k in ("__name__", "__file__") if k in namespace}
        return Heading(self.prefix, basics)

    def __reduce__(self) -> tuple[Any, ...]:
        return module_for, tuple(self.heading)

    def names(self) -> set[str]:
        return {self.prefix + name for name in list(self.namespace) if not is_special(name)}

    def qualify(self, reads: Reads) -> Reads:
        def qualified(names: Iterable[str]) -> set[str]:
            return {self.prefix + name for name in names}

        blind = reads.lookups & {bytecode.EVALUATES, bytecode.INDEXES_GLOBALS}
        return Reads(
            names=qualified(reads.names) | (self.names() if blind else set()),
            candidates=qualified(reads.candidates),
            stores=qualified(reads.stores),
            lookups=reads.lookups - blind,
            queried=qualified(reads.queried),
            packages=reads.packages,
        )


class View:
    """Stands for a module of which only the namespace is at hand."""

    def __init__(self, namespace: Namespace) -> None:
        self.__dict__ = namespace


_scripts: dict[str, Script] = {}


def is_special(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


def split(name: str) -> tuple[str, str]:
    """The prefix, which is empty for the notebook, and the name as the user writes it."""
    cut = name.find(":") + 1
    return name[:cut], name[cut:]


def bare(name: str) -> str:
    return split(name)[1]


def everywhere(names: Iterable[str]) -> set[str]:
    """These names in the notebook and in each script."""
    return {prefix + name for name in names for prefix in ["", *_scripts]}


def known() -> list[Script]:
    running()
    return list(_scripts.values())


def of_namespace(namespace: Namespace) -> Script | None:
    return next((s for s in list(_scripts.values()) if s.namespace is namespace), None)


def _enrol(namespace: Namespace, anchor: Any) -> Script:
    script = of_namespace(namespace)
    script = script or Script(f"{os.urandom(3).hex()}-{next(_counter)}:", known_above=False)
    script.hold(anchor)
    return script


def running() -> Script | None:
    """The script that stands in `sys.modules` as `__main__` now."""
    main = sys.modules.get("__main__")
    namespace = getattr(main, "__dict__", host.main_namespace)
    return None if namespace is host.main_namespace else _enrol(namespace, main)


def _is_imported(namespace: Namespace) -> bool:
    name = namespace.get("__name__")
    module = sys.modules.get(name) if type(name) is str and name != "__main__" else None
    return getattr(module, "__dict__", None) is namespace


def of_function(function: FunctionType) -> Script | None:
    namespace, file = function.__globals__, function.__code__.co_filename
    if namespace is host.main_namespace or _is_imported(namespace):
        return None
    # Code that a library generates, and cloudpickle's copy of a cell's, have private globals.
    is_from_file = "__file__" in namespace and file[:1] != "<" and file not in host.cell_numbers
    return _enrol(namespace, function) if is_from_file or of_namespace(namespace) else None


def of_module(module: ModuleType) -> Script | None:
    namespace = vars(module)
    if namespace is host.main_namespace or _is_imported(namespace):
        return None
    return _enrol(namespace, module) if "__file__" in namespace or of_namespace(namespace) else None


def discover() -> None:
    """Find the scripts that the notebook's variables lead to. A fork must know their tokens."""
    running()
    for value in list(host.main_namespace.values()):
        kind = type(value)
        if kind is ModuleType:
            of_module(value)
        elif kind is FunctionType:
            of_function(value)
        elif (cls := value if issubclass(kind, type) else kind).__module__ == "__main__":
            for part in list(vars(cls).values()):
                if type(part) is FunctionType:
                    of_function(part)


def reads_of(function: FunctionType) -> Reads:
    """What it reads from the notebook or from its script. Do not change the result."""
    if function.__globals__ is host.main_namespace:
        return bytecode.reads_of(function.__code__)
    script = of_function(function)
    return script.qualify(bytecode.reads_of(function.__code__)) if script else Reads()


def module_for(prefix: str, basics: Namespace) -> Any:
    """In the receiver: its own module for that script."""
    if (script := _scripts.get(prefix)) is None:
        script = Script(prefix, known_above=True)
        script.kept = ModuleType("")
        vars(script.kept).clear()
        vars(script.kept)["__builtins__"] = vars(builtins)
        script.hold(script.kept)
    if script.kept is not None:
        vars(script.kept).update(basics)
    return script.module


def after_fork() -> None:
    for script in _scripts.values():
        script.known_above = True


class _Variables:
    """The globals of the notebook and of its scripts, by qualified name."""

    def get(self, name: str, default: Any = None) -> Any:
        if ":" not in name:
            return host.main_namespace.get(name, default)
        prefix, name = split(name)
        script = _scripts.get(prefix)
        return script.namespace.get(name, default) if script else default

    def __contains__(self, name: str) -> bool:
        return self.get(name, self) is not self

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name, self)) is self:
            raise KeyError(bare(name))
        return value

    def _place(self, name: str) -> tuple[Namespace, str]:
        prefix, name = split(name)
        return vars(module_for(prefix, {})) if prefix else host.main_namespace, name

    def __setitem__(self, name: str, value: object) -> None:
        namespace, name = self._place(name)
        namespace[name] = value

    def discard(self, name: str) -> None:
        namespace, name = self._place(name)
        namespace.pop(name, None)

    def copy(self) -> Namespace:
        found = dict(host.main_namespace)
        for script in list(_scripts.values()):
            items = list(script.namespace.items())
            found.update((script.prefix + name, value) for name, value in items)
        return found


variables = _Variables()
