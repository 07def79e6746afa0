"""Keeps the parts of pickle that notebooks and libraries are known to replace or to add to.

It is imported with mpnb's patches, since the picklers that build on it may be imported much later.
"""

from __future__ import annotations

import pickle
from _pickle import Pickler, Unpickler
from multiprocessing.reduction import ForkingPickler
from typing import Any

__all__ = ["FORKING_REDUCERS", "PYTHON_SAVERS", "Pickler", "Unpickler"]

FORKING_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
PYTHON_SAVERS: dict[type, Any] = dict(pickle._Pickler.dispatch)  # dill's import adds its own.
