"""Shows Dask how much work is waiting, so that an adaptive cluster grows to meet it.

Items wait in the kernel, where Dask cannot count them. So each is stood for by a task that asks for
a resource which no machine has, and thus never runs. It has the name of a turn, from which Dask
estimates how long it would take.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

from distributed import Client

from mpnb.clusters.in_kernel.turns import TASK_NAME

_FEWEST_SHOWN, _SHOWN_PER_THREAD = 32, 4  # More would load the scheduler. They grow with it.


class Backlog:
    def __init__(self, client: Client) -> None:
        self._client, self._token = client, os.urandom(8).hex()
        self._futures: list[Any] = []
        self._numbers = itertools.count()
        self._was_waiting = 0

    def update(self, waiting: int, threads: int) -> None:
        """Show the tasks that wait now, if as many did at the last call. Most wait only briefly."""
        most = max(_FEWEST_SHOWN, _SHOWN_PER_THREAD * threads)
        count, self._was_waiting = min(waiting, self._was_waiting, most), waiting
        del self._futures[count:]
        while len(self._futures) < count:
            key = TASK_NAME, self._token, next(self._numbers)
            self._futures.append(self._client.submit(int, key=key, resources={"mpnb-waiting": 1}))

    def clear(self) -> None:
        self._futures.clear()
