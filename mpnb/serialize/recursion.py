"""Keep the C pickler from overflowing the stack, however high the recursion limit has been set.

Python 3.11 counts calls in C against that limit. Later versions guard the stack themselves. To
lower the limit would reach the user's other threads, so the depth is checked as the pickler works.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable
from typing import Any

from mpnb.serialize.stock import Pickler

_SAFE_DEPTH = 3000  # The recursion limit that jedi sets. Up to this, no check is needed.
_CHECK_EVERY = 256  # Objects.


def _depth() -> int:
    """Return the depth of this thread's calls, with those in C.

    Python tells it only in the error with which it refuses too low a limit.
    """
    try:
        sys.setrecursionlimit(1)
    except RecursionError as refusal:
        return int(re.findall(r"depth (\d+)", str(refusal))[0])
    raise AssertionError("a call is under way, so a limit of 1 is too low")


class _DepthCheck:
    """Checks the depth now and then, as a pickler's `persistent_id`, which sees every object."""

    def __init__(self, inner: Callable[[Any], object] | None) -> None:
        self.inner, self.max_depth = inner, 0
        self._is_due = itertools.cycle([False] * _CHECK_EVERY + [True]).__next__

    def __call__(self, value: object) -> object:
        if self._is_due() and _depth() > self.max_depth:
            raise RecursionError("maximum recursion depth exceeded while pickling an object")
        return self.inner(value) if self.inner else None


class RecursivePickler(Pickler):
    """The C pickler, made to raise `RecursionError` on deep data rather than crash."""

    if sys.version_info < (3, 12):

        def dump(self, obj: object) -> None:
            check: Any = getattr(self, "persistent_id", None)
            if type(check) is not _DepthCheck and sys.getrecursionlimit() > _SAFE_DEPTH:
                self.persistent_id = check = _DepthCheck(check)  # type: ignore[method-assign]
            if type(check) is _DepthCheck:
                check.max_depth = _depth() + _SAFE_DEPTH // 2
            Pickler.dump(self, obj)
