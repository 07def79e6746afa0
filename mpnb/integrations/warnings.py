"""Copies the warning filters to workers.

A filter's category is sent by name where it can be, so that it does not make the worker import a
library. The filter takes effect once the worker has imported that library for itself.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.state.settings import Setting, Table, last_applied, when_imported

_NAME = "warning filters"
_awaited: set[str] = set()  # The modules whose import has been set to apply the filters again.


def _read(module: ModuleType) -> list[Any]:
    filters = []
    for action, text, category, *rest in module.filters:
        if identity.is_importable(category):
            category = category.__module__, category.__qualname__
        filters.append((action, text, category, *rest))
    return filters


def _resolved(filters: list[Any]) -> list[Any]:
    """Turn the names of categories into classes, and leave out those that are not imported yet."""
    found = []
    for action, text, category, *rest in filters:
        if isinstance(category, tuple):
            namespace = getattr(sys.modules.get(category[0]), "__dict__", {})
            category = identity.look_up(namespace, category[1])
        if category:
            found.append((action, text, category, *rest))
    return found


def _apply(module: ModuleType, filters: list[Any]) -> None:
    wanted = _resolved(filters)
    own = []
    if (before := last_applied(_NAME)) is not None:  # What the worker has added stays in front.
        known = wanted + _resolved(before)
        own = [entry for entry in module.filters if entry not in known]
    module.resetwarnings()
    module.filters[:] = own + wanted
    modules = {category[0] for _, _, category, *_ in filters if isinstance(category, tuple)}
    for name in modules - _awaited:
        # To subtract `sys.modules` as well would make a forked child copy every page of it.
        if name not in sys.modules:
            _awaited.add(name)
            when_imported(name, lambda _: _apply(module, last_applied(_NAME)))


SETTINGS: Table = {_NAME: Setting("warnings", _read, _apply)}
