"""Raw memory: large blocks mapped once, views that overlap, and what is already shared."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from mpnb.base.patching import Stock
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call
from mpnb.serialize.spans import LARGE, Span, Spans
from mpnb.system import Handle, create_memory, machine, map_memory
from mpnb.system.janitor import janitor

MAX_BLOCKS = 500  # In one pickle. Each holds a descriptor until it has been unpacked.

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def bytes_at(address: int, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_address(address)


def address_of(buffer: Any) -> int:
    return int(sys.modules["numpy"].frombuffer(buffer, "uint8").__array_interface__["data"][0])


class _Written(NamedTuple):
    handle: Handle
    contents: Any
    owner: weakref.ref[Any]


_written: dict[tuple[int, int], _Written] = {}


def _write(address: int, size: int) -> Handle:
    on_disk = size > 64 * LARGE and size * 2 > machine.memory_available()
    return create_memory(size, bytes_at(address, size), on_disk=on_disk)


def _write_or_reuse(owner: Any, address: int, size: int) -> Handle:
    """Comparing is several times faster than writing fresh pages, and it proves no change."""
    key = address, size
    earlier = _written.pop(key, None)
    if earlier is None or _libc.memcmp(address, earlier.contents, size) or earlier.handle.value < 0:
        earlier = None
        handle = _write(address, size)
        forget = weakref.ref(owner, lambda _, written=_written: written.pop(key, None))  # type: ignore[misc]
        earlier = _Written(handle, map_memory(handle, size), forget)
    _written[key] = earlier
    return earlier.handle


class Copy(NamedTuple):
    """Part of a block that was written for workers. No one writes to it again."""

    address: int
    size: int
    mapping: Any

    def equals(self, address: int) -> bool:
        return not _libc.memcmp(address, self.address, self.size)


class Copies:
    """The written blocks that are behind some handles."""

    def __init__(self, lent: Iterable[Handle]) -> None:
        self._spans, handles = Spans(), set(map(id, lent))
        for (address, size), written in _written.copy().items() if handles else ():
            if id(written.handle) in handles:
                self._spans.add(Span(address, address + size, written.contents))

    def of(self, address: int, size: int) -> Copy | None:
        if (span := self._spans.holding(address, address + size)) is None:
            return None
        return Copy(ctypes.addressof(span.holder) + address - span.start, size, span.holder)


def reusable_bytes() -> int:
    return sum(size for _, size in list(_written))


def forget_written() -> None:
    _written.clear()


def block(pickler: BasePickler, owner: Any, address: int, size: int, large: int = LARGE) -> Any:
    """Something that arrives as a private, writable buffer with these bytes."""
    pickler.check_room(size)
    if pickler.dry:
        pickler.size += size
        return None
    if size < large or len(pickler.lender.handles) >= MAX_BLOCKS:
        return bytearray(bytes_at(address, size)) if size else bytearray()
    pickler.size += size
    if pickler.is_state:
        return Call(_map, pickler.lend(_write_or_reuse(owner, address, size)), size, True)
    # Only one process will ever read a message, so its pages need no copy when it writes.
    return Call(_map, pickler.lend(_write(address, size)), size, False)


def _map(handle: Handle, size: int, private: bool) -> Any:
    return map_memory(handle, size, private=private)


# `SharedMemory` blocks and `numpy.memmap` arrays, by id, so that an address can be traced to one.
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_missed: list[type] = []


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
    return array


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
