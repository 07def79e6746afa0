"""Watches for what the user's code does that is right only in a new process.

A file named after the pid would be overwritten by the next worker, a peak of memory would be an
earlier worker's, and state in C cannot be put back. Libraries ask for the pid all the time, to
learn whether they have been forked, so only the user's own calls count.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType

from mpnb.base.patching import Observed, patcher
from mpnb.namespace import ownership
from mpnb.start.reuse import rule_out

_FOR_PIDS = (
    "name files and draw seeds from uuid.uuid4() or the task's own input, and not from the pid"
)
# These packages pass on what they learn, so a call from one of them counts as its caller's.
_GO_BETWEENS = "psutil", "ctypes", "memory_profiler"
_OWN_ENTRY = re.compile(r"/proc/(self|thread-self)\b")


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType, name: str) -> bool:
    """Whether any of the names that this code uses contains `name`."""
    return any(name in word for word in (*code.co_names, *code.co_varnames, *code.co_freevars))


def _is_go_between(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _GO_BETWEENS or frame.f_code.co_qualname == "BaseProcess.ident"


def _is_for_user(frame: FrameType, name: str | None = None) -> bool:
    """Whether the call that this frame makes, of the function of that name, is the user's doing."""
    if name and not _mentions(frame.f_code, name):
        return True  # So it was handed the function, as in `pool.apply(os.getpid)`.
    while _is_go_between(frame) and frame.f_back:
        frame = frame.f_back
    return ownership.is_users_frame(frame)


def observe(module: str, name: str, action: Callable[[], object]) -> None:
    """Have each of the user's calls of a built-in function begin with this action."""

    def before_call(*_: object, **__: object) -> None:
        if _is_for_user(sys._getframe(2), name):  # The caller of `Observed.__call__`.
            action()

    if stock := getattr(sys.modules.get(module), name, None):
        observed = Observed(stock, before_call)
        # Pickle finds it by the name of the module that is written in C.
        for owner in {sys.modules[module], sys.modules[stock.__module__]}:
            if getattr(owner, name, None) is stock:
                patcher.set(owner, name, observed)


def _look_up_in_library(library: object, name: str) -> object:
    """Stand in for `CDLL.__getattribute__`, to see the user's code reach for a C function."""
    if _is_for_user(sys._getframe(1)):
        rule_out("your code called C through ctypes")
    return object.__getattribute__(library, name)


def _asked_for_pid() -> None:
    rule_out("your code asked for the pid, which must then be a new one", _FOR_PIDS)


def _asked_for_usage() -> None:
    rule_out("your code asked what its process has used, which must then start from nothing")


def watch() -> None:
    """Rule out reuse on any of these calls by the user's code, until the reset undoes this."""
    observe("os", "getpid", _asked_for_pid)
    observe("threading", "get_native_id", _asked_for_pid)  # On Linux, the main thread's is the pid.
    observe("os", "times", _asked_for_usage)
    observe("resource", "getrusage", _asked_for_usage)
    for clock in "process_time", "process_time_ns", "thread_time", "thread_time_ns":
        observe("time", clock, _asked_for_usage)
    observe("gc", "freeze", lambda: rule_out("your code called gc.freeze"))
    patcher.set(ctypes.CDLL, "__getattribute__", _look_up_in_library)


def check_code(functions: Iterable[FunctionType]) -> None:
    """Rule out reuse if one of these functions has a path under /proc/self as a constant.

    Linux tells a process about itself in those files. To watch every `open` would cost more.
    """
    if os.path.isdir("/proc/self"):
        texts = (c for function in functions for c in function.__code__.co_consts if type(c) is str)
        if any(map(_OWN_ENTRY.search, texts)):
            _asked_for_usage()
