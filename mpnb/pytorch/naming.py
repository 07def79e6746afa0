"""Finds what the user calls a loader (in the kernel) and a sample (on either side)."""

from __future__ import annotations

import contextlib
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch.utils.data import Subset

from mpnb.base.host import host
from mpnb.namespace import ownership, serials
from mpnb.workers.inputs import value_text

_SMALL = 32  # Larger containers are not looked into.


def _names(loader: object, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield expressions for the loader: variables, then items and attributes of variables.

    The longest variable comes first, as `for loader in train_loader, val_loader` gives each loader
    two.
    """
    named = [(n, v) for n, v in list(variables.items()) if type(n) is str and n[:1] != "_"]
    yield from sorted((name for name, value in named if value is loader), key=len, reverse=True)
    for name, value in named:
        kind = type(value)
        if kind in (list, tuple, dict) and len(value) <= _SMALL:
            pairs = list(value.items() if kind is dict else enumerate(value))
            yield from (f"{name}[{value_text(key)}]" for key, part in pairs if part is loader)
        elif kind.__module__ == "__main__":
            with contextlib.suppress(AttributeError):
                own = list(object.__getattribute__(value, "__dict__").items())
                yield from (f"{name}.{key}" for key, part in own if part is loader)


def _local_name(loader: object, frame: FrameType) -> str | None:
    """Find the loader among a frame's variables, if they can be read without side effects.

    Before 3.13, `f_locals` is the dict that `locals()` gives, and it keeps the values alive. So it
    is cleared afterwards, and a frame that may be using it is passed over.
    """
    if not {"locals", "vars", "exec"}.isdisjoint(frame.f_code.co_names) or sys.gettrace():
        return None
    variables = frame.f_locals
    name = next(_names(loader, variables), None)
    if type(variables) is dict:
        variables.clear()
    return name


def variable_of(loader: object) -> str | None:
    """Return the notebook's name for a loader, or else that in the user's outermost function."""
    names = _names(loader, host.main_namespace)
    users_names = (name for name in names if not name.isidentifier() or serials.is_user_name(name))
    if name := next(users_names, None):
        return name
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_function = frame.f_code.co_flags & inspect.CO_NEWLOCALS
        if is_function and (module == "__main__" or ownership.is_users(module)):
            name = _local_name(loader, frame) or name
    return name


def key_text(key: object) -> str:
    return str(key) if type(key) is int else value_text(key)


def behind_subsets(dataset: object, key: object) -> tuple[object, object]:
    """Return the dataset that is behind any `Subset`, and the key or keys in that dataset."""
    with contextlib.suppress(LookupError, TypeError):
        while isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
            indices = dataset.indices
            if isinstance(key, list):
                key = [operator.index(indices[one]) for one in key]
            else:
                key = operator.index(indices[key])
            dataset = dataset.dataset
    return dataset, key


def sample_text(dataset: object, key: object) -> str:
    """Name a sample: `sample 3`, or behind a `Subset`, `sample 3 (78 in Scans)`."""
    own, own_key = behind_subsets(dataset, key)
    text = f"{'samples' if isinstance(key, list) else 'sample'} {key_text(key)}"
    return text if own is dataset else f"{text} ({key_text(own_key)} in {type(own).__name__})"
