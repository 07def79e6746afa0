"""All that is specific to one library other than torch and NumPy. `patches` puts it in place."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import pickle
import sys
from typing import Any

from mpnb.base.patching import Patcher
from mpnb.namespace import identity
from mpnb.serialize import reducers
from mpnb.state.payloads import pack_queue_item
from mpnb.workers.bootstrap import this_worker

# fastai

_using_default: set[int] = set()


def _workers_asked(stock: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return inspect.signature(stock).bind_partial(*args).arguments["num_workers"]
    except (KeyError, TypeError):
        return kwargs.get("num_workers")


def keep_fastai_workers(stock: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """fastai sets `num_workers` to 0 in Windows notebooks and on macOS."""
    stock(loader, *args, **kwargs)
    asked = _workers_asked(stock, loader, *args, **kwargs)
    if asked and id(loader) not in _using_default and "fake_l" in vars(loader):
        loader.fake_l.num_workers = asked


def note_fastai_default(stock: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Its default is a worker for each core, which no one on those systems has asked for."""
    if _workers_asked(stock, loader, *args, **kwargs) is None:
        _using_default.add(id(loader))
    try:
        stock(loader, *args, **kwargs)
    finally:
        _using_default.discard(id(loader))


def spawn_on_macos(patcher: Patcher, module: Any) -> None:
    """Importing fastai there forces fork, which macOS's own libraries do not survive."""
    owner: Any = getattr(module, "_FakeLoader", None)
    if not isinstance(stock := getattr(owner, "multiprocessing_context", None), property):
        return

    def context(loader: Any) -> Any:
        chosen = stock.__get__(loader)
        on_macos = getattr(module, "sys", sys).platform == "darwin"
        return multiprocessing.get_context("spawn") if chosen and on_macos else chosen

    owner.multiprocessing_context = property(context)
    patcher.on_undo(lambda: setattr(owner, "multiprocessing_context", stock))


# accelerate


def join_ranks_on_the_cpu(stock: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    """With no GPU, ranks that were not told `cpu=True` would each train alone, and not say so."""
    if this_worker.kind == "rank" and os.environ.get("WORLD_SIZE", "1") != "1":
        has_device = sys.modules["torch"].accelerator.is_available() or "torch_xla" in sys.modules
        if not has_device:
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    stock(state, *args, **kwargs)


# joblib


def pickle_definitions(stock: Any, pickler: Any, *args: Any, **kwargs: Any) -> None:
    """Its pool's queues use plain pickle, to which this adds the notebook's code."""
    stock(pickler, *args, **kwargs)
    pickler.reducer_override = _reduce_definition


def _reduce_definition(value: Any) -> Any:
    if not identity.is_definition(value) or identity.is_importable(value):
        return NotImplemented
    return pickle.loads, (pack_queue_item(value),)


# stable-baselines3 and gymnasium


def extend_tables() -> None:
    # They hide an environment's factory in cloudpickle's bytes, with a private copy of its globals.
    for module in "gymnasium.vector.utils.misc", "stable_baselines3.common.vec_env.base_vec_env":
        reducers.extend({f"{module}.CloudpickleWrapper": reducers.whole_dictionary})
