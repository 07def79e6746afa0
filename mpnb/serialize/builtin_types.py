"""Pickle the types of dicts' views, which no module names.

People give these types to `copyreg` or `isinstance`.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from mpnb.serialize.calls import Reduction

_VIEWS = {
    view.__name__: view
    for mapping in (dict[Any, Any](), OrderedDict[Any, Any]())
    for view in map(type, (mapping.keys(), mapping.values(), mapping.items()))
}


def reduce_unnamed(cls: type) -> Reduction:
    return (_view, (cls.__name__,)) if _VIEWS.get(cls.__name__) is cls else NotImplemented


def _view(name: str) -> type:
    return _VIEWS[name]
