"""Gives a background cell its one worker, and hands that worker the cell as early as it can."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import threading
from multiprocessing.process import BaseProcess

from mpnb.pools.in_kernel.dispatcher import Dispatcher
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.pools.protocol import Initializer
from mpnb.system import Channel
from mpnb.system.janitor import janitor
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker

_STARTING_SECONDS = 0.02  # Enough for a ready process. A cold one is not waited for.


class _EagerDispatcher(Dispatcher):
    """Sends the task while the worker is still starting, as there is no other to take it."""

    queue: CellScheduler
    _is_sent = False  # Whether the worker has been sent `batch`.

    def _await_initializer(self, channel: Channel) -> BaseException | None:
        is_ready = self._is_sent = False
        try:
            if self.worker and self._take_batch(self.worker):
                self._send_batch(self.worker, channel)
            failure = super()._await_initializer(channel)
            is_ready = failure is None
            return failure
        finally:
            self.queue.has_started.set()
            if not is_ready:  # The task never began, and fails with the reason for that.
                self._return_batch()

    def _take_batch(self, worker: Worker) -> bool:
        return bool(self.batch) or super()._take_batch(worker)

    def _send_batch(self, worker: Worker, channel: Channel) -> None:
        if not self._is_sent:
            self._is_sent = True
            super()._send_batch(worker, channel)


class CellScheduler(Scheduler):
    """Has one worker for one task. Whatever that worker has started ends with it."""

    dispatcher_class = _EagerDispatcher

    def __init__(self, title: str, method: str) -> None:
        group = Group("executor", 1, method, title)
        process = multiprocessing.get_context(method).Process  # type: ignore[attr-defined]
        super().__init__(group, process, Initializer(None, ()), tasks_per_worker=1)
        self.on_process = self._watch
        self.has_started = threading.Event()
        self._leaders: list[int] = []
        # Or the interpreter's exit would wait for the cell.
        self._at_exit = multiprocessing.util.Finalize(None, self.terminate, exitpriority=15)

    def _shared_initializer(self) -> object:
        """Return the empty initializer, which needs no pickle of its own."""
        _ = self.group.sender  # Making it can be slow, and here it can still be interrupted.
        return self.initializer

    def wait_until_started(self) -> None:
        """Wait briefly for the worker, which needs our threads until it has its task.

        The next cell may hold the GIL for a long time.
        """
        self.has_started.wait(_STARTING_SECONDS)

    def _watch(self, _index: int, process: BaseProcess) -> None:
        if process.pid:
            self._leaders.append(process.pid)
            janitor.watch_descendants(process.pid)

    def _release(self) -> None:
        super()._release()
        self._at_exit.cancel()
        while self._leaders:
            janitor.end_descendants(self._leaders.pop())
