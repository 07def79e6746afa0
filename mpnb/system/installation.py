"""Finds the folders in which this Python keeps what is installed."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """List the standard library's and site's folders, normalised and ending in a separator."""
    folders = [*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib"))]
    folders += [*site.getsitepackages(), site.getusersitepackages(), sys.base_prefix + "/DLLs"]
    # On Windows the prefix itself is listed, and a user's project may lie inside it.
    folders = [f for f in folders if f not in (sys.prefix, sys.exec_prefix)]
    return tuple(os.path.normcase(os.path.abspath(folder)) + os.sep for folder in folders)
