"""What every reducer is given: where the pickle is going, and what travels beside it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any, Generic, TypeVar

from mpnb.namespace import ownership
from mpnb.namespace.bytecode import Reads
from mpnb.serialize import (
    paths,
)
from mpnb.serialize.calls import Call, Reduction
from mpnb.serialize.os_handles import Lender, lend_once
from mpnb.serialize.spans import Span, Spans
from mpnb.system import Handle

T = TypeVar("T")


class Route(enum.Enum):
    STATE = "a global, a dataset, or the arguments of a process"
    TASK = "a task, on its way to a pool's worker"
    RESULT = "a task's result, or a loader's batch"
    QUEUE = "an item on a queue or a pipe, which any process may read"


class TooLarge(BaseException):
    """Raised to abandon a pickle that has passed its limit."""


class _lazy(Generic[T]):
    """Like `cached_property`, without the lock that makes it slow on Python 3.11."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> T:
        value = instance.__dict__[self.name] = self.make()
        return value


class BasePickler:
    """What a reducer may ask of the pickler that calls it."""

    route: Route
    protocol: int | None = None
    dry = False  # Only measuring: copy no memory and move no tensor.
    follows_pickle = False  # Globals obey `__getstate__` too, and are not mended to be as fork's.
    local = False  # It will be unpacked in this same process.
    hands_over = False  # Its tensors are arguments or items, which torch shares with the receiver.
    array_reducer: Callable[[BasePickler, Any], Reduction] | None = None  # A library's own rules.
    # A function that goes by value, and reads one of these module variables, takes copies along.
    withheld: Container[tuple[str, str]] = ()
    limit = 0
    size = 0  # Of what travels beside the pickle.
    inline = 0  # Bytes of tensors in the pickle itself.
    shares = False  # Whether it holds a lock, a queue or a shared value.
    plan: dict[int, tuple[int, int]] = {}  # noqa: RUF012 - replaced, never changed.

    def __init__(self, root: Any, name: paths.Naming) -> None:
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
    spans = _lazy(Spans)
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

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """One stand-in for each object, so that pickle keeps its identity."""
        if id(key) not in self._made:
            self._made[id(key)] = key, make()
        return self._made[id(key)][1]

    def mark(self, value: object) -> None:
        """A reducer's note to itself about an object that it will meet later in this pickle."""
        self._marked[id(value)] = value

    def is_marked(self, value: object) -> bool:
        return id(value) in self._marked

    def lend(self, handle: Handle) -> Call:
        return (
            lend_once(handle) if self.is_queue_item and not self.dry else self.lender.lend(handle)
        )

    def lend_copy(self, value: int) -> Call:
        """Of a descriptor or a handle that the user owns."""
        return self.lend(self.lender.duplicate(value))

    def check_room(self, size: int) -> None:
        """Before something large is copied."""
        if self.limit and self.size + size > self.limit:
            raise TooLarge

    def note_function(self, function: FunctionType, reads: Reads) -> None:
        self.reads.add(reads)
        self.functions.append(function)

    def note_module(self, name: str) -> None:
        """One that the receiver will import."""
        if self.downward and ownership.is_users(name):
            self.reads.packages.add(name.partition(".")[0])

    def note_class(self, cls: type) -> None:
        self.classes.append(cls)

    def copyable_parts(
        self, definition: object, token: str | None, parts: Any
    ) -> dict[str, object]:
        return parts  # type: ignore[no-any-return]

    def can_cross(self, value: object, taken_for_granted: Any) -> bool:
        raise NotImplementedError

    def note_device_tensor(self, path: str) -> None:
        """Only a global's pickler keeps these."""

    def has_packed(self, value: object) -> bool:
        return False

    def span_holding(self, start: int, end: int) -> Span | None:
        return self.spans.holding(start, end)
