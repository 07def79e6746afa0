"""What a background cell's worker sends to the kernel as the cell ends."""

from __future__ import annotations

from typing import Any, NamedTuple

from mpnb.base.errors import TransferError
from mpnb.channel.messaging import WorkerRequest
from mpnb.state.payloads import unpack
from mpnb.system import Handle

# In the kernel: the variables that each job has delivered. Its end takes them out.
delivered: dict[int, dict[str, object]] = {}


class Deliver(WorkerRequest[str | None]):
    """Gives the kernel a pickle of variables. The answer is why it cannot be unpickled, if so."""

    data: bytes
    handles: list[Handle]

    def answer_for(self, worker: Any) -> str | None:
        try:
            delivered[worker.job], _imported = unpack(self.data, self.handles, "It")
        except TransferError as error:
            return reason_in(error)
        return None


def reason_in(error: TransferError) -> str:
    """Return the part of an error's text that says what is wrong, without its advice."""
    return " ".join(str(error).partition("  to fix it")[0].split())


class Report(NamedTuple):
    """The result of the cell's task: what happened to the variables that did not come back."""

    deleted: list[str]
    refused: dict[str, str]  # With the reason for each.
    changed_in_place: list[str]
    changed_definitions: list[str]  # Classes and functions, which come back only by name.
