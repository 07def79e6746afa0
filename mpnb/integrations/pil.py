"""Registers the reducer that sends Pillow's images with their other frames and their tags."""

from __future__ import annotations

from mpnb.serialize import images

REDUCERS = {"PIL.ImageFile.ImageFile": images.reduce_image_file}
