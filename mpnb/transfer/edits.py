"""Objects that belong to a module: attributes that cells assign, and containers that they edit."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base.host import host
from mpnb.transfer import identity, imports, stamps
from mpnb.transfer.cells import ASSIGNED, EDITED, Path, record

if TYPE_CHECKING:
    from mpnb.transfer.packer import Packer

_ATOMS = (str, int, float, complex, bytes, tuple, frozenset, type(None), ModuleType)
_CONTAINERS = (MutableMapping, list, set, collections.deque)
# These follow some other way, or are about the kernel and not about the user's computation.
_LEFT_ALONE = {
    "sys": {"path", "modules", "argv", "meta_path", "stdin", "stdout", "stderr", "displayhook"},
    "os": {"environ"},
    "warnings": {"filters"},
    "logging": {"root"},
    "matplotlib": {"rcParams"},
    "matplotlib.pyplot": {"rcParams"},
}
_KERNEL_PACKAGES = {"IPython", "ipykernel", "mpnb"}


class Address(NamedTuple):
    module: str
    attributes: Path

    def __str__(self) -> str:
        return ".".join([self.module, *self.attributes])

    def value(self) -> Any:
        return functools.reduce(getattr, self.attributes, importlib.import_module(self.module))

    def owner(self) -> Any:
        return self._replace(attributes=self.attributes[:-1]).value()


def _address(path: Path) -> Address | None:
    """Where a path from a cell leads, if that is into a module that a worker would import."""
    start, rest = path[0], path[1:]
    if start == "__main__":
        root = host.main_namespace.get(rest[0])
        if isinstance(root, ModuleType):
            start, rest = root.__name__, rest[1:]
        elif identity.is_definition(root) and identity.is_importable(root):
            start, rest = root.__module__, (*root.__qualname__.split("."), *rest[1:])  # type: ignore[union-attr]
    while len(rest) > 1 and isinstance(sys.modules.get(f"{start}.{rest[0]}"), ModuleType):
        if getattr(sys.modules.get(start), rest[0], None) is not sys.modules[f"{start}.{rest[0]}"]:
            break
        start, rest = f"{start}.{rest[0]}", rest[1:]
    if not rest or not identity.is_importable_module(start):
        return None
    left_alone = rest[0] in _LEFT_ALONE.get(start, ()) or start.split(".")[0] in _KERNEL_PACKAGES
    return None if left_alone else Address(start, rest)


def _read(address: Address) -> Any:
    try:
        return address.value()
    except Exception:
        return stamps.MISSING


def edited(after: int = -1, skipping: Any = ()) -> Iterator[tuple[Address, Any]]:
    """What cells after that one have changed, each with a step that repeats it in a worker."""
    for (path, how), order in list(record.facts.edits.items()):
        if order <= after or order in skipping or (address := _address(path)) is None:
            continue
        value = _read(address)
        if how == EDITED and isinstance(value, _CONTAINERS):
            yield address, functools.partial(id, value)  # Unpacking it is what refills it.
        elif value is stamps.MISSING:
            if how == ASSIGNED:
                yield address, functools.partial(_remove, address)
        elif how == ASSIGNED or hasattr(value, "__setitem__"):
            if isinstance(owner := address.owner(), type):
                value = vars(owner).get(address.attributes[-1], value)  # With its `staticmethod`.
            yield address, functools.partial(_assign, address, value)


_originals: dict[Address, Any] = {}


def _assign(address: Address, value: Any) -> None:
    old = _originals.setdefault(address, _read(address))
    if old is not value:
        setattr(address.owner(), address.attributes[-1], value)


def _remove(address: Address) -> None:
    with contextlib.suppress(AttributeError):
        delattr(address.owner(), address.attributes[-1])


def reduce_replaced(_packer: Packer, value: Any) -> Any:
    """A built-in or a class that a cell has replaced in its module, and that a wrapper calls."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not isinstance(getattr(value, "__self__", sys), ModuleType):
        return NotImplemented
    address = Address(module, (value.__qualname__,))
    if getattr(sys.modules.get(module), value.__qualname__, value) is value:
        return NotImplemented
    assigned = {_address(path) for path, how in list(record.facts.edits) if how == ASSIGNED}
    return (_original, (address,)) if address in assigned else NotImplemented


def _original(address: Address) -> Any:
    return _originals[address] if address in _originals else address.value()


class Resident(NamedTuple):
    """An object that the worker's own import also makes. It must stay that one object."""

    address: Address
    value: Any
    changed: bool

    @property
    def may_differ(self) -> bool:
        return self.changed or imports.is_users(self.address.module)

    def contents(self) -> Any:
        value = self.value
        if isinstance(value, dict):
            return dict(dict.items(value))
        if isinstance(value, MutableMapping):
            return dict(value)
        return list(value) if isinstance(value, _CONTAINERS) else dict(vars(value))


def residents() -> dict[int, Resident]:
    found: dict[int, Resident] = {}
    facts = record.facts
    wanted = [(path, False) for path in list(facts.aliases.values()) if len(path) > 1]
    wanted += [(path, True) for path, how in list(facts.edits) if how == EDITED]
    for path, changed in wanted:
        if address := _address(path):
            value = _read(address)
            if (
                value is stamps.MISSING
                or isinstance(value, _ATOMS)
                or identity.is_definition(value)
            ):
                continue
            plain = isinstance(value, _CONTAINERS) or _is_plain_instance(value)
            if plain or not (changed or imports.is_users(address.module)):
                found[id(value)] = Resident(address, value, changed)
    assigned = (_address(path) for path, how in list(facts.edits) if how == ASSIGNED)
    for address in filter(None, assigned):
        found.pop(id(_read(address)), None)  # The cell put it there, so an import will not.
    return found


def _is_plain_instance(value: Any) -> bool:
    native = [base for base in type(value).__mro__ if "__new__" in vars(base)]
    return native == [object] and (type(value) is object or hasattr(value, "__dict__"))


class AtHome:
    """Arrives as the module's own object, holding `contents` if there are any."""

    def __init__(self, address: Address, contents: Any = None, whole: bool = True) -> None:
        self.address, self.state = address, None if contents is None else (contents, whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return Address.value, (self.address,), self.state, None, None, _refill


def _refill(value: Any, state: tuple[Any, bool]) -> None:
    contents, whole = state
    if not isinstance(value, _CONTAINERS):
        value = vars(value)
    if isinstance(value, MutableMapping):
        for key in [key for key in value if whole and key not in contents]:
            del value[key]
        for key, item in contents.items():
            if value.get(key, stamps.MISSING) is not item:
                value[key] = item
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(contents)
