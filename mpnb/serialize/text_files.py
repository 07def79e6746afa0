"""What an open text file knows and does not tell: its newline rule, and the text it read ahead."""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import functools
import gc
import io
from pickle import PicklingError, UnpicklingError
from typing import Any, NamedTuple

_PIECE = 1 << 20


class Position(NamedTuple):
    cookie: int | None  # From `tell`, which `next` turns off.
    end: int  # How many bytes have been decoded.
    ahead: str  # The text from those that has not been given out yet.


def _words(text: io.TextIOWrapper) -> list[int]:
    count = io.TextIOWrapper.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    return list((ctypes.c_size_t * count).from_address(id(text)))


def _strings(text: io.TextIOWrapper) -> dict[int, str]:
    return {id(part): part for part in gc.get_referents(text) if type(part) is str}


@functools.cache
def _layout() -> tuple[int, int]:
    """Which words of the C struct hold the rule and the decoded text, found on a known file."""
    sample = io.TextIOWrapper(io.BytesIO(b"x" * 100), "ascii", newline="\r\n")
    sample.read(37)
    words, strings = _words(sample), _strings(sample)
    values = [strings.get(word) for word in words]
    with contextlib.suppress(ValueError):
        rule, decoded = values.index("\r\n"), values.index("x" * 100)
        if words[decoded + 1] == 37:
            return rule, decoded
    raise PicklingError("this version of Python hides the options of an open text file")


def newline_of(text: io.TextIOWrapper) -> str | None:
    # A word is only compared with the addresses of known objects. It is never followed.
    address = _words(text)[_layout()[0]]
    return _strings(text)[address] if address else None


def position_of(text: Any) -> Position:
    index = _layout()[1]
    address, used = _words(text)[index : index + 2]
    ahead = _strings(text)[address][used:] if address else ""
    try:
        cookie = text.tell()
    except OSError:
        cookie = None
    end = text.buffer.tell()
    # A `flush` after `next` makes `tell` answer again, as if nothing had been read ahead.
    return Position(None if ahead and cookie == end else cookie, end, ahead)


def resume(text: io.TextIOWrapper, position: Position) -> None:
    if position.cookie is None or not _continues(text, position.cookie, position.ahead):
        left = _count_characters(text, position.end) - len(position.ahead)
        text.seek(0)
        while left > 0 and (piece := text.read(min(left, _PIECE))):
            left -= len(piece)
        if left or not _continues(text, text.tell(), position.ahead):
            name = getattr(text, "name", "a text file")
            raise UnpicklingError(f"{name} has changed since the notebook read from it")


def _continues(text: io.TextIOWrapper, cookie: int, ahead: str) -> bool:
    text.seek(cookie)
    found = text.read(len(ahead))
    text.seek(cookie)
    return found == ahead


def _count_characters(text: Any, end: int) -> int:
    decoder: Any = codecs.getincrementaldecoder(text.encoding)(text.errors or "strict")
    if not (newline := newline_of(text)):
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    text.seek(0)
    count = 0
    while end > 0 and (piece := text.buffer.read(min(end, _PIECE))):
        end -= len(piece)
        count += len(decoder.decode(piece))
    return count
