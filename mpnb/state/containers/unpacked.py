"""In a worker, a template or a spare: unpacks long containers, and keeps them for later workers.

A worker may find a container ready: its template unpacked it before the fork, or an earlier worker
did in the same process. So the reset between two workers leaves this module's variables alone.
"""

from __future__ import annotations

import gc
import marshal
import pickle
from collections.abc import Container
from itertools import chain
from typing import Any, NamedTuple

from mpnb.base import log
from mpnb.base.collector import gc_paused
from mpnb.base.messages import Message
from mpnb.state.containers.contents import Watch
from mpnb.system import Handle, map_memory

Unpacked = tuple[Any, list[list[Any]]]  # The container, and the mutable ones in it, as watched.


class Label(NamedTuple):
    """Names one packed container, and says how to unpack it."""

    token: str
    is_pickle: bool  # Or else its bytes are marshal's.
    footprint: int  # Roughly, in bytes, once it is unpacked.


class Stored(NamedTuple):
    """Bytes in shared memory."""

    file: Handle
    offset: int
    size: int

    def read(self) -> Any:
        return map_memory(self.file, self.size, offset=self.offset, private=True)


class _Kept(NamedTuple):
    label: Label
    unpacked: Unpacked
    watches: list[Watch] | None  # None in a template, where nothing can change it.

    def is_unchanged(self) -> bool:
        return all(map(Watch.is_unchanged, self.watches or ()))


_kept: dict[str, _Kept] = {}  # By token.
_taken: set[str] = set()  # By this worker. Whoever asks for one again must get another copy.
_worth_keeping: Container[str] = ()  # The tokens in the latest manifest.
_is_reusable = False  # Whether this process may run another worker after this one.


def unpack(label: Label, data: object) -> Unpacked:
    with gc_paused():
        unpacked: Unpacked = (pickle if label.is_pickle else marshal).loads(data)
    return unpacked


def take(label: Label, data: object) -> list[object]:
    """Return a container's mutable parts, in the order of their places, and then the container.

    Pickles call this. A copy that was kept serves if it is unchanged, and otherwise `data` is read.
    """
    is_first = label.token not in _taken
    _taken.add(label.token)
    if is_first and (kept := _kept.get(label.token)) and kept.is_unchanged():
        root, groups = kept.unpacked
    else:
        root, groups = unpacked = unpack(label, data)
        if is_first and _is_reusable and label.token in _worth_keeping:
            _kept[label.token] = _Kept(label, unpacked, list(map(Watch, groups)))
    return [*chain.from_iterable(groups), root]


def keep_only(tokens: Container[str]) -> None:
    """Drop the containers that workers here have unpacked, but for those with these tokens.

    What a template unpacked stays: to free it would only make its child copy those pages.
    """
    global _worth_keeping
    _worth_keeping = tokens
    for token, kept in list(_kept.items()):
        if kept.watches is not None and token not in tokens:
            del _kept[token]


def begin_worker(*, reusable: bool) -> None:
    global _is_reusable
    _is_reusable = reusable
    _taken.clear()


def end_worker() -> None:
    """Drop the containers that this worker has changed, since they may hold any of its objects."""
    for token in _taken & _kept.keys():
        if not _kept[token].is_unchanged():
            del _kept[token]


def held_bytes() -> int:
    return sum(kept.label.footprint for kept in _kept.values())


class KeepContainers(Message):
    """Tells a template or a spare to drop all but these, and unpack the new ones. No reply."""

    tokens: frozenset[str]
    new: list[tuple[Label, Stored | bytes]]

    def apply(self) -> None:
        for token in _kept.keys() - self.tokens:
            del _kept[token]
        with gc_paused():
            for label, data in self.new:
                with log.ignoring(MemoryError, OSError, doing="unpacking data ahead of time"):
                    unpacked = unpack(label, data.read() if isinstance(data, Stored) else data)
                    _kept[label.token] = _Kept(label, unpacked, None)
            if self.new:
                gc.freeze()  # A collection in a child would copy the pages that they are on.
