"""Writes to the output area of a given cell, whichever cell is running now."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from mpnb.base.host import Origin, host

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class CellOrigin(Origin):
    def __init__(self, shell: InteractiveShell, cell: int | None) -> None:
        self.cell = cell
        self.has_dashboard = False
        self._kernel: Any = getattr(shell, "kernel", None)
        self._request = self._kernel and self._kernel.get_parent("shell")
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}

    def write(self, stream: str, text: str) -> None:
        target = getattr(sys, stream) if host.origin is self else self._streams[stream]
        if not self._request or not hasattr(target, "pub_thread"):  # A terminal, or `%%capture`.
            try:
                target.write(text)
                target.flush()
            except (OSError, ValueError):
                super().write(stream, text)
            return
        if threading.current_thread() is not target.pub_thread.thread:
            target.flush()  # What the cell itself has printed comes first.
        content = {"name": stream, "text": text}
        self._kernel.session.send(
            self._kernel.iopub_socket, "stream", content, parent=self._request
        )
