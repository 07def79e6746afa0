"""A crash or a timeout that reaches no one as an exception is told in the cell instead."""

from __future__ import annotations

import atexit
import contextlib

from mpnb.base import journal, threads
from mpnb.base.host import Origin

_PATIENCE = 1.0  # For whoever is about to ask for the result.
_errors: list[tuple[BaseException, Origin]] = []


def expect_to_be_raised(error: BaseException, origin: Origin) -> None:
    entry = error, origin
    _errors.append(entry)
    threads.start_later(_PATIENCE, "unheard", lambda: _tell(entry))


def _tell(entry: tuple[BaseException, Origin]) -> None:
    error, origin = entry
    with contextlib.suppress(ValueError):
        _errors.remove(entry)
        if error.__traceback__ is None:
            journal.say(f"{type(error).__name__}: {error}", origin)


def tell_all() -> None:
    """As a cell or a script ends."""
    for entry in _errors.copy():
        _tell(entry)


atexit.register(tell_all)
