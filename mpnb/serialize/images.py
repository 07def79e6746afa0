"""Pickle Pillow's images that were opened from files.

Their own pickling keeps the pixels of one frame, and little else.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction

if TYPE_CHECKING:
    from mpnb.serialize.base_pickler import BasePickler

_PIXEL_ATTRIBUTES = "_im", "im", "map", "pyaccess"


def reduce_image_file(pickler: BasePickler, image: object) -> Reduction:
    """Reduce a global image with all its attributes.

    An image that has not been read yet stays so, and the worker reads it from its own open file.
    """
    if not pickler.is_state or pickler.follows_pickle:
        return NOT_IMPLEMENTED
    is_read = any(vars(image).get(name) is not None for name in _PIXEL_ATTRIBUTES)
    pixels = importlib.import_module("PIL.Image").Image.__getstate__(image) if is_read else None
    attributes = {k: v for k, v in vars(image).items() if not (is_read and k in _PIXEL_ATTRIBUTES)}
    if not pickler.can_cross(attributes, image):
        return NOT_IMPLEMENTED
    return object.__new__, (type(image),), (pixels, attributes), None, None, _fill


def _fill(image: Any, state: tuple[object, dict[str, object]]) -> None:
    pixels, attributes = state
    if pixels:
        image.tile = []
        importlib.import_module("PIL.Image").Image.__setstate__(image, pixels)
    vars(image).update(attributes)
