"""Keeps track of a cluster's machines while a block is open, and of the pools that use them.

An open block has two threads, and each machine two more (see `machine`):

    "mpnb cluster"          asks Dask which workers it has. On a dead network it blocks for long.
    "mpnb cluster pulse"    waits for no answer. It gives up on a silent machine or scheduler, and
                            has each pool review its workers' turns.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import dask
from dask.utils import parse_timedelta
from distributed import Client

from mpnb.base import journal, log, threads
from mpnb.base.errors import WorkerCrash, message
from mpnb.clusters.in_kernel import checks
from mpnb.clusters.in_kernel.backlog import Backlog
from mpnb.clusters.in_kernel.machine import Machine, MachineLost
from mpnb.clusters.in_kernel.scheduler import ClusterScheduler
from mpnb.clusters.in_kernel.shipping import Shipper
from mpnb.pools.protocol import Initializer
from mpnb.waits import waiting
from mpnb.workers.group import Group

_PULSE = 0.1  # Seconds between two rounds of the pulse thread.
_ASK_EVERY = 0.5  # Seconds between two lists of Dask's workers.
_RETRY_AFTER = 3.0  # Seconds before a lost machine that Dask still lists is tried again.
_SETTLING = 1.0  # Seconds that a new block waits for its agents, so that workers spread evenly.
_EXIT_PATIENCE = 5.0  # Seconds that idle workers have for their exit handlers.


class OpenCluster:
    """One `mpnb.cluster` block, from its start to its end."""

    def __init__(self, client: Client, *, closes_client: bool) -> None:
        self._client, self._closes_client = client, closes_client
        self._address = client.scheduler.address
        self.shipper = Shipper(self._leave_out)
        self._machines: dict[str, Machine] = {}  # By address. It is replaced, and never changed.
        self._left_out: set[str] = set()  # The addresses of those that cannot do the work.
        self._schedulers: weakref.WeakSet[ClusterScheduler] = weakref.WeakSet()
        self._needed: set[str] = set()  # The packages that the work has needed so far.
        self._failure: str | None = None
        self._closed = threading.Event()
        self._rounds_unanswered = 0
        # Dask's own limit on a silent connection.
        self._patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")) / _PULSE
        self._backlog = Backlog(client)
        self._lost_at: dict[str, float] = {}  # By address.
        self._has_had_pool = False
        self._lock = threading.RLock()
        self._admitting = threading.Lock()  # So that every ready machine has all that is needed.

    def open(self) -> None:
        """Check the machines that are there now, connect to them, and start the threads."""
        __tracebackhide__ = True
        listed = self._client.nthreads()
        checks.check_installations(self._client, list(listed))
        self._update(listed, are_checked=True)
        threads.start("cluster", self._follow_members, self._fail_for)
        threads.start("cluster pulse", self._keep_pulse, self._fail_for)
        if not listed:
            journal.say("The cluster has no workers yet, so work will wait for the first.")

        def have_settled(seconds: float) -> bool:
            time.sleep(min(seconds, 0.005))
            return len(self.ready_machines()) == len(self._machines)

        waiting.wait_in_slices(have_settled, _SETTLING)

    # For pools.

    @property
    def threads(self) -> int:
        return sum(machine.thread_count for machine in self._machines.values())

    def ready_machines(self) -> list[Machine]:
        return [machine for machine in self._machines.values() if machine.is_ready]

    def check_open(self) -> None:
        __tracebackhide__ = True
        if self._failure:
            raise WorkerCrash(self._failure)
        if self._closed.is_set():
            headline = "This pool was made in a block of mpnb.cluster, and that block has ended."
            raise RuntimeError(message(headline, to_fix_it="make a new pool, in a new block"))

    def scheduler(
        self,
        group: Group,
        make_process: Callable[..., BaseProcess],
        initializer: Initializer,
        tasks_per_worker: int | None,
    ) -> ClusterScheduler:
        __tracebackhide__ = True
        with self._lock:
            self.check_open()
            made = ClusterScheduler(self, group, make_process, initializer, tasks_per_worker)
            self._schedulers.add(made)
            self._has_had_pool = True
        return made

    def require(self, packages: set[str]) -> None:
        """Raise if a machine lacks one of these packages, and warn of other versions."""
        __tracebackhide__ = True
        packages = packages | {"mpnb"}  # So the first pool compares versions, whatever it needs.
        if not packages <= self._needed:
            with self._admitting:
                checks.check_packages(self.ready_machines(), packages)
                self._needed = self._needed | packages
            checks.warn_of_versions(self.ready_machines(), self._needed)

    def _pools(self) -> list[ClusterScheduler]:
        with self._lock:
            return list(self._schedulers)

    # Machines that come and go.

    def _follow_members(self) -> None:
        while not (self._closed.wait(_ASK_EVERY) or self._failure):
            with log.ignoring(Exception, doing="listing Dask's workers"):
                listed = self._client.nthreads()
                self._rounds_unanswered = 0
                self._update(listed)
                with self._lock:
                    if not self._closed.is_set():
                        self._backlog.update(sum(s.backlog for s in self._pools()), self.threads)

    def _update(self, listed: dict[str, int], *, are_checked: bool = False) -> None:
        """Bring the machines into line with Dask's list of addresses and numbers of threads."""
        for address, machine in self._machines.items():
            if address not in listed:
                machine.lose()
        with self._lock:
            if self._closed.is_set():
                return
            kept = {address: m for address, m in self._machines.items() if not m.is_lost}
            now = time.monotonic()
            self._lost_at |= dict.fromkeys(self._machines.keys() - kept.keys(), now)
            self._lost_at = {a: at for a, at in self._lost_at.items() if now < at + _RETRY_AFTER}
            addresses = listed.keys() - kept.keys() - self._left_out - self._lost_at.keys()
            new = {a: Machine(self._client, a, listed[a]) for a in sorted(addresses)}
            self._machines = kept | new
        for machine in new.values():
            attend = functools.partial(self._attend, machine, is_checked=are_checked)
            threads.start("cluster machine", attend, self._fail_for)

    def _attend(self, machine: Machine, *, is_checked: bool) -> None:
        """Connect to a machine, and listen to it for as long as it lasts. This is its thread."""
        try:
            if self._admit(machine, is_checked=is_checked):
                for scheduler in self._pools():
                    scheduler.machines_changed()
                scheduler = None  # type: ignore[assignment]
                machine.listen()
        finally:
            if not self._closed.is_set():  # Or else `close` does, once the agent has cleared up.
                machine.lose()

    def _admit(self, machine: Machine, *, is_checked: bool) -> bool:
        """Connect to a machine and check it. If it is unfit, say so and leave it out for good."""
        try:
            if not is_checked:
                checks.check_installations(self._client, [machine.address])
            machine.connect()
            while not (machine.is_ready or machine.is_lost):
                checks.check_packages([machine], needed := self._needed)
                with self._admitting:
                    machine.is_ready = needed is self._needed and not machine.is_lost
        except MachineLost:
            return False
        except Exception as error:
            if self._client.status == "running" and not (self._closed.is_set() or machine.is_lost):
                self._leave_out(machine, error)
            return False
        if self._needed:
            checks.warn_of_versions([machine], self._needed)
        return machine.is_ready

    def _leave_out(self, machine: Machine, error: Exception) -> None:
        self._left_out.add(machine.address)
        headline, _, fix = str(error).partition("\n  to fix it")
        text = f"{machine.address} is left out of the work. {headline}"
        if self._machines.keys() <= self._left_out:  # Waiting for another would be a hang.
            self._fail(f"No machine of the cluster can do this work. {error}")
        else:
            journal.finding("machine_left_out", text, fix.strip() or "see the log of Dask's worker")

    def _keep_pulse(self) -> None:
        while not (self._closed.wait(_PULSE) or self._failure):
            self._rounds_unanswered += 1
            if self._client.status != "running" or self._rounds_unanswered > self._patience:
                self._fail(f"The connection to Dask's scheduler at {self._address} was lost.")
            for machine in self._machines.values():
                machine.check_pulse(self._patience)
            for scheduler in self._pools():
                scheduler.review_turns()
            scheduler = None  # type: ignore[assignment]

    def _fail_for(self, error: RuntimeError) -> None:
        if not self._closed.is_set():
            self._fail(str(error))

    def _fail(self, text: str) -> None:
        """Fail all work, now and later, because the cluster can do no more."""
        with self._lock:
            self._failure = self._failure or text
        for scheduler in self._pools():
            scheduler.fail(WorkerCrash(text))
        for machine in self._machines.values():
            machine.lose()

    # The end of the block.

    def close(self, *, wait: bool) -> None:
        """End the pools and the agents. With `wait`, their unfinished work is done first."""
        __tracebackhide__ = True
        try:
            if wait:
                self._finish_work()
                if not self._has_had_pool:
                    journal.say("Nothing ran on the cluster: only pools made in its block do.")
        finally:
            with self._lock:
                self._closed.set()
            self._end_everything()

    def _finish_work(self) -> None:
        __tracebackhide__ = True

        def is_idle(seconds: float) -> bool:
            busy = [scheduler for scheduler in self._pools() if scheduler.is_busy]
            is_done = all(scheduler.is_terminated for scheduler in busy)
            time.sleep(0 if is_done else min(seconds, 0.01))
            return is_done

        def have_left(seconds: float) -> bool:
            dispatchers = (d for scheduler in self._pools() for d in scheduler.dispatchers)
            return all(d.finished.wait(seconds) for d in dispatchers if d.has_ready_worker)

        waiting.wait_in_slices(is_idle, None)
        for scheduler in self._pools():
            scheduler.close()
        waiting.wait_in_slices(have_left, _EXIT_PATIENCE)

    def _end_everything(self) -> None:
        error = RuntimeError("The block of mpnb.cluster ended before this work did.")
        for scheduler in self._pools():
            scheduler.abandon(scheduler.jobs(), error, "stopped")
            scheduler.terminate_soon()
        machines, self._machines = list(self._machines.values()), {}
        self._backlog.clear()
        try:
            for wait in [machine.begin_closing() for machine in machines]:
                wait()
        finally:
            for machine in machines:
                machine.lose()
            self.shipper.clear()
            for scheduler in self._pools():
                scheduler.terminate()
            if self._closes_client:
                with contextlib.suppress(OSError):
                    self._client.close()
