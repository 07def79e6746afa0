"""Read raw memory, and trace an address to the shared memory or mapped file that holds it.

An array does not always say whose memory it is on. So patches to `SharedMemory` and `numpy.memmap`
note each one that is made, and `shared_span` searches those.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock
from mpnb.base.start_methods import PACKAGES
from mpnb.serialize.spans import Span
from mpnb.system import machine
from mpnb.system.janitor import janitor

if TYPE_CHECKING:
    from multiprocessing.shared_memory import SharedMemory


def bytes_at(address: int, size: int) -> Any:
    """Return a buffer over this memory, without copying it."""
    return (ctypes.c_ubyte * size).from_address(address)


def address_of(buffer: object) -> int:
    return int(sys.modules["numpy"].frombuffer(buffer, "uint8").__array_interface__["data"][0])


# `SharedMemory` blocks and `numpy.memmap` arrays, by id, so that an address can be traced to one.
_mappings: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_types_to_search: list[
    type
] = []  # From `track_mappings_of`, until `shared_span` has searched for them.
FileId = tuple[int, int]  # A device and an inode.
# The file that each `memmap`'s `mmap` was made from.
_mapped_files: weakref.WeakKeyDictionary[object, FileId | None] = weakref.WeakKeyDictionary()


def track_mappings_of(kind: type) -> None:
    """Have the next `shared_span` look for the instances that were made before mpnb was loaded."""
    _types_to_search.append(kind)


def note_shared_block(stock: Stock, shared: Any, *args: object, **kwargs: object) -> None:
    """Replace `SharedMemory.__init__`: note the block, and have the janitor watch a new one."""
    stock(shared, *args, **kwargs)
    _mappings[id(shared)] = shared
    create = kwargs.get("create", args[1] if len(args) > 1 else False)
    is_new = create and kwargs.get("track", True)
    # Its resource tracker would remove it, but may be killed along with the kernel. A name that the
    # user chose is left to the tracker: it may be another program's by then.
    if is_new and sys.platform == "linux" and shared.name.startswith("psm_"):
        janitor.watch(f"{machine.SHARED_MEMORY}/{shared.name}")


def note_unlinked(stock: Stock, shared: SharedMemory) -> None:
    """Replace `SharedMemory.unlink`: the janitor need no longer remove the block."""
    stock(shared)
    janitor.forget(f"{machine.SHARED_MEMORY}/{shared.name}")


def note_memmap(stock: Stock, *args: object, **kwargs: object) -> object:
    """Make a `numpy.memmap`, and note it along with the identity of its file."""
    array = stock(*args, **kwargs)
    _mappings[id(array)] = array
    if array.filename is not None and array._mmap is not None:
        _mapped_files[array._mmap] = file_id(array.filename)
    return array


def file_id(path: str | os.PathLike[str]) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_replaced(mapping: object) -> bool:
    """Whether the file of a mapping that was made before mpnb was loaded has been deleted.

    Only `/proc` can tell. Windows cannot replace a mapped file.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps") as regions:
        start = f"{address_of(mapping):x}-"
        return any(line.startswith(start) and line.endswith("(deleted)\n") for line in regions)
    return False


def file_mapped_by(array: Any) -> FileId | None:
    """Return the identity of a `numpy.memmap`'s file, if its name still leads to that file."""
    if array.filename is None or (now := file_id(array.filename)) is None:
        return None
    if (mapping := array._mmap) in _mapped_files:
        return now if _mapped_files[mapping] == now else None
    is_same = mapping.size() == os.path.getsize(array.filename) and not _is_replaced(mapping)
    return now if is_same else None


def shared_span(start: int, end: int) -> Span | None:
    """Find the shared block, mapped file or multiprocessing arena that holds these addresses."""
    if "numpy" not in sys.modules:
        return None
    if _types_to_search:
        kinds = tuple(_types_to_search)
        _types_to_search.clear()
        for value in gc.get_referrers(*kinds):
            if issubclass(type(value), kinds):
                _mappings[id(value)] = value
    holders: list[tuple[Any, Any]] = [
        (value, getattr(value, "_mmap", None)) for value in list(_mappings.values())
    ]
    for package in PACKAGES:
        if heap := sys.modules.get(f"{package}.heap"):
            holders += [(arena, arena.buffer) for arena in heap.BufferWrapper._heap._arenas]
    for holder, mapping in holders:
        with contextlib.suppress(ValueError, TypeError):  # The mapping has been closed.
            if (first := address_of(mapping)) <= start and end <= first + len(mapping):
                return Span(first, first + len(mapping), holder)
    return None


def note_mapping(holder: Any, mapping: object) -> None:
    """Note shared memory that this worker was given, so that it can send it to its own workers."""
    holder._mmap = mapping
    _mappings[id(holder)] = holder
