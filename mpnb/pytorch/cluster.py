"""A launch across machines: its description, and what a kernel and its agent say to each other."""

from __future__ import annotations

from typing import NamedTuple

from mpnb.base.messages import Message
from mpnb.pytorch.stores import World


class Cluster(NamedTuple):
    address: str
    port: int
    nodes: int
    node: int | None  # With None, the nodes number themselves.
    nprocs: int
    run_id: str
    timeout: float
    max_restarts: int


class Trouble(NamedTuple):
    summary: str
    is_final: bool
    is_echo: bool = False


# From the agent. The kernel replies to each but `End` with a `Progress`.


class StartRanks(Message):
    """After a failure, `cause` says why they start again."""

    world: World
    cause: str


class Poll(Message):
    """How are they doing?"""


class StopRanks(Message):
    """Before a restart."""


class End(Message):
    """The launch is over on every node."""

    trouble: str | None


# From the kernel.


class Progress(Message):
    """Of this machine's ranks."""

    have_succeeded: bool = False
    trouble: Trouble | None = None


class Abort(Message):
    """In place of any reply: the kernel is giving up."""

    reason: str
