"""Prints a crash or a timeout in its cell, if no one has received it as an exception."""

from __future__ import annotations

import atexit
import contextlib

from mpnb.base import journal, threads
from mpnb.base.host import Origin

_PATIENCE = 1.0  # Seconds to wait for someone who is about to ask for the result.
_errors: list[tuple[BaseException, Origin]] = []  # Errors still in that wait. `_tell` removes each.


def expect_to_be_raised(error: BaseException, origin: Origin) -> None:
    """Print this error in that cell shortly, unless it has been raised by then."""
    entry = error, origin
    _errors.append(entry)
    threads.start_later(_PATIENCE, "unheard", lambda: _tell(entry))


def _tell(entry: tuple[BaseException, Origin]) -> None:
    error, origin = entry
    with contextlib.suppress(ValueError):  # Another thread has dealt with it.
        _errors.remove(entry)
        if error.__traceback__ is None:  # It has never been raised.
            journal.say(f"{type(error).__name__}: {error}", origin)


def tell_all() -> None:
    """Print the waiting errors now, as a cell or a script ends."""
    for entry in _errors.copy():
        _tell(entry)


atexit.register(tell_all)
