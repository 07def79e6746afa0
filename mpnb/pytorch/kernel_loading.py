"""Loads batches in the kernel, as worker 0 of 1, for the fallback and for `%mpnb debug`."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import _DatasetKind, _utils


def _random_state() -> list[object]:
    numpy = sys.modules.get("numpy")
    return [random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()]


def _set_random_state(state: list[Any]) -> None:
    random.setstate(state[0])
    torch.set_rng_state(state[1])
    if state[2]:
        sys.modules["numpy"].random.set_state(state[2])


def _own_copy(dataset: object) -> object:
    """Copy a dataset, as a worker would have its own. One that is not plain is used as it is.

    The copy is shallow, which is enough for a `worker_init_fn` that assigns to its attributes.
    """
    kind = type(dataset)
    has_more = hasattr(kind, "__del__") or getattr(kind, "__slots__", None)
    if has_more or not hasattr(dataset, "__dict__"):
        return dataset
    try:
        copy = object.__new__(kind)
    except TypeError:
        return dataset
    vars(copy).update(vars(dataset))
    return copy


class KernelLoading:
    """Plays one worker of an iterator, with its own dataset and its own random state."""

    def __init__(self, iterator: Any, init: Callable[..., object]) -> None:
        self._dataset = _own_copy(iterator._dataset)
        self._init = init
        self._seed = iterator._base_seed
        self._make_fetcher = functools.partial(
            _DatasetKind.create_fetcher,
            iterator._dataset_kind,
            self._dataset,
            iterator._auto_collation,
            iterator._collate_fn,
            iterator._drop_last,
        )
        self._state: list[object] | None = None  # Its random state, between batches.
        self._fetcher: Any = None

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Swap in the worker's `get_worker_info` and random state, for the length of a block."""
        worker = _utils.worker
        outer_info, outer_state = worker._worker_info, _random_state()
        worker._worker_info = worker.WorkerInfo(
            id=0, num_workers=1, seed=self._seed, dataset=self._dataset
        )
        try:
            if self._state:
                _set_random_state(self._state)
            else:
                self._begin()
            yield
        finally:
            worker._worker_info, self._state = outer_info, _random_state()
            _set_random_state(outer_state)

    def _begin(self) -> None:
        """Seed the generators and call `worker_init_fn`, as torch's worker loop does."""
        random.seed(self._seed)
        torch.default_generator.manual_seed(self._seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(_utils.worker._generate_state(self._seed, 0))
        if self._init is not None:
            self._init(0)

    def new_epoch(self) -> None:
        self._fetcher = None

    def fetch(self, index: object) -> object:
        __tracebackhide__ = True
        with self._as_worker():
            self._fetcher = self._fetcher or self._make_fetcher()
            return self._fetcher.fetch(index)
