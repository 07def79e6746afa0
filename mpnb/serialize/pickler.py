"""The pickler for everything that crosses. Plain `pickle` is never touched."""

from __future__ import annotations

import copyreg
import io
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import identity
from mpnb.serialize import (
    arrays,
    builtin_types,
    classes,
    definitions,
    dilled,
    paths,
    reducers,
)
from mpnb.serialize.base_pickler import BasePickler, Route, TooLarge
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.iterative import IterativePickler, is_race
from mpnb.serialize.recursion import ShallowPickler
from mpnb.serialize.spans import plan_overlaps

PACKAGES = ("multiprocessing", "multiprocess")
_STOCK_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


Writer = ShallowPickler | IterativePickler


class _LimitedFile(io.BytesIO):
    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise TooLarge
        return super().write(data)


class Pickler(BasePickler):
    """Pickles one object. Subclasses say which definitions the receiver can find by itself."""

    persistent_id: Callable[[Any], Any] | None = None
    _outer_popens: list[tuple[Any, Any]] | None = None
    _last: Any = None
    _left_to_pickle: type | None = None  # The latest such type, as there may be a long run of it.

    def can_cross(self, value: object, taken_for_granted: object) -> bool:
        return can_cross(value, taken_for_granted, route=self.route)

    def refer(self, definition: object) -> Reduction | None:
        """A reduction that finds the definition in the receiver, or None to send it by value."""
        return None

    def _reduce(self, value: object) -> Reduction:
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
            self.shares = True
            self.kept.append(value)
        yields = custom and str(getattr(custom, "__module__", "")).startswith(
            ("torch.", "multiprocess")
        )
        if own and (not custom or yields) and (reduced := own(self, value)) is not NotImplemented:
            return reduced
        if custom := custom or cloudpickles_reducer(kind):
            return custom(value)
        if not (own or shared):
            self._left_to_pickle = kind
        return NOT_IMPLEMENTED

    def _reduce_definition(self, definition: Any, kind: type) -> Reduction:
        if kind is FunctionType and definition.__globals__ is host.main_namespace:
            pass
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
        """Locks and queues let themselves be pickled only while a process is being started."""
        contexts = filter(None, (sys.modules.get(f"{package}.context") for package in PACKAGES))
        self._outer_popens = [(context, context.get_spawning_popen()) for context in contexts]
        for context, _ in self._outer_popens:
            context.set_spawning_popen(self.lender)

    def _write(self, writer: Writer) -> None:
        writer.dump(self.root)

    def _attempt(self, writer_type: Any) -> bytes:
        file = io.BytesIO()
        if self.limit:
            file = _LimitedFile()
            file.limit = self.limit
        writer = writer_type(file, self.protocol)
        writer.reducer_override = self._reduce
        if self.persistent_id:
            writer.persistent_id = self.persistent_id
        try:
            self._write(writer)
        finally:
            if self._outer_popens is not None:
                for context, outer in self._outer_popens:
                    context.set_spawning_popen(outer)
                self._outer_popens = None
        return file.getvalue()

    def _attempt_until_whole(self) -> bytes:
        for writer_type in ShallowPickler, IterativePickler, IterativePickler:
            try:
                return self._attempt(writer_type)
            except RuntimeError as error:
                is_deep = isinstance(error, RecursionError) and writer_type is ShallowPickler
                if not (is_deep or is_race(error)):
                    raise
            self._start_again()
        return self._attempt(IterativePickler)

    def _start_again(self) -> None:
        for name in self._PER_ATTEMPT:
            self.__dict__.pop(name, None)
        self._left_to_pickle = None

    def pack(self) -> bytes:
        """Raises `Refused`, naming the part that cannot cross."""
        made = self.__dict__
        try:
            data = self._attempt_until_whole()
            if "arrays" in made or "views" in made:
                self.plan = plan_overlaps(arrays.views_in(self.arrays) | self.views)
                if self.plan:
                    self._start_again()
                    data = self._attempt_until_whole()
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
    found = _STOCK_REDUCERS.get(kind) or copyreg.dispatch_table.get(kind)
    if not found and (other := sys.modules.get("multiprocess.reduction")):
        found = other.ForkingPickler._extra_reducers.get(kind)
    return found


def cloudpickles_reducer(kind: type) -> Callable[[Any], Reduction] | None:
    """It takes milliseconds to import, and has reducers only for the standard library's types."""
    if kind.__module__ not in _CLOUDPICKLE_MODULES or kind is BuiltinFunctionType:
        return None
    import cloudpickle

    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    return reducer if reducer and not issubclass(kind, io.IOBase) else None


def _reduce_builtin_type(cls: type) -> Reduction:
    import cloudpickle

    if cls is type(threading.Lock()):
        return type, (threading.Lock(),)
    reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)
    if reduced is NotImplemented or len(reduced) != 2:
        return builtin_types.reduce_unnamed(cls)
    return tuple(reduced)


class Probe(Pickler):
    """Packs as for a global, but only to learn whether it can be done, and how large it is."""

    route, protocol, dry = Route.STATE, 5, True
    taken_for_granted: tuple[object, ...] = ()

    def _reduce(self, value: object) -> Reduction:
        if any(value is granted for granted in self.taken_for_granted):
            return tuple, ()
        return super()._reduce(value)

    def can_cross(self, value: object, taken_for_granted: object) -> bool:
        return can_cross(value, *self.taken_for_granted, taken_for_granted, route=self.route)


def can_cross(value: object, *taken_for_granted: object, route: Route = Route.STATE) -> bool:
    probe = Probe(value, "value")
    probe.taken_for_granted, probe.route = taken_for_granted, route
    try:
        probe.pack()
    except paths.Refused:
        return False
    return True
