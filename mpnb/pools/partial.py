"""What a `map` had finished when it failed."""

from __future__ import annotations

from typing import Any


def partial_results() -> dict[int, Any]:
    return {}
