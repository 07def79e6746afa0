"""The entry point of each new interpreter, whose first message says what it is to become.

`BecomeTemplate` and `BecomeSpare` begin those roles. `StartupData` makes it a worker at once, which
is a cold start. The two command-line arguments come from `system.start_python`.
"""

from __future__ import annotations

import importlib
import os
import sys
import traceback

from mpnb import patches
from mpnb.base import deferred
from mpnb.channel import messaging
from mpnb.start import template
from mpnb.system import Channel, Handle, parent_sentinel
from mpnb.workers.in_worker import bootstrap
from mpnb.workers.messages import BecomeSpare, BecomeTemplate, StartupData


def main() -> None:
    """Serve the parent, then exit. Never returns.

    The interpreter must not be finalised. Libraries' exit handlers have been dropped, and without
    h5py's, for one, HDF5 would call into a Python that is gone.
    """
    try:
        _serve()
    except BaseException:
        traceback.print_exc()
        bootstrap.flush()
    finally:
        os._exit(1)


def _serve() -> None:
    bootstrap.ignore_interrupts()
    bootstrap.open_streams(forked=False)
    if sys.platform != "win32":
        os.set_inheritable(int(sys.argv[1]), False)
    channel, sentinel = Channel(Handle(int(sys.argv[1]))), parent_sentinel(sys.argv[2])
    deferred.load()
    patches.install()
    while True:
        try:
            message = messaging.receive(channel)
        except (EOFError, OSError):
            os._exit(0)  # Dismissed before it was needed.
        if isinstance(message, BecomeTemplate | BecomeSpare):  # There is time to spare.
            importlib.import_module("mpnb.background.in_worker.running")
        if isinstance(message, BecomeTemplate):
            os.close(sentinel)
            # This returns only in a forked child, which goes on to read its `StartupData`.
            channel, sentinel = template.serve(channel)
        elif isinstance(message, BecomeSpare):
            from mpnb.start.in_spare import serving

            serving.serve(channel, sentinel)
        elif isinstance(message, StartupData):
            bootstrap.run_process(channel, message, sentinel)
