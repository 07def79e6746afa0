"""What an open text file knows and does not tell: its newline rule, and the text it read ahead."""

from __future__ import annotations

import codecs
import contextlib
import gc
import io
from pickle import PicklingError, UnpicklingError
from typing import Any, NamedTuple

_PIECE, _AHEAD = 1 << 20, 256
_NEWLINES = ("", "\n", "\r", "\r\n")


class Position(NamedTuple):
    cookie: int  # From `tell`.
    ahead: str  # The text that comes next, by which to know that the file has not changed.


def _strings(text: io.TextIOWrapper) -> list[str]:
    """Its encoding, its newline rule unless that is None, its error handler, and what it read."""
    return [part for part in gc.get_referents(text) if type(part) is str]


def newline_of(text: io.TextIOWrapper) -> str | None:
    second = _strings(text)[1]
    return second if second in _NEWLINES else None


def _decoded(text: io.TextIOWrapper) -> str:
    """The last piece that it decoded, of which it may have given out any part."""
    return "".join(_strings(text)[2 + (newline_of(text) is not None) :])


def _can_tell(text: Any) -> bool:
    """`next` turns `tell` off. A `flush` makes it answer again, as if nothing was read ahead."""
    try:
        return bool(text.tell() != text.buffer.tell() or not _decoded(text))
    except OSError:
        return False


def position_of(text: Any) -> Position:
    if not _can_tell(text):
        _find_position(text)
    cookie = text.tell()
    ahead = text.read(_AHEAD) if _decoded(text) else ""
    if ahead:
        text.seek(cookie)
    return Position(cookie, ahead)


def _find_position(text: Any) -> None:
    """Leave it where it is, but able to tell where that is."""
    end, decoded = text.buffer.tell(), _decoded(text)
    try:
        count, last = _decode_until(text, end, len(decoded))
    finally:
        text.buffer.seek(end)
    if last != decoded:
        raise PicklingError("it has changed since the notebook read from it")
    # What it gives before it turns to the file again is what it had read ahead.
    with contextlib.suppress(UnicodeError):
        while text.read(1) and text.buffer.tell() == end:
            count -= 1
    text.seek(0)
    while count > 0 and (piece := text.read(min(count, _PIECE))):
        count -= len(piece)


def _decode_until(text: Any, end: int, kept: int) -> tuple[int, str]:
    """How many characters come before that byte, and the last of them."""
    decoder: Any = codecs.getincrementaldecoder(text.encoding)(text.errors or "strict")
    if not (newline := newline_of(text)):
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    text.buffer.seek(0)
    count, last = 0, ""
    while end > 0 and (piece := text.buffer.read(min(end, _PIECE))):
        end -= len(piece)
        count += len(new := decoder.decode(piece))
        last = (last + new)[-kept:] if kept else ""
    return count, last


def resume(text: io.TextIOWrapper, position: Position) -> None:
    text.seek(position.cookie)
    if text.read(len(position.ahead)) != position.ahead:
        name = getattr(text, "name", "a text file")
        raise UnpicklingError(f"{name} has changed since the notebook read from it")
    text.seek(position.cookie)
