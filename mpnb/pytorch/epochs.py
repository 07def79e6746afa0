"""Makes findings about a loader from what its epochs cost, in the kernel."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field

from mpnb.base import journal
from mpnb.base.errors import size_text
from mpnb.system import machine
from mpnb.workers.in_kernel.worker import Worker

_NOTICEABLE_SECONDS = 0.5
_LONG_WAIT, _LONG_WAIT_SO_FAR, _SLOW_BATCH = 2.0, 20.0, 0.01  # Seconds.
_NOTICEABLE_GROWTH = 8 << 20


@dataclass
class History:
    """What workers have cost and saved, for all the loaders over one class of dataset.

    It is not kept by loader, since a loop often makes a new one for each epoch.
    """

    name: str
    epochs: int = 0
    waited: float = 0.0  # Seconds that the loop waited,
    fetching: float = 0.0  # and that the workers spent loading.
    overhead: float = 0.0  # The part of the wait that having workers caused,
    starting: float = 0.0  # and the part of that which went on starting them.
    memory: list[int] = field(default_factory=list)

    def note_times(self, waited: float, fetching: float, cpu: float, starting: float) -> None:
        """Add an epoch, and report it if the workers cost more than they save.

        `cpu` is the time that went on passing batches and on `starting` workers. A wait beyond that
        is for a free core, and would have been as long without workers.
        """
        self.overhead += min(waited, cpu)
        self.starting += min(waited, starting)
        self.epochs += 1
        self.waited += waited
        self.fetching += fetching
        margin = _NOTICEABLE_SECONDS * (4 if self.epochs == 1 else 1)  # One epoch can be bad luck.
        if self.overhead > 2 * self.fetching + margin:
            text = (
                f"The loop waited {self.waited:.1f} s for workers that spent only "
                f"{self.fetching:.1f} s loading {self.name}."
            )
            fix = "use num_workers=0, or persistent_workers=True and larger batches"
            if self.starting > self.overhead / 2:
                text += f" {self.starting:.1f} s of that went on starting them, not on the dataset."
                fix = "use persistent_workers=True, so that they start only once, or num_workers=0"
            journal.finding("workers_slower_than_none", text, fix, about=self.name)

    def note_memory(self, workers: list[Worker]) -> None:
        """Read the workers' memory, and report steady growth over the last three readings."""
        held = sum(machine.private_memory(worker.pid) for worker in workers)
        self.memory = [*self.memory[-2:], held]
        growth = [after - before for before, after in itertools.pairwise(self.memory)]
        if len(growth) == 2 and min(growth) > _NOTICEABLE_GROWTH and growth[1] > growth[0] / 2:
            text = (
                f"The workers that load {self.name} grow by {size_text(growth[1])} "
                f"each epoch, to {size_text(held)}."
            )
            fix = (
                "look for a list or a cache that the dataset adds to, "
                "or set persistent_workers=False"
            )
            journal.finding("memory_growing", text, fix, about=self.name)


# One for each name. It is never cleared: the least recently used are dropped.
history_of = functools.lru_cache(maxsize=64)(History)


@dataclass
class Pace:
    """How long one cell's loop waits for one loader, leaving out each epoch's first batch."""

    name: str
    cell: int | None
    batches: int = 0
    waited: float = 0.0
    looped: float = 0.0  # Seconds in the loop's body.
    loading: float = 0.0  # Seconds spent loading, by all the workers together.

    def note(self, waited: float, looped: float) -> None:
        self.batches += 1
        self.waited += waited
        self.looped += looped

    def report_if_slow(
        self,
        variable: str | None,
        workers: int,
        slowest: tuple[tuple[float, str], ...],
        *,
        is_over: bool,
    ) -> None:
        """Once the wait is long enough to judge, report a bottleneck if any, and count afresh."""
        if self.waited < (_LONG_WAIT if is_over else _LONG_WAIT_SO_FAR):
            return
        share, each = self.waited / (self.waited + self.looped), self.waited / self.batches
        # More workers help only if those that there are were loading for all that time.
        were_busy = self.loading > self.waited * max(1, workers) / 2
        if share > 0.5 and each > _SLOW_BATCH and were_busy:
            text = (
                f"The loop spent {share:.0%} of its time waiting for {self.name}, "
                f"{each * 1000:.0f} ms for each batch, with num_workers={workers}."
            )
            if slowest:
                text += f" The slowest was {slowest[0][1]}, at {slowest[0][0] * 1000:.0f} ms."
            fix = (
                f"%mpnb tune {variable or 'LOADER'} finds the best num_workers; "
                "or do less in __getitem__, by preparing or caching the samples"
            )
            journal.finding("loader_is_bottleneck", text, fix, about=self.name)
        self.batches, self.waited, self.looped, self.loading = 0, 0.0, 0.0, 0.0


# One for each loader's name and cell, kept in the same way.
pace_of = functools.lru_cache(maxsize=64)(Pace)


def note_device_tensors(paths: list[str]) -> None:
    """Report the tensors that a loader's workers were sent on a device."""
    if paths:
        listed = ", ".join(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")
        text = (
            f"{listed} {'is' if len(paths) == 1 else 'are'} on a device, "
            "so every loader worker must open it."
        )
        fix = "keep the dataset's tensors on the CPU, and move each batch in the training loop"
        journal.finding("device_tensor_in_loader", text, fix)
