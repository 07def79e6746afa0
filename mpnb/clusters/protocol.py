"""The messages between the kernel's `Machine` and the `Agent` on that machine.

Commands go to the agent, and reports come back. Each stream keeps its order. A worker is named by a
number that the kernel chooses.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

ChannelName = Literal["control", "work"]
Action = Literal["terminate", "kill", "interrupt", "stack", "revoke"]


class Description(NamedTuple):
    """What a worker on this machine starts with, in place of the notebook's."""

    host: str
    pid: int  # Of Dask's process, which is the worker's parent.
    path: list[str]
    working_folder: str
    folder: str  # The agent's own, for regions and stack dumps.


# Commands.


class Send(NamedTuple):
    """Passes a message on to a worker. The first on its control channel is its `StartupData`."""

    worker: int
    channel: ChannelName
    data: bytes


class Signal(NamedTuple):
    """Writes the parent's fields of a worker's slot, and then acts on its process."""

    worker: int
    action: Action
    revoked: int
    interrupted: int


class EndTurn(NamedTuple):
    """Gives back the thread of this turn, or of any earlier one."""

    worker: int
    turn: int


class DropRegion(NamedTuple):
    key: str


Command = Send | Signal | EndTurn | DropRegion

# Reports.


class Status(NamedTuple):
    """A copy of a worker's slot. Once it shows a `revoked` batch, no more of that will begin."""

    worker: int
    slot: bytes
    usage: tuple[float, float, int]  # The fields of a `Usage`.


class Printed(NamedTuple):
    worker: int
    stream: int  # 0 for stdout, and 1 for stderr.
    data: bytes


class Received(NamedTuple):
    """A message from a worker. All that it had printed before has been reported."""

    worker: int
    channel: ChannelName
    data: bytes


class Stack(NamedTuple):
    worker: int
    dump: str


class TurnBegan(NamedTuple):
    worker: int
    turn: int


class Ended(NamedTuple):
    """A worker's last report. Only its machine can tell why it died, so it says that in words."""

    worker: int
    exit_code: int
    dump: str
    finding: str
    cause: str


Report = Status | Printed | Received | Stack | TurnBegan | Ended
