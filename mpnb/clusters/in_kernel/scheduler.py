"""A pool's scheduler and dispatchers, where its workers are on a cluster.

Three things differ from a local pool. A dispatcher starts a worker only while some machine has a
place for it, and after a loss moves to another. It takes tasks only during a turn. And the tasks of
a worker that is lost with its machine go back to the queue, where a local one's would fail.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from mpnb.base.errors import WorkerCrash
from mpnb.channel.slot import STARTING
from mpnb.clusters.in_kernel import checks
from mpnb.clusters.in_kernel.machine import Machine, MachineLost
from mpnb.clusters.in_kernel.process import RemoteProcess
from mpnb.clusters.in_kernel.shipping import Shipper
from mpnb.clusters.in_kernel.worker import LOST, RemotePopen, RemoteWorker
from mpnb.namespace.cells import record
from mpnb.pools import protocol
from mpnb.pools.in_kernel import settling
from mpnb.pools.in_kernel.dispatcher import Dispatcher
from mpnb.pools.in_kernel.jobs import Task
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.pools.in_kernel.task_queue import TERMINATED
from mpnb.pools.protocol import Initializer
from mpnb.state import surroundings
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker

_MOST_LOSSES = 3  # A task that has been running on this many machines as they died is not retried.
_SLOW = 0.25  # Seconds that a task may run before those behind it are taken back.
_SHORTEST_BATCH, _ROUND_TRIPS_PER_BATCH = 0.05, 10


class Cluster(Protocol):
    """What a scheduler uses of its `OpenCluster`."""

    shipper: Shipper

    @property
    def threads(self) -> int: ...

    def ready_machines(self) -> list[Machine]: ...

    def check_open(self) -> None: ...

    def require(self, packages: set[str]) -> None: ...


class ClusterDispatcher(Dispatcher):
    """One place in a pool on a cluster."""

    queue: ClusterScheduler
    _starts_in_own_thread = True  # A start takes a round trip, and there may be hundreds.
    place: tuple[Machine, int] | None = None  # Its machine, and its number among the pool's there.
    next_place: tuple[Machine, int] | None = None  # Where it is moving to.
    remote: RemoteProcess | None = None
    _patience = 3.0  # Seconds of waiting for a turn before it moves. They double with each move.

    @property
    def has_ready_worker(self) -> bool:
        worker = self.worker
        return worker is not None and worker.slot.state != STARTING

    def _claim_place(self) -> bool:
        self.place = self.place or self.queue.free_place()
        return self.place is not None

    def start_worker(self) -> None:
        assert self.place
        machine, _ = self.place
        remote = RemoteProcess(machine, self.queue.cluster.shipper, self.queue.group.origin)
        remote.on_turn = self._wake
        self.remote, self._batch_size = remote, 1
        self._batch_seconds = max(_SHORTEST_BATCH, _ROUND_TRIPS_PER_BATCH * machine.round_trip)
        try:
            super().start_worker()
        except BaseException:
            self._leave_place()
            raise

    def _could_not_start(self, error: Exception) -> None:
        if not isinstance(error, MachineLost):
            super()._could_not_start(error)

    def _leave_place(self) -> None:
        with self.queue.changed:
            if self.remote:
                self.remote.turns.end()
            self.place, self.next_place, self.remote = self.next_place, None, None
            self.queue.changed.notify_all()

    def move_if_kept_waiting(self) -> None:
        """Leave a machine that is busy with Dask's other work, if the pool has a place elsewhere.

        Call with `changed` held.
        """
        remote, worker = self.remote, self.worker
        if not (remote and worker and remote.turns.seconds_waited > self._patience):
            return
        if not self.next_place and (place := self.queue.free_place(but=remote.machine)):
            self.next_place, self._patience = place, 2 * self._patience
            worker.end("hand-over")

    def _use_worker(self) -> bool:
        try:
            return super()._use_worker()
        finally:
            self._leave_place()

    def _fill_batch(self) -> bool:
        assert self.remote
        return bool(self.queue.waiting) and self.remote.turns.claim() and super()._fill_batch()

    def _read_header(self, data: bytes) -> protocol.ResultHeader:
        """Read a header, and put its times on the kernel's clock."""
        assert self.remote
        header, ahead = super()._read_header(data), self.remote.machine.clock_ahead
        names = "began", "last_began", "ended"
        times: Any = {name: getattr(header.finished, name) - ahead for name in names}
        return header._replace(finished=header.finished._replace(**times))

    def give_back_if_slow(self) -> bool:
        """Ask that the tasks behind a slow one be dropped, and queue them again once they are."""
        remote, batch = self.remote, self.batch.copy()
        if not (remote and batch) or self.queue.waiting:
            return False
        slot = remote.slot
        if remote.revoked_there == self._batch_number:
            return self._give_back(max(slot.taken, batch[0].number))
        is_slow = slot.taken >= batch[0].number and 0 < slot.since < time.time() - _SLOW
        if is_slow and slot.revoked != self._batch_number:
            slot.revoked = self._batch_number
            remote.signal("revoke")
        return False

    def _after_exit(self, worker: Worker) -> None:
        if worker.ended_by != LOST:
            super()._after_exit(worker)
            return
        assert isinstance(worker, RemoteWorker)
        self._item_failure = None
        if self.batch and not self.queue.is_terminated:
            self._pop_first(self._fail_if_to_blame(self.batch[0], worker))
        self._return_batch()

    def _fail_if_to_blame(self, task: Task, worker: RemoteWorker) -> bool:
        """Fail a task that keeps being lost, as it may be what ends the machines."""
        task.losses += 1
        if task.losses < _MOST_LOSSES or task.job.is_over:
            return False
        running = self.running()
        text = running.input if running else None
        error = WorkerCrash(
            f"{text or task.job.name} was running on {task.losses} machines as they were lost, so "
            f"it is not tried again. The last was {worker.host} ({worker.remote.machine.address})."
        )
        settling.chunk_lost(task, error, None, text)
        self.queue.deliver(task.job.crashed, task.index, error)
        return True


class ClusterScheduler(Scheduler):
    """The scheduler of a pool that was made inside `mpnb.cluster`."""

    dispatchers: list[ClusterDispatcher]  # type: ignore[assignment]

    def __init__(
        self,
        cluster: Cluster,
        group: Group,
        make_process: Callable[..., BaseProcess],
        initializer: Initializer,
        tasks_per_worker: int | None,
    ) -> None:
        group.is_remote, group.forked = True, False
        if group.is_unlimited:
            group.size = max(cluster.threads, 1)
        super().__init__(group, make_process, initializer, tasks_per_worker)
        self.cluster = cluster
        self._notebooks_variables = surroundings.set_by_notebook()
        self._wanted = 0  # The most workers that have been asked for, with or without a place.
        self._checked: object = None  # What had been packed when the packages were last checked.

    def start_workers(self, count: int) -> None:
        """Make dispatchers, as far as the cluster has places. Each then starts its own worker."""
        __tracebackhide__ = True
        record.note_workers_started()
        self._shared_initializer()
        if self.group.first_snapshot is None:
            self._check_packages()
            with self.group.sender.lock:
                self.group.first_snapshot = self.group.sender.snapshot
        self._wanted = max(self._wanted, count)
        self._add_dispatchers()

    def _add_dispatchers(self) -> None:
        most = min(self._wanted, self.group.size, self.cluster.threads)
        with self._starting:
            while len(self.dispatchers) < most:
                start = functools.partial(self._start_process, len(self.dispatchers))
                dispatcher = ClusterDispatcher(self, self.dispatchers, start, self._release)  # type: ignore[arg-type]
                self.dispatchers.append(dispatcher)
                dispatcher.thread.start()

    def _start_process(self, index: int) -> BaseProcess:
        dispatcher, process = self.dispatchers[index], self._new_process()
        assert dispatcher.place and dispatcher.remote
        vars(process)["_Popen"] = functools.partial(
            RemotePopen,
            group=self.group,
            index=dispatcher.place[1],
            variables=self._notebooks_variables | self.variables,
            remote=dispatcher.remote,
        )
        process.start()
        self.on_process(index, process)
        return process

    def free_place(self, but: Machine | None = None) -> tuple[Machine, int] | None:
        """Choose a place for a worker, on the machine that has the most room."""
        taken = {place for d in self.dispatchers for place in (d.place, d.next_place)}
        best, least = None, (2.0, 0.0)
        for machine in self.cluster.ready_machines():
            free = [n for n in range(machine.thread_count) if (machine, n) not in taken]
            load = 1 - len(free) / machine.thread_count, len(machine.processes)
            if free and load < least and machine is not but:
                best, least = (machine, free[0]), load
        return best

    def machines_changed(self) -> None:
        """Use the places of machines that have joined."""
        if self.group.is_unlimited and self.cluster.threads > self.group.size:
            is_full = self._wanted >= self.group.size
            self.group.size = self.cluster.threads
            self._wanted = self.group.size if is_full else self._wanted
        if self.group.first_snapshot and not (self.is_terminated or self._is_winding_up):
            self._add_dispatchers()
        with self.changed:
            self.changed.notify_all()

    @property
    def _is_winding_up(self) -> bool:
        return any(dispatcher.finished.is_set() for dispatcher in self.dispatchers)

    @property
    def backlog(self) -> int:
        """How many tasks wait that more machines would help with."""
        can_grow = self.group.is_unlimited or self.cluster.threads < self.group.size
        return len(self.waiting) if can_grow else 0

    def review_turns(self) -> None:
        """End the turns of idle workers, and move those that wait too long for one."""
        with self.changed:
            for dispatcher in self.dispatchers:
                if not (remote := dispatcher.remote) or dispatcher.batch:
                    continue
                if remote.turns.end_if_unused() and self.waiting:
                    self.changed.notify_all()
                if self.waiting:
                    dispatcher.move_if_kept_waiting()

    def terminate_soon(self) -> None:
        """Mark the pool and its workers as terminated, for the agents to end them all at once."""
        with self.changed:
            self.state = TERMINATED
            self.changed.notify_all()
        for worker in self.workers:
            worker.end("terminate")

    def check_open(self) -> None:
        __tracebackhide__ = True
        self.cluster.check_open()

    def put(self, tasks: list[Task]) -> None:
        __tracebackhide__ = True
        if tasks and not tasks[0].job.in_kernel:
            self._check_packages()
        super().put(tasks)

    def _check_packages(self) -> None:
        __tracebackhide__ = True
        sender = self.group.sender
        with sender.lock:
            packed = id(sender.snapshot), len(sender.bindings), frozenset(sender.tasks_packages)
            if packed != self._checked:
                self.cluster.require(checks.needed_packages(sender))
                self._checked = packed
