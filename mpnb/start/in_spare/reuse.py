"""A spare's own side: it is one worker after another, and is reset in between.

Imports cost seconds, so where there is no template a process serves many workers. Each worker's
time in it is a *life*. The next life must find what a new process would, with one exception:
libraries keep their lazy imports, and native ones their private state and idle threads.

lives       runs each worker, and the steps of the reset in their order
libraries   puts back installed packages, by the rule that says which changes follow to workers
snapshot    puts back the state of mpnb, `__main__`, and the modules that describe the process
process     puts back what the interpreter and the operating system keep outside Python's objects
habits      watches for what the user's code does that only a new process makes right
exits       keeps track of whose exit handlers have run
leftovers   finds the threads, children, files and memory that a life has left behind
managers    lets a manager's server end its threads, so that its process can be reset too
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpnb.base.host import host
from mpnb.base.patching import Stock
from mpnb.start.slow_starts import KEEP_WORKERS


class Irreversible(Exception):
    """The process cannot be used again. It says why, and what the user can do about that."""

    def __init__(self, reason: str, fix: str = KEEP_WORKERS) -> None:
        super().__init__(reason)
        self.fix = fix


obstacles: list[Irreversible] = []  # Met during this life.
# Integrations add to these. A check says why this process cannot be used again, or returns None.
checks: list[Callable[[], str | None]] = []
cleanups: list[Callable[[], object]] = []


def rule_out(reason: str, fix: str = KEEP_WORKERS) -> None:
    """Note that this process is to end with its worker."""
    if host.in_worker and not obstacles:
        obstacles.append(Irreversible(reason, fix))


def irreversibly(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """In place of a function whose effect lasts as long as the process does."""
    rule_out(f"{stock.__name__} was called")
    return stock(*args, **kwargs)
