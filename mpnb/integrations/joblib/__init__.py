"""joblib: mpnb's backend as its default, and the notebook's code in its `multiprocessing` one.

backend     what joblib calls. It imports joblib, so it is loaded after it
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
from mpnb.state.payloads import pack_queue_item


def pickle_definitions(stock: Stock, pickler: Any, *args: Any, **kwargs: Any) -> None:
    """Its pool's queues use plain pickle, to which this adds the notebook's code."""
    stock(pickler, *args, **kwargs)
    pickler.reducer_override = _reduce_definition


def _reduce_definition(value: object) -> Reduction:
    if not identity.is_definition(value) or identity.is_importable(value):
        return NOT_IMPLEMENTED
    return pickle.loads, (pack_queue_item(value),)


def _register_backend(parallel: ModuleType) -> None:
    # Before 1.3, joblib had another interface. Without processes, it has no loky.
    if not hasattr(parallel, "parallel_config") or "loky" not in parallel.BACKENDS:
        return
    from mpnb.integrations.joblib import backend

    backend.register()


def patch() -> None:
    patcher.when_imported("joblib.parallel", "mpnb's backend for joblib", _register_backend)
    patcher.wrap("joblib.pool", "CustomizablePickler.__init__", pickle_definitions)
