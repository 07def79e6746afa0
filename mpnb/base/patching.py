"""The one door for changes to Python and to libraries. It can list them all, and undo them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.log import logger

Stock = Callable[..., Any]  # The function that a replacement stands in for: its first argument.
Action = Callable[[ModuleType], object]

_ABSENT = object()
_bootstrap: Any = importlib._bootstrap


class _Patch(NamedTuple):
    name: str
    undo: Callable[[], object]
    is_scoped: bool


class _Hook(NamedTuple):
    feature: str
    action: Action
    is_scoped: bool

    def run(self, module: ModuleType) -> None:
        try:
            self.action(module)
        except Exception as error:  # It must not break the library's import.
            logger.exception("Could not set up %s.", self.feature)
            journal.say(f"Warning: {self.feature} failed, and is off ({one_line(error)}).")


def as_importlib(function: Callable[..., Any]) -> Any:
    """Tracebacks, and warnings that name the importer, skip frames that have this file name."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def is_lazy(module: object) -> bool:
    """Whether a `LazyLoader` has yet to run it. Any attribute would make it do so."""
    kind = type(module)
    return kind.__name__ == "_LazyModule" and kind.__module__ == "importlib.util"


def _title(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


class Observed:
    """Stands for a built-in function, and tells `before_call` of each call. A library may keep it,
    so it must pass for the real one: it is equal to it, and does not become a method in a class."""

    def __init__(self, stock: Any, before_call: Callable[..., object]) -> None:
        self.__wrapped__, self._before_call = stock, before_call
        self.__module__, self.__doc__ = stock.__module__, stock.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before_call(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        return getattr, (self.__wrapped__, "__call__")


class Patcher:
    """Makes patches, at once or as their modules are imported."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._temporary: list[Patcher] = []
        self._before: dict[str, list[_Hook]] = {}
        self._after: dict[str, list[_Hook]] = {}
        self._is_watching_imports = False
        self._about_to_run: set[str] = set()  # In `sys.modules`, but still empty.
        self._is_scoped = False
        self._around_hook: Callable[[bool], AbstractContextManager[object]] | None = None

    def names(self) -> list[str]:
        """Of the patches in force, oldest first."""
        inner = (name for some in self._temporary for name in some.names())
        return [*(patch.name for patch in self._patches), *inner]

    def record(self, name: str, undo: Callable[[], object]) -> None:
        """A change that none of the other methods can make."""
        self._patches.append(_Patch(name, undo, self._is_scoped))

    def undo(self) -> None:
        self._before.clear()
        self._after.clear()
        self._is_watching_imports = False
        while self._patches:
            self._patches.pop().undo()

    def begin_scope(self, around_hook: Callable[[bool], AbstractContextManager[object]]) -> None:
        """Mark the patches from now on, for `end_scope` to undo. Not those of the hooks that are
        waiting already, since their modules stay imported. `around_hook` is told which a hook is:
        True for one of those."""
        self._is_scoped, self._around_hook = True, around_hook

    def end_scope(self) -> None:
        self._is_scoped, self._around_hook = False, None
        for patch in [patch for patch in reversed(self._patches) if patch.is_scoped]:
            self._patches.remove(patch)
            patch.undo()

    def _run(self, hooks: list[_Hook], module: ModuleType) -> None:
        for hook in hooks:
            outer, around = self._is_scoped, self._around_hook
            self._is_scoped = hook.is_scoped
            try:
                with around(not hook.is_scoped) if around else contextlib.nullcontext():
                    hook.run(module)
            finally:
                self._is_scoped = outer

    @contextlib.contextmanager
    def temporary(self) -> Iterator[Patcher]:
        """Patches that last for one block."""
        self._temporary.append(some := Patcher())
        try:
            yield some
        finally:
            some.undo()
            self._temporary.remove(some)

    # Each undo leaves alone what someone else has since put in the same place.

    def set(self, owner: Any, name: str, value: object) -> None:
        old = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name, _ABSENT) is value:
                delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)

        setattr(owner, name, value)
        self.record(f"{_title(owner)}.{name}", undo)

    def set_item(self, name: str, table: MutableMapping[str, Any], key: str, value: object) -> None:
        old = table.get(key, _ABSENT)

        def undo() -> None:
            if table.get(key, _ABSENT) is value:
                table.pop(key) if old is _ABSENT else table.update({key: old})

        table[key] = value
        self.record(f"{name}[{key!r}]", undo)

    def insert(self, name: str, items: Callable[[], list[Any]], index: int, item: object) -> None:
        """`items` gives the list, which may have been replaced by the time of the undo."""

        def undo() -> None:
            items()[:] = [other for other in items() if other is not item]

        if not any(other is item for other in items()):
            items().insert(index, item)
            self.record(name, undo)

    def wrap(self, module: str, path: str, replacement: Callable[..., Any]) -> None:
        """Have calls of `module.path` go to `replacement(stock, *arguments)`."""
        action = functools.partial(self._wrap, path, replacement)
        self.when_imported(module, f"the patch to {module}.{path}", action)

    def _wrap(self, path: str, replacement: Callable[..., Any], module: ModuleType) -> None:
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
        own = vars(owner).get(name)
        if isinstance(own, classmethod):
            stock = own.__func__
        active = True

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return replacement(stock, *args, **kwargs) if active else stock(*args, **kwargs)

        is_bound = isinstance(own, classmethod | staticmethod)
        self.set(owner, name, type(own)(patched) if own and is_bound else patched)
        patch = self._patches.pop()

        def undo() -> None:
            nonlocal active
            active = False  # Someone else may have wrapped or kept the patched function since.
            patch.undo()

        self.record(patch.name, undo)

    def when_imported(self, name: str, feature: str, action: Action, before: bool = False) -> None:
        """Now, if it has been imported. With `before`, the action comes before its code runs."""
        hook = _Hook(feature, action, self._is_scoped)
        if (module := sys.modules.get(name)) and (before or name not in self._about_to_run):
            hook.run(module)
            return
        (self._before if before else self._after).setdefault(name, []).append(hook)
        if not self._is_watching_imports:
            self._watch_imports()

    def _watch_imports(self) -> None:
        """A finder of our own would have to ask the others, and some hosts' finders ask it back.

        So this wraps the two steps that every finder leads to: an import statement's loading of a
        module, and the running of a source file, which a lazy loader does with no such statement.
        """
        load, execute = _bootstrap._load_unlocked, SourceFileLoader.exec_module

        @as_importlib
        def _load_unlocked(spec: ModuleSpec) -> Any:
            module = load(spec)
            self._run_after(spec.name)
            return module

        @as_importlib
        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            name = module.__name__ if sys.modules.get(module.__name__) is module else ""
            self._run_before(name)
            execute(loader, module)
            self._run_after(name)

        was_scoped, self._is_scoped, self._is_watching_imports = self._is_scoped, False, True
        self.set(_bootstrap, "_load_unlocked", _load_unlocked)
        self.set(SourceFileLoader, "exec_module", exec_module)
        self._is_scoped = was_scoped

    def _run_before(self, name: str) -> None:
        if hooks := self._before.pop(name, None):
            self._about_to_run.add(name)
            try:
                self._run(hooks, sys.modules[name])
            finally:
                self._about_to_run.discard(name)

    def _run_after(self, name: str) -> None:
        is_awaited = name in self._after or name in self._before
        if is_awaited and (module := sys.modules.get(name)) and not is_lazy(module):
            self._run(self._before.pop(name, []), module)  # If it was no source file.
            self._run(self._after.pop(name, []), module)


patcher = Patcher()
