"""Arrays in arguments and results, by joblib's rules.

A large argument is written once, and arrives as a `numpy.memmap`. A view of the user's
own `memmap` stays a view of its file. Any other array is a copy that overlaps nothing.
"""

from __future__ import annotations

import glob
import mmap
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.serialize import arrays, blocks
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.system import Handle, machine, map_memory
from mpnb.system.janitor import janitor

if TYPE_CHECKING:
    from numpy import ndarray

_SHARED_MODES = ("r+", "w+", "readwrite", "write")
_READ_ONLY_MODES = ("r", "readonly")

# Arguments that one call gave to several tasks, as a search does its data. By id.
_repeated: weakref.WeakValueDictionary[int, ndarray] = weakref.WeakValueDictionary()


def reduce_result(pickler: BasePickler, array: ndarray) -> Reduction:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject:
        return NOT_IMPLEMENTED
    if (mapped := arrays.reduce_mapped(pickler, array)) is not NOT_IMPLEMENTED:
        return mapped
    if not array.dtype.isnative:  # Earlier protocols swap its bytes.
        return pickle.loads, (pickle.dumps(numpy.asarray(array), 5),)
    reduced: Reduction = numpy.asarray(array).__reduce__()
    return reduced


def _has_room_for(size: int) -> bool:
    """To be kept for later calls, while its array lives."""
    return size + blocks.reusable_bytes() < machine.memory_available() / 4


class Memmaps:
    """The arrays among the arguments of one call."""

    def __init__(self, max_nbytes: int | None, mode: str | None, parent: Any) -> None:
        self._max_nbytes, self._mode = max_nbytes, mode
        self._parent = parent or os.environ.get("JOBLIB_TEMP_FOLDER")
        self._folder: str | None = None
        self._memory = blocks.Files()
        self._written: dict[int, tuple[weakref.ref[Any], Handle | str, int]] = {}
        self._copied: weakref.WeakValueDictionary[int, ndarray] = weakref.WeakValueDictionary()

    def reduce(self, pickler: BasePickler, array: ndarray) -> Reduction:
        numpy = sys.modules["numpy"]
        is_plain = type(array) in (numpy.ndarray, numpy.memmap) and not array.dtype.hasobject
        if not is_plain or self._max_nbytes is None or array.nbytes <= max(self._max_nbytes, 0):
            return self._reduce_copy(pickler, array) if is_plain else NOT_IMPLEMENTED
        if (mapped := arrays.reduce_mapped(pickler, array)) is not NOT_IMPLEMENTED:
            return mapped
        order = "F" if array.flags.fnc else "C"
        if (key := id(array)) not in self._written:
            written = self._written
            watch = weakref.ref(array, lambda _: written.pop(key, None))
            written[key] = watch, *self._write(numpy.asarray(array, order=order))
        _, where, offset = self._written[key]
        source = (
            where if isinstance(where, str) else pickler.once(where, lambda: pickler.lend(where))
        )
        return _map, (source, offset, array.nbytes, array.shape, array.dtype, order, self._mode)

    def _reduce_copy(self, pickler: BasePickler, array: ndarray) -> Reduction:
        is_plain = type(array) is sys.modules["numpy"].ndarray and not pickler.local
        if array.nbytes >= arrays.MAPPED and is_plain and not arrays.is_mapped(array):
            if (key := id(array)) not in _repeated:
                if key in self._copied and _has_room_for(array.nbytes):
                    _repeated[key] = array
                self._copied[key] = array
            if key in _repeated:
                reduced = arrays.reduce_repeated(pickler, array)
                if reduced is not NOT_IMPLEMENTED:
                    return reduced
        return reduce_result(pickler, array)

    def _write(self, array: ndarray) -> tuple[Handle | str, int]:
        """To memory, unless the user has said where, or its changes are to be shared."""
        if not (self._parent or self._mode in _SHARED_MODES):
            address, size = array.__array_interface__["data"][0], array.nbytes
            if _has_room_for(size):
                owner = array.base if type(array.base) is type(array) else array
                return blocks.write_or_reuse(owner, address, size)
            return self._memory.write(address, size)
        if self._folder is None:
            parent = os.path.abspath(os.path.expanduser(self._parent or tempfile.gettempdir()))
            os.makedirs(parent, exist_ok=True)
            self._folder = tempfile.mkdtemp(prefix="mpnb-joblib-", dir=parent)
            janitor.watch(glob.escape(self._folder))
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        with open(descriptor, "wb") as file:
            file.write(arrays.as_buffer(array))
        return path, 0

    def release(self) -> None:
        self._written.clear()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            if not os.path.exists(self._folder):  # Windows keeps a file that a task still maps.
                janitor.forget(glob.escape(self._folder))
            self._folder = None


def _map(
    source: Handle | str,
    offset: int,
    size: int,
    shape: tuple[int, ...],
    dtype: Any,
    order: Any,
    mode: str | None,
) -> Any:
    """Not made by `numpy.memmap`, or a result would refer to a file that is about to go."""
    import numpy

    if isinstance(source, str):
        access = mmap.ACCESS_WRITE if mode in _SHARED_MODES else mmap.ACCESS_COPY
        with open(source, "r+b") as file:
            buffer = mmap.mmap(file.fileno(), size, access=access)
    else:
        buffer = map_memory(source, size, offset=offset, private=True)
    array: Any = numpy.ndarray(shape, dtype, buffer, order=order)
    if mode is None:
        return array
    array.flags.writeable = mode not in _READ_ONLY_MODES
    array = array.view(numpy.memmap)
    array._mmap, array.offset, array.mode = buffer, 0, mode
    array.filename = source if isinstance(source, str) else None
    return array
