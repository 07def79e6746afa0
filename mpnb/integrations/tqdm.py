"""Shows a worker's progress bars in the cell.

A bar that would be a widget, or would move the cursor, gets a line of the cell to itself. Any other
bar writes to its stream as usual. A worker that is sent a cell's own bar gets a stand-in, whose
updates move that bar.
"""

from __future__ import annotations

import functools
import io
import sys
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.channel import messaging
from mpnb.output import display
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction

if TYPE_CHECKING:
    from mpnb.channel.messaging import WorkerRecord
    from mpnb.serialize.base_pickler import BasePickler


_FOR_NOTEBOOKS = {"tqdm.notebook", "tqdm.asyncio"}  # In a worker, `tqdm.auto` gives the second.


class _File(io.TextIOBase):
    """The file of a bar that has a line of the cell. It holds that line, and discards all text."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.line = display.Line()

    def write(self, text: str) -> int:
        return len(text)


def _line_of(bar: object) -> display.Line | None:
    line = getattr(getattr(bar, "fp", None), "line", None)  # tqdm wraps the file.
    return line if type(line) is display.Line else None


def _init(stock: Stock, bar: Any, *arguments: object, **options: object) -> None:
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
    host.origin.has_bar |= not bar.disable


def _pin(bar: Any) -> None:
    """Have a cell's own widget bar shown again whenever a worker clears its output."""
    view = {"version_major": 2, "version_minor": 0, "model_id": bar.container.model_id}
    data = {"text/plain": repr(bar.container), display.WIDGET_VIEW: view}
    host.origin.pinned[id(bar)] = {"data": data, "metadata": {}, "transient": {}}


def _init_widget(stock: Stock, bar: Any, *arguments: object, **options: object) -> None:
    """Make a notebook's bar. In a notebook's worker, its widget is not shown."""
    __tracebackhide__ = True
    if not display.is_rich():
        stock(bar, *arguments, **options)
        if getattr(bar, "displayed", False):
            _pin(bar)
        return
    options["file"] = None
    stock(bar, *arguments, **options | {"display": False})
    bar.ncols = None  # Which was the widget's width, as in "100%".


def _display(
    stock: Stock, bar: Any, msg: str | None = None, *rest: object, **options: object
) -> object:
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


def _close_widget(stock: Stock, bar: object) -> None:
    stock(bar)
    if not getattr(bar, "leave", True):
        host.origin.pinned.pop(id(bar), None)
    if line := _line_of(bar):
        line.finish(leave=True)  # Unless `display` has just been told to close it.


_FORWARDED = {
    "refresh", "reset", "close", "clear", "write", "set_description", "set_description_str",
    "set_postfix", "set_postfix_str",
}  # fmt: skip
_sent_bars: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By id.


class _CallBar(messaging.WorkerRequest[None]):
    """Calls a method of a bar, in the process that has the bar."""

    bar: int
    method: str
    arguments: tuple[object, ...]
    options: dict[str, object]

    def answer_for(self, worker: WorkerRecord | None) -> None:
        if (bar := _sent_bars.get(self.bar)) is not None:
            with bar.get_lock():  # Each worker's requests are answered in a thread of its own.
                getattr(bar, self.method)(*self.arguments, **self.options)
        elif parent := messaging.parent():
            parent.deliver(self)


class _CellsBar:
    """Stands in a worker for a bar that a cell made. Its `n` counts only this worker's updates."""

    def __init__(self, bar: int, attributes: dict[str, object]) -> None:
        vars(self).update(attributes, _bar=bar)

    def __reduce__(self) -> Reduction:
        return _CellsBar, (self._bar, vars(self))

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"A worker can update a cell's bar, but cannot use its {name!r}.")
        return functools.partial(self._call, name)

    def __enter__(self) -> _CellsBar:
        return self

    def __exit__(self, *_: object) -> None:
        """Leave the bar open, as the other workers still need it."""

    def update(self, n: float = 1) -> None:
        vars(self)["n"] += n
        self._call("update", n)

    def _call(self, method: str, *arguments: object, **options: object) -> None:
        request = _CallBar(self._bar, method, arguments, options)
        if parent := messaging.parent():
            parent.deliver(request)
        else:  # In single-process mode, a task has copies of its arguments.
            request.answer_for(None)


def _reduce_bar(pickler: BasePickler, bar: object) -> Reduction:
    # A disabled bar has no stream, so it pickles by itself, with what it loops over.
    if not (pickler.downward and hasattr(bar, "fp")):
        return NOT_IMPLEMENTED
    _sent_bars[id(bar)] = bar
    attributes = {name: getattr(bar, name, None) for name in ("n", "total", "desc", "disable")}
    return _CellsBar, (id(bar), attributes)


REDUCERS = {"tqdm.std.tqdm": _reduce_bar}


def patch() -> None:
    patcher.wrap("tqdm.std", "tqdm.__init__", _init)
    patcher.wrap("tqdm.std", "tqdm.display", _display)
    patcher.wrap("tqdm.std", "tqdm.close", _close)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.__init__", _init_widget)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.display", _display)
    patcher.wrap("tqdm.notebook", "tqdm_notebook.close", _close_widget)
