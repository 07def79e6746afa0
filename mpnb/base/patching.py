"""Patches that can be undone, and that wait for their module to be imported."""

from __future__ import annotations

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patcher:
    """Makes patches, and undoes them all. While any module is awaited it is an import hook."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._awaited: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._finding: set[str] = set()

    def wrap(self, module: str, path: str, replacement: Callable[..., Any]) -> None:
        """Have calls of `module.path` go to `replacement(stock, *arguments)`."""
        self.when_imported(module, lambda loaded: self._wrap(loaded, path, replacement))

    def _wrap(self, module: ModuleType, path: str, replacement: Callable[..., Any]) -> None:
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            stock = getattr(owner, name)
        except AttributeError:
            warnings.warn(
                f"mpnb: this version of {module.__name__} has no {path}, "
                "so the part of mpnb that needs it is off.",
                stacklevel=1,
            )
            return
        own = vars(owner).get(name, _ABSENT)
        if isinstance(own, classmethod):
            stock = own.__func__
        active = True

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return replacement(stock, *args, **kwargs) if active else stock(*args, **kwargs)

        installed = type(own)(patched) if isinstance(own, classmethod | staticmethod) else patched
        setattr(owner, name, installed)

        def undo() -> None:
            nonlocal active
            active = False  # Someone else may have wrapped or kept the patched function since.
            if vars(owner).get(name) is not installed:
                return
            if own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self._awaited.clear()
        while self._undo:
            self._undo.pop()()

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        if module := sys.modules.get(name):
            action(module)
            return
        self._awaited.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            self._undo.append(self._leave_import_hooks)

    def _leave_import_hooks(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._awaited or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        for action in self._awaited.pop(module.__name__, []):
            action(module)


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, notify: Callable[[ModuleType], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)
