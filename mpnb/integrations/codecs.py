"""Error handlers and codecs that the user has registered. `codecs` cannot list them."""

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
def registries() -> tuple[dict[str, object] | None, list[object] | None]:
    """The interpreter's own two, known by what they begin with. `gc.freeze` can hide them."""
    strict, search = codecs.strict_errors, encodings.search_function
    holders = gc.get_referrers(strict, search)
    handlers = (h for h in holders if type(h) is dict and "surrogatepass" in h)
    searches = (h for h in holders if type(h) is list and h[0] is search)
    return next(handlers, None), next(searches, None)


def _is_added(name: str, handler: Any) -> bool:
    if module := getattr(handler, "__module__", None):
        return module == "functools" or is_users_code(handler)
    return getattr(handler, "__name__", "") not in (name, f"{name}_errors")


def _stock_name(handler: Any) -> str:
    """The built-in handlers cannot be pickled."""
    name = getattr(handler, "__name__", "")
    return name if getattr(codecs, name, None) is handler else handler


def _read_handlers(_: Any) -> dict[str, Any]:
    if (handlers := registries()[0]) is None:
        return last_applied(_HANDLERS) or {}
    return {n: _stock_name(h) for n, h in list(handlers.items()) if _is_added(n, h)}


def _apply_handlers(module: ModuleType, handlers: dict[str, Any]) -> None:
    replaced = (name for name in last_applied(_HANDLERS) or () if hasattr(module, f"{name}_errors"))
    for name, handler in ({name: f"{name}_errors" for name in replaced} | handlers).items():
        module.register_error(name, getattr(module, handler) if type(handler) is str else handler)


def _read_searches(_: Any) -> list[Any]:
    if (searches := registries()[1]) is None:
        return last_applied(_CODECS) or []
    return [*filter(is_users_code, searches)]


def _apply_searches(module: ModuleType, searches: list[Any]) -> None:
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
        registries()  # The search is quick while the process is small.
