"""Derives seeds for a worker's global generators in the kernel, and applies them in the worker.

A seed is a hash of the kernel's generator's state and a count of workers. The count starts again
when the generator is seeded, so that a seeded cell repeats itself. The state cannot show that, as
it may be just what it was, so each generator is watched. The seeding functions stay as they are:
Numba and pickle know them by identity.
"""

from __future__ import annotations

import _random
import contextlib
import ctypes
import functools
import hashlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock, patcher
from mpnb.serialize.calls import Reduction
from mpnb.state import settings
from mpnb.state.modules import import_hook

if TYPE_CHECKING:
    from torch import Tensor

# For each module: how to read its generator's state as bytes, and how to seed it.
_GENERATORS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, int], object]]] = {
    # `getstate` gives a version, the generator's integers, and a spare value for `gauss`. Only the
    # integers hash alike in every run: the spare may be None, which 3.11 hashes by its address.
    "random": (lambda m: repr(hash(m.getstate()[1])).encode(), lambda m, seed: m.seed(seed)),
    "numpy.random": (
        lambda m: repr(_plain(m.get_state(legacy=False)["state"])).encode(),
        lambda m, seed: m.seed([seed % 2**32, seed >> 32]),
    ),
    "torch": (lambda m: _tensor_bytes(m.get_rng_state()), lambda m, seed: _seed_torch(m, seed)),
}
# How many workers have had a seed from each generator since the notebook last seeded it.
_workers_seeded = dict.fromkeys(_GENERATORS, 0)
_STATE_FUNCTIONS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}


def _apply(name: str, seed: int, module: ModuleType) -> None:
    _, set_seed = _GENERATORS[name]
    set_seed(module, seed)


def adopt(seeds: dict[str, int]) -> None:
    """In a worker: seed each global generator, once its library has been imported."""
    for name, seed in seeds.items():
        settings.when_imported(name, functools.partial(_apply, name, seed))
    import_hook.around_own_import.append(functools.partial(_keeping_states, seeds))


@contextlib.contextmanager
def _keeping_states(seeds: dict[str, int], _module: str) -> Iterator[None]:
    """Put the generators back as they were after an import of the user's own module.

    A module that seeds as it is imported would give every worker the same numbers.
    """
    if import_hook.own_imports_under_way():
        yield
        return
    loaded = [name for name in seeds if name in sys.modules]
    states = {}
    for name in loaded:
        getter, _ = _STATE_FUNCTIONS[name]
        states[name] = getattr(sys.modules[name], getter)()
    try:
        yield
    finally:
        for name in seeds.keys() & sys.modules.keys():
            if name in states:
                _, setter = _STATE_FUNCTIONS[name]
                getattr(sys.modules[name], setter)(states[name])
            else:
                _apply(name, seeds[name], sys.modules[name])


def _seed_torch(torch: ModuleType, seed: int) -> None:
    """Seed torch, or only its CPU generator in a build that has no devices.

    `torch.manual_seed` takes milliseconds to note the seed for devices.
    """
    has_devices = any(getattr(torch._C, f"_has_{name}", True) for name in ("cuda", "mps", "xpu"))
    (torch if has_devices else torch.default_generator).manual_seed(seed)


def _plain(state: dict[str, object]) -> list[object]:
    return [value.tobytes() if hasattr(value, "tobytes") else value for value in state.values()]


def _tensor_bytes(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.numel())


def deal() -> dict[str, int]:
    """Return the next worker's seeds, without advancing any generator."""
    seeds = {}
    for name, (state_of, _) in _GENERATORS.items():
        state = state_of(sys.modules[name]) if name in sys.modules else os.urandom(16)
        _workers_seeded[name] += 1
        digest = hashlib.blake2b(b"%d " % _workers_seeded[name] + state, digest_size=8).digest()
        seeds[name] = int.from_bytes(digest) >> 1  # 63 bits, which fit a signed 64-bit integer.
    return seeds


@contextlib.contextmanager
def keeping_counts() -> Iterator[None]:
    """Restore the counts afterwards, so that workers started inside change no later seeds."""
    before = dict(_workers_seeded)
    try:
        yield
    finally:
        _workers_seeded.update(before)


class _Seeding(_random.Random):
    """Restarts the count for `random` when the global generator is seeded."""

    def seed(self, *args: Any) -> None:  # type: ignore[override,unused-ignore]
        _workers_seeded["random"] = 0
        super().seed(*args)


class Random(random.Random, _Seeding):
    """The global generator's class. `random.Random.seed` ends by calling the next base's."""

    def __reduce__(self) -> Reduction:
        return random.Random, (), self.getstate()


def _watch_numpy(module: ModuleType) -> None:
    """Swap NumPy's global bit generator for a subclass that notices when it is seeded."""
    stock = module.MT19937
    if not hasattr(module, "set_bit_generator") or type(module.get_bit_generator()) is not stock:
        return

    class MT19937(stock):  # type: ignore[misc,valid-type]
        """The global generator's bits. `numpy.random.seed` ends by calling `_legacy_seeding`."""

        def _legacy_seeding(self, seed: object) -> None:
            _workers_seeded["numpy.random"] = 0
            super()._legacy_seeding(seed)

        def __reduce__(self) -> Reduction:
            make, arguments, state = super().__reduce__()
            return make, tuple(stock if a is MT19937 else a for a in arguments), state

    def convert(old: type, new: type) -> None:
        if type(module.get_bit_generator()) is old:
            state = module.get_state(legacy=False)
            module.set_bit_generator(new(module.get_bit_generator()._seed_seq))
            module.set_state(state)

    convert(stock, MT19937)
    patcher.record("numpy.random's bit generator", lambda: convert(MT19937, stock))


def _torch_seeded(stock: Stock, *args: object, **kwargs: object) -> object:
    _workers_seeded["torch"] = 0
    return stock(*args, **kwargs)


def watch() -> None:
    """Patch each global generator, so that seeding it restarts its count."""
    if type(generator := random._inst) is random.Random:
        generator.__class__ = Random
        undo = functools.partial(setattr, generator, "__class__", random.Random)
        patcher.record("random's global generator", undo)
    patcher.when_imported("numpy.random", "the watch on NumPy's seed", _watch_numpy)
    patcher.wrap("torch.random", "_seed_custom_device", _torch_seeded)  # `manual_seed` calls it.
