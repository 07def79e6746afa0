"""Asks Dask for a thread on a worker's machine, and gives it back. See the package's docstring."""

from __future__ import annotations

import time
from typing import Any

from mpnb.base import log
from mpnb.clusters.in_dask.agent import take_turn
from mpnb.clusters.in_kernel.machine import Machine
from mpnb.clusters.protocol import EndTurn

TASK_NAME = "mpnb-turn"
_SECONDS = 2.0  # After this long, a turn ends with the batch that is running.
_ROUND_TRIPS = 50  # Or after this many, if that is longer, since a new turn costs two.


class Turns:
    """The turns of one worker. Call its methods, but for `begin`, with the pool's lock held."""

    def __init__(self, machine: Machine, worker: int) -> None:
        self._machine, self._worker = machine, worker
        self._number = 0
        self._future: Any = None  # Of the turn that has been asked for, until it is ended.
        self._began: tuple[int, float] = 0, 0.0  # The latest to have begun, and when.
        self._asked_at = 0.0
        self._was_used = False  # Since `end_if_unused` last looked.

    @property
    def _is_held(self) -> bool:
        return self._future is not None and self._began[0] == self._number

    @property
    def seconds_waited(self) -> float:
        """For how long Dask has kept the worker from the turn that it has asked for."""
        is_waiting = self._future is not None and not self._is_held
        return time.monotonic() - self._asked_at if is_waiting else 0.0

    def begin(self, number: int) -> None:
        """Note that Dask has begun this turn."""
        self._began, self._was_used = max(self._began, (number, time.monotonic())), True

    def claim(self) -> bool:
        """Return whether the worker may be given a batch now. If not, see that it gets a turn."""
        longest = max(_SECONDS, _ROUND_TRIPS * self._machine.round_trip)
        if self._is_held and time.monotonic() < self._began[1] + longest:
            self._was_used = True
            return True
        if self._is_held:
            self.end()
        if self._future is None:
            self._ask()
        return False

    def _ask(self) -> None:
        machine = self._machine
        self._number, self._asked_at = self._number + 1, time.monotonic()
        arguments = machine.token, self._worker, self._number
        key = TASK_NAME, *arguments
        with log.ignoring(Exception, doing="asking for a turn"):  # The cluster is being lost.
            self._future = machine.client.submit(
                take_turn, *arguments, key=key, workers=[machine.address], fifo_timeout="0 ms"
            )

    def end(self) -> None:
        if future := self._future:
            self._future = None
            self._machine.post(EndTurn(self._worker, self._number))
            future.release()

    def end_if_unused(self) -> bool:
        """End a turn that an idle worker has not used since the last call, or that was cancelled.

        Return whether there was one.
        """
        was_used, self._was_used = self._was_used, False
        is_over = (self._is_held and not was_used) or (self._future and self._future.done())
        if is_over:
            self.end()
        return bool(is_over)
