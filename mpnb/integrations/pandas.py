"""Copies pandas' options to workers, and registers the reducer for its Arrow columns.

All options are read, changed or not, since some defaults differ in a kernel.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mpnb.serialize import arrow
from mpnb.state.settings import Entries, Table


def _read(pandas: ModuleType) -> dict[str, Any]:
    config = pandas._config.config
    values = {}
    for name in config._registered_options:  # `get_option` is slow, and warns.
        value = config._global_config
        for part in name.split("."):
            value = value[part]
        values[name] = value
    return values


def _put(pandas: ModuleType, name: str, value: object) -> None:
    config = pandas._config.config
    if name in config._registered_options:
        pandas.set_option(name, value)


SETTINGS: Table = {"pandas options": Entries("pandas", _read, _put)}

REDUCERS = {
    f"{module}.ArrowExtensionArray": arrow.reduce_column
    for module in ("pandas.arrays", "pandas.core.arrays.arrow.array")
}
