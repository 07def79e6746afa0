"""Make `multiprocessing`, executors and `DataLoader` workers work with code from notebook cells.

The package's map. Imports run from top to bottom only, as `pyproject.toml` enforces:

    cli             the command line, and the driver of its kernels
    script          `enable`, and what scripts from `mpnb export` call
    ipython         the extension and its magics
    ui              the widget and the control channel: read the snapshot, send commands
    entry           where a new interpreter begins
    patches         the patches to the standard library, and the order of all the others
    background      cells that run in a worker
    monitor         the snapshot, and the findings that come from watching
    integrations    one file for each library: its settings, reducers and patches
    clusters        pools whose workers are on a Dask cluster
    pytorch         tensors, loaders and launch
    fallback        the single-process switch
    pools           `Pool` and executors: submitting, scheduling, and the worker's loop
    checkpoints     saving finished items to a file, and finding them there again
    queues          items on multiprocessing's queues and pipes
    start           getting a process for a worker: cold, from the template, or a reused spare
    workers         one worker: the kernel's record of it, and its own side from start to exit
    output          what workers print, display and prompt for, and their tracebacks
    waits           blocking calls that Stop, Interrupt or a worker's crash must be able to end
    channel         messages and shared status between a worker and its parent
    spawn_safe      cells as modules
    state           what a worker is sent: globals, modules and settings
    serialize       the pickler: functions, classes, arrays and handles
    namespace       what is known of the notebook's cells, names and code
    system          one contract, and a file for each operating system
    base            errors, options, findings, the log, threads, messages and patching

Within a package, a folder's name says which process runs its code:

    in_kernel       the process that starts workers: the kernel, or a worker that starts its own
    in_worker       a worker
    in_spare        a spare: a process that runs one worker after another, and is reset in between
    in_dask         one of Dask's worker processes, on a cluster's machine

Files beside those folders run on both sides, unless their docstrings say otherwise.

Public names load on first use, so that importing mpnb costs a worker next to nothing. In a kernel,
so does all that only workers need: see `base.deferred`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mpnb.base.collector import gc_paused
from mpnb.base.errors import TaskTimeout, TransferError, WorkerCrash

if TYPE_CHECKING:
    from mpnb.checkpoints.block import checkpoint
    from mpnb.clusters.in_kernel.block import cluster
    from mpnb.fallback import single_process
    from mpnb.ipython.extension import dashboard
    from mpnb.monitor import status
    from mpnb.pools.partial import partial_results
    from mpnb.pytorch.launcher import launch
    from mpnb.script.enabling import enable
    from mpnb.workers.in_kernel.why import why

__version__ = "0.1.0"
__all__ = [
    "TaskTimeout",
    "TransferError",
    "WorkerCrash",
    "checkpoint",
    "cluster",
    "dashboard",
    "enable",
    "launch",
    "partial_results",
    "single_process",
    "status",
    "why",
]

_MODULE_OF = {
    "checkpoint": "mpnb.checkpoints.block",
    "cluster": "mpnb.clusters.in_kernel.block",
    "dashboard": "mpnb.ipython.extension",
    "enable": "mpnb.script.enabling",
    "launch": "mpnb.pytorch.launcher",
    "load_ipython_extension": "mpnb.ipython.extension",
    "partial_results": "mpnb.pools.partial",
    "single_process": "mpnb.fallback",
    "status": "mpnb.monitor",
    "unload_ipython_extension": "mpnb.ipython.extension",
    "why": "mpnb.workers.in_kernel.why",
}


def __getattr__(name: str) -> Any:
    if name == "script":
        return importlib.import_module("mpnb.script")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mpnb' has no attribute {name!r}")
    with gc_paused():  # The first use imports much of the package.
        if not name.endswith("_ipython_extension"):
            importlib.import_module("mpnb.base.deferred").load()
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
