"""Keeps track of whose exit handlers run as a worker ends.

They run at the end of each worker, as they would in a process of its own. A library whose handler
has run has shut itself down, so the reset must not leave it believing that it is still set up.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from mpnb.base.patching import Stock, patcher
from mpnb.start import dormant_handlers
from mpnb.start.in_spare.libraries import IMPORT_IT
from mpnb.start.reuse import irreversibly, rule_out
from mpnb.state.modules import exclusions, import_hook

_FINALIZERS: Any = exclusions.FINALIZERS


def _calling_package() -> str:
    """Name the nearest package on the stack that is not the standard library's or mpnb's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = exclusions.package_of(frame.f_globals.get("__name__"))
        if package != "mpnb" and package not in sys.stdlib_module_names:
            return package
    return ""


class _Importing(threading.local):
    """The import of a library that this thread is in, if any."""

    is_lazy = False  # It is not one that a task has asked for.
    for_task: str | None = None  # The library that a task has asked for.


class ExitHandlers:
    """Decides, for each handler that is registered in a worker, what it means for the reset."""

    def __init__(self, shut_down: set[str]) -> None:
        """The packages that register a handler are added to `shut_down`."""
        self._shut_down, self._importing = shut_down, _Importing()
        self._finalized: list[weakref.ref[object]] = []

    def watch(self) -> None:
        """Watch for exit handlers, audit hooks and fork hooks, until the reset undoes this."""
        patcher.wrap("atexit", "register", self._register)
        for module, name in ("sys", "addaudithook"), ("os", "register_at_fork"):
            if hasattr(sys.modules[module], name):
                patcher.wrap(module, name, self._unless_importing)

    def _is_in_library_import(self) -> bool:
        is_importing = self._importing.is_lazy or self._importing.for_task
        return bool(is_importing) and not import_hook.is_in_own_import()

    def _unless_importing(self, stock: Stock, *args: object, **kwargs: object) -> object:
        """Add a hook that cannot be removed. Only a library's import may, if reuse is to go on."""
        if self._is_in_library_import():
            return stock(*args, **kwargs)
        return irreversibly(stock, *args, **kwargs)

    def _register(
        self, stock: Stock, function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Stand in for `atexit.register`."""
        home = exclusions.home_of(function)
        if home in ("weakref", "multiprocessing", "multiprocess", "logging"):
            pass  # These serve everyone, and are put back with the interpreter's state.
        elif not self._is_in_library_import():
            self._shut_down.add(_calling_package())
        elif library := self._importing.for_task:
            rule_out(f"a task imported {library}, which has an exit handler", IMPORT_IT)
        else:
            dormant_handlers.add(function, *args, **kwargs)
            return function
        return stock(function, *args, **kwargs)

    @contextlib.contextmanager
    def importing(self, for_task: str | None) -> Iterator[None]:
        """Mark a library's import. `for_task` names it, if the user's code has asked for it.

        Otherwise, the exit handlers and finalizers that the import makes lie dormant.
        """
        state, before = self._importing, set(_FINALIZERS)
        outer = state.is_lazy, state.for_task
        state.is_lazy, state.for_task = not for_task, for_task
        try:
            yield
        finally:
            state.is_lazy, state.for_task = outer
            if not for_task:
                dormant_handlers.add_finalizers(f for f in list(_FINALIZERS) if f not in before)

    def note_due(self) -> None:
        """Note the objects whose finalizers are about to run among the exit handlers."""
        self._finalized = [each.weakref for each in list(_FINALIZERS.values()) if each.atexit]

    def survivor(self) -> str | None:
        """Name the class of an object that is still alive though its finalizer has run."""
        for reference in self._finalized:
            if (value := reference()) is not None:
                return type(value).__name__
        return None
