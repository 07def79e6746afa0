"""Runs the exit handlers of libraries that were imported ahead, in the workers that need them.

Such a handler was registered for no worker in particular, and to run it would shut its library
down for the next. So it lies dormant. It runs at a worker's end only if that worker has changed its
notes, such as rows that are yet to be written, or folders that are to be removed.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpnb.base import journal
from mpnb.base.patching import Stock, patcher
from mpnb.start.handler_notes import Notes
from mpnb.state import write_guard
from mpnb.state.modules import exclusions, policy, updates
from mpnb.state.modules.changes import Change

_FINALIZERS: Any = exclusions.FINALIZERS
_register = atexit.register  # Python's own, as a spare replaces it while a worker runs.


def _module_of(function: Any) -> str:
    while type(function) is functools.partial:
        function = function.func
    return str(getattr(function, "__module__", ""))


class _Handler:
    """Stands in for an exit handler, and calls it if this worker has changed its notes."""

    _notes: Notes
    _shares_files: bool

    def __init__(self, function: object, run: Callable[[], object], held: list[object]) -> None:
        self._function, self._run, self._roots = function, run, [function, *held]
        self._package = exclusions.package_of(_module_of(function))

    def __eq__(self, other: object) -> bool:
        """Pass for the function, so that `atexit.unregister` finds this."""
        return other is self or other == self._function

    def register(self, *, is_template: bool = False) -> None:
        """Read the notes as they are now, and wait for the worker's end."""
        self._notes = Notes(self._roots, self._package)
        self._shares_files = is_template and self._package in write_guard.with_temporary_files
        _register(self)

    def _harm(self, found: list[Change]) -> tuple[str, str] | None:
        """Say what the handler could do to others, and how to avoid that. None if it is safe."""
        if self._shares_files:
            fix = "use %config Mpnb.warm_start = 'spares'"
            return "remove temporary files that other workers share", fix
        given = updates.given_slots()
        for change in found:
            is_setting = change.accessor.is_named and policy.is_plain(change.new)
            if change.slot in given and not is_setting:
                fix = "have the task flush or close what it uses"
                return f"act on the notebook's {policy.listing([change])}", fix
        return None

    def __call__(self) -> None:
        found = self._notes.changes()
        if not any(map(updates.is_workers_own, found)):
            return
        if harm := self._harm(found):
            text = f"The exit handler of {self._package} did not run in a worker, since it could"
            journal.finding("state_not_sent", f"{text} {harm[0]}.", harm[1])
        else:
            shut_down.append(self._package)
            self._run()


shut_down: list[str] = []  # The packages whose dormant handlers have run in this process.
# Oldest first. They last as long as the process's imports do.
_registered: list[_Handler] = []
_new: list[_Handler] = []  # Their imports may not have ended yet.


def _add(function: object, run: Callable[[], object], held: list[object]) -> None:
    """Keep a handler, unless it serves the process itself, which mpnb winds up in its own way."""
    module = _module_of(function)
    is_kernels = exclusions.package_of(module) in exclusions.KERNEL_PACKAGES
    if not (is_kernels or exclusions.describes_process(module)):
        _new.append(_Handler(function, run, held))


def add(function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Keep what an import has passed to `atexit.register`."""
    _add(function, functools.partial(function, *args, **kwargs), [*args, *kwargs.values()])


def _register_and_keep(stock: Stock, /, *args: Any, **kwargs: object) -> object:
    function = stock(*args, **kwargs)
    add(*args, **kwargs)
    return function


def _unregister(stock: Stock, function: object, /) -> None:
    stock(function)
    for handlers in _registered, _new:
        handlers[:] = [handler for handler in handlers if handler != function]


def _finalize(finalizer: weakref.finalize[Any, Any]) -> None:
    """Run a finalizer. To call it would do nothing once `weakref`'s own exit handler has run."""
    if detached := finalizer.detach():
        _, function, args, kwargs = detached
        function(*args, **kwargs)


def add_finalizers(finalizers: Iterable[weakref.finalize[Any, Any]]) -> None:
    """Make dormant those of an import's finalizers that would run at exit."""
    for finalizer in finalizers:
        if finalizer.atexit and (details := finalizer.peek()):
            _, function, args, kwargs = details
            finalizer.atexit = False
            _add(function, functools.partial(_finalize, finalizer), [*args, *kwargs.values()])


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """Keep the exit handlers that the block's imports register."""
    with patcher.temporary() as patches:
        patches.wrap("atexit", "register", _register_and_keep)
        patches.wrap("atexit", "unregister", _unregister)
        yield


def register_new(*, is_template: bool = False) -> None:
    """Register the handlers of the imports that have just ended."""
    while _new:
        _registered.append(handler := _new.pop(0))
        handler.register(is_template=is_template)


def replace_all(*, is_template: bool = False) -> None:
    """Drop the exit handlers that are registered so far, and register the dormant ones instead."""
    atexit._clear()
    add_finalizers(list(_FINALIZERS))
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    _register(logging.shutdown)
    _new[:], _registered[:] = [*_registered, *_new], []
    register_new(is_template=is_template)
