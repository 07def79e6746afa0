"""The multiprocessing context that torch's iterator is given, in the kernel.

torch asks it for queues, an event and processes, and gets mpnb's (see `batches`).
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from mpnb.base import journal
from mpnb.pytorch import batches
from mpnb.pytorch.metering import Meter
from mpnb.start.in_kernel import popen
from mpnb.state.modules.exclusions import home_of
from mpnb.system import Channel
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

# What is packed once for all the workers: each parameter of torch's worker loop, and the name by
# which the user knows it.
_SHARED = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}
_ENDS = ("index_queue", "data_queue", "done_event")  # In a worker, a `WorkerEnd` is all three.
_HOLDER = "dataset_holder"  # From torch 2.14, the dataset comes in a list of one.


def _is_cells(function: Any) -> bool:
    return home_of(function.func if type(function) is functools.partial else function) == "__main__"


class _Postponed:
    """Stands for a worker's process until its iterator is first read."""

    def __init__(self, target: Callable[..., object], given: dict[str, object]) -> None:
        self.target, self.given, self.pid = target, given, os.getpid()

    def start(self) -> None: ...
    def join(self, timeout: float | None = None) -> None: ...

    def is_alive(self) -> bool:
        return False


class Context:
    """Makes one iterator's queues and processes. `real` is the context that torch would use."""

    def __init__(self, real: Any, group: Group, meter: Meter) -> None:
        self._real, self.group, self._meter = real, group, meter
        self.is_postponed = meter.is_unread
        self.inbox: batches.Inbox | None = None
        self.requests: list[batches.Requests] = []
        self.sent: dict[int, Any] = {}  # The indices of each batch that has not been yielded.
        self._shared: dict[str, object] = {}

    def Queue(self) -> batches.Inbox | batches.Requests:
        """Make a queue. torch asks first for the one for results, then for one for each worker."""
        if self.inbox is None:
            self.inbox = batches.Inbox(self._meter)
            return self.inbox
        self.requests.append(batches.Requests(self.sent))
        return self.requests[-1]

    def Event(self) -> batches.DoneEvent:
        return batches.DoneEvent(self.requests)

    def Process(self, target: Callable[..., object], args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        given = dict(zip(_parameters(target), args, strict=False))
        if _HOLDER in given:
            [given["dataset"]] = given[_HOLDER]
        return _Postponed(target, given) if self.is_postponed else self._process(target, given)

    def start_postponed(self, processes: list[Any]) -> None:
        """Replace each `_Postponed` in torch's list with a real process, and start it."""
        __tracebackhide__ = True
        self.is_postponed = False
        for number, postponed in enumerate(processes):
            process = self._process(postponed.target, postponed.given)
            process.daemon = True
            process.start()
            processes[number] = process

    def _process(self, target: Callable[..., object], given: dict[str, Any]) -> Any:
        """Make a worker's process. `given` has the arguments of torch's loop, by name."""
        __tracebackhide__ = True
        names, requests = _parameters(target), given["index_queue"]
        if not self.group.forked and any(map(_is_cells, [given["collate_fn"], given["init_fn"]])):
            self.group.sender.runs_cell_code = True  # The dataset is packed before they are.
        for name, title in _SHARED.items():
            if name not in self._shared:
                self._shared[name] = self.group.share(given[name], title)
        passed = given | self._shared | {_HOLDER: [self._shared["dataset"]]}
        arguments = [passed[name] for name in names if name in given]
        ends = [names.index(name) for name in _ENDS]
        process = self._real.Process(
            target=batches.run_worker, args=(target, arguments, ends, names.index("init_fn"))
        )
        process.name = process.name.replace("Process", "LoaderWorker")
        task = f"{type(given['dataset']).__name__} batch"
        popen.enlist(
            process,
            self.group,
            self.requests.index(requests),
            with_channel=True,
            task=task,
            then=functools.partial(self._connect, requests),
        )
        return process

    def _connect(self, requests: batches.Requests, worker: Worker, channel: Channel) -> None:
        """Join a worker that has just started to the iterator's queues."""
        assert self.inbox
        self._meter.add_worker(worker)
        outbox = batches.Outbox(channel, self.inbox.fail)
        self.inbox.listen(worker, channel, outbox)
        requests.connect(worker, outbox)

    @property
    def workers(self) -> list[Worker]:
        return [requests.worker for requests in self.requests if requests.worker]

    def finish_starting(self) -> None:
        """Let go of what was shared with the workers, now that all have been started."""
        self._shared.clear()


@functools.cache
def _parameters(loop: Callable[..., object]) -> list[str]:
    return list(inspect.signature(loop).parameters)


class LoaderWithContext:
    """Looks like a loader with another `multiprocessing_context`, so the user's is not changed."""

    def __init__(self, loader: DataLoader, context: Context) -> None:
        self._loader, self.multiprocessing_context = loader, context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


@functools.cache
def is_known_worker_loop(loop: Callable[..., object]) -> bool:
    """Whether torch's worker loop has the parameters that mpnb needs. If not, say so, once."""
    names = {"dataset" if name == _HOLDER else name for name in _parameters(loop)}
    has_all = {*_SHARED, *_ENDS} <= names
    if not has_all:
        journal.say(
            f"torch {torch.__version__} starts loader workers in a way that mpnb does not know. "
            "They still get the cells' code, but have no crash reports and no fallback."
        )
    return has_all
