"""Lets the rest of mpnb rule out the reuse of this process, or add a step to its reset.

Integrations import this in every process, but only a spare acts on what is noted here.
"""

from __future__ import annotations

from collections.abc import Callable

from mpnb.base.host import host
from mpnb.base.patching import Stock
from mpnb.start.slow_starts import KEEP_WORKERS


class Irreversible(Exception):
    """The process cannot be used again. It says why, and what the user can do about that."""

    def __init__(self, reason: str, fix: str = KEEP_WORKERS) -> None:
        super().__init__(reason)
        self.fix = fix


# The first reason against reuse that this worker has met. It is raised in place of the reset.
obstacles: list[Irreversible] = []
# Integrations add to these, through the patcher. A check runs before the reset, and says why this
# process cannot be used again or returns None. A clean-up runs once the libraries are put back.
checks: list[Callable[[], str | None]] = []
cleanups: list[Callable[[], object]] = []


def rule_out(reason: str, fix: str = KEEP_WORKERS) -> None:
    """Note that this process is to end with its worker."""
    if host.in_worker and not obstacles:
        obstacles.append(Irreversible(reason, fix))


def irreversibly(stock: Stock, *args: object, **kwargs: object) -> object:
    """Rule out reuse, then call `stock`. Wraps a function whose effect cannot be undone."""
    rule_out(f"{stock.__name__} was called")
    return stock(*args, **kwargs)
