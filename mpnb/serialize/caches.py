"""Read and refill the entries of an `lru_cache`, which a forked worker would inherit."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from mpnb.base.warning_filters import warning_ignored


class Entry(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@functools.cache
def _keyword_mark() -> object:
    """Find the private object that separates a key's positional arguments from its keywords."""
    probe: Any = functools.cache(dict)
    probe(a=1)
    [(key, _)] = _pairs(probe)
    return key[0]


def _pairs(cache: Any) -> list[tuple[Any, Any]]:
    """Return a cache's keys and results.

    No attribute gives them, but the garbage collector is shown the dict of an unbounded cache, and
    each link of a bounded one, oldest first.
    """
    parts, info = gc.get_referents(cache), cache.cache_info()
    if info.maxsize is None:
        table = next(part for part in parts if type(part) is dict and part is not vars(cache))
        return list(table.items())
    links = parts[1 : 1 + 3 * info.currsize]  # After its own type: a key, a result, a link's type.
    if not all(getattr(kind, "__name__", "") == "_lru_list_elem" for kind in links[2::3]):
        raise RuntimeError("this version of Python hides the entries of a cache")
    return list(zip(links[::3], links[1::3], strict=True))


def _entry(key: object, result: object, *, is_typed: bool) -> Entry:
    """Turn a cache's key back into the arguments of the call."""
    if type(key) is not tuple:
        return Entry((key,), {}, result)
    mark = next((n for n, part in enumerate(key) if part is _keyword_mark()), None)
    if mark is None:
        return Entry(key[: len(key) // 2] if is_typed else key, {}, result)
    args, rest = key[:mark], key[mark + 1 :]
    if is_typed:  # The key ends with the type of each argument, after the names and values.
        rest = rest[: 2 * (len(rest) - len(args)) // 3]
    return Entry(args, dict(zip(rest[::2], rest[1::2], strict=True)), result)


def entries_of(cache: Any) -> list[Entry]:
    """List a cache's entries.

    A cache of a built-in function gives none, since it could be filled only by calling that
    function.
    """
    if not cache.cache_info().currsize or type(vars(cache).get("__wrapped__")) is not FunctionType:
        return []
    is_typed = cache.cache_parameters()["typed"]
    return [_entry(key, result, is_typed=is_typed) for key, result in _pairs(cache)]


def _return_result(*_args: object, _cached_result_: object, **_kwargs: object) -> object:
    return _cached_result_


@contextlib.contextmanager
def _stubbed(function: FunctionType) -> Iterator[dict[str, object]]:
    """Make the function, for one block, return the `_cached_result_` of the yielded dict."""
    code, defaults = function.__code__, function.__kwdefaults__
    box: dict[str, object] = {}
    # It may be a generator, which the stub is not.
    with warning_ignored("Assigning a code object of non-matching type"):
        function.__code__ = _return_result.__code__.replace(co_freevars=code.co_freevars)
        function.__kwdefaults__ = box
        try:
            yield box
        finally:
            function.__code__, function.__kwdefaults__ = code, defaults


def fill(cache: Any, entries: list[Entry]) -> None:
    """Replace a cache's entries. A cache takes one only from a call, so its function is stubbed."""
    cache.cache_clear()
    if entries:
        with _stubbed(cache.__wrapped__) as box:
            for args, kwargs, result in entries:
                box["_cached_result_"] = result
                cache(*args, **kwargs)
