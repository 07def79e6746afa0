"""Pickle Python 3.15's `lazy import`, so that one which is still unused stays lazy in a worker."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

from mpnb.serialize.calls import Reduction

if TYPE_CHECKING:
    from mpnb.serialize.base_pickler import BasePickler


def reduce_lazy_import(_pickler: BasePickler, lazy: object) -> Reduction:
    """Reduce a lazy import to the statement that declares it.

    The object has no attributes, so the garbage collector is asked what it holds: either a module's
    name, or another lazy import and an attribute's name.
    """
    root, attribute = lazy, None
    while True:
        parts = gc.get_referents(root)
        name = next(part for part in parts if type(part) is str)
        if not (parents := [part for part in parts if type(part) is type(lazy)]):
            break
        root, attribute = parents[0], name
    if attribute is None:
        return declare, (f"import {name}", name.partition(".")[0])
    is_from = repr(root).endswith("...'>")
    statement = f"from {name} import {attribute}" if is_from else f"import {name}"
    return declare, (f"{statement} as bound", "bound")


def declare(statement: str, variable: str = "") -> object:
    """Run an import statement lazily, and return what it has bound to the variable."""
    namespace: dict[str, object] = {}
    exec(f"lazy {statement}", namespace)
    return namespace.get(variable)
