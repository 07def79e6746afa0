"""Spares: processes that have imported the notebook's libraries, and are lent out as workers."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from mpnb.base import threads
from mpnb.base.log import logger
from mpnb.channel import messaging
from mpnb.channel.slot import BUSY, IDLE, STARTING
from mpnb.start import slow_starts
from mpnb.start.in_kernel.interpreters import Started, WarmProcess, pipes, starting
from mpnb.state import imports
from mpnb.state.containers import packed
from mpnb.state.modules import comparison, outlines
from mpnb.system import HUNG_UP, Channel, Child, Flag, Handle, as_descriptor, read_available
from mpnb.system.janitor import janitor
from mpnb.workers.in_kernel.worker import Worker
from mpnb.workers.messages import (
    BecomeSpare,
    Begin,
    CompareImports,
    ImportsCompared,
    Preload,
    Preloaded,
    Reset,
    Retiring,
    TakeCheckpoint,
)

# Seconds that a worker in each state is given to end by itself, when its pool is terminated.
# A busy one is often only reading ahead, as Keras's are, and to replace it would take seconds.
_TO_LEAVE = {STARTING: 1.0, IDLE: 3.0, BUSY: 0.25}


class Life(Child):
    """One worker's time in a spare. Once that is over, nothing reaches the process through it."""

    def __init__(self, spare: Spare, begin: Begin) -> None:
        self._flag = Flag()
        super().__init__(spare.pid, self._flag.handle)
        self.is_last = begin.is_last
        self.begin: Begin | None = begin  # Until the spare has finished its imports.
        self.has_waited = threading.Event()
        self._spare, self._over = spare, threading.Event()
        self._is_reachable = True

    def let_go(self) -> None:
        with self._spare.changed:
            self._is_reachable = False

    def finish(self, exit_code: int) -> None:
        with self._spare.changed:
            if self.returncode is None:
                self.returncode = exit_code
                if begin := self.begin:
                    self._forward_output(begin.output)
                    for handle in begin.channel, *begin.output:
                        handle.close()
                self._flag.set()
                self._over.set()
                self.has_waited.set()

    def _forward_output(self, writers: list[Handle]) -> None:
        """A spare that died before it could begin may have said why."""
        for reader, writer in zip(self._spare.started.output, writers, strict=True):
            if text := read_available(reader):
                with contextlib.suppress(OSError), open(as_descriptor(writer), "wb") as pipe:
                    pipe.write(text[-4000:])

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        # In slices: on Windows, Interrupt cannot break this wait.
        while not self._over.wait(max(0.0, min(left := deadline - time.monotonic(), 0.1))):
            if (exit_code := self._spare.started.child.poll()) is not None and self._is_reachable:
                self.finish(exit_code)
            elif left <= 0.1:
                break
        return self.returncode

    def _reach(self, action: Callable[[Child], object], *, is_fatal: bool) -> None:
        with self._spare.changed:
            if self._is_reachable:
                self._spare.is_spent |= is_fatal
                action(self._spare.started.child)

    def signal(self, number: int) -> None:
        self._reach(lambda child: child.signal(number), is_fatal=False)  # type: ignore[attr-defined,unused-ignore]

    def terminate(self) -> None:
        self._reach(lambda child: child.terminate(), is_fatal=True)

    def kill(self) -> None:
        self._reach(lambda child: child.kill(), is_fatal=True)

    def cancel(self) -> None:
        """If it has not begun, the spare goes on importing, for another."""
        self._spare.take_back(self)


class _HeldChannel(Channel):
    """Windows puts a message's handles in its receiver at once, whether or not it ever reads it."""

    life: Life | None = None

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        if life := self.life:
            life.has_waited.wait()
            if life.begin:
                raise BrokenPipeError
            self.life = None
        super().send(data, handles)


class Spare(WarmProcess):
    role = "spare"

    def __init__(self, device: str | None, on_end: Callable[[Spare], bool]) -> None:
        """`on_end` hears of each life's end, and says whether to stay."""
        super().__init__(device, BecomeSpare())
        self.changed = threading.Condition()
        self.life: Life | None = None
        self.lives = 0
        self.initializers: tuple[object, ...] | None = None  # Once set, it serves only these.
        self.obstacle: slow_starts.Cause | None = None  # Why it could not be used again.
        self._tasks_libraries: dict[str, object] = {}  # The version of each one's file.
        self._variables: dict[str, str] = {}  # As its last worker was given them.
        self._on_end = on_end
        self._requests: collections.deque[Preload | CompareImports] = collections.deque()
        self._is_importing = self._has_checkpoint = self._wants_checkpoint = False
        threads.Thread("mpnb spare", self._listen, self._fail).start_or_raise()

    @property
    def is_ready(self) -> bool:
        return not self._is_importing or self.is_spent

    def is_usable(self, under: object = None) -> bool:
        """A library that a task imported would now be imported afresh, and perhaps differently."""
        files = self._tasks_libraries
        if files and self._variables != os.environ:
            return False
        is_current = all(imports.file_version(file) == version for file, version in files.items())
        return is_current and super().is_usable(under)

    def preload(self, modules: list[str], *, checkpoint: bool) -> None:
        with self.changed:
            if request := self.request_for(modules):
                self._requests.append(request)
            self._wants_checkpoint = checkpoint
            self._advance()

    def compare_imports(self) -> None:
        if offered := outlines.offer():
            with self.changed:
                self._requests.append(CompareImports(offered))
                self._advance()

    def update_containers(self, *, unpacking: bool) -> bool:
        with self.changed:
            if self.life or self._is_importing:
                return False
            return super().update_containers(unpacking=unpacking)

    def wait_until_imported(self, timeout: float) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.is_ready, timeout)

    def lend(self, initializers: tuple[object, ...], *, is_last: bool) -> Started:
        self.initializers, self._variables = initializers or self.initializers, dict(os.environ)
        with starting:
            ours, theirs = Channel.pair()
            readers, writers = pipes(2)
            life = Life(self, Begin(theirs, writers, is_last))
            channel = _HeldChannel(Handle.duplicate(ours.handle.value))
            ours.close()
        channel.peer, channel.life = self.pid, life
        with self.changed:
            self.life = life
            self._advance()
            if self.started.channel.handle.value < 0:  # It has died since it was chosen.
                life.finish(self.started.child.wait() or 0)
        return Started(life, channel, readers)

    def take_back(self, life: Life) -> None:
        with self.changed:
            if not life.begin or self.life is not life:
                return
            self.life = None
        self._end(life, -signal.SIGTERM)

    def _advance(self) -> None:
        """One request at a time, so that the channel is never full."""
        life = self.life
        if self._is_importing or (life and not life.begin):
            return
        with contextlib.suppress(*HUNG_UP):
            if self._requests:
                request, self._is_importing = self._requests.popleft(), True
                self._has_checkpoint &= isinstance(request, CompareImports)
                messaging.send(self.started.channel, request)
            elif not self._has_checkpoint and (
                not life.is_last if life else self._wants_checkpoint
            ):
                self._is_importing = self._has_checkpoint = True
                messaging.send(self.started.channel, TakeCheckpoint())
            elif life and (begin := life.begin):
                life.begin, self.lives = None, self.lives + 1
                life.has_waited.set()
                try:
                    messaging.send(self.started.channel, begin)
                finally:
                    for handle in begin.channel, *begin.output, *self.started.output:
                        handle.close()

    def _listen(self) -> None:
        with contextlib.suppress(*HUNG_UP):
            while True:
                self._hear(messaging.receive(self.started.channel))
        self._bury()

    def _hear(self, message: object) -> None:
        match message:
            case Preloaded() | ImportsCompared():
                if isinstance(message, ImportsCompared):
                    comparison.settle(message.differences)
                with self.changed:
                    self._is_importing = False
                    self._advance()
                    self.changed.notify_all()
            case Reset(files):
                for file in set(files) - self._tasks_libraries.keys():
                    self._tasks_libraries[file] = imports.file_version(file)
                    self.initializers = self.initializers or ()  # One may set what it reads.
                with self.changed:
                    life, self.life = self.life, None
                assert life
                self._containers = packed.tokens_for_workers()
                self._end(life, 0)
            case Retiring(reason, fix, _):
                logger.debug("The worker with pid %d is not used again: %s.", self.pid, reason)
                self.is_spent, self.obstacle = True, slow_starts.not_used_again(reason, fix)
                self._on_end(self)

    def _end(self, life: Life, exit_code: int) -> None:
        """It is on offer again before anyone can see that its worker has ended."""
        life.let_go()
        if self.is_spent or not self._on_end(self):
            self.dismiss()
        life.finish(exit_code)

    def _fail(self, error: RuntimeError) -> None:
        threads.report(error)
        self.started.child.kill()
        self._bury()

    def _bury(self) -> None:
        child = self.started.child
        exit_code = child.wait() or 0
        with self.changed:
            self.is_spent, life, self.life = True, self.life, None
            self.started.channel.close()
            self.changed.notify_all()
        if life and not (life.is_last or self.obstacle):
            self.obstacle = slow_starts.not_used_again("it crashed, or was ended while it was busy")
            self._on_end(self)
        if life:
            life.finish(exit_code)
        for handle in self.started.output:
            handle.close()
        janitor.forget(child.pid)

    def dismiss(self) -> None:
        self.is_spent = True
        self.started.child.kill()
        self.started.child.wait(0.1)


def can_come_back(workers: Iterable[Worker]) -> list[tuple[Worker, Life]]:
    """Those of these workers whose processes may be used again, each with its life."""
    return [(w, life) for w in workers if isinstance(life := w.child, Life) and not life.is_last]


def let_leave(workers: Iterable[Worker]) -> None:
    """Of a pool that is being terminated, those that can end by themselves do so, and are reset."""
    lives, began = can_come_back(workers), time.monotonic()
    for worker, life in lives:
        worker.ended_by = worker.ended_by or "terminate"
        life.cancel()
    for worker, life in lives:
        while life.wait(0.002) is None and time.monotonic() < began + _TO_LEAVE[worker.slot.state]:
            pass
