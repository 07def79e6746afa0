"""`mpnb.launch`: does for a function, from the kernel, what `torchrun` does for a script."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mpnb.base import journal
from mpnb.base.errors import WorkerCrash
from mpnb.fallback import switch
from mpnb.namespace.cells import record
from mpnb.pytorch import nodes, stores
from mpnb.pytorch.cluster import Cluster
from mpnb.pytorch.ranks import Call, Failure, Ranks
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import pack_copy, unpack
from mpnb.workers import crash

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    /,
    *args: object,
    nprocs: int | None = None,
    nnodes: int = 1,
    node_rank: int | None = None,
    rdzv_endpoint: str | None = None,
    rdzv_id: str = "none",
    rdzv_timeout: float = 600,
    max_restarts: int = 0,
) -> list[T]:
    """Run `fn(*args)` in `nprocs` ranks, as `torchrun` would. Returns their results in order.

    `nprocs` is by default the number of GPUs, or 1. For several machines, make the same call on
    each, with `nnodes` and `rdzv_endpoint="host:port"`; that host's `node_rank`, if given, is 0.
    They wait `rdzv_timeout` seconds for each other.

    When a rank fails, all are stopped, and started again up to `max_restarts` times. Then the first
    error is raised as itself, or as `WorkerCrash` if the rank died or was on another machine.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"launch takes a function and then its arguments, not {type(fn).__name__}")
    if "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ:  # This is already a rank.
        return [fn(*args)]
    nprocs = None if nprocs is None else _count("nprocs", nprocs, 1)
    nnodes, max_restarts = _count("nnodes", nnodes, 1), _count("max_restarts", max_restarts, 0)
    if node_rank is not None and _count("node_rank", node_rank, 0) >= nnodes:
        raise ValueError(f"node_rank must be less than nnodes ({nnodes}), not {node_rank}")
    if not (isinstance(rdzv_timeout, int | float) and 0 < rdzv_timeout < 1e9):
        raise ValueError(f"rdzv_timeout must be a number of seconds, not {rdzv_timeout!r}")
    endpoint = nodes.parse_endpoint(rdzv_endpoint) if nnodes > 1 else None
    _require_torch()
    nprocs = nprocs or importlib.import_module("torch").cuda.device_count() or 1
    call = Call(fn, args)
    record.note_workers_started()
    if switch.is_on():
        return [_run_here(call)]
    if endpoint:
        cluster = Cluster(
            *endpoint, nnodes, node_rank, nprocs, str(rdzv_id), rdzv_timeout, max_restarts
        )
        outcome = nodes.run(call, cluster)
    else:
        outcome = _run_on_this_machine(call, nprocs, max_restarts)
    if not isinstance(outcome, Failure):
        return outcome
    again, crashed = functools.partial(_run_here, call), isinstance(outcome.error, WorkerCrash)
    crash.last_failure[:] = [crash.Failure(popen.name_of(fn), again, crashed)]
    raise outcome.error


def _count(name: str, value: Any, least: int) -> int:
    """Check that an argument is a whole number of at least `least`, and return it."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


def _require_torch() -> None:
    try:
        distributed = importlib.import_module("torch.distributed")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("mpnb.launch needs PyTorch: %pip install torch") from error
    if not distributed.is_available():
        raise RuntimeError("mpnb.launch needs torch.distributed, which this build of torch lacks.")


@contextlib.contextmanager
def _local_world(nprocs: int) -> Iterator[stores.World]:
    """Make a world on this machine alone, with a store of its own.

    A new store means that no attempt reads the addresses that an earlier one left.
    """
    store = stores.open_store(stores.LOOPBACK)
    try:
        run_id = os.urandom(8).hex()
        yield stores.World(stores.LOOPBACK, store.port, run_id, list(range(nprocs)), nprocs)
    finally:
        del store  # Which closes its port, even if a traceback keeps this frame.


def _run_on_this_machine(call: Call, nprocs: int, max_restarts: int) -> list[Any] | Failure:
    """Run the ranks, again after each failure while restarts are left."""
    __tracebackhide__ = True
    restarts = 0
    while True:
        with _local_world(nprocs) as world:
            ranks = Ranks(call, world._replace(restarts=restarts, max_restarts=max_restarts))
            try:
                ranks.start()
                failure = ranks.wait()
            finally:
                ranks.stop()
        if failure is None:
            return ranks.results
        if failure.is_final or restarts == max_restarts:
            return failure
        restarts += 1
        journal.say(nodes.restart_notice(failure.summary, restarts, max_restarts))


def _run_here(call: Call) -> Any:
    """Run the call in the kernel as rank 0 of 1, for the fallback and for `%mpnb debug`.

    It leaves no environment variable and no process group behind.
    """
    __tracebackhide__ = True
    distributed = importlib.import_module("torch.distributed")
    had_group, args = distributed.is_initialized(), call.args
    if copy := pack_copy((None, args, {}), hands_over=False):
        args = unpack(copy.data, copy.handles, "The arguments")[1]
    stores.allow_joining()
    with _local_world(1) as world:
        variables = world.variables(0)
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            return call.function(*args)
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)
            if distributed.is_initialized() and not had_group:
                distributed.destroy_process_group()
