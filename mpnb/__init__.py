"""Make `multiprocessing`, executors and `DataLoader` workers work with code from notebook cells.

The package's map. Imports run from top to bottom only:

    cli, check, demo        the command line
    notebook                the extension and its magics
    ui                      the widget and the control channel: read the snapshot, send commands
    entry, patches          where a new interpreter begins; every patch, with its undo
    monitor                 the snapshot, and the findings that come from watching
    libraries               all that is specific to one third-party library
    pytorch                 tensors, loaders and launch
    integrations            one file for each library: its settings and its handles
    fallback                the single-process switch
    workers                 starting, feeding, hearing and ending workers; the worker's own side
    transfer                what crosses: definitions, values, handles, settings, cell modules
    state                   modules as the notebook has them, found by comparing with their imports
    serialize               what files, databases and generators do not tell about themselves
    system                  one contract, and a file for each operating system
    base                    errors, options, the journal, and how a patch is made

Public names load on first use, so that importing mpnb costs a worker next to nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mpnb.base.errors import TransferError, WorkerCrash

if TYPE_CHECKING:
    from mpnb.fallback import single_process
    from mpnb.ipython.extension import dashboard
    from mpnb.monitor import status
    from mpnb.pytorch.launcher import launch
    from mpnb.workers.why import why

__version__ = "0.1.0"
__all__ = ["TransferError", "WorkerCrash", "dashboard", "launch", "single_process", "status", "why"]

_HOMES = {
    "dashboard": "mpnb.ipython.extension",
    "launch": "mpnb.pytorch.launcher",
    "load_ipython_extension": "mpnb.ipython.extension",
    "single_process": "mpnb.fallback",
    "status": "mpnb.monitor",
    "unload_ipython_extension": "mpnb.ipython.extension",
    "why": "mpnb.workers.why",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpnb' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
