"""Tells whether code is the user's own, or installed."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType, ModuleType

from mpnb.namespace import identity
from mpnb.system.installation import installed_folders


def file_of(module: object) -> str | None:
    is_module = issubclass(type(module), ModuleType)
    file = identity.module_dict(module).get("__file__") if is_module else None
    return file if isinstance(file, str) else None


def is_users(name: str) -> bool:
    """Whether a module is the user's own file, as opposed to something installed."""
    return is_users_file(name, file_of(sys.modules.get(name)))


def is_users_code(value: object) -> bool:
    """Whether a function or a class comes from a cell or from the user's own file."""
    module = getattr(value, "__module__", None) or ""
    return module == "__main__" or (bool(module) and is_users(module))


def is_users_frame(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == "__main__" or (type(module) is str and is_users(module))


@functools.cache
def is_users_file(name: str, file: str | None) -> bool:
    """Whether the module with this name and file is the user's own."""
    if file is None or name.partition(".")[0] in ("mpnb", "__main__", "__mp_main__"):
        return False
    if "site-packages" in file or "dist-packages" in file:  # Even another environment's.
        return False
    return not os.path.normcase(file).startswith(installed_folders())
