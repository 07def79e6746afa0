"""Send large runs of bytes through shared memory, written once for all workers to map.

A forked worker gets an array for nothing: it shares the parent's pages until it writes to them. In
a pickle, the same array would be copied through a pipe into every worker. So the sender writes the
bytes, called a block, to a file in memory that has no name. The pickle holds only the block's
offset and size, and the file's handle travels beside it (see `os_handles`).

    the kernel's array --one copy--> shared file --private mapping--> worker 1
                                                 --private mapping--> worker 2
    a worker's result  --one copy--> shared file --shared mapping---> the kernel

The blocks of globals are remembered by their address and size. If the same memory is sent again,
and its bytes still equal the block's, the block is used again. It is forgotten when the object that
owns the memory is collected, when the bytes differ, or by `forget_written`. The blocks of a task or
a result normally go in files of that message's own, and are not remembered.

Any thread that pickles may write a block, and any thread that collects an owner may forget one.

These must always hold:

- A block that workers map is never written to again. Their mappings are copy-on-write, so a
  worker's changes stay its own, as under fork.
- A block is used again only after a comparison of all its bytes.
- Nothing is freed by hand. The system frees a file when its last handle and mapping have gone.
- If there is no room for a file, `block` puts the bytes in the pickle itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpnb.base.log import logger
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call
from mpnb.serialize.memory import bytes_at
from mpnb.serialize.regions import Region
from mpnb.serialize.spans import LARGE, Span, Spans
from mpnb.system import Handle, append_memory, create_memory, machine, map_memory

_SINGLE_BLOCK_FILES = 8

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass
class _Usage:
    """How many bytes a shared file holds, and how many of them are out of date."""

    size: int
    superseded: int = 0  # Bytes that no later worker will be given.


class Files:
    """Writes blocks to shared files, and chooses the file for each.

    Each file costs a descriptor, and is freed only as a whole. So the first few hold one block
    each, and each later one may hold twice as many bytes as the one before.
    """

    def __init__(self) -> None:
        self.usage: weakref.WeakKeyDictionary[Handle, _Usage] = weakref.WeakKeyDictionary()
        self._last: weakref.ref[Handle] | None = None
        self._lock = threading.Lock()

    def write(self, address: int, size: int) -> tuple[Handle, int]:
        """Copy this memory to a shared file, and return the file and the offset in it."""
        contents = bytes_at(address, size)
        # A very large block goes to disk if it would take over half of the memory that is left.
        on_disk = size > 64 * LARGE and size * 2 > machine.memory_available()
        doublings = len(self.usage) - _SINGLE_BLOCK_FILES
        room = LARGE << doublings if doublings > 0 else 0  # How far the newest file may grow.
        last = self._last() if self._last and not on_disk else None
        # If the lock is held, another append is under way, and this block gets a new file.
        if last and self.usage[last].size + size <= room and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):  # If the file cannot grow, try a new one.
                    offset = append_memory(last, contents)
                    self.usage[last].size = offset + size
                    return last, offset
            finally:
                self._lock.release()
        file = create_memory(size, contents, on_disk=on_disk)
        self.usage[file] = _Usage(size)
        self._last = weakref.ref(file)
        return file, 0


class _Written(NamedTuple):
    """A remembered block of a global."""

    handle: Handle
    offset: int
    contents: object  # This process's own mapping of the block, to compare with.
    owner: weakref.ref[Any]  # Its callback forgets the block.


_files = Files()  # For the blocks that outlast one message.
_written: dict[tuple[int, int], _Written] = {}  # By the address and size of the original.

# Other modules' caches of packed data. They are here so that `reusable_bytes` can count them and
# `forget_written` can clear them, along with `_written`. Each value has a `size`.
packed_containers: dict[int, Any] = {}  # Filled by `state.containers`.
object_items: dict[Any, Any] = {}  # Filled by `object_arrays`.
argument_files: dict[int, Any] = {}  # Filled by the joblib integration.

mapped_bytes = [0]  # In a worker: the total size of the blocks that it has been given.


def _forget(
    key: tuple[int, int], table: dict[tuple[int, int], _Written] = _written, files: Files = _files
) -> None:
    """Stop reusing a block, and its neighbours too once over half of their file is out of date.

    The tables are default arguments because this may be called at exit, when globals are gone.
    """
    written = table.pop(key, None)
    if written is None:
        return
    usage = files.usage.get(written.handle)
    if usage is None:
        return
    _, size = key
    usage.superseded += size
    has_neighbours = size < usage.size
    is_mostly_stale = usage.size < 2 * usage.superseded
    if has_neighbours and is_mostly_stale:  # A few blocks must not keep a whole file alive.
        for other, neighbour in table.copy().items():
            if neighbour.handle is written.handle:
                table.pop(other, None)


def write_or_reuse(owner: object, address: int, size: int) -> tuple[Handle, int]:
    """Return the file and offset of a block with these bytes, and write one only if need be.

    Comparing with the earlier block is several times faster than writing fresh pages, and it proves
    that nothing has changed. The block is remembered for as long as `owner` lives.
    """
    key = address, size
    written = _written.get(key)
    # A negative handle has been closed, as happens in a forked child.
    if written is None or written.handle.value < 0 or _libc.memcmp(address, written.contents, size):
        del written  # Let the old block be freed before the new one is written.
        _forget(key)
        file, offset = _files.write(address, size)
        watch = weakref.ref(owner, lambda _, forget=_forget: forget(key))  # type: ignore[misc]
        contents = map_memory(file, size, offset=offset)
        written = _written[key] = _Written(file, offset, contents, watch)
    return written.handle, written.offset


class Copy(NamedTuple):
    """Part of a block that was written for workers, and so a record of what they were sent."""

    address: int
    size: int
    mapping: object  # Keeps the memory at `address` mapped.

    def equals(self, address: int) -> bool:
        """Whether the memory at this address has the same bytes."""
        return not _libc.memcmp(address, self.address, self.size)


class Copies:
    """Finds the remembered blocks that are in the files with the given handles."""

    def __init__(self, lent: Iterable[Handle]) -> None:
        self._spans = Spans()
        handles = {id(each.file if isinstance(each, Region) else each) for each in lent}
        if not handles:
            return
        for (address, size), written in _written.copy().items():
            if id(written.handle) in handles:
                self._spans.add(Span(address, address + size, written.contents))

    def of(self, address: int, size: int) -> Copy | None:
        """Return the copy that was made of this memory, if there is one."""
        if (span := self._spans.holding(address, address + size)) is None:
            return None
        return Copy(ctypes.addressof(span.holder) + address - span.start, size, span.holder)


def reusable_bytes() -> int:
    """Return the size of all that is kept only so that it need not be packed again."""
    kept = [*packed_containers.values(), *argument_files.values(), *object_items.values()]
    return sum(each.size for each in kept) + sum(size for _, size in list(_written))


def forget_written() -> None:
    """Drop all that `reusable_bytes` counts."""
    _written.clear()
    packed_containers.clear()
    argument_files.clear()
    object_items.clear()


def write(data: bytes) -> tuple[Handle, int]:
    """Write `data` as a block that is not remembered, and return its file and offset."""
    address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    return _files.write(address, len(data))


def mapped(pickler: BasePickler, file: Handle, offset: int, size: int) -> Call:
    """Return a stand-in that arrives as a mapping of a block that has been written."""
    pickler.size += size
    if pickler.is_remote:
        pickler.lender.handles.append(region := Region(file, offset, size))
        return region.stand_in()
    lent = pickler.once(file, lambda: pickler.lend(file))
    # Only one process will ever read a result, so its pages need no copy when it writes.
    return Call(_map, lent, size, offset, pickler.downward)


def block(
    pickler: BasePickler, owner: object, address: int, size: int, large: int = LARGE
) -> Call | bytearray | None:
    """Return a stand-in that arrives as a private, writable buffer with these bytes.

    Fewer than `large` bytes go in the pickle itself. A pickler that only measures gets None.
    """
    pickler.check_room(size)
    if pickler.dry:
        pickler.size += size
        return None
    if size >= large and (pickler.downward or not pickler.is_remote):
        try:
            # An argument that many tasks are given must not cross the network for each.
            if pickler.is_state or pickler.is_remote:
                file, offset = write_or_reuse(owner, address, size)
            else:
                files_of_message = pickler.once(key=Files, make=Files)
                file, offset = files_of_message.write(address, size)
            return mapped(pickler, file, offset, size)
        except OSError:
            logger.debug("No shared memory for %d bytes: they go inline.", size, exc_info=True)
    return bytearray(bytes_at(address, size)) if size else bytearray()


def _map(handle: Handle, size: int, offset: int, private: bool) -> object:
    if private:
        mapped_bytes[0] += size
    return map_memory(handle, size, offset=offset, private=private)
