"""Copies the error handlers and codecs that the user has registered to workers.

`codecs` cannot list them, so the interpreter's registries are found through the garbage collector.
"""

from __future__ import annotations

import codecs
import encodings
import functools
import gc
from types import ModuleType
from typing import Any

from mpnb.base.host import host
from mpnb.namespace.ownership import is_users_code
from mpnb.state.settings import Setting, Table, last_applied

_HANDLERS, _CODECS = "codec error handlers", "codec search functions"


@functools.cache
def _registries() -> tuple[dict[str, object] | None, list[object] | None]:
    """Find the interpreter's dict of error handlers and its list of search functions.

    Each is known by the built-in items that it begins with. Either is None if `gc.freeze` hides it.
    """
    strict, search = codecs.strict_errors, encodings.search_function
    holders = gc.get_referrers(strict, search)
    handlers = (h for h in holders if type(h) is dict and "surrogatepass" in h)
    searches = (h for h in holders if type(h) is list and h[0] is search)
    return next(handlers, None), next(searches, None)


def _is_added(name: str, handler: object) -> bool:
    """Whether the user registered this handler, or put a built-in one under another name."""
    if module := getattr(handler, "__module__", None):
        return module == "functools" or is_users_code(handler)
    return getattr(handler, "__name__", "") not in (name, f"{name}_errors")


def _picklable(handler: Any) -> str:
    """Return a built-in handler's name, since it cannot be pickled, and any other as it is."""
    name = getattr(handler, "__name__", "")
    return name if getattr(codecs, name, None) is handler else handler


def _read_handlers(_: ModuleType) -> dict[str, object]:
    if (handlers := _registries()[0]) is None:
        return last_applied(_HANDLERS) or {}
    return {n: _picklable(h) for n, h in list(handlers.items()) if _is_added(n, h)}


def _apply_handlers(module: ModuleType, handlers: dict[str, object]) -> None:
    """Register the handlers, and restore each built-in one that is no longer replaced."""
    earlier = last_applied(_HANDLERS) or ()
    built_in = {name: f"{name}_errors" for name in earlier if hasattr(module, f"{name}_errors")}
    for name, handler in (built_in | handlers).items():
        module.register_error(name, getattr(module, handler) if type(handler) is str else handler)


def _read_searches(_: ModuleType) -> list[object]:
    if (searches := _registries()[1]) is None:
        return last_applied(_CODECS) or []
    return [*filter(is_users_code, searches)]


def _apply_searches(module: ModuleType, searches: list[object]) -> None:
    """Replace the search functions that were applied before, without registering any twice."""
    for search in [*(last_applied(_CODECS) or ()), *searches]:
        module.unregister(search)
    for search in searches:
        module.register(search)


SETTINGS: Table = {
    _HANDLERS: Setting("codecs", _read_handlers, _apply_handlers),
    _CODECS: Setting("codecs", _read_searches, _apply_searches),
}


def patch() -> None:
    if not host.in_worker:
        _registries()  # The search is quick while the process is small.
