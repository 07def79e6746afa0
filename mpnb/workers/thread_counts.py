"""Tells, in the kernel, the numbers of threads that the notebook chose from libraries' defaults.

Workers are given a number that was chosen. Otherwise `environment` shares out the cores.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from mpnb.base.patching import Stock, patcher
from mpnb.system import machine

# These describe the process's libraries, so they are never cleared. The first holds torch's number
# of threads when mpnb first saw it.
_torch_default: list[int] = []
_torch_was_set = False
# Each native library's controller and its default number of threads, by the library's file.
_pool_defaults: dict[str, tuple[Any, int | None]] = {}


def chosen_for_torch() -> int | None:
    """Return torch's number of threads, if the notebook has chosen it."""
    if not (torch := sys.modules.get("torch")):
        return None
    count: int = torch.get_num_threads()
    return count if _torch_was_set or [count] != _torch_default else None


def chosen_for_native_pools() -> int | None:
    """Return the number of threads set by a threadpoolctl limit that is in force, if any."""
    torch_count = chosen_for_torch() if _pool_defaults else None
    counts = [
        count
        for library, default in _pool_defaults.values()
        if (count := library.num_threads) not in (default, None)
        if library.user_api != "openmp" or count != torch_count  # torch sets OpenMP's itself.
    ]
    return max(counts, default=None)


def _is_a_default(count: int | None) -> bool:
    """Guess whether a library that was loaded before mpnb still has its default count.

    Each library starts from some count of the cores.
    """
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    cores = {psutil.cpu_count(logical=False), os.cpu_count(), allowed, machine.cores()}
    # Apple's performance cores, and OpenBLAS's ceiling, are at least half of them.
    is_most = count is not None and count > 2 and 2 * count >= machine.cores()
    return count in cores or is_most


def _note_default(torch: ModuleType) -> None:
    if not _torch_default:
        _torch_default.append(torch.get_num_threads())


def _set_torch(stock: Stock, *args: object) -> None:
    global _torch_was_set
    stock(*args)
    _torch_was_set = True


def _limit(
    stock: Stock, limiter: object, controller: object, *args: object, **kwargs: object
) -> None:
    """Note each library's default, before threadpoolctl first limits it."""
    for library in getattr(controller, "lib_controllers", ()):
        if library.filepath not in _pool_defaults:
            _pool_defaults[library.filepath] = library, library.num_threads
    stock(limiter, controller, *args, **kwargs)


def watch() -> None:
    """Note the libraries' present counts, and patch the functions that change them."""
    global _torch_was_set
    if (torch := sys.modules.get("torch")) and not _torch_default:
        _torch_was_set = not _is_a_default(torch.get_num_threads())
    if (threadpoolctl := sys.modules.get("threadpoolctl")) and not _pool_defaults:
        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            count = library.num_threads
            _pool_defaults[library.filepath] = library, count if _is_a_default(count) else None
    patcher.when_imported("torch", "the choice of torch's threads", _note_default)
    patcher.wrap("torch", "set_num_threads", _set_torch)
    patcher.wrap("threadpoolctl", "_ThreadpoolLimiter.__init__", _limit)
