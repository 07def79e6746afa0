"""Runs joblib's `Parallel` on mpnb's workers, by giving joblib a new default backend.

joblib's usual backend, loky, starts processes that mpnb knows nothing of. On mpnb's workers a call
is a job like a pool's: its prints reach the cell, it obeys Stop and single-process mode, and it
gets the state of modules. Users' code was written for loky, so the backend keeps loky's rules
wherever they differ from a `Pool`'s. docs/libraries.md lists them.

joblib cuts a call's items into batches. It submits a few, and one more each time that it is called
back with a result. Each batch is one task for a scheduler from `mpnb.pools`:

    the thread that calls `Parallel`        a dispatcher's thread       a worker process

    start_call
    submit(batch, callback) --------------> sends the task -----------> runs each item
    retrieval_context                                                         |
      takes from `finished` <-------------- queues the outcome <--------------+
      callback(outcome), which submits
    stop_call

If `Parallel` returns a generator or has a timeout, its caller must be free to return, so a thread
of the call's own takes from `finished` instead. The workers outlast the call. One more thread
closes them when they have been idle for long enough.

These always hold:

- No dispatcher runs a callback, because it takes joblib's lock and runs the user's generator.
- Workers are never forked from the kernel.
- A call sees the globals as they are at the time, and each batch gets a fresh copy of them.
- No task of a call goes on after that call has ended.

This file registers the backend. It also lets joblib's `multiprocessing` backend pickle the
notebook's code. The others import joblib or need it, so they are loaded only after it:

    backend     the class that joblib calls
    calls       one call of `Parallel`: its batches, and the callbacks that ask for more
    totals      how many items a call has
    workers     the workers that stay between calls
    tasks       a worker's side: thread limits, nested calls, and fresh globals for each batch
    memmaps     arrays in arguments and results, by joblib's rules
"""

from __future__ import annotations

import pickle
from types import ModuleType
from typing import Any

from mpnb.base.patching import Stock, patcher
from mpnb.namespace import identity
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction


def _pickle_definitions(stock: Stock, pickler: Any, *args: object, **kwargs: object) -> None:
    """Teach the pickler of joblib's `multiprocessing` pool to send the notebook's code.

    That pool's queues use plain pickle, which would send a function or a class only by name.
    """
    stock(pickler, *args, **kwargs)
    pickler.reducer_override = _reduce_definition


def _reduce_definition(value: object) -> Reduction:
    if not identity.is_definition(value) or identity.is_importable(value):
        return NOT_IMPLEMENTED
    from mpnb.state.payloads import pack_queue_item

    return pickle.loads, (pack_queue_item(value),)


def _register_backend(parallel: ModuleType) -> None:
    # Before 1.3, joblib had another interface. Without processes, it has no loky.
    if not hasattr(parallel, "parallel_config") or "loky" not in parallel.BACKENDS:
        return
    from mpnb.integrations.joblib import backend

    backend.register()


def patch() -> None:
    patcher.when_imported("joblib.parallel", "mpnb's backend for joblib", _register_backend)
    patcher.wrap("joblib.pool", "CustomizablePickler.__init__", _pickle_definitions)
