"""Shares the one keyboard among debuggers, so that those that stop together take turns.

A debugger sends `ReadLine` again and again until its line has been typed, and `Leave` when it goes
on. The `Console` in the kernel answers. Nothing blocks for long, so a worker can be interrupted or
ended at its prompt like anywhere else.
"""

from __future__ import annotations

import contextlib
import enum
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mpnb.base import journal
from mpnb.base.host import Origin, host
from mpnb.channel import messaging
from mpnb.channel.slot import Slot
from mpnb.output.in_kernel import area

if TYPE_CHECKING:
    from mpnb.channel.messaging import WorkerRecord


_POLL, _POLLS = 0.02, 10  # Seconds between looks at the keyboard, and looks for each request.
_STEP_SECONDS = 3.0  # A step that takes longer loses the turn: it may be waiting for another.
_SILENT_SECONDS = 30.0  # After this, a debugger that no longer asks is taken for gone.
_QUICK_CELL_SECONDS = 0.5  # A later cell that is over by then is not waiting for the worker.

slots: list[Slot] = []  # In a worker, its one slot. `like_a_cell.enter` sets it.


class NoLine(enum.Enum):
    """Why a debugger was given no line."""

    NOT_YET = enum.auto()
    NO_INPUT = enum.auto()
    QUIT = enum.auto()
    INTERRUPTED = enum.auto()


class Stop(NamedTuple):
    """Identifies a debugger, from its breakpoint until it goes on."""

    token: bytes
    name: str
    place: str
    since: float


class Keyboard:
    """Reads lines from a terminal. `mpnb.ipython.breakpoints` has the subclass for a cell.

    It reads byte by byte, so as to take nothing that is for others.
    """

    takes_input = True

    def open(self, prompt: str) -> None:
        host.origin.write("stdout", prompt)

    def poll(self) -> str | NoLine:
        try:
            if not self._has_input():
                return NoLine.NOT_YET
            line = b""
            while not line.endswith(b"\n") and (byte := os.read(0, 1)):
                line += byte
        except OSError:
            return NoLine.NO_INPUT
        if not line:
            return "EOF" if os.isatty(0) else NoLine.NO_INPUT
        return line.decode(os.device_encoding(0) or "utf-8", "replace").rstrip("\r\n")

    def _has_input(self) -> bool:
        if sys.platform == "win32":
            import msvcrt

            return msvcrt.kbhit() or not _is_console()
        return bool(select.select([0], [], [], 0)[0])


def _is_console() -> bool:
    return os.device_encoding(0) is not None and os.isatty(0)


@dataclass
class _Turn:
    """A claim on the keyboard, which is either held or waiting."""

    stop: Stop | None  # None for the cell's own `input`.
    worker: WorkerRecord | None
    origin: Origin  # The cell that gave the work.
    heard: float  # When the debugger last asked.
    is_open: bool = False  # Whether its prompt is showing.

    @property
    def is_over(self) -> bool:
        if self.worker and (self.worker.ended.is_set() or self.worker.ended_by):
            return True
        patience = _SILENT_SECONDS if self.is_open else _STEP_SECONDS
        return self.stop is not None and time.monotonic() - self.heard > patience


class Console:
    """Gives out turns at the keyboard, in the kernel or in a script.

    In its methods, `worker` is None for a task that runs in this process.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._keyboard = Keyboard()
        self._is_attended = True  # Whether a cell is running, in which a prompt can open.
        self._began = 0.0  # When that cell began.
        self._turn: _Turn | None = None
        self._waiting: dict[Stop, _Turn] = {}
        self._interrupted_at = 0.0
        # By cell and then by group of workers: how the user left the debugger. Later tasks of that
        # work get the same answer, so that the user need not leave once for each.
        self._left_by: weakref.WeakKeyDictionary[Origin, dict[str, NoLine]] = (
            weakref.WeakKeyDictionary()
        )

    def is_taken(self) -> bool:
        turn = self._turn
        return turn is not None and not turn.is_over

    def has_waiting(self) -> bool:
        """Whether any debugger is at its prompt, or is waiting for its turn."""
        with self._lock:
            self._waiting = {s: turn for s, turn in self._waiting.items() if not turn.is_over}
            return bool(self._waiting) or self.is_taken()

    def begin_cell(self, keyboard: Keyboard | None) -> None:
        """Use this cell's keyboard from now on. With None, no cell will read for one again."""
        if keyboard is None:
            keyboard = Keyboard()
            keyboard.takes_input = False
        with self._lock:
            self._keyboard, self._is_attended, self._began = keyboard, True, time.monotonic()

    def end_cell(self) -> None:
        """Wait until the debugger that has the turn is done: no prompt works once its cell ends."""
        while True:
            with self._lock:
                if not self.is_taken():
                    self._turn, self._is_attended = None, False
                    return
            time.sleep(_POLL)

    def interrupt(self) -> None:
        """Make every debugger that has stopped give up."""
        with self._lock:
            for turn in filter(None, [self._turn, *self._waiting.values()]):
                self._left_by.setdefault(turn.origin, {})[_group(turn.worker)] = NoLine.INTERRUPTED
            self._turn, self._interrupted_at = None, time.time()
            self._waiting.clear()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Wait for a turn and hold it, for the cell's own `input`."""
        own = _Turn(None, None, host.origin, 0)
        try:
            while self._turn is not own:
                with self._lock:
                    if not self.is_taken():
                        self._turn = own
                time.sleep(0 if self._turn is own else _POLL)
            yield
        finally:
            if self._turn is own:
                self._turn = None

    def read(self, stop: Stop, text: str, worker: WorkerRecord | None) -> str | NoLine:
        """Wait briefly for a debugger's line. `text` is its output, which ends in the prompt."""
        for _ in range(_POLLS):
            with self._lock:
                line = self._try_to_read(stop, text, worker)
                if line is not NoLine.NOT_YET:
                    self._waiting.pop(stop, None)
                    return line
            time.sleep(_POLL)
        return NoLine.NOT_YET

    def _try_to_read(self, stop: Stop, text: str, worker: WorkerRecord | None) -> str | NoLine:
        """Take the turn if it is free, open the prompt if need be, and look once for a line."""
        origin, now = (worker and worker.origin) or host.origin, time.monotonic()
        if stop.since < self._interrupted_at:
            return NoLine.INTERRUPTED
        if reason := self._left_by.get(origin, {}).get(_group(worker)):
            return reason
        # The work is an earlier cell's, and the running cell may be over in a moment.
        is_early = origin is not host.origin and now - self._began < _QUICK_CELL_SECONDS
        if not (self._keyboard.takes_input or (is_early and stop in self._waiting)):
            return NoLine.NO_INPUT
        turn = self._turn
        if not (turn and turn.stop == stop):
            if stop not in self._waiting and not self._is_attended:
                text = f"{stop.name} has stopped at {stop.place}. For its prompt, run %mpnb debug."
                journal.say(text, origin)
            self._waiting[stop] = _Turn(stop, worker, origin, now)
            if self.is_taken() or is_early or not self._is_attended:
                return NoLine.NOT_YET
            turn = self._turn = self._waiting.pop(stop)
            if worker:
                worker.direct_output(host.origin)
                text = f"[{stop.name}]\n{text}"
        turn.heard = now
        if not turn.is_open:
            output, newline, prompt = text.rpartition("\n")
            self._write(output + newline, worker)
            self._keyboard.open(prompt)
        line = self._keyboard.poll()
        turn.is_open, turn.heard = line is NoLine.NOT_YET, time.monotonic()
        return line

    def leave(self, stop: Stop, text: str, worker: WorkerRecord | None, *, has_quit: bool) -> None:
        """Show a debugger's last output, and end its turn."""
        with self._lock:
            self._waiting.pop(stop, None)
            if not (turn := self._turn) or turn.stop != stop:
                return
            self._write(text, worker)
            self._turn = None
            if has_quit:
                self._left_by.setdefault(turn.origin, {})[_group(worker)] = NoLine.QUIT

    def _write(self, text: str, worker: WorkerRecord | None) -> None:
        if worker:
            worker.drain()
        if text:
            host.origin.write("stdout", text)


def _group(worker: WorkerRecord | None) -> str:
    return str(worker.title) if worker else ""


console = Console()
area.prompt_checks.append(console.is_taken)


class ReadLine(messaging.WorkerRequest[str | NoLine]):
    """Asks for a line for a debugger. Each process passes it up, until it reaches the console."""

    stop: Stop
    text: str

    def answer_for(self, worker: WorkerRecord | None) -> str | NoLine:
        if not (parent := messaging.parent()):
            return console.read(self.stop, self.text, worker)
        slots[0].paused = 1
        line: str | NoLine = NoLine.QUIT
        try:
            line = parent.ask(self)
        finally:
            slots[0].paused = worker is None or line is NoLine.NOT_YET
        return line


class Leave(messaging.WorkerRequest[None]):
    """Says that a debugger has gone on or quit. It is passed up as `ReadLine` is."""

    stop: Stop
    text: str
    has_quit: bool

    def answer_for(self, worker: WorkerRecord | None) -> None:
        if parent := messaging.parent():
            slots[0].paused = 0
            parent.ask(self)
        else:
            console.leave(self.stop, self.text, worker, has_quit=self.has_quit)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: Console.__init__(console))


def is_default_hook(hook: object) -> bool:
    """Whether a breakpoint hook is one that the user did not choose.

    ipykernel imports debugpy, which puts in its own.
    """
    home = str(getattr(hook, "__module__", ""))
    return hook is sys.__breakpointhook__ or home.startswith(("debugpy", "pydevd", "mpnb."))
