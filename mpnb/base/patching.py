"""Patch Python and libraries, in such a way that every patch can be listed and undone.

mpnb changes `multiprocessing`, torch and other libraries, and unloading the extension must put them
all back. So each change goes through `patcher`, of which every process has one. It keeps a stack of
patches, each with a name and a function that undoes it.

A patch must not import its library, which may be slow or never used. `wrap` and `when_imported`
therefore leave a hook that waits for the module. The hook runs on whichever thread imports it:

    import numpy
      importlib's _load_unlocked          patched
        SourceFileLoader.exec_module      patched
          hooks given `before=True`       the module is in `sys.modules`, and still empty
          the module's own code
          the other hooks
        any hooks that are left           if the module is not a source file

A patch lasts for one of three spans:

    until `undo`        the usual case: the extension is unloaded
    until `end_scope`   made since `begin_scope`: a reused process is reset for its next worker
    for one block       made through `temporary`

These must always hold:

- An undo leaves alone whatever someone else has since put in the same place.
- A wrapper that has been undone only calls the original, since someone may still hold it.
- A hook runs once. If it fails, its feature is off and the user is told, but the import succeeds.
"""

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

Stock = Callable[..., Any]  # The original function, which its replacement gets as first argument.
Action = Callable[[ModuleType], object]

_ABSENT = object()
_bootstrap: Any = importlib._bootstrap


class _Patch(NamedTuple):
    name: str
    undo: Callable[[], object]
    is_scoped: bool


class _Hook(NamedTuple):
    """An action that waits for a module's import. `feature` names it if it fails."""

    feature: str
    action: Action
    is_scoped: bool

    def run(self, module: ModuleType) -> None:
        with failing_alone(self.feature):
            self.action(module)


@contextlib.contextmanager
def failing_alone(feature: str) -> Iterator[None]:
    """Turn an error in setting up a feature into a warning, so that the user's code goes on."""
    try:
        yield
    except Exception as error:
        logger.exception("Could not set up %s.", feature)
        journal.say(f"Warning: {feature} failed, and is off ({one_line(error)}).")


def as_importlib(function: Callable[..., object]) -> object:
    """Give a function importlib's file name.

    Tracebacks, and warnings that name the importer, then skip its frames as they skip importlib's.
    """
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def is_lazy(module: object) -> bool:
    """Whether a `LazyLoader` has yet to run this module. Reading any attribute would run it."""
    kind = type(module)
    return kind.__name__ == "_LazyModule" and kind.__module__ == "importlib.util"


def _title(owner: object) -> str:
    """Name a module, a class or an instance's class, for the list of patches."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


class Observed:
    """A replacement for a built-in function, which tells `before_call` of each call.

    A library may keep it, so it must pass for the real function: it is equal to that function, and
    does not become a method when it is put in a class.
    """

    def __init__(self, stock: Any, before_call: Callable[..., object]) -> None:
        self.__wrapped__, self._before_call = stock, before_call
        self.__module__, self.__doc__ = stock.__module__, stock.__doc__

    def __call__(self, *args: object, **kwargs: object) -> object:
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
        # The hooks that wait to run before and after a module's code, by the module's name.
        self._before: dict[str, list[_Hook]] = {}
        self._after: dict[str, list[_Hook]] = {}
        self._is_watching_imports = False
        self._about_to_run: set[str] = set()  # In `sys.modules`, but still empty.
        self._is_scoped = False
        self._around_hook: Callable[[bool], AbstractContextManager[object]] | None = None

    def names(self) -> list[str]:
        """List the patches in force, oldest first, and then the temporary ones."""
        names = [patch.name for patch in self._patches]
        for temporary in self._temporary:
            names += temporary.names()
        return names

    def record(self, name: str, undo: Callable[[], object]) -> None:
        """Record a change that the caller has made, because no other method here could make it."""
        self._patches.append(_Patch(name, undo, self._is_scoped))

    def undo(self) -> None:
        """Drop the waiting hooks, and undo every patch, newest first."""
        self._before.clear()
        self._after.clear()
        self._is_watching_imports = False
        while self._patches:
            self._patches.pop().undo()

    def begin_scope(self, around_hook: Callable[[bool], AbstractContextManager[object]]) -> None:
        """Mark the patches made from now on, for `end_scope` to undo.

        The patches of hooks that are already waiting are not marked, since their modules stay
        imported. Until the scope ends, each hook that an import sets off runs inside
        `around_hook(is_lasting)`, where `is_lasting` is True for those earlier hooks.
        """
        self._is_scoped, self._around_hook = True, around_hook

    def end_scope(self) -> None:
        """Undo the patches that were marked since `begin_scope`, newest first."""
        self._is_scoped, self._around_hook = False, None
        scoped = [patch for patch in self._patches if patch.is_scoped]
        for patch in reversed(scoped):
            self._patches.remove(patch)
            patch.undo()

    def _run(self, hooks: list[_Hook], module: ModuleType) -> None:
        """Run each hook in the scope in which it was registered."""
        for hook in hooks:
            was_scoped, around = self._is_scoped, self._around_hook
            self._is_scoped = hook.is_scoped
            try:
                with around(not hook.is_scoped) if around else contextlib.nullcontext():
                    hook.run(module)
            finally:
                self._is_scoped = was_scoped

    @contextlib.contextmanager
    def temporary(self) -> Iterator[Patcher]:
        """Give a patcher whose patches are undone at the end of the block."""
        temporary = Patcher()
        self._temporary.append(temporary)
        try:
            yield temporary
        finally:
            temporary.undo()
            self._temporary.remove(temporary)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute."""
        old = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name, _ABSENT) is not value:
                return
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        setattr(owner, name, value)
        self.record(f"{_title(owner)}.{name}", undo)

    def set_item(
        self, name: str, table: MutableMapping[Any, Any], key: object, value: object
    ) -> None:
        """Set an item of `table`, which `name` stands for in the list of patches."""
        old = table.get(key, _ABSENT)

        def undo() -> None:
            if table.get(key, _ABSENT) is not value:
                return
            if old is _ABSENT:
                table.pop(key)
            else:
                table.update({key: old})

        table[key] = value
        self.record(f"{name}[{key!r}]", undo)

    def insert(self, name: str, items: Callable[[], list[Any]], index: int, item: object) -> None:
        """Insert an item into a list, unless it is there already.

        `items` is a function that returns the list, which may have been replaced by the time of the
        undo.
        """

        def undo() -> None:
            items()[:] = [other for other in items() if other is not item]

        if not any(other is item for other in items()):
            items().insert(index, item)
            self.record(name, undo)

    def wrap(self, module: str, path: str, replacement: Callable[..., object]) -> None:
        """Send calls of `module.path` to `replacement(stock, *arguments)`, once it is imported."""
        action = functools.partial(self._wrap, path, replacement)
        self.when_imported(module, f"the patch to {module}.{path}", action)

    def _wrap(self, path: str, replacement: Callable[..., object], module: ModuleType) -> None:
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
        def patched(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            return replacement(stock, *args, **kwargs) if active else stock(*args, **kwargs)

        if isinstance(own, classmethod | staticmethod):
            self.set(owner, name, type(own)(patched))
        else:
            self.set(owner, name, patched)
        # Record the patch again, with an undo that also switches the wrapper off.
        patch = self._patches.pop()

        def undo() -> None:
            nonlocal active
            active = False  # Someone else may have wrapped or kept the patched function since.
            patch.undo()

        self.record(patch.name, undo)

    def when_imported(self, name: str, feature: str, action: Action, before: bool = False) -> None:
        """Call `action(module)` when the module is imported, or now if it has been.

        With `before`, the action comes before the module's own code runs.
        """
        hook = _Hook(feature, action, self._is_scoped)
        module = sys.modules.get(name)
        if module and (before or name not in self._about_to_run):
            hook.run(module)
            return
        waiting = self._before if before else self._after
        waiting.setdefault(name, []).append(hook)
        if not self._is_watching_imports:
            self._watch_imports()

    def _watch_imports(self) -> None:
        """Patch importlib so that imports run the waiting hooks.

        A finder of our own would have to ask the other finders, and some hosts' finders ask it
        back. So this wraps the two steps that every finder leads to: an import statement's loading
        of a module, and the running of a source file, which a lazy loader does with no such
        statement.
        """
        load, execute = _bootstrap._load_unlocked, SourceFileLoader.exec_module

        @as_importlib
        def _load_unlocked(spec: ModuleSpec) -> object:
            module = load(spec)
            self._run_after(spec.name)
            return module

        @as_importlib
        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            # A module that is not the one in `sys.modules` sets off no hooks.
            name = module.__name__ if sys.modules.get(module.__name__) is module else ""
            self._run_before(name)
            execute(loader, module)
            self._run_after(name)

        self._is_watching_imports = True
        # These two patches serve every hook, so they must outlast any scope.
        was_scoped = self._is_scoped
        self._is_scoped = False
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
            # These are still waiting only if the module is not a source file.
            self._run(self._before.pop(name, []), module)
            self._run(self._after.pop(name, []), module)


patcher = Patcher()
