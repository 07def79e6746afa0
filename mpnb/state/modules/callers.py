"""Reads from the stack whose code has asked for the import that is under way."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from mpnb.namespace import ownership
from mpnb.state.modules.exclusions import package_of


def frames() -> Iterator[tuple[FrameType, str]]:
    """Yield the frames that led to this import, innermost first, each with its package."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = package_of(frame.f_globals.get("__name__"))
        if package not in ("importlib", "mpnb", "contextlib"):
            yield frame, package


def importer() -> str:
    """Return the package whose code asked for this import."""
    return next((package for _, package in frames()), "")


def is_users(package: str) -> bool:
    """Whether this is the notebook, or one of the user's packages."""
    return package == "__main__" or ownership.is_users(package)


def is_by_user() -> bool:
    """Whether the code that asked importlib for this import is the user's."""
    hook = sys._getframe(1)
    for frame, _ in traceback.walk_stack(hook):
        if frame.f_globals is hook.f_globals:
            continue
        if package_of(frame.f_globals.get("__name__")) != "importlib":
            return ownership.is_users_frame(frame)
    return False


def is_by_attribute() -> bool:
    """Whether the user's code has only named an attribute, as `from library import Model` does."""
    called_by_user = None
    for frame, package in frames():
        if is_users(package):
            break
        called_by_user = frame
    return called_by_user is not None and called_by_user.f_code.co_name == "__getattr__"


def names_in_use(package: str) -> set[str]:
    """Return the names that are used by this package's functions on the stack."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (f for f in stack if package_of(f.f_globals.get("__name__")) == package)
    return {name for frame in own for name in frame.f_code.co_names}
