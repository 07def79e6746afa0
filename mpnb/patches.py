"""Every patch that mpnb makes to Python and to libraries. `uninstall` undoes them all.

`wrap(module, name, replacement)` waits until the module is imported, and passes the replacement
the stock function as its first argument.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

from mpnb import integrations, libraries
from mpnb.base.host import host
from mpnb.base.patching import Patcher
from mpnb.pools import executor, pool
from mpnb.serialize import ipc, memory
from mpnb.serialize.pickler import PACKAGES
from mpnb.state import other_picklers
from mpnb.state.modules import import_hook
from mpnb.workers import queues, seeds, start, thread_counts, waiting

_installed: list[Patcher] = []


def _patch_multiprocessing(patcher: Patcher, package: str) -> None:
    def wrap(module: str, path: str, replacement: Any) -> None:
        patcher.wrap(f"{package}.{module}", path, replacement)

    classes = {"spawn": "SpawnProcess", "forkserver": "ForkServerProcess", "fork": "ForkProcess"}
    for method in ["spawn"] if sys.platform == "win32" else classes:
        wrap("context", f"{classes[method]}._Popen", functools.partial(start.popen, method))
    wrap("pool", "Pool.__init__", pool.init)
    wrap("pool", "Pool._repopulate_pool", pool.repopulate)
    for name in "map", "starmap", "apply":
        wrap("pool", f"Pool.{name}", pool.wait_for_call)
    wrap("reduction", "ForkingPickler.dumps", queues.dumps)
    wrap("queues", "Queue.put", queues.put)
    wrap("queues", "JoinableQueue.put", queues.put)
    wrap("queues", "Queue.get", queues.get)
    wrap("queues", "SimpleQueue.get", queues.get)
    wrap("connection", "_ConnectionBase.send", queues.send)
    wrap("connection", "_ConnectionBase.recv", queues.receive)
    wrap("connection", "Listener.accept", queues.marking(lambda listener: listener.address))
    for client in ["SocketClient", *["PipeClient"] * (sys.platform == "win32")]:
        wrap("connection", client, queues.marking(lambda address: address))
    wrap("synchronize", "SemLock.__init__", ipc.make_lock)
    wrap("shared_memory", "SharedMemory.__init__", memory.note_shared_block)
    wrap("shared_memory", "SharedMemory.unlink", memory.note_unlinked)
    if shared := sys.modules.get(f"{package}.shared_memory"):
        memory.track_mappings_of(shared.SharedMemory)
    patcher.when_imported(f"{package}.process", functools.partial(_name_semaphores, patcher))
    if sys.platform == "win32":
        patcher.when_imported(f"{package}.connection", functools.partial(_widen_pipes, patcher))


def _widen_pipes(patcher: Patcher, module: Any) -> None:
    """As on Linux, or a `join` that comes before the `get` of a 10 kB item would hang."""
    patcher.on_undo(functools.partial(setattr, module, "BUFSIZE", module.BUFSIZE))
    module.BUFSIZE = max(module.BUFSIZE, 1 << 16)


def _name_semaphores(patcher: Patcher, module: Any) -> None:
    """A prefix of our own lets the janitor find them if the resource tracker is killed too."""
    config = module.current_process()._config
    if not host.in_worker and config.get("semprefix") == "/mp":
        config["semprefix"] = f"/mp{os.urandom(4).hex()}"
        patcher.on_undo(lambda: config.update(semprefix="/mp"))


def _patch_futures(patcher: Patcher) -> None:
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor.__init__", executor.init)
    patcher.wrap("concurrent.futures.process", "ProcessPoolExecutor.__exit__", executor.leave)
    patcher.wrap("concurrent.futures._base", "_create_and_install_waiters", waiting.install_waiter)


def _patch_numpy(patcher: Patcher) -> None:
    patcher.wrap("numpy", "memmap.__new__", memory.note_memmap)
    if numpy := sys.modules.get("numpy"):
        memory.track_mappings_of(numpy.memmap)


def _patch_torch(patcher: Patcher, _torch: Any) -> None:
    support = importlib.import_module("mpnb.pytorch.support")
    loaders = importlib.import_module("mpnb.pytorch.loaders")
    support.attach()
    patcher.wrap(
        "torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__", loaders.init
    )
    fetching = importlib.import_module("mpnb.pytorch.fetching")
    patcher.wrap(
        "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", fetching.fetch_samples
    )
    patcher.wrap(
        "torch.utils.data.dataloader",
        "_SingleProcessDataLoaderIter._next_data",
        fetching.next_in_the_kernel,
    )
    patcher.wrap("torch.storage", "TypedStorage._new_shared", fetching.allocate_batch)
    patcher.wrap("torch.utils.data._utils.worker", "ExceptionWrapper.__init__", fetching.wrap_error)


def _patch_libraries(patcher: Patcher) -> None:
    integrations.extend_tables()
    libraries.extend_tables()
    patcher.wrap("accelerate.state", "AcceleratorState.__init__", libraries.join_ranks_on_the_cpu)
    patcher.wrap("joblib.pool", "CustomizablePickler.__init__", libraries.pickle_definitions)
    patcher.wrap("fastai.data.load", "DataLoader.__init__", libraries.keep_fastai_workers)
    patcher.wrap("fastai.data.core", "TfmdDL.__init__", libraries.note_fastai_default)
    patcher.when_imported("fastai.data.load", functools.partial(libraries.spawn_on_macos, patcher))


def install() -> None:
    if _installed:
        return
    patcher = Patcher()
    _installed.append(patcher)
    for package in PACKAGES:
        _patch_multiprocessing(patcher, package)
    _patch_futures(patcher)
    _patch_numpy(patcher)
    _patch_libraries(patcher)
    other_picklers.patch(patcher)
    seeds.watch(patcher)
    thread_counts.watch(patcher)
    patcher.when_imported("torch", functools.partial(_patch_torch, patcher))
    import_hook.install(patcher)  # Last, so that the other patches are a part of the baseline.


def uninstall() -> None:
    while _installed:
        _installed.pop().undo()
