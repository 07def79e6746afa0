"""Pickle Arrow's memory, in which pandas keeps text. A large buffer is written once for all."""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from mpnb.serialize import blocks
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.spans import LARGE


class _Owners(dict[int, Any]):
    """The outermost object that holds each buffer, by the buffer's address.

    Arrow makes a new Python object each time that it is asked for a part, so only the outermost one
    shows how long the memory is in use.
    """


def _buffers_of(data: object) -> list[Any]:
    """List the buffers of a table, a chunked array or an array."""
    parts = getattr(data, "columns", None) or getattr(data, "chunks", None)
    if parts is None:
        buffers = data.buffers() if hasattr(data, "buffers") else []
        return [buffer for buffer in buffers if buffer]
    return [buffer for part in parts for buffer in _buffers_of(part)]


def note_owner(pickler: BasePickler, data: Any) -> Reduction:
    """Note a table or an array as the owner of its buffers, and leave Arrow to pickle it."""
    if pickler.is_state and data.get_total_buffer_size() >= LARGE:
        owners = pickler.once(_Owners, _Owners)
        for buffer in _buffers_of(data):
            owners.setdefault(buffer.address, data)
    return NOT_IMPLEMENTED


def reduce_buffer(pickler: BasePickler, buffer: Any) -> Reduction:
    """Send a global's large buffer as a block of shared memory."""
    if not pickler.is_state or buffer.size < LARGE:
        return NOT_IMPLEMENTED
    owner = pickler.once(_Owners, _Owners).get(buffer.address, buffer)
    make_buffer = sys.modules["pyarrow"].py_buffer
    return make_buffer, (blocks.block(pickler, owner, buffer.address, buffer.size),)


def is_buffer(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("pyarrow"), "Buffer", ()))


def data_of_column(value: object) -> object:
    """Return the Arrow data of a pandas column.

    The result is None for any other value, and for a column that is a small slice of its data.
    """
    arrays = sys.modules.get("pandas.arrays")
    if not issubclass(type(value), getattr(arrays, "ArrowExtensionArray", ())):
        return None
    data = vars(value).get("_pa_array")
    return data if data is not None and data.get_total_buffer_size() <= 2 * data.nbytes else None


def reduce_column(pickler: BasePickler, column: object) -> Reduction:
    """Reduce a pandas column to its attributes as they are.

    pandas' own pickling would copy the data first, so that no earlier block could be used again.
    """
    if not pickler.is_state or data_of_column(column) is None:
        return NOT_IMPLEMENTED
    state = dict(vars(column))
    if "_cache" in state:
        state["_cache"] = {}
    return copyreg.__newobj__, (type(column),), state, None, None, _fill  # type: ignore[attr-defined]


def _fill(column: object, state: dict[str, object]) -> None:
    vars(column).update(state)
