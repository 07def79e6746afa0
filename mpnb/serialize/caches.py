"""The entries of an `lru_cache`, which a forked worker would inherit."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple


class Entry(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@functools.cache
def _keyword_mark() -> object:
    """The object that parts a key's positional arguments from its keywords."""
    probe: Any = functools.cache(dict)
    probe(a=1)
    [(key, _)] = _pairs(probe)
    return key[0]


def _pairs(cache: Any) -> list[tuple[Any, Any]]:
    """Keys and results. The collector is shown each link of a bounded cache, oldest first."""
    parts, info = gc.get_referents(cache), cache.cache_info()
    if info.maxsize is None:
        table = next(part for part in parts if type(part) is dict and part is not vars(cache))
        return list(table.items())
    links = parts[1 : 1 + 3 * info.currsize]  # After its own type: a key, a result, a link's type.
    if not all(getattr(kind, "__name__", "") == "_lru_list_elem" for kind in links[2::3]):
        raise RuntimeError("this version of Python hides the entries of a cache")
    return list(zip(links[::3], links[1::3], strict=True))


def _entry(key: Any, result: object, *, is_typed: bool) -> Entry:
    if type(key) is not tuple:
        return Entry((key,), {}, result)
    mark = next((n for n, part in enumerate(key) if part is _keyword_mark()), None)
    if mark is None:
        return Entry(key[: len(key) // 2] if is_typed else key, {}, result)
    args, rest = key[:mark], key[mark + 1 :]
    if is_typed:  # The type of each argument comes last.
        rest = rest[: 2 * (len(rest) - len(args)) // 3]
    return Entry(args, dict(zip(rest[::2], rest[1::2], strict=True)), result)


def entries_of(cache: Any) -> list[Entry]:
    """A cache of a built-in function has none, since it cannot be filled without calling that."""
    if not cache.cache_info().currsize or type(vars(cache).get("__wrapped__")) is not FunctionType:
        return []
    is_typed = cache.cache_parameters()["typed"]
    return [_entry(key, result, is_typed=is_typed) for key, result in _pairs(cache)]


def _return_result(*_args: object, _cached_result_: object, **_kwargs: object) -> object:
    return _cached_result_


@contextlib.contextmanager
def _stubbed(function: FunctionType) -> Iterator[dict[str, object]]:
    """Meanwhile the function returns the `_cached_result_` of the dict that this gives."""
    code, defaults, box = function.__code__, function.__kwdefaults__, dict[str, object]()
    with warnings.catch_warnings(action="ignore"):  # It may be a generator, which the stub is not.
        function.__code__ = _return_result.__code__.replace(co_freevars=code.co_freevars)
        function.__kwdefaults__ = box
        try:
            yield box
        finally:
            function.__code__, function.__kwdefaults__ = code, defaults


def fill(cache: Any, entries: list[Entry]) -> None:
    """Replace its entries. A cache takes one only from a call, so the function is stubbed."""
    cache.cache_clear()
    if entries:
        with _stubbed(cache.__wrapped__) as box:
            for args, kwargs, box["_cached_result_"] in entries:
                cache(*args, **kwargs)
