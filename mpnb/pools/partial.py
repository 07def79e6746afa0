"""What a `map` had finished when it failed."""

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
_STREAMED_BYTES, _ENTRY_BYTES = 256 << 20, 150
_BY_NAME = type, FunctionType, BuiltinFunctionType, ModuleType

# The results of some items in a row, or their outcome's pickle, which is read only if needed.
Piece = list[Any] | bytes | bytearray


def read(piece: Piece) -> list[Any]:
    if isinstance(piece, list):
        return piece
    outcome = outcomes.read(bytes(piece), [], "The result")
    if isinstance(outcome, outcomes.Raised):
        raise outcome.error
    return list(outcome.value)


def parts_of(value: Any, limit: int = 200) -> Iterator[Any]:
    """The first objects in a result, without its numbers, text and definitions."""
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
    if not isinstance(piece, list):
        return len(piece)
    sample = piece[:: len(piece) // 16 + 1]
    size = sum(sys.getsizeof(value) for value in sample if type(value) in ATOMS)
    for part in (part for value in sample for part in parts_of(value)):
        if type(part).__name__ in ("ndarray", "Tensor"):
            size += getattr(part, "nbytes", 0)
        else:  # With what it holds, roughly.
            size += _ENTRY_BYTES * (len(part) if type(part) in (list, tuple, dict, set) else 1)
    return size * len(piece) // max(1, len(sample))


class Finished:
    """One map's finished items.

    A pool's map holds all its results anyway. An executor's lets go of each as it is read, so
    where it `streams`, only so many bytes are kept.
    """

    def __init__(self, *, streams: bool) -> None:
        self.streams = streams
        self.pieces: dict[int, Piece] = {}  # By the index of the first item.
        self._room, self._left_out, self._has_failed = _STREAMED_BYTES, False, False

    def add(self, index: int, piece: Piece) -> None:
        if self.streams:
            if (size := _size_of(piece) + _ENTRY_BYTES) > self._room:
                self._left_out = True
                return
            self._room -= size
            piece = piece[:]  # The executor empties its list as it goes.
        self.pieces[index] = piece

    def cut_short(self, error: BaseException | None = None) -> None:
        if error is not None:
            inputs.add_note(error, NOTE)
        if not self._has_failed:
            self._has_failed, last[:] = True, [self]

    def results(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for index, piece in self.pieces.copy().items():
            try:
                self.pieces[index] = values = read(piece)
            except Exception as error:
                journal.say(f"results from index {index} could not be read: {one_line(error)}")
            else:
                found.update(enumerate(values, index))
        if self._left_out:
            journal.say(
                f"some results are missing: an executor's map keeps only {_STREAMED_BYTES >> 20} "
                "MB. Pool.map keeps them all, as does a list of futures from submit."
            )
        return dict(sorted(found.items()))


last: list[Finished] = []


def partial_results() -> dict[int, Any]:
    """`{index: result}` for the finished items of the last `map` or `starmap` that did not finish.

    That is one that raised, lost a worker, or was stopped or interrupted. With none, it is empty.
    """
    return last[-1].results() if last else {}
