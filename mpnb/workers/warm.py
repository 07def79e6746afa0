"""Processes that are ready before they are needed: a template on Linux, and spares elsewhere."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from mpnb.base import log, threads
from mpnb.base.log import logger
from mpnb.base.options import options
from mpnb.serialize import blocks
from mpnb.state import imports
from mpnb.system import machine
from mpnb.workers.interpreters import Forking, Started, WarmProcess
from mpnb.workers.slot import STARTING
from mpnb.workers.worker import living

IDLE_SECONDS = 600.0
MAX_SPARES = 8
_REPLACE_AFTER = 0.3  # So that new spares do not compete with workers that are just starting.
_NEARLY_READY = 0.25
_AHEAD = 4  # More forks than this take longer than the packing does.
_DESCRIPTORS_TO_SPARE = 48  # Under a low limit, the last ones are for workers.


def mode() -> str | None:
    if not options.warm_start:
        return None
    return "spare" if options.warm_start == "spares" or sys.platform != "linux" else "template"


class WarmStart:
    def __init__(self) -> None:
        self.ready: list[WarmProcess] = []
        self.extra_modules: list[str] = []
        self._changed = threading.Condition()
        self._wanted: list[str] | None = None
        self._due: float | None = None
        self._unsafe: set[str] = set()
        self._thread: threads.Thread | None = None
        self._spares = 2
        self._ahead: collections.deque[Forking] = collections.deque()
        self._used = time.monotonic()
        self.settled = threading.Event()

    @property
    def is_on(self) -> bool:
        return self._wanted is not None

    def prepare(self, delay: float = 0.0) -> None:
        """Get ready, in the background, for workers that need what the notebook has imported."""
        if mode() is None:
            return
        modules = ["cloudpickle", *imports.libraries(), *self.extra_modules]
        modules += [name for name in _LAZY if name in sys.modules]
        with self._changed:
            self._wanted, self._used = modules, time.monotonic()
            self._due = self._used + delay
            self.settled.clear()
            self._changed.notify()
            if self._thread is None:
                self._thread = threads.Thread("mpnb warm", self._run, self._fail)
                self._thread.start()

    def _fail(self, error: RuntimeError) -> None:
        """Workers start cold until the next `prepare`."""
        with self._changed:
            self._thread = None
            self.settled.set()
        threads.report(error)

    def _run(self) -> None:
        while True:
            with self._changed:
                while self._wanted is not None and (self._due or 1e18) > (now := time.monotonic()):
                    if self._due is None:
                        self.settled.set()
                    if living:
                        self._used = now
                    elif now - self._used > IDLE_SECONDS:
                        self.release()
                        break
                    self._changed.wait(self._due - now if self._due else IDLE_SECONDS / 10)
                if self._wanted is None:
                    self._thread = None
                    self.settled.set()
                    return
                if mode() == "spare" and any(
                    w.slot.state == STARTING for w in list(living.values())
                ):
                    self._due = time.monotonic() + _REPLACE_AFTER
                    continue
                self._due, wanted = None, self._wanted
            with log.ignoring(
                OSError, EOFError, doing="preparing workers"
            ):  # Workers then start cold.
                self._top_up(wanted)

    def _devices_wanted(self) -> list[str | None]:
        """One entry for each process that should be ready."""
        if mode() != "spare":
            return [None] * (mode() == "template")
        devices: Sequence[str | None] = options.worker_devices or [None]
        count = min(max(self._spares, len(devices)), MAX_SPARES)
        return list(itertools.islice(itertools.cycle(devices), count))

    def _top_up(self, wanted: list[str]) -> None:
        role, devices = mode(), self._devices_wanted()
        lacking = devices.copy()
        for ready in list(self.ready):
            if ready.role != role or ready.device not in devices or not ready.is_usable():
                self._dismiss(ready)
            elif ready.device in lacking:
                lacking.remove(ready.device)
        if sys.platform != "win32":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()
        modules = [name for name in wanted if role == "spare" or name not in self._unsafe]
        # The kernel has imported the same libraries, so no spare will be larger than it is.
        most = machine.footprint(os.getpid())
        if role == "spare" and not machine.has_room_for(most, len(self.ready) + len(lacking)):
            self._fill_one_by_one(lacking, modules)
            return
        for device in lacking:
            self._add(device)
        work = (functools.partial(self._preload, ready, modules) for ready in self.ready)
        for thread in [threads.start("preload", each, None) for each in work]:
            thread.join()

    def _add(self, device: str | None) -> WarmProcess | None:
        with self._changed:
            role = mode()
            if not (role and self.is_on) or machine.descriptors_left() < _DESCRIPTORS_TO_SPARE:
                return None
            self.ready.append(ready := WarmProcess(role, device))
            return ready

    def _fill_one_by_one(self, lacking: list[str | None], modules: list[str]) -> None:
        """When memory is short. What one spare's imports cost shows whether the next would fit."""
        cost = nothing = machine.Footprint()
        for ready in list(self.ready):
            if ready.has(modules) or machine.has_room_for(cost):
                self._preload(ready, modules)
                cost = max(cost, machine.footprint(ready.started.child.pid))
            if not (ready.has(modules) and machine.has_room_for(nothing)):
                self._dismiss(ready)
                lacking = []
        for device in lacking:
            if not (machine.has_room_for(cost) and (new := self._add(device))):
                return
            self._preload(new, modules)
            cost = max(cost, machine.footprint(new.started.child.pid))
            if not machine.has_room_for(nothing):
                self._dismiss(new)
                return

    def _preload(self, ready: WarmProcess, modules: list[str]) -> None:
        try:
            unsafe = ready.preload(modules)
        except (OSError, EOFError):
            logger.debug("The %s was lost while it imported.", ready.role, exc_info=True)
            self._dismiss(ready)
            return
        if unsafe:
            logger.debug("%s is kept out of the template: it makes a fork unsafe.", unsafe)
            self._unsafe.add(unsafe)
            self._dismiss(ready)
            self._due = time.monotonic()

    def _remove(self, ready: WarmProcess) -> bool:
        with self._changed:
            present = ready in self.ready
            self.ready = [other for other in self.ready if other is not ready]
            return present

    def _dismiss(self, ready: WarmProcess) -> None:
        if self._remove(ready):
            ready.dismiss()

    def _request_forks(self, count: int, patience: float) -> list[Forking]:
        for ready in self.ready:
            is_fit = ready.role == mode() == "template" and ready.is_usable()
            if is_fit and ready.busy.acquire(timeout=patience):
                try:
                    if ready in self.ready and not ready.is_spent:
                        return [ready.request_fork() for _ in range(count)]
                except OSError:
                    self._dismiss(ready)
                finally:
                    ready.busy.release()
        return []

    @contextlib.contextmanager
    def forking_ahead(self, count: int) -> Iterator[None]:
        """The template forks while the kernel is comparing modules and packing."""
        self._ahead += self._request_forks(min(count, _AHEAD), 0)
        try:
            yield
        finally:
            self._ahead.clear()

    def _take_fork(self) -> Started | None:
        try:
            requested = [self._ahead.popleft()]
        except IndexError:
            requested = self._request_forks(1, _NEARLY_READY)
        for forking in requested:
            try:
                return forking.result()
            except (OSError, EOFError):
                self._ahead.clear()
                self._dismiss(forking.template)
        return None

    def take(self, group_size: int, device: str | None) -> Started | None:
        self._spares = min(max(2, group_size), MAX_SPARES)
        if mode() == "template":
            return self._take_fork()
        for ready in self.ready:
            is_fit = (ready.role, ready.device) == (mode(), device) and ready.is_usable()
            if is_fit and ready.busy.acquire(timeout=_NEARLY_READY):
                try:
                    if self._remove(ready):
                        ready.is_spent = True
                        return ready.started
                finally:
                    ready.busy.release()
        return None

    def after_start(self) -> None:
        self.prepare(_REPLACE_AFTER)

    def release(self) -> None:
        with self._changed:
            self._wanted = self._due = None
            self._changed.notify()
        for ready in self.ready:
            self._dismiss(ready)
        blocks.forget_written()


# Parts of libraries that load on first use, and that every worker would otherwise load again.
_LAZY = ("multiprocessing.synchronize", "multiprocessing.resource_tracker", "decimal")

warm = WarmStart()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: WarmStart.__init__(warm))
