"""Works out how many items a call has, in the kernel, so that its progress has a total.

joblib knows that only of a list, and most calls are given a generator. That must not be run early,
so the total is read from what it loops over.
"""

from __future__ import annotations

import dis
import gc
import itertools
import math
import operator
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from mpnb.base import log

if TYPE_CHECKING:
    from types import FrameType


class _Indexed:
    """Python iterates over this by index, with the type of iterator that an array has too."""

    def __getitem__(self, index: int) -> None: ...


# The iterators of these give exact length hints.
_CONTAINERS: list[Any] = [[], (), "", range(0), set(), {}, {}.values(), {}.items(), _Indexed()]
_COUNTED: set[type] = {*(type(iter(each)) for each in _CONTAINERS), reversed, type(reversed([]))}
_SIZED = {"list", "tuple", "range", "str", "set", "frozenset", "dict", "ndarray"}
# These instructions do not change what a simple expression such as `range(n)` gives.
_INERT = "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "GET_ITER"


def _total(iterator: Any, taken: int) -> int | None:
    """Return how many items an iterator gives in all, of which `taken` have been read."""
    kind = type(iterator)
    if kind in _COUNTED:
        left = operator.length_hint(iterator, -1)
        return None if left < 0 else taken + left
    if kind is enumerate or kind is zip or kind is map:
        _, parts, *_ = iterator.__reduce__()
        sources = parts[:1] if kind is enumerate else parts[1:] if kind is map else parts
        totals = [_total(source, taken) for source in sources]
        return None if None in totals else min(filter(None, totals), default=0)
    if kind is itertools.product:  # It has read its inputs into a tuple of tuples.
        pools = next(part for part in gc.get_referents(iterator) if type(part) is tuple)
        return math.prod(map(len, pools))
    if kind is not GeneratorType:
        return None
    if not iterator.gi_frame:
        return taken
    if iterator.gi_code.co_name == "<genexpr>":
        return _total_of_expression(iterator, taken)
    return _total_of_method(iterator.gi_code.co_name, iterator.gi_frame.f_locals)


def _total_of_method(name: str, variables: Any) -> int | None:
    """Return the total of a generator that is tqdm's loop, or a split by scikit-learn."""
    owner = variables.get("self")
    homes = {str(base.__module__).partition(".")[0] for base in type(owner).__mro__}
    if name == "__iter__" and "tqdm" in homes:
        return len(owner.iterable) if hasattr(owner.iterable, "__len__") else owner.total
    if name == "split" and type(owner).__module__.startswith("sklearn."):
        return int(owner.get_n_splits(*map(variables.get, ("X", "y", "groups"))))
    return None


def _total_of_expression(generator: Any, taken: int) -> int | None:
    """Return the total of a generator expression with no `if`, and loops of fixed lengths."""
    code = list(dis.get_instructions(generator.gi_code))
    if any("_IF_" in step.opname for step in code):
        return None
    loops = [n for n, step in enumerate(code) if step.opname == "FOR_ITER"]
    for_each_outer = 1
    for outer, inner in itertools.pairwise(loops):
        if not (length := _length_of(code[outer + 1 : inner], generator.gi_frame)):
            return None
        for_each_outer *= length
    outermost = generator.gi_frame.f_locals.get(".0")  # The iterator of its first `for`.
    total = _total(outermost, math.ceil(taken / for_each_outer))
    return None if total is None else total * for_each_outer


def _length_of(code: list[dis.Instruction], frame: FrameType) -> int | None:
    """Return the length of an inner loop over a name, a constant, or a `range` or `len` of those.

    Any other expression may run the user's code, or depend on the outer loop's variable.
    """
    stack: list[Any] = []
    own = frame.f_code.co_cellvars
    for step in code:
        name = step.opname
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(step.argval)
        elif name == "LOAD_GLOBAL":
            stack.append(frame.f_globals.get(step.argval, frame.f_builtins.get(step.argval)))
        elif name == "LOAD_DEREF" and step.argval not in own:
            stack.append(frame.f_locals[step.argval])
        elif name == "CALL":
            function, *arguments = stack[-step.argval - 1 :]
            are_plain = all(type(each).__name__ in ("int", *_SIZED) for each in arguments)
            if not (are_plain and (function is range or function is len)):
                return None
            stack[-step.argval - 1 :] = [function(*arguments)]
        elif name not in (*_INERT, "STORE_FAST", "STORE_DEREF", "UNPACK_SEQUENCE"):
            return None
    return len(stack[0]) if len(stack) == 1 and type(stack[0]).__name__ in _SIZED else None


def at_first_batch(parallel: Any, size: int) -> int | None:
    """Return the call's number of items, or None, as its first batch of `size` is submitted.

    By then joblib has taken a few more items from the iterator, for the next batches.
    """
    if (total := getattr(parallel, "n_tasks", None)) is not None:
        return int(total)
    ready = getattr(getattr(parallel, "_ready_batches", None), "queue", None)
    if ready is not None:
        with log.ignoring(Exception, doing="counting a joblib call's items"):
            return _total(parallel._original_iterator, size + sum(map(len, ready)))
    return None
