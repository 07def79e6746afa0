"""The backend class that joblib calls, in the kernel, and its registration as the default."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from joblib import parallel as registry
from joblib.parallel import FallbackToBackend, LokyBackend, SequentialBackend

from mpnb.base import deferred
from mpnb.base.options import options
from mpnb.base.patching import patcher
from mpnb.serialize.calls import Reduction
from mpnb.state import surroundings
from mpnb.system import machine

if TYPE_CHECKING:
    from mpnb.integrations.joblib.calls import Outcome, ParallelCall
    from mpnb.pools.in_kernel.placement import Cluster

NAME = "mpnb"
_IDLE_SECONDS = 300  # As loky's.
# A batch of at least this many items, which takes less than this long, has tiny items.
_ENOUGH_ITEMS, _TINY_SECONDS = 4, 0.01

# A cache of loky's thread limits, keyed by all that they depend on, so it is never cleared.
_limits: dict[tuple[object, ...], dict[str, str]] = {}


def _is_on() -> bool:
    return options.joblib and NAME in registry.BACKENDS


def _current_cluster() -> Cluster | None:
    if not deferred.is_loaded():  # scikit-learn asks for the number of jobs in many a plain fit.
        return None
    from mpnb.pools.in_kernel import placement

    return placement.current_cluster()


class MpnbBackend(LokyBackend):  # type: ignore[misc]
    """Runs joblib's batches on mpnb's workers.

    It inherits loky's rules for the number of workers, the longest batches, and nested calls. While
    the backend is turned off, making one gives a plain `LokyBackend`.
    """

    parallel: object = None
    _call: ParallelCall | None = None
    _effective_batch_size: int

    def __new__(cls, **arguments: Any) -> Any:
        return super().__new__(cls) if _is_on() else LokyBackend(**arguments)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._arguments = arguments

    def _init_arguments(self) -> dict[str, object]:
        threads = self.inner_max_num_threads
        return self._arguments | {
            "nesting_level": self.nesting_level,
            "inner_max_num_threads": threads,
        }

    def __reduce__(self) -> Reduction:
        """Pickle as loky's backend, which differs only in its workers, so as not to need mpnb."""
        return copy.copy, (LokyBackend(**self._init_arguments()),)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Count a negative number back from the threads of the cluster, if there is one."""
        cluster = _current_cluster()
        if cluster and n_jobs and n_jobs < 0:
            # With one, joblib would run the items in the kernel.
            return max(cluster.threads + 1 + n_jobs, 2)
        return int(super().effective_n_jobs(n_jobs))

    def configure(self, n_jobs: int = 1, parallel: object = None, **given: Any) -> int:
        """Take on one `Parallel` and return its number of workers, or name another backend."""
        # A backend that `parallel_config` holds may be given several calls at once. Each call
        # after the first gets a backend of its own.
        if not _is_on() or self.parallel not in (None, parallel):
            raise FallbackToBackend(type(self)(**self._init_arguments()))
        if (size := int(self.effective_n_jobs(n_jobs))) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        deferred.load()
        self.parallel = parallel
        self._size, self._cluster = size, _current_cluster()
        self._is_unlimited = bool(self._cluster) and n_jobs == -1
        self._given = self._arguments | given
        if "timeout" in self._given:
            raise ValueError("Give `timeout` to Parallel, or `idle_worker_timeout` to the backend.")
        return size

    def compute_batch_size(self) -> int:
        """Grow batches of tiny items fourfold, by doubling the size before loky doubles it."""
        if (
            self._effective_batch_size >= _ENOUGH_ITEMS
            and 0 < self._smoothed_batch_duration < _TINY_SECONDS
        ):
            self._effective_batch_size *= 2
        return int(super().compute_batch_size())

    def batch_completed(self, batch_size: int, duration: float) -> None:
        """Time only batches that ran, or the first after those restored would be huge."""
        if not (self._call and self._call.last_was_restored):
            super().batch_completed(batch_size, duration)

    def _thread_limits(self) -> dict[str, str]:
        """Return the environment variables that limit the threads of each worker."""
        if self._cluster:  # Each stands for one of Dask's threads, whatever this machine has.
            count = self.inner_max_num_threads or options.threads_per_worker or 1
            chosen = {} if self.inner_max_num_threads else surroundings.set_by_notebook()
            return {name: chosen.get(name, str(count)) for name in self.MAX_NUM_THREADS_VARS}
        names = *self.MAX_NUM_THREADS_VARS, self.TBB_ENABLE_IPC_VAR, "LOKY_MAX_CPU_COUNT"
        key = self._size, self.inner_max_num_threads, machine.cores(), *map(os.getenv, names)
        if key not in _limits:  # loky reads files to count cores, which would slow a small call.
            _limits[key] = self._prepare_worker_env(n_jobs=self._size)
        variables = dict(_limits[key])
        if options.threads_per_worker and self.inner_max_num_threads is None:
            variables |= dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(options.threads_per_worker))
        return variables

    def start_call(self) -> None:
        from mpnb.integrations.joblib import workers
        from mpnb.integrations.joblib.calls import ParallelCall
        from mpnb.integrations.joblib.memmaps import Memmaps

        given = self._given
        spec = workers.WorkerSpec(
            self._size,
            self._thread_limits(),
            given.get("initializer"),
            given.get("initargs", ()),
            self._cluster,
            self._is_unlimited,
        )
        memmaps = Memmaps(given["max_nbytes"], given["mmap_mode"], given["temp_folder"])
        if (idle := given.get("idle_worker_timeout")) is None:
            idle = _IDLE_SECONDS
        nested, _ = self.get_nested_backend()
        self._call = ParallelCall(self.parallel, spec, memmaps, nested, idle)

    def submit(self, func: Any, callback: Callable[[Outcome], object]) -> None:
        __tracebackhide__ = True
        if call := self._call:
            call.submit(func.items, callback)

    apply_async = submit  # Its name before joblib 1.5.

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """Wait for the batches before joblib reads them, unless the call has a thread for that."""
        __tracebackhide__ = True
        if call := self._call:
            call.retrieve()
        yield
        if call and call.failure:
            raise call.failure

    def retrieve_result_callback(self, out: Outcome) -> object:
        __tracebackhide__ = True
        if not out.succeeded:
            raise out.value
        return out.value

    def stop_call(self) -> None:
        call, self._call = self._call, None
        if call:
            call.end()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def terminate(self) -> None:
        self.reset_batch_stats()


def _connect_workers() -> None:
    importlib.import_module("mpnb.integrations.joblib.calls")  # Along with the rest, not in a call.
    from mpnb.integrations.joblib import workers

    patcher.record("joblib's workers", workers.dismiss)


def register() -> None:
    """Register the backend, and make it the default unless the user has registered another."""

    def undo() -> None:
        registry.BACKENDS.pop(NAME, None)
        if registry.DEFAULT_BACKEND == NAME:
            registry.DEFAULT_BACKEND = "loky"

    is_loky = registry.BACKENDS[registry.DEFAULT_BACKEND] is LokyBackend
    registry.register_parallel_backend(NAME, MpnbBackend, make_default=is_loky)
    patcher.record("joblib's default backend", undo)
    deferred.when_loaded("mpnb's workers for joblib", _connect_workers)
    patcher.wrap(
        "joblib.externals.loky.reusable_executor",
        "_ReusablePoolExecutor.shutdown",
        deferred.replacement("mpnb.integrations.joblib.workers:shut_down"),
    )
