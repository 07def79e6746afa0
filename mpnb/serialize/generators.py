"""Pickle a generator that has not started, by calling its function again in the receiver."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable
from pickle import PicklingError
from types import FunctionType
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction


def reduce_generator(pickler: BasePickler, generator: Any) -> Reduction:
    if not pickler.is_state:  # As an argument, a result or an item, it fails under fork too.
        return NOT_IMPLEMENTED
    if (state := inspect.getgeneratorstate(generator)) == inspect.GEN_CLOSED:
        return _finished, ()
    if state != inspect.GEN_CREATED:
        raise PicklingError("it has already started, and a running generator cannot be copied")
    # No attribute gives the function, whose closure we need. It comes before the arguments.
    function = next((p for p in gc.get_referents(generator) if type(p) is FunctionType), None)
    code = generator.gi_code
    if function is None or function.__code__ is not code:
        raise PicklingError("its function has been changed since it was called")
    values = generator.gi_frame.f_locals
    # The names are in this order: positional, keyword-only, `*args`, `**kwargs`.
    names = iter(code.co_varnames)
    args = [values[next(names)] for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    kwargs = {name: values[name] for name in keywords}
    if code.co_flags & inspect.CO_VARARGS:
        args += values[next(names)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        kwargs |= values[next(names)]
    return _call, (function, args, kwargs, generator.__name__, generator.__qualname__)


def _call(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], *names: str
) -> object:
    generator = function(*args, **kwargs)
    generator.__name__, generator.__qualname__ = names
    return generator


def _finished() -> object:
    generator = (item for item in "")
    generator.close()
    return generator
