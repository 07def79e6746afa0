"""Make `multiprocessing`, executors and `DataLoader` workers work with code from notebook cells.

The package's map. Imports run from top to bottom only:

    cli             the command line, and the driver of its kernels
    script          `enable`, and what scripts from `mpnb export` call
    ipython         the extension and its magics
    ui              the widget and the control channel: read the snapshot, send commands
    entry, patches  where a new interpreter begins; the patches to the standard library
    monitor         the snapshot, and the findings that come from watching
    integrations    one file for each library: its settings, reducers and patches
    pytorch         tensors, loaders and launch
    fallback        the single-process switch
    pools           `Pool` and executors: submitting, scheduling, and the worker's loop
    reuse           a spare's own side: how it is reset, to be another worker
    workers         processes: starting, hearing and ending them; the worker's own side
    spawn_safe      cells as modules
    state           what a worker is sent: globals, modules and settings
    serialize       the pickler: functions, classes, arrays and handles
    namespace       what is known of the notebook's cells, names and code
    system          one contract, and a file for each operating system
    base            errors, options, findings, the log, threads, messages and patching

Public names load on first use, so that importing mpnb costs a worker next to nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mpnb.base.errors import TaskTimeout, TransferError, WorkerCrash

if TYPE_CHECKING:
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
    "dashboard",
    "enable",
    "launch",
    "partial_results",
    "single_process",
    "status",
    "why",
]

_HOMES = {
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
    if name not in _HOMES:
        raise AttributeError(f"module 'mpnb' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
