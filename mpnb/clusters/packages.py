"""Tells which packages this process's environment has. The kernel and agents both run this."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterable


def missing(names: Iterable[str]) -> set[str]:
    """Return those of these top-level modules that could not be imported. None is imported."""
    importlib.invalidate_caches()
    return {n for n in names if n not in sys.modules and importlib.util.find_spec(n) is None}


def normal_name(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def versions() -> dict[str, str]:
    """Return the version of Python and of each installed distribution.

    They are read from the names of folders, which is a hundred times quicker than their metadata.
    """
    found = {"python": platform.python_version()}
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            for entry in os.listdir(folder or os.curdir):
                if parts := re.fullmatch(r"([^-]+)-([^-]+)\.dist-info", entry):
                    found.setdefault(normal_name(parts[1]), parts[2])
    return found
