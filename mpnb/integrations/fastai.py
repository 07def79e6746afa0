"""Keeps fastai's loader workers on Windows and macOS, where it turns them off or forces fork."""

from __future__ import annotations

import inspect
import multiprocessing
import sys
from types import ModuleType
from typing import Any

from mpnb.base.patching import Stock, patcher

# The ids of the loaders that are being made just now, and were given no `num_workers`.
_using_default: set[int] = set()


def _workers_asked(stock: Stock, *args: object, **kwargs: object) -> object:
    """Return the `num_workers` of a call, given by position or by keyword, or None."""
    try:
        return inspect.signature(stock).bind_partial(*args).arguments["num_workers"]
    except (KeyError, TypeError):
        return kwargs.get("num_workers")


def _keep_workers(stock: Stock, loader: Any, *args: object, **kwargs: object) -> None:
    """Restore the user's `num_workers`, which fastai zeroes in Windows notebooks and on macOS."""
    stock(loader, *args, **kwargs)
    asked = _workers_asked(stock, loader, *args, **kwargs)
    if asked and id(loader) not in _using_default and "fake_l" in vars(loader):
        loader.fake_l.num_workers = asked


def _note_default(stock: Stock, loader: object, *args: object, **kwargs: object) -> None:
    """Mark a loader that is given no `num_workers`, so that fastai's default is not restored.

    The default is a worker for each core, which no one on those systems has asked for.
    """
    if _workers_asked(stock, loader, *args, **kwargs) is None:
        _using_default.add(id(loader))
    try:
        stock(loader, *args, **kwargs)
    finally:
        _using_default.discard(id(loader))


def _spawn_on_macos(module: ModuleType) -> None:
    """Make fastai's loaders spawn their workers on macOS.

    Importing fastai there forces fork, which macOS's own libraries do not survive.
    """
    owner: object = getattr(module, "_FakeLoader", None)
    if not isinstance(stock := getattr(owner, "multiprocessing_context", None), property):
        return

    def context(loader: object) -> object:
        chosen = stock.__get__(loader)
        on_macos = getattr(module, "sys", sys).platform == "darwin"
        return multiprocessing.get_context("spawn") if chosen and on_macos else chosen

    patcher.set(owner, "multiprocessing_context", property(context))


def patch() -> None:
    patcher.wrap("fastai.data.load", "DataLoader.__init__", _keep_workers)
    patcher.wrap("fastai.data.core", "TfmdDL.__init__", _note_default)
    patcher.when_imported("fastai.data.load", "spawn for fastai on macOS", _spawn_on_macos)
