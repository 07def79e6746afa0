"""Keeps the C pickler from overflowing the stack, however high the recursion limit has been set.

Python 3.11 counts calls in C against that limit. Later versions guard the stack themselves.
"""

from __future__ import annotations

import ctypes
import pickle
import sys

_SAFE_DEPTH = 1000


class _ThreadState(ctypes.Structure):
    """How 3.11's begins. `sys.setrecursionlimit` would reach the user's other threads too."""

    _fields_ = (
        ("links", ctypes.c_void_p * 3),
        ("flags", ctypes.c_int * 2),
        ("recursion_remaining", ctypes.c_int),
        ("recursion_limit", ctypes.c_int),
    )


_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


class ShallowPickler(pickle.Pickler):
    """Raises `RecursionError` on deep data."""

    if sys.version_info < (3, 12):

        def dump(self, obj: object) -> None:
            if sys.getrecursionlimit() <= 3 * _SAFE_DEPTH:  # As jedi leaves it.
                return pickle.Pickler.dump(self, obj)
            state = _ThreadState.from_address(_thread_state())
            # A thread learns of a new limit only when it reaches the old one.
            left = state.recursion_remaining + sys.getrecursionlimit() - state.recursion_limit
            withheld = max(0, left - _SAFE_DEPTH)
            state.recursion_limit = sys.getrecursionlimit()
            state.recursion_remaining = left - withheld
            try:
                return pickle.Pickler.dump(self, obj)
            finally:
                state.recursion_remaining += withheld
