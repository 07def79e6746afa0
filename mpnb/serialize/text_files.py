"""Find out what an open text file knows and does not tell: its newline rule, and its position."""

from __future__ import annotations

import codecs
import contextlib
import gc
import io
from pickle import PicklingError
from typing import Any, BinaryIO

_PIECE = 1 << 20
_NEWLINES = ("", "\n", "\r", "\r\n")


def _rule_and_text(text: io.TextIOWrapper) -> tuple[str | None, str]:
    """Return the file's newline rule, and the last piece of text that it decoded.

    The file may have given out any part of that piece. The garbage collector is shown each of the
    two that the file has, between its encoding and its error handler.
    """
    parts = gc.get_referents(text)
    strings = [part for part in parts if type(part) is str][1:-1]
    decoder = next((part for part in parts if type(part) is io.IncrementalNewlineDecoder), None)
    if decoder is None:
        has_rule = bool(strings) and strings[0] in _NEWLINES
    else:
        has_rule = len(strings) == 2 or (strings == [""] and not _translates(decoder))
    if has_rule:
        return strings[0], "".join(strings[1:])
    return None, "".join(strings)


def _translates(decoder: io.IncrementalNewlineDecoder) -> bool:
    """Whether the decoder turns other line endings into a line feed."""
    state = decoder.getstate()
    decoder.setstate((b"", state[1] | 1))  # As if it had held back a carriage return.
    try:
        return decoder.decode(b"", final=True) == "\n"
    finally:
        decoder.reset()
        decoder.setstate(state)


def newline_of(text: io.TextIOWrapper) -> str | None:
    return _rule_and_text(text)[0]


def _decoded(text: io.TextIOWrapper) -> str:
    return _rule_and_text(text)[1]


def _can_tell(text: io.TextIOWrapper[BinaryIO]) -> bool:
    """Whether `tell` gives the true position.

    `next` turns `tell` off. A `flush` makes it answer again, but as if nothing had been read ahead.
    """
    try:
        return bool(text.tell() != text.buffer.tell() or not _decoded(text))
    except OSError:
        return False


def position_of(text: io.TextIOWrapper[BinaryIO]) -> int:
    """Return the file's position, in the form that `seek` takes."""
    if not _can_tell(text):
        _find_position(text)
    return int(text.tell())


def _find_position(text: io.TextIOWrapper[BinaryIO]) -> None:
    """Read the file again up to where it is, so that `tell` works."""
    end, decoded = text.buffer.tell(), _decoded(text)
    try:
        count, last = _decode_until(text, end, len(decoded))
    finally:
        text.buffer.seek(end)
    if last != decoded:
        raise PicklingError("it has changed since the notebook read from it")
    # The characters that come before the buffer's position moves are those that were read ahead.
    with contextlib.suppress(UnicodeError):
        while text.read(1) and text.buffer.tell() == end:
            count -= 1
    text.seek(0)
    while count > 0 and (piece := text.read(min(count, _PIECE))):
        count -= len(piece)


def _decode_until(text: io.TextIOWrapper[BinaryIO], end: int, kept: int) -> tuple[int, str]:
    """Return how many characters come before the byte `end`, and the last `kept` of them."""
    decoder: Any = codecs.getincrementaldecoder(text.encoding)(text.errors or "strict")
    if not (newline := newline_of(text)):
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    text.buffer.seek(0)
    count, last = 0, ""
    while end > 0 and (piece := text.buffer.read(min(end, _PIECE))):
        end -= len(piece)
        new = decoder.decode(piece)
        count += len(new)
        last = (last + new)[-kept:] if kept else ""
    return count, last
