"""Puts off importing the parts of mpnb that only workers need, until a notebook needs them.

mpnb stands at the top of notebooks that never start a worker. So `%load_ext` imports only what has
to watch from the start: cells, imports, seeds and the like. The rest is *deferred*, and `load`
brings in all of it at once. Every way in calls `load`: a patched function, a magic, a public name,
and a cell that looks set to start workers. Workers, scripts and the command line call it first of
all, so in them nothing is put off.

A deferred module may be imported at any time, and on any thread. So it must not read, at its top,
anything that the notebook can change, such as the environment.
"""

from __future__ import annotations

import collections
import importlib
import os
import sys
import threading
from collections.abc import Callable

from mpnb.base.collector import gc_paused
from mpnb.base.patching import Stock, failing_alone

_lock = threading.RLock()
_waiting: collections.deque[tuple[str, Callable[[], object]]] = collections.deque()
_is_loaded = False  # Modules stay imported, so this is kept across unloading.


def is_loaded() -> bool:
    return _is_loaded


def load() -> None:
    """Run the actions that wait for the first use, if there are any."""
    global _is_loaded
    if _is_loaded and not _waiting:
        return
    with _lock, gc_paused():
        while _waiting:
            feature, action = _waiting.popleft()
            try:
                with failing_alone(feature):
                    action()
            except KeyboardInterrupt:
                _waiting.appendleft((feature, action))
                raise
        _is_loaded = True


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


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
