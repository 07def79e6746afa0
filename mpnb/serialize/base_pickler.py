"""Define what every reducer is given: where the pickle is going, and what travels beside it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any, Generic, TypeVar

from mpnb.namespace import ownership
from mpnb.namespace.bytecode import Reads
from mpnb.serialize import paths
from mpnb.serialize.calls import Call, Reduction
from mpnb.serialize.locating import require_same_machine
from mpnb.serialize.os_handles import Lender, lend_once
from mpnb.serialize.spans import Span, Spans
from mpnb.system import Handle

T = TypeVar("T")


class Route(enum.Enum):
    """What a pickle is for, which decides whether an object is copied, shared or refused."""

    STATE = "a global, a dataset, or the arguments of a process"
    TASK = "a task, on its way to a pool's worker"
    RESULT = "a task's result, or a loader's batch"
    QUEUE = "an item on a queue or a pipe, which any process may read"


class TooLarge(BaseException):
    """Raised to abandon a pickle that has passed its limit."""


class _lazy(Generic[T]):
    """An attribute that is made on first use.

    `cached_property` would do, but for the lock that makes it slow on Python 3.11.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> T:
        value = instance.__dict__[self.name] = self.make()
        return value


class BasePickler:
    """What a reducer may ask of the pickler that calls it.

    This is apart from `Pickler` because that class imports the reducers, and they import this one.
    """

    route: Route
    protocol: int | None = None
    dry = False  # Only measuring: copy no memory and move no tensor.
    follows_pickle = False  # Globals arrive as `__getstate__` has it, and not as under fork.
    bypasses_getstate = False  # It has sent something that a `__getstate__` leaves out.
    taken_for_granted: tuple[object, ...] = ()  # What a probe from `can_cross` does not look into.
    is_update = False  # It packs a module's changes, so a refusal leaves workers their own import.
    local = False  # The pickle will be unpacked in this same process.
    is_remote = False  # The pickle goes to a cluster's machine, or comes from one.
    hands_over = False  # Its tensors are arguments or items, which torch shares with the receiver.
    array_reducer: Callable[[BasePickler, Any], Reduction] | None = None  # A library's own rules.
    # A function that goes by value, and reads one of these module variables, takes copies along.
    withheld: Container[tuple[str, str]] = ()
    limit = 0  # In bytes, beyond which `TooLarge` is raised. 0 means no limit.
    size = 0  # Bytes that travel beside the pickle.
    inline = 0  # Bytes of tensors in the pickle itself.
    shares = False  # Whether the pickle holds a lock, a queue or a shared value.
    # For each owner of views that overlap, by id: the range of addresses to send whole.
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
        """Whether the pickle goes from a parent to its worker."""
        return self.route is Route.STATE or self.route is Route.TASK

    def roots(self) -> paths.Roots:
        """Return the value, or its parts, with the names to use in an error."""
        return [(self.name, self.root)] if isinstance(self.name, str) else self.name()

    # Most tasks need none of these, so each is made on first use.
    lender = _lazy(Lender)
    reads = _lazy(Reads)  # What the code in the pickle needs in the receiver.
    spans = _lazy(Spans)  # The memory that has been packed.
    arrays = _lazy(list[tuple[Any, Any]])  # A message's arrays, each after its memory's owner.
    views = _lazy(dict[int, list[tuple[int, int, int]]])  # Its tensors, as `plan_overlaps` takes.
    functions = _lazy(list[FunctionType])
    classes = _lazy(list[type])
    kept = _lazy(list[Any])  # These must stay alive until the pickle has been unpacked.
    on_packed = _lazy(list[Callable[[], object]])  # Called only if the whole pickle succeeds.
    _made = _lazy(dict[int, tuple[object, Any]])
    _marked = _lazy(dict[int, object])
    # The attributes that are dropped when the pickle is started again.
    _PER_ATTEMPT = ("lender", "spans", "arrays", "views", "on_packed", "_made", "size", "inline")

    @property
    def handles(self) -> list[Handle]:
        """The handles that must travel beside the pickle."""
        return self.lender.handles if "lender" in self.__dict__ else []

    def once(self, key: object, make: Callable[[], object]) -> Any:
        """Return `make()`, which is called only once for each `key` in this pickle.

        With one stand-in for each object, pickle keeps that object's identity.
        """
        if id(key) not in self._made:
            self._made[id(key)] = key, make()
        return self._made[id(key)][1]

    def mark(self, value: object) -> None:
        """Mark an object, for a reducer that will meet it later in this pickle."""
        self._marked[id(value)] = value

    def is_marked(self, value: object) -> bool:
        return id(value) in self._marked

    def lend(self, handle: Handle) -> Call:
        """Return a stand-in that arrives as the receiver's own copy of this handle."""
        require_same_machine()
        if self.is_queue_item and not self.dry:
            return lend_once(handle)
        return self.lender.lend(handle)

    def lend_copy(self, value: int) -> Call:
        """Lend a duplicate of a descriptor or a handle that the user owns."""
        return self.lend(self.lender.duplicate(value))

    def check_room(self, size: int) -> None:
        """Raise `TooLarge` if `size` more bytes would pass the limit. Call this before a copy."""
        if self.limit and self.size + size > self.limit:
            raise TooLarge

    def note_function(self, function: FunctionType, reads: Reads) -> None:
        """Note a function that goes by value, and the globals that it reads."""
        self.reads.add(reads)
        self.functions.append(function)

    def note_module(self, name: str) -> None:
        """Note a module that a worker will import, if it is the user's or could be missing."""
        if self.downward and (self.is_remote or ownership.is_users(name)):
            self.reads.packages.add(name.partition(".")[0])

    def note_class(self, cls: type) -> None:
        self.classes.append(cls)

    def copyable_parts(
        self, definition: object, token: str | None, parts: Any
    ) -> dict[str, object]:
        """Return the attributes to send with a definition. A global's pickler may omit some."""
        return parts  # type: ignore[no-any-return]

    def can_cross(self, value: object, taken_for_granted: object) -> bool:
        """Whether `value` can be pickled, without looking into `taken_for_granted`."""
        raise NotImplementedError

    def note_device_tensor(self, path: str) -> None:
        """Note the path of a tensor on a device. Only a global's pickler keeps these."""

    def has_packed(self, value: object) -> bool:
        """Whether the object is known to be sent already. Only a global's pickler can tell."""
        return False

    def span_holding(self, start: int, end: int) -> Span | None:
        """Find the memory, already packed, that includes these addresses."""
        return self.spans.holding(start, end)
