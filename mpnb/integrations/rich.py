"""Prints rich's log records as text in a worker, so they are bounded and ordered as prints are."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher

if TYPE_CHECKING:
    from logging import LogRecord


def _emit(stock: Stock, handler: Any, record: LogRecord) -> None:
    console = handler.console
    # The kernel's console is a Jupyter one, and so is a worker's copy of it.
    if not (host.in_worker and console.is_jupyter):
        stock(handler, record)
        return
    with console.capture() as capture:
        stock(handler, record)
    lines = sys.modules["rich.text"].Text.from_ansi(capture.get()).plain.splitlines()
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in lines))


def patch() -> None:
    patcher.wrap("rich.logging", "RichHandler.emit", _emit)
