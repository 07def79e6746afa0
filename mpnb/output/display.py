"""Sends a worker's displays, progress bars and clears to its cell.

`Show.answer_for` runs in the worker's parent, and the rest in the worker.
"""

from __future__ import annotations

import base64
import json
import numbers
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mpnb.base import log
from mpnb.base.host import host
from mpnb.channel import messaging
from mpnb.output.in_kernel.area import Content
from mpnb.output.in_kernel.pump import pump

if TYPE_CHECKING:
    from mpnb.channel.messaging import WorkerRecord


WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WHY_NO_WIDGET = (
    "[mpnb: a widget made in a worker shows as text, since only the kernel can talk to it. "
    "Return its data, and make it in the cell.]"
)

kernels_widgets: set[str] = set()  # Those that a forked worker has inherited, by their ids.


class Show(messaging.WorkerRequest[None]):
    """Asks the parent to show something in the worker's cell.

    The content is JSON, so that the kernel needs none of the classes that made it.
    """

    kind: str
    content: str
    buffers: list[bytes] | None = None

    def answer_for(self, worker: WorkerRecord) -> None:
        if not (streams := worker.streams):  # A worker's own workers share its output.
            if parent := messaging.parent():
                parent.deliver(self)
            return
        content, source, size = json.loads(self.content), streams[0].source, len(self.content)
        with pump.after_text(streams) as area:
            match self.kind:
                case "display_data":
                    area.display(source, content, size)
                case "update_display_data":
                    area.update(content, size)
                case "clear_output":
                    area.clear(source, wait=content["wait"])
                case "bar" | "finished bar":
                    area.draw_bar(source, content, size, is_last=self.kind != "bar")
                case _:
                    streams[0].origin.send(self.kind, content | {"buffers": self.buffers})


def is_rich() -> bool:
    """Whether this is a worker whose output goes to a notebook."""
    return host.front_end == "notebook" and messaging.parent() is not None


def _plain(value: object) -> object:
    """Convert the values that Jupyter's own encoder takes and JSON does not."""
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"A display cannot hold a {type(value).__name__}, which is not JSON.")


def show(kind: str, content: Content, *, wait: bool = True) -> None:
    """Send one message of output to the cell. Without `wait`, later text may overtake it."""
    if not (parent := messaging.parent()):
        host.origin.send(kind, content)
        return
    message = Show(kind, json.dumps(content, default=_plain))
    if wait:
        flush()
        parent.deliver(message)
    else:
        parent.tell(message)


def relay(content: Content, buffers: list[bytes]) -> None:
    """Send a message to the front end's half of a widget."""
    if parent := messaging.parent():
        parent.tell(Show("comm_msg", json.dumps(content, default=_plain), buffers))


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with log.ignoring(OSError, ValueError, AttributeError, doing="flushing output"):
            stream.flush()


def publish(data: Content, metadata: Content, transient: Content, *, update: bool) -> None:
    """Show or update a display. A widget that the kernel does not know shows as text."""
    if WIDGET_VIEW in data and data[WIDGET_VIEW].get("model_id") not in kernels_widgets:
        data = {"text/plain": f"{data.get('text/plain', '')}\n{_WHY_NO_WIDGET}".lstrip()}
    content = {"data": data, "metadata": metadata, "transient": transient}
    show("update_display_data" if update else "display_data", content)


# The display ids of lines that finished bars have left empty. A forked child clears it.
_free_lines: list[str] = []


class Line:
    """A line of the cell that a progress bar has to itself."""

    def __init__(self) -> None:
        self._id: str | None = None
        self._text, self._is_finished = "", False

    def draw(self, text: str) -> None:
        if self._is_finished:
            return
        is_new = self._id is None and not _free_lines
        if self._id is None:
            self._id = os.urandom(16).hex() if is_new else _free_lines.pop()
        self._text = text
        self._show("bar", wait=is_new)

    def finish(self, *, leave: bool) -> None:
        """Draw the bar for the last time. Without `leave`, blank its line for the next bar."""
        if self._id is not None and not self._is_finished:
            if not leave:
                self._text = ""
            self._is_finished = True
            self._show("finished bar", wait=True)
            if not leave:
                _free_lines.append(self._id)

    def _show(self, kind: str, *, wait: bool) -> None:
        data = {"text/plain": self._text} if self._text else {}
        show(kind, {"data": data, "metadata": {}, "transient": {"display_id": self._id}}, wait=wait)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_free_lines.clear)
