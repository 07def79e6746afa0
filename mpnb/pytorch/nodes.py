"""Runs the kernel's side of a launch across machines: it starts ranks when its agent says so.

The agent is a process of its own. A rendezvous waits in native code that Interrupt cannot break,
and holds a port; ending the process deals with both.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import queue
import time
from typing import Any

from mpnb.base import journal, threads
from mpnb.base.errors import WorkerCrash, one_line
from mpnb.base.messages import Message
from mpnb.channel import messaging
from mpnb.pytorch.cluster import Abort, Cluster, End, Poll, Progress, StartRanks, StopRanks, Trouble
from mpnb.pytorch.ranks import Call, Failure, Ranks
from mpnb.pytorch.stores import World
from mpnb.start.in_kernel import popen
from mpnb.system import HUNG_UP, Channel
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all
from mpnb.workers.in_worker import bootstrap

_DEFAULT_PORT = 29400
_ABORT_SECONDS = 1.0  # Seconds that the agent gets to tell the other nodes of an abort.


def parse_endpoint(endpoint: object) -> tuple[str, int]:
    """Split `"host:port"`. The port may be left out, and an IPv6 address goes in brackets."""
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
    from mpnb.pytorch import agent  # It imports most of torch.distributed.

    agent.run(cluster, bootstrap.this_worker.work)


class _Node:
    """This machine's part in the launch: its agent, and the ranks of the current attempt."""

    def __init__(self, call: Call, cluster: Cluster) -> None:
        self.call, self.cluster = call, cluster
        self.ranks: Ranks | None = None
        self.failure: Failure | None = None
        self.requests: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def start_agent(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_be_agent, args=(self.cluster,), name="launch agent")
        group = Group("helper", 1, "spawn", "Launch agent")
        popen.enlist(self.process, group, with_channel=True, then=self._connect)
        self.process.start()

    def _connect(self, agent: Worker, channel: Channel) -> None:
        self.agent, self.channel = agent, channel
        threads.start("agent", self._listen, lambda error: self.requests.put(End(str(error))))

    def _listen(self) -> None:
        with contextlib.suppress(*HUNG_UP):
            while True:
                self.requests.put(messaging.receive(self.channel))
        self.agent.wait()
        reason = self.agent.report or self.agent.start_error or "it was ended"
        self.requests.put(End(f"The launch lost its agent: {reason}"))

    def serve(self) -> list[object] | Failure:
        """Do as the agent asks until the launch ends. Returns the results, or the failure."""
        __tracebackhide__ = True
        while True:
            try:
                request = self.requests.get(timeout=0.05)
            except queue.Empty:
                continue
            match request:
                case End(trouble):
                    return self._outcome(trouble)
                case StartRanks(world, cause):
                    self._start_ranks(world, cause)
                case StopRanks():
                    self._stop_ranks()
            answer = self._progress() if isinstance(request, Poll) else Progress()
            with contextlib.suppress(*HUNG_UP):  # The listener reports a lost agent.
                messaging.send(self.channel, answer)

    def _start_ranks(self, world: World, cause: str) -> None:
        __tracebackhide__ = True
        if world.restarts:
            journal.say(restart_notice(cause, world.restarts, world.max_restarts))
        self.failure, self.ranks = None, Ranks(self.call, world)
        self.ranks.start()

    def _progress(self) -> Progress:
        assert self.ranks
        self.failure = failure = self.ranks.failure
        if failure is None:
            return Progress(self.ranks.have_succeeded)
        return Progress(trouble=Trouble(failure.summary, failure.is_final, failure.is_echo))

    def _stop_ranks(self) -> None:
        if self.ranks:
            self.ranks.stop()

    def _outcome(self, trouble: str | None) -> list[object] | Failure:
        """Choose what to report: this machine's own error, unless it only echoes another's."""
        if trouble is None:
            assert self.ranks
            return self.ranks.results
        if self.failure and (not self.failure.is_echo or self.failure.summary in trouble):
            return self.failure
        return Failure(WorkerCrash(trouble), trouble, time.monotonic())

    def leave(self, error: BaseException | None) -> None:
        """End the agent and the ranks.

        After an error of the kernel's own, the agent first gets a moment to tell the other nodes.
        """
        try:
            if error and self.ranks:
                interrupted = isinstance(error, KeyboardInterrupt)
                reason = "the launch was interrupted." if interrupted else one_line(error)
                with contextlib.suppress(*HUNG_UP):
                    messaging.send(self.channel, Abort(reason))
                self.agent.wait(_ABORT_SECONDS)
        finally:
            if hasattr(self, "agent"):
                end_all([self.agent], "terminate", patience=0)
            self._stop_ranks()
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
