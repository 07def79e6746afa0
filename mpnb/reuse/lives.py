"""In a spare: runs one worker after another, for as long as the process can be reset."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import sys
import threading
import weakref
from types import ModuleType
from typing import Any, NoReturn

from mpnb.base import log
from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import identity, ownership
from mpnb.reuse import checks, irreversibly, leftovers
from mpnb.reuse.heap import Heap, Irreversible
from mpnb.reuse.leftovers import Leftovers
from mpnb.reuse.process import ProcessState
from mpnb.serialize import paths
from mpnb.serialize.pickler import PACKAGES
from mpnb.state import settings
from mpnb.state.containers import unpacked
from mpnb.state.modules import facets
from mpnb.system import HUNG_UP, Channel, Handle, answer_nudges, as_descriptor
from mpnb.workers import bootstrap, messaging, template
from mpnb.workers.bootstrap import this_worker
from mpnb.workers.messages import (
    Begin,
    CompareImports,
    Preload,
    Preloaded,
    Reset,
    Retiring,
    StartupData,
    TakeCheckpoint,
)


@facets.per_type
def _has_finalizer(kind: type) -> bool:
    methods = (facets.class_dict(base).get("__del__") for base in facets.bases_of(kind))
    return any(hasattr(method, "__code__") for method in methods)


def _drop_variables() -> None:
    """While their classes, and the modules and constants that those use, are still there."""
    namespace = host.main_namespace
    for name, value in list(namespace.items()):
        is_code = identity.is_definition(value) or issubclass(type(value), ModuleType)
        if not (is_code or type(value) in paths.ATOMS or name == "__builtins__"):
            del namespace[name]


def _redirect(output: list[Handle]) -> None:
    for descriptor, handle in enumerate(output, 1):
        os.dup2(source := as_descriptor(handle), descriptor)
        os.close(source)


def _make_arena(stock: Stock, arena: Any, *args: Any, **kwargs: Any) -> None:
    """The memory of a `Value` or a `Barrier`. Stock leaves its descriptor to the process's end."""
    stock(arena, *args, **kwargs)
    if hasattr(arena, "fd"):
        weakref.finalize(arena, os.close, arena.fd).atexit = False


def _startup(channel: Channel) -> StartupData:
    startup = messaging.receive(channel)
    assert isinstance(startup, StartupData)
    return startup


class Checkpoint:
    """The process as its imports left it."""

    def __init__(self) -> None:
        template.disown_exit_handlers()
        self._nowhere = open(os.devnull, "r+b", 0)  # noqa: SIM115
        answer_nudges(self._nowhere.fileno())  # On Windows, its thread lasts as the process does.
        self._process = ProcessState()
        settings.note_template()
        self._leftovers = Leftovers()
        with template.uncollected():
            self._heap = Heap([vars(unpacked)])
        self._leftovers.measure(unpacked.held_bytes())

    def live(self, channel: Channel, sentinel: int) -> Reset | Retiring:
        self._prepare()
        exit_code = contextvars.copy_context().run(
            bootstrap.run_worker, channel, _startup(channel), sentinel, lasts=True
        )
        imported = [name for name in self._leftovers.imported() if not ownership.is_users(name)]
        try:
            if exit_code or this_worker.slot.interrupted:
                raise Irreversible("it did not end cleanly")
            self._reset(channel)
        except Exception as error:
            reason = str(error) if isinstance(error, Irreversible) else repr(error)
            return Retiring(imported, reason, exit_code)
        return Reset(imported)

    def _prepare(self) -> None:
        """The reset undoes these patches, with everything else."""
        self._process.watch()
        patcher.wrap("threading", "_shutdown", self._end_threads)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        for package in filter(sys.modules.__contains__, PACKAGES):
            patcher.wrap(f"{package}.util", "_close_stdin", lambda _: None)
            patcher.wrap(f"{package}.heap", "Arena.__init__", _make_arena)
        for module, name in ("sys", "addaudithook"), ("os", "register_at_fork"):
            if hasattr(sys.modules[module], name):
                patcher.wrap(module, name, irreversibly)

    def _end_threads(self, stock: Stock) -> None:
        """Stock marks the main thread as ended, for good."""
        for call in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            call()
        if not all(thread.daemon for thread in self._leftovers.threads()):
            checks.append(lambda: "a thread outlived the worker's own code")
            stock()

    def _reset(self, channel: Channel) -> None:
        self._leftovers.check_before_reset()
        mortal = [value for value in gc.get_objects() if _has_finalizer(type(value))]
        leftovers.check_finalizers(mortal)
        has_finalizers = not all(type(v).__module__.startswith("mpnb.") for v in mortal)
        del mortal
        self._process.silence()
        self._process.restore_thread_counts()
        bootstrap.close_descriptors()
        unpacked.end_life()
        if has_finalizers:
            _drop_variables()
            gc.collect()
        bootstrap.flush()
        changed = self._heap.roll_back()
        gc.collect()
        changed += self._heap.roll_back(thoroughly=has_finalizers)
        if self._process.restore():
            self._heap.roll_back()
            gc.collect()
        self._check_survivors()
        template.disown_exit_handlers()
        bootstrap.flush()
        channel.close()
        for descriptor in 0, 1, 2:
            os.dup2(self._nowhere.fileno(), descriptor)
        self._leftovers.check_after_reset(changed, unpacked.held_bytes())
        gc.freeze()  # What is left is the checkpoint's, and data that is kept.

    @staticmethod
    def _check_survivors() -> None:
        """Native code holds them, so it may call them, or refuse to take others in their place."""
        for value in gc.get_objects():
            if identity.is_definition(value) and _is_forgotten(value):
                raise Irreversible(f"{value.__qualname__} is still in use")


def _is_forgotten(definition: Any) -> bool:
    home = str(definition.__module__)
    is_stock = home.partition(".")[0] in sys.stdlib_module_names
    return home == "__main__" or not (home in sys.modules or is_stock)


def serve(control: Channel, sentinel: int) -> NoReturn:
    checkpoint: Checkpoint | None = None
    with contextlib.suppress(*HUNG_UP):
        while True:
            match messaging.receive(control):
                case Preload() as request:
                    checkpoint = None
                    template.answer_preload(control, request)
                case CompareImports() as request_to_compare:
                    template.answer_comparison(control, request_to_compare)
                case TakeCheckpoint():
                    with log.ignoring(Exception, doing="taking a checkpoint"):
                        checkpoint = Checkpoint()
                    messaging.send(control, Preloaded(None))
                case unpacked.KeepContainers() as news:
                    news.apply()
                case Begin(handle, output, is_last):
                    _redirect(output)
                    unpacked.begin_life(reusable=not is_last)
                    channel = Channel(handle)
                    if is_last or not checkpoint:
                        bootstrap.run_process(channel, _startup(channel), sentinel)
                    outcome = checkpoint.live(channel, sentinel)
                    messaging.send(control, outcome)
                    if isinstance(outcome, Retiring):
                        bootstrap.exit_with(outcome.exit_code)
    os._exit(0)  # Dismissed.
