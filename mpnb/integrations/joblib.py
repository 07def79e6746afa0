"""joblib's `multiprocessing` backend."""

from __future__ import annotations

import pickle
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


def patch() -> None:
    patcher.wrap("joblib.pool", "CustomizablePickler.__init__", pickle_definitions)
