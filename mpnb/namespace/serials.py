"""Numbers the notebook's bindings: a name gets a new serial number when it is found rebound.

Nothing hooks assignment. `serial` compares the name's value, by identity, with the one that it saw
last, so it costs the same for any value and does not see a change in place. The numbers come from
one counter, and so also serve as a clock.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import scripts
from mpnb.namespace.scripts import variables

UNBOUND = 0
MISSING: object = object()
_LIGHT = frozenset({int, float, bool, complex, type(None)})  # Not worth releasing.

Witness = Callable[[], Any]

_clock = itertools.count(1)
_stamps: dict[str, tuple[Witness, int]] = {}  # By name: the value last seen, and its number.
_strongly_held: set[str] = set()  # Names whose stamps keep a value alive, until `release`.


def witness(value: object) -> Witness:
    """Return a callable that gives the value back: a weak reference, if its type allows one.

    An id would not do to recognise the object later, as ids are used again.
    """
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    return itertools.repeat(value).__next__


def is_witnessed(seen: Witness, value: object) -> bool:
    """Whether a witness is of this very value. A dead weak reference does not match None."""
    return seen() is value and (value is not None or type(seen) is not weakref.ref)


def serial(name: str) -> int:
    """Return the serial number of a name's present binding, or `UNBOUND`."""
    value = variables.get(name, MISSING)
    if value is MISSING:
        return UNBOUND
    stamp = _stamps.get(name)
    if stamp is None or not is_witnessed(stamp[0], value):
        stamp = _stamps[name] = witness(value), next(_clock)
        if type(stamp[0]) is not weakref.ref and type(value) not in _LIGHT:
            _strongly_held.add(name)
    return stamp[1]


def user_names() -> list[str]:
    """Return the user's own variables, without the shell's or its input and output history."""
    return [name for name in list(host.main_namespace) if is_user_name(name)]


def is_user_name(name: str) -> bool:
    value = variables.get(name, MISSING)
    if value is MISSING or host.hidden.get(name, MISSING) is value:
        return False
    if name[:1] != "_":
        return True
    is_history = name.lstrip("_i0123456789") == ""
    return name == "__file__" or not (is_history or scripts.is_special(name))


def stamp_all() -> dict[str, int]:
    """Give every global its serial number now, and return them by name."""
    scripts.discover()
    return {name: serial(name) for name in variables.copy()}


def now() -> int:
    """Return a number that is above every serial number so far, and below every later one."""
    return next(_clock)


def release(*, everything: bool = False) -> None:
    """Let go of values that their names no longer hold, so that they can be freed."""
    for name in list(_strongly_held):
        stamp = _stamps.get(name)
        if everything or stamp is None or stamp[0]() is not variables.get(name, MISSING):
            _strongly_held.discard(name)
            _stamps.pop(name, None)
