"""Notices workers that draw from copies of one random generator, and so get the same numbers.

A worker notes the state of the generators that its work holds before that work first runs. Once one
has moved on, it tells its parent where it began. Two workers that began at the same state have
drawn the same numbers.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from mpnb.base import journal
from mpnb.base.host import Origin, host
from mpnb.channel import messaging
from mpnb.namespace import bytecode, identity, scripts
from mpnb.namespace.scripts import variables
from mpnb.serialize import reducers
from mpnb.serialize.inspection import survey
from mpnb.serialize.paths import ATOMS

if TYPE_CHECKING:
    from mpnb.channel.messaging import WorkerRecord


_GENERATORS = {
    ("random", "Random"), ("numpy.random.mtrand", "RandomState"),
    ("numpy.random._generator", "Generator"), ("torch", "Generator"), ("torch._C", "Generator"),
}  # fmt: skip
_MOST_OBJECTS, _MOST_ITEMS = 500, 32  # That are searched in all, and in one container.
_MOST_BLOCKS = 256  # Of a Mersenne Twister's 624 words, that are drawn to follow it.

# In a worker: the paths of generators that are not followed again, since that takes milliseconds.
_seeded_by_the_work: set[str] = set()


def globals_read_by(value: object) -> dict[str, object]:
    """Return the notebook's variables that a value's code reads, itself or through helpers."""
    found: dict[str, Any] = {}
    waiting = sorted(survey(value).reads.names)
    for name in waiting:
        if name not in found and name in variables:
            found[name] = variables[name]
            if type(found[name]) is FunctionType:
                waiting += sorted(bytecode.reads_of_function(found[name]).names)
    return {scripts.bare(name): value for name, value in found.items()}


def _parts_of(path: str, value: Any) -> Iterable[tuple[str, object]]:
    kind = type(value)
    if kind is list or kind is tuple:
        return [(f"{path}[{n}]", item) for n, item in enumerate(value[:_MOST_ITEMS])]
    if kind is dict:
        items = itertools.islice(value.items(), _MOST_ITEMS)
        return [(f"{path}[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    is_code = identity.is_definition(value) or kind.__name__ == "module"
    if is_code or not kind.__dictoffset__ or reducers.is_opaque(kind):
        return ()
    attributes = object.__getattribute__(value, "__dict__")
    return [(f"{path}.{name}", item) for name, item in attributes.items()]


def _generators_in(roots: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the generators that these values hold, nearest first, each with its path."""
    waiting, seen = list(roots.items()), set[int]()
    for path, value in itertools.islice(waiting, _MOST_OBJECTS):
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (type(value).__module__, type(value).__name__) in _GENERATORS:
            yield path, value
        else:
            waiting += [part for part in _parts_of(path, value) if type(part[1]) not in ATOMS]


def _state_of(generator: Any) -> tuple[object, object]:
    """Return a generator's state in two parts: one that seldom changes, and its position."""
    if hasattr(generator, "getstate"):
        words = generator.getstate()[1]
        return words[:-1], words[-1]
    if hasattr(generator, "initial_seed"):
        return generator.initial_seed(), bytes(generator.get_state().tolist())
    is_legacy = hasattr(generator, "get_state")
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    if state["bit_generator"] == "MT19937":
        return state["state"]["key"].tobytes(), state["state"]["pos"]
    parts = state["state"]  # PCG's stream is its `inc`, and Philox's its `key`.
    return repr(parts.get("inc", parts.get("key", parts))), repr(state)


def _has_moved_on(start: object, generator: object) -> bool:
    """Whether it has been drawn from since it was as `start` is, and not seeded afresh.

    `start` is a copy, which is used up.
    """
    stream, _ = _state_of(generator)
    for _ in range(_MOST_BLOCKS):
        if _state_of(start)[0] == stream:
            return True
        if hasattr(start, "getrandbits"):
            start.getrandbits(32 * 624)
        elif hasattr(start, "bytes") and type(stream) is bytes:
            start.bytes(4 * 624)
        else:
            break
    return False


class Draws:
    """In a worker: the generators that its work holds, as they were before that work."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._unused = [
            (path, generator, _state_of(generator), copy.deepcopy(generator))
            for path, generator in _generators_in(roots)
            if path not in _seeded_by_the_work
        ]

    def report(self) -> None:
        """Tell the parent of each generator that has been drawn from, once."""
        for entry in self._unused.copy():
            path, generator, state, start = entry
            if _state_of(generator) != state:
                self._unused = [other for other in self._unused if other is not entry]
                if not _has_moved_on(start, generator):
                    _seeded_by_the_work.add(path)
                elif parent := messaging.parent():
                    digest = hashlib.blake2b(repr(state).encode(), digest_size=16).digest()
                    parent.deliver(DrewFrom(path, digest))


# In the parent, for each cell: the first worker that drew from each state, with its group.
_first: weakref.WeakKeyDictionary[Origin, dict[object, tuple[int, str]]] = (
    weakref.WeakKeyDictionary()
)


class DrewFrom(messaging.WorkerRequest[None]):
    """Says that a worker has drawn from a generator, which began at the state with this digest."""

    path: str
    start: bytes

    def answer_for(self, worker: WorkerRecord) -> None:
        # Each epoch of a loader has its own group of workers. Two pools are two experiments.
        is_loader = worker.kind == "loader"
        key = self.start, worker.subject if is_loader else worker.title
        seen = _first.setdefault(worker.origin or host.origin, {})
        first, group = seen.setdefault(key, (worker.id, worker.title))
        if first == worker.id:
            return
        who = "Several workers" if group == worker.title else "Several epochs"
        text = f"{who} draw the same random numbers, each from its own copy of `{self.path}`."
        fix = (
            "seed it in the loader's worker_init_fn, from torch.utils.data.get_worker_info().seed"
            if is_loader
            else "give each task a seed, and make its generator there: default_rng(seed)"
        )
        about = self.path, worker.subject if is_loader else None
        journal.finding("repeated_random_numbers", text, fix, about=about, origin=worker.origin)
