"""What a loader's iterator takes for a multiprocessing context: mpnb's queues and processes."""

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
from mpnb.system import Channel
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_SHARED = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}
_HOLDER = "dataset_holder"  # From torch 2.14, the dataset comes in a list of one.


class _Postponed:
    """Stands for a worker's process until its iterator is first read."""

    def __init__(self, target: Any, given: dict[str, Any]) -> None:
        self.target, self.given, self.pid = target, given, os.getpid()

    def start(self) -> None: ...
    def join(self, timeout: float | None = None) -> None: ...

    def is_alive(self) -> bool:
        return False


class Context:
    def __init__(self, real: Any, group: Group, meter: Meter) -> None:
        self._real, self.group, self._meter = real, group, meter
        self.is_postponed = meter.is_unread
        self.inbox: batches.Inbox | None = None
        self.requests: list[batches.Requests] = []
        self.sent: dict[int, Any] = {}  # The indices of each batch that has not been yielded.
        self._shared: dict[str, Any] = {}

    def Queue(self) -> Any:
        if self.inbox is None:
            self.inbox = batches.Inbox(self._meter)
            return self.inbox
        self.requests.append(batches.Requests(self.sent))
        return self.requests[-1]

    def Event(self) -> batches.Closing:
        return batches.Closing(self.requests)

    def Process(self, target: Any, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        given = dict(zip(_parameters(target), args, strict=False))
        if _HOLDER in given:
            [given["dataset"]] = given[_HOLDER]
        return _Postponed(target, given) if self.is_postponed else self._process(target, given)

    def start_postponed(self, processes: list[Any]) -> None:
        """Put a real process in the place of each."""
        __tracebackhide__ = True
        self.is_postponed = False
        for number, postponed in enumerate(processes):
            process = self._process(postponed.target, postponed.given)
            process.daemon = True
            process.start()
            processes[number] = process

    def _process(self, target: Any, given: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        names, requests = _parameters(target), given["index_queue"]
        for name, title in _SHARED.items():
            if name not in self._shared:
                self._shared[name] = self.group.share(given[name], title)
        passed = given | self._shared | {_HOLDER: [self._shared["dataset"]]}
        arguments = [passed[name] for name in names if name in given]
        ends = [names.index(name) for name in ("index_queue", "data_queue", "done_event")]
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
        assert self.inbox
        self._meter.employ(worker)
        outbox = batches.Outbox(channel, self.inbox.fail)
        self.inbox.listen(worker, channel, outbox)
        requests.connect(worker, outbox)

    @property
    def workers(self) -> list[Worker]:
        return [requests.worker for requests in self.requests if requests.worker]

    def finish_starting(self) -> None:
        self._shared.clear()


@functools.cache
def _parameters(loop: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(loop).parameters)


class WithContext:
    def __init__(self, loader: DataLoader, context: Context) -> None:
        self._loader, self.multiprocessing_context = loader, context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


@functools.cache
def is_known(loop: Callable[..., Any]) -> bool:
    names = {"dataset" if name == _HOLDER else name for name in _parameters(loop)}
    if not (has_all := {*_SHARED, "index_queue", "data_queue", "done_event"} <= names):
        journal.say(
            f"torch {torch.__version__} starts loader workers in a way that mpnb does not know. "
            "They still get the cells' code, but have no crash reports and no fallback."
        )
    return has_all
