"""Puts off importing the parts of mpnb that only workers need, until a notebook needs them.

mpnb stands at the top of notebooks that never start a worker. So `%load_ext` imports only what has
to watch from the start: cells, imports, seeds and the like. The rest is *deferred*, and `load`
brings in all of it at once. Every way in calls `load`: a patched function, a magic, a public name,
and a cell that looks set to start workers. Workers, scripts and the command line call it first of
all, so in them nothing is put off.

A deferred module may be imported at any time, and on any thread. So it must not read, at its top,
anything that a notebook may well have changed: the environment, or what `serialize.stock` keeps.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable

from mpnb.base import threads
from mpnb.base.collector import gc_paused
from mpnb.base.patching import Stock, failing_alone

_PATIENCE = 60  # Seconds. The loader might be waiting for an import that its caller is in.

_lock = threading.RLock()  # Held while the actions run.
_waiting: collections.deque[tuple[str, Callable[[], object]]] = collections.deque()
_is_loaded = False  # Modules stay imported, so this is kept across unloading.
_loading_thread: int | None = None


def is_loaded() -> bool:
    return _is_loaded


def _run_waiting() -> None:
    global _is_loaded, _loading_thread
    with _lock:
        _loading_thread = threading.get_ident()
        try:
            while _waiting:
                feature, action = _waiting.popleft()
                with failing_alone(feature):
                    action()
            _is_loaded = True
        finally:
            _loading_thread = None


def load() -> None:
    """Run the actions that wait for the first use, and return when they are done.

    They run on a thread of their own. The caller may be deep in a recursion, or be cut short by an
    interrupt or a signal's handler, and that must not leave mpnb half loaded.
    """
    if (_is_loaded and not _waiting) or _loading_thread == threading.get_ident():
        return
    if not (_waiting or _loading_thread):
        _run_waiting()
        return
    # The context tells the kernel which cell is running. At exit, no thread can be started.
    work = functools.partial(contextvars.copy_context().run, _run_waiting)
    with gc_paused():
        threads.start("loader", work, lambda _: _run_waiting()).join(_PATIENCE)


def when_loaded(feature: str, action: Callable[[], object]) -> None:
    """Run an action at the first use, or now if that has been. `feature` names it if it fails."""
    if _is_loaded:
        action()
    else:
        _waiting.append((feature, action))


def forget() -> None:
    """Drop the actions that are waiting, as mpnb is unloaded."""
    _waiting.clear()


def replacement(name: str) -> Callable[..., object]:
    """Return what `patcher.wrap` needs to send calls to a deferred "module:function".

    If that cannot be imported, the calls go to the original function.
    """
    found: list[Callable[..., object]] = []
    module, _, function = name.partition(":")
    when_loaded(name, lambda: found.append(getattr(importlib.import_module(module), function)))

    def call(stock: Stock, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if not (found and _is_loaded):  # Another thread may be halfway through.
            load()
        return found[0](stock, *args, **kwargs) if found else stock(*args, **kwargs)

    return found[0] if found else call


# A child that was forked halfway through would wait for ever on the loader's import locks.
if sys.platform != "win32":
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
