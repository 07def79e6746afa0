"""Patches multiprocessing and executors, and installs all of mpnb's other patches in order.

Runs in the kernel and in every new interpreter. `patcher.names()` lists what is in force, and
`patcher.undo()` takes it all back.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from mpnb import integrations
from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.pools import partial
from mpnb.pools.in_kernel import executor, pool
from mpnb.queues import items
from mpnb.serialize import memory, semaphores
from mpnb.serialize.pickler import PACKAGES
from mpnb.start.in_kernel import popen
from mpnb.state import surroundings
from mpnb.state.modules import import_hook
from mpnb.waits import reach, stopping, waiting
from mpnb.workers import seeds, thread_counts


def _patch_multiprocessing(package: str) -> None:
    """Patch `multiprocessing`, or its fork `multiprocess`, which has the same layout."""

    def wrap(module: str, path: str, replacement: Callable[..., object]) -> None:
        patcher.wrap(f"{package}.{module}", path, replacement)

    classes = {"spawn": "SpawnProcess", "forkserver": "ForkServerProcess", "fork": "ForkProcess"}
    for method in ["spawn"] if sys.platform == "win32" else classes:
        wrap("context", f"{classes[method]}._Popen", functools.partial(popen.popen, method))
    wrap("pool", "Pool.__init__", pool.init)
    wrap("pool", "Pool._repopulate_pool", pool.repopulate)
    wrap("pool", "Pool._map_async", pool.map_async)
    for name in "map", "starmap", "apply":
        wrap("pool", f"Pool.{name}", pool.wait_for_call)
    wrap("reduction", "ForkingPickler.dumps", items.dumps)
    wrap("queues", "Queue.put", items.put)
    wrap("queues", "JoinableQueue.put", items.put)
    wrap("queues", "Queue.get", items.get_from_queue)
    wrap("queues", "SimpleQueue.get", items.get)
    wrap("process", "BaseProcess.join", stopping.join)
    wrap("synchronize", "Condition.wait", stopping.wait)
    wrap("managers", "BaseProxy._callmethod", stopping.call_method)
    wrap("connection", "Pipe", reach.numbered_pipe)
    wrap("util", "get_temp_dir", _temporary_folder)
    wrap("connection", "_ConnectionBase.send", items.send)
    wrap("connection", "_ConnectionBase.recv", items.receive)
    wrap("connection", "Listener.accept", items.marking_foreign(lambda listener: listener.address))
    clients = ["SocketClient", "PipeClient"] if sys.platform == "win32" else ["SocketClient"]
    for client in clients:
        wrap("connection", client, items.marking_foreign(lambda address: address))
    wrap("synchronize", "SemLock.__init__", semaphores.make_lock)
    wrap("shared_memory", "SharedMemory.__init__", memory.note_shared_block)
    wrap("shared_memory", "SharedMemory.unlink", memory.note_unlinked)
    if shared := sys.modules.get(f"{package}.shared_memory"):
        memory.track_mappings_of(shared.SharedMemory)
    patcher.when_imported(f"{package}.process", "the clean-up of semaphores", _name_semaphores)
    if sys.platform == "win32":
        patcher.when_imported(f"{package}.connection", "the widening of pipes", _widen_pipes)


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
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor.__init__", executor.init)
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor.__exit__", executor.leave)
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor.map", executor.map_)
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor._spawn_process", executor.spawn)
    patcher.record("the partial results", partial.last.clear)
    patcher.wrap("concurrent.futures._base", "_create_and_install_waiters", waiting.install_waiter)


def install() -> None:
    """Make every patch. Those for a module that is not imported yet wait for its import."""
    for package in PACKAGES:
        _patch_multiprocessing(package)
    _patch_futures()
    patcher.record("the table of locks", semaphores.release)
    seeds.watch()
    surroundings.watch()
    thread_counts.watch()
    integrations.install()
    import_hook.install()  # Last, so that the other patches are a part of the baseline.
