"""Gives a worker's code what a cell's has."""

from __future__ import annotations

from mpnb.base.host import FrontEnd, host
from mpnb.workers.messaging import ParentConnection
from mpnb.workers.slot import Slot


def enter(front_end: FrontEnd, parent: ParentConnection, slot: Slot, *, forked: bool) -> None:
    """At the start of each of a worker's lives."""
    host.front_end = front_end
