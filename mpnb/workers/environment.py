"""Gathers a worker's environment variables, limits, numbers of threads and seeds.

The kernel makes a `WorkerEnvironment`, and the worker applies it before the user's code runs.
"""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from mpnb.base import journal, log
from mpnb.base.options import options
from mpnb.state import settings, surroundings
from mpnb.system import machine
from mpnb.workers import seeds, thread_counts
from mpnb.workers.group import Group

THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
)  # fmt: skip
THREADS_FIX = "use fewer workers, or fewer threads in each: %config Mpnb.threads_per_worker = 1"
_LIMITS = ("RLIMIT_NOFILE", "RLIMIT_AS", "RLIMIT_CORE", "RLIMIT_CPU", "RLIMIT_DATA", "RLIMIT_FSIZE")

_own_seed = surroundings.at_load.get("PYTHONHASHSEED", "")
# The `PYTHONHASHSEED` of every interpreter that this process starts. A worker takes its parent's.
hash_seed = [_own_seed if _own_seed.isdigit() else str(int.from_bytes(os.urandom(3)) + 1)]
_devices_dealt, _numbers = itertools.count(), itertools.count()


def apple_blas_variables() -> dict[str, str]:
    """Return the variable that limits the threads of Accelerate, which is macOS's BLAS.

    It takes its thread count from this alone, and only as it loads.
    """
    threads = options.threads_per_worker if sys.platform == "darwin" else None
    return {"VECLIB_MAXIMUM_THREADS": str(threads)} if threads else {}


def interpreter_environment() -> dict[str, str]:
    return {**os.environ, **apple_blas_variables(), "PYTHONHASHSEED": hash_seed[0]}


def thread_limits(group: Group) -> tuple[int | None, int | None]:
    """Return each worker's number of threads for BLAS and OpenMP, and for torch.

    None leaves a library to its own default.
    """
    if options.threads_per_worker:
        return options.threads_per_worker, options.threads_per_worker
    if group.forked:
        return None, None
    pools = thread_counts.chosen_for_native_pools()
    is_chosen = pools or any(name in os.environ for name in THREAD_VARIABLES)
    if not is_chosen and group.sharing_cores > 1:
        pools = max(1, machine.cores() // group.sharing_cores)
    return pools, thread_counts.chosen_for_torch() or pools


# Caches a threadpoolctl controller, and the name of the last module that was loaded before it.
_found_pools: list[object] = []


def native_thread_pools() -> Any:
    """Return a threadpoolctl controller, made anew only if an extension module has been loaded.

    Finding the libraries is slow, so a template does it once for all its children.
    """
    import threadpoolctl

    # Read from the end: after a fork, touching every module's name copies hundreds of pages.
    last = _found_pools[1] if _found_pools else ""
    new = list(itertools.takewhile(last.__ne__, reversed(sys.modules)))
    files = (getattr(sys.modules[name], "__file__", None) or "" for name in new)
    if not _found_pools or any(file.endswith((".so", ".pyd")) for file in files):
        _found_pools[:] = threadpoolctl.ThreadpoolController(), next(reversed(sys.modules))
    return _found_pools[0]


@dataclass
class WorkerEnvironment:
    """The settings of one worker's process."""

    variables: dict[str, str]
    limits: dict[str, object]  # What a process that was started ahead of time may have missed.
    seeds: dict[str, int]
    pool_threads: int | None
    torch_threads: int | None
    hash_seed: str
    number: int
    is_inherited: bool = False  # The worker has a fork's or a machine's variables, and adds these.

    def enter(self) -> None:
        """In the worker, apply the environment variables and the resource limits."""
        if not self.is_inherited:
            for name in os.environ.keys() - self.variables.keys():
                del os.environ[name]
        os.environ.update({k: v for k, v in self.variables.items() if os.environ.get(k) != v})
        hash_seed[0] = self.hash_seed
        if self.pool_threads:
            for name in THREAD_VARIABLES:
                os.putenv(name, str(self.pool_threads))  # Libraries that load later read these.
        if self.limits:
            _apply_limits(self.limits)

    def after_imports(self) -> None:
        """In the worker, limit the libraries' threads and seed their generators."""
        if self.pool_threads and ("numpy" in sys.modules or "torch" in sys.modules):
            native_thread_pools().limit(limits=self.pool_threads)
        if count := self.torch_threads:
            settings.when_imported("torch", lambda torch: torch.set_num_threads(count))
        seeds.adopt(self.seeds)


def _read_limits() -> dict[str, object]:
    limits: dict[str, object] = {"temporary": tempfile.tempdir}
    if sys.platform != "win32":
        import resource

        limits["resources"] = {n: resource.getrlimit(getattr(resource, n)) for n in _LIMITS}
        limits["priority"] = os.getpriority(os.PRIO_PROCESS, 0)
    if hasattr(os, "sched_getaffinity"):
        limits["cores"] = os.sched_getaffinity(0)
    return limits


def _apply_limits(limits: dict[str, Any]) -> None:
    tempfile.tempdir = limits["temporary"]
    if sys.platform != "win32":
        import resource

        time.tzset()
        with log.ignoring(OSError, ValueError, doing="setting resource limits"):
            for name, pair in limits["resources"].items():
                resource.setrlimit(getattr(resource, name), pair)
            if "cores" in limits:
                os.sched_setaffinity(0, limits["cores"])  # type: ignore[attr-defined,unused-ignore]
            os.setpriority(os.PRIO_PROCESS, 0, limits["priority"])


def warn_of_crowding(group: Group, worker_environment: WorkerEnvironment) -> None:
    """Record a finding if the group's threads come to more than twice the cores."""
    threads, cores = worker_environment.torch_threads or 1, machine.cores()
    is_overridden = group.kind == "loader" and not options.threads_per_worker  # torch sets 1.
    if threads > 1 and group.size > 1 and threads * group.size > 2 * cores and not is_overridden:
        text = f"{group.size} workers with {threads} threads each must share {cores} cores."
        journal.finding("oversubscribed", text, THREADS_FIX)


def device_of(worker_environment: WorkerEnvironment, group: Group) -> str | None:
    """Return the one of `worker_devices` that this worker was given, if any."""
    is_dealt = options.worker_devices and group.kind != "helper"
    return worker_environment.variables["CUDA_VISIBLE_DEVICES"] if is_dealt else None


def for_cluster(index: int, variables: dict[str, str]) -> WorkerEnvironment:
    """Make the environment of the worker that is at `index` on its machine.

    It stands for one of Dask's threads, so its libraries get one each unless the notebook chose.
    """
    chosen = options.threads_per_worker or thread_counts.chosen_for_native_pools()
    pools = chosen or (1 if variables.keys().isdisjoint(THREAD_VARIABLES) else None)
    torch = options.threads_per_worker or thread_counts.chosen_for_torch() or pools
    if devices := options.worker_devices:
        variables = variables | {"CUDA_VISIBLE_DEVICES": devices[index % len(devices)]}
    return WorkerEnvironment(
        variables, {}, seeds.deal(), pools, torch, hash_seed[0], next(_numbers), is_inherited=True
    )


def for_worker(group: Group, index: int, variables: dict[str, str]) -> WorkerEnvironment:
    """Make the environment of the group's worker at `index`, with `variables` added."""
    variables = dict(variables) if group.forked else {**os.environ, **variables}
    if (devices := options.worker_devices) and group.kind != "helper":
        turn = next(_devices_dealt) if group.kind == "process" else index
        variables["CUDA_VISIBLE_DEVICES"] = devices[turn % len(devices)]
    threads = thread_limits(group)
    if group.forked:
        return WorkerEnvironment(
            variables, {}, {}, *threads, hash_seed[0], next(_numbers), is_inherited=True
        )
    return WorkerEnvironment(
        variables, _read_limits(), seeds.deal(), *threads, hash_seed[0], next(_numbers)
    )
