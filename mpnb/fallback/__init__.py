"""Single-process mode, in which the kernel itself runs the code that workers would.

    switch    whether the mode is on, and the work that could not be moved to the kernel
    tasks     runs pools' and executors' tasks
    threads   runs a `Process` as a thread

Loaders and `launch` read the switch for themselves, in `mpnb.pytorch`.
"""

from __future__ import annotations

from mpnb.fallback import switch, tasks, threads
from mpnb.start.in_kernel import popen
from mpnb.workers.in_kernel.worker import living

__all__ = ["single_process"]


def _set_mode(on: bool) -> None:
    """Set the switch. If that turns it on, move what running work can be moved to the kernel."""
    if not switch.set_on(on) or not on:
        return
    popen.fallback_hooks[:] = [threads.stand_in_for]
    tasks.take_over()
    for worker in list(living.values()):
        if worker.kind in ("process", "rank"):
            switch.leave_running(worker.title, f"a running {worker.kind} cannot be moved")


class single_process:
    """Run pools, executors, loaders and processes in this process, or stop doing so.

    It takes effect at once, from any thread, and hands over work that is in flight.
    In a `with` block, the switch is put back afterwards.
    """

    def __init__(self, on: bool = True) -> None:
        if on not in (True, False):
            raise TypeError(f"single_process takes True or False, not {on!r}")
        self._before = switch.is_on()
        _set_mode(bool(on))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _set_mode(self._before)

    def __repr__(self) -> str:
        return f"Single process is {'on' if switch.is_on() else 'off'}."
