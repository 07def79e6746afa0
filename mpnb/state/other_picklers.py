"""In a worker: supports code that a library pickles itself, with dill or cloudpickle.

Their bytes may be meant for a file, so they never mention mpnb. What they lack is supplied where
they are loaded, by the hooks in `mpnb.integrations`. Only `dills_main` runs in the kernel.
"""

from __future__ import annotations

import sys
from typing import Any

from mpnb.namespace import scripts, serials
from mpnb.namespace.identity import native_method
from mpnb.serialize import definitions
from mpnb.serialize.classes import MADE_WITH_THE_CLASS

# Each attribute that `overlay` has replaced, with its old value. `after_task` empties it.
_overlaid: list[tuple[type, str, object]] = []


def overlay(cls: type, attributes: dict[str, object]) -> None:
    """Give the worker's class the attributes of a pickled copy of it, until the task ends.

    The copy's methods share their globals with the other functions in the same pickle.
    """
    for name, value in attributes.items():
        old = vars(cls).get(name, serials.MISSING)
        is_layout = getattr(old, "__objclass__", None) is cls or name == "_fields_"
        if name not in MADE_WITH_THE_CLASS and not is_layout:
            if not any(c is cls and n == name for c, n, _ in _overlaid):
                _overlaid.append((cls, name, old))
            native_method(type(cls), "__setattr__")(cls, name, value)


def after_task() -> None:
    """Put back the attributes that `overlay` replaced."""
    while _overlaid:
        cls, name, old = _overlaid.pop()
        if old is not serials.MISSING:
            native_method(type(cls), "__setattr__")(cls, name, old)
        elif name in vars(cls):
            native_method(type(cls), "__delattr__")(cls, name)


def dills_main() -> scripts.Heading | tuple[()] | None:
    """Say which module dill takes for `__main__`, so that a new worker's dill can do likewise.

    dill keeps the `__main__` of its import, which may be a script's. The result is that script's
    heading, or `()` for the notebook, or None if dill has not been imported.
    """
    if (main := getattr(sys.modules.get("dill._dill"), "_main_module", None)) is None:
        return None
    script = scripts.of_module(main)
    return script.heading if script else ()


def set_dills_main(heading: scripts.Heading | tuple[()], dill: Any) -> None:
    dill._main_module = scripts.module_for(*heading) if heading else definitions.notebook_module()
