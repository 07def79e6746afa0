"""Warning filters."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mpnb.namespace import identity
from mpnb.state.settings import Setting, Table, last_applied, when_imported

_NAME = "warning filters"
_awaited: set[str] = set()


def _read(module: ModuleType) -> list[Any]:
    # By name, so that a filter does not make the worker import a library that it would not have.
    return [
        (action, text, (c.__module__, c.__qualname__) if identity.is_importable(c) else c, *rest)
        for action, text, c, *rest in module.filters
    ]


def _resolved(filters: list[Any]) -> list[Any]:
    found = []
    for action, text, category, *rest in filters:
        if isinstance(category, tuple):
            namespace = getattr(sys.modules.get(category[0]), "__dict__", {})
            category = identity.look_up(namespace, category[1])
        if category:
            found.append((action, text, category, *rest))
    return found


def _apply(module: ModuleType, filters: list[Any]) -> None:
    wanted, own = _resolved(filters), []
    if (before := last_applied(_NAME)) is not None:  # What the worker has added stays in front.
        known = wanted + _resolved(before)
        own = [entry for entry in module.filters if entry not in known]
    module.resetwarnings()
    module.filters[:] = own + wanted
    for name in {c[0] for _, _, c, *_ in filters if isinstance(c, tuple)} - _awaited:
        if name not in sys.modules:  # To subtract the two would copy every page of the table.
            _awaited.add(name)
            when_imported(name, lambda _: _apply(module, last_applied(_NAME)))


SETTINGS: Table = {_NAME: Setting("warnings", _read, _apply)}
