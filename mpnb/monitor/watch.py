"""Watches for problems that take time to show: stalls, too many threads and growing memory."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from dataclasses import dataclass, field

from mpnb.base import journal, threads
from mpnb.base.errors import size_text
from mpnb.base.options import options
from mpnb.channel.slot import BUSY, STARTING
from mpnb.fallback import tasks
from mpnb.monitor.gauges import gauge
from mpnb.pools.in_kernel.scheduler import schedulers
from mpnb.system import machine
from mpnb.workers import crash
from mpnb.workers.environment import THREADS_FIX
from mpnb.workers.in_kernel.worker import Worker, living

_INTERVAL = 0.5
_CPU_NOISE = 0.02  # A share of one core. Idle threads use a little.
# Memory is read at least this many seconds apart. It is reported if it grows at each of so many
# steps, and by so many bytes in all.
_MEMORY_INTERVAL, _MEMORY_STEPS, _MEMORY_GROWTH = 3.0, 6, 256 << 20


@dataclass
class _Seen:
    """What earlier rounds saw of one worker."""

    mark: object = None  # The fields of its slot that change when it makes progress.
    since: float = 0.0  # When the present quiet spell began,
    cpu: float = 0.0  # and its CPU seconds near then. Negative until they have been read.
    threads: dict[int, float] = field(default_factory=dict)  # CPU seconds, by thread.
    memory: list[tuple[float, int, int]] = field(default_factory=list)  # Time, tasks done, bytes.


def _can_hand_over(worker: Worker) -> bool:
    """Whether the single-process switch could finish this worker's work in the kernel."""
    for scheduler in list(schedulers):
        if worker in scheduler.workers:
            return not tasks.obstacle(scheduler)
    return bool(worker.can_hand_over())


def _stall_fix(worker: Worker) -> str:
    # A magic cannot run while the cell that reads this is waiting.
    ways = [
        "see where it waits with Stacks in the dashboard, or %mpnb stacks once the cell is free"
    ]
    if worker.group and worker.group.is_background_cell:
        return f"{ways[0]}; its Stop button there ends this cell alone"
    if worker.kind in ("pool", "executor"):
        ways.append("fail that item alone in the dashboard, or next time set Mpnb.task_timeout")
    if _can_hand_over(worker):
        ways.append("the Single process switch finishes the work in the kernel")
    else:
        ways.append("Stop in the dashboard, or Interrupt and then %mpnb stop, ends the workers")
    return "; ".join(ways)


def _stall_text(stalled: list[Worker]) -> str:
    """Describe the first of a group's stalled workers, and name the others' inputs."""
    first, *others = stalled
    text = (
        f"{first.name} has made no progress and used no CPU "
        f"for {options.stall_after:g} s or more, in {first.input or first.task}."
    )
    if inputs := [str(worker.input or worker.task) for worker in others]:
        more = f" and {len(inputs) - 3} more" if len(inputs) > 3 else ""
        text += f" So have those in {', '.join(inputs[:3])}{more}."
    return f"{text}\n{crash.users_frame(first.stack())}".strip()


def _report_stall(worker: Worker) -> None:
    journal.finding(
        "stalled",
        _stall_text([worker]),
        _stall_fix(worker),
        about=(worker.title, worker.job),
        subject=("stalled", worker.title),
        origin=worker.origin,
    )


class Watch:
    """Checks every worker in rounds, in a thread that runs only while there are workers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = False
        self._seen: weakref.WeakKeyDictionary[Worker, _Seen] = weakref.WeakKeyDictionary()
        self._crowded_rounds = 0  # How many in a row had too many active threads.
        # By the title of its group: the ids of the workers that each stall's finding names.
        self._stalled: dict[str, list[int]] = {}

    def on_start(self, _worker: Worker) -> None:
        with self._lock:
            if not self._running:
                self._running = True
                threads.start("watch", self._run, self._fail)

    def _fail(self, error: RuntimeError) -> None:
        self._running = False  # The next worker starts it again.
        threads.report(error)

    def _run(self) -> None:
        while True:
            began = time.monotonic()
            time.sleep(min(_INTERVAL * max(1, len(living) / 16), options.stall_after / 4))
            self._end_stalls()
            with self._lock:
                if not living:
                    self._running = False
                    return
            workers = [
                w for w in list(living.values()) if w.kind != "helper" and w.slot.state != STARTING
            ]
            for worker in workers:
                seen = self._seen.setdefault(worker, _Seen())
                self._check_stall(worker, seen)
                if worker.kind in ("pool", "executor", "loader"):
                    self._check_memory(worker, seen)
            self._check_threads(
                [w for w in workers if w.slot.state == BUSY], time.monotonic() - began
            )

    def _check_stall(self, worker: Worker, seen: _Seen) -> None:
        """Report a busy worker that has made no progress and used no CPU for `stall_after`."""
        slot, now, readings = worker.slot, time.monotonic(), gauge(worker)
        mark = slot.state, slot.done, slot.since, slot.item, slot.sample
        if mark != seen.mark or slot.state != BUSY or slot.paused:
            seen.mark, seen.since, seen.cpu = mark, now, -1.0
            readings.is_stalled = False
        elif seen.cpu < 0:
            seen.cpu = readings.cpu_seconds(with_children=True)
        elif (quiet := now - seen.since) >= options.stall_after:
            cpu = readings.cpu_seconds(with_children=True)
            readings.is_stalled = abs(cpu - seen.cpu) <= _CPU_NOISE * quiet
            seen.since, seen.cpu = now, cpu
            if readings.is_stalled:
                self._stalled.setdefault(worker.title, [worker.id])
                _report_stall(worker)

    def _end_stalls(self) -> None:
        """Make each group's finding name those that are stalled now, or resolve it."""
        for title, named in list(self._stalled.items()):
            stalled = [w for w in list(living.values()) if w.title == title and gauge(w).is_stalled]
            if not stalled:
                journal.resolve(("stalled", title))
                del self._stalled[title]
            elif (ids := [worker.id for worker in stalled]) != named:
                self._stalled[title] = ids
                journal.reword(("stalled", title), _stall_text(stalled))

    def _check_memory(self, worker: Worker, seen: _Seen) -> None:
        """Report a worker whose memory grows steadily as it finishes tasks."""
        now, done, readings = time.monotonic(), worker.slot.done, seen.memory
        if readings and (now - readings[-1][0] < _MEMORY_INTERVAL or done == readings[-1][1]):
            return
        readings[:] = *readings[-_MEMORY_STEPS:], (now, done, gauge(worker).read_memory())
        steps = [after[2] - before[2] for before, after in itertools.pairwise(readings)]
        if (
            len(steps) == _MEMORY_STEPS
            and sum(steps) > _MEMORY_GROWTH
            and min(steps) > sum(steps) / 20
        ):
            text = (
                f"{worker.name} has grown by {size_text(sum(steps))} "
                f"over its last {done - readings[0][1]} tasks."
            )
            fix = "look for a global list or cache that tasks add to, or set maxtasksperchild"
            journal.finding("memory_growing", text, fix, about=worker.title)

    def _check_threads(self, busy: list[Worker], seconds: float) -> None:
        """Report more than two active threads for each core, if that lasts two rounds."""
        active, cores = 0, machine.cores()
        for worker in busy:
            seen, now = self._seen[worker], gauge(worker).thread_seconds()
            active += sum(
                used - seen.threads.get(thread, used) > 0.03 * seconds
                for thread, used in now.items()
            )
            seen.threads = now
        self._crowded_rounds = self._crowded_rounds + 1 if active > 2 * cores else 0
        if self._crowded_rounds == 2:
            text = f"{active} threads in {len(busy)} workers are competing for {cores} cores."
            journal.finding("oversubscribed", text, THREADS_FIX, about=busy[0].title)


watch = Watch()
