"""Stands in, in the kernel, for the process of a worker on a cluster.

`RemoteProcess` takes the place of a `Child`, and has the worker's channels, output and slot. They
are fed by the machine's thread, in the order of the agent's reports. So when a message arrives, the
slot and the output are at least as new as it is, as they are for a local worker.
"""

from __future__ import annotations

import collections
import pickle
import subprocess
import threading
from collections.abc import Callable, Sequence

from mpnb.base import threads
from mpnb.base.host import Origin
from mpnb.channel.slot import NO_ITEM, Slot
from mpnb.clusters import protocol
from mpnb.clusters.in_kernel.machine import Machine
from mpnb.clusters.in_kernel.shipping import Shipper
from mpnb.clusters.in_kernel.turns import Turns
from mpnb.output.in_kernel.pump import Stream
from mpnb.serialize.regions import Region
from mpnb.system import UNKNOWN_EXIT, Flag, Handle
from mpnb.workers.in_kernel.worker import Usage

_PARENTS_FIELDS = Slot.revoked.offset  # Where they begin in a slot. They are the last.
_KILL_PATIENCE = 3.0  # Seconds. A worker that was killed counts as gone by then, heard of or not.


class RelayedChannel:
    """Stands for a `Channel` to a worker on a cluster. It carries regions, and no handles."""

    def __init__(self, send: Callable[[bytes], None], ship: Callable[[Region], None]) -> None:
        self._send, self._ship = send, ship
        self._arrived = collections.deque[bytes]()
        self._changed = threading.Condition()
        self._is_open = True

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        for region in handles:
            if self._is_open and isinstance(region, Region):
                self._ship(region)
        if not self._is_open:
            raise BrokenPipeError
        self._send(data)

    def deliver(self, data: bytes) -> None:
        with self._changed:
            self._arrived.append(data)
            self._changed.notify()

    def is_readable(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._arrived) or not self._is_open, timeout)

    def receive(self) -> tuple[bytes, list[Handle]]:
        if not self._arrived:
            self.is_readable(None)
        if not self._arrived:
            raise EOFError
        return self._arrived.popleft(), []

    def hang_up(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    close = hang_up


class RelayedStream(Stream):
    """A worker's stdout or stderr, whose bytes come in reports. A None among them is its end."""

    def __init__(self, name: str, origin: Origin) -> None:
        super().__init__(Handle(-1), name, origin)
        self.arrived = collections.deque[bytes | None]()

    @property
    def is_open(self) -> bool:
        return not self.arrived or self.arrived[0] is not None

    def _read_available(self) -> bytes | None:
        parts = []
        while self.arrived and (data := self.arrived[0]) is not None:
            parts.append(data)
            self.arrived.popleft()
        return b"".join(parts)


class RemoteProcess:
    """A worker's process on a machine. It has the methods of a `Child`."""

    def __init__(self, machine: Machine, shipper: Shipper, origin: Origin) -> None:
        self.machine, self._shipper = machine, shipper
        self.number, self.pid, self.dump_path = next(machine.numbers), 0, ""
        self.control, self.work = self._channel("control"), self._channel("work")
        self.streams = [RelayedStream(name, origin) for name in ("stdout", "stderr")]
        self.slot, self.usage = Slot(item=NO_ITEM), Usage()
        self.revoked_there = 0  # What the real slot's `revoked` was when the rest was copied.
        self.turns = Turns(machine, self.number)
        self.stacks = collections.deque[str](maxlen=1)
        self.ending: protocol.Ended | None = None
        self.is_lost = False
        self.on_turn: Callable[[], object] = lambda: None
        self._ended, self._flag = threading.Event(), Flag()

    def _channel(self, name: protocol.ChannelName) -> RelayedChannel:
        machine, number, shipper = self.machine, self.number, self._shipper
        return RelayedChannel(
            lambda data: machine.post(protocol.Send(number, name, data)),
            lambda region: shipper.ship(region, machine),
        )

    def start(self, variables: dict[str, str]) -> None:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.machine.add(self.number, self)
        try:
            arguments = pickle.dumps((self.number, flags, variables))
            self.pid, self.dump_path = self.machine.call("start_worker", arguments)
        except BaseException:
            self.machine.processes.pop(self.number, None)
            raise

    def hear(self, report: protocol.Report) -> None:
        match report:
            case protocol.Received(_, channel, data):
                (self.work if channel == "work" else self.control).deliver(data)
            case protocol.Status(_, slot, usage):
                self._copy_slot(Slot.from_buffer_copy(slot))
                self.usage = Usage(*usage)
            case protocol.Printed(_, stream, data):
                self.streams[stream].arrived.append(data)
            case protocol.Stack(_, dump):
                self.stacks.append(dump)
            case protocol.TurnBegan(_, turn):
                self.turns.begin(turn)
                self.on_turn()
            case protocol.Ended():
                self._end(report)

    def _copy_slot(self, theirs: Slot) -> None:
        for name in "since", "item_since":
            if moment := getattr(theirs, name):
                setattr(theirs, name, moment - self.machine.clock_ahead)
        memoryview(self.slot).cast("B")[:_PARENTS_FIELDS] = bytes(theirs)[:_PARENTS_FIELDS]
        self.revoked_there = theirs.revoked

    def lose(self) -> None:
        self.is_lost = self.ending is None
        self._end(protocol.Ended(self.number, UNKNOWN_EXIT, "", "", ""))

    def _end(self, ending: protocol.Ended) -> None:
        self.ending = self.ending or ending
        self.machine.processes.pop(self.number, None)
        for stream in self.streams:
            stream.arrived.append(None)
        self.on_turn = lambda: None
        self._ended.set()
        self._flag.set()
        self.control.hang_up()
        self.work.hang_up()

    @property
    def sentinel(self) -> int:
        return self._flag.handle.value

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        return self.ending.exit_code if self._ended.wait(timeout) and self.ending else None

    def signal(self, action: protocol.Action) -> None:
        slot = self.slot
        self.machine.post(protocol.Signal(self.number, action, slot.revoked, slot.interrupted))

    def terminate(self) -> None:
        self.signal("terminate")

    def kill(self) -> None:
        self.signal("kill")
        threads.start("kill", self._give_up_if_unheard, None)

    def _give_up_if_unheard(self) -> None:
        if not self._ended.wait(_KILL_PATIENCE):
            self.lose()
