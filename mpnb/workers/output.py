"""Carries what workers print to the cell that gave them the work."""

from __future__ import annotations

import codecs
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable

from mpnb.base import threads
from mpnb.base.host import Origin, host
from mpnb.system import Handle, read_available, wait_readable

BURST = 400_000  # Characters that a cell's workers may print at once,
PER_SECOND = 20_000  # and how fast that allowance grows back.
_TAIL = 1500
_INTERVAL = 0.05  # Jupyter drops output that comes in too many messages.
_OVERWRITTEN = re.compile(r"(?:\r[^\r\n]*)+(?=\r[^\r\n])")


class Stream:
    """One of a worker's pipes."""

    def __init__(self, reader: Handle, name: str, origin: Origin, label: str = "") -> None:
        self.reader, self.name, self.origin, self.label = reader, name, origin, label
        self.text = ""
        self.has_waited = False
        self.in_mid_line = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> bool:
        """Take in what is waiting. Returns whether there was any."""
        for count in range(4):
            data = read_available(self.reader)
            if data is None:
                self.reader.close()
            if not data:
                return count > 0
            self.text += self._decoder.decode(data)
        return True

    def take(self, everything: bool) -> str:
        """Whole lines. The start of one waits a turn, so that workers' lines do not mix."""
        cut = len(self.text) if everything or self.has_waited else self.text.rfind("\n") + 1
        text, self.text = self.text[:cut], self.text[cut:]
        self.has_waited = bool(self.text)
        if "\r" in text:  # A progress bar: only its latest state is worth sending.
            text = _OVERWRITTEN.sub("", text.replace("\r\n", "\n"))
        if self.label and text:
            labelled = re.sub(r"(?<=[\r\n])(?=[^\r\n])", self.label, text)
            starts_line = not self.in_mid_line and text[0] not in "\r\n"
            text = self.label * starts_line + labelled
        if text:
            self.in_mid_line = not text.endswith("\n")
        return text


class _Allowance:
    def __init__(self) -> None:
        self.left, self.as_of = float(BURST), time.monotonic()
        self.lines_cut, self.tail = 0, ""
        self.unfinished_line: weakref.ref[Stream] | None = None

    def admit(self, text: str) -> str:
        now = time.monotonic()
        self.left = min(BURST, self.left + (now - self.as_of) * PER_SECOND)
        self.as_of = now
        if self.tail and self.left - len(text) > 2 * PER_SECOND:
            text = self.confess() + text
        room = 0 if self.tail else max(0, int(self.left))
        if len(text) > room:
            room = text.rfind("\n", 0, room) + 1 or room
            self.lines_cut += text.count("\n", room)
            self.tail = (self.tail + text[max(room, len(text) - _TAIL) :])[-_TAIL:]
        self.left -= min(len(text), room)
        return text[:room]

    def confess(self) -> str:
        if not self.tail:
            return ""
        tail = self.tail if len(self.tail) < _TAIL else self.tail.partition("\n")[2] or self.tail
        cut = self.lines_cut - tail.count("\n")
        self.lines_cut, self.tail = 0, ""
        if cut <= 0 and len(tail) < _TAIL:
            return tail
        amount = f"{cut:,} lines" if cut > 0 else "part of a long line"
        return f"\n[mpnb: workers printed too much to show; cut {amount} here]\n{tail}"


class Pump:
    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._lock = threading.RLock()
        self._running = False
        self._allowances: weakref.WeakKeyDictionary[Origin, _Allowance] = (
            weakref.WeakKeyDictionary()
        )

    def add(self, streams: Iterable[Stream]) -> None:
        with self._lock:
            self._streams += streams
            if not self._running:
                self._running = True
                threads.start("output", self._run, self._fail)

    def _fail(self, error: RuntimeError) -> None:
        """A worker that prints then gets an error, where it would have waited for ever."""
        with self._lock:
            for stream in self._streams:
                stream.reader.close()
            self._streams, self._running = [], False
        threads.report(error)

    def _run(self) -> None:
        shown = 0.0
        while True:
            with self._lock:
                streams = self._streams = [
                    s for s in self._streams if s.reader.value >= 0 or s.text
                ]
                if not streams:
                    self._running = False
                    return
                busy = any([stream.read() for stream in streams])  # noqa: C419 - read them all.
                if time.monotonic() - shown > _INTERVAL or any(
                    len(s.text) > BURST for s in streams
                ):
                    self._show(streams, everything=False)
                    shown = time.monotonic()
            if busy:
                time.sleep(0.001)  # Leaves the lock and the GIL to others during a flood.
            else:
                wait_readable([stream.reader for stream in streams], _INTERVAL)

    def _show(self, streams: Iterable[Stream], everything: bool) -> None:
        pieces: dict[tuple[Origin, str], str] = {}
        for stream in streams:
            if stream.text and (text := stream.take(everything)):
                allowance = self._allowances.setdefault(stream.origin, _Allowance())
                other = allowance.unfinished_line and allowance.unfinished_line()
                if other and other is not stream and other.name == stream.name:
                    text = "\n" * (text[0] not in "\r\n") + text
                allowance.unfinished_line = weakref.ref(stream) if stream.in_mid_line else None
                key = stream.origin, stream.name
                pieces[key] = pieces.get(key, "") + (
                    allowance.admit(text) if host.limits_output else text
                )
        for (origin, name), text in pieces.items():
            if text:
                origin.write(name, text)

    def drain(self, streams: list[Stream]) -> None:
        """Show all that these have written so far."""
        with self._lock:
            for stream in streams:
                stream.read()
            self._show(streams, everything=True)

    def before_cell_ends(self) -> None:
        if self._streams or self._allowances:
            with self._lock:
                self.drain(self._streams)
                for origin, allowance in list(self._allowances.items()):
                    if text := allowance.confess():
                        origin.write("stdout", text)


pump = Pump()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: Pump.__init__(pump))
