"""The kernel's record of a worker on a cluster, and stand-ins for what a local one shares with it.

`RemoteProcess` takes the place of a `Child`, and has the worker's channels, output and slot. They
are fed by the machine's thread, in the order of the agent's reports. So when a message arrives, the
slot and the output are at least as new as it is, as they are for a local worker.
"""

from __future__ import annotations

import collections
import contextlib
import multiprocessing.process
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

from mpnb.base import threads
from mpnb.base.host import Origin, host
from mpnb.base.options import options
from mpnb.channel.slot import NO_ITEM, Slot
from mpnb.clusters import protocol
from mpnb.clusters.in_kernel.machine import Machine
from mpnb.clusters.in_kernel.shipping import Shipper
from mpnb.clusters.in_kernel.turns import Turns
from mpnb.namespace import scripts
from mpnb.output.in_kernel.pump import Stream
from mpnb.serialize.regions import Region
from mpnb.start.in_kernel import popen
from mpnb.state import other_picklers
from mpnb.system import UNKNOWN_EXIT, Channel, Child, Flag, Handle
from mpnb.workers import crash, environment
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Usage, Worker
from mpnb.workers.messages import StartupData

LOST = "lost machine"  # A value of `Worker.ended_by`.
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


class RemoteWorker(Worker):
    """A worker whose process is on a cluster."""

    def __init__(self, name: str, group: Group, remote: RemoteProcess) -> None:
        self.host, self.remote = remote.machine.host, remote
        child, control = cast(Child, remote), cast(Channel, remote.control)
        super().__init__(name, group, child, control, remote.slot, None)
        self.streams, self.work = list(remote.streams), cast(Channel, remote.work)

    @property
    def usage(self) -> Usage:
        return self.remote.usage

    def nudge(self, request: Literal["stack", "interrupt"]) -> None:
        self.remote.signal(request)

    def ask_for_stack(self) -> None:
        self.remote.stacks.clear()
        self.nudge("stack")

    def stack(self, deadline: float | None = None) -> str:
        """Return the worker's stack. With no `deadline`, wait until it comes or the worker ends.

        A slot that has stood still may only mean a machine that is cut off. So a timeout, which
        asks for the stack, is not put down to the item until the machine has answered.
        """
        if deadline is None:
            self.ask_for_stack()
        remote = self.remote
        while not remote.stacks and time.monotonic() < (deadline or float("inf")):
            if remote.wait(0.005) is not None:
                break
        return crash.stack_text("".join(remote.stacks.copy()))

    def _after_exit(self, exit_code: int) -> None:
        if self.remote.is_lost:
            self.ended_by = self.ended_by or LOST
        super()._after_exit(exit_code)

    def _last_traces(self, exit_code: int, group: Group) -> tuple[str, str, str]:
        ending = self.remote.ending
        assert ending
        return ending.dump, ending.finding, ending.cause


class RemotePopen(popen.Popen):
    """Starts a pool's worker on a machine. `index` is its place among that pool's there."""

    def __init__(
        self,
        process: Any,
        group: Group,
        index: int,
        variables: dict[str, str],
        remote: RemoteProcess,
    ) -> None:
        vars(process).pop("_Popen", None)
        package, theirs = popen.package_of(process), remote.machine.description
        # The kernel's own key opens its managers, and its folder is of no use there.
        key = multiprocessing.process.AuthenticationString(os.urandom(32))  # type: ignore[attr-defined]
        process._config = {"authkey": key, "semprefix": "/mp", "daemon": process.daemon}
        preparation = popen.preparation_for(package, process) | {
            "authkey": bytes(key),
            "sys_path": theirs.path,
            "dir": theirs.working_folder,
            "orig_dir": theirs.working_folder,
            "start_method": "spawn",
        }
        ours, process._parent_pid = process._parent_pid, theirs.pid
        try:
            snapshot, pickle_key = popen.snapshot_for(process, group)
        finally:
            process._parent_pid = ours
        settings = environment.for_cluster(index, variables)
        contents = {key: pickled.contents for key, pickled in snapshot.pickles.items()}
        script = scripts.running()
        remote.start(settings.variables | {"PYTHONHASHSEED": settings.hash_seed})
        worker = RemoteWorker(process.name, group, remote)
        slot, work = Handle(-1), Handle(-1)  # The agent sends the real ones in their places.
        startup = StartupData(
            package, group.kind, theirs.pid, preparation, options, settings, slot,
            remote.dump_path, work, {}, snapshot.manifest, contents, pickle_key,
            script.heading if script else None, other_picklers.dills_main(), host.front_end,
            theirs.folder,
        )  # fmt: skip
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(remote.kill)
            worker.attend([startup], snapshot)
            on_failure.pop_all()
        group.started += 1
        self.method, self.worker, self.work = group.method, worker, worker.work
        self.pid, self.sentinel, self._child = remote.pid, remote.sentinel, worker.child
