"""Has PyYAML, which goes by an object's exact type, write a worker's ordered set as a set."""

from __future__ import annotations

from typing import Any

from mpnb.base.patching import patcher
from mpnb.serialize.sets import SETS


def _add_sets(module: Any) -> None:
    for representer in module.SafeRepresenter, module.Representer:
        table = representer.yaml_representers
        for kind in (kind for kind, base in SETS.items() if base is set and kind is not set):
            patcher.set_item("PyYAML's representers", table, kind, table[set])


def patch() -> None:
    patcher.when_imported("yaml.representer", "the writing of sets as YAML", _add_sets)
