"""A launch across machines, as the kernel sees it: it runs ranks when its agent says so.

The agent is a process of its own. A rendezvous waits in native code that Interrupt cannot break,
and holds a port; ending the process deals with both.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import queue
import threading
import time
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import WorkerCrash, one_line
from mpnb.pytorch.ranks import Call, Failure, Ranks
from mpnb.pytorch.stores import World
from mpnb.system import Channel
from mpnb.workers import bootstrap, messaging, start
from mpnb.workers.group import Group
from mpnb.workers.worker import Worker, end_all

_DEFAULT_PORT = 29400
_LAST_WORDS = 1.0


class Cluster(NamedTuple):
    address: str
    port: int
    nodes: int
    node: int | None  # None leaves the numbering to the rendezvous.
    nprocs: int
    run_id: str
    timeout: float
    max_restarts: int


class Trouble(NamedTuple):
    summary: str
    is_final: bool
    is_echo: bool = False


def parse_endpoint(endpoint: object) -> tuple[str, int]:
    if isinstance(endpoint, str):
        address, _, port = endpoint.strip().rpartition(":")
        if not address or endpoint.endswith("]"):
            address, port = endpoint.strip(), str(_DEFAULT_PORT)
        plain = address and "/" not in address and not address.startswith(":")
        if plain and port.isdecimal() and 0 < int(port) < 1 << 16:
            return address.strip("[]"), int(port)
    raise ValueError(
        'With nnodes > 1, rdzv_endpoint must be "host:port", the same on every machine, '
        f"not {endpoint!r}"
    )


def restart_notice(summary: str, restarts: int, max_restarts: int) -> str:
    cause = summary.partition("\n")[0]
    return f"{cause}\n  Starting the ranks again ({restarts} of {max_restarts})."


def _be_agent(cluster: Cluster) -> None:
    importlib.import_module("mpnb.pytorch.agent").run(cluster, bootstrap.this_worker.work)


class _Node:
    """The methods that start with `on_` are the agent's requests."""

    def __init__(self, call: Call, cluster: Cluster) -> None:
        self.call, self.cluster = call, cluster
        self.ranks: Ranks | None = None
        self.failure: Failure | None = None
        self.requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()

    def start_agent(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_be_agent, args=(self.cluster,), name="launch agent")
        group = Group("helper", 1, "spawn", "Launch agent")
        start.enlist(self.process, group, with_channel=True, then=self._connect)
        self.process.start()

    def _connect(self, agent: Worker, channel: Channel) -> None:
        self.agent, self.channel = agent, channel
        threading.Thread(target=self._listen, name="mpnb agent", daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.requests.put(messaging.receive(self.channel))
        self.agent.wait()
        reason = self.agent.report or self.agent.start_error or "it was ended"
        self.requests.put(("end", f"The launch lost its agent: {reason}"))

    def serve(self) -> list[Any] | Failure:
        __tracebackhide__ = True
        while True:
            try:
                request, *details = self.requests.get(timeout=0.05)
            except queue.Empty:
                continue
            if request == "end":
                return self._outcome(*details)
            answer = getattr(self, f"on_{request}")(*details)
            with contextlib.suppress(OSError):  # The listener reports a lost agent.
                messaging.send(self.channel, answer)

    def on_start(self, world: World, cause: str) -> None:
        __tracebackhide__ = True
        if world.restarts:
            journal.say(restart_notice(cause, world.restarts, world.max_restarts))
        self.failure, self.ranks = None, Ranks(self.call, world)
        self.ranks.start()

    def on_poll(self) -> Trouble | bool:
        assert self.ranks
        self.failure = failure = self.ranks.failure
        if failure is None:
            return self.ranks.have_succeeded
        return Trouble(failure.summary, failure.is_final, failure.is_echo)

    def on_stop(self) -> None:
        if self.ranks:
            self.ranks.stop()

    def _outcome(self, trouble: str | None) -> list[Any] | Failure:
        if trouble is None:
            assert self.ranks
            return self.ranks.results
        if self.failure and (not self.failure.is_echo or self.failure.summary in trouble):
            return self.failure
        return Failure(WorkerCrash(trouble), trouble, time.monotonic())

    def leave(self, error: BaseException | None) -> None:
        """After an error of the kernel's own, the agent gets a moment to tell the other nodes."""
        try:
            if error and self.ranks:
                interrupted = isinstance(error, KeyboardInterrupt)
                reason = "the launch was interrupted." if interrupted else one_line(error)
                with contextlib.suppress(OSError):
                    messaging.send(self.channel, SystemExit(reason))
                self.agent.wait(_LAST_WORDS)
        finally:
            if hasattr(self, "agent"):
                end_all([self.agent], "terminate", patience=0)
            self.on_stop()
            multiprocessing.active_children()  # Which forgets those that have ended.


def run(call: Call, cluster: Cluster) -> list[Any] | Failure:
    __tracebackhide__ = True
    node = _Node(call, cluster)
    try:
        node.start_agent()
        outcome = node.serve()
    except BaseException as error:
        node.leave(error)
        raise
    node.leave(None)
    return outcome
