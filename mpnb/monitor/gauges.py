"""Reads a worker's use of CPU and memory from the operating system, only when someone looks."""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.base import log
from mpnb.system import machine
from mpnb.system.starts import starting
from mpnb.workers.in_kernel.worker import Worker

if TYPE_CHECKING:
    from types import ModuleType


_FRESH = 0.2  # Seconds for which a reading of CPU use is given again.
_MEMORY_BUDGET = 0.03  # Seconds that one snapshot may spend on renewing readings of memory.


@functools.cache
def _psutil() -> ModuleType:
    """Import psutil: late, as it would be a fifth of `%load_ext`, and never during a fork."""
    with starting:
        import psutil
    return psutil


class Gauge:
    """The latest readings of one worker."""

    def __init__(self, worker: Worker) -> None:
        self._pid = worker.pid
        self._cpu_reading = worker.started, 0.0
        self._cpu_percent = 0.0
        self.memory, self.memory_read_at = 0, 0.0
        self.is_stalled = False  # `watch` sets it.

    @functools.cached_property
    def process(self) -> Any:
        return _psutil().Process(self._pid)

    def cpu_seconds(self, *, with_children: bool = False) -> float:
        total = 0.0
        with contextlib.suppress(_psutil().Error, OSError):
            for process in [
                self.process,
                *(self.process.children(recursive=True) if with_children else ()),
            ]:
                total += sum(process.cpu_times()[:4])
        return total

    def cpu_percent(self) -> float:
        """Return the share of one core that the worker has used since the last reading."""
        then, before = self._cpu_reading
        if (now := time.time()) - then > _FRESH:
            seconds = self.cpu_seconds()
            self._cpu_reading = now, seconds
            self._cpu_percent = max(0.0, round(100 * (seconds - before) / (now - then), 1))
        return self._cpu_percent

    def read_memory(self) -> int:
        self.memory, self.memory_read_at = machine.private_memory(self._pid), time.monotonic()
        return self.memory

    def thread_seconds(self) -> dict[int, float]:
        with contextlib.suppress(_psutil().Error, OSError):
            return {
                thread.id: thread.user_time + thread.system_time
                for thread in self.process.threads()
            }
        return {}


class _RemoteGauge(Gauge):
    """The readings of a worker on a cluster, which its machine takes."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._worker: Worker = weakref.proxy(worker)

    def cpu_seconds(self, *, with_children: bool = False) -> float:
        return self._worker.usage.cpu_seconds

    def cpu_percent(self) -> float:
        return self._worker.usage.cpu_percent

    def read_memory(self) -> int:
        self.memory, self.memory_read_at = self._worker.usage.memory, time.monotonic()
        return self.memory

    def thread_seconds(self) -> dict[int, float]:
        return {}


# Each is made on first use, and goes with its worker.
_gauges: weakref.WeakKeyDictionary[Worker, Gauge] = weakref.WeakKeyDictionary()


def gauge(worker: Worker) -> Gauge:
    kind = _RemoteGauge if worker.host else Gauge
    return _gauges.get(worker) or _gauges.setdefault(worker, kind(worker))


def refresh_memory(workers: list[Worker]) -> None:
    """Read each new worker's memory, and renew the oldest readings while there is time.

    A reading walks the process's page tables, so with many workers not all can be renewed.
    """
    deadline = time.monotonic() + _MEMORY_BUDGET
    for reading in sorted(map(gauge, workers), key=lambda reading: reading.memory_read_at):
        if reading.memory_read_at and time.monotonic() > deadline:
            break
        reading.read_memory()


@functools.cache
def nvml() -> Any:
    """Return NVIDIA's management library, ready for use, or None.

    Unlike torch, it answers without making a CUDA context, which would break later forks.
    """
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # Not installed, or no driver.
        return None
    return pynvml


def gpus() -> list[object]:
    library = nvml()
    return (
        [library.nvmlDeviceGetHandleByIndex(i) for i in range(library.nvmlDeviceGetCount())]
        if library
        else []
    )


def gpu_memory_by_pid() -> dict[int, int]:
    held: dict[int, int] = {}
    if library := nvml():
        with log.ignoring(library.NVMLError, doing="reading GPU memory"):
            for device in gpus():
                for process in library.nvmlDeviceGetComputeRunningProcesses(device):
                    if process.usedGpuMemory is not None:  # Windows drivers do not say.
                        held[process.pid] = held.get(process.pid, 0) + process.usedGpuMemory
    return held
