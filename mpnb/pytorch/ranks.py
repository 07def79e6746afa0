"""Runs this machine's ranks for one attempt, and finds which failed first.

All but `_run_rank` runs in the kernel, with a thread for each rank that waits for its one reply.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base import threads
from mpnb.base.errors import TransferError, WorkerCrash, one_line
from mpnb.output import tracebacks
from mpnb.pytorch import stores
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import call_roots
from mpnb.system import HUNG_UP, Channel, Handle
from mpnb.workers import outcomes
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all
from mpnb.workers.in_worker import bootstrap
from mpnb.workers.outcomes import pack_failure

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


# What a rank raises when another has gone. The other's own report may be just behind it.
_ECHO = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|Connection was likely closed|Read error"
    r"|remote process exited|NCCL communicator was aborted|connectFullMesh",
    re.IGNORECASE,
)
_WAIT_FOR_CAUSE = 3.0  # Seconds that such an echo is held back, in case its cause is reported.
_WIND_UP = 1.0  # Seconds that ranks which have replied get to end by themselves.


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Failure(NamedTuple):
    """Why an attempt failed."""

    error: BaseException
    summary: str  # For other machines, which are sent text and never objects.
    when: float
    is_echo: bool = False  # It looks like the result of another rank's failure: see `_ECHO`.
    is_final: bool = False  # The user asked for it, or it would only happen again.


def _run_rank(call: Call) -> None:
    """Call the user's function and send back its result or its error, in the rank's process."""
    stores.allow_joining()
    try:
        try:
            value = call.function(*call.args)
        except SystemExit as request:
            if request.code:
                raise WorkerCrash(f"The rank called sys.exit({request.code!r}).") from request
            value = None
        finally:
            bootstrap.ignore_interrupts()
        reply = outcomes.pack_value(value, lambda: [("result", value)])
    except BaseException as error:
        reply = pack_failure(error)
    bootstrap.flush()
    with contextlib.suppress(*HUNG_UP):
        bootstrap.this_worker.work.send(reply.data, reply.handles)
        # Other ranks must not see this one go before its reply is in.
        bootstrap.this_worker.work.receive()


class Ranks:
    """This machine's ranks, for one attempt."""

    def __init__(self, call: Call, world: stores.World) -> None:
        self.call, self.world = call, world
        self._group = Group("rank", len(world.ranks), "spawn")  # A fork could not use CUDA.
        self._processes: list[BaseProcess] = []
        self._workers: dict[int, Worker] = {}
        self._results: dict[int, object] = {}
        self._failures: list[Failure] = []
        self._replied: set[int] = set()
        self._news = threading.Event()

    def start(self) -> None:
        __tracebackhide__ = True
        call, group = self.call, self._group
        shared = group.share(call, lambda: call_roots(call.function, call.args, {}))
        for index, rank in enumerate(self.world.ranks):
            process = multiprocessing.get_context("spawn").Process(
                target=_run_rank, args=(shared,), name=f"rank {rank}"
            )
            popen.enlist(
                process,
                group,
                index,
                with_channel=True,
                variables=self.world.variables(index),
                label=f"[rank {rank}] ",
                task=popen.name_of(call.function),
                then=self._adopt,
            )
            process.start()
            self._processes.append(process)

    def _adopt(self, worker: Worker, channel: Channel) -> None:
        """Start to listen to a rank whose process has just started. They start in order."""
        rank = self.world.ranks[len(self._workers)]
        self._workers[rank] = worker
        threads.start("rank", functools.partial(self._listen, rank, worker, channel), self._fail)

    def _fail(self, error: RuntimeError) -> None:
        self._failures.append(Failure(error, str(error), time.monotonic(), is_final=True))
        self._news.set()

    def _listen(self, rank: int, worker: Worker, channel: Channel) -> None:
        """Take a rank's reply and let it go, or record its death if it ends without one."""
        with contextlib.suppress(*HUNG_UP):
            self._take_reply(rank, *channel.receive())
            channel.send(b"")
        worker.wait()
        channel.close()
        if rank not in self._replied:
            self._failures.append(_death(worker))
        self._news.set()

    def _take_reply(self, rank: int, data: bytes, handles: list[Handle]) -> None:
        outcome = outcomes.read(data, handles, f"The result of rank {rank}")
        if isinstance(outcome, outcomes.Returned):
            self._results[rank] = outcome.value
        else:
            self._failures.append(_raised(rank, *outcome))
        self._replied.add(rank)
        self._news.set()

    @property
    def failure(self) -> Failure | None:
        """The first failure that is not an echo, or an echo once no cause is likely to come."""
        for worker in self._workers.values():
            worker.wait(0)  # A forked child of a dead rank can keep its channels open.
        failures = list(self._failures)
        if cause := next((failure for failure in failures if not failure.is_echo), None):
            return cause
        all_heard = len(failures) + len(self._results) == self.world.size
        if failures and (all_heard or time.monotonic() > failures[0].when + _WAIT_FOR_CAUSE):
            return failures[0]
        return None

    @property
    def have_succeeded(self) -> bool:
        ended = all(worker.ended.is_set() for worker in self._workers.values())
        return ended and len(self._results) == len(self.world.ranks)

    @property
    def results(self) -> list[object]:
        return [self._results[rank] for rank in self.world.ranks]

    def wait(self) -> Failure | None:
        """Wait until all have succeeded, and return None, or until one fails."""
        __tracebackhide__ = True
        while not self.have_succeeded:
            if failure := self.failure:
                return failure
            self._news.wait(0.05)  # In slices, or Interrupt could not break it on Windows.
            self._news.clear()
        return None

    def stop(self) -> None:
        """End every rank. Those that have replied get a moment to close their files."""
        workers, deadline = self._workers, time.monotonic() + _WIND_UP
        try:
            end_all([w for rank, w in workers.items() if rank not in self._replied], "terminate")
            for worker in workers.values():
                worker.wait(max(0, deadline - time.monotonic()))
        finally:
            end_all(workers.values(), "terminate", patience=0)
        for process in self._processes:
            process.join(0)
        self._processes.clear()
        self._group.release()


def _raised(rank: int, error: BaseException, text: str) -> Failure:
    """Describe a rank that raised `error`, whose traceback is `text`."""
    is_echo = isinstance(error, RuntimeError | ConnectionError) and bool(_ECHO.search(str(error)))
    if text:
        tracebacks.attach(error, f"In rank {rank}:\n{text}")
    with contextlib.suppress(AttributeError, TypeError):  # A frozen exception takes no note.
        error.add_note(f"Raised in rank {rank}.")
    summary = f"rank {rank} raised {one_line(error)}\n{text}".rstrip()
    is_final = isinstance(error, KeyboardInterrupt | TransferError)
    return Failure(error, summary, time.monotonic(), is_echo, is_final)


def _death(worker: Worker) -> Failure:
    """Describe a rank that ended without replying."""
    if error := worker.start_error:
        summary = f"{worker.name} could not start: {one_line(error)}"
        return Failure(error, summary, time.monotonic(), is_final=True)
    stopped = worker.ended_by == "stop"
    if stopped:
        summary = f"{worker.name} was stopped by the user."
    else:
        summary = worker.report or f"{worker.name} ended early, with exit code {worker.exit_code}."
    return Failure(WorkerCrash(summary), summary, time.monotonic(), is_final=stopped)
