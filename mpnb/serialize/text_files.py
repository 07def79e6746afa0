"""What an open text file knows and does not tell: its newline rule, and its position."""

from __future__ import annotations

import codecs
import contextlib
import gc
import io
from pickle import PicklingError
from typing import Any

_PIECE = 1 << 20
_NEWLINES = ("", "\n", "\r", "\r\n")


def _rule_and_text(text: io.TextIOWrapper) -> tuple[str | None, str]:
    """Its newline rule, and the last piece that it decoded, any part of which it has given out.

    The collector is shown each of these that it has, between its encoding and its error handler.
    """
    parts = gc.get_referents(text)
    strings = [part for part in parts if type(part) is str][1:-1]
    decoder = next((part for part in parts if type(part) is io.IncrementalNewlineDecoder), None)
    if decoder is None:
        has_rule = bool(strings) and strings[0] in _NEWLINES
    else:
        has_rule = len(strings) == 2 or (strings == [""] and not _translates(decoder))
    return strings[0] if has_rule else None, "".join(strings[has_rule:])


def _translates(decoder: io.IncrementalNewlineDecoder) -> bool:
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


def _can_tell(text: Any) -> bool:
    """`next` turns `tell` off. A `flush` makes it answer again, as if nothing was read ahead."""
    try:
        return bool(text.tell() != text.buffer.tell() or not _decoded(text))
    except OSError:
        return False


def position_of(text: Any) -> int:
    """What `seek` takes."""
    if not _can_tell(text):
        _find_position(text)
    return int(text.tell())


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
