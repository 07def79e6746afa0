"""Arrow's memory, in which pandas keeps text. A large buffer is written once for all workers."""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from mpnb.serialize import blocks
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.spans import LARGE


class _Owners(dict[int, Any]):
    """By the address of a buffer, the outermost object that has it. Arrow makes a new Python object
    each time that it is asked for a part, so only that one shows how long the memory is in use."""


def _buffers_of(data: Any) -> list[Any]:
    parts = getattr(data, "columns", None) or getattr(data, "chunks", None)
    if parts is None:
        return [*filter(None, getattr(data, "buffers", list)())]
    return [buffer for part in parts for buffer in _buffers_of(part)]


def note_owner(pickler: BasePickler, data: Any) -> Reduction:
    """Of a table or an array, which Arrow itself pickles."""
    if pickler.is_state and data.get_total_buffer_size() >= LARGE:
        owners = pickler.once(_Owners, _Owners)
        for buffer in _buffers_of(data):
            owners.setdefault(buffer.address, data)
    return NOT_IMPLEMENTED


def reduce_buffer(pickler: BasePickler, buffer: Any) -> Reduction:
    if not pickler.is_state or buffer.size < LARGE:
        return NOT_IMPLEMENTED
    owner = pickler.once(_Owners, _Owners).get(buffer.address, buffer)
    return sys.modules["pyarrow"].py_buffer, (
        blocks.block(pickler, owner, buffer.address, buffer.size),
    )


def is_buffer(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("pyarrow"), "Buffer", ()))


def data_of_column(value: object) -> Any:
    """The Arrow data of one of pandas' columns, unless it is a small slice of that. Else None."""
    arrays = sys.modules.get("pandas.arrays")
    if not issubclass(type(value), getattr(arrays, "ArrowExtensionArray", ())):
        return None
    data = vars(value).get("_pa_array")
    return data if data is not None and data.get_total_buffer_size() <= 2 * data.nbytes else None


def reduce_column(pickler: BasePickler, column: Any) -> Reduction:
    """pandas would copy the data first, so that no earlier copy could be used."""
    if not pickler.is_state or data_of_column(column) is None:
        return NOT_IMPLEMENTED
    state = vars(column) | ({"_cache": {}} if "_cache" in vars(column) else {})
    return copyreg.__newobj__, (type(column),), state, None, None, _fill  # type: ignore[attr-defined]


def _fill(column: object, state: dict[str, Any]) -> None:
    vars(column).update(state)
