"""What a worker may leave behind that cannot be put back. Each check raises `Irreversible`."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import psutil

from mpnb.namespace import identity, ownership
from mpnb.reuse import checks
from mpnb.reuse.heap import Irreversible
from mpnb.state.modules import baseline, exclusions, facets, walk
from mpnb.state.receiver import receiver
from mpnb.system import machine, open_descriptors

# A package with native code may keep in Python a flag that stands for state in C, and to put back
# the one without the other could break it. These are known to keep only caches and settings there.
RESETTABLE = frozenset({
    "numpy", "scipy", "pandas", "sklearn", "torch", "torchvision", "PIL", "cv2", "h5py",
    "matplotlib", "yaml", "psutil", "pydantic", "pydantic_core", "regex", "charset_normalizer",
})  # fmt: skip
_BUT_NOT = (
    "torch.library", "torch._library", "torch._dynamo", "torch._inductor", "torch.jit._state",
    "torch.distributed",
)  # fmt: skip
_CONTAINERS = dict, list, set, tuple
_THREAD_PATIENCE = 0.2
_GROWTH = 256 << 20  # Or half of its size, if that is more.
_HANDLES = 200  # On Windows, where the system opens some of its own.


def _is_doubtful(name: str) -> bool:
    package = baseline.packages.get(exclusions.package_of(name))
    if package is None or not package.is_native:
        return False
    return package.name not in RESETTABLE or name.startswith(_BUT_NOT)


def _state_of_doubtful_modules() -> dict[int, str]:
    """The objects in which they keep their own state, by id, each with its module's name."""
    found: dict[int, str] = {}
    for name in filter(_is_doubtful, list(sys.modules)):
        if not issubclass(type(module := sys.modules[name]), ModuleType):
            continue
        found[id(module)] = name
        waiting: list[Any] = [identity.module_dict(module)]
        for value in waiting:
            is_its = type(value) in _CONTAINERS or _is_doubtful(_module_of(value))
            if is_its and type(value) is not FunctionType and id(value) not in found:
                found[id(value)] = name
                waiting += _parts(value)
    return found


def _module_of(value: object) -> str:
    return str(getattr(value if issubclass(type(value), type) else type(value), "__module__", ""))


def _parts(value: Any) -> Iterable[object]:
    if type(value) is dict:
        return [part for name, part in value.items() if name != "__builtins__"]
    some = baseline.facets_of(value)
    return [part for facet in some for _, part in facets.slots_of(facet.read(value))]


def _is_native(name: str) -> bool:
    package = baseline.packages.get(exclusions.package_of(name))
    is_extension = name in sys.builtin_module_names or walk.is_extension(sys.modules[name])
    return is_extension or bool(package and package.is_native)


def _children() -> set[int]:
    if sys.platform == "win32":
        return {child.pid for child in psutil.Process().children()}
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return set()
    return {-1}


def _is_users_finalizer(value: object) -> bool:
    finalizers = (facets.class_dict(base).get("__del__") for base in facets.bases_of(type(value)))
    return any(map(ownership.is_users_code, filter(None, finalizers)))


def check_finalizers(mortal: list[object]) -> None:
    """A forked worker never runs `__del__` on the notebook's objects, and it may remove files."""
    wanted = {id(value) for value in mortal if _is_users_finalizer(value)}
    waiting: list[Any] = [receiver.loaded] if wanted else []
    seen = set()
    for value in waiting:
        if id(value) in wanted:
            raise Irreversible(f"the notebook's {type(value).__name__} has a __del__")
        is_code = identity.is_definition(value) or issubclass(type(value), ModuleType)
        if not is_code and id(value) not in seen:
            seen.add(id(value))
            waiting += gc.get_referents(value)


class Leftovers:
    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._threads = set(threading.enumerate())
        self._children = _children()
        self._doubtful: dict[int, str] | None = None
        self._descriptors: set[int] = set()
        self._memory = self._handles = 0.0

    def measure(self, kept_bytes: int) -> None:
        """Once the checkpoint, which takes memory too, is whole."""
        self._descriptors, self._handles = open_descriptors(), machine.handle_count()
        self._memory = machine.footprint(os.getpid()).resident - kept_bytes

    def imported(self) -> list[str]:
        return [name for name in list(sys.modules) if name not in self._modules]

    def threads(self) -> list[Any]:
        return [thread for thread in threading.enumerate() if thread not in self._threads]

    def check_before_reset(self) -> None:
        for thread in self.threads():
            thread.join(_THREAD_PATIENCE * thread.name.startswith("mpnb "))
            if thread.is_alive():
                raise Irreversible(f"the thread {thread.name!r} is running")
        if _children() != self._children:
            raise Irreversible("it has a child process")
        if native := next(filter(_is_native, self.imported()), None):
            raise Irreversible(f"{native} was imported, and native code cannot be unloaded")
        if found := next(filter(None, (check() for check in checks)), None):
            raise Irreversible(found)

    def check_after_reset(self, changed: list[object], kept_bytes: int) -> None:
        if self._doubtful is None:
            self._doubtful = _state_of_doubtful_modules()
        if name := next(filter(None, map(self._doubtful.get, map(id, changed))), None):
            raise Irreversible(f"{name} has changed, and its native code may have too")
        if open_descriptors() != self._descriptors:
            raise Irreversible("a file descriptor was left open, or was closed")
        if machine.handle_count() > self._handles + _HANDLES:
            raise Irreversible("many handles were left open")
        growth = machine.footprint(os.getpid()).resident - self._memory - kept_bytes
        if growth > max(_GROWTH, self._memory / 2):
            raise Irreversible("it has grown")
