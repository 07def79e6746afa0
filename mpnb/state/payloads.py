"""Packs tasks, results and queue items, in the kernel and in workers.

Each carries the present state of its objects, but only names the notebook's classes and functions
where the other side has them. The picklers here differ in that, which their `refer` decides:

    TaskPickler     names a definition, and has the group's sender deliver it
    ResultPickler   names those that the parent knows, and copies the rest
    QueuePickler    is like `ResultPickler`, for bytes that any process may read
    CopyPickler     names them by token alone, as the copy stays in this process
"""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import TransferError, transfer_error_like
from mpnb.base.host import host
from mpnb.namespace import bytecode, identity, serials
from mpnb.namespace.scripts import variables
from mpnb.serialize import dilled, inspection, paths, thread_objects
from mpnb.serialize.base_pickler import Route
from mpnb.serialize.calls import Call, Reduction
from mpnb.serialize.os_handles import with_handles
from mpnb.serialize.paths import Naming
from mpnb.serialize.pickler import Pickler
from mpnb.serialize.plain import PlainPickler as PlainPickler
from mpnb.state.receiver import require, resolve, unpack_failure
from mpnb.state.sender import GlobalsSender
from mpnb.system import Handle


class Payload(NamedTuple):
    """One packed task or result, with what travels beside its bytes."""

    data: bytes
    handles: list[Handle]
    kept: object = None  # Must stay alive until the message has been unpacked.
    shares: bool = False  # Whether it holds a lock, a queue or a shared value.
    head: bytes | None = None  # If set, the pickle of the task, and `data` is only its arguments.
    size: int = 0  # Of the shared memory that its handles stand for.


def _payload(pickler: Pickler, data: bytes) -> Payload:
    kept = pickler.__dict__.get("kept")  # To read the attribute would make it.
    return Payload(data, pickler.handles, kept, pickler.shares, size=pickler.size)


def report_refusal(refused: paths.Refused) -> str:
    """Record a refusal to pickle as a finding. Returns the text of its error."""
    failure = refused.failure
    journal.finding("cannot_cross", failure.headline, failure.fix.replace("\n", " "), show=False)
    return failure.text()


def transfer_error(refused: paths.Refused) -> TransferError:
    return transfer_error_like(refused.failure.kind, report_refusal(refused))


def unpack(data: bytes, handles: list[Handle], what: str) -> Any:
    """Unpickle a payload. A failure raises a `TransferError` whose subject is `what`."""
    try:
        return with_handles(handles, pickle.loads, data) if handles else pickle.loads(data)
    except (Exception, SystemExit) as error:
        failure = unpack_failure(what, error)
    try:
        raise failure
    finally:
        del failure  # A cycle would keep the data and its handles.


def call_roots(function: object, args: Any, kwargs: dict[str, object]) -> paths.Roots:
    """Name a call's arguments after the function's parameters, for use in error messages."""
    names = []
    if inspect.isfunction(function):
        names = list(function.__code__.co_varnames[: function.__code__.co_argcount])
    positional = [(names[i] if i < len(names) else f"args[{i}]", a) for i, a in enumerate(args)]
    return [*positional, *kwargs.items(), ("the function", function)]


# A task is a function, one of these ways of calling it, and what to call it with.
# `FOR_EACH_CALL` is as `FOR_EACH_TUPLE`, where each tuple is `(function, args, kwargs)`.
ONCE, FOR_EACH, FOR_EACH_TUPLE, FOR_EACH_CALL = range(4)


class TaskCall(NamedTuple):
    function: Any
    way: int
    arguments: Any


def perform(function: Callable[..., object], way: int, arguments: Any) -> Any:
    """Call a task's function in the given way, and return its result or the list of them."""
    __tracebackhide__ = True
    if way == ONCE:
        return function(*arguments[0], **arguments[1])
    if way == FOR_EACH:
        return [function(item) for item in arguments]
    return [function(*item) for item in arguments]


def _task_roots(function: Callable[..., object], way: int, arguments: Any) -> paths.Roots:
    if way == ONCE:
        return call_roots(function, *arguments)
    if way == FOR_EACH_CALL:
        return [root for call in arguments[:1000] for root in call_roots(*call)]
    calls = [
        item if way == FOR_EACH_TUPLE and isinstance(item, tuple | list) else (item,)
        for item in arguments[:1000]
    ]
    return [root for call in calls for root in call_roots(function, call, {})]


def _sample_of_arguments(way: int, arguments: Any) -> Any:
    if way == ONCE:
        return [*arguments[0], *arguments[1].values()]
    return arguments[:8]  # The items of a map are alike.


class Relay:
    """The base of wrappers that only call `function`.

    Such a wrapper keeps nothing between calls, and has no say in how they are pickled.
    """

    function: Callable[..., Any]


def is_stateless(function: Callable[..., Any]) -> bool:
    """Whether one unpacked copy of a function can serve many tasks."""
    if issubclass(type(function), Relay):
        return is_stateless(function.function)  # type: ignore[attr-defined]
    if identity.is_definition(function):
        if identity.is_named(function) or identity.is_importable(function):
            return True
        parts = ("__closure__", "__defaults__", "__kwdefaults__", "__dict__")
        return inspect.isfunction(function) and not any(getattr(function, p) for p in parts)
    return inspect.isbuiltin(function) and inspect.ismodule(function.__self__)


class TaskPickler(Pickler):
    """Pickles a task. The definitions in it go through the sender, once for all tasks."""

    route, hands_over = Route.TASK, True

    def __init__(self, call: TaskCall, sender: GlobalsSender, named: set[str]) -> None:
        self.root, self.sender, self.named = tuple(call), sender, named
        self.is_remote = sender.is_remote

    def roots(self) -> paths.Roots:
        return _task_roots(*self.root)

    def refer(self, definition: object) -> Reduction | None:
        name = identity.name_of(definition)
        if not name and not isinstance(definition, type):
            return None
        self.sender.offer(definition)
        self.named.add(name.partition(".")[0])
        return resolve, (identity.token_of(definition), name)


def pack_task(call: TaskCall, sender: GlobalsSender, named: set[str]) -> Payload:
    """Pack a task, and have the sender pack the globals that it reaches.

    The names that the task itself refers to or reads are added to `named`.
    """
    pickler = TaskPickler(call, sender, named)
    try:
        data = pickler.pack()
    except paths.Refused as refused:
        raise transfer_error(refused) from None
    sample = _sample_of_arguments(call.way, call.arguments)
    thread_objects.warn_of_copies(call.function, sample, is_remote=sender.is_remote)
    if "reads" in pickler.__dict__:
        named |= pickler.reads.names
        sender.tasks_packages |= pickler.reads.packages - pickler.reads.optional
        sender.reach(pickler.reads, functions=pickler.functions)
    if bytecode.QUERIES in sender.lookups and b"@" in data[: inspection.SMALL]:
        sender.reach(bytecode.Reads(names=sender.names_in_queries(data[: inspection.SMALL])))
    return _payload(pickler, data)


def refer_in_result(definition: object, *, is_queue_item: bool = False) -> Reduction | None:
    """Return a reference to a definition if the receiving process has it, or else None."""
    name, token = identity.name_of(definition), identity.known_token(definition)
    named = bool(name)
    if not host.in_worker:
        known = named
        token = identity.token_of(definition) if named else None
    elif token:
        known = token not in identity.unknown_to_parent and (named or not is_queue_item)
    else:
        known = named and identity.forked
    return (resolve, (token, name)) if known else None


def _refer_in_queue_item(definition: object) -> Reduction | None:
    return refer_in_result(definition, is_queue_item=True)


class ResultPickler(Pickler):
    """Pickles a result. There is no sender, so a definition that the parent lacks is copied."""

    route = Route.RESULT

    def refer(self, definition: object) -> Reduction | None:
        reference = refer_in_result(definition, is_queue_item=self.is_queue_item)
        if reference and not isinstance(definition, type):
            self.reads.names.add(identity.name_of(definition).partition(".")[0])
        return reference


def pack_result(value: object, name: Naming) -> Payload:
    pickler = ResultPickler(value, name)
    pickler.is_remote = host.on_cluster
    try:
        return _payload(pickler, pickler.pack())
    except paths.Refused as refused:
        raise transfer_error(refused) from None


class QueuePickler(ResultPickler):
    """Pickles an item for a queue or a pipe, whose reader is not known."""

    route, hands_over = Route.QUEUE, True


def _globals_behind(names: set[str]) -> dict[str, tuple[int, list[object]]]:
    """Describe these globals, and those that their functions read, for `receiver.require`.

    Each has its serial number, and a list that holds its value if that is as small as a number.
    """
    wanted: dict[str, tuple[int, list[object]]] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in wanted and serials.is_user_name(name):
            value = variables.get(name)
            small = type(value) in paths.ATOMS and value.__sizeof__() < 1000
            wanted[name] = serials.serial(name), [value] if small else []
            if inspect.isfunction(value):
                waiting += bytecode.reads_of_function(value).names
    return wanted


def _unpack_queue_item(
    sender_pid: int, wanted: dict[str, tuple[int, list[object]]], data: bytes
) -> object:
    require(sender_pid, wanted)
    return pickle.loads(data)


_idle_picklers: list[PlainPickler] = []  # Any thread may need one, even in the middle of a pickle.


def pack_queue_item(value: object, protocol: int | None = None) -> bytes:
    """Pack an item for a queue or a pipe.

    Plain data comes out as plain pickle, which a process without mpnb can read.
    """
    if protocol is None:
        try:
            plain = _idle_picklers.pop()
        except IndexError:
            plain = PlainPickler()
        quick = plain.pack(value, _refer_in_queue_item)
        _idle_picklers.append(plain)
        if quick and not dilled.reads_in(quick):
            return quick
    pickler = QueuePickler(value, "item")
    pickler.protocol = protocol
    try:
        data = pickler.pack()
    except paths.Refused as refused:
        raise transfer_error(refused) from None
    if "reads" in pickler.__dict__ and (wanted := _globals_behind(pickler.reads.names)):
        return pickle.dumps(Call(_unpack_queue_item, os.getpid(), wanted, data))
    return data


class CopyPickler(Pickler):
    """Pickles a task that is to run in this same process, on copies of its arguments."""

    route, local = Route.TASK, True

    def refer(self, definition: object) -> Reduction | None:
        if not (isinstance(definition, type) or identity.is_named(definition)):
            return None
        self.kept.append(definition)
        return resolve, (identity.token_of(definition), "")


def pack_copy(call: object, *, hands_over: bool = True) -> Payload | None:
    """Pack a call to be unpacked in this process. None if it cannot be pickled."""
    pickler = CopyPickler(call, "task")
    pickler.hands_over = hands_over
    try:
        return _payload(pickler, pickler.pack())
    except paths.Refused:
        return None
