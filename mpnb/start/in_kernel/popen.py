"""Starts a `Process`, in the place of multiprocessing's three `Popen` classes.

Every worker starts here. The user's own `Process` comes through `popen`. Pools, loaders and
launches `enlist` their processes in a `Group` first. Both ways lead to `Popen`, which packs what
the worker needs, gets a process, and sends it its `StartupData`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.base.patching import Stock
from mpnb.channel import messaging, slot
from mpnb.namespace import identity, ownership, scripts, serials
from mpnb.namespace.cells import record
from mpnb.serialize import paths
from mpnb.serialize.calls import Reduction
from mpnb.serialize.thread_objects import warn_of_copies
from mpnb.start import slow_starts
from mpnb.start.in_kernel.interpreters import Started, pipes, start_cold
from mpnb.start.in_kernel.warm import warm
from mpnb.state import other_picklers
from mpnb.state.payloads import call_roots, transfer_error
from mpnb.state.pickled_globals import Binding, GlobalsSnapshot
from mpnb.system import Channel, Child, Handle
from mpnb.system.janitor import janitor
from mpnb.system.starts import starting
from mpnb.waits.reach import Reach
from mpnb.waits.waiting import uninterrupted
from mpnb.workers import environment
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all
from mpnb.workers.in_worker import bootstrap
from mpnb.workers.messages import StartupData

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

METHODS = ("spawn", "forkserver", "fork")
_REUSED = "pool", "executor", "loader"  # The kinds of worker whose processes may serve again.

# These engines ship code themselves, so their processes are started by stock.
LEFT_ALONE = ("loky", "joblib.externals.loky", "distributed", "ray")

# The fallback sets this. Given a process, a hook returns a stand-in for its `Popen`, or None.
fallback_hooks: list[Callable[[Any], object]] = []

# A flag that is filled as mpnb is activated, and cleared as it is turned off. While it is empty, no
# template or spare is used.
keep_warm: list[bool] = []


def package_of(value: object) -> str:
    """Name the package that a process or a pool is from: multiprocessing, or multiprocess."""
    modules = (base.__module__ for base in type(value).__mro__)
    if any(module.startswith("multiprocess.") for module in modules):
        return "multiprocess"
    return "multiprocessing"


def target_of(process: BaseProcess) -> Any:
    """Return the function that a process will run, or its class if it has no target."""
    target = getattr(process, "_target", None)
    return type(process) if target is None else getattr(target, "func", target)


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _runs_manager(target: object, package: str) -> bool:
    """Whether this target is the server of a `BaseManager`."""
    owner = getattr(target, "__self__", None)
    managers = sys.modules.get(f"{package}.managers")
    is_manager = managers and isinstance(owner, type) and issubclass(owner, managers.BaseManager)
    return bool(is_manager) and name_of(target) == "_run_server"


def _popen(method: str, stock: Stock, process: Any) -> Any:
    """Start a process that was not enlisted, as a group of one. Replaces `Process._Popen`."""
    __tracebackhide__ = True
    target = target_of(process)
    module = f"{getattr(target, '__module__', '')}."
    engines = tuple(f"{engine}." for engine in LEFT_ALONE)
    if module.startswith(engines) and not ownership.is_users(module.partition(".")[0]):
        return stock(process)
    record.note_workers_started()
    for divert in fallback_hooks:
        if stand_in := divert(process):
            return stand_in
    given = [*getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()]
    warn_of_copies(getattr(process, "_target", None), given)
    is_manager = _runs_manager(target, package_of(process))
    if is_manager and sys.platform != "win32":
        # Its socket then goes in a folder that we know of, and can have removed.
        process._config["tempdir"] = sys.modules[f"{package_of(process)}.util"].get_temp_dir()
    group = Group("helper" if is_manager else "process", 1, method)
    if is_manager:
        registry, *_, initializer, _ = process._args
        group.note_initializers(initializer)
        served = [target.__self__, initializer, *(entry[0] for entry in registry.values())]
        group.is_manager = True
        group.needs_libraries = any(map(ownership.is_users_code, served))
    with starting_soon(group, 1):
        return Popen(process, group)


by_spawn, by_forkserver, by_fork = (functools.partial(_popen, method) for method in METHODS)


def starting_soon(group: Group, count: int) -> contextlib.AbstractContextManager[None]:
    """Return a context to enter around the packing for `count` workers, and their start.

    The template then forks while the kernel packs.
    """
    if group.forked or group.is_remote:
        return contextlib.nullcontext()
    return warm.forking_ahead(count, lambda: group.sender)


def enlist(process: Any, group: Group, index: int = 0, **details: Any) -> None:
    """Make `process.start()` start it as a member of this group. `Popen` takes the `details`."""
    process._Popen = functools.partial(Popen, group=group, index=index, **details)


def worker_of(process: Any) -> Worker:
    worker: Worker = process._popen.worker
    return worker


def channel_of(process: Any) -> Channel:
    """Return the work channel of a process that was enlisted `with_channel`."""
    channel: Channel = process._popen.work
    return channel


def _process_roots(process: BaseProcess) -> paths.Roots:
    """List the process's target and arguments, with the names that an error gives them."""
    target = getattr(process, "_target", None)
    args: Any = getattr(process, "_args", ())
    if name_of(target) == "_wrap" and len(args) > 2:  # From `torch.multiprocessing.spawn`.
        target, args = args[0], (args[1], *args[2])
    return [*call_roots(target, args, getattr(process, "_kwargs", {})), ("process", process)]


def snapshot_for(process: BaseProcess, group: Group) -> tuple[GlobalsSnapshot, int | None]:
    """Pack the process with the globals that it needs.

    Returns the snapshot, and the key of the pickle that holds the `Process`. A forked worker
    inherits its `Process`, so there is no key.
    """
    sender = group.sender
    with sender.lock:
        if group.forked:
            snapshot = group.first_snapshot = group.first_snapshot or sender.snapshot
            return snapshot, None
        try:
            pickled = sender.add(
                process, lambda: _process_roots(process), for_all=False, hands_over=True
            )
        except paths.Refused as refused:
            raise transfer_error(refused) from None
        snapshot = group.first_snapshot or sender.snapshot
        if group.lasting:
            group.first_snapshot = snapshot
    own = {"<process>": Binding(1, False, pickled.reads, pickled)}
    return snapshot.with_bindings(own), pickled.key


def preparation_for(package: str, process: Any) -> dict[str, object]:
    """Build the data for `spawn.prepare`, in place of stock's `get_preparation_data`.

    Stock's needs a working folder and `__main__.__spec__`, and has the worker run `__file__`.
    """
    spawn = importlib.import_module(f"{package}.spawn")
    spawn._check_not_importing_main()
    data = {
        "name": process._name,
        "authkey": bytes(spawn.process.current_process().authkey),
        "log_to_stderr": spawn.util._log_to_stderr,
        "sys_path": [folder for folder in sys.path if isinstance(folder, str)],
        "sys_argv": list(map(str, sys.argv)),
        "orig_dir": spawn.process.ORIGINAL_DIR,
        "start_method": spawn.get_start_method(allow_none=True),
    }
    if spawn.util._logger is not None:
        data["log_level"] = spawn.util._logger.getEffectiveLevel()
    with contextlib.suppress(FileNotFoundError):
        data["dir"] = os.getcwd()
    return data


def _trackers(package: str) -> dict[str, Handle]:
    """Duplicate the descriptors of this process's resource trackers, for a worker to share.

    A worker with a tracker of its own would unlink our shared memory as it ended.
    """
    if sys.platform == "win32":
        return {}
    names = {package, "multiprocessing"}
    return {
        n: Handle.duplicate(importlib.import_module(f"{n}.resource_tracker").getfd()) for n in names
    }


class Popen:
    """Starts one worker, and gives `Process` the interface of stock's `Popen` to it.

    `with_channel` makes a second channel, for its work. `frees_memory` asks for a process that ends
    with the worker. `then` is called with the `Worker` and that channel, before an interrupt can
    come.
    """

    def __init__(
        self,
        process: BaseProcess,
        group: Group,
        index: int = 0,
        *,
        with_channel: bool = False,
        frees_memory: bool = False,
        variables: dict[str, str] | None = None,
        label: str = "",
        task: str | None = None,
        then: Callable[[Worker, Any], object] | None = None,
    ) -> None:
        __tracebackhide__ = True
        vars(process).pop("_Popen", None)
        # An executor starts its workers as they are needed, and a pool replaces those that end.
        is_first = group.kind != "executor" and group.started < group.size
        began = group.made_at if is_first else time.monotonic()
        self.method, package = group.method, package_of(process)
        preparation = {} if group.forked else preparation_for(package, process)
        snapshot, key = snapshot_for(process, group)
        worker_environment = environment.for_worker(group, index, variables or {})
        if not index:
            environment.warn_of_crowding(group, worker_environment)
        trackers = {} if group.forked else _trackers(package)
        contents = {key: pickled.contents for key, pickled in snapshot.pickles.items()}
        reach = Reach([("process", process)]) if group.kind == "process" else None
        if group.kind in ("process", "helper"):
            task = name_of(target_of(process))
        device = environment.device_of(worker_environment, group)
        # People end such workers in order to get memory back, so the process must end too.
        is_last = frees_memory or not (group.kind in _REUSED or group.is_manager)
        worker, cause, script = None, None, scripts.running()
        try:
            with uninterrupted():
                if group.forked:
                    started = _fork(process)
                else:
                    started, cause = _start_interpreter(group, package, device, is_last=is_last)
                with starting:
                    state, slot_handle = slot.create()
                    work, their_work = Channel.pair() if with_channel else (None, None)
                worker = Worker(process.name, group, started.child, started.channel, state, task)
                worker.connect(started.output, work, label)
                # In a list, and with no other references, so that it is freed once it is sent.
                startup = [
                    StartupData(
                        package, group.kind, os.getpid(), preparation,
                        options, worker_environment, slot_handle, worker.dump_path, their_work,
                        trackers, snapshot.manifest, contents, key,
                        script.heading if script else None, other_picklers.dills_main(),
                        host.front_end,
                    )
                ]  # fmt: skip
                del slot_handle, their_work, trackers, contents
                worker.reach = reach
                if keep_warm and not (group.forked or host.in_worker or group.is_background_cell):
                    worker.on_ready = functools.partial(
                        slow_starts.note, began, cause, group.origin
                    )
                worker.attend(startup, snapshot)
                if then:
                    then(worker, work)
            group.started += 1
            _clean_up_after(package)
            if keep_warm and not (group.forked or host.in_worker) and group.started >= group.size:
                warm.after_start()
        except BaseException:
            end_all([worker] if worker else [], "terminate", patience=0)
            raise
        self.worker, self.work = worker, work
        self.pid, self.sentinel = started.child.pid, started.child.sentinel
        self._child: Child | None = started.child  # Which owns the sentinel.

    @property
    def returncode(self) -> int | None:
        return self.worker.exit_code

    def poll(self, _flag: int = 0) -> int | None:
        return self.worker.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        return self.worker.wait(None if timeout is None else max(timeout, 0))

    def terminate(self) -> None:
        self.worker.end("terminate")

    def kill(self) -> None:
        self.worker.end("terminate", kill=True)

    def interrupt(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGINT)

    def close(self) -> None:
        self._child = None

    def __reduce__(self) -> Reduction:
        """Pickle as None, so that an object which holds started processes can still be sent."""
        return type(None), ()


def _start_interpreter(
    group: Group, package: str, device: str | None, *, is_last: bool
) -> tuple[Started, slow_starts.Cause | None]:
    """Take a warm process, or else start a cold one. Also returns what to blame if it is slow.

    A worker keeps no template or spares, so the workers that it starts are cold.
    """
    if group.method == "forkserver" and (server := sys.modules.get(f"{package}.forkserver")):
        warm.extra_modules = [
            name for name in server._forkserver._preload_modules if name != "__main__"
        ]
    is_warm = keep_warm and not host.in_worker
    started, cause = warm.take(group, device, is_last=is_last) if is_warm else (None, None)
    return started or start_cold(own_output=not host.in_worker), cause


def _clean_up_after(package: str) -> None:
    """Have the janitor remove what multiprocessing would leave if the kernel were killed."""
    config = sys.modules[f"{package}.process"].current_process()._config
    if config.get("tempdir"):
        janitor.watch(glob.escape(config["tempdir"]))
    if sys.platform == "linux" and not host.in_worker and config["semprefix"] != "/mp":
        janitor.watch(f"/dev/shm/sem.{glob.escape(config['semprefix'][1:])}-*")


def _fork(process: BaseProcess) -> Started:
    """Fork this process itself, for the `fork` start method. Returns only in the parent."""
    assert sys.platform != "win32"
    from mpnb.system.posix_channel import socket_pair

    inherited = serials.stamp_all()
    identity.before_fork()
    if "get_ipython" in host.hidden:
        importlib.import_module("mpnb.output.in_worker.shell")  # Or each child would, for itself.
    # ipykernel's flush takes two round trips to its thread, even with nothing to send.
    if any(getattr(stream, "_flush_pending", True) for stream in (sys.stdout, sys.stderr)):
        bootstrap.flush()
    with starting:
        channel, theirs = Channel.pair()
        sentinel, their_sentinel = socket_pair()
        readers, writers = pipes(0 if host.in_worker else 2)
        for handle in theirs, their_sentinel, *writers:
            handle.keep_through_fork()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            if (pid := os.fork()) == 0:
                _be_forked(process, inherited, theirs, their_sentinel, writers)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for handle in theirs, their_sentinel, *writers:
                handle.close()
    return Started(Child(pid, sentinel), channel, readers)


def _be_forked(
    process: BaseProcess,
    inherited: dict[str, int],
    ours: Handle,
    sentinel: Handle,
    output: list[Handle],
) -> None:
    """In the child of `_fork`: drop the parent's handlers, and run the worker. Never returns."""
    try:
        atexit._clear()
        with contextlib.suppress(ValueError):
            signal.set_wakeup_fd(-1)
        bootstrap.ignore_interrupts()
        for descriptor, handle in enumerate(output, 1):
            os.dup2(handle.value, descriptor)
            handle.close()
        ours.keep_through_fork(False)
        fallback_hooks.clear()
        channel = Channel(ours)
        startup = messaging.receive(channel)
        assert isinstance(startup, StartupData)
        bootstrap.run_process(channel, startup, sentinel.detach(), process, inherited)
    finally:
        os._exit(1)
