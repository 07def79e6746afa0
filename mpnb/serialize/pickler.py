"""The pickler for everything that crosses. Plain `pickle` is never touched."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import pickle
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Generic, TypeVar

from mpnb.base.host import host
from mpnb.namespace import identity
from mpnb.namespace.bytecode import Reads
from mpnb.serialize import (
    arrays,
    builtin_types,
    classes,
    definitions,
    dilled,
    memory,
    paths,
    reducers,
)
from mpnb.serialize.depth import DeepPickler
from mpnb.serialize.os_handles import Call, Lender, lend_once
from mpnb.system import Handle

T = TypeVar("T")
PACKAGES = ("multiprocessing", "multiprocess")
_STOCK_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class Route(enum.Enum):
    STATE = "a global, a dataset, or the arguments of a process"
    TASK = "a task, on its way to a pool's worker"
    RESULT = "a task's result, or a loader's batch"
    QUEUE = "an item on a queue or a pipe, which any process may read"


class TooLarge(BaseException):
    """Raised to abandon a pickle that has passed its limit."""


class _Writer(pickle.Pickler):
    """A subclass, so that an instance can be given its hooks."""


class _LimitedFile(io.BytesIO):
    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise TooLarge
        return super().write(data)


class _lazy(Generic[T]):
    """Like `cached_property`, without the lock that makes it slow on Python 3.11."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> T:
        value = instance.__dict__[self.name] = self.make()
        return value


class Pickler:
    """Packs one object. Subclasses say which definitions the receiver can find by itself."""

    route: Route
    protocol: int | None = None
    dry = False  # Only measuring: copy no memory and move no tensor.
    local = False  # It will be unpacked in this same process.
    limit = 0
    size = 0  # Of what travels beside the pickle.
    inline = 0  # Bytes of tensors in the pickle itself.
    shares = False  # Whether it holds a lock, a queue or a shared value.
    plan: dict[int, tuple[int, int]] = {}  # noqa: RUF012 - replaced, never changed.
    persistent_id: Callable[[Any], Any] | None = None
    _outer_popens: list[tuple[Any, Any]] | None = None
    _last: Any = None

    def __init__(self, root: Any, name: str | Callable[[], paths.Roots]) -> None:
        """`name` is what the user calls the root, or gives its parts with their names."""
        self.root, self.name = root, name

    @property
    def is_state(self) -> bool:
        return self.route is Route.STATE

    @property
    def is_queue_item(self) -> bool:
        return self.route is Route.QUEUE

    @property
    def downward(self) -> bool:
        return self.route is Route.STATE or self.route is Route.TASK

    def roots(self) -> paths.Roots:
        return [(self.name, self.root)] if isinstance(self.name, str) else self.name()

    # Most tasks need none of these, so each is made on first use.
    lender = _lazy(Lender)
    reads = _lazy(Reads)
    spans = _lazy(memory.Spans)
    arrays = _lazy(list[tuple[Any, Any]])
    views = _lazy(dict[int, list[tuple[int, int, int]]])
    functions = _lazy(list[FunctionType])
    classes = _lazy(list[type])
    kept = _lazy(list[Any])  # Must stay alive until it has been unpacked.
    on_packed = _lazy(list[Callable[[], object]])
    _made = _lazy(dict[int, tuple[Any, Any]])
    _marked = _lazy(dict[int, Any])
    _PER_ATTEMPT = ("lender", "spans", "arrays", "views", "on_packed", "_made", "size", "inline")

    @property
    def handles(self) -> list[Handle]:
        return self.lender.handles if "lender" in self.__dict__ else []

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """One stand-in for each object, so that pickle keeps its identity."""
        if id(key) not in self._made:
            self._made[id(key)] = key, make()
        return self._made[id(key)][1]

    def mark(self, value: Any) -> None:
        """A reducer's note to itself about an object that it will meet later in this pickle."""
        self._marked[id(value)] = value

    def is_marked(self, value: Any) -> bool:
        return id(value) in self._marked

    def lend(self, handle: Handle) -> Call:
        return (
            lend_once(handle) if self.is_queue_item and not self.dry else self.lender.lend(handle)
        )

    def check_room(self, size: int) -> None:
        """Before something large is copied."""
        if self.limit and self.size + size > self.limit:
            raise TooLarge

    def note_function(self, function: FunctionType, reads: Reads) -> None:
        self.reads.add(reads)
        self.functions.append(function)

    def note_class(self, cls: type) -> None:
        self.classes.append(cls)

    def copyable_parts(self, definition: Any, token: str | None, parts: Any) -> dict[str, Any]:
        return parts  # type: ignore[no-any-return]

    def can_cross(self, value: Any, taken_for_granted: Any) -> bool:
        return can_cross(value, taken_for_granted, route=self.route)

    def has_packed(self, value: Any) -> bool:
        return False

    def span_holding(self, start: int, end: int) -> memory.Span | None:
        return self.spans.holding(start, end)

    def refer(self, definition: Any) -> Any:
        """A reduction that finds the definition in the receiver, or None to send it by value."""
        return None

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or kind is identity.CachedFunction or issubclass(kind, type):
            return self._reduce_definition(value, kind)
        self._last = value
        own, shared, _ = reducers.for_type(kind)
        if self._outer_popens is None and not self.is_queue_item:
            self._pose_as_popen()
        custom = _STOCK_REDUCERS.get(kind) or copyreg.dispatch_table.get(kind)
        if other := sys.modules.get("multiprocess.reduction"):
            custom = custom or other.ForkingPickler._extra_reducers.get(kind)
        if shared:
            self.shares = True
            self.kept.append(value)
        yields = custom and str(getattr(custom, "__module__", "")).startswith(
            ("torch.", "multiprocess")
        )
        if own and (not custom or yields) and (reduced := own(self, value)) is not NotImplemented:
            return reduced
        if custom:
            return custom(value)
        if identity.is_native(kind) or kind.__module__ in _CLOUDPICKLE_MODULES:
            return _reduce_by_cloudpickle(value, kind)
        return NotImplemented

    def _reduce_definition(self, definition: Any, kind: type) -> Any:
        if kind is FunctionType and definition.__globals__ is host.main_namespace:
            pass
        elif identity.is_importable(definition):
            return NotImplemented
        elif issubclass(kind, type):
            if identity.is_native(definition):
                return _reduce_builtin_type(definition)
            if (original := reducers.reduce_replaced(self, definition)) is not NotImplemented:
                return original
        return self.refer(definition) or self.by_value(definition, kind)

    def by_value(self, definition: Any, kind: type) -> Any:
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

    def _write(self, writer: Any) -> None:
        writer.dump(self.root)

    def _attempt(self, writer_type: Any = _Writer) -> bytes:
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

    def _attempt_deeply(self) -> bytes:
        def enter_thread() -> None:
            for context, _ in self._outer_popens or ():
                context.set_spawning_popen(self.lender)

        if not self.is_queue_item:
            self._pose_as_popen()
        return self._attempt(functools.partial(DeepPickler, enter_thread=enter_thread))

    def _start_again(self) -> None:
        for name in self._PER_ATTEMPT:
            self.__dict__.pop(name, None)

    def pack(self) -> bytes:
        """Raises `Refused`, naming the part that cannot cross."""
        made = self.__dict__
        try:
            try:
                data = self._attempt()
            except RecursionError:
                self._start_again()
                data = self._attempt_deeply()
            if "arrays" in made or "views" in made:
                self.plan = memory.plan_overlaps(arrays.views_in(self.arrays) | self.views)
                if self.plan:
                    self._start_again()
                    data = self._attempt()
        except Exception as error:
            failure = paths.explain(error, self._last, self.roots(), self.downward)
        else:
            for reads in dilled.reads_in(data):
                self.reads.add(reads)
            for action in made.get("on_packed", ()):
                action()
            return data
        raise failure


_CLOUDPICKLE_MODULES = {"logging", "typing", "dataclasses", "abc", "_weakrefset"}


def _reduce_by_cloudpickle(value: Any, kind: type) -> Any:
    import cloudpickle

    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    return reducer(value) if reducer and not issubclass(kind, io.IOBase) else NotImplemented


def _reduce_builtin_type(cls: type) -> Any:
    import cloudpickle

    if cls is type(threading.Lock()):
        return type, (threading.Lock(),)
    reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)
    if reduced is NotImplemented or len(reduced) != 2:
        return builtin_types.reduce_unnamed(cls)
    return reduced


class Probe(Pickler):
    """Packs as for a global, but only to learn whether it can be done, and how large it is."""

    route, protocol, dry = Route.STATE, 5, True
    taken_for_granted: tuple[Any, ...] = ()

    def _reduce(self, value: Any) -> Any:
        if any(value is granted for granted in self.taken_for_granted):
            return tuple, ()
        return super()._reduce(value)

    def can_cross(self, value: Any, taken_for_granted: Any) -> bool:
        return can_cross(value, *self.taken_for_granted, taken_for_granted, route=self.route)


def can_cross(value: Any, *taken_for_granted: Any, route: Route = Route.STATE) -> bool:
    probe = Probe(value, "value")
    probe.taken_for_granted, probe.route = taken_for_granted, route
    try:
        probe.pack()
    except paths.Refused:
        return False
    return True
