"""Tracks the namespaces of scripts: files that were run, as by `%run`, and cannot be imported.

Each script has a unique prefix, and one namespace in each worker. Its globals cross as the
notebook's do, under qualified names such as `3fa9c2-1:rate`. The notebook's own names have no
prefix. `variables` reads and writes any global by such a name.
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

Namespace = dict[str, Any]


class Heading(NamedTuple):
    """What another process needs to make its own module for a script, with `module_for`."""

    prefix: str
    basics: Namespace  # `__name__` and `__file__`.


_counter = itertools.count(1)


class Script:
    """One script's namespace, held weakly in the process that ran the script.

    A dict takes no weak reference, so it is reached through *anchors*: the script's module or its
    functions. The script is forgotten when the last of those has gone.
    """

    def __init__(self, prefix: str, *, known_to_parent: bool) -> None:
        self.prefix = prefix
        self.known_to_parent = known_to_parent
        self.anchors: dict[int, weakref.ref[object]] = {}
        self.kept: ModuleType | None = None  # The module that `module_for` made, if it did.
        _scripts[prefix] = self

    def hold(self, anchor: object) -> None:
        """Reach the namespace through this module or function too."""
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
    def module(self) -> object:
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


class View:
    """Stands for a module of which only the namespace is at hand."""

    def __init__(self, namespace: Namespace) -> None:
        self.__dict__ = namespace


_scripts: dict[str, Script] = {}  # By prefix. Each script enters and removes itself.


def is_special(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


def split(name: str) -> tuple[str, str]:
    """Return a name's prefix (empty for the notebook), and the name as the user writes it."""
    cut = name.find(":") + 1
    return name[:cut], name[cut:]


def bare(name: str) -> str:
    """Return a name without its script's prefix."""
    return split(name)[1]


def everywhere(names: Iterable[str]) -> set[str]:
    """Return these names as they would be in the notebook and in each script."""
    return {prefix + name for name in names for prefix in ["", *_scripts]}


def known() -> list[Script]:
    running()  # Which registers that script.
    return list(_scripts.values())


def of_namespace(namespace: Namespace) -> Script | None:
    return next((s for s in list(_scripts.values()) if s.namespace is namespace), None)


def _register(namespace: Namespace, anchor: object) -> Script:
    script = of_namespace(namespace)
    script = script or Script(f"{os.urandom(3).hex()}-{next(_counter)}:", known_to_parent=False)
    script.hold(anchor)
    return script


def running() -> Script | None:
    """Return the script that stands in `sys.modules` as `__main__` now, if one does."""
    main = sys.modules.get("__main__")
    namespace = getattr(main, "__dict__", host.main_namespace)
    return None if namespace is host.main_namespace else _register(namespace, main)


def _is_imported(namespace: Namespace) -> bool:
    name = namespace.get("__name__")
    module = sys.modules.get(name) if type(name) is str and name != "__main__" else None
    return getattr(module, "__dict__", None) is namespace


def of_function(function: FunctionType) -> Script | None:
    """Return the script whose globals a function has, if any, and register it if it is new."""
    namespace, file = function.__globals__, function.__code__.co_filename
    if namespace is host.main_namespace or _is_imported(namespace):
        return None
    # Code that a library generates, and cloudpickle's copy of a cell's, have private globals.
    is_from_file = "__file__" in namespace and file[:1] != "<" and file not in host.cell_numbers
    return _register(namespace, function) if is_from_file or of_namespace(namespace) else None


def of_module(module: ModuleType) -> Script | None:
    """Return the script whose namespace a module has, if any, and register it if it is new."""
    namespace = vars(module)
    if namespace is host.main_namespace or _is_imported(namespace):
        return None
    return (
        _register(namespace, module) if "__file__" in namespace or of_namespace(namespace) else None
    )


def discover() -> None:
    """Find the scripts that the notebook's variables lead to. A fork must know their prefixes."""
    running()
    for value in list(host.main_namespace.values()):
        kind = type(value)
        if kind is ModuleType:
            of_module(value)
        elif kind is FunctionType:
            of_function(value)
        else:
            cls = value if issubclass(kind, type) else kind
            if cls.__module__ == "__main__":
                for part in list(vars(cls).values()):
                    if type(part) is FunctionType:
                        of_function(part)


def module_for(prefix: str, basics: Namespace) -> Any:
    """Return this process's module for a script, making an empty one if it has none."""
    if (script := _scripts.get(prefix)) is None:
        script = Script(prefix, known_to_parent=True)
        script.kept = ModuleType("")
        vars(script.kept).clear()
        vars(script.kept)["__builtins__"] = vars(builtins)
        script.hold(script.kept)
    if script.kept is not None:
        vars(script.kept).update(basics)
    return script.module


def after_fork() -> None:
    for script in _scripts.values():
        script.known_to_parent = True


class _Variables:
    """The globals of the notebook and of its scripts, by qualified name."""

    def get(self, name: str, default: object = None) -> Any:
        if ":" not in name:
            return host.main_namespace.get(name, default)
        prefix, name = split(name)
        script = _scripts.get(prefix)
        return script.namespace.get(name, default) if script else default

    def __contains__(self, name: str) -> bool:
        return self.get(name, self) is not self

    def __getitem__(self, name: str) -> object:
        if (value := self.get(name, self)) is self:
            raise KeyError(bare(name))
        return value

    def _place(self, name: str) -> tuple[Namespace, str]:
        prefix, name = split(name)
        namespace = vars(module_for(prefix, {})) if prefix else host.main_namespace
        return namespace, name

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
