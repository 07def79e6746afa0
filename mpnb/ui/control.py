"""Answers the front end on the kernel's control channel.

A widget's messages wait behind the running cell, which is just when the switch is wanted. The
control channel has a thread of its own. A command rides on a `kernel_info_request` under an extra
`mpnb` key: a kernel without mpnb answers that harmlessly, and the Jupyter server does not count it
as activity, so an open sidebar does not keep an idle kernel from being culled.
"""

import time
import warnings
from typing import Any

from mpnb.base import deferred
from mpnb.base.patching import patcher
from mpnb.ui import feed

_CARRIER = "kernel_info_request"


def is_installed(kernel: object) -> bool:
    handler = getattr(kernel, "control_handlers", {}).get(_CARRIER)
    return getattr(handler, "__module__", None) == __name__


def _answer(request: object) -> dict[str, object]:
    # The sidebar asks every kernel for its count, which is no reason to import the rest of mpnb.
    if not deferred.is_loaded() and request == {"command": "count"}:
        return {"result": {"states": {}, "jobs": [], "single_process": False, "time": time.time()}}
    deferred.load()
    from mpnb.ui import commands

    return commands.answer(request)


def install(kernel: Any) -> None:
    """Answer commands on an ipykernel kernel's control channel, or warn if that cannot be done."""
    try:
        handlers = kernel.control_handlers
        stock_handler = handlers[_CARRIER]
        stock_publish = kernel._publish_status
    except (AttributeError, KeyError):
        warnings.warn(
            "mpnb cannot use this kernel's control channel: the Workers sidebar is off, and the "
            "dashboard's buttons wait for the running cell.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    installed = True

    def is_mpnb_file(message: Any) -> bool:
        return (
            installed
            and message.get("header", {}).get("msg_type") == _CARRIER
            and "mpnb" in message.get("content", ())
        )

    def handle(stream: object, ident: object, message: Any) -> object:
        if not is_mpnb_file(message):
            return stock_handler(stream, ident, message)
        request = message["content"]["mpnb"]
        if isinstance(request, dict) and isinstance(widget := request.get("widget"), str):
            feed.stop(widget)  # That widget can ask for snapshots, so it needs no feed.
        content = {"status": "ok", **kernel.kernel_info, "mpnb": _answer(request)}
        kernel.session.send(stream, "kernel_info_reply", content, message, ident)
        return None

    def publish_status(status: str, channel: str, *args: object, **kwargs: object) -> None:
        # Up to 4.4 at least, JupyterLab takes the "idle" after any request for the end of the cell.
        if channel != "control" or not is_mpnb_file(kernel.get_parent("control")):
            stock_publish(status, channel, *args, **kwargs)

    def undo() -> None:
        # If another extension has since wrapped a hook, ours stays in its chain and does nothing.
        nonlocal installed
        installed = False
        feed.stop_all()

    patcher.set_item("the kernel's control handlers", handlers, _CARRIER, handle)
    patcher.set(kernel, "_publish_status", publish_status)
    patcher.record("the answering of the sidebar", undo)
