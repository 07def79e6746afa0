"""Makes a notebook's class that cloudpickle has pickled unpickle as that class, and not a copy.

cloudpickle writes a tracker id beside each class, and the id may be any string. mpnb puts its own
token for the class there, by which another process can find the class.
"""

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

_TRACKER_ID = re.compile(r"([0-9a-f]{10}\.\d+)/(\d+)")  # A token, and the process that pickled it.
# By id, the classes that `_make_skeleton` has found and `_set_class_state` has yet to be given.
_recognised: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _tracker_id(stock: Stock, cls: type) -> object:
    """Give a notebook's class an id that holds its token, unless cloudpickle has chosen one."""
    tracked = stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_CLASS"]
    is_ours = isinstance(cls, type) and (cls.__module__ == "__main__" or identity.known_token(cls))
    if is_ours and (cls not in tracked or _TRACKER_ID.fullmatch(tracked[cls])):
        tracked[cls] = tracker_id = f"{identity.token_of(cls)}/{os.getpid()}"
        stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"][tracker_id] = cls
    return stock(cls)


def _make_skeleton(stock: Stock, *args: Any) -> object:
    """Return the class that another process's tracker id names, or have cloudpickle make one."""
    match = _TRACKER_ID.fullmatch(args[-2] or "")  # For classes and enums alike.
    if match and int(match[2]) != os.getpid():
        cls = identity.find(match[1])
        if cls is None and host.in_worker:
            from mpnb.state.receiver import receiver

            with log.ignoring(TransferError, doing="fetching a notebook's class"):
                cls = receiver.definition(match[1])
        if cls is not None:
            _recognised[id(cls)] = cls
            return cls
    return stock(*args)


def _set_class_state(stock: Stock, cls: type, state: Any) -> object:
    """Fill in a new class. A recognised one takes the state only in a worker, for one task."""
    if _recognised.pop(id(cls), None) is None:
        return stock(cls, state)
    if host.in_worker:  # A worker's changes to a class stay in that worker.
        from mpnb.state.other_picklers import overlay

        overlay(cls, state[0])
    return cls


def patch() -> None:
    module = "cloudpickle.cloudpickle"
    patcher.wrap(module, "_get_or_create_tracker_id", _tracker_id)
    patcher.wrap(module, "_make_skeleton_class", _make_skeleton)
    patcher.wrap(module, "_make_skeleton_enum", _make_skeleton)
    patcher.wrap(module, "_class_setstate", _set_class_state)
