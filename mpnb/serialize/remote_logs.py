"""Lets a worker on a cluster write to the notebook's log files, by passing each record home."""

from __future__ import annotations

import logging
import numbers
import weakref

from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.serialize import paths
from mpnb.serialize.calls import Reduction

_handlers: weakref.WeakValueDictionary[int, logging.Handler] = weakref.WeakValueDictionary()


class _HandleRecord(Request[None]):
    """Asks the kernel to give a record to the handler that has this id there."""

    handler: int
    fields: dict[str, object]

    def answer(self) -> None:
        if host.on_cluster and host.ask:  # This is such a worker, and has started its own.
            host.ask(self)
        elif handler := _handlers.get(self.handler):
            handler.handle(logging.makeLogRecord(self.fields))


def _plain(value: object) -> object:
    """Return a field of a record as something that needs no class, and formats as it would."""
    if type(value) in paths.ATOMS:
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str(value)


class _Forwarder(logging.Handler):
    """Stands for one of the kernel's handlers, which does the filtering and the formatting."""

    def __init__(self, handler: int, level: int) -> None:
        super().__init__(level)
        self.handler = handler

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Which fills in `message` and `exc_text`.
            plain = {name: _plain(value) for name, value in vars(record).items()}
            fields = plain | {"msg": record.message, "args": None, "exc_info": None}
            if host.ask:
                host.ask(_HandleRecord(self.handler, fields))
        except Exception:
            self.handleError(record)


def reduce_handler(handler: logging.Handler) -> Reduction:
    _handlers[id(handler)] = handler
    return _Forwarder, (id(handler), handler.level)
