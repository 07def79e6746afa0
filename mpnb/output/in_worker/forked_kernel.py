"""Keeps a forked worker's copy of the kernel off the kernel's sockets."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from mpnb.base.patching import patcher
from mpnb.output import display


def disconnect(kernel: Any) -> None:
    """Reroute what the inherited kernel would send, and refuse its `input`."""
    display.kernels_widgets.update(getattr(getattr(kernel, "comm_manager", None), "comms", ()))
    patcher.set(kernel.session, "send", _send)
    patcher.set(kernel, "_input_request", _no_input)


def _send(_socket: object, message: Any, content: Any = None, *_: object, **details: Any) -> None:
    """Stand in for `Session.send`: pass output on to the parent, and drop any other message."""
    if isinstance(message, str):
        kind, content = message, content or {}
    else:
        kind, content = message["header"]["msg_type"], message["content"]
    if kind == "error":
        print(*content["traceback"], sep="\n", file=sys.stderr)
    elif kind == "stream":
        getattr(sys, content["name"]).write(content["text"])
    elif kind in ("display_data", "update_display_data", "execute_result"):
        parts = (content.get(name) or {} for name in ("data", "metadata", "transient"))
        display.publish(*parts, update=kind == "update_display_data")
    elif kind == "comm_msg" and content["comm_id"] in display.kernels_widgets:
        # As without mpnb, a change to a widget that the cell made shows.
        display.relay(content, [bytes(buffer) for buffer in details.get("buffers") or ()])


def _no_input(*_: object, **__: object) -> NoReturn:
    raise EOFError("EOF when reading a line")  # As in any other worker.
