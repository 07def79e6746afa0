"""Notebook definitions that a library's class or registry holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def held(after: int = -1) -> Iterator[tuple[str, Any]]:
    """What cells after that one have registered, each with a step that repeats it in a worker."""
    yield from ()
