"""A job is one call of `map` or `submit`; a task is the part of it that one worker runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from mpnb.base.host import host
from mpnb.state.payloads import Payload, TaskCall, perform, unpack
from mpnb.state.pickled_globals import GlobalsSnapshot

_HANDLE_WEIGHT = 1 << 18  # So that descriptors, like bytes, limit what is packed ahead.
_sequence = itertools.count()


class Job:
    """Pools and executors each subclass this to deliver results in their own way."""

    name = ""
    snapshot: GlobalsSnapshot | None = None
    in_kernel = False
    concurrent = False  # In the kernel, its tasks may wait for each other, so each needs a thread.
    reads_variables = False
    is_lazy = False
    is_over = False

    def __init__(self) -> None:
        self.origin = host.origin

    def claim(self) -> bool:
        """Called before a task first starts. False if it has been cancelled."""
        return True

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """End the whole job now."""
        raise NotImplementedError

    def crashed(self, index: int, error: BaseException) -> None:
        self.fail(error)

    def all_submitted(self, count: int) -> None:
        """Called once the last of a lazy job's tasks is known."""

    def remote_cause(self, text: str) -> BaseException:
        raise NotImplementedError


class Task:
    __slots__ = (
        "attempts",
        "call",
        "index",
        "job",
        "number",
        "payload",
        "sequence",
        "snapshot",
        "weight",
    )

    def __init__(
        self,
        job: Job,
        index: int,
        payload: Payload | None,
        snapshot: GlobalsSnapshot | None,
        call: TaskCall | None,
    ) -> None:
        """`call` is for a task in the kernel whose arguments could not be copied."""
        self.job, self.index = job, index
        self.payload, self.snapshot, self.call = payload, snapshot, call
        self.sequence = next(_sequence)
        self.weight = len(payload.data) + _HANDLE_WEIGHT * len(payload.handles) if payload else 0
        self.number = self.attempts = 0

    @property
    def run_here(self) -> Callable[[], Any]:
        """It holds neither the job nor the globals, so it is cheap to keep for `%mpnb debug`."""
        return functools.partial(_run, self.payload, self.call)


def _run(payload: Payload | None, call: Any) -> Any:
    __tracebackhide__ = True
    if payload:
        call = unpack(payload.data, payload.handles, "The task")
        if payload.head:
            call = TaskCall(*unpack(payload.head, [], "The task"))._replace(arguments=call)
    return perform(*call)
