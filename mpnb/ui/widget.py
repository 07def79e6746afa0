"""Defines the dashboard, as an ipywidget."""

import uuid
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from mpnb import monitor
from mpnb.base.host import host
from mpnb.ui import commands, control, feed

_STATIC = Path(__file__).with_name("static")
# JupyterLab shows this in place of the widget: see labextension/src/sidebar/output.ts.
_OUTPUT = "application/vnd.mpnb.dashboard+json"


class Dashboard(anywidget.AnyWidget):  # type: ignore[misc]
    """This kernel's jobs, workers, tensors and findings, live, with the single-process switch."""

    # Text rather than paths, which anywidget would watch from a thread in a source checkout.
    _esm = (_STATIC / "widget.js").read_text("utf-8")
    _css = (_STATIC / "widget.css").read_text("utf-8")

    # Names this widget on the control channel; a view is not told its model's id.
    _key = traitlets.Unicode().tag(sync=True)
    # What a view shows first, and all that a page exported with widget state has.
    _snapshot = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(_key=uuid.uuid4().hex, _snapshot=monitor.status())
        self.on_msg(self._receive)

    def __repr__(self) -> str:
        return monitor.render_text(monitor.status())

    def _repr_mimebundle_(self, **kwargs: object) -> object:
        host.origin.has_dashboard = True
        return self.as_display(**kwargs)

    def as_display(self, **kwargs: object) -> Any:
        """Return the data and the metadata of a display, with the table as it is now."""
        snapshot = monitor.status()
        self._snapshot = dict(snapshot)
        # The view may appear while this cell, or the next, runs: too late for it to ask.
        self._renew_feed()
        data, metadata = super()._repr_mimebundle_(**kwargs)
        data["text/plain"] = monitor.render_text(snapshot)
        if control.is_installed(getattr(self.comm, "kernel", None)):
            data[_OUTPUT] = {"widget": self._key}
        return data, metadata

    def close(self) -> None:
        feed.stop(self._key)
        super().close()

    def _receive(self, _widget: object, message: object, _buffers: object) -> None:
        """Answer a command that a view sent as a widget message."""
        if isinstance(message, dict) and "id" in message:
            if message.get("watch"):
                self._renew_feed()
            self.send({"id": message["id"], **commands.answer(message)})

    def _renew_feed(self) -> None:
        # A terminal has no kernel, and no view either.
        loop = getattr(getattr(self.comm, "kernel", None), "io_loop", None)
        if loop is not None:
            feed.renew(self._key, self._push, loop.add_callback)

    def _push(self) -> None:
        self.send({"feed": commands.answer({"command": "status"})})
