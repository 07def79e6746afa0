"""Writes to the output area of a given cell, whichever cell is running now."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from mpnb.base import log
from mpnb.base.host import Origin, host

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class CellOrigin(Origin):
    """One run of a cell, as the place where the output of its workers belongs.

    It keeps the cell's request, since Jupyter routes output by the request that a message names.
    """

    def __init__(self, shell: InteractiveShell, cell: int | None) -> None:
        super().__init__()
        self.cell = cell
        self._kernel: Any = getattr(shell, "kernel", None)
        self._request = self._kernel and self._kernel.get_parent("shell")
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._shell, self._display_publisher = shell, shell.display_pub

    def _target(self, stream: str) -> Any:
        """Return the current stream while this is the latest cell, or else the one that it had."""
        return getattr(sys, stream) if host.origin is self else self._streams[stream]

    @property
    def _publisher(self) -> Any:
        return self._shell.display_pub if host.origin is self else self._display_publisher

    @property
    def can_clear(self) -> bool:
        """Whether output can be taken back, which it cannot in a terminal or under `%%capture`."""
        is_direct = hasattr(self._target("stdout"), "pub_thread")
        return bool(self._request) and is_direct and hasattr(self._publisher, "session")

    def has_shown(self, earlier: Origin) -> bool:
        """A page names its cells in its requests, and has a new session each time that it loads."""
        if not (self._request and isinstance(earlier, CellOrigin)) or earlier is self:
            return True
        first = earlier._request or {}
        is_page = "cellId" in first.get("metadata", {}) or "colab" in first.get("metadata", {})
        return is_page and first["header"]["session"] == self._request["header"]["session"]

    def send(self, kind: str, content: dict[str, object]) -> None:
        if not self._request:
            super().send(kind, content)
        elif kind == "comm_msg" or hasattr(self._publisher, "session"):
            self._publish(kind, content, self._target("stdout"))
        elif "data" in content:  # Under `%%capture`.
            self._publisher.publish(**content, update=kind == "update_display_data")

    def write(self, stream: str, text: str) -> None:
        target = self._target(stream)
        if not self._request or not hasattr(target, "pub_thread"):  # A terminal, or `%%capture`.
            try:
                target.write(text)
                target.flush()
            except (OSError, ValueError):
                super().write(stream, text)
            return
        self._publish("stream", {"name": stream, "text": text}, target)

    def _publish(self, kind: str, content: dict[str, object], after: Any) -> None:
        """Send a message to the cell's output area, once the stream `after` has been flushed."""
        publishing = getattr(after, "pub_thread", None)
        if publishing and threading.current_thread() is not publishing.thread:
            after.flush()  # What the cell itself has printed comes first.
        kernel = self._kernel
        buffers = content.pop("buffers", None)
        with log.ignoring(UnicodeError, doing="publishing output"):
            kernel.session.send(kernel.iopub_socket, kind, content, self._request, buffers=buffers)
