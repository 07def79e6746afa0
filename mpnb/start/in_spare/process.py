"""Puts back what the interpreter and the operating system keep outside Python's objects."""

from __future__ import annotations

import abc
import contextlib
import faulthandler
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from mpnb.base.patching import Stock, patcher
from mpnb.namespace import ownership
from mpnb.start import template
from mpnb.start.reuse import Irreversible
from mpnb.state import settings
from mpnb.workers import environment

# torch's loader puts in handlers from C, of which `signal.getsignal` knows nothing.
_SET_FROM_C = "SIGTERM", "SIGSEGV", "SIGBUS", "SIGFPE"
# These are slow to read. The first is put back here, and the second with the snapshot.
_PUT_BACK_ELSEWHERE = {"virtual subclasses", "logging configuration"}
# The modules whose frames lie between `os.putenv` and the code that really sets a variable.
_SETTERS = "os", "collections.abc", "_collections_abc", "mpnb.base.patching", __name__
_IDENTITY = "getuid", "geteuid", "getgid", "getegid", "getgroups", "getpgrp"


def _fixed() -> list[object]:
    """Read what is compared but not put back, because a process may not be allowed to."""
    process, tools = psutil.Process(), getattr(sys, "monitoring", None)
    return [
        [getattr(os, name)() for name in _IDENTITY if hasattr(os, name)],
        process.nice(),
        [
            stream.closed or (stream.encoding, stream.errors, stream.line_buffering)
            for stream in (sys.stdout, sys.stderr)
        ],
        process.cpu_affinity() if sys.platform == "win32" else None,
        tools and [tools.get_tool(number) for number in range(6)],
    ]


def _thread_counts() -> list[tuple[Any, Any]]:
    """List the getter and the setter of each library's number of threads."""
    torch = sys.modules.get("torch")
    pairs = [(torch.get_num_threads, torch.set_num_threads)] if torch else []
    if torch or "numpy" in sys.modules:
        pools = environment.native_thread_pools().lib_controllers
        pairs += [(pool.get_num_threads, pool.set_num_threads) for pool in pools]
    return pairs


def _registries() -> dict[int, tuple[Any, list[type]]]:
    """Map the id of each abstract class to that class and its virtual subclasses."""
    classes: list[Any] = [object]
    for cls in classes:
        classes += [sub for sub in type.__subclasses__(cls) if sub.__base__ is cls]
    abstract = (c for c in classes if issubclass(type(c), abc.ABCMeta) and "_abc_impl" in vars(c))
    return {id(cls): (cls, _registered(cls)) for cls in abstract}


def _registered(cls: type) -> list[type]:
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return sorted((known for each in references if (known := each()) is not None), key=id)


class ProcessState:
    """The process's environment, signal handlers, thread counts, registries and settings."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._assigned: set[str] = set()  # The variables that this worker has set or removed.
        self._is_assigned_by_user = False
        self._handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._threads = [(read, write, read()) for read, write in _thread_counts()]
        self._registries, self._token = _registries(), abc.get_cache_token()
        self._fixed = _fixed()
        self._settings = self._read_settings()

    @staticmethod
    def _read_settings() -> dict[str, Any]:
        return settings.read(but=_PUT_BACK_ELSEWHERE)

    def note_new_settings(self) -> None:
        """Add the settings of the libraries that have been imported since the last look."""
        new = settings.read(but=_PUT_BACK_ELSEWHERE | self._settings.keys())
        for name, (module, value) in new.items():
            self._settings[name] = module, settings.first_values.get(name, value)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Keep the virtual subclasses that a library's import registers."""
        token = abc.get_cache_token()
        before = _registries() if token != self._token else dict(self._registries)
        try:
            yield
        finally:
            if abc.get_cache_token() != token:
                for key, (cls, now) in _registries().items():
                    _, had = before.get(key, (cls, []))
                    _, saved = self._registries.get(key, (cls, []))
                    new = [each for each in now if id(each) not in map(id, had)]
                    if not ownership.is_users_code(cls):
                        self._registries[key] = cls, sorted([*saved, *new], key=id)

    def has_other_environment(self) -> bool:
        """Whether the user's code has set or removed a variable in this worker."""
        return self._is_assigned_by_user

    def watch(self, on_assignment: Callable[[str, set[str]], object]) -> None:
        """Note each variable that is set or removed, as `os.environ` does not show `os.putenv`.

        `on_assignment` is called for those that the user's code sets, with the names that this code
        uses.
        """
        self._is_assigned_by_user = False

        def note(stock: Stock, name: Any, *value: object) -> None:
            stock(name, *value)
            self._assigned.add(os.fsdecode(name))
            callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            caller = next((f for f in callers if f.f_globals.get("__name__") not in _SETTERS), None)
            if caller and ownership.is_users_frame(caller):
                self._is_assigned_by_user = True
                on_assignment(os.fsdecode(name), set(caller.f_code.co_names))

        patcher.wrap("os", "putenv", note)
        patcher.wrap("os", "unsetenv", note)

    def silence(self) -> None:
        """Stop whatever could run the last worker's code."""
        sys.settrace(None)
        sys.setprofile(None)
        sys.set_asyncgen_hooks(None, None)
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
        signal.set_wakeup_fd(-1)
        if sys.platform != "win32":
            for timer in signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF:
                signal.setitimer(timer, 0)
            faulthandler.unregister(signal.SIGURG)
        for number, handler in self._handlers.items():
            is_changed = signal.getsignal(number) is not handler
            if handler is not None and (is_changed or getattr(number, "name", "") in _SET_FROM_C):
                signal.signal(number, handler)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def restore_thread_counts(self) -> None:
        """Put back libraries' numbers of threads.

        Call it before the snapshots are restored, since mpnb takes a note of each call.
        """
        for read, write, count in self._threads:
            if read() != count:
                write(count)

    def restore(self) -> None:
        """Put back the working folder, the variables, the registries and the settings.

        Call it after the snapshots and the libraries are restored, since it calls their functions.
        """
        template.leave_folder()
        for name in list(self._assigned):
            if name in self._variables:
                os.environ[name] = self._variables[name]
            else:
                os.environ.pop(name, None)
                os.unsetenv(name)
        self._assigned.clear()
        if abc.get_cache_token() != self._token:
            self._restore_registries()
        warnings._filters_mutated()  # type: ignore[attr-defined]
        if _fixed() != self._fixed:
            raise Irreversible("the process's priority, user, streams or tracing was changed")
        self._restore_settings()

    def _restore_registries(self) -> None:
        for cls, before in self._registries.values():
            abc._reset_caches(cls)  # type: ignore[attr-defined]
            if list(map(id, _registered(cls))) != list(map(id, before)):
                abc._reset_registry(cls)  # type: ignore[attr-defined]
                for subclass in before:
                    abc.ABCMeta.register(cls, subclass)
        self._token = abc.get_cache_token()

    def _changed_settings(self) -> dict[str, object]:
        now = self._read_settings()
        return {
            name: now[name][1]
            for name, (_, value) in self._settings.items()
            if settings.differs(now[name][1], value)
        }

    def _restore_settings(self) -> None:
        changed = self._changed_settings()
        for name, value in changed.items():
            settings.change(name, value, self._settings[name][1])
        if changed and (left := self._changed_settings()):
            raise Irreversible(f"the {next(iter(left))} cannot be put back")
