"""Runs joblib's items in a worker, with loky's thread limits, nesting and fresh globals.

The kernel makes the runners and pickles them. In single-process mode it also calls them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from joblib.parallel import parallel_config

from mpnb.base.host import host
from mpnb.integrations.joblib import memmaps
from mpnb.pools.in_worker import mistakes, worker_loop
from mpnb.serialize import arrays, reducers
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.start.in_kernel import popen
from mpnb.state import settings
from mpnb.state.modules.updates import Update, Values
from mpnb.state.payloads import Relay, TaskPickler
from mpnb.state.receiver import Manifest, receiver
from mpnb.workers.environment import native_thread_pools

# For each of threadpoolctl's names for a library, the variable that limits its threads.
_VARIABLES = {
    "openmp": "OMP_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
}


class Runner:
    """Calls one item. `nested` is the backend for any `Parallel` inside it."""

    def __init__(self, nested: object, arguments: memmaps.Memmaps | None = None) -> None:
        self.nested, self.memmaps = nested, arguments

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not _scope:  # This is the kernel, in single-process mode.
            with parallel_config(backend=self.nested, n_jobs=None):
                return function(*args, **kwargs)
        # This is done once for each batch, since it takes longer than a tiny item does.
        if _scope[0].nested is not self.nested:
            _scope[0].nest(self.nested)
        return function(*args, **kwargs)


class UniformRunner(Runner):
    """Calls items that share one function and have no keywords, so only arguments are sent."""

    def __init__(self, nested: object, arguments: memmaps.Memmaps | None, function: Any) -> None:
        super().__init__(nested, arguments)
        self.function, self.__name__ = function, popen.name_of(function)

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        if _scope and _scope[0].nested is self.nested:
            return self.function(*args)
        return super().__call__(self.function, args, {})


class AtomRunner(UniformRunner, Relay):
    """Calls items whose arguments are numbers and text, to which none of joblib's rules apply.

    As a `Relay`, it can be packed once for many tasks.
    """


def _reduce_runner(pickler: BasePickler, runner: Runner) -> Reduction:
    """Pickle a runner, and switch the pickler to joblib's rules.

    The runner comes first in a task, so the rules apply to all the rest.
    """
    pickler.hands_over = False  # A tensor is copied, as loky copies it.
    if isinstance(pickler, TaskPickler):  # loky gives every local function its globals.
        pickler.withheld = pickler.sender.modules.withheld
    if runner.memmaps:
        pickler.array_reducer = runner.memmaps.reduce
    if isinstance(runner, UniformRunner):
        return UniformRunner, (runner.nested, None, runner.function)
    return Runner, (runner.nested,)


reducers.extend({f"{__name__}.Runner": _reduce_runner})


class _BatchScope:
    """Undoes, after each batch, its changes to globals and its choice of a nested backend.

    loky pickles the globals with each batch, so no batch sees what another did to them.
    """

    def __init__(self) -> None:
        self.nested: object = None
        self._manifest: Manifest | None = None
        self._undo = contextlib.ExitStack()

    def nest(self, backend: object) -> None:
        """Make this the backend for any `Parallel` in the rest of the batch."""
        self.nested = backend
        self._undo.enter_context(parallel_config(backend=backend, n_jobs=None))

    @contextlib.contextmanager
    def around(self, manifest: Manifest | None) -> Iterator[Manifest | None]:
        """Wrap one batch. If it has no new manifest, the last one delivers its globals afresh."""
        self._manifest = manifest or self._manifest
        self.nested = None
        with receiver.for_one_task(lambda root: type(root) in (Update, Values)), self._undo:
            yield self._manifest


_scope: list[_BatchScope] = []  # `initialize` puts one here in a worker. The kernel has none.


def _limit_threads(variables: dict[str, str]) -> None:
    """Set the variables that limit threads, and apply them to libraries that are loaded.

    A worker that was started ahead has loaded its libraries without these variables.
    """
    os.environ.update(variables)
    counts = {name: int(text) for name, text in variables.items() if text.isdecimal() and int(text)}
    if "numpy" in sys.modules:
        for library in native_thread_pools().lib_controllers:
            if count := counts.get(_VARIABLES.get(library.internal_api, "")):
                library.set_num_threads(count)
    for module, name in ("torch", "OMP_NUM_THREADS"), ("numexpr", "NUMEXPR_NUM_THREADS"):
        if name in counts:
            settings.when_imported(module, functools.partial(_set_threads, counts[name]))
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()


def _set_threads(count: int, library: Any) -> None:
    library.set_num_threads(count)


def initialize(
    parent: int,
    variables: dict[str, str],
    initializer: Callable[..., object] | None,
    *given: object,
) -> None:
    """Set up a worker for joblib's rules, and then run the user's initializer."""
    if os.getpid() != parent or host.on_cluster:  # In single-process mode, this runs in the kernel.
        _limit_threads(variables)
        arrays.result_reducers[:] = [memmaps.reduce_result]
        _scope[:] = [_BatchScope()]
        mistakes.wrappers[:] = [UniformRunner]
        worker_loop.around_task[:] = [_scope[0].around]
    if initializer:
        initializer(*given)
