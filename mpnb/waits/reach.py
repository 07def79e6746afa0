"""Finds which pipes and queues a process had, so that its crash ends only the waits it dooms.

Runs in the process that starts it.
"""

from __future__ import annotations

from types import FunctionType

from mpnb.namespace import bytecode, scripts
from mpnb.serialize import paths

_LOOK_AT_START, _LOOK_LATER = 200, 20_000  # Objects. Beyond them, any pipe is assumed.


def _pipe_of(end: object) -> object:
    """Return the number that `patches` gave to both ends of this pipe."""
    return vars(end).get("_mpnb_pipe", ("made before mpnb was loaded", id(end)))


def _is_end(value: object) -> bool:
    return any(base.__name__ == "_ConnectionBase" for base in type(value).__mro__)


class Reach:
    """The pipes that a process could get at, through its arguments or the globals that it reads.

    Its arguments are searched as it starts, and the globals only when `includes` is asked. It keeps
    no pipe alive, since the notebook may close one by dropping its end.
    """

    def __init__(self, roots: paths.Roots) -> None:
        self._pipes: set[object] = set()
        self._names: set[str] = set()  # The globals that its code reads.
        self._followed: set[str] = set()
        self._is_partial = False
        self._search(roots, _LOOK_AT_START)

    def _search(self, roots: paths.Roots, limit: int) -> None:
        for count, (_, value, _) in enumerate(paths.walk(roots, limit, stop_at=_is_end), 1):
            self._is_partial |= count == limit
            if type(value) is FunctionType:
                self._names |= bytecode.reads_of_function(value).names
            elif _is_end(value):
                self._pipes.add(_pipe_of(value))

    def includes(self, end: object) -> bool:
        """Whether the process may have had either end of this pipe."""
        while names := self._names - self._followed:
            self._followed |= names
            self._search([(name, scripts.variables.get(name)) for name in names], _LOOK_LATER)
        return self._is_partial or _pipe_of(end) in self._pipes
