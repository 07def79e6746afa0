"""Keeps the kernel's record of each worker, answers its requests, and reports how it ended.

Each `Worker` has a thread, which sends the start-up data down the control channel and then answers
requests there, such as those for globals. Tasks and batches use a separate work channel.

A worker that crashes can say nothing, so its report is put together from what it leaves behind: its
exit code, its *slot* (shared memory in which it says what it is doing), and its *dump* (the file to
which faulthandler writes its stack). A crash reaches the cell like this:

    the process dies, and its control channel closes
      -> `_serve` leaves its loop and gets the exit code
      -> `_after_exit` drains the output, and decides whether this was a crash
      -> `_report_crash` writes `report`, and records a finding
      -> `_mark_ended` hangs up the work channel, sets `ended`, and calls `on_end`
      -> whoever gave the worker its work wakes, and reads `report`

What the cell then sees depends on whose worker it was:

  - A pool's dispatcher fails the job with `WorkerCrash(report)`, or an executor with
    `BrokenProcessPool` (pools/in_kernel/losses.py). An `imap` fails only the lost chunk. The cell
    raises the error when it asks for the result. If no one asks, pools/in_kernel/unheard.py prints
    the `WorkerCrash`.
  - A `DataLoader` raises `RuntimeError`, as torch does, with the report in it (pytorch/loaders.py).
  - Nothing would raise for a `Process`, a manager or a pool's idle worker, so there the finding
    shows the whole report in the cell. A cell that waits on a dead process's queue gets the report
    from queues/items.py.

What must always hold:

  - Only the worker's own thread records its end, so no interrupt can cut that short. Other
    threads use `wait` or `ended`. If the thread dies or cannot start, `_fail` records it.
  - `report` and `exit_code` are final before `ended` is set.
  - Whoever ends a worker on purpose sets `ended_by` first, or that would look like a crash.
  - An ended `Worker` stays in `history`, so it lets go of its process, group and pickles.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from mpnb.base import journal, threads
from mpnb.base.errors import TransferError, one_line
from mpnb.base.host import Origin, host
from mpnb.base.log import logger
from mpnb.base.messages import Message, Request
from mpnb.base.options import options
from mpnb.channel import messaging
from mpnb.channel.slot import IDLE, NO_ITEM, STARTING, Slot
from mpnb.namespace import identity
from mpnb.output import tracebacks
from mpnb.output.in_kernel.pump import Stream, pump
from mpnb.serialize import paths
from mpnb.state.modules.updates import FetchModules
from mpnb.state.payloads import report_refusal
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.state.receiver import Contents, FetchGlobals, FetchPickles, Manifest, receiver
from mpnb.system import HUNG_UP, UNKNOWN_EXIT, Channel, Child, Handle, nudge
from mpnb.system.janitor import janitor
from mpnb.waits import stopping
from mpnb.waits.reach import Reach
from mpnb.workers import crash, dumps
from mpnb.workers.group import Group
from mpnb.workers.messages import Imported, Ready, StartFailed, StartupData, TargetRaised

# `living` (by `key`) and `history` (the latest to have ended) are emptied in a forked child.
living: dict[int, Worker] = {}
history: collections.deque[Worker] = collections.deque(maxlen=128)
# Listeners. The extension fills `on_start` and clears it at unload; `warm` adds to `on_import`.
on_start: list[Callable[[Worker], object]] = []
on_import: list[Callable[[Imported], object]] = []
_ids = itertools.count(1)
_inherited_history: list[Worker] = []

# The words for each value of `ended_by`.
_ENDINGS = {
    "stop": "stopped by the user", "hand-over": "handed over", "interrupt": "interrupted",
    "task timeout": "timed out", "item": "ended with its item", "terminate": "terminated",
    "lost machine": "lost with its machine",
}  # fmt: skip


class Running(NamedTuple):
    """What a worker is in the middle of."""

    item: str | None  # The item's identifier, if it is one that can be failed alone.
    input: str | None
    since: float  # Zero until the item itself begins.
    quick: int  # How many items before it have finished, and are not yet counted.


class Usage(NamedTuple):
    """What a worker on a cluster has used, as its machine last said."""

    cpu_seconds: float = 0.0  # With its children's.
    cpu_percent: float = 0.0
    memory: int = 0


def _nothing() -> None:
    return None


class Worker:
    """The kernel's record of one worker, while it runs and after it has ended.

    `mpnb.clusters` has a subclass for a worker on another machine.
    """

    host: str | None = None  # The name of that machine.

    def __init__(
        self, name: str, group: Group, child: Child, channel: Channel, slot: Slot, task: str | None
    ) -> None:
        self.name, self.pid, self.slot, self.task = name, child.pid, slot, task
        self.id, self.kind, self.title = next(_ids), group.kind, group.title
        self.group: Group | None = group
        self.child: Child | None = child
        self.cell = group.origin.cell
        self.started = time.time()
        self.streams: list[Stream] = []
        self.dump_path = "" if self.host else dumps.path_for(self.pid)
        self.reach: Reach | None = None
        self.work: Channel | None = None  # The channel for tasks or batches.
        self.exit_code: int | None = None
        self.ended_by: str | None = None  # The reason, if mpnb ended it on purpose.
        self.ended_in: Origin | None = None  # The cell that was current when it ended.
        self.start_error: BaseException | None = None
        self.report: str | None = None  # The text of its crash, or its target's traceback.
        self.crash: crash.Crash | None = None
        self.ending: str | None = None  # How it ended, in words.
        self.has_raised = False  # It is a `Process` whose target raised.
        # Whoever gives it work sets these.
        self.job: int | None = None
        self.subject: str | None = None  # Its job's name, where that is not `task`.
        self.running: Callable[[], Running | None] = _nothing
        self.can_hand_over: Callable[[], bool | None] = _nothing
        self.ended = threading.Event()
        self.on_ready: Callable[[], object] = _nothing
        self.on_end: Callable[[], object] | None = None
        self._channel = channel
        self._startup_snapshot: GlobalsSnapshot | None = None
        self._fetched_snapshot: GlobalsSnapshot | None = None
        self._thread = 0
        self._is_ready = False

    @property
    def key(self) -> int:
        """Its key in `living`. On this machine that is its pid, which elsewhere may repeat."""
        return -self.id if self.host else self.pid

    @property
    def usage(self) -> Usage:
        """What it has used, if it is on a cluster. Here `mpnb.monitor` asks the system instead."""
        return Usage()

    @property
    def process(self) -> str:
        """Its process, as messages name it."""
        return f"pid {self.pid}" + (f" on {self.host}" if self.host else "")

    def connect(self, output: list[Handle], work: Channel | None, label: str) -> None:
        """Take the pipes of the worker's stdout and stderr, and its work channel."""
        assert self.group
        origin = self.group.origin
        named = zip(output, ("stdout", "stderr"), strict=False)
        self.streams = [Stream(reader, name, origin, label) for reader, name in named]
        self.work = work
        if work:
            work.peer = self.pid

    def attend(self, startup: list[StartupData], snapshot: GlobalsSnapshot) -> None:
        """List the worker as living, and start the thread that serves it.

        The `StartupData` comes in a list, so that it can be freed as soon as it has been sent.
        """
        self._startup_snapshot = snapshot
        living[self.key] = self
        if not threads.in_mpnb_thread():
            stopping.note_start()
        pump.add(self.streams)
        if not self.host:
            janitor.watch(self.pid)
        sent = threading.Event()
        serve = functools.partial(self._serve, startup, sent)
        threads.Thread("mpnb worker", serve, self._fail).start_or_raise()
        sent.wait(0.02)  # The notebook may be about to hold the GIL for a long time.
        if (seconds := options.start_timeout) is not None:
            threads.start_later(seconds, "start timeout", lambda: self._time_out(seconds))
        logger.debug("Started %s (pid %d) for %s.", self.name, self.pid, self.title)
        for listener in on_start:
            listener(self)

    def _serve(self, startup: list[StartupData], sent: threading.Event) -> None:
        """Send the start-up data, handle messages until the channel closes, and record the end."""
        self._thread, child = threading.get_ident(), self.child
        assert child
        with contextlib.suppress(*HUNG_UP):
            messaging.send(self._channel, startup.pop())
            sent.set()
            while True:
                self._handle(messaging.receive(self._channel))
        sent.set()
        self._channel.close()
        self._after_exit(child.wait() or 0)

    def _fail(self, error: RuntimeError) -> None:
        """Kill the worker because its thread has died: it may be waiting for an answer."""
        self.start_error = self.start_error or RuntimeError(str(error))  # Without its frames.
        self.report = self.report or str(error)
        exit_code = None
        if child := self.child:
            child.kill()
            exit_code = child.wait(5)
        self._channel.close()
        self._mark_ended(UNKNOWN_EXIT if exit_code is None else exit_code)

    def _handle(self, message: Message) -> None:
        match message:
            case messaging.Question(number, request):
                messaging.send(self._channel, self._reply(number, request))
            case messaging.WorkerRequest():
                message.answer_for(self)
            case Ready() if self.group and not self._is_ready:
                self._is_ready = True
                self._release_startup_snapshot()
                self.group.note_ready()
                self.on_ready()
            case Imported():
                for listener in on_import:
                    listener(message)
            case TargetRaised(traceback):
                self.report, self.has_raised = traceback, True
                cause = f"raised {crash.last_error(traceback)}"
                self.crash = crash.in_parts(cause, None, traceback, None)
                self._remember_process(crashed=False)

    def _release_startup_snapshot(self) -> None:
        """Drop the globals that the worker started with, and close the handles duplicated for it.

        The kernel's copy of a pipe's end would hide the end of file, so this cannot be left to the
        garbage collector.
        """
        snapshot, self._startup_snapshot = self._startup_snapshot, None
        if snapshot and self.kind in ("process", "helper"):
            for pickled in snapshot.pickles.values():
                for handle in pickled.duplicates:
                    handle.close()

    def _remember_process(self, *, crashed: bool) -> None:
        """Record a `Process`'s failure for `%mpnb debug`.

        Its arguments are not kept, as that would hold its pipes open.
        """
        if self.kind == "process":
            name = f"{self.task} in {self.name}"
            crash.last_failure[:] = [crash.Failure(name, None, crashed, self.cell)]

    def _reply(self, number: int, request: Request[object]) -> messaging.Reply:
        """Answer a request, turning any failure into a `TransferError` for the worker to raise."""
        try:
            return messaging.Reply(number, self._answer(request))
        except paths.Refused as refused:
            text = report_refusal(refused)
        except Exception as error:
            logger.debug("Could not answer %s.", type(request).__name__, exc_info=True)
            text = f"The notebook could not serve a worker: {one_line(error)}"
        # The error is raised inside the user's code, which might swallow one of another type.
        return messaging.Reply(number, None, TransferError(text))

    def _answer(self, request: Request[object]) -> object:
        match request:
            case FetchGlobals():
                return self._fetch_globals(request)
            case FetchModules():
                assert self.group
                self._fetched_snapshot = self.group.sender.fetch_modules(request)
                return self._fetched_snapshot.manifest
            case FetchPickles(keys):
                return self._fetch_pickles(keys)
            case StartFailed(error, traceback):
                self.start_error = tracebacks.attach(error, traceback) if traceback else error
            case journal.ReportFinding(code, text, fix, about, show):
                journal.finding(code, text, fix, about=about, origin=self.origin, show=show)
            case messaging.WorkerRequest():
                return request.answer_for(self)
            case _:
                return request.answer()
        return None

    def _fetch_globals(self, request: FetchGlobals) -> Manifest:
        assert self.group
        if host.in_worker:
            for token in request.tokens:
                if not identity.find(token):  # This worker must first get it from its own parent.
                    receiver.definition(token)
        if on_fetch := self.group.on_fetch:
            on_fetch([name for name in request.names if not self.group.has_sent(name)])
        snapshot = self.group.sender.fetch(request.names, request.tokens, request.rebinding)
        # This keeps the pickles alive until the worker has asked for them.
        self._fetched_snapshot = snapshot
        return snapshot.manifest

    def _fetch_pickles(self, keys: list[int]) -> Contents:
        assert self.group
        held = [
            snapshot.pickles
            for snapshot in (self._startup_snapshot, self._fetched_snapshot)
            if snapshot
        ]
        known = collections.ChainMap(*held, self.group.sender.by_key)
        return {key: known[key].contents for key in keys}

    @property
    def origin(self) -> Origin | None:
        """The cell that its output goes to."""
        return self.streams[0].origin if self.streams else None

    def _time_out(self, seconds: float) -> None:
        """Kill the worker if it is still starting after `Mpnb.start_timeout`."""
        if self.slot.state == STARTING and not self.ended.is_set():
            text = f"{self.name} did not start within {seconds:g} s, which is Mpnb.start_timeout."
            stack = self.stack()
            self.start_error = TimeoutError(text + (f" It was at:\n{stack}" if stack else ""))
            journal.finding(
                "stalled", text, "raise Mpnb.start_timeout, or set it to None", about=self.title
            )
            self.end("timeout", kill=True)

    def take_start_error(self) -> BaseException | None:
        """Return the start-up error for the caller to raise, and keep only its text.

        Once raised, the error holds the caller's frames, which the history must not keep alive.
        """
        if error := self.start_error:
            self.start_error = RuntimeError(str(error))
        return error

    def direct_output(self, origin: Origin) -> None:
        """Send what the worker prints from now on to this cell."""
        if self.streams and self.streams[0].origin is not origin:
            self.drain()
            for stream in self.streams:
                stream.origin = origin
        self.cell = origin.cell

    def drain(self) -> None:
        """Pass on all that the worker has printed so far."""
        pump.drain(self.streams)

    def nudge(self, request: Literal["stack", "interrupt"]) -> None:
        if child := self.child:
            nudge(child, request)

    def ask_for_stack(self) -> None:
        dumps.clear(self.dump_path)
        self.nudge("stack")

    def stack(self, deadline: float | None = None) -> str:
        """Return the worker's stack as text, once its dump has stopped growing.

        A caller that gives a `deadline` must already have called `ask_for_stack`.
        """
        if deadline is None:
            self.ask_for_stack()
            deadline = time.monotonic() + 1
        return crash.stack_text(dumps.read_when_whole(self.dump_path, deadline, self.ended.is_set))

    @property
    def sample(self) -> str | None:
        """The key of the sample that a loader's worker is loading."""
        return bytes(self.slot.sample).decode(errors="replace") or None

    @property
    def input(self) -> str | None:
        """The input that the worker is running, or that it crashed on."""
        if self.crash:
            return self.crash.input
        return running.input if (running := self.running()) else None

    def end(self, reason: str, *, kill: bool = False) -> None:
        """Terminate or kill the process, without waiting. The first `reason` is the one kept."""
        if (child := self.child) and child.poll() is None:
            self.ended_by = self.ended_by or reason
            (child.kill if kill else child.terminate)()

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the process to exit and return its exit code, or None after `timeout`.

        This also waits for the worker's own thread to record the end, unless the caller is that
        thread or holds the output lock that it needs.
        """
        if (child := self.child) is None:
            return self.exit_code
        if (exit_code := child.wait(timeout)) is None:
            return None
        self._channel.hang_up()
        would_block_it = threading.get_ident() == self._thread or pump.is_held_here()
        if not would_block_it and not sys.is_finalizing():
            self.ended.wait(5)
        return exit_code if self.exit_code is None else self.exit_code

    def _after_exit(self, exit_code: int) -> None:
        """Drain the output, report a crash if this was one, and mark the worker as ended."""
        if exit_code == UNKNOWN_EXIT and self.slot.finished:
            exit_code = self.slot.exit_code
        self.drain()
        self.slot = Slot.from_buffer_copy(self.slot)  # A private copy lets the shared memory go.
        group = self.group
        assert group
        is_abrupt = not self.slot.finished or (exit_code and self.kind not in ("process", "helper"))
        if is_abrupt and not self.ended_by and not self.start_error:
            self._report_crash(exit_code, group)
        self._mark_ended(exit_code)

    def _describe_ending(self, exit_code: int) -> str:
        if self.crash:
            return self.crash.cause.partition(":")[0]
        if self.start_error:
            return "could not start"
        if self.ended_by == "terminate" and self.kind in ("pool", "executor", "loader"):
            return "finished" if self.slot.item == NO_ITEM else "terminated"
        if self.ended_by:
            return _ENDINGS.get(self.ended_by, "terminated")
        if self.kind in ("process", "rank") and self.slot.interrupted:
            return "interrupted"
        return f"exit code {exit_code}" if exit_code else "finished"

    def _mark_ended(self, exit_code: int) -> None:
        """Move the worker to the history, free what it holds, and wake whoever waits for it."""
        self.ending = self._describe_ending(exit_code)
        self.running = self.can_hand_over = self.on_ready = _nothing
        logger.debug("%s (pid %d) ended with code %d.", self.name, self.pid, exit_code)
        self.exit_code, self.ended_in = exit_code, host.origin
        dumps.remove(self.dump_path)
        self._release_startup_snapshot()
        if self.work:
            self.work.hang_up()
        if self.kind != "helper":
            history.append(self)
        if living.get(self.key) is self:
            del living[self.key]
        on_end = self.on_end
        self.ended.set()
        self.child = self.group = self.work = self.on_end = None
        self._fetched_snapshot = None
        self.streams = []
        if on_end:
            on_end()
        if not self.host:
            janitor.forget(self.pid)

    def _last_traces(self, exit_code: int, group: Group) -> tuple[str, str, str]:
        """Return a dead worker's dump, the code of the finding for its death, and the cause."""
        dump = dumps.read(self.dump_path)
        finding, cause = crash.cause(exit_code, dump, group.out_of_memory_kills)
        if finding == "out_of_memory":
            group.out_of_memory_kills += 1  # Each kill explains one death.
        return dump, finding, cause

    def _report_crash(self, exit_code: int, group: Group) -> None:
        """Write `report` from the exit code, the slot and the dump, and record a finding."""
        dump, finding, cause = self._last_traces(exit_code, group)
        named = self.input
        # It is marked idle just before it sends its last result, and clears `since` just after.
        may_be_idle = self.slot.state == IDLE or not self.slot.since
        if self.sample:
            doing = f"while loading {named or f'sample {self.sample}'}"
        elif self.slot.state == STARTING:
            doing = "while starting"
        elif not self.task or (may_be_idle and not (self.slot.since and self.running())):
            doing = "while idle"
        else:
            doing = f"while running {self.task}"
        headline = f"{self.name} ({self.process}) died {doing}: {cause}."
        if named and not self.sample:
            headline += f"\nThe input was {named}"
        stack = crash.stack_text(dump)
        self.report = headline + (f"\nIts stack, most recent call last:\n{stack}" if stack else "")
        # For a task or a sample, the report comes as an exception.
        unheard = self.kind in ("process", "helper") or (group.lasting and may_be_idle)
        text = self.report if unheard else headline
        number = journal.finding(
            finding,
            text,
            crash.FIXES[finding],
            about=self.id,
            subject=self.subject or self.task,
            origin=self.origin,
            show=unheard,
        )
        self.crash = crash.in_parts(cause, named, stack, number)
        self._remember_process(crashed=True)


def end_all(workers: Iterable[Worker], reason: str, patience: float = 1.0) -> None:
    """End the workers: terminate them, wait `patience` seconds, kill the rest, and reap them."""
    workers = list(workers)
    for worker in workers:
        worker.end(reason, kill=not patience)
    deadline = time.monotonic() + patience
    for worker in workers:
        if worker.wait(max(0, deadline - time.monotonic())) is None:
            worker.end(reason, kill=True)
    for worker in workers:
        worker.wait(5)


def _forget_all() -> None:
    """In a forked child, forget the parent's workers."""
    living.clear()
    _inherited_history.extend(history)  # To free them would copy every page that they are on.
    history.clear()
    on_start.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
