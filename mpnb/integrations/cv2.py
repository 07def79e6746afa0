"""Copies OpenCV's settings, and those of its algorithms that keep nothing but their parameters."""

from __future__ import annotations

import importlib

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.state.settings import Table, accessors

# The name of each class, and of the function that makes an instance.
_ALGORITHMS = {
    "CLAHE": "createCLAHE",
    **{name: f"{name}_create" for name in ("ORB", "SIFT", "FastFeatureDetector", "GFTTDetector")},
}


def _reduce_algorithm(_pickler: BasePickler, algorithm: object) -> Reduction:
    """Pickle an algorithm as the parameters that have both a getter and a setter."""
    kind = type(algorithm)
    names = [
        name[3:] for name in vars(kind) if name.startswith("set") and f"get{name[3:]}" in vars(kind)
    ]
    if kind.__name__ not in _ALGORITHMS or not names:  # An old version has no getters.
        return NOT_IMPLEMENTED
    return _make_algorithm, (kind.__name__, {n: getattr(algorithm, f"get{n}")() for n in names})


def _make_algorithm(kind: str, parameters: dict[str, object]) -> object:
    algorithm = getattr(importlib.import_module("cv2"), _ALGORITHMS[kind])()
    for name, value in parameters.items():
        getattr(algorithm, f"set{name}")(value)
    return algorithm


REDUCERS = {f"cv2.{name}": _reduce_algorithm for name in _ALGORITHMS}

SETTINGS: Table = {
    "OpenCV threads": accessors("cv2", "getNumThreads", "setNumThreads"),
    "OpenCV optimizations": accessors("cv2", "useOptimized", "setUseOptimized"),
}
