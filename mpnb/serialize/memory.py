"""Raw memory, and which of it is already shared."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
import weakref
from typing import Any

from mpnb.base.patching import Stock
from mpnb.serialize.spans import Span
from mpnb.system import machine
from mpnb.system.janitor import janitor


def bytes_at(address: int, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_address(address)


def address_of(buffer: Any) -> int:
    return int(sys.modules["numpy"].frombuffer(buffer, "uint8").__array_interface__["data"][0])


# `SharedMemory` blocks and `numpy.memmap` arrays, by id, so that an address can be traced to one.
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_missed: list[type] = []
FileId = tuple[int, int]
_mapped_files: weakref.WeakKeyDictionary[Any, FileId | None] = weakref.WeakKeyDictionary()


def track_mappings_of(kind: type) -> None:
    """Instances made before mpnb was loaded are looked for when the first address is traced."""
    _missed.append(kind)


def note_shared_block(stock: Stock, shared: Any, *args: Any, **kwargs: Any) -> None:
    stock(shared, *args, **kwargs)
    _mappings[id(shared)] = shared
    is_new = kwargs.get("create", args[1:2] and args[1]) and kwargs.get("track", True)
    # Its resource tracker would remove it, but may be killed along with the kernel. A name that the
    # user chose is left to the tracker: it may be another program's by then.
    if is_new and sys.platform == "linux" and shared.name.startswith("psm_"):
        janitor.watch(f"{machine.SHARED_MEMORY}/{shared.name}")


def note_unlinked(stock: Stock, shared: Any) -> None:
    stock(shared)
    janitor.forget(f"{machine.SHARED_MEMORY}/{shared.name}")


def note_memmap(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    array = stock(*args, **kwargs)
    _mappings[id(array)] = array
    if array.filename is not None and array._mmap is not None:
        _mapped_files[array._mmap] = file_id(array.filename)
    return array


def file_id(path: Any) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_replaced(mapping: Any) -> bool:
    """For one that was made before mpnb was loaded. Windows cannot replace a mapped file."""
    with contextlib.suppress(OSError), open("/proc/self/maps") as regions:
        start = f"{address_of(mapping):x}-"
        return any(line.startswith(start) and line.endswith("(deleted)\n") for line in regions)
    return False


def file_mapped_by(array: Any) -> FileId | None:
    """Of a `numpy.memmap`: its file, if its name still leads to that one."""
    if array.filename is None or (now := file_id(array.filename)) is None:
        return None
    if (mapping := array._mmap) in _mapped_files:
        return now if _mapped_files[mapping] == now else None
    is_same = mapping.size() == os.path.getsize(array.filename) and not _is_replaced(mapping)
    return now if is_same else None


def shared_span(start: int, end: int) -> Span | None:
    """The shared block, mapped file or multiprocessing arena that holds these addresses."""
    if "numpy" not in sys.modules:
        return None
    if _missed:
        kinds = tuple(_missed)
        _missed.clear()
        for value in gc.get_referrers(*kinds):
            if issubclass(type(value), kinds):
                _mappings[id(value)] = value
    holders: list[tuple[Any, Any]] = [
        (value, getattr(value, "_mmap", None)) for value in list(_mappings.values())
    ]
    for package in ("multiprocessing", "multiprocess"):
        if heap := sys.modules.get(f"{package}.heap"):
            holders += [(arena, arena.buffer) for arena in heap.BufferWrapper._heap._arenas]
    for holder, mapping in holders:
        with contextlib.suppress(ValueError, TypeError):  # It has been closed.
            if (first := address_of(mapping)) <= start and end <= first + len(mapping):
                return Span(first, first + len(mapping), holder)
    return None


def note_mapping(holder: Any, mapping: Any) -> None:
    """A worker's own workers must be able to trace what it was given."""
    holder._mmap = mapping
    _mappings[id(holder)] = holder
