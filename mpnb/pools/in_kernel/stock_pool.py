"""Watches a `Pool` subclass that has queues of its own, and so cannot run on a scheduler.

Such a pool keeps its queues, and with them multiprocessing's threads.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mpnb.base.errors import WorkerCrash
from mpnb.start.in_kernel import popen
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker


def has_own_queues(pool: Any, module: ModuleType) -> bool:
    return type(pool)._setup_queues is not module.Pool._setup_queues


def watch(pool: Any, size: int, fail_jobs: Callable[[Any, BaseException], None]) -> None:
    """Arrange for the pool's jobs to fail if a worker dies. Call before the stock constructor.

    Stock would wait for ever for a dead worker's task.
    """
    factory, reference = pool.Process, weakref.ref(pool)

    def on_end(worker: Worker) -> None:
        error = worker.start_error or (worker.report and WorkerCrash(worker.report))
        if error and (living := reference()):
            fail_jobs(living, error)

    def on_start(worker: Worker, _channel: object) -> None:
        worker.on_end = functools.partial(on_end, worker)
        if worker.ended.is_set():
            on_end(worker)

    def make_process(context: Any, **arguments: object) -> object:
        process = factory(context, **arguments)
        group = Group("process", 1, context.get_start_method())
        group.sharing_cores = size
        popen.enlist(process, group, then=on_start)
        return process

    pool.Process = make_process
