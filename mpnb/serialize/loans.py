"""Send objects that must be shared anew with each process: CUDA memory, and sockets on Windows.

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
from mpnb.serialize.locating import require_same_machine

Ticket = tuple[int, int]  # The lender's pid, and a serial number.
Share = Callable[[Any, int], Call]  # Given the object and a pid, makes what that process calls.

# What this process has lent, for as long as something else keeps it alive.
_lent: weakref.WeakValueDictionary[Ticket, object] = weakref.WeakValueDictionary()
_unread: dict[Ticket, object] = {}  # Keeps what is on a queue alive until it is borrowed.
_numbers = itertools.count()


def lend(pickler: BasePickler, value: object, share: Share) -> Call:
    """Return a stand-in that arrives as `value`, which `share` shares with each receiver."""
    require_same_machine()
    ticket = os.getpid(), next(_numbers)
    _lent[ticket] = value
    if pickler.is_queue_item:
        pickler.on_packed.append(lambda: _unread.update({ticket: value}))
    pickler.kept.append(value)
    return Call(_borrow, ticket, share)


def _take(ticket: Ticket) -> object:
    value = _lent[ticket]
    _unread.pop(ticket, None)
    return value


class Borrow(Request[Call]):
    """Asks for a lent object.

    The request goes from parent to parent until it reaches the lender.
    """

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
