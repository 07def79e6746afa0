"""Send blocks of memory to workers on another machine, which cannot map this machine's.

A block (see `blocks`) that is bound for a cluster is called a *region*. The pickle holds only the
region's key. The region itself goes in the list of the pickle's handles, which tells
`mpnb.clusters` to see that the machine has a file of that name before the message arrives. The
workers there all map that one file.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import weakref
from typing import Any

from mpnb.base.host import host
from mpnb.serialize.calls import Call
from mpnb.system import Handle, map_memory

# The shared files that have regions, by number and the other way round.
_files: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_numbers: weakref.WeakKeyDictionary[Handle, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()


class Region(Handle):
    """A part of a shared file. It travels among handles, but owns no descriptor itself."""

    def __init__(self, file: Handle, offset: int, size: int) -> None:
        self.value, self.file, self.offset, self.size = -1, file, offset, size
        self._number = _numbers.setdefault(file, next(_next_number))
        _files[self._number] = file
        # A block is never written to again, so equal keys mean equal bytes.
        self.key = _key(self._number, offset, size)

    def read(self) -> memoryview:
        return memoryview(map_memory(self.file, self.size, offset=self.offset)).cast("B")

    def stand_in(self) -> Call:
        """Return a stand-in that arrives as a private, writable buffer with these bytes."""
        return Call(_open, self._number, self.offset, self.size)


def _key(number: int, offset: int, size: int) -> str:
    return f"{number}-{offset}-{size}"


def _open(number: int, offset: int, size: int) -> Any:
    if host.cluster_folder is None:  # The kernel is running the task itself after all.
        return map_memory(_files[number], size, offset=offset, private=True)
    with open(os.path.join(host.cluster_folder, _key(number, offset, size)), "rb") as file:
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    # An array on a bare `mmap` would be taken for a view of the user's own shared memory.
    return (ctypes.c_ubyte * size).from_buffer(mapping)
