"""Pickles a long linked list or a large graph, which fork would simply have inherited.

Python limits recursion in each thread, and in 3.12 no setting lifts that for calls that pass
through C. So every so many levels, the work carries on in another thread.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mpnb.serialize.paths import ATOMS

_LEVELS_IN_A_THREAD = 120
_MAX_THREADS = 1000  # Past this, it is taken to have no end.


class DeepPickler(pickle._Pickler):
    def __init__(self, file: Any, protocol: int | None, enter_thread: Callable[[], object]) -> None:
        super().__init__(file, protocol)
        self._enter_thread = enter_thread
        self._threads: list[ThreadPoolExecutor] = []
        self._depth = 0

    def dump(self, obj: object) -> None:
        try:
            super().dump(obj)
        finally:
            while self._threads:
                self._threads.pop().shutdown(wait=False)

    def save(self, obj: Any, *options: Any, **named: Any) -> None:
        save = super().save  # type: ignore[misc]
        tier, level = divmod(self._depth, _LEVELS_IN_A_THREAD)
        self._depth += 1
        try:
            if level or type(obj) in ATOMS:
                save(obj, *options, **named)
            else:
                self._thread(tier).submit(save, obj, *options, **named).result()
        finally:
            self._depth -= 1

    def _thread(self, tier: int) -> ThreadPoolExecutor:
        if tier >= _MAX_THREADS:
            raise RecursionError("it is nested too deeply")
        while tier >= len(self._threads):
            self._threads.append(ThreadPoolExecutor(1, "mpnb depth", self._enter_thread))
        return self._threads[tier]
