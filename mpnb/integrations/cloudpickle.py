"""A notebook's class in cloudpickle's bytes is itself again. Its id may be any string."""

from __future__ import annotations

import os
import re
import weakref
from typing import Any

from mpnb.base import log
from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import identity
from mpnb.state.other_picklers import overlay
from mpnb.state.receiver import receiver

_TRACKER_ID = re.compile(r"([0-9a-f]{10}\.\d+)/(\d+)")  # A token, and the process that pickled it.
_recognised: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _tracker_id(stock: Stock, cls: type) -> Any:
    tracked = stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_CLASS"]
    is_ours = isinstance(cls, type) and (cls.__module__ == "__main__" or identity.known_token(cls))
    if is_ours and (cls not in tracked or _TRACKER_ID.fullmatch(tracked[cls])):
        tracked[cls] = tracker_id = f"{identity.token_of(cls)}/{os.getpid()}"
        stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"][tracker_id] = cls
    return stock(cls)


def _make_skeleton(stock: Stock, *args: Any) -> Any:
    match = _TRACKER_ID.fullmatch(args[-2] or "")
    if match and int(match[2]) != os.getpid():
        cls = identity.find(match[1])
        if cls is None and host.in_worker:
            with log.ignoring(TransferError, doing="fetching a notebook's class"):
                cls = receiver.definition(match[1])
        if cls is not None:
            _recognised[id(cls)] = cls
            return cls
    return stock(*args)


def _set_class_state(stock: Stock, cls: type, state: Any) -> Any:
    if _recognised.pop(id(cls), None) is None:
        return stock(cls, state)
    if host.in_worker:  # A worker's changes to a class stay in that worker.
        overlay(cls, state[0])
    return cls


def patch() -> None:
    for name, replacement in {
        "_get_or_create_tracker_id": _tracker_id,
        "_make_skeleton_class": _make_skeleton,
        "_make_skeleton_enum": _make_skeleton,
        "_class_setstate": _set_class_state,
    }.items():
        patcher.wrap("cloudpickle.cloudpickle", name, replacement)
