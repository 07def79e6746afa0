"""The pickler for everything that is sent to another process. Plain `pickle` is never patched.

The package's docstring has the tree of all the picklers.
"""

from __future__ import annotations

import copyreg
import io
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from mpnb.base.host import host
from mpnb.base.start_methods import PACKAGES
from mpnb.namespace import identity
from mpnb.serialize import (
    arrays,
    builtin_types,
    classes,
    definitions,
    dilled,
    locating,
    paths,
    reducers,
)
from mpnb.serialize.base_pickler import BasePickler, Route, TooLarge
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.iterative import IterativePickler, is_race
from mpnb.serialize.recursion import RecursivePickler
from mpnb.serialize.spans import plan_overlaps
from mpnb.serialize.stock import FORKING_REDUCERS

Writer = RecursivePickler | IterativePickler


class _LimitedFile(io.BytesIO):
    """A buffer that raises `TooLarge` rather than grow beyond its limit."""

    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise TooLarge
        return super().write(data)


class Pickler(BasePickler):
    """Pickles one value with mpnb's reducers.

    The bytes are written by a `Writer`, a new one for each attempt, which calls `_reduce` for each
    object. Subclasses set the route, and say which definitions the receiver can find by itself.
    """

    persistent_id: Callable[[Any], object] | None = None
    _outer_popens: list[tuple[Any, Any]] | None = None  # What `_pose_as_popen` has replaced.
    _last: object = None  # The latest object to be reduced, which is blamed for a failure.
    # The latest type that needed no reducer, as there may be a long run of it.
    _left_to_pickle: type | None = None

    def can_cross(self, value: object, taken_for_granted: object) -> bool:
        return can_cross(value, taken_for_granted, route=self.route, is_remote=self.is_remote)

    def refer(self, definition: object) -> Reduction | None:
        """Return a reduction that finds a definition in the receiver, or None to send it whole."""
        return None

    def _reduce(self, value: object) -> Reduction:
        """Reduce one object, as the writer's `reducer_override`. This is a hot path.

        The first to answer wins: a reducer that the user or a library has registered, mpnb's own,
        cloudpickle's, and pickle itself. mpnb's own come before those of torch and multiprocessing.
        """
        kind = type(value)
        if kind is self._left_to_pickle:
            self._last = value
            return NOT_IMPLEMENTED
        if kind is FunctionType or kind is identity.CachedFunction or issubclass(kind, type):
            return self._reduce_definition(value, kind)
        self._last = value
        own, shared, _, _ = reducers.for_type(kind)
        if self._outer_popens is None and not self.is_queue_item:
            self._pose_as_popen()
        custom = registered_reducer(kind)
        if shared:
            locating.require_same_machine()
            self.shares = True
            self.kept.append(value)
        if own and (not custom or _gives_way(custom)):
            reduced = own(self, value)
            if reduced is not NotImplemented:
                return reduced
        if custom := custom or cloudpickles_reducer(kind):
            return custom(value)
        if not (own or shared):
            self._left_to_pickle = kind
        return NOT_IMPLEMENTED

    def _reduce_definition(self, definition: Any, kind: type) -> Reduction:
        """Reduce a function or a class: by import, else as `refer` says, else by value."""
        if kind is FunctionType and definition.__globals__ is host.main_namespace:
            pass  # A function of the notebook's is never importable.
        elif identity.is_importable(definition):
            self.note_module(definition.__module__)
            return NOT_IMPLEMENTED
        elif issubclass(kind, type):
            if identity.is_native(definition):
                return _reduce_builtin_type(definition)
            original = reducers.REDUCERS[reducers.REPLACED_CLASS](self, definition)
            if original is not NotImplemented:
                return original
        return self.refer(definition) or self.by_value(definition, kind)

    def by_value(self, definition: Any, kind: type) -> Reduction:
        if issubclass(kind, type):
            return classes.reduce_class(self, definition, identity.token_of(definition))
        # A closure is a value like any other, and always carries its current state.
        token = identity.token_of(definition) if identity.is_named(definition) else None
        if kind is FunctionType:
            return definitions.reduce_function(self, definition, token)
        return definitions.reduce_cached_function(self, definition, token)

    def _pose_as_popen(self) -> None:
        """Tell multiprocessing, until the attempt ends, that this thread is starting a process.

        Locks and queues let themselves be pickled only then.
        """
        contexts = filter(None, (sys.modules.get(f"{package}.context") for package in PACKAGES))
        self._outer_popens = [(context, context.get_spawning_popen()) for context in contexts]
        for context, _ in self._outer_popens:
            context.set_spawning_popen(self.lender)

    def _write(self, writer: Writer) -> None:
        writer.dump(self.root)

    def _attempt(self, writer_type: Any) -> bytes:
        """Pickle the value once, with a new writer of this type."""
        file = io.BytesIO()
        if self.limit:
            file = _LimitedFile()
            file.limit = self.limit
        writer = writer_type(file, self.protocol)
        writer.reducer_override = self._reduce
        if self.persistent_id:
            writer.persistent_id = self.persistent_id
        was_remote, locating.destination.is_remote = locating.destination.is_remote, self.is_remote
        try:
            self._write(writer)
        finally:
            locating.destination.is_remote = was_remote
            if self._outer_popens is not None:
                for context, outer in self._outer_popens:
                    context.set_spawning_popen(outer)
                self._outer_popens = None
        return file.getvalue()

    def _attempt_with_retries(self) -> bytes:
        """Try the fast writer, then the iterative one if the data is deep or is being changed.

        The iterative writer gets three tries.
        """
        for writer_type in RecursivePickler, IterativePickler, IterativePickler:
            try:
                return self._attempt(writer_type)
            except RuntimeError as error:
                is_deep = isinstance(error, RecursionError) and writer_type is RecursivePickler
                if not (is_deep or is_race(error)):
                    raise
            self._start_again()
        return self._attempt(IterativePickler)

    def _start_again(self) -> None:
        """Drop what the last attempt has collected."""
        for name in self._PER_ATTEMPT:
            self.__dict__.pop(name, None)
        self._left_to_pickle = None

    def pack(self) -> bytes:
        """Return the pickle, or raise `Refused`, which names the part that cannot be sent."""
        made = self.__dict__  # To read a lazy attribute in the usual way would make it.
        try:
            data = self._attempt_with_retries()
            if "arrays" in made or "views" in made:
                self.plan = plan_overlaps(arrays.views_in(self.arrays) | self.views)
                if self.plan:  # Some views overlap, so pickle again, with one copy for them all.
                    self._start_again()
                    data = self._attempt_with_retries()
        except Exception as error:
            failure = paths.explain(error, self._last, self.roots(), self.downward)
        else:
            for reads in dilled.reads_in(data):
                self.reads.add(reads)
            for action in made.get("on_packed", ()):
                action()
            return data
        try:
            raise failure
        finally:
            del failure  # A cycle would keep every caller's frame, and the pipes that they hold.


_CLOUDPICKLE_MODULES = {"builtins", "logging", "typing", "dataclasses", "abc", "_weakrefset"}


def registered_reducer(kind: type) -> Callable[[Any], Reduction] | None:
    """Return the reducer that `ForkingPickler` or `copyreg` has for this type, if any."""
    found = FORKING_REDUCERS.get(kind) or copyreg.dispatch_table.get(kind)
    if not found and (other := sys.modules.get("multiprocess.reduction")):
        found = other.ForkingPickler._extra_reducers.get(kind)
    return found


def _gives_way(registered: object) -> bool:
    """Whether a registered reducer is torch's or multiprocessing's, so that mpnb's comes first."""
    return str(getattr(registered, "__module__", "")).startswith(("torch.", "multiprocess"))


def cloudpickles_reducer(kind: type) -> Callable[[Any], Reduction] | None:
    """Return cloudpickle's reducer for this type, if it has one.

    cloudpickle takes milliseconds to import, and has reducers only for the standard library's
    types, so it is not imported for any other.
    """
    if kind.__module__ not in _CLOUDPICKLE_MODULES or kind is BuiltinFunctionType:
        return None
    import cloudpickle

    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    return reducer if reducer and not issubclass(kind, io.IOBase) else None


def _reduce_builtin_type(cls: type) -> Reduction:
    """Reduce a type that C code made, and that cannot be imported by its name."""
    import cloudpickle

    if cls is type(threading.Lock()):
        return type, (threading.Lock(),)
    reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)
    if reduced is NotImplemented or len(reduced) != 2:
        return builtin_types.reduce_unnamed(cls)
    return tuple(reduced)


class Probe(Pickler):
    """Packs a value as a global, but only to learn whether that can be done, and how large it is.

    Unlike the other picklers, it never copies large memory, and nothing unpickles its bytes.
    """

    route, protocol, dry = Route.STATE, 5, True

    def _reduce(self, value: object) -> Reduction:
        if any(value is granted for granted in self.taken_for_granted):
            return tuple, ()
        return super()._reduce(value)

    def can_cross(self, value: object, taken_for_granted: object) -> bool:
        granted = *self.taken_for_granted, taken_for_granted
        return can_cross(value, *granted, route=self.route, is_remote=self.is_remote)


def can_cross(
    value: object, *taken_for_granted: object, route: Route = Route.STATE, is_remote: bool = False
) -> bool:
    """Whether `value` can be pickled, without looking into the objects `taken_for_granted`."""
    probe = Probe(value, "value")
    probe.taken_for_granted, probe.route, probe.is_remote = taken_for_granted, route, is_remote
    try:
        probe.pack()
    except paths.Refused:
        return False
    return True
