"""Chooses the tasks around which a worker looks for mistakes that would otherwise be silent."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from mpnb.base import log
from mpnb.namespace import ownership
from mpnb.pools.in_worker import lost_changes
from mpnb.state.payloads import FOR_EACH_CALL
from mpnb.workers.repeated_draws import Draws, globals_read_by

# joblib's runners are added here. Each holds the user's function as its `function`.
wrappers: list[type] = []


def _users_function(call: tuple[Any, int, Any]) -> FunctionType | None:
    function, way, arguments = call
    if way == FOR_EACH_CALL:
        function = arguments[0][0]
    while True:
        kind = type(function)
        if kind is functools.partial:
            function = function.func
        elif kind is MethodType:
            function = function.__func__
        elif kind in wrappers:
            function = function.function
        else:
            return function if kind is FunctionType and ownership.is_users_code(function) else None


class Inspector:
    """Looks at a worker's 1st, 2nd, 4th, 8th… task from each cell, so tiny tasks pay nothing."""

    def __init__(self) -> None:
        self._cell = self._tasks = 0

    def before(
        self, call: tuple[object, int, object], cell: int
    ) -> Callable[[list[Any]], None] | None:
        """Return what to call with the task's results, if this is a task to look at."""
        self._tasks = tasks = self._tasks + 1 if cell == self._cell else 1
        self._cell = cell
        if tasks & (tasks - 1) or not (function := _users_function(call)):
            return None
        with log.ignoring(Exception, doing="reading a task's globals"):
            check, draws = lost_changes.watch(function), Draws(globals_read_by(function))
            return functools.partial(_after, check, draws)
        return None


def _after(check: Callable[[list[Any]], None] | None, draws: Draws, results: list[object]) -> None:
    with log.ignoring(Exception, doing="comparing a task's globals"):
        draws.report()
        if check:
            check(results)
