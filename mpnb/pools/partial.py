"""Keeps the results that a `map` had finished when it failed, for `mpnb.partial_results`.

They are kept in the kernel. A worker uses only `parts_of`.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.serialize.paths import ATOMS
from mpnb.workers import inputs, outcomes

NOTE = "mpnb.partial_results() has the results of the items that finished."
# The most that is kept for an executor's map, and the assumed size of an object or an entry.
_STREAMED_BYTES, _ENTRY_BYTES = 256 << 20, 150
_BY_NAME = type, FunctionType, BuiltinFunctionType, ModuleType

# The results of some consecutive items, or their outcome's pickle, which is read only if needed.
Piece = list[Any] | bytes | bytearray


def read(piece: Piece) -> list[object]:
    """Return a piece's results, unpickling them if need be."""
    if isinstance(piece, list):
        return piece
    outcome = outcomes.read(bytes(piece), [], "The result")
    if isinstance(outcome, outcomes.Raised):
        raise outcome.error
    return list(outcome.value)


def parts_of(value: Any, limit: int = 200) -> Iterator[Any]:
    """Yield a result and the objects inside it, breadth first, looking at no more than `limit`.

    Numbers, text, classes, functions and modules are left out.
    """
    found, seen = [value], {id(value)}
    for part in found:
        kind = type(part)
        if kind in ATOMS or issubclass(kind, _BY_NAME):
            continue
        yield part
        if kind in (list, tuple):
            inner = part[:limit]
        elif kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            inner = [part.base]
        else:
            inner = gc.get_referents(part)[:limit]
        for other in inner:
            if len(found) < limit and id(other) not in seen:
                seen.add(id(other))
                found.append(other)


def _size_of(piece: Piece) -> int:
    """Estimate a piece's size in bytes, from a sample of its results."""
    if not isinstance(piece, list):
        return len(piece)
    sample = piece[:: len(piece) // 16 + 1]
    size = sum(sys.getsizeof(value) for value in sample if type(value) in ATOMS)
    for part in (part for value in sample for part in parts_of(value)):
        if type(part).__name__ in ("ndarray", "Tensor"):
            size += getattr(part, "nbytes", 0)
        else:  # A container's size is guessed from its length.
            size += _ENTRY_BYTES * (len(part) if type(part) in (list, tuple, dict, set) else 1)
    return size * len(piece) // max(1, len(sample))


class PartialResults:
    """The results of one map's finished items.

    A pool's map holds all its results anyway. An executor's map `streams`: it lets go of each
    result as that is read, so only a limited number of bytes are kept for it.
    """

    def __init__(self, *, streams: bool, limit: int = _STREAMED_BYTES) -> None:
        self.streams, self._limit = streams, limit
        self.pieces: dict[int, Piece] = {}  # By the index of the first item.
        self._room, self._left_out, self._has_failed = limit, False, False

    def add(self, index: int, piece: Piece) -> None:
        if self.streams:
            if (size := _size_of(piece) + _ENTRY_BYTES) > self._room:
                self._left_out = True
                return
            self._room -= size
            piece = piece[:]  # The executor empties its list as it goes.
        self.pieces[index] = piece

    def discard(self) -> None:
        """Drop the results, and let them never take the place of an earlier failure's."""
        self.pieces, self._room, self._has_failed = {}, 0, True

    def mark_incomplete(self, error: BaseException | None = None) -> None:
        """Have `partial_results` return these results, and say so in a note on `error`."""
        if error is not None:
            inputs.add_note(error, NOTE)
        if not self._has_failed:
            self._has_failed = True
            last[:] = [self]

    def results(self) -> dict[int, object]:
        found: dict[int, object] = {}
        for index, piece in self.pieces.copy().items():
            try:
                values = read(piece)
            except Exception as error:
                journal.say(f"results from index {index} could not be read: {one_line(error)}")
            else:
                found.update(enumerate(values, index))
                if self.pieces.get(index) is piece:  # A running map may have replaced it.
                    self.pieces[index] = values
        if self._left_out:
            journal.say(
                "some results are missing: a call whose results are read as they come keeps only "
                f"{self._limit >> 20} MB. Pool.map keeps them all, as does a list of futures."
            )
        return dict(sorted(found.items()))


# Holds the last map that did not finish, if any. Unloading mpnb clears it.
last: list[PartialResults] = []


def partial_results(running: object = None) -> dict[int, Any]:
    """Return `{index: result}` for the finished items of a `map`, a `starmap` or a joblib call.

    `running` is what `map_async` or `starmap_async` returned. Without it, this is about the last
    one that raised, lost a worker, or was stopped or interrupted. If there has been none, the
    dictionary is empty.
    """
    if running is None:
        return last[-1].results() if last else {}
    if results := getattr(running, "_mpnb_results", None):
        return dict(results.results())
    if getattr(running, "_chunksize", None) == 0:  # A map of no items.
        return {}
    raise TypeError(
        "partial_results takes what a process pool's map_async or starmap_async returned, "
        f"and not this {type(running).__name__}."
    )
