"""Pickle NumPy arrays: views stay views, shared memory stays shared, and large ones are mapped.

A global keeps its ties to the memory under it, as under fork. An array in a message (a task, a
result or a queue's item) is a copy, as it is under fork too. `reduce_array` chooses between the
two, which are `_reduce_state` and `_reduce_message`.

An array's *root* is the last array in its chain of `base`s. If the root's memory belongs to
something else, such as a tensor or an `mmap`, that owner is *foreign*. NumPy's `flags.forc` means
contiguous in Fortran or C order, `fnc` Fortran and not C, and `carray` C, aligned and writable.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpnb.serialize import blocks, memory, object_arrays
from mpnb.serialize.base_pickler import BasePickler, Route
from mpnb.serialize.calls import NOT_IMPLEMENTED, Call, Reduction
from mpnb.serialize.locating import require_same_machine
from mpnb.serialize.spans import LARGE, Span

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from numpy import ndarray

_MAX_WHOLE_BASE = 64 * LARGE  # A global view takes a base of up to this size along.
MAPPED = LARGE // 4  # From this size, a task's array is quicker to map than to read from a pipe.


def _address(array: ndarray) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def _bounds(array: ndarray) -> tuple[int, int, int]:
    """Return the address of the first item, and the start and end of the memory that is touched."""
    first = start = end = _address(array)
    if array.flags.forc:
        return first, first, first + array.nbytes
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            start += (length - 1) * stride
        else:
            end += (length - 1) * stride
    return first, start, end + array.itemsize


def _bases(array: ndarray) -> tuple[Any, Any]:
    """Return the last array in the chain of bases, and the non-array under it, or None."""
    ndarray = sys.modules["numpy"].ndarray
    root, base = array, array.base
    while base is not None:
        if isinstance(base, ndarray):
            root, base = base, base.base
        elif isinstance(base, memoryview):
            base = base.obj
        elif type(base).__name__ == "DummyArray":  # What `as_strided` puts in between.
            base = base.base
        else:
            break
    return root, base


# In joblib's workers, its integration puts here the one reducer for the arrays in results.
result_reducers: list[Callable[[BasePickler, Any], Reduction]] = []


def reduce_array(pickler: BasePickler, array: ndarray) -> Reduction:
    """Reduce an array by a library's own rules if there are any, or else as state or a message."""
    if pickler.array_reducer:
        return pickler.array_reducer(pickler, array)
    if result_reducers and pickler.route is Route.RESULT:
        return result_reducers[0](pickler, array)
    numpy = sys.modules["numpy"]
    plain = type(array) is numpy.ndarray or (pickler.is_state and type(array) is numpy.memmap)
    if plain and pickler.is_state and array.dtype.hasobject and not pickler.dry:
        return object_arrays.reduce(array, _bases(array)[0])
    if not plain or array.dtype.hasobject or array.nbytes == 0:
        return NOT_IMPLEMENTED
    return _reduce_state(pickler, array) if pickler.is_state else _reduce_message(pickler, array)


class NotPlain(Exception):
    """Raised when a message is beyond `PlainPickler`, and needs a `Pickler`."""


class PlainArrays:
    """Reduces the arrays of one message for `PlainPickler`, while none is large or overlaps."""

    def __init__(self) -> None:
        self.ndarray = sys.modules["numpy"].ndarray
        # By an owner's id: the address where its last view ends, or -1 if it was sent itself.
        self._ends: dict[int, int] = {}
        self._dtype: object = None  # The latest plain dtype, as there may be a long run of it.
        self._start: Any = ()  # The function and arguments that begin each of NumPy's reductions.

    def reduce(self, array: ndarray) -> Reduction:
        """Give the same reduction as NumPy, which takes twice as long, or raise `NotPlain`.

        This runs for every array of every message, and is written for speed.
        """
        flags, size = array.flags, array.nbytes
        if size >= MAPPED or result_reducers:
            raise NotPlain
        # The usual reduction makes a copy, so refuse any array that may overlap an earlier one.
        if (base := array.base) is None:
            if self._ends.setdefault(id(array), -1) >= 0:
                raise NotPlain
        elif type(base) is not self.ndarray or base.base is not None or not flags.forc:
            raise NotPlain
        elif 0 <= self._ends.get(key := id(base), 0) <= (start := _address(array)):
            self._ends[key] = start + size  # Views in rising order, like rows, cannot overlap.
        else:
            raise NotPlain
        if (dtype := array.dtype) is self._dtype and flags.carray:
            # NumPy's state is a version, the shape, the dtype, "is Fortran", and the bytes.
            return *self._start, (1, array.shape, dtype, False, array.tobytes())
        if dtype.kind in "biufc" and dtype.isnative:  # Booleans and numbers.
            self._dtype = dtype
            self._start = self._start or self.ndarray(0).__reduce__()[:2]
        return NOT_IMPLEMENTED


def is_mapped(array: ndarray) -> bool:
    """Whether the array's memory belongs to an `mmap`."""
    return bool(array.nbytes) and isinstance(_bases(array)[1], mmap.mmap)


def reduce_mapped(pickler: BasePickler, array: ndarray) -> Reduction:
    """Reduce a view of a file's `memmap` to a view of the same file."""
    if pickler.is_remote or not is_mapped(array):
        return NOT_IMPLEMENTED
    first, start, end = _bounds(array)
    span = memory.shared_span(start, end)
    if not (span and hasattr(span.holder, "filename")):
        return NOT_IMPLEMENTED
    if not (shared := shared_holder(pickler, start, end)):
        return NOT_IMPLEMENTED
    return _as_memmap(span.holder, _view(array, shared.holder, first - shared.start))


def reduce_on_block(pickler: BasePickler, array: ndarray, *, writeable: bool) -> Call | None:
    """Return a stand-in that arrives as a view of a shared block, or None if none can be had.

    The bytes are written once, and for later tasks only compared.
    """
    first, start, end = _bounds(array)
    if end - start > 2 * array.nbytes:  # Most of the block would be the gaps between its items.
        return None
    try:
        file, offset = blocks.write_or_reuse(_bases(array)[0], start, end - start)
    except OSError:  # There is no room for the block.
        return None
    block = blocks.mapped(pickler, file, offset, end - start)
    layout = array.shape, array.dtype, first - start, array.strides, writeable
    return Call(_make_view, block, *layout)


def reduce_repeated(pickler: BasePickler, array: ndarray) -> Reduction:
    """Reduce an array that many tasks are given, so that each gets a copy of one shared block."""
    if view := reduce_on_block(pickler, array, writeable=False):
        return type(array).copy, (view, "F" if array.flags.fnc else "C")
    return NOT_IMPLEMENTED


def _view(array: ndarray, buffer: object, offset: int) -> tuple[object, ...]:
    """Reduce an array to a view of `buffer`, with its first item at `offset`."""
    layout = array.shape, array.dtype, offset, array.strides, array.flags.writeable
    return _make_view, (buffer, *layout)


def _make_view(
    buffer: object,
    shape: tuple[int, ...],
    dtype: object,
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, as_buffer(buffer), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _reduce_message(pickler: BasePickler, array: ndarray) -> Reduction:
    """Reduce an array in a message to a copy, except that views which overlap still do on arrival.

    The first pass only lists the arrays. If some overlap, `Pickler.pack` makes a plan and pickles
    again, and they then become views of one copy.
    """
    root, foreign = _bases(array)
    root = root if foreign is None else foreign
    planned = pickler.plan.get(id(root))
    if planned is None:
        pickler.arrays.append((root, array))
        is_sent_task = pickler.route is Route.TASK and not pickler.local
        if not (array.nbytes >= MAPPED and is_sent_task and array.flags.forc):
            return NOT_IMPLEMENTED
        if array.dtype.kind not in "biufc" or not array.dtype.isnative:
            return NOT_IMPLEMENTED
        _, start, _ = _bounds(array)
        block = blocks.block(pickler, root, start, array.nbytes, MAPPED)
        return _make_view, (block, array.shape, array.dtype, 0, array.strides, True)
    start, end = planned
    whole = pickler.once(
        root, lambda: Call(_make_bytes, bytes(memory.bytes_at(start, end - start)))
    )
    first, _, _ = _bounds(array)
    layout = array.shape, array.dtype, first - start, array.strides, True
    return _make_view, (whole, *layout)


def _make_bytes(data: bytes) -> object:
    import numpy

    return numpy.frombuffer(data, "uint8").copy()


def views_in(arrays: list[tuple[Any, Any]]) -> dict[int, list[tuple[int, int, int]]]:
    """Group arrays by the id of their memory's owner, in the form that `plan_overlaps` takes."""
    by_root: dict[int, list[Any]] = {}
    for root, array in arrays:
        by_root.setdefault(id(root), []).append(array)
    return {
        root: [(*_bounds(array)[1:], array.nbytes) for array in views]
        for root, views in by_root.items()
        if len(views) > 1
    }


def _reduce_state(pickler: BasePickler, array: ndarray) -> Reduction:
    """Reduce a global's array, as a view of whatever else holds its memory if that is possible."""
    first, start, end = _bounds(array)
    root, foreign = _bases(array)
    # First choice: a view of the tensor or the shared memory that it is on.
    if foreign is not None and (span := _foreign_span(pickler, foreign, start, end)):
        reduced = _view(array, span.holder, first - span.start)
        return reduced if type(array).__name__ != "memmap" else _as_memmap(array, reduced)
    contiguous = root.flags.forc and not root.dtype.hasobject
    if root is not array and contiguous and type(root) is type(array):
        # Send the whole base, unless this is a small view of a large one that is not yet sent.
        wanted = root.nbytes <= max(_MAX_WHOLE_BASE, 16 * array.nbytes) or pickler.has_packed(root)
        if wanted and (root.flags.writeable or not array.flags.writeable):
            _, root_start, _ = _bounds(root)
            return _view(array, root, first - root_start)
    if not array.flags.forc:  # Its items are scattered, so send a compact copy.
        copy = array.copy()
        copy.flags.writeable = array.flags.writeable
        return _view(copy, copy, 0)
    # Its memory may be inside something that has been packed. If not, its own bytes are sent.
    if (span := pickler.span_holding(start, end)) and span.holder is not array:
        return _view(array, span.holder, first - span.start)
    pickler.spans.add(Span(start, end, array))
    block = blocks.block(pickler, root, start, end - start)
    if isinstance(block, bytearray):
        _, arguments = _view(array, block, 0)
        return _make_owner, arguments
    return _view(array, block, 0)


def _make_owner(buffer: bytearray, *layout: Any) -> object:
    """Make an array that owns its memory, from bytes that came in the pickle itself."""
    array = _make_view(buffer, *layout).copy(order="K")
    array.flags.writeable = layout[-1]
    return array


def _foreign_span(pickler: BasePickler, foreign: Any, start: int, end: int) -> Span | None:
    """Find the memory of a tensor, a `RawArray` or an `mmap` that an array is a view of."""
    if hasattr(foreign, "untyped_storage"):  # From `tensor.numpy()`.
        storage = foreign.untyped_storage()
        return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), storage)
    if hasattr(foreign, "_wrapper"):  # A `RawArray`, which must stay allocated.
        first = ctypes.addressof(foreign)
        return Span(first, first + ctypes.sizeof(foreign), foreign)
    if not isinstance(foreign, mmap.mmap):
        return None
    span = shared_holder(pickler, start, end)
    if span is None and not memoryview(foreign).readonly and not _is_private_memmap(start, end):
        raise pickle.PicklingError("it is a view of an mmap whose file or name is not known")
    return span


def _is_private_memmap(start: int, end: int) -> bool:
    span = memory.shared_span(start, end)
    return span is not None and getattr(span.holder, "mode", "") == "c"


def shared_holder(pickler: BasePickler, start: int, end: int) -> Span | None:
    """Find the shared memory at these addresses, with a holder that arrives as the same memory."""
    span = memory.shared_span(start, end)
    if span is None or not hasattr(span.holder, "filename"):
        return span
    array = span.holder
    if array.mode == "c" or (file := memory.file_mapped_by(array)) is None:
        return None  # Its contents are this process's own, or the file has no name any more.
    offset = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    require_same_machine()
    arguments = os.fspath(array.filename), file, array.mode, offset, span.end - span.start
    return span._replace(holder=pickler.once(array._mmap, lambda: Call(_map_file, *arguments)))


def _map_file(path: str, file: memory.FileId, mode: str, offset: int, size: int) -> object:
    import numpy

    if memory.file_id(path) != file:
        raise pickle.UnpicklingError(f"{path} has been replaced since the notebook mapped it")
    return numpy.memmap(path, "uint8", "r" if mode == "r" else "r+", offset, (size,))


def _as_memmap(array: ndarray, reduced: tuple[object, ...]) -> tuple[object, ...]:
    """Turn the reduction of a view into that of a `memmap` with this array's file and mode."""
    return _make_memmap, (reduced[1], array.filename, array.offset, array.mode)


def _make_memmap(view: tuple[Any, ...], filename: str, offset: int, mode: str) -> object:
    array = _make_view(*view).view(sys.modules["numpy"].memmap)
    array._mmap, array.filename = getattr(view[0], "_mmap", None), filename
    array.offset, array.mode = offset, mode
    return array


def as_buffer(holder: Any) -> object:
    """Return the bytes of a span's holder: a storage, an array, an arena or a `SharedMemory`."""
    if hasattr(holder, "data_ptr"):
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(holder).numpy()
    if hasattr(holder, "__array_interface__"):
        return holder.ravel(order="K").view("uint8")
    if hasattr(holder, "buffer"):  # An arena.
        memory.note_mapping(holder, holder.buffer)
        return _keep_holder(holder, holder.buffer)
    return _keep_holder(holder, holder.buf) if hasattr(holder, "buf") else holder


_kept_holders: list[object] = []  # In a receiver: the shared memory that arrays have been made on.


def _keep_holder(holder: object, buffer: object) -> object:
    """Keep `holder` alive, and return its buffer.

    A `SharedMemory` that is collected unmaps its block, whatever arrays still point into it.
    """
    if not any(kept is holder for kept in _kept_holders):
        _kept_holders.append(holder)
    return buffer


def reduce_memoryview(pickler: BasePickler, view: memoryview) -> Reduction:
    if pickler.is_state and view.nbytes and view.c_contiguous and "numpy" in sys.modules:
        array = sys.modules["numpy"].frombuffer(view.cast("B"), "uint8")
        return _make_memoryview, (array, view.format, view.shape)
    if pickler.is_state and isinstance(view.obj, mmap.mmap) and not view.readonly:
        raise pickle.PicklingError("it is a view of shared memory: send the block itself")
    return _make_memoryview, (bytearray(view), view.format, view.shape)


def _make_memoryview(buffer: ReadableBuffer, format: Any, shape: tuple[int, ...]) -> memoryview:
    view = memoryview(buffer).cast("B")
    return view.cast(format, shape) if view else view
