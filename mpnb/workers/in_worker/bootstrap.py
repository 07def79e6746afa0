"""Runs a worker: applies its `StartupData`, runs its `Process`, and cleans up at its exit."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import os
import pickle
import signal
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from mpnb.base import log
from mpnb.base.errors import TransferError
from mpnb.base.host import Origin, host
from mpnb.base.log import logger
from mpnb.base.options import options
from mpnb.base.patching import patcher
from mpnb.channel import messaging
from mpnb.channel import slot as slots
from mpnb.channel.messaging import ParentConnection
from mpnb.output.in_worker import like_a_cell
from mpnb.serialize.paths import FILE
from mpnb.state import other_picklers, settings
from mpnb.state.modules import baseline, import_hook, native_state, updates
from mpnb.state.receiver import become_worker, receiver, unpack_failure
from mpnb.system import (
    HUNG_UP,
    Channel,
    adopt_standard_streams,
    answer_nudges,
    flush_native_streams,
    lead_descendants,
    transient,
)
from mpnb.workers import crash, dumps
from mpnb.workers.environment import WorkerEnvironment
from mpnb.workers.messages import Imported, Ready, StartFailed, StartupData, TargetRaised

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


class ThisWorker:
    """What this process has as a worker. In the kernel, `kind` is empty and the rest is unset."""

    kind = ""
    slot: slots.Slot
    parent: ParentConnection
    work: Channel
    faults: int  # The descriptor to which faulthandler writes.
    descriptors: list[int]  # Those that a spare must close before its next worker.
    environment: WorkerEnvironment


this_worker = ThisWorker()


def ignore_interrupts() -> None:
    """Ignore SIGINT, which Jupyter sends to the kernel's whole process group.

    A handler is used because, unlike SIG_IGN, it is not inherited by programs that the worker runs.
    """
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def open_streams(*, forked: bool) -> None:
    """Point `sys.stdout` and `sys.stderr` at descriptors 1 and 2, line-buffered and in UTF-8.

    A new interpreter does this before any import, since a library may keep the stream.
    """
    for name, descriptor in ("stdout", 1), ("stderr", 2):
        stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", "\n", closefd=False)  # noqa: SIM115
        old = getattr(sys, name)
        if forked and type(old).__name__ == "OutStream":
            # Log handlers still hold it, and the kernel's sockets must not be used from here.
            patcher.set(old, "write", stream.write)
            patcher.set(old, "flush", stream.flush)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def catch_crashes() -> None:
    """Have the stack written to the dump file on a crash, and whenever the kernel asks."""
    faulthandler.disable()  # Or `enable` would not take back handlers that a library replaced.
    faulthandler.enable(this_worker.faults, all_threads=True)
    answer_nudges(this_worker.faults)


def flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with log.ignoring(OSError, ValueError, AttributeError, doing="flushing output"):
            stream.flush()


def _enter_deleted_folder() -> None:
    """Work in a deleted folder, as the notebook does, so that a relative path finds nothing."""
    with log.ignoring(OSError, doing="standing in a deleted folder"):
        os.chdir(folder := tempfile.mkdtemp(prefix=transient.prefix))
        os.rmdir(folder)


@contextlib.contextmanager
def _reporting_import(stage: import_hook.Stage) -> Iterator[None]:
    """Tell the parent of a library's import, so that later workers have it from the start."""
    yield
    if not stage.is_own and (parent := messaging.parent()):
        with contextlib.suppress(*HUNG_UP):
            parent.tell(Imported(stage.name, is_lazy=not stage.is_by_user))


def _set_up(
    channel: Channel, startup: StartupData, inherited: dict[str, int] | None, lasts: bool
) -> None:
    """Make this process a worker: its channels, options, streams, environment and hooks.

    `inherited` is None unless the worker was forked from the kernel.
    """
    channel.peer, this_worker.kind = startup.parent, startup.kind
    this_worker.parent, this_worker.slot = ParentConnection(channel), slots.attach(startup.slot)
    this_worker.faults = dumps.open_in_worker(startup.dump_path)
    this_worker.environment = startup.environment
    this_worker.descriptors = [this_worker.faults]
    if startup.work:
        this_worker.work = Channel(startup.work)
        this_worker.work.peer = startup.parent
    host.origins.clear()
    host.ask, host.origin = this_worker.parent.ask, Origin()
    host.cluster_folder = startup.cluster_folder
    if host.on_cluster:
        lead_descendants()  # So that all that it starts can be ended with it.
    vars(options).update(vars(startup.options))
    if inherited is not None:
        open_streams(forked=True)
    adopt_standard_streams()
    catch_crashes()
    startup.environment.enter()
    become_worker(startup.parent, inherited, startup.script)
    updates.begin(forked=inherited is not None)
    native_state.worker_number[0] = startup.environment.number
    parent, slot = this_worker.parent, this_worker.slot
    like_a_cell.enter(startup.front_end, parent, slot, forked=inherited is not None)
    for package, handle in startup.trackers.items():
        tracker = importlib.import_module(f"{package}.resource_tracker")._resource_tracker
        tracker._fd, tracker._pid = handle.detach(), None
        this_worker.descriptors.append(tracker._fd)
    if inherited is None:
        import_hook.around_stage.append(_reporting_import)
        importlib.import_module(f"{startup.package}.spawn").prepare(startup.preparation)
        if startup.dills_main is not None:
            set_main = functools.partial(other_picklers.set_dills_main, startup.dills_main)
            settings.when_imported("dill._dill", set_main)
        if "dir" not in startup.preparation:
            receiver.after_imports.append(_enter_deleted_folder)
        receiver.after_imports.append(startup.environment.after_imports)
        if not lasts:
            # Freezing saves the collector, and `_clean_up`, a walk through all that was imported.
            receiver.after_imports.append(gc.freeze)
    else:
        startup.environment.after_imports()
        if startup.kind in ("pool", "executor"):  # Later cells bring these workers up to date.
            settings.note_inherited()


def report_start_failure(error: BaseException, text: str) -> None:
    """Tell the parent why this worker could not start.

    The parent rebuilds the error with plain pickle, before it knows of any class of this worker's.
    An error that would not survive that is sent as a `RuntimeError`.
    """
    try:
        pickle.loads(pickle.dumps(error))
        safe = type(error).__module__ != "__main__" and isinstance(error, Exception)
    except Exception:
        safe = False
    error = error if safe else RuntimeError(f"{type(error).__name__}: {error}")
    this_worker.parent.ask(StartFailed(error, text))


def _run_reporting(run: Callable[[], object], process: BaseProcess) -> None:
    """Call `Process.run` as stock does, but print a traceback that names cells.

    The parent is sent the traceback too. An interrupt prints none.
    """
    try:
        run()
    except KeyboardInterrupt:
        this_worker.slot.interrupted = 1
        sys.exit(1)
    except Exception as error:
        _, text = crash.describe(error)
        sys.stderr.write(f"Process {process.name}:\n{text}")
        this_worker.parent.tell(TargetRaised(text))
        sys.exit(1)


def run_process(
    channel: Channel,
    startup: StartupData,
    sentinel: int,
    process: BaseProcess | None = None,
    inherited: dict[str, int] | None = None,
) -> NoReturn:
    """Run a worker and exit. `crash.stack_text` knows this function's frame by its name."""
    exit_with(run_worker(channel, startup, sentinel, process, inherited))


def exit_with(exit_code: int) -> NoReturn:
    os._exit(exit_code & 0xFF if sys.platform != "win32" else exit_code)


def close_descriptors() -> None:
    if work := vars(this_worker).get("work"):  # A manager has none.
        work.close()
    for descriptor in this_worker.descriptors:
        os.close(descriptor)


def run_worker(
    channel: Channel,
    startup: StartupData,
    sentinel: int,
    process: Any = None,
    inherited: dict[str, int] | None = None,
    *,
    lasts: bool = False,
) -> int:
    """Run one worker from start to finish, and return its exit code.

    A forked worker brings its `process`, and the serial numbers of what it `inherited`. A process
    that `lasts` may run another worker afterwards.
    """
    exit_code, forked = 1, process is not None
    try:
        _set_up(channel, startup, inherited, lasts)
        kind, contents = startup.kind, startup.contents
        startup.contents = {}
        try:
            unpacked = receiver.receive(startup.manifest, contents, startup.process)
        except BaseException as error:
            error, text = crash.describe(error)
            in_cell = "\n  cell " in text and not isinstance(error, TransferError)
            failure = error if in_cell else unpack_failure("What the worker was given", error)
            if kind in ("process", "helper"):
                sys.stderr.write(text if in_cell else f"TransferError: {failure}\n")
            report_start_failure(failure, text if in_cell else "")
            raise
        del contents
        updates.note_started()
        receiver.at_start = dict(receiver.held)
        this_worker.parent.tell(Ready())
        logger.debug("This %s worker has unpacked what it was given.", kind)
        if not forked:
            process = unpacked
            process._after_fork = lambda: None  # It would drop finalizers that unpacking made.
        process.run = functools.partial(_run_reporting, process.run, process)
        if kind in ("process", "rank"):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if kind in ("process", "rank", "helper"):
            this_worker.slot.state, this_worker.slot.since = slots.BUSY, time.time()
        atexit.register(sys.modules[f"{startup.package}.util"]._exit_function)
        exit_code = process._bootstrap(parent_sentinel=sentinel)
        if kind in ("process", "rank") and not this_worker.slot.interrupted:
            this_worker.slot.done += 1
        _clean_up(forked)
    except BaseException:
        logger.debug("This worker could not go on.", exc_info=True)
    flush()
    with contextlib.suppress(AttributeError):
        this_worker.slot.exit_code, this_worker.slot.finished = exit_code, 1
    return exit_code


def _clean_up(forked: bool) -> None:
    """Run exit handlers and flush open files, as an interpreter's exit does.

    Its slow teardown of modules is left out.
    """
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    for details in list(registry.values()):
        # torch takes its operators apart one by one, which costs more than a whole small epoch.
        if details.atexit and getattr(details.func, "__module__", "") == "torch.library":
            details.atexit = False
    atexit._run_exitfuncs()
    if forked:
        return  # The buffers that it inherited are the notebook's to write.
    files = [value for value in gc.get_objects() if issubclass(type(value), FILE)]
    files += filter(None, (reference() for reference in baseline.files))  # They may be frozen.
    # Text wrappers come first, as each flushes into the file beneath it.
    for file in sorted(files, key=lambda file: not isinstance(file, io.TextIOWrapper)):
        with log.ignoring(Exception, doing="flushing a file"):
            if file.closed:
                continue
            file.flush()
            if type(file).__module__ in ("gzip", "bz2", "lzma"):
                file.close()
    flush_native_streams()
