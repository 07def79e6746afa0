"""Large runs of bytes, written once to shared memory for workers to map."""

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
from mpnb.serialize.spans import LARGE, Span, Spans
from mpnb.system import Handle, append_memory, create_memory, machine, map_memory

_UNSHARED_FILES = 8

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass
class _Usage:
    size: int
    superseded: int = 0  # Bytes that no later worker will be given.


class Files:
    """Each costs a descriptor, and is freed only as a whole. So the first few hold one block each,
    and each later one holds twice as many bytes as the one before."""

    def __init__(self) -> None:
        self.usage: weakref.WeakKeyDictionary[Handle, _Usage] = weakref.WeakKeyDictionary()
        self._last: weakref.ref[Handle] | None = None
        self._lock = threading.Lock()

    def write(self, address: int, size: int) -> tuple[Handle, int]:
        """Returns where the bytes are now."""
        contents = bytes_at(address, size)
        on_disk = size > 64 * LARGE and size * 2 > machine.memory_available()
        room = LARGE << spare if (spare := len(self.usage) - _UNSHARED_FILES) > 0 else 0
        last = self._last() if self._last and not on_disk else None
        if last and self.usage[last].size + size <= room and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):  # It cannot grow, but a new one may do.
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
    handle: Handle
    offset: int
    contents: Any
    owner: weakref.ref[Any]


_files = Files()
_written: dict[tuple[int, int], _Written] = {}  # By address and size.
packed_containers: dict[int, Any] = {}  # `state.containers` fills it. Each has a `size`.
object_items: dict[Any, Any] = {}  # And `object_arrays` this.
mapped_bytes = [0]  # In a worker: of the blocks that it has been given.
argument_files: dict[int, Any] = {}  # As the joblib integration does this.


def _forget(
    key: tuple[int, int], table: dict[tuple[int, int], _Written] = _written, files: Files = _files
) -> None:
    """It may be called at exit, when globals are gone."""
    if (written := table.pop(key, None)) and (usage := files.usage.get(written.handle)):
        usage.superseded += key[1]
        if key[1] < usage.size < 2 * usage.superseded:  # A few blocks must not keep it all.
            for other, neighbour in table.copy().items():
                if neighbour.handle is written.handle:
                    table.pop(other, None)


def write_or_reuse(owner: object, address: int, size: int) -> tuple[Handle, int]:
    """Comparing is several times faster than writing fresh pages, and it proves no change."""
    key = address, size
    written = _written.get(key)
    if written is None or written.handle.value < 0 or _libc.memcmp(address, written.contents, size):
        del written
        _forget(key)
        file, offset = _files.write(address, size)
        watch = weakref.ref(owner, lambda _, forget=_forget: forget(key))  # type: ignore[misc]
        contents = map_memory(file, size, offset=offset)
        written = _written[key] = _Written(file, offset, contents, watch)
    return written.handle, written.offset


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
    kept = [*packed_containers.values(), *argument_files.values(), *object_items.values()]
    return sum(each.size for each in kept) + sum(size for _, size in list(_written))


def forget_written() -> None:
    _written.clear()
    packed_containers.clear()
    argument_files.clear()
    object_items.clear()


def write(data: bytes) -> tuple[Handle, int]:
    """Returns the file that has them, and their offset."""
    return _files.write(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0, len(data))


def mapped(pickler: BasePickler, file: Handle, offset: int, size: int) -> Call:
    lent = pickler.once(file, lambda: pickler.lend(file))
    pickler.size += size
    # Only one process will ever read a result, so its pages need no copy when it writes.
    return Call(_map, lent, size, offset, pickler.downward)


def block(
    pickler: BasePickler, owner: object, address: int, size: int, large: int = LARGE
) -> Call | bytearray | None:
    """Something that arrives as a private, writable buffer with these bytes."""
    pickler.check_room(size)
    if pickler.dry:
        pickler.size += size
        return None
    if size >= large:
        try:
            if pickler.is_state:
                file, offset = write_or_reuse(owner, address, size)
            else:
                file, offset = pickler.once(Files, Files).write(address, size)
            return mapped(pickler, file, offset, size)
        except OSError:
            logger.debug("No shared memory for %d bytes: they go inline.", size, exc_info=True)
    return bytearray(bytes_at(address, size)) if size else bytearray()


def _map(handle: Handle, size: int, offset: int, private: bool) -> object:
    mapped_bytes[0] += size * private
    return map_memory(handle, size, offset=offset, private=private)
