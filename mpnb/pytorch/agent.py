"""Runs torch's elastic agent in a helper process, for ranks that the kernel runs.

torch does the static rendezvous, numbers the ranks and counts the restarts. Its nodes learn of each
other's failures only if a collective breaks, so these agents also post them in the rendezvous's
store.
"""

from __future__ import annotations

import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters, registry

from mpnb.base import log, threads
from mpnb.base.errors import one_line
from mpnb.base.messages import Message
from mpnb.channel import messaging
from mpnb.pytorch import numbering, stores
from mpnb.pytorch.cluster import Abort, Cluster, End, Poll, Progress, StartRanks, StopRanks, Trouble
from mpnb.system import Channel

if TYPE_CHECKING:
    from torch.distributed import Store

SILENCE = 30.0  # A node that has not been heard for this long is lost.
_BEAT, _TICK = 1.0, 0.1  # Seconds between heartbeats, and between polls.
_FAREWELL = 10.0  # The most seconds that a node waits for the others as it leaves.


class _LaunchFailed(Exception):
    """The launch has failed, and is not to be started again."""


class _Board:
    """What the nodes tell each other during one attempt, as keys in the rendezvous's store."""

    def __init__(self, store: Store, world: stores.World) -> None:
        self._store, self._world = store, world
        self.lost: set[int] = set()
        # For each node: its count of heartbeats, and when that was last seen to change.
        self._beats = dict.fromkeys(range(world.nodes), (0, time.monotonic()))

    def _key(self, name: str) -> str:
        return f"mpnb/{self._world.restarts}/{name}"

    def count(self, name: str, more: int = 0) -> int:
        """Add `more` to a counter that all the nodes share, and return its value."""
        return int(self._store.add(self._key(name), more))

    def beat(self) -> None:
        self.count(f"alive/{self._world.node}", 1)

    @property
    def all_are_heard(self) -> bool:
        return all(time.monotonic() - heard < 2 * _BEAT for _, heard in self._beats.values())

    def post(self, trouble: Trouble) -> None:
        """Tell every node of a failure. Only the first that is posted stays."""
        summary = f"On node {self._world.node}, {trouble.summary}"
        self._store.compare_set(self._key("trouble"), "", json.dumps([summary, trouble.is_final]))

    def trouble(self) -> Trouble | None:
        """Post any node that has gone silent, and return the first failure posted, if any."""
        now = time.monotonic()
        for node, (beats, heard) in self._beats.items():
            if (latest := self.count(f"alive/{node}")) != beats:
                self._beats[node] = latest, now
            elif now - heard > SILENCE:
                text = f"node {node} went silent for {SILENCE:g} s: its kernel or network is gone."
                self.post(Trouble(text, is_final=True))
                self.lost.add(node)
        if not self._store.check([self._key("trouble")]):
            return None
        return Trouble(*json.loads(self._store.get(self._key("trouble"))))


class _Agent(elastic.SimpleElasticAgent):  # type: ignore[misc]
    """An elastic agent that asks the kernel to start, poll and stop the ranks."""

    def __init__(self, cluster: Cluster, kernel: Channel) -> None:
        self.cluster, self.kernel = cluster, kernel
        self.board: _Board | None = None
        self.cause = ""
        self._attempts = 0
        self._is_done = False
        self._ranks_store: Any = None
        super().__init__(
            elastic.WorkerSpec(
                role="default",
                local_world_size=cluster.nprocs,
                rdzv_handler=_rendezvous(cluster),
                entrypoint="mpnb.launch",
                max_restarts=cluster.max_restarts,
                monitor_interval=_TICK,
            )
        )
        threads.start("heartbeat", self._keep_beating, None)  # The others notice a silence.

    def _keep_beating(self) -> None:
        with log.ignoring(DistError, doing="telling other machines that this one lives"):
            while True:
                time.sleep(_BEAT)
                if self.board:
                    self.board.beat()

    def _ask(self, request: Message) -> Progress:
        """Send the kernel a request and return its reply. Raises `_LaunchFailed` if it gives up."""
        messaging.send(self.kernel, request)
        answer = messaging.receive(self.kernel)
        if isinstance(answer, Abort):
            if self.board:
                self.board.post(Trouble(answer.reason, is_final=True))
            raise _LaunchFailed(answer.reason)
        assert isinstance(answer, Progress)
        return answer

    def _start_workers(self, worker_group: Any) -> dict[int, object]:
        """Have the kernel start its ranks, once node 0 has opened a store for them."""
        group, cluster = worker_group, self.cluster
        ranks = [worker.global_rank for worker in group.workers]
        world = stores.World(
            group.master_addr, 0, cluster.run_id, ranks, group.workers[0].world_size,
            group.group_rank, group.group_world_size, self._attempts, cluster.max_restarts,
        )  # fmt: skip
        self.board = board = _Board(group.store, world)
        self._attempts, self._is_done = self._attempts + 1, False
        if world.node == 0:
            # A new one each time, or ranks would read the addresses of those that they replace.
            self._ranks_store = stores.open_store(world.address)
            board.count("port", self._ranks_store.port)
        while not (port := board.count("port")):
            if trouble := board.trouble():
                raise _LaunchFailed(trouble.summary)
            time.sleep(_TICK)
        self._ask(StartRanks(world._replace(port=port), self.cause))
        return dict(enumerate(ranks))

    def _monitor_workers(self, worker_group: Any) -> object:
        """Poll this node's ranks and the board, and tell torch how the attempt stands.

        No node succeeds until all have, so that all start again together if one fails.
        """
        assert self.board
        progress = self._ask(Poll())
        if own := progress.trouble:
            if not own.is_echo or self.board.all_are_heard:  # Or a lost node may be its cause.
                self.board.post(own)
        elif progress.have_succeeded and not self._is_done:
            self._is_done = True
            self.board.count("done", 1)
        if self.board.count("done") == self.cluster.nodes:
            values = {worker.global_rank: None for worker in worker_group.workers}
            return elastic.RunResult(elastic.WorkerState.SUCCEEDED, values)
        if not (trouble := self.board.trouble()):
            return elastic.RunResult(elastic.WorkerState.HEALTHY)
        self.cause = trouble.summary
        if trouble.is_final or self._attempts > self.cluster.max_restarts:
            raise _LaunchFailed(trouble.summary)
        return elastic.RunResult(elastic.WorkerState.FAILED)

    def _stop_workers(self, *_: object, **__: object) -> None:
        self._ask(StopRanks())

    def _shutdown(self, *_: object, **__: object) -> None:
        """Do nothing: the kernel stops its ranks when this process ends."""

    def _exit_barrier(self) -> None:
        """Do nothing: `_monitor_workers` has already waited for the others."""

    def leave(self, *, is_host: bool) -> None:
        """Wait until it is safe for this process to end.

        The host stays until all have the news. The rest wait to see it go, so that a new launch
        cannot join its store.
        """
        if board := self.board:
            with log.ignoring(DistError, doing="leaving a launch"):
                board.count("left", 1)
                # Any other node keeps asking until the store has gone, which raises.
                _wait(
                    lambda: board.count("left") >= self.cluster.nodes - len(board.lost) and is_host
                )


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _FAREWELL
    while not condition() and time.monotonic() < deadline:
        time.sleep(_TICK / 5)


def _rendezvous(cluster: Cluster) -> object:
    """Make torch's static rendezvous, for a node that knows its number."""
    address = cluster.address
    parameters = RendezvousParameters(
        "static",
        f"[{address}]:{cluster.port}" if ":" in address else f"{address}:{cluster.port}",
        cluster.run_id,
        cluster.nodes,
        cluster.nodes,
        local_addr=address if stores.is_loopback(address) else None,
        rank=cluster.node,
        timeout=math.ceil(cluster.timeout),
    )
    return registry.get_rendezvous_handler(parameters)


def _host(cluster: Cluster) -> object:
    """Open the rendezvous's store if this node is to hold it, or else return None.

    Node 0 holds it. Without numbers, the first node at its address does.
    """
    if cluster.node:
        return None
    try:
        if cluster.node is None:
            family = socket.AF_INET6 if ":" in cluster.address else socket.AF_INET
            with socket.socket(family) as probe:
                probe.bind((cluster.address, 0))
        return stores.open_store(cluster.address, cluster.port)
    except OSError as error:
        if cluster.node is None:
            return None
        raise _LaunchFailed(
            f"Node 0 cannot listen at {cluster.address}:{cluster.port}: {error.strerror}. "
            "Give rdzv_endpoint a free port, and node_rank=0 to one machine only."
        ) from None


def _number(cluster: Cluster, hosted: Store | None) -> int:
    """Return this node's number, agreeing on one with the others if none was given."""
    if cluster.node is not None:
        return cluster.node
    if hosted is None:
        return numbering.take_number(
            stores.join_store(cluster.address, cluster.port, cluster.timeout), cluster
        )
    numbering.publish_roster(hosted, cluster)
    return 0


def run(cluster: Cluster, kernel: Channel) -> None:
    """Take part in the launch until it is over, and tell the kernel how it ended."""
    # Or the rendezvous opens one more store, on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable()
    with open(os.devnull, "wb") as nowhere:  # torch logs a native stack at every retry.
        os.dup2(nowhere.fileno(), 2)
    stores.allow_joining()
    agent = store = trouble = None
    endpoint = f"{cluster.address}:{cluster.port}"
    try:
        store = _host(cluster)
        agent = _Agent(cluster._replace(node=_number(cluster, store)), kernel)
        if agent.run() is None:
            trouble = f"The rendezvous at {endpoint} was closed."
    except _LaunchFailed as over:
        trouble = str(over)
    except (DistError, RendezvousError, TimeoutError) as error:
        if agent and agent.board:
            trouble = f"The node at {endpoint} has gone, or cannot be reached."
        else:
            trouble = (
                f"The {cluster.nodes} nodes did not meet at {endpoint}. Run the launch on each, "
                "with the same nnodes, rdzv_endpoint and rdzv_id, "
                f"within rdzv_timeout ({cluster.timeout:g} s)."
            )
        trouble += f"\n{one_line(error)}"
    if agent:
        agent.leave(is_host=store is not None)
    messaging.send(kernel, End(trouble))
