"""Describes a launch across machines, and the messages between a kernel and its agent."""

from __future__ import annotations

from typing import NamedTuple

from mpnb.base.messages import Message
from mpnb.pytorch.stores import World


class Cluster(NamedTuple):
    """The arguments of `mpnb.launch` that concern the other machines."""

    address: str
    port: int
    nodes: int
    node: int | None  # With None, the nodes number themselves.
    nprocs: int
    run_id: str
    timeout: float
    max_restarts: int


class Trouble(NamedTuple):
    """A `ranks.Failure` without its exception, fit to send to other machines."""

    summary: str
    is_final: bool
    is_echo: bool = False


# From the agent. The kernel replies to each but `End` with a `Progress`.


class StartRanks(Message):
    """Start this machine's ranks. After a failure, `cause` says why they start again."""

    world: World
    cause: str


class Poll(Message):
    """Ask how this machine's ranks are doing."""


class StopRanks(Message):
    """Stop this machine's ranks, before a restart."""


class End(Message):
    """The launch is over on every node. `trouble` is None if it succeeded."""

    trouble: str | None


# From the kernel.


class Progress(Message):
    """How this machine's ranks are doing. It is filled in only in reply to `Poll`."""

    have_succeeded: bool = False
    trouble: Trouble | None = None


class Abort(Message):
    """Sent in place of any reply, when the kernel is giving up."""

    reason: str
