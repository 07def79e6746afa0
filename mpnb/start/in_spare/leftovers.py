"""Finds what a worker has left that cannot be put back: threads, children, files and memory.

Each check raises `Irreversible`.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import psutil

from mpnb.base.errors import size_text
from mpnb.base.start_methods import PACKAGES
from mpnb.namespace import identity, ownership
from mpnb.start.in_spare import user_calls
from mpnb.start.reuse import Irreversible, rule_out
from mpnb.state.modules import accessors, exclusions
from mpnb.state.receiver import receiver
from mpnb.system import cuda, machine, open_descriptors
from mpnb.system.installation import installed_folders

_THREAD_PATIENCE = 0.2  # Seconds, for each of mpnb's own threads to end.
_GROWTH = 256 << 20  # The bytes by which a spare may grow, or half of its size if that is more.
_DESCRIPTORS = 32  # How many libraries may keep: pipes, sockets and the like.
_HANDLES = 200  # The same on Windows, where the system opens some of its own.
# A thread that has nothing to do waits in one of these.
_WAITING = {"threading", "queue", "selectors", "concurrent", "asyncio", "multiprocessing"}


def _children() -> set[int]:
    """Return the pids of this process's children. Outside Windows, -1 stands for any."""
    if sys.platform == "win32":
        return {child.pid for child in psutil.Process().children()}
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return set()
    return {-1}


def _is_waiting(thread: Any) -> bool:
    """Whether a thread is idle or has ended, going by the module of its innermost frame."""
    frame = sys._current_frames().get(thread.ident or 0)
    return not frame or str(frame.f_globals.get("__name__")).partition(".")[0] in _WAITING


def _is_file(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    return False


def _is_resource(file: io.FileIO) -> bool:
    """Whether a library may keep this file open: an installed file, or a font, only for reading."""
    if file.closed or file.writable() or not isinstance(file.name, str | os.PathLike):
        return False
    path = os.path.normcase(os.path.abspath(file.name))
    is_installed = path.startswith(installed_folders()) or "site-packages" in path
    return is_installed or path.endswith((".ttf", ".otf", ".ttc"))


# The user's definitions and objects.


def _finalizers_of(kind: type) -> Iterator[object]:
    """Yield the `__del__` of this class and of each base, or None where there is none."""
    return (accessors.class_dict(base).get("__del__") for base in accessors.bases_of(kind))


@accessors.per_type
def has_finalizer(kind: type) -> bool:
    """Whether this class has a `__del__` that is written in Python."""
    return any(hasattr(method, "__code__") for method in _finalizers_of(kind))


def _has_users_finalizer(value: object) -> bool:
    return any(ownership.is_users_code(method) for method in _finalizers_of(type(value)) if method)


def may_run_users_code(kind: type) -> bool:
    """Whether this class's finalizer could run the user's code.

    The standard library's and mpnb's only close things.
    """
    home = exclusions.home_of_class(kind)
    return home not in ("mpnb", *PACKAGES) and home not in sys.stdlib_module_names


def check_finalizers(with_finalizer: list[object]) -> None:
    """Raise if one of these objects came from the notebook, and has the user's `__del__`.

    The reset would run it. A forked worker never does, and it may remove files.
    """
    wanted = {id(value) for value in with_finalizer if _has_users_finalizer(value)}
    waiting: list[object] = [receiver.loaded] if wanted else []
    seen = set()
    for value in waiting:
        if id(value) in wanted:
            raise Irreversible(f"the notebook's {type(value).__name__} has a __del__")
        is_code = identity.is_definition(value) or issubclass(type(value), ModuleType)
        if not is_code and id(value) not in seen:
            seen.add(id(value))
            waiting += gc.get_referents(value)


def users_definitions(objects: list[Any]) -> list[object]:
    """Pick out the functions and classes that are a cell's, or from the user's modules."""
    verdicts: dict[object, bool] = {}
    found = []
    for value in objects:
        if type(value) is FunctionType:
            home = value.__globals__.get("__name__")
        elif issubclass(type(value), type):
            home = accessors.class_dict(value).get("__module__")
        else:
            continue
        if type(home) is str:
            if home not in verdicts:
                verdicts[home] = home == "__main__" or ownership.is_users(home)
            if verdicts[home]:
                found.append(value)
    return found


# The process.


class Leftovers:
    """Compares the process's threads, children, descriptors and memory with the checkpoint's.

    `kept_bytes` is the size of the containers that are kept for later workers, which is not growth.
    `kept_objects` gives the ids of what libraries hold.
    """

    def __init__(self, kept_bytes: int) -> None:
        self._threads = set(threading.enumerate())  # Those that may stay.
        self._own_threads = set(self._threads)  # Those that were there at the checkpoint.
        self._children = _children()
        self._descriptors, self._handles = open_descriptors(), machine.handle_count()
        self._of_libraries: set[int] = set()  # Descriptors of their imports and their resources.
        self._has_raw_descriptors = False
        memory = machine.own_memory()
        self._memory = memory.resident - kept_bytes
        self._allowance = max(_GROWTH, self._memory / 2)
        self._peak = memory.peak  # The highest that is accounted for.

    # While a worker runs.

    def watch(self) -> None:
        """Note if the user's code opens a raw descriptor, until the reset undoes these patches."""
        self._has_raw_descriptors = False
        for name in "open", "dup", "pipe":
            user_calls.observe("os", name, lambda: setattr(self, "_has_raw_descriptors", True))

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Accept what a library's import starts, opens and allocates, as that is there to stay."""
        threads, descriptors = set(threading.enumerate()), open_descriptors()
        resident = machine.own_memory().resident
        try:
            yield
        finally:
            self._threads |= set(threading.enumerate()) - threads
            self._of_libraries |= open_descriptors() - descriptors
            self._memory += max(0, machine.own_memory().resident - resident)

    def _new_threads(self) -> list[Any]:
        # A thread that C has started shows up as a dummy once it calls Python, and is never ended.
        running = (t for t in threading.enumerate() if type(t).__name__ != "_DummyThread")
        return [thread for thread in running if thread not in self._threads]

    def end_threads(
        self, kept_objects: Callable[[], set[int]], shut_down: Callable[[], None]
    ) -> None:
        """End the worker's threads, but let libraries keep their idle ones if possible.

        `shut_down` is the real `threading._shutdown`. It is the last resort, since it ends idle
        threads too, and marks the main thread as ended for good.
        """
        new = [thread for thread in self._new_threads() if not thread.daemon]
        if new and (kept := kept_objects()):
            self._threads |= {t for t in new if id(t) in kept and _is_waiting(t)}
        staying = [t for t in self._threads - self._own_threads if t.is_alive() and not t.daemon]
        if all(thread in self._threads for thread in new) and all(map(_is_waiting, staying)):
            return
        for call in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            call()
        if staying or not all(thread.daemon for thread in self._new_threads()):
            rule_out("a thread outlived the worker's own code")
            shut_down()

    # The reset.

    def check_before_reset(
        self, kept_objects: Callable[[], set[int]], mapped_bytes: int, kept_bytes: int
    ) -> None:
        """Raise on a stray thread or child, an open GPU, or a large new peak of memory."""
        for thread in self._new_threads():
            thread.join(_THREAD_PATIENCE if thread.name.startswith("mpnb ") else 0)
        if new := self._new_threads():
            kept = kept_objects()
            for thread in new:
                if id(thread) not in kept:
                    raise Irreversible(f"the thread {thread.name!r} was left running")
            self._threads.update(new)
        if _children() != self._children:
            raise Irreversible("a child process was left running")
        if cuda.has_context():
            raise Irreversible("it has opened a GPU")
        # Pages of mapped files count as resident, though they are not this process's own.
        memory = machine.own_memory()
        growth = memory.peak - self._memory - max(mapped_bytes, memory.shared) - kept_bytes
        if memory.peak > self._peak and growth > self._allowance:
            raise Irreversible(f"it grew by {size_text(int(growth))} for a time")
        self._peak = memory.peak

    def has_open_files(self) -> bool:
        """Whether this worker has left a file open, other than a library's resource."""
        new = set(filter(_is_file, open_descriptors() - self._descriptors - self._of_libraries))
        files = (value for value in gc.get_objects() if type(value) is io.FileIO) if new else ()
        self._of_libraries |= new & {file.fileno() for file in files if _is_resource(file)}
        return not new <= self._of_libraries

    def check_after_reset(self, kept_bytes: int) -> None:
        """Raise if the descriptors or the memory are not back near the checkpoint's."""
        descriptors = open_descriptors()
        self._of_libraries &= descriptors
        new = descriptors - self._descriptors - self._of_libraries
        if any(map(_is_file, new)) or (new and self._has_raw_descriptors):
            raise Irreversible("a file was left open", "close the files that tasks open")
        if not descriptors >= self._descriptors:
            raise Irreversible("a file that an import had opened was closed")
        if len(new) > _DESCRIPTORS or machine.handle_count() > self._handles + _HANDLES:
            raise Irreversible("many handles were left open")
        growth = machine.own_memory().resident - self._memory - kept_bytes
        if growth > self._allowance:
            raise Irreversible(f"it has grown by {size_text(int(growth))}")
