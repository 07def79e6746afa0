"""Runs the exit handlers of libraries that were imported ahead, in the workers that need them.

One such import serves many workers, so its handler cannot simply run as each of them ends. It lies
dormant, and runs only in a worker that has left it something, such as rows to write or a folder to
remove. It must then harm nothing that the notebook or other workers are using.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from mpnb.base import journal
from mpnb.base.patching import Stock, patcher
from mpnb.start import reuse
from mpnb.start.handler_notes import Notes
from mpnb.start.removal_guard import Refused, paths_among, removing_only
from mpnb.state import write_guard
from mpnb.state.modules import exclusions, policy, updates
from mpnb.state.modules.changes import Change, are_equal, new_values

_SEARCH_LIMIT = 1000  # Objects.
_FINALIZERS: Any = exclusions.FINALIZERS
_register = atexit.register  # Python's own, as a spare replaces it while a worker runs.


def _module_of(function: Any) -> str:
    while type(function) is functools.partial:
        function = function.func
    return str(getattr(function, "__module__", ""))


class _Handler:
    """Stands in for an exit handler, and calls it if this worker has changed its notes."""

    _notes: Notes
    _is_shared: bool  # Whether other workers have what the same import made.
    _shared_paths: list[str]  # What the template's imports wrote, whichever library it is of.

    def __init__(self, function: object, run: Callable[[], object], held: list[object]) -> None:
        self._function, self._run, self._roots = function, run, [function, *held]
        self._package = exclusions.package_of(_module_of(function))

    def __eq__(self, other: object) -> bool:
        """Pass for the function, so that `atexit.unregister` finds this."""
        return other is self or other == self._function

    def __repr__(self) -> str:
        return repr(self._function)

    def register(self, *, is_template: bool = False) -> None:
        """Read the notes as they are now, and wait for the worker's end."""
        self._notes, self._is_shared = Notes(self._roots, self._package), is_template
        self._shared_paths = list(write_guard.written) if is_template else []
        _register(self)

    def __call__(self) -> None:
        found = self._notes.changes()
        by_worker = updates.made_by_worker(found)
        own = [change for change in by_worker if not _is_copy(change)]
        if not own:
            return
        slots = updates.given_slots()
        given = [change for change in found if change.slot in slots]
        edited = {change.slot for change in by_worker}
        if objects := [c for c in given if c.slot in edited or not _is_setting(c)]:
            self._warn(f"act on the notebook's {policy.listing(objects)}")
            return
        reuse.rule_out(f"the exit handler of {self._package} has run")
        if not (self._is_shared or given):
            self._run()
            return
        others = [*self._shared_paths, *self._notes.values(), *(change.new for change in given)]
        paths = paths_among(_held_by(own)) - paths_among(others)
        try:
            with removing_only(paths):
                self._run()
        except Refused as refused:
            self._warn(f"{refused}, which the notebook or other workers may be using")

    def _warn(self, harm: str) -> None:
        journal.finding(
            "state_not_sent",
            f"The exit handler of {self._package} was stopped in a worker, as it would {harm}.",
            "have the task flush or close what it uses",
            about=self._package,
        )


def _is_copy(change: Change) -> bool:
    """Whether a change only puts a copy of a list or a dict in its place."""
    kind = type(change.new)
    is_alike = type(change.old) is kind and (kind is list or kind is dict)
    return is_alike and are_equal(change.old, change.new)


def _is_setting(given: Change) -> bool:
    """Whether the notebook has given a variable or an attribute a plain value."""
    return given.accessor.is_named and policy.is_plain(given.new)


def _held_by(found: list[Change]) -> list[object]:
    """Return the values that these changes have stored, and some of what those hold in turn."""
    values = [value for change in found for value in new_values(change)]
    limit, seen = len(values) + _SEARCH_LIMIT, set()
    for value in itertools.islice(values, limit):  # It grows as the loop goes.
        if not (id(value) in seen or issubclass(type(value), type | FunctionType | ModuleType)):
            seen.add(id(value))
            values += gc.get_referents(value)
    return values


# The dormant handlers, oldest first. They last as long as the process's imports do.
_registered: list[_Handler] = []
_new: list[_Handler] = []  # Those that wait for the end of their import to be registered.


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
