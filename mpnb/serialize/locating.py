"""Find the path of an open file, whose name may be relative to an earlier working folder."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from pickle import PicklingError
from typing import Any

WRITABLE = "it is open for writing"
NOT_ON_DISK = "it is not a file on disk, or the file has been removed"
OF_THIS_MACHINE = "it belongs to one machine, and the work is on a cluster"


class _Destination(threading.local):
    is_remote = False  # Whether the pickle that this thread is making is for another machine.


destination = _Destination()


def require_same_machine() -> None:
    """Refuse to pickle something that only a process on this machine could use."""
    if destination.is_remote:
        raise PicklingError(OF_THIS_MACHINE)


def _open_paths() -> list[str]:
    import psutil

    return [entry.path for entry in psutil.Process().open_files()]


def path_of(descriptor: int, name: object) -> str:
    """Return the absolute path of the file that is open as `descriptor`, trying `name` first."""
    require_same_machine()
    status = os.fstat(descriptor)

    def candidates() -> Iterator[Any]:
        if isinstance(name, str | bytes | os.PathLike):
            with contextlib.suppress(OSError):  # The working folder may be gone.
                yield os.path.abspath(name)
        yield from _open_paths()

    for path in candidates():
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(path)) and os.path.isfile(path):
                return os.fsdecode(path)
    raise PicklingError(NOT_ON_DISK)


def path_named(name: str) -> str:
    """Return the path of the one open file that has this name.

    This is for a library that keeps its descriptor to itself.
    """
    require_same_machine()
    if sys.platform == "win32" and os.path.isfile(name):
        return os.path.abspath(name)  # There the list of open files is slow, and has gaps.
    held = set(_open_paths())
    found = {path for path in held if os.path.isfile(name) and os.path.samefile(path, name)}
    if not os.path.isabs(name):
        tail = tuple(part for part in Path(os.path.normpath(name)).parts if part != "..")
        found |= {path for path in held if Path(path).parts[-len(tail) :] == tail}
    if len(found) > 1:
        raise PicklingError(f"several open files could be {name!r}; open it by its full path")
    if not found:
        raise PicklingError(NOT_ON_DISK)
    return found.pop()
