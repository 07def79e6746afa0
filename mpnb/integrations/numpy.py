"""Copies NumPy's settings and tracks its memory maps. `mpnb.serialize` pickles its arrays."""

from __future__ import annotations

import sys
from types import ModuleType

from mpnb.base.patching import patcher
from mpnb.serialize import memory
from mpnb.state.settings import Entries, Table, accessors, attribute, keywords


def _put_print_option(numpy: ModuleType, name: str, value: object) -> None:
    numpy.set_printoptions(**numpy.get_printoptions() | {name: value})


SETTINGS: Table = {
    "NumPy error handling": keywords("numpy", "geterr", "seterr"),
    "NumPy error callback": accessors("numpy", "geterrcall", "seterrcall"),
    "NumPy buffer size": accessors("numpy", "getbufsize", "setbufsize"),
    "NumPy printing": Entries("numpy", lambda m: m.get_printoptions(), _put_print_option),
    "NumPy masked text": accessors(
        "numpy.ma", "masked_print_option.display", "masked_print_option.set_display"
    ),
    "NumPy masked display": accessors(
        "numpy.ma", "masked_print_option.enabled", "masked_print_option.enable"
    ),
    "NumPy polynomial style": attribute("numpy.polynomial", "_polybase.ABCPolyBase._use_unicode"),
}


def patch() -> None:
    patcher.wrap("numpy", "memmap.__new__", memory.note_memmap)
    if memmap := getattr(sys.modules["numpy"], "memmap", None):  # It was imported before mpnb.
        memory.track_mappings_of(memmap)
