"""Reads workers' pipes, and carries what they print to the cell that gave them the work."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator

from mpnb.base import threads
from mpnb.base.host import Origin
from mpnb.output.in_kernel.area import BURST, OutputArea
from mpnb.system import Handle, read_available, wait_readable

_INTERVAL = 0.05  # Jupyter drops output that comes in too many messages.
# The states of a line that a later carriage return writes over.
_OVERWRITTEN = re.compile(r"(?:\r[^\r\n]*)+(?=\r[^\r\n])")


class Stream:
    """The kernel's end of a worker's stdout or stderr. `label` goes before each line."""

    def __init__(self, reader: Handle, name: str, origin: Origin, label: str = "") -> None:
        self.reader, self.name, self.origin, self.label = reader, name, origin, label
        self.source = 0  # The worker's number in an `OutputArea`, the same for both of its pipes.
        self.text = ""  # Read, and not yet taken.
        self.has_waited = False  # Whether the last `take` left part of a line behind.
        self.in_mid_line = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def is_open(self) -> bool:
        return self.reader.value >= 0

    def _read_available(self) -> bytes | None:
        return read_available(self.reader)

    def read(self) -> bool:
        """Take in what is waiting. Returns whether there was any."""
        for count in range(4):
            data = self._read_available()
            if data is None:
                self.reader.close()
            if not data:
                return count > 0
            self.text += self._decoder.decode(data)
        return True

    def take(self, everything: bool) -> str:
        """Remove and return the text that is ready to show: whole lines, or `everything`.

        The start of a line waits one turn for its end, so that workers' lines do not mix.
        """
        cut = len(self.text) if everything or self.has_waited else self.text.rfind("\n") + 1
        text, self.text = self.text[:cut], self.text[cut:]
        self.has_waited = bool(self.text)
        if "\r" in text:  # A progress bar: only its latest state is worth sending.
            text = _OVERWRITTEN.sub("", text.replace("\r\n", "\n"))
        if self.label and text:
            labelled = re.sub(r"(?<=[\r\n])(?=[^\r\n])", self.label, text)
            starts_line = not self.in_mid_line and text[0] not in "\r\n"
            text = self.label + labelled if starts_line else labelled
        if text:
            self.in_mid_line = not text.endswith("\n")
        return text


class Pump:
    """Reads all the workers' pipes, in a thread that runs only while any is open."""

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._lock = threading.RLock()
        self._running = False
        self._areas: weakref.WeakKeyDictionary[Origin, OutputArea] = weakref.WeakKeyDictionary()
        self._sources = itertools.count()

    def add(self, streams: list[Stream]) -> None:
        """Start to read the streams of one worker."""
        with self._lock:
            source = next(self._sources)
            for stream in streams:
                stream.source = source
            self._streams += streams
            if not self._running:
                self._running = True
                threads.start("output", self._run, self._fail)

    def is_held_here(self) -> bool:
        """Whether this thread holds the pump's lock.

        The collector can run anyone's finalizer in a thread that is carrying output.
        """
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _fail(self, error: RuntimeError) -> None:
        """Close every pipe, after the thread has failed.

        A worker that prints then gets an error, where it would have waited for ever.
        """
        with self._lock:
            for stream in self._streams:
                stream.reader.close()
            self._streams, self._running = [], False
        threads.report(error)

    def _run(self) -> None:
        shown = 0.0
        while True:
            with self._lock:
                streams = self._streams = [s for s in self._streams if s.is_open or s.text]
                if not streams:
                    for area in list(self._areas.values()):
                        area.flush(redraw=True, update=True)
                    self._running = False
                    return
                busy = any([stream.read() for stream in streams])  # noqa: C419 - read them all.
                is_due = time.monotonic() - shown > _INTERVAL
                if is_due or any(len(stream.text) > BURST for stream in streams):
                    self._gather(streams, everything=False)
                    for area in list(self._areas.values()):
                        area.flush()
                    shown = time.monotonic()
            if busy:
                time.sleep(0.001)  # Leaves the lock and the GIL to others during a flood.
            else:
                wait_readable([stream.reader for stream in streams], _INTERVAL)

    def _area(self, origin: Origin) -> OutputArea:
        if origin not in self._areas:
            self._areas[origin] = OutputArea(origin)
        return self._areas[origin]

    def _gather(self, streams: Iterable[Stream], everything: bool) -> None:
        """Move the streams' text to their cells' areas."""
        for stream in streams:
            if stream.text and (text := stream.take(everything)):
                area, writer = self._area(stream.origin), (stream.source, stream.name)
                other = area.unfinished_line
                interrupts_line = other and other != writer and other[1] == stream.name
                if interrupts_line and text[0] not in "\r\n":
                    text = "\n" + text
                area.write(*writer, text)
                area.unfinished_line = writer if stream.in_mid_line else None

    def _catch_up(self, streams: list[Stream]) -> None:
        for stream in streams:
            stream.read()
        self._gather(streams, everything=True)

    def drain(self, streams: list[Stream]) -> None:
        """Show all that one worker's streams have written so far."""
        with self._lock:
            self._catch_up(streams)
            if streams and (area := self._areas.get(streams[0].origin)):
                area.flush(redraw=True)  # Later, it would wipe what the cell prints next.

    @contextlib.contextmanager
    def after_text(self, streams: list[Stream]) -> Iterator[OutputArea]:
        """Give a worker's area for its other output, after taking in what it has printed."""
        with self._lock:
            self._catch_up(streams)
            area = self._area(streams[0].origin)
            yield area
            area.flush()

    def before_cell_ends(self) -> None:
        """Show all that every worker has written, and all that any area has held back."""
        if self._streams or self._areas:
            with self._lock:
                self._catch_up(self._streams)
                in_use = {stream.origin for stream in self._streams if stream.is_open}
                for origin, area in list(self._areas.items()):
                    area.finish()
                    if origin not in in_use:
                        area.forget()


pump = Pump()  # One for the process. A forked child starts afresh, as it has no thread.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: Pump.__init__(pump))
