"""Objects that must be shared anew with each process: CUDA memory, and sockets on Windows.

The pickle holds only a ticket. Whoever unpickles it asks the lender to share the object with them.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call

Ticket = tuple[int, int]
Share = Callable[[Any, int], Call]  # Given the object and a pid, makes what that process calls.

_lent: weakref.WeakValueDictionary[Ticket, Any] = weakref.WeakValueDictionary()
_unread: dict[Ticket, object] = {}  # No one else keeps what is on a queue alive.
_numbers = itertools.count()


def lend(pickler: BasePickler, value: object, share: Share) -> Call:
    _lent[ticket := (os.getpid(), next(_numbers))] = value
    if pickler.is_queue_item:
        pickler.on_packed.append(lambda: _unread.update({ticket: value}))
    pickler.kept.append(value)
    return Call(_borrow, ticket, share)


def _take(ticket: Ticket) -> object:
    value = _lent[ticket]
    _unread.pop(ticket, None)
    return value


class Borrow(Request[Call]):
    """It is passed up until it reaches the lender."""

    ticket: Ticket
    share: Share
    pid: int

    def answer(self) -> Call:
        if host.ask and self.ticket[0] != os.getpid():
            return host.ask(self)
        return self.share(_take(self.ticket), self.pid)


def _borrow(ticket: Ticket, share: Share) -> object:
    if ticket[0] == os.getpid():  # CUDA refuses a handle in the process that made it.
        return _take(ticket)
    if not host.ask:
        raise RuntimeError("only the workers of the process that sent it can receive it")
    return host.ask(Borrow(ticket, share, os.getpid()))
