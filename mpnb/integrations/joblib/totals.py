"""Works out how many items a call has, in the kernel, so that its progress has a total.

joblib knows that only of a list, and most calls are given a generator.
"""

from __future__ import annotations

import dis
import functools
import operator
from types import CodeType, GeneratorType
from typing import Any

# The iterators of these containers give exact length hints.
_CONTAINERS: list[Any] = [[], (), range(0), set(), {}, {}.values(), {}.items()]
_COUNTED = {type(iter(container)) for container in _CONTAINERS}


@functools.lru_cache(64)
def _yields_once_for_each(code: CodeType) -> bool:
    """Whether the code is a generator expression with one `for` and no `if`."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    has_condition = any("_IF_" in name for name in names)
    return code.co_name == "<genexpr>" and names.count("FOR_ITER") == 1 and not has_condition


def at_first_batch(parallel: Any, size: int) -> int | None:
    """Return the call's number of items, or None, as its first batch of `size` is submitted.

    By then joblib has taken a few more items from the iterator, for the next batches.
    """
    if (total := getattr(parallel, "n_tasks", None)) is not None:
        return int(total)
    items = getattr(parallel, "_original_iterator", None)
    ready = getattr(getattr(parallel, "_ready_batches", None), "queue", None)
    if type(items) is GeneratorType and items.gi_frame and _yields_once_for_each(items.gi_code):
        items = items.gi_frame.f_locals.get(".0")  # The iterator that its `for` runs over.
    if ready is None or type(items) not in _COUNTED:
        return None
    return size + sum(map(len, ready)) + operator.length_hint(items)
