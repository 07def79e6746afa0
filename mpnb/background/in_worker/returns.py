"""Chooses the variables that a background cell returns, and sends them to the kernel."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Container
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from types import ModuleType
from typing import Any

from mpnb.background.compiling import CompiledCell, reached_from
from mpnb.background.protocol import Deliver, Report
from mpnb.base import log
from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.namespace import identity, serials
from mpnb.serialize import paths
from mpnb.serialize.calls import Reduction
from mpnb.state.payloads import ResultPickler
from mpnb.state.receiver import receiver
from mpnb.state.staleness import SentValue

_UNCHANGING = paths.ATOMS | {ModuleType}


def _data_of(value: object) -> object:
    """Return what counts as a variable's contents. A loader also keeps its workers' state."""
    is_loader = any(base.__name__ == "DataLoader" for base in type(value).__mro__)
    return getattr(value, "dataset", None) if is_loader else value


class _Pickler(ResultPickler):
    """Copies the classes and functions that the cell has defined, under the names in `own`.

    A forked worker would otherwise take any that has a name to be one that it inherited.
    """

    own: Container[str]

    def refer(self, definition: object) -> Reduction | None:
        name = identity.name_of(definition).partition(".")[0]
        is_new = name in self.own and not identity.known_token(definition)
        return None if is_new else super().refer(definition)


class Variables:
    """The worker's variables as a cell begins, to be compared with those at its end."""

    def __init__(self, cell: CompiledCell, asked_for: list[str]) -> None:
        self._before = {n: serials.witness(host.main_namespace[n]) for n in serials.user_names()}
        reached = reached_from([*cell.reads, *asked_for])
        reached = {n: value for n, value in reached.items() if type(value) not in _UNCHANGING}
        # After `model = model.to(device)` or `rows += more`, the name has the same object.
        self._returned_anyway = {*asked_for, *(cell.always_assigns & reached.keys())}
        self._returned_if_changed = cell.assigns
        self._contents = {
            name: SentValue(_data_of(value))
            for name, value in reached.items()
            if name not in self._returned_anyway or identity.is_definition(value)
        }
        gc.freeze()  # So that the collector lists only the objects that the cell makes.

    def _is_rebound(self, name: str, value: object) -> bool:
        if name in self._before:
            return not serials.is_witnessed(self._before[name], value)
        return not receiver.is_as_received(name)

    def send_back(self, imported: list[str]) -> Report:
        """Deliver the variables, and have the kernel import these modules too."""
        now = {name: host.main_namespace[name] for name in serials.user_names()}
        rebound = {name for name, value in now.items() if self._is_rebound(name, value)}
        changed = {
            name
            for name, contents in self._contents.items()
            if name in now and name not in rebound and contents.differs(_data_of(now[name]))
        }
        definitions = {name for name in changed if identity.is_definition(now[name])}
        wanted = rebound | self._returned_anyway | (changed & self._returned_if_changed)
        returned = {
            name: _lasting(value) if name in rebound else value
            for name, value in now.items()
            if name in wanted and not _is_closed_pool(value)
        }
        modules = [sys.modules[name] for name in imported if name in sys.modules]
        return Report(
            deleted=sorted(self._before.keys() - host.main_namespace.keys()),
            refused=_deliver_all_that_can_be(returned, modules),
            changed_in_place=sorted(changed - wanted - definitions),
            changed_definitions=sorted(definitions),
        )


def flush_files() -> None:
    """Flush the files that the cell has opened, which the notebook may read before this ends."""
    for file in [value for value in gc.get_objects() if issubclass(type(value), io.IOBase)]:
        with log.ignoring(Exception, doing="flushing a file"):
            file.flush()


def _is_closed_pool(value: object) -> bool:
    """Whether this is what `with Pool() as pool` leaves, which no one will miss."""
    kind = type(value)
    if issubclass(kind, Pool):
        return bool(vars(value).get("_state") != "RUN")
    state = vars(value) if issubclass(kind, Executor) else {}
    return bool(state.get("_shutdown") or state.get("_shutdown_thread"))


def _lasting(value: Any) -> object:
    """Return a value, or its contents if it is in a manager that ends with this worker."""
    if type(value).__module__ == "multiprocessing.managers" and vars(value).get("_manager"):
        with log.ignoring(Exception, doing="reading a manager's object"):
            return value._getvalue()
    return value


def _deliver(
    values: dict[str, object], modules: list[ModuleType], own: Container[str]
) -> str | None:
    """Give these variables to the kernel, in place of any before. Returns why not, if it fails."""
    assert host.ask
    pickler = _Pickler((values, modules), lambda: list(values.items()) or [("modules", None)])
    pickler.own = own
    try:
        data = pickler.pack()
    except paths.Refused as refused:
        return " ".join(filter(None, [refused.failure.headline, refused.failure.cause]))
    return host.ask(Deliver(data, pickler.handles))


def _deliver_all_that_can_be(
    values: dict[str, object], modules: list[ModuleType]
) -> dict[str, str]:
    """Deliver the variables together, and return the reason for each that had to be left out."""
    refused = {}
    if not _deliver(values, modules, values):
        return {}
    for name, value in values.items():
        if reason := _deliver({name: value}, [], values):
            refused[name] = reason
    rest = {name: value for name, value in values.items() if name not in refused}
    if reason := _deliver(rest, modules, values) and _deliver(rest, [], values):
        raise TransferError(f"The cell's variables could not be returned. {reason}")
    return refused
