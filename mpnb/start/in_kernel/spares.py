"""The kernel's record of each spare: a process that imports ahead, and is lent out as a worker.

The kernel sends a spare one request at a time, and a thread for each spare reads the replies:

    Preload           -> Preloaded
    CompareImports    -> ImportsCompared
    TakeCheckpoint    -> Preloaded
    Begin             -> Reset or Retiring, once that worker has ended; no reply if it `is_last`

A spare can be lent while it is still importing. Its `Begin` is then held back until it is done.
`Spare.changed` guards both the spare and its `WorkerInSpare`.
"""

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
from mpnb.start.in_kernel.interpreters import Started, WarmProcess, pipes
from mpnb.state import own_files
from mpnb.state.containers import packed
from mpnb.state.modules import comparison, outlines
from mpnb.system import HUNG_UP, Channel, Child, Flag, Handle, as_descriptor, read_available
from mpnb.system.janitor import janitor
from mpnb.system.starts import starting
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


class WorkerInSpare(Child):
    """One worker in a spare, presented as a child process of its own.

    It has an exit code and a ready sentinel once the worker has ended, though the process may go
    on. After that, no signal reaches the process through it.
    """

    def __init__(self, spare: Spare, begin: Begin) -> None:
        self._flag = Flag()
        super().__init__(spare.pid, self._flag.handle)
        self.is_last = begin.is_last
        self.begin: Begin | None = begin  # Until the spare has finished its imports.
        self.begun_or_over = threading.Event()  # Set once it has begun, or never will.
        self._spare, self._over = spare, threading.Event()
        self._is_reachable = True

    def detach(self) -> None:
        """Stop passing signals on, as the process is about to be offered to another worker."""
        with self._spare.changed:
            self._is_reachable = False

    def finish(self, exit_code: int) -> None:
        """Record the worker's exit code, and wake whoever waits for it. The first call counts."""
        with self._spare.changed:
            if self.returncode is None:
                self.returncode = exit_code
                if begin := self.begin:
                    self._forward_output(begin.output)
                    for handle in begin.channel, *begin.output:
                        handle.close()
                self._flag.set()
                self._over.set()
                self.begun_or_over.set()

    def _forward_output(self, writers: list[Handle]) -> None:
        """Pass on the output of a spare that died before the worker began, as it may say why."""
        for reader, writer in zip(self._spare.started.output, writers, strict=True):
            if text := read_available(reader):
                with contextlib.suppress(OSError), open(as_descriptor(writer), "wb") as pipe:
                    pipe.write(text[-4000:])

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        # In slices: on Windows, Interrupt cannot break this wait.
        while True:
            left = deadline - time.monotonic()
            if self._over.wait(max(0.0, min(left, 0.1))):
                break
            exit_code = self._spare.started.child.poll()
            if exit_code is not None and self._is_reachable:
                self.finish(exit_code)
            elif left <= 0.1:
                break
        return self.returncode

    def _act_on_process(self, action: Callable[[Child], object], *, is_fatal: bool) -> None:
        with self._spare.changed:
            if self._is_reachable:
                self._spare.is_spent |= is_fatal
                action(self._spare.started.child)

    def signal(self, number: int) -> None:
        self._act_on_process(lambda child: child.signal(number), is_fatal=False)  # type: ignore[attr-defined,unused-ignore]

    def terminate(self) -> None:
        self._act_on_process(lambda child: child.terminate(), is_fatal=True)

    def kill(self) -> None:
        self._act_on_process(lambda child: child.kill(), is_fatal=True)

    def cancel(self) -> None:
        """End the worker if it has not begun. The spare goes on importing, for another."""
        self._spare.take_back(self)


class _HeldChannel(Channel):
    """A worker's channel, whose first `send` waits until the worker has begun.

    Windows puts a message's handles in its receiver at once, whether or not it ever reads it.
    """

    worker: WorkerInSpare | None = None

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        if worker := self.worker:
            worker.begun_or_over.wait()
            if worker.begin:
                raise BrokenPipeError
            self.worker = None
        super().send(data, handles)


class Spare(WarmProcess):
    """The kernel's record of one spare, whose own side is `mpnb.start.in_spare`."""

    role = "spare"

    def __init__(self, device: str | None, on_end: Callable[[Spare], bool]) -> None:
        """Start a spare. `on_end` is called as each worker ends, and says whether to keep it."""
        super().__init__(device, BecomeSpare())
        self.changed = threading.Condition()
        self.worker: WorkerInSpare | None = None
        self.workers_begun = 0
        self.initializers: tuple[object, ...] | None = None  # Once set, it serves only these.
        self.obstacle: slow_starts.Cause | None = None  # Why it could not be used again.
        # The file of each library that only its workers' own code imported, with its version.
        self._tasks_libraries: dict[str, object] = {}
        self._variables: dict[str, str] = {}  # As its last worker was given them.
        self._on_end = on_end
        self._requests: collections.deque[Preload | CompareImports] = collections.deque()
        self._is_importing = self._has_checkpoint = self._wants_checkpoint = False
        threads.Thread("mpnb spare", self._listen, self._fail).start_or_raise()

    @property
    def is_ready(self) -> bool:
        """Whether there is nothing to wait for: it has answered every request, or is spent."""
        return not self._is_importing or self.is_spent

    def is_usable(self, under: object = None) -> bool:
        """Also check the libraries that tasks have imported, which stay in the process.

        If their files or the environment have changed, a new process might import them differently.
        """
        files = self._tasks_libraries
        if files and self._variables != os.environ:
            return False
        is_current = all(own_files.file_version(file) == version for file, version in files.items())
        return is_current and super().is_usable(under)

    def preload(self, modules: list[str], *, checkpoint: bool) -> None:
        """Ask it to import these modules, and perhaps to take a checkpoint. Does not wait."""
        with self.changed:
            if request := self.request_for(modules):
                self._requests.append(request)
            self._wants_checkpoint = checkpoint
            self._send_next()

    def compare_imports(self) -> None:
        if offered := outlines.offer():
            with self.changed:
                self._requests.append(CompareImports(offered))
                self._send_next()

    def update_containers(self, *, unpacking: bool) -> bool:
        with self.changed:
            if self.worker or self._is_importing:
                return False
            return super().update_containers(unpacking=unpacking)

    def wait_until_imported(self, timeout: float) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.is_ready, timeout)

    def lend(self, initializers: tuple[object, ...], *, is_last: bool) -> Started:
        """Make it a worker's process. The worker begins as soon as the spare is ready."""
        self.initializers = initializers or self.initializers
        self._variables = dict(os.environ)
        with starting:
            ours, theirs = Channel.pair()
            readers, writers = pipes(2)
            worker = WorkerInSpare(self, Begin(theirs, writers, is_last))
            channel = _HeldChannel(Handle.duplicate(ours.handle.value))
            ours.close()
        channel.peer, channel.worker = self.pid, worker
        with self.changed:
            self.worker = worker
            self._send_next()
            if self.started.channel.handle.value < 0:  # It has died since it was chosen.
                worker.finish(self.started.child.wait() or 0)
        return Started(worker, channel, readers)

    def take_back(self, worker: WorkerInSpare) -> None:
        """Undo `lend`, if that worker has not begun."""
        with self.changed:
            if not worker.begin or self.worker is not worker:
                return
            self.worker = None
        self._end(worker, -signal.SIGTERM)

    def _send_next(self) -> None:
        """Send the next request, unless the spare is busy. The caller holds `changed`.

        They go one at a time, so that the channel is never full: imports and comparisons, then the
        checkpoint, then `Begin`.
        """
        worker = self.worker
        if self._is_importing or (worker and not worker.begin):
            return
        needs_checkpoint = not worker.is_last if worker else self._wants_checkpoint
        with contextlib.suppress(*HUNG_UP):
            if self._requests:
                request = self._requests.popleft()
                self._is_importing = True
                if isinstance(request, Preload):  # The spare then drops its checkpoint.
                    self._has_checkpoint = False
                messaging.send(self.started.channel, request)
            elif needs_checkpoint and not self._has_checkpoint:
                self._is_importing = self._has_checkpoint = True
                messaging.send(self.started.channel, TakeCheckpoint())
            elif worker and (begin := worker.begin):
                worker.begin = None
                self.workers_begun += 1
                worker.begun_or_over.set()
                try:
                    messaging.send(self.started.channel, begin)
                finally:
                    for handle in begin.channel, *begin.output, *self.started.output:
                        handle.close()

    def _listen(self) -> None:
        with contextlib.suppress(*HUNG_UP):
            while True:
                self._handle(messaging.receive(self.started.channel))
        self._reap()

    def _handle(self, message: object) -> None:
        match message:
            case Preloaded() | ImportsCompared():
                if isinstance(message, ImportsCompared):
                    comparison.settle(message.differences)
                with self.changed:
                    self._is_importing = False
                    self._send_next()
                    self.changed.notify_all()
            case Reset(files):
                for file in set(files) - self._tasks_libraries.keys():
                    self._tasks_libraries[file] = own_files.file_version(file)
                    # An initializer may set what that library reads as it is imported.
                    self.initializers = self.initializers or ()
                with self.changed:
                    worker, self.worker = self.worker, None
                assert worker
                self._containers = packed.tokens_for_workers()
                self._end(worker, 0)
            case Retiring(reason, fix, _):
                logger.debug("The worker with pid %d is not used again: %s.", self.pid, reason)
                self.is_spent = True
                self.obstacle = slow_starts.not_used_again(reason, fix)
                self._on_end(self)

    def _end(self, worker: WorkerInSpare, exit_code: int) -> None:
        """Offer the spare again or dismiss it, before anyone can see that its worker has ended."""
        worker.detach()
        if self.is_spent or not self._on_end(self):
            self.dismiss()
        worker.finish(exit_code)

    def _fail(self, error: RuntimeError) -> None:
        """Kill the spare, since the thread that listens to it has died."""
        threads.report(error)
        self.started.child.kill()
        self._reap()

    def _reap(self) -> None:
        """Wait for the process to end, then finish its worker and close its handles."""
        child = self.started.child
        exit_code = child.wait() or 0
        with self.changed:
            self.is_spent = True
            worker, self.worker = self.worker, None
            self.started.channel.close()
            self.changed.notify_all()
        if worker and not (worker.is_last or self.obstacle):
            self.obstacle = slow_starts.not_used_again("it crashed, or was ended while it was busy")
            self._on_end(self)
        if worker:
            worker.finish(exit_code)
        for handle in self.started.output:
            handle.close()
        janitor.forget(child.pid)

    def dismiss(self) -> None:
        self.is_spent = True
        self.started.child.kill()
        self.started.child.wait(0.1)


def can_come_back(workers: Iterable[Worker]) -> list[tuple[Worker, WorkerInSpare]]:
    """List the workers whose processes may be used again, each with its `child`."""
    reusable = []
    for worker in workers:
        child = worker.child
        if isinstance(child, WorkerInSpare) and not child.is_last:
            reusable.append((worker, child))
    return reusable


def wait_for_clean_exits(workers: Iterable[Worker]) -> None:
    """Give the workers of a pool that is being terminated a moment to end by themselves.

    Their spares are then reset, where otherwise they would be killed.
    """
    reusable, began = can_come_back(workers), time.monotonic()
    for worker, child in reusable:
        worker.ended_by = worker.ended_by or "terminate"
        child.cancel()
    for worker, child in reusable:
        while child.wait(0.002) is None and time.monotonic() < began + _TO_LEAVE[worker.slot.state]:
            pass
