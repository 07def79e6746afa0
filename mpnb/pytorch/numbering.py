"""Numbers the nodes of a launch that was given no `node_rank`, in their agents.

The host of the store is node 0. Each other node takes a ticket, and the host publishes a roster of
tickets once it has enough. torch's `c10d` rendezvous would do the job, but unpickles what anyone
has put in the store.
"""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING

from mpnb.pytorch.cluster import Cluster

if TYPE_CHECKING:
    from torch.distributed import Store

_TICK = 0.05


def publish_roster(store: Store, cluster: Cluster) -> None:
    """On the host: wait for enough other nodes, and publish their tickets in order.

    A ticket counts only while its holder's heartbeat goes on, as a node may give up and return.
    """
    prefix, deadline = f"mpnb/{cluster.run_id}", time.monotonic() + cluster.timeout
    beats: dict[int, int] = {}
    while time.monotonic() < deadline:
        tickets = range(1, store.add(f"{prefix}/tickets", 0) + 1)
        earlier, beats = beats, {n: store.add(f"{prefix}/beats/{n}", 0) for n in tickets}
        living = [ticket for ticket in earlier if beats[ticket] > earlier[ticket]]
        if len(living) >= cluster.nodes - 1:
            store.set(f"{prefix}/roster", json.dumps(living[: cluster.nodes - 1]))
            return
        time.sleep(5 * _TICK)
    raise TimeoutError("too few came")


def take_number(store: Store, cluster: Cluster) -> int:
    """On any other node: take a ticket, wait for the roster, and return this node's number."""
    prefix, deadline = f"mpnb/{cluster.run_id}", time.monotonic() + cluster.timeout
    ticket = store.add(f"{prefix}/tickets", 1)
    while not store.check([f"{prefix}/roster"]):
        if time.monotonic() > deadline:
            raise TimeoutError("too few came")
        store.add(f"{prefix}/beats/{ticket}", 1)
        time.sleep(_TICK)
    if ticket not in (roster := json.loads(store.get(f"{prefix}/roster"))):
        raise TimeoutError("they had already met, without this one")
    return int(roster.index(ticket)) + 1
