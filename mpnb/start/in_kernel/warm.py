"""The warm start: keeps processes ready, with the notebook's libraries already imported.

A new interpreter takes seconds to import a library such as torch, and the kernel has threads and
perhaps a GPU, so it is not safe to fork. Instead, other processes make the same imports in the
background. A worker gets its process in one of three ways, as `mode` decides:

    template   The default on Linux. One clean process imports, and forks a child for each worker.
               A library whose import makes a fork unsafe is left out, and each worker imports it.
    spares     The default elsewhere. Several processes import, and each is lent out as a worker.
               Afterwards it resets itself and comes back, if it can (see `in_spare/serving.py`).
    cold       A new interpreter, which the caller starts whenever `take` has no process for it.

Three kinds of thread in the kernel take part:

    the cell's      `prepare` notes what is wanted and when. It does not wait.
                    `take` hands out a process, in whichever thread starts the worker.
    "mpnb warm"     `_top_up` dismisses processes that are out of date, starts those that are
                    lacking, and waits for their imports. The thread ends, and releases them all,
                    after `IDLE_SECONDS` without a worker.
    "mpnb spare"    One for each spare. It calls `_take_back` when the spare's worker ends.

Three things must hold. A warm process is only ever a saving: when one is lost or stuck, the worker
starts in another way. A process is checked with `is_usable` before it is used, since a reload or a
change of environment leaves it unlike a new interpreter. And `ready` is replaced, under `_changed`,
and never altered in place, so any thread may loop over it without the lock.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from mpnb.base import log, threads
from mpnb.base.host import without_debugger
from mpnb.base.log import logger
from mpnb.base.options import options
from mpnb.base.start_methods import PACKAGES
from mpnb.channel.slot import STARTING
from mpnb.namespace import ownership
from mpnb.serialize import blocks
from mpnb.start import slow_starts
from mpnb.start.in_kernel import loans
from mpnb.start.in_kernel.interpreters import (
    PendingFork,
    Started,
    Template,
    WarmProcess,
    conditions,
)
from mpnb.start.in_kernel.spares import Spare
from mpnb.start.slow_starts import Cause
from mpnb.state import imports
from mpnb.state.modules import exclusions
from mpnb.system import machine
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import living, on_import
from mpnb.workers.messages import Imported

IDLE_SECONDS = 600.0
_REPLACE_AFTER = 0.3  # So that new spares do not compete with workers that are just starting.
_IMPORT_PATIENCE = 30.0  # For a template that is importing what a cold worker would have to.
_RESET_PATIENCE = 1.0  # For a spare that is being reset, where a new one would have to import.
_NEARLY_READY = 0.25  # For a busy template, when a worker is needed at once.
_AHEAD = 4  # The most forks to request early. More would take longer than the packing does.
_DESCRIPTORS_TO_SPARE = 48  # Under a low limit, the last ones are for workers.
# Parts of libraries that load on first use, and that every worker would otherwise load again.
_LAZY = ("multiprocessing.synchronize", "multiprocessing.resource_tracker", "decimal")


def mode() -> str | None:
    """Return the `role` of the processes to keep ready, or None if the warm start is off."""
    if not options.warm_start:
        return None
    return "spare" if options.warm_start == "spares" or sys.platform != "linux" else "template"


class WarmStart:
    """The processes that are ready for workers, and the thread that keeps them so."""

    def __init__(self) -> None:
        self.ready: list[WarmProcess] = []
        self.extra_modules: list[str] = []  # From `set_forkserver_preload`.
        self._changed = threading.Condition()
        self._wanted: list[str] | None = None  # The modules to import. None while this is off.
        self._due: float | None = None  # When to top up next, if at all.
        self._unsafe: set[str] = set()  # The modules that are kept out of the template.
        self._also_needed: dict[str, None] = {}  # An ordered set of what workers had to import.
        self._thread: threads.Thread | None = None
        self._loans = loans.Loans()
        self._expects_more = False  # The notebook is in the midst of its imports.
        self._conditions: object = None  # From before that import, which may change them.
        self._was_settled = False  # When the latest workers were asked for.
        self._ahead: collections.deque[PendingFork] = collections.deque()  # See `forking_ahead`.
        self._last_used = time.monotonic()
        self.settled = threading.Event()  # Set while no top-up is due or under way.

    @property
    def is_on(self) -> bool:
        return self._wanted is not None

    @property
    def _spares(self) -> list[Spare]:
        return [process for process in self.ready if isinstance(process, Spare)]

    def _modules(self) -> list[str]:
        modules = ["cloudpickle", *imports.libraries(), *self.extra_modules, *self._also_needed]
        return modules + [name for name in _LAZY if name in sys.modules]

    def prepare(self, delay: float = 0.0, *, importing: str | None = None) -> None:
        """Get ready, in the background, for workers that need what the notebook has imported.

        The work begins after `delay` seconds. `importing` names a library that the notebook is
        importing at this moment, which is included.
        """
        if mode() is None:
            return
        modules = [name for name in (*self._modules(), importing) if name]
        with self._changed:
            self._wanted = modules
            self._last_used = time.monotonic()
            self._conditions = conditions() if importing else None
            if importing:  # The next start may be slow for the sake of that alone.
                self._loans.obstacle = None
            self._due = self._last_used + delay
            self._expects_more = bool(importing)
            self.settled.clear()
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threads.Thread("mpnb warm", self._run, self._fail)
                self._thread.start()

    def _fail(self, error: RuntimeError) -> None:
        """Report that the thread has died. Workers start cold until the next `prepare`."""
        with self._changed:
            self._thread = None
            self.settled.set()
        threads.report(error)

    def _run(self) -> None:
        """Top up whenever that is due, until everything is released. This is the thread."""
        while True:
            with self._changed:
                self._wait_until_due()
                if self._wanted is None:
                    self._thread = None
                    self.settled.set()
                    return
                if mode() == "spare" and _is_any_worker_starting():
                    self._due = time.monotonic() + _REPLACE_AFTER
                    continue
                self._due, wanted = None, self._wanted
            # If this fails, workers start cold.
            with log.ignoring(OSError, EOFError, doing="preparing workers"):
                self._top_up(wanted)

    def _wait_until_due(self) -> None:
        """Wait until a top-up is due, or everything is released. The caller holds `_changed`."""
        while self._wanted is not None:
            now = time.monotonic()
            if self._due and self._due <= now:
                return
            if self._due is None:
                self.settled.set()
            if living:
                self._last_used = now
            elif now - self._last_used > IDLE_SECONDS:
                self.release()
                return
            wait = self._due - now if self._due else IDLE_SECONDS / 10
            self._changed.wait(min(wait, loans.DUE_BACK / 4) if self._loans.out else wait)
            if self._loans.write_off_overdue():
                self._due = self._due or time.monotonic()

    def _top_up(self, wanted: list[str]) -> None:
        """Dismiss unusable processes, start those that are lacking, and have them all import."""
        role, devices = mode(), self._loans.devices_wanted()
        for ready in self.ready:
            has_wanted_device = role != "spare" or ready.is_bare or ready.device in devices
            if ready.role != role or not has_wanted_device or not ready.is_usable(self._conditions):
                self._dismiss(ready)
        with self._changed:
            lacking: list[loans.Device] = []  # One entry for each process to start.
            if role == "spare":
                lacking = self._loans.lacking(self._spares)
            elif role == "template" and not self.ready:
                lacking = [None]
        if sys.platform != "win32":
            from multiprocessing import resource_tracker

            with without_debugger():
                resource_tracker.ensure_running()
        modules = [name for name in wanted if role == "spare" or name not in self._unsafe]
        # The kernel has imported the same libraries, so no spare will be larger than it is.
        most = machine.footprint(os.getpid())
        if role == "spare" and not machine.has_room_for(most, len(self.ready) + len(lacking)):
            self._fill_one_by_one(lacking, modules)
            return
        for device in lacking:
            self._add(device)
        self._preload(self.ready, modules)
        for ready in self.ready:  # The notebook's imports may have been larger than they looked.
            if role == "spare" and not machine.has_room_for(machine.Footprint()):
                self._dismiss(ready)

    def _make(self, device: str | None) -> WarmProcess | None:
        """Start a template or a spare, unless descriptors are short."""
        if not mode() or machine.descriptors_left() < _DESCRIPTORS_TO_SPARE:
            return None
        if mode() == "template":
            return Template()
        return Spare(device, self._take_back)

    def _add(self, device: str | None) -> WarmProcess | None:
        """Start a template or a spare, and add it to `ready`."""
        with self._changed:
            made = self._make(device) if self.is_on else None
            if made:
                self.ready = [*self.ready, made]
            return made

    def _fill_one_by_one(self, lacking: list[str | None], modules: list[str]) -> None:
        """Top up the spares one at a time, for as long as they fit. For when memory is short.

        What one spare's imports cost shows whether the next would fit.
        """
        cost = nothing = machine.Footprint()
        for ready in [process for process in self.ready if not process.is_bare]:
            if ready.has(modules) or machine.has_room_for(cost):
                self._preload([ready], modules)
                cost = max(cost, machine.footprint(ready.pid))
            if not (ready.has(modules) and machine.has_room_for(nothing)):
                self._dismiss(ready)
                lacking = []
        for device in lacking:
            new = self._add(device) if machine.has_room_for(cost) else None
            if not new:
                return
            self._preload([new], modules)
            cost = max(cost, machine.footprint(new.pid))
            if not machine.has_room_for(nothing):
                self._dismiss(new)
                return

    def _preload(self, processes: list[WarmProcess], modules: list[str]) -> None:
        """Have these processes import the modules side by side, and wait for them all."""
        processes = [process for process in processes if not process.is_bare]
        for process in processes:
            if isinstance(process, Template):
                self._preload_template(process, modules)
            elif isinstance(process, Spare):
                process.preload(
                    modules, checkpoint=options.reuse_workers and not self._expects_more
                )
        if processes and isinstance(processes[0], Spare) and not self._expects_more:
            processes[0].compare_imports()
        for process in processes:
            # If another top-up is due, stop waiting, so that they are told of its imports at once.
            while isinstance(process, Spare) and not process.wait_until_imported(0.05):
                if self._due and self._due <= time.monotonic() and len(processes) > 1:
                    return

    def _preload_template(self, template: Template, modules: list[str]) -> None:
        """Have the template import. If a module makes it unsafe, start again without that one."""
        try:
            unsafe = template.preload(modules)
        except (OSError, EOFError):
            logger.debug("The template was lost while it imported.", exc_info=True)
            self._dismiss(template)
            return
        if unsafe:
            logger.debug("%s is kept out of the template: it makes a fork unsafe.", unsafe)
            self._unsafe.add(unsafe)
            self._dismiss(template)
            self._due = time.monotonic()

    def _remove(self, ready: WarmProcess) -> bool:
        """Take a process out of `ready`. Returns False if another thread has taken it first."""
        with self._changed:
            present = ready in self.ready
            self.ready = [other for other in self.ready if other is not ready]
            return present

    def _dismiss(self, ready: WarmProcess) -> None:
        if self._remove(ready):
            ready.dismiss()

    def dismiss(self, pids: set[int]) -> None:
        """End these spares, and have new ones take their place."""
        for ready in self.ready:
            if ready.pid in pids:
                self._dismiss(ready)
        if self.is_on:
            self.after_start()

    # From the template.

    def _request_forks(self, count: int, patience: float) -> list[PendingFork]:
        """Ask a usable template for `count` processes. Wait up to `patience` if it is busy."""
        for ready in self.ready:
            if not (isinstance(ready, Template) and mode() == "template" and ready.is_usable()):
                continue
            if ready.busy.acquire(timeout=patience):
                try:
                    if ready in self.ready and not ready.is_spent:
                        return [ready.request_fork() for _ in range(count)]
                except OSError:
                    self._dismiss(ready)
                finally:
                    ready.busy.release()
        return []

    def _await_template(self) -> None:
        """Wait for a template that is importing, unless it is stopped or turns out to be unsafe.

        It began its imports before a cold worker could, so it will be done sooner.
        """
        deadline = time.monotonic() + min(_IMPORT_PATIENCE, options.start_timeout or 1e9)
        unsafe = len(self._unsafe)
        while self.is_on and len(self._unsafe) == unsafe:
            now = time.monotonic()
            if now >= deadline:
                return
            is_stuck = any(machine.is_stopped(ready.pid) for ready in self.ready)
            if (self._due or 0) > now or is_stuck or self.settled.wait(0.05):
                return

    @contextlib.contextmanager
    def forking_ahead(self, count: int, compare_modules: Callable[[], object]) -> Iterator[None]:
        """Have the template fork for `count` workers while the block packs for them.

        If the template is still importing, the kernel first uses the wait to `compare_modules`.
        Forks that the block does not take are dropped, and end.
        """
        self._was_settled = self.settled.is_set()
        if mode() == "template" and not self._was_settled:
            if self.is_on and (self._due or 0) <= time.monotonic():
                compare_modules()
            self._await_template()
        self._ahead += self._request_forks(min(count, _AHEAD), 0)
        try:
            yield
        finally:
            self._ahead.clear()

    def _take_fork(self) -> Started | None:
        """Return a fork of the template: one that was requested ahead, or else a new one."""
        for ready in self.ready:
            if isinstance(ready, Template) and ready.update_containers(unpacking=True):
                self._ahead.clear()  # Those were forked without the new data.
        try:
            requested = [self._ahead.popleft()]
        except IndexError:
            requested = self._request_forks(1, _NEARLY_READY)
        for pending in requested:
            try:
                return pending.result()
            except (OSError, EOFError):
                self._ahead.clear()
                self._dismiss(pending.template)
        return None

    # From spares.

    def _take_spare(
        self, group: Group, device: str | None, *, is_last: bool
    ) -> tuple[Started | None, Cause | None]:
        """Lend the best spare. If none fits, start one, unless it could not be used again."""

        def fit() -> list[Spare]:
            return loans.candidates(self._spares, group, device, is_last=is_last)

        with self._changed:
            self._changed.wait_for(
                lambda: is_last or fit() or not self._loans.is_one_coming_back(), _RESET_PATIENCE
            )
        spare = self._claim_first(fit())
        if spare and spare.is_ready:
            cause: Cause | None = slow_starts.OWN_MODULES_AND_DATA
        elif is_last:
            cause = slow_starts.ALWAYS_NEW if options.reuse_workers else slow_starts.REUSE_IS_OFF
        else:
            cause = self._loans.obstacle
        if spare is None and not is_last:
            made = self._make(device)
            if isinstance(made, Spare):
                spare = made
                spare.is_bare = not group.needs_libraries
        if spare is None:
            return None, cause
        if not is_last:
            modules = self._modules()
            if spare.is_bare:
                spare.watch_for_reloads([name for name in modules if not _is_basic(name)])
            spare.preload(modules, checkpoint=True)
            with self._changed:
                self._loans.note_loan(spare)
        return spare.lend(group.initializers, is_last=is_last), cause

    def _claim_first(self, candidates: list[Spare]) -> Spare | None:
        """Take the first usable one of these out of `ready`, and return it."""
        for spare in candidates:
            if spare.is_usable() and self._remove(spare):
                return spare
        return None

    def _take_back(self, spare: Spare) -> bool:
        """Put a spare back in `ready` now that its worker has ended. Returns whether it is kept."""
        with self._changed:
            self._loans.note_end(spare)
            self._changed.notify_all()
            is_wanted = self.is_on and options.reuse_workers and mode() == "spare"
            if not is_wanted or spare.is_spent or not machine.has_room_for(machine.Footprint()):
                if self.is_on:
                    self._due = time.monotonic()
                    self.settled.clear()
                return False
            self.ready = [*self.ready, spare]
            surplus = self._loans.surplus(self._spares)
        for oldest in surplus:
            self._loans.obstacle = slow_starts.not_used_again("too many sets of workers take turns")
            self._dismiss(oldest)
        return True

    # For either kind.

    def take(
        self, group: Group, device: str | None, *, is_last: bool
    ) -> tuple[Started | None, Cause | None]:
        """Return a process for a worker, if there is one, and what to blame if it starts slowly.

        With `is_last`, the process must be a new one, and ends with this worker.
        """
        is_last = is_last or not options.reuse_workers
        self._loans.note_request(group.size, is_last=is_last)
        if mode() == "spare":
            return self._take_spare(group, device, is_last=is_last)
        if mode() is None:
            return None, slow_starts.WARM_START_IS_OFF
        was_ready = self._was_settled
        started = self._take_fork()
        if self._unsafe:
            return started, slow_starts.not_in_template(min(self._unsafe))
        return started, slow_starts.OWN_MODULES_AND_DATA if started and was_ready else None

    def note_import(self, imported: Imported) -> None:
        """Import ahead what a worker had to import, so that later ones have it from the start."""
        if imported.name not in self._also_needed and _may_import_ahead(imported):
            self._also_needed[imported.name] = None
            if self.is_on:
                self.prepare(_REPLACE_AFTER)

    def after_start(self) -> None:
        """Top up shortly, once the workers that were just started are under way."""
        self.prepare(_REPLACE_AFTER)

    def release_data(self) -> None:
        """Have each process drop the containers that the notebook has let go of."""
        for ready in self.ready:
            ready.update_containers(unpacking=False)

    def release(self) -> None:
        """Dismiss every ready process, and stay off until the next `prepare`."""
        with self._changed:
            self._wanted = self._due = None
            self._changed.notify_all()
        for ready in self.ready:
            self._dismiss(ready)
        blocks.forget_written()


def _is_any_worker_starting() -> bool:
    return any(w.slot.state == STARTING and not w.host for w in list(living.values()))


def _is_basic(name: str) -> bool:
    """Whether even a bare spare imports this module ahead."""
    package = exclusions.package_of(name)
    return package in (*PACKAGES, "mpnb", "cloudpickle") and not name.startswith("mpnb.pytorch")


def _may_import_ahead(imported: Imported) -> bool:
    """Whether a module that a worker has imported may be imported ahead for later ones.

    Not if only a task imports it: the task may first set variables, and other tasks do without it.
    """
    package = exclusions.package_of(imported.name)
    if package in exclusions.KERNEL_PACKAGES - {"mpnb"} or ownership.is_users(package):
        return False
    is_known = package in sys.modules or package in sys.stdlib_module_names
    return imported.name in sys.modules or (imported.is_lazy and is_known)


warm = WarmStart()  # Unloading calls `release`. A forked child begins with an empty one.
on_import.append(warm.note_import)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: WarmStart.__init__(warm))
