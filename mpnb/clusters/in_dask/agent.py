"""The Dask actor that hosts one `mpnb.cluster` block's workers on one machine.

Its methods are coroutines, so they run on Dask's event loop and need none of its threads, which
turns may be holding. Whatever could take over a moment is passed to another thread.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import os
import pickle
import platform
import sys
import threading
import time
import weakref
from collections.abc import Awaitable
from typing import Any

from distributed import Actor, get_worker

from mpnb.base import threads
from mpnb.clusters import packages, protocol
from mpnb.clusters.in_dask.hosted import HostedWorker
from mpnb.clusters.protocol import Command, Report
from mpnb.system import wait_readable
from mpnb.system.janitor import Janitor

_LOOK_EVERY = 0.05  # Seconds between looks at the workers' slots and output.
_LONGEST_POLL = 1.0  # A call that is under way keeps the actor alive, so it must end by itself.
_MEASURE_EVERY = 1.0


class _Hosting:
    """The workers and the files of one block. It is apart from the actor, which it outlives."""

    def __init__(self, token: str) -> None:
        self._token, self._dask = token, get_worker()
        self.janitor = Janitor()  # It clears up if Dask's process is killed.
        self.folder = self.janitor.folder()
        self.workers: dict[int, HostedWorker] = {}  # Each stays until its end has been reported.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.has_reports = asyncio.Event()
        self._reports: list[Report] = []
        self._reporting, self._closing = threading.Lock(), threading.Lock()
        self._is_closed = False
        _hostings[token] = self
        threads.start("agent", self._watch, None)

    def start_worker(
        self, number: int, flags: list[str], variables: dict[str, str]
    ) -> tuple[int, str]:
        with self._closing:
            if self._is_closed:
                raise RuntimeError("The cluster's block has ended.")
            worker = HostedWorker(number, flags, variables, self.janitor, self._report)
            self.workers[number] = worker
            worker.start_threads()
        return worker.child.pid, worker.dump_path

    def _report(self, report: Report) -> None:
        with self._reporting:
            self._reports.append(report)
            is_first = len(self._reports) == 1
        if is_first and self.loop:
            with contextlib.suppress(RuntimeError):  # Dask is shutting down.
                self.loop.call_soon_threadsafe(self.has_reports.set)

    def take_reports(self) -> list[Report]:
        """Return all that is new. A worker's slot and output come before its messages."""
        with self._reporting:
            reports, self._reports = self._reports, []
        if self._is_closed:  # The kernel would take the workers' ends for crashes.
            return []
        news = [report for worker in self.workers.copy().values() for report in worker.news()]
        for report in reports:
            if type(report) is protocol.Ended:
                del self.workers[report.worker]
        return news + reports

    def obey(self, command: Command) -> None:
        if type(command) is protocol.DropRegion:
            threads.start("agent", functools.partial(_remove, self.path_of(command.key)), None)
            return
        worker = self.workers.get(command.worker)  # type: ignore[union-attr]
        match command:
            case protocol.Send(_, channel, data) if worker:
                worker.send(channel, data)
            case protocol.Signal() if worker:
                worker.signal(command)
            case protocol.EndTurn(_, turn) if worker:
                worker.end_turn(turn)

    def path_of(self, key: str) -> str:
        return os.path.join(self.folder, key)

    def _watch(self) -> None:
        """Keep the workers' pipes from filling up, measure them now and then, and end with Dask."""
        measured_at = 0.0
        while not self._is_closed:
            if self._dask.status.name in ("closing", "closed", "failed"):
                self.close()  # Dask would wait for the turns to end, and it keeps its actors.
            workers = [w for w in self.workers.copy().values() if not w.ended.is_set()]
            if time.monotonic() > measured_at + _MEASURE_EVERY:
                for worker in workers:
                    worker.measure()
                measured_at = time.monotonic()
            wait_readable([reader for worker in workers for reader in worker.readers], 0.25)
            is_any = any([worker.read_output() for worker in workers])  # noqa: C419 - read all.
            time.sleep(0.001 if is_any else _LOOK_EVERY)

    def close(self) -> None:
        """End the workers, remove the folder, and end the janitor."""
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
            del _hostings[self._token]
            workers = list(self.workers.copy().values())
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.ended.wait(10)
            self.janitor.remove_folder()
            self.janitor.dismiss_if_idle()
            atexit.unregister(self.janitor.remove_folder)


_hostings: dict[str, _Hosting] = {}  # By token. A turn looks here, so as not to hold the actor.


def take_turn(token: str, worker: int, turn: int) -> None:
    """Hold one of Dask's threads for as long as the kernel gives that worker items."""
    hosting = _hostings.get(token)
    if hosted := hosting and hosting.workers.get(worker):
        hosted.take_turn(turn)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a mapped file until the block ends.
        os.unlink(path)


def _write(path: str, offset: int, data: bytes) -> None:
    with open(path, "ab") as file:
        file.truncate(offset)
        file.write(data)


def _read(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


class Agent:
    """The kernel's handle on a `_Hosting`, which is closed when Dask lets go of this actor."""

    def __init__(self, token: str) -> None:
        self._hosting = _Hosting(token)
        self._deadline = 0.0  # Of the poll that is under way.
        weakref.finalize(self, threads.start, "agent", self._hosting.close, None).atexit = False

    async def describe(self) -> protocol.Description:
        self._hosting.loop = asyncio.get_running_loop()
        path = [folder for folder in sys.path if isinstance(folder, str)]
        folders = os.getcwd(), self._hosting.folder
        return protocol.Description(platform.node(), os.getpid(), path, *folders)

    async def clock(self) -> float:
        return time.time()

    async def missing(self, names: list[str]) -> set[str]:
        return await asyncio.to_thread(packages.missing, names)

    async def versions(self) -> dict[str, str]:
        return await asyncio.to_thread(packages.versions)

    async def start_worker(self, arguments: bytes) -> tuple[int, str]:
        """Start a worker's process, and return its pid and the path of its dump."""
        return await asyncio.to_thread(self._hosting.start_worker, *pickle.loads(arguments))

    async def obey(self, commands: bytes) -> None:
        for command in pickle.loads(commands):
            self._hosting.obey(command)

    async def poll(self) -> bytes:
        """Wait a while for reports, and return the list of them, pickled."""
        hosting, self._deadline = self._hosting, time.monotonic() + _LONGEST_POLL
        while True:
            hosting.has_reports.clear()
            if (reports := hosting.take_reports()) or time.monotonic() > self._deadline:
                return pickle.dumps(reports, pickle.HIGHEST_PROTOCOL)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(hosting.has_reports.wait(), _LOOK_EVERY)

    async def write_region(self, key: str, offset: int, data: bytes) -> None:
        await asyncio.to_thread(_write, self._hosting.path_of(key), offset, data)

    async def read_region(self, key: str, offset: int, size: int) -> bytes:
        return await asyncio.to_thread(_read, self._hosting.path_of(key), offset, size)

    async def link_region(self, key: str, folder: str) -> None:
        """Share the file of another agent on this host. Raises `OSError` if it is out of reach."""
        await asyncio.to_thread(os.link, os.path.join(folder, key), self._hosting.path_of(key))

    async def copy_region(self, key: str, offset: int, size: int, address: str, actor: str) -> None:
        """Fetch a part of a region from the agent at that address, which has that key in Dask."""
        peer: Any = Actor(Agent, address, actor)
        part: Awaitable[bytes] = peer.read_region(key, offset, size)
        # Under another name, as the kernel may give this copy up and upload the region meanwhile.
        await self.write_region(f"{key}.copy", offset, await part)

    async def finish_copy(self, key: str) -> None:
        path = self._hosting.path_of(key)
        os.replace(f"{path}.copy", path)

    async def close(self) -> None:
        self._deadline = 0.0  # Dask would log a poll that is cut short as its client closes.
        self._hosting.has_reports.set()
        await asyncio.to_thread(self._hosting.close)
