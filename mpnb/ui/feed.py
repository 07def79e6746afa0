"""Pushes snapshots to a widget whose host has no control channel, such as VS Code or Colab.

Such a view cannot ask while a cell runs, but a thread can still send to it. Nor can it say that it
was closed, so it holds a lease that it must renew. The lease runs down only while the kernel is
free to hear a renewal.
"""

import threading
from collections.abc import Callable

from mpnb.base import threads

_INTERVAL = 0.5
# The length of a lease, in intervals. A view renews every four seconds.
_LEASE = 12

Schedule = Callable[[Callable[[], None]], object]

_lock = threading.RLock()
# By the widget's key. `stop` removes one, and unloading the extension removes them all.
_feeds: dict[str, "_Feed"] = {}


class _Feed:
    """Pushes to one widget, from a thread of its own, until its lease runs out."""

    def __init__(self, widget: str, push: Callable[[], None], when_free: Schedule) -> None:
        self.lease = _LEASE
        self.stopped = threading.Event()
        self._widget = widget
        self._push = push
        self._when_free = when_free
        self._waiting = False

    def run(self) -> None:
        while not self.stopped.wait(_INTERVAL):
            self._push()
            if not self._waiting:
                self._waiting = True
                self._when_free(self._run_down)

    def fail(self, error: RuntimeError) -> None:
        stop(self._widget)  # The view's next renewal starts another.
        threads.report(error)

    def _run_down(self) -> None:
        self._waiting = False
        self.lease -= 1
        if self.lease <= 0 and not self.stopped.is_set():
            stop(self._widget)


def renew(widget: str, push: Callable[[], None], when_free: Schedule) -> None:
    """Start or renew a widget's lease, during which `push` is called at each interval.

    `when_free` must run a function once no cell is running.
    """
    with _lock:
        if widget in _feeds:
            _feeds[widget].lease = _LEASE
        else:
            _feeds[widget] = _Feed(widget, push, when_free)
            threads.start("dashboard", _feeds[widget].run, _feeds[widget].fail)


def stop(widget: str) -> None:
    with _lock:
        if feed := _feeds.pop(widget, None):
            feed.stopped.set()


def stop_all() -> None:
    for widget in list(_feeds):
        stop(widget)
