"""Pickles how a task or a rank ended, in the worker, and unpickles it in the kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from mpnb.base.errors import TransferError
from mpnb.serialize import paths
from mpnb.serialize.base_pickler import Route
from mpnb.serialize.pickler import can_cross
from mpnb.state.payloads import Payload, PlainPickler, pack_result, refer_in_result, unpack
from mpnb.state.receiver import unpack_failure
from mpnb.system import Handle
from mpnb.workers import crash


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    error: BaseException
    traceback: str  # Empty for an error that was not raised in the worker.


# Each travels as a plain tuple, so that a plain result needs only the quickest pickler.
Outcome = Returned | Raised


def read(data: bytes, handles: list[Handle], what: str) -> Outcome:
    """Unpickle an outcome. If that fails, return a `Raised` whose error names `what`."""
    try:
        fields = unpack(data, handles, what)
    except BaseException as error:
        return Raised(unpack_failure(what, error), "")
    return Returned(*fields) if len(fields) == 1 else Raised(*fields)


def pack_plain(value: object, pickler: PlainPickler) -> Payload | None:
    """Pickle a result with the quickest pickler, or return None if it is not plain data."""
    data = pickler.pack((value,), refer_in_result)
    return Payload(data, []) if data else None


def pack_value(value: object, name: paths.Naming = "result") -> Payload:
    return pack_result((value,), name)


def pack_failure(error: BaseException) -> Payload:
    """Pickle an exception with its traceback.

    Attributes and arguments that cannot be pickled are replaced by their `repr`, so that the
    exception keeps its type. If even that fails, the `TransferError` is sent in its place.
    """
    error, text = crash.describe(error)
    try:
        return pack_result((error, text), lambda: [("the exception", error)])
    except TransferError:
        pass
    for name, value in list(vars(error).items()):
        vars(error)[name] = _or_text(value)
    error.args = tuple(map(_or_text, error.args))
    try:
        return pack_result((error, text), lambda: [("the exception", error)])
    except TransferError as refusal:
        return pack_result((refusal, text), "error")


def _or_text(value: object) -> object:
    return value if can_cross(value, route=Route.RESULT) else repr(value)
