"""Patches multiprocessing and executors, and installs all of mpnb's other patches in order.

Runs in the kernel and in every new interpreter. `patcher.names()` lists what is in force, and
`patcher.undo()` takes it all back.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from mpnb import integrations
from mpnb.base import deferred
from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.base.start_methods import PACKAGES
from mpnb.serialize import semaphores
from mpnb.state import surroundings
from mpnb.state.modules import import_hook
from mpnb.waits import stopping, waiting
from mpnb.workers import seeds, thread_counts

_POOL, _EXECUTOR = "mpnb.pools.in_kernel.pool", "mpnb.pools.in_kernel.executor"
_ITEMS, _MEMORY = "mpnb.queues.items", "mpnb.serialize.memory"
_pipe_numbers = itertools.count()


def _patch_multiprocessing(package: str) -> None:
    """Patch `multiprocessing`, or its fork `multiprocess`, which has the same layout."""

    def wrap(module: str, path: str, replacement: Callable[..., object] | str) -> None:
        if isinstance(replacement, str):
            replacement = deferred.replacement(replacement)
        patcher.wrap(f"{package}.{module}", path, replacement)

    classes = {"spawn": "SpawnProcess", "forkserver": "ForkServerProcess", "fork": "ForkProcess"}
    for method in ["spawn"] if sys.platform == "win32" else classes:
        wrap("context", f"{classes[method]}._Popen", f"mpnb.start.in_kernel.popen:by_{method}")
    wrap("pool", "Pool.__init__", f"{_POOL}:init")
    wrap("pool", "Pool._repopulate_pool", f"{_POOL}:repopulate")
    wrap("pool", "Pool._map_async", f"{_POOL}:map_async")
    for name in "map", "starmap", "apply":
        wrap("pool", f"Pool.{name}", f"{_POOL}:wait_for_call")
    wrap("reduction", "ForkingPickler.dumps", f"{_ITEMS}:dumps")
    wrap("queues", "Queue.put", f"{_ITEMS}:put")
    wrap("queues", "JoinableQueue.put", f"{_ITEMS}:put")
    wrap("queues", "Queue.get", f"{_ITEMS}:get_from_queue")
    wrap("queues", "SimpleQueue.get", f"{_ITEMS}:get")
    wrap("process", "BaseProcess.join", stopping.join)
    wrap("synchronize", "Condition.wait", stopping.wait)
    wrap("managers", "BaseProxy._callmethod", stopping.call_method)
    wrap("connection", "Pipe", _numbered_pipe)
    wrap("util", "get_temp_dir", _temporary_folder)
    wrap("connection", "_ConnectionBase.send", f"{_ITEMS}:send")
    wrap("connection", "_ConnectionBase.recv", f"{_ITEMS}:receive")
    wrap("connection", "Listener.accept", f"{_ITEMS}:accept")
    clients = ["SocketClient", "PipeClient"] if sys.platform == "win32" else ["SocketClient"]
    for client in clients:
        wrap("connection", client, f"{_ITEMS}:connect")
    wrap("synchronize", "SemLock.__init__", semaphores.make_lock)
    wrap("shared_memory", "SharedMemory.__init__", f"{_MEMORY}:note_shared_block")
    wrap("shared_memory", "SharedMemory.unlink", f"{_MEMORY}:note_unlinked")
    if shared := sys.modules.get(f"{package}.shared_memory"):
        deferred.when_loaded("the search for shared memory", functools.partial(_track, shared))
    patcher.when_imported(f"{package}.process", "the clean-up of semaphores", _name_semaphores)
    if sys.platform == "win32":
        patcher.when_imported(f"{package}.connection", "the widening of pipes", _widen_pipes)


def _track(shared_memory: ModuleType) -> None:
    from mpnb.serialize import memory

    memory.track_mappings_of(shared_memory.SharedMemory)


def _numbered_pipe(stock: Stock, *args: object, **kwargs: object) -> object:
    """Stand in for `Pipe`, and give both ends one number, by which `waits.reach` matches them."""
    ends, number = stock(*args, **kwargs), next(_pipe_numbers)
    for end in ends:
        end._mpnb_pipe = number
    return ends


def _temporary_folder(stock: Stock) -> str:
    """Return multiprocessing's temporary folder, making a new one if it has gone.

    Stock remembers its first folder for ever, though a cleaner may have removed it.
    """
    if not os.path.isdir(folder := stock()):
        del stock.__globals__["process"].current_process()._config["tempdir"]
        folder = stock()
    return str(folder)


def _widen_pipes(module: ModuleType) -> None:
    """Give Windows's pipes as large a buffer as Linux's.

    Otherwise a `join` that comes before the `get` of a 10 kB item would hang.
    """
    patcher.set(module, "BUFSIZE", max(module.BUFSIZE, 1 << 16))


def _name_semaphores(module: ModuleType) -> None:
    """Give the names of this kernel's semaphores a prefix of their own.

    The janitor can then find them if the resource tracker is killed along with the kernel.
    """
    config = module.current_process()._config
    if not host.in_worker and config.get("semprefix") == "/mp":
        prefix = f"/mp{os.urandom(4).hex()}"
        patcher.set_item(f"{module.__name__} configuration", config, "semprefix", prefix)


def _patch_futures() -> None:
    methods = {"__init__": "init", "__exit__": "leave", "map": "map_", "_spawn_process": "spawn"}
    for method, ours in methods.items():
        replacement = deferred.replacement(f"{_EXECUTOR}:{ours}")
        patcher.wrap("concurrent.futures.process", f"ProcessPoolExecutor.{method}", replacement)
    patcher.wrap("concurrent.futures._base", "_create_and_install_waiters", waiting.install_waiter)


def install() -> None:
    """Make every patch. Those for a module that is not imported yet wait for its import."""
    importlib.import_module("mpnb.serialize.stock")  # Before a cell can change what it keeps.
    for package in PACKAGES:
        _patch_multiprocessing(package)
    _patch_futures()
    patcher.record("the table of locks", semaphores.release)
    seeds.watch()
    surroundings.watch()
    thread_counts.watch()
    integrations.install()
    import_hook.install()  # Last, so that the other patches are a part of the baseline.
