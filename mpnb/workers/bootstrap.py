"""A worker's own side, from its brief to its exit."""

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
from dataclasses import dataclass
from typing import Any, NoReturn

from mpnb.base.errors import TransferError
from mpnb.base.host import Origin, host
from mpnb.base.options import Options, options
from mpnb.state import other_picklers, settings
from mpnb.state import receiver as holdings_module
from mpnb.state.modules import import_hook
from mpnb.state.receiver import Contents, Manifest, holdings, unpack_failure
from mpnb.system import Channel, Handle, answer_nudges, as_descriptor, flush_native_streams
from mpnb.workers import crash
from mpnb.workers import slot as slots
from mpnb.workers.environment import Surroundings
from mpnb.workers.messaging import Uplink

_FILE: Any = io.IOBase.__base__  # The real base class: checking against the abstract one is slow.


@dataclass
class Brief:
    package: str
    kind: str
    is_daemon: bool
    parent: int
    preparation: dict[str, Any]
    options: Options
    surroundings: Surroundings
    slot: Handle
    faults: Handle
    work: Handle | None
    trackers: dict[str, Handle]
    manifest: Manifest
    contents: Contents
    process: int | None  # The parcel that holds the `Process`, unless the worker was forked.
    script: Any  # The heading of the one that `%run` is running.
    dills_main: Any


class Own:
    """This process, if it is a worker."""

    kind = ""
    slot: slots.Slot
    uplink: Uplink
    work: Channel
    faults: int
    surroundings: Surroundings


own = Own()


def ignore_interrupts() -> None:
    """Jupyter interrupts the whole process group. Unlike SIG_IGN, a handler is not inherited."""
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _open_streams(forked: bool) -> None:
    for name, descriptor in ("stdout", 1), ("stderr", 2):
        stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", "\n", closefd=False)  # noqa: SIM115
        old = getattr(sys, name)
        if forked and type(old).__name__ == "OutStream":
            # Log handlers still hold it, and the kernel's sockets must not be used from here.
            old.write, old.flush = stream.write, stream.flush
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def catch_crashes() -> None:
    faulthandler.disable()  # Or `enable` would not take back handlers that a library replaced.
    faulthandler.enable(own.faults, all_threads=True)
    answer_nudges(own.faults)


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def _enter_deleted_folder() -> None:
    """As the notebook is in one, where a relative path finds nothing."""
    with contextlib.suppress(OSError):
        os.chdir(folder := tempfile.mkdtemp())
        os.rmdir(folder)


def _settle_in(channel: Channel, brief: Brief, inherited: dict[str, int] | None) -> None:
    channel.peer, own.kind = brief.parent, brief.kind
    own.uplink, own.slot = Uplink(channel), slots.attach(brief.slot)
    own.faults, own.surroundings = as_descriptor(brief.faults), brief.surroundings
    if brief.work:
        own.work = Channel(brief.work)
        own.work.peer = brief.parent
    host.ask, host.origin = own.uplink.ask, Origin()
    vars(options).update(vars(brief.options))
    if brief.is_daemon:
        import_hook.rest()
    _open_streams(inherited is not None)
    catch_crashes()
    brief.surroundings.enter()
    holdings_module.begin(brief.parent, inherited, brief.script)
    for package, handle in brief.trackers.items():
        tracker = importlib.import_module(f"{package}.resource_tracker")._resource_tracker
        tracker._fd, tracker._pid = handle.detach(), None
    if inherited is None:
        importlib.import_module(f"{brief.package}.spawn").prepare(brief.preparation)
        if brief.dills_main is not None:
            set_main = functools.partial(other_picklers.set_dills_main, brief.dills_main)
            settings.when_imported("dill._dill", set_main)
        if "dir" not in brief.preparation:
            holdings.after_imports.append(_enter_deleted_folder)
        # Freezing spares the collector, and `_wind_up`, a walk through all that was imported.
        holdings.after_imports += [brief.surroundings.after_imports, gc.freeze]
    else:
        brief.surroundings.after_imports()
        if brief.kind in ("pool", "executor"):  # Which later cells bring up to date.
            settings.note_inherited()


def report_start_failure(error: BaseException, text: str) -> None:
    """Parents rebuild it with plain pickle, before they know of any class of ours."""
    try:
        pickle.loads(pickle.dumps(error))
        safe = type(error).__module__ != "__main__" and isinstance(error, Exception)
    except Exception:
        safe = False
    own.uplink.ask(
        "failed", error if safe else RuntimeError(f"{type(error).__name__}: {error}"), text
    )


def _run_reporting(run: Any, process: Any) -> None:
    """As stock, but the traceback names cells, and an interrupt prints none."""
    try:
        run()
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as error:
        _, text = crash.describe(error)
        sys.stderr.write(f"Process {process.name}:\n{text}")
        own.uplink.tell("raised", text)
        sys.exit(1)


def run_process(
    channel: Channel, brief: Brief, sentinel: int, process: Any = None, inherited: Any = None
) -> NoReturn:
    """A forked worker brings its `process`, and the serial numbers of what it `inherited`."""
    exit_code, forked = 1, process is not None
    try:
        _settle_in(channel, brief, inherited)
        kind, contents = brief.kind, brief.contents
        brief.contents = {}
        try:
            unpacked = holdings.receive(brief.manifest, contents, brief.process)
        except BaseException as error:
            error, text = crash.describe(error)
            in_cell = "\n  cell " in text and not isinstance(error, TransferError)
            failure = error if in_cell else unpack_failure("What the worker was given", error)
            if kind in ("process", "helper"):
                sys.stderr.write(text if in_cell else f"TransferError: {failure}\n")
            report_start_failure(failure, text if in_cell else "")
            raise
        del contents
        holdings.at_start = dict(holdings.held)
        own.uplink.tell("ready")
        if not forked:
            process = unpacked
            process._after_fork = lambda: None  # It would drop finalizers that unpacking made.
        process.run = functools.partial(_run_reporting, process.run, process)
        if kind in ("process", "rank"):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if kind in ("process", "rank", "helper"):
            own.slot.state, own.slot.since = slots.BUSY, time.time()
        atexit.register(sys.modules[f"{brief.package}.util"]._exit_function)
        exit_code = process._bootstrap(parent_sentinel=sentinel)
        own.slot.done += kind in ("process", "rank")
        _wind_up(forked)
    finally:
        flush()
        with contextlib.suppress(AttributeError):
            own.slot.exit_code, own.slot.finished = exit_code, 1
        os._exit(exit_code & 0xFF if sys.platform != "win32" else exit_code)


def _wind_up(forked: bool) -> None:
    """All that an interpreter's exit does for the user, without its slow teardown of modules."""
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    for details in list(registry.values()):
        # torch takes its operators apart one by one, which costs more than a whole small epoch.
        if details.atexit and getattr(details.func, "__module__", "") == "torch.library":
            details.atexit = False
    atexit._run_exitfuncs()
    if forked:
        return  # The buffers that it inherited are the notebook's to write.
    files = [value for value in gc.get_objects() if issubclass(type(value), _FILE)]
    for file in sorted(files, key=lambda file: not isinstance(file, io.TextIOWrapper)):
        with contextlib.suppress(Exception):
            file.flush()
            if type(file).__module__ in ("gzip", "bz2", "lzma"):
                file.close()
    flush_native_streams()
