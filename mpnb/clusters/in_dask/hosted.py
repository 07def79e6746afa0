"""Starts one mpnb worker on a cluster's machine, and stands in for its parent there.

The kernel cannot share a pipe or memory with that worker, so a `HostedWorker` holds those ends. It
has a thread to read each channel and one to write it, so that a slow worker blocks nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable

import psutil

from mpnb.base import threads
from mpnb.channel import slot as slots
from mpnb.clusters import protocol
from mpnb.clusters.protocol import ChannelName, Report
from mpnb.system import (
    HUNG_UP,
    Channel,
    machine,
    nudge,
    output_pipe,
    read_available,
    start_python,
)
from mpnb.system.janitor import Janitor, python_command
from mpnb.workers import dumps

_MOST_UNREPORTED = 1 << 20  # Bytes of one stream. Beyond this, a worker that prints has to wait.
# A batch system ends a job by terminating all its processes. So a worker's death by that signal is
# reported only after so many seconds, by when it would count as the loss of the whole machine.
_GRACE = 3.0


class HostedWorker:
    """One worker's process. `report` may be called from any of its threads."""

    def __init__(
        self,
        number: int,
        flags: list[str],
        variables: dict[str, str],
        janitor: Janitor,
        report: Callable[[Report], None],
    ) -> None:
        self.number, self._janitor, self._report = number, janitor, report
        self.dump_path = os.path.join(janitor.folder(), f"{number}.stacks")
        self._kills_before = machine.out_of_memory_kills()
        self._slot, slot_handle = slots.create()
        control, their_control = Channel.pair()
        work, their_work = Channel.pair()
        self.readers, writers = zip(output_pipe(), output_pipe(), strict=True)
        command = python_command("mpnb.entry", sys.executable, *flags)
        self.child = start_python(command, {**os.environ, **variables}, their_control, writers)
        for handle in their_control, *writers:
            handle.close()
        janitor.watch_descendants(self.child.pid)
        control.peer = work.peer = self.child.pid
        self._channels: dict[ChannelName, Channel] = {"control": control, "work": work}
        self._outgoing = {name: queue.SimpleQueue[bytes | None]() for name in self._channels}
        self._startup_handles = [slot_handle, their_work]  # In the order of `StartupData`'s fields.
        self._printed = [bytearray(), bytearray()]
        self._last_status: protocol.Status | None = None
        self._usage, self._measured_at = (0.0, 0.0, 0), time.monotonic()
        self._lock = threading.Lock()  # For the output and the slot.
        self._turn_changed = threading.Condition()
        self._last_ended_turn = 0.0
        self._was_dismissed = threading.Event()  # mpnb itself is ending it.
        self.ended = threading.Event()

    def start_threads(self) -> None:
        work_reader = self._start(functools.partial(self._read, "work"))
        for name in self._channels:
            self._start(functools.partial(self._write, name))
        self._start(functools.partial(self._attend, work_reader))

    def _start(self, work: Callable[[], object]) -> threads.Thread:
        return threads.start("hosted worker", work, lambda _: self.child.kill())

    def send(self, channel: ChannelName, data: bytes) -> None:
        self._outgoing[channel].put(data)

    def _write(self, name: ChannelName) -> None:
        with contextlib.suppress(*HUNG_UP):
            while (data := self._outgoing[name].get()) is not None:
                handles = self._startup_handles if name == "control" else []
                self._channels[name].send(data, handles)
                del data
                while handles:
                    handles.pop().close()

    def _read(self, name: ChannelName) -> None:
        with contextlib.suppress(*HUNG_UP):
            while True:
                self._report(
                    protocol.Received(self.number, name, self._channels[name].receive()[0])
                )

    def _attend(self, work_reader: threads.Thread) -> None:
        """Read the control channel until the process ends, and then clear up and report that."""
        try:
            self._read("control")
        finally:
            exit_code = self.child.wait() or 0
            if exit_code == -signal.SIGTERM:
                self._was_dismissed.wait(_GRACE)
            self._janitor.end_descendants(self.child.pid)
            for handle in self._startup_handles.copy():
                handle.close()
            self._channels["work"].hang_up()
            work_reader.join(5)
            for name, channel in self._channels.items():
                self._outgoing[name].put(None)
                channel.close()
            self.end_turn(float("inf"))
            self._report(self._last_report(exit_code))
            self.ended.set()

    def _last_report(self, exit_code: int) -> protocol.Ended:
        dump, finding, cause = dumps.read(self.dump_path), "", ""
        dumps.remove(self.dump_path)
        if exit_code or not self._slot.finished:
            from mpnb.workers import (
                crash,
            )  # Which imports much that the agent has no other use for.

            finding, cause = crash.cause(exit_code, dump, self._kills_before)
        return protocol.Ended(self.number, exit_code, dump, finding, cause)

    def signal(self, command: protocol.Signal) -> None:
        with self._lock:
            is_revoking = self._slot.revoked != command.revoked
            self._slot.revoked, self._slot.interrupted = command.revoked, command.interrupted
            if is_revoking:
                time.sleep(0.001)  # See `Dispatcher.give_back_if_slow`.
        match command.action:
            case "terminate":
                self._was_dismissed.set()
                self.child.terminate()
            case "kill":
                self.kill()
            case "interrupt":
                nudge(self.child, "interrupt")
            case "stack":
                self._start(self._report_stack)

    def kill(self) -> None:
        self._was_dismissed.set()
        self.child.kill()

    def _report_stack(self) -> None:
        dumps.clear(self.dump_path)
        nudge(self.child, "stack")
        dump = dumps.read_when_whole(self.dump_path, time.monotonic() + 0.5, self.ended.is_set)
        self._report(protocol.Stack(self.number, dump))

    def take_turn(self, turn: int) -> None:
        """Keep the calling thread, which is one of Dask's, until the kernel ends this turn."""
        self._report(protocol.TurnBegan(self.number, turn))
        with self._turn_changed:
            self._turn_changed.wait_for(lambda: self._last_ended_turn >= turn)

    def end_turn(self, turn: float) -> None:
        with self._turn_changed:
            self._last_ended_turn = max(self._last_ended_turn, turn)
            self._turn_changed.notify_all()

    def read_output(self, most: float = _MOST_UNREPORTED) -> bool:
        """Take in what the worker has printed, and return whether there was any."""
        is_any = False
        with self._lock:
            for reader, printed in zip(self.readers, self._printed, strict=True):
                while len(printed) < most and (data := read_available(reader)):
                    printed += data
                    is_any = True
        return is_any

    def measure(self) -> None:
        """Read the worker's use of CPU and memory."""
        with contextlib.suppress(psutil.Error, OSError):
            process, now = psutil.Process(self.child.pid), time.monotonic()
            before, seconds = self._usage[0], sum(process.cpu_times()[:4])
            if self._slot.state == slots.BUSY and seconds <= before:  # It may wait for a child.
                seconds += sum(sum(c.cpu_times()[:4]) for c in process.children(recursive=True))
            percent = max(0.0, round(100 * (seconds - before) / (now - self._measured_at), 1))
            self._usage = seconds, percent, machine.private_memory(process.pid)
            self._measured_at = now

    def news(self) -> list[Report]:
        """Return the reports of its slot and its output, if there is anything new in them."""
        self.read_output(2 * _MOST_UNREPORTED)  # A full pipe may hold the end of a task's output.
        with self._lock:
            status = protocol.Status(self.number, bytes(self._slot), self._usage)
            news: list[Report] = [] if status == self._last_status else [status]
            self._last_status = status
            for stream, printed in enumerate(self._printed):
                if printed:
                    news.append(protocol.Printed(self.number, stream, bytes(printed)))
                    printed.clear()
        return news
