"""Shows a worker's progress bars in the cell.

A bar that would be a widget, or would move the cursor, gets a line of the cell to itself. Any other
bar writes to its stream as usual.
"""

from __future__ import annotations

import io
import sys
from typing import Any

from mpnb.base.patching import Stock, patcher
from mpnb.output import display

_FOR_NOTEBOOKS = {"tqdm.notebook", "tqdm.asyncio"}  # In a worker, `tqdm.auto` gives the second.


class _File(io.TextIOBase):
    """The file of a bar that has a line of the cell. It holds that line, and discards all text."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.line = display.Line()

    def write(self, text: str) -> int:
        return len(text)


def _line_of(bar: Any) -> display.Line | None:
    line = getattr(getattr(bar, "fp", None), "line", None)  # tqdm wraps the file.
    return line if type(line) is display.Line else None


def _init(stock: Stock, bar: Any, *arguments: Any, **options: Any) -> None:
    """Make a bar, and give it a `_File` if it needs a line of the cell."""
    __tracebackhide__ = True
    file = options.get("file")
    may_name_file = len(arguments) >= 5  # `file` is tqdm's fifth parameter.
    if display.is_rich() and not may_name_file and file in (None, sys.stdout, sys.stderr):
        is_for_notebooks = any(base.__module__ in _FOR_NOTEBOOKS for base in type(bar).__mro__)
        is_nested = any(other is not bar for other in list(bar._instances))
        if is_for_notebooks or is_nested or options.get("position") is not None:
            options["file"] = _File()
            if is_for_notebooks and options.get("disable", False) is None:
                options["disable"] = False  # It is not a terminal, and need not be.
    stock(bar, *arguments, **options)


def _init_widget(stock: Stock, bar: Any, *arguments: Any, **options: Any) -> None:
    """Make a notebook's bar. In a notebook's worker, its widget is not shown."""
    __tracebackhide__ = True
    if not display.is_rich():
        stock(bar, *arguments, **options)
        return
    options["file"] = None
    stock(bar, *arguments, **options | {"display": False})
    bar.ncols = None  # Which was the widget's width, as in "100%".


def _display(stock: Stock, bar: Any, msg: str | None = None, *rest: Any, **options: Any) -> Any:
    """Draw a bar on its line of the cell, if it has one."""
    if not (line := _line_of(bar)):
        return stock(bar, msg, *rest, **options)
    is_delayed = bar.delay > 0 and bar.format_dict["elapsed"] < bar.delay
    if options.get("close"):
        line.finish(leave=False)
    elif msg != "" and not is_delayed:
        details = bar.format_dict
        if type(details["ncols"]) is not int:
            details["ncols"] = None
        line.draw(msg or bar.format_meter(**details))
    return True


def _close(stock: Stock, bar: Any) -> None:
    line = None if getattr(bar, "disable", True) else _line_of(bar)
    stock(bar)
    if line and not hasattr(bar, "container"):  # A widget's own `close` goes on from here.
        leave = bar.pos == 0 if bar.leave is None else bool(bar.leave)
        line.finish(leave=leave)


def _close_widget(stock: Stock, bar: Any) -> None:
    stock(bar)
    if line := _line_of(bar):
        line.finish(leave=True)  # Unless `display` has just been told to close it.


def patch() -> None:
    patcher.wrap("tqdm.std", "tqdm.__init__", _init)
    patcher.wrap("tqdm.std", "tqdm.display", _display)
    patcher.wrap("tqdm.std", "tqdm.close", _close)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.__init__", _init_widget)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.display", _display)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.close", _close_widget)
