"""Pickles arrays by joblib's rules: arguments in the kernel, and results in workers.

A large argument is written to a file once, and arrives as a `numpy.memmap`. A view of the user's
own `memmap` stays a view of its file. Any other array is a copy that overlaps nothing.
"""

from __future__ import annotations

import contextlib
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
from mpnb.serialize.locating import require_same_machine
from mpnb.system import machine
from mpnb.system.janitor import janitor

if TYPE_CHECKING:
    from numpy import ndarray

_PLENTY = 2_000_000_000  # Shared memory is used only if it has more free bytes than this.
_SHARED_MODES = ("r+", "w+", "readwrite", "write")
_READ_ONLY_MODES = ("r", "readonly")

# By id, the arguments that one call has given to several tasks, as a grid search does its data.
# An entry goes when its array does.
_repeated: weakref.WeakValueDictionary[int, ndarray] = weakref.WeakValueDictionary()


def _follows_joblibs_rules(array: ndarray) -> bool:
    numpy = sys.modules["numpy"]
    return type(array) in (numpy.ndarray, numpy.memmap) and not array.dtype.hasobject


def reduce_result(pickler: BasePickler, array: ndarray) -> Reduction:
    """Pickle an array as a view of the user's mapped file if it is one, or else as a copy."""
    numpy = sys.modules["numpy"]
    if not _follows_joblibs_rules(array):
        return NOT_IMPLEMENTED
    if (mapped := arrays.reduce_mapped(pickler, array)) is not NOT_IMPLEMENTED:
        return mapped
    if not array.dtype.isnative:  # Earlier protocols swap its bytes.
        return pickle.loads, (pickle.dumps(numpy.asarray(array), 5),)
    reduced: Reduction = numpy.asarray(array).__reduce__()
    return reduced


def _has_room_for(size: int) -> bool:
    """Whether memory allows this many more bytes to be kept for later calls."""
    return size + blocks.reusable_bytes() < machine.memory_available() / 4


def _usual_folder(size: int) -> str:
    """Choose a folder as loky does: shared memory if there is plenty, or else the temporary one."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(machine.SHARED_MEMORY).free > max(_PLENTY, 2 * size):
            return machine.SHARED_MEMORY
    return tempfile.gettempdir()


def _remove(folder: str, mapping: list[object], pid: int) -> None:
    """Unmap an array's file, and delete its folder unless this process is a forked child."""
    mapping.clear()
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):  # Windows keeps a file that a task still maps.
            janitor.forget(glob.escape(folder))


class _File:
    """An array in a file that `joblib.load` can read. The file is deleted with this object."""

    def __init__(self, array: ndarray, parent: Any) -> None:
        joblib = sys.modules["joblib"]
        parent = os.path.abspath(os.path.expanduser(parent or _usual_folder(array.nbytes)))
        os.makedirs(parent, exist_ok=True)
        folder = janitor.make_folder(parent, "mpnb-joblib-")
        self._mapping: list[Any] = []  # One `memmap`, in a list so that `_remove` can drop it.
        weakref.finalize(self, _remove, folder, self._mapping, os.getpid())
        self.path, self.size = os.path.join(folder, "array.pkl"), array.nbytes
        joblib.dump(array, self.path)
        self._mapping.append(joblib.load(self.path, mmap_mode="r"))
        self.offset: int = self._mapping[0].offset
        self.watch: object = None  # A weak reference to the array, kept for its callback.

    def holds(self, array: ndarray) -> bool:
        """Whether the file has the same layout and bytes as the array has now."""
        [copy] = self._mapping
        if (copy.shape, copy.dtype, copy.flags.fnc) != (array.shape, array.dtype, array.flags.fnc):
            return False
        return blocks.Copy(copy.ctypes.data, self.size, copy).equals(array.ctypes.data)


class Memmaps:
    """Pickles the arrays among the arguments of one call, and owns the files that this needs."""

    def __init__(self, max_nbytes: int | None, mode: str | None, parent: object) -> None:
        self._max_nbytes, self._mode = max_nbytes, mode
        self._parent = parent or os.environ.get("JOBLIB_TEMP_FOLDER")
        self._written: dict[int, _File] = {}  # By the id of the array.
        self._in_use: set[_File] = set()  # A task may outlast its argument.
        # The arrays that have been sent as copies, so that a second use can be noticed.
        self._copied: weakref.WeakValueDictionary[int, ndarray] = weakref.WeakValueDictionary()

    def reduce(self, pickler: BasePickler, array: ndarray) -> Reduction:
        """Pickle an argument: as a mapped file if it is over `max_nbytes`, or else as a copy."""
        if not _follows_joblibs_rules(array):
            return NOT_IMPLEMENTED
        if arrays.is_mapped(array) and getattr(array, "mode", None) in _SHARED_MODES:
            require_same_machine()  # Writes to a copy would be lost.
        if self._max_nbytes is None or array.nbytes <= max(self._max_nbytes, 0):
            return self._reduce_copy(pickler, array)
        if pickler.is_remote:
            return self._reduce_for_cluster(pickler, array)
        if (mapped := arrays.reduce_mapped(pickler, array)) is not NOT_IMPLEMENTED:
            return mapped
        order = "F" if array.flags.fnc else "C"
        if (key := id(array)) not in self._written:
            self._written[key] = self._file_for(array, order)
        file = self._written[key]
        self._in_use.add(file)
        return _map, (file.path, file.offset, array.shape, array.dtype, order, self._mode)

    def _reduce_for_cluster(self, pickler: BasePickler, array: ndarray) -> Reduction:
        """Pickle a large argument as a view of a block, which goes to each machine once."""
        if self._mode in _SHARED_MODES:
            require_same_machine()
        view = arrays.reduce_on_block(pickler, array, writeable=self._mode not in _READ_ONLY_MODES)
        return view.reduction if view else reduce_result(pickler, array)

    def _reduce_copy(self, pickler: BasePickler, array: ndarray) -> Reduction:
        """Pickle a copy. A sizeable array that several tasks get goes through shared memory."""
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

    def _file_for(self, array: ndarray, order: object) -> _File:
        """Return a file that holds the array: an earlier call's if it still matches, or a new one.

        The file is kept for later calls, unless the user has chosen its folder or tasks may write
        to it.
        """
        key, kept = id(array), blocks.argument_files
        is_kept = not (self._parent or self._mode in _SHARED_MODES)
        whole = sys.modules["numpy"].asarray(array, order=order)
        file = kept.pop(key, None) if is_kept else None
        if file is None or not file.holds(whole):
            file = _File(whole, self._parent)
        tables = self._written, kept

        def forget(_reference: object) -> None:
            for table in tables:
                table.pop(key, None)

        file.watch = weakref.ref(array, forget)
        if is_kept and _has_room_for(array.nbytes):
            kept[key] = file
        return file

    def release(self) -> None:
        self._written.clear()
        self._in_use.clear()


def _map(
    path: str, offset: int, shape: tuple[int, ...], dtype: object, order: object, mode: str | None
) -> object:
    """Map an argument's file, in the worker.

    `numpy.memmap` does not make the array, or a result would refer to a file that is about to go.
    """
    import numpy

    access = mmap.ACCESS_WRITE if mode in _SHARED_MODES else mmap.ACCESS_COPY
    with open(path, "r+b") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=access)
    array: Any = numpy.ndarray(shape, dtype, buffer, offset, order=order)
    if mode is None:
        return array
    array.flags.writeable = mode not in _READ_ONLY_MODES
    array = array.view(numpy.memmap)
    array._mmap, array.filename, array.offset, array.mode = buffer, path, offset, mode
    return array
