"""Which spare to lend to a worker, and how many to keep, going by what recent workers needed."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpnb.base.options import options
from mpnb.namespace.cells import Cell, record
from mpnb.start.in_kernel.spares import Spare
from mpnb.start.slow_starts import Cause
from mpnb.system import machine
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import living

DUE_BACK = 5.0  # Seconds. A spare that is out for longer, and beyond its cell's end, is replaced.

Device = str | None  # One of `worker_devices`.


class _Loan(NamedTuple):
    """In which cell, and when, a spare was lent."""

    cell: Cell | None
    since: float


def _devices_for(group_sizes: Iterable[int]) -> list[Device]:
    """List the device of each spare that groups of these sizes need."""
    devices: Sequence[Device] = options.worker_devices or [None]
    wanted = max(*group_sizes, 2, len(devices))
    limit = max(8, machine.cores())
    count = min(wanted, limit)
    return list(itertools.islice(itertools.cycle(devices), count))


def candidates(ready: list[Spare], group: Group, device: Device, *, is_last: bool) -> list[Spare]:
    """List the spares that may serve a worker of this group, best first.

    A used one is best, since it has had the most time to import, and it leaves the new ones for
    workers that need those. One that is still importing will be done sooner than a cold start.
    """
    initializers = group.initializers
    is_bare = not (group.needs_libraries or is_last)
    fit = [
        spare
        for spare in reversed(ready)
        if (spare.device, spare.is_bare) == (device, is_bare)
        if spare.initializers in (None, initializers) and not (is_last and spare.workers_begun)
    ]
    return sorted(fit, key=lambda s: (s.initializers is None, not s.workers_begun, not s.is_ready))


class Loans:
    """Tracks the spares that are out as workers and may come back, and recent demand for more."""

    def __init__(self) -> None:
        self.out: dict[Spare, _Loan] = {}
        self.obstacle: Cause | None = None  # Why the latest one to be lost did not come back.
        self._last_came_back = True
        self._group_sizes = collections.deque([2], maxlen=16)  # At each recent request.
        self._new_group_sizes = collections.deque([0], maxlen=16)  # Of those that need new spares.
        self._counts_out = collections.deque([0], maxlen=64)  # At each recent loan.

    def note_request(self, group_size: int, *, is_last: bool) -> None:
        self._group_sizes.append(group_size)
        self._new_group_sizes.append(group_size if is_last else 0)

    def note_loan(self, spare: Spare) -> None:
        self.out[spare] = _Loan(record.current(), time.monotonic())
        self._counts_out.append(len(self.out))

    def note_end(self, spare: Spare) -> None:
        self.out.pop(spare, None)
        if not spare.is_bare:
            self._last_came_back = not spare.is_spent
            self.obstacle = spare.obstacle or self.obstacle

    def write_off_overdue(self) -> bool:
        """Stop expecting spares whose pool or loader is kept. Returns whether there were any."""
        now, before = time.monotonic(), len(self.out)
        for spare, (cell, since) in list(self.out.items()):
            if spare.is_spent or (now - since > DUE_BACK and cell not in record.running):
                del self.out[spare]
        return len(self.out) < before

    def is_one_coming_back(self) -> bool:
        """Whether the worker in some spare is ending, so that the spare has only to be reset."""
        workers = filter(None, (living.get(spare.pid) for spare in self.out if spare.is_ready))
        return any(worker.ended_by or worker.slot.finished for worker in workers)

    def devices_wanted(self) -> list[Device]:
        return _devices_for(self._group_sizes)

    def lacking(self, ready: list[Spare]) -> list[Device]:
        """List the device of each spare that must be added to those that are `ready`.

        Spares that are out count as present, unless the last one failed to come back.
        """
        expected = [*ready, *(self.out if self._last_came_back else ())]
        present = collections.Counter(spare.device for spare in expected if not spare.is_bare)
        lacking = collections.Counter(self.devices_wanted()) - present
        if any(self._new_group_sizes):
            unused = collections.Counter(spare.device for spare in ready if not spare.workers_begun)
            lacking |= collections.Counter(_devices_for(self._new_group_sizes)) - unused
        return list(lacking.elements())

    def surplus(self, ready: list[Spare]) -> list[Spare]:
        """List the oldest used spares, which are to be dismissed.

        Enough are kept for two sets of workers that take turns, or as many as have been out at
        once.
        """
        used = [spare for spare in ready if spare.workers_begun and not spare.is_bare]
        to_keep = max(2 * len(self.devices_wanted()), *self._counts_out)
        return used[:-to_keep]
