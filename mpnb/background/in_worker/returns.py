"""Chooses the variables that a background cell returns, and sends them to the kernel."""

from __future__ import annotations

import io
import sys
from collections.abc import Container, Iterable
from types import ModuleType
from typing import Any

from mpnb.background.protocol import Deliver, Report
from mpnb.base import log
from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.namespace import identity, serials
from mpnb.namespace.scripts import variables
from mpnb.serialize import inspection, paths
from mpnb.serialize.calls import Reduction
from mpnb.state.payloads import ResultPickler
from mpnb.state.receiver import receiver
from mpnb.state.staleness import SentValue

_UNCHANGING = paths.ATOMS | {ModuleType}


def _reached_from(names: Iterable[str]) -> dict[str, object]:
    """Return these variables, and those that the code in their values reads."""
    found: dict[str, object] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found and serials.is_user_name(name):
            found[name] = value = variables[name]
            waiting += inspection.survey(value).reads.names
    return found


def _data_of(value: Any) -> object:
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

    def __init__(self, reads: set[str], assigns: set[str], asked_for: list[str]) -> None:
        self._before = {n: serials.witness(host.main_namespace[n]) for n in serials.user_names()}
        reached = {n: v for n, v in _reached_from(reads).items() if type(v) not in _UNCHANGING}
        # After `model = model.to(device)` or `rows += more`, the name has the same object.
        self._returned_anyway = {*asked_for, *(assigns & reached.keys())}
        watched = reached.keys() - self._returned_anyway
        self._contents = {name: SentValue(_data_of(reached[name])) for name in watched}

    def _is_returned(self, name: str, value: object) -> bool:
        if name in self._returned_anyway:
            return True
        if name in self._before:
            return not serials.is_witnessed(self._before[name], value)
        return not receiver.is_as_received(name)

    def send_back(self, imported: list[str]) -> Report:
        """Deliver the variables, and have the kernel import these modules too."""
        now = {name: host.main_namespace[name] for name in serials.user_names()}
        returned = {name: value for name, value in now.items() if self._is_returned(name, value)}
        changed = [
            name
            for name, contents in self._contents.items()
            if name in now and name not in returned and contents.differs(_data_of(now[name]))
        ]
        for value in returned.values():
            if isinstance(value, io.IOBase):  # The notebook may read it before this process ends.
                with log.ignoring(OSError, ValueError, doing="flushing a file"):
                    value.flush()
        modules = [sys.modules[name] for name in imported if name in sys.modules]
        deleted = sorted(self._before.keys() - host.main_namespace.keys())
        return Report(deleted, _deliver_all_that_can_be(returned, modules), sorted(changed))


def _deliver(values: dict[str, Any], modules: list[ModuleType], own: Container[str]) -> str | None:
    """Give these variables to the kernel, in place of any before. Returns why not, if it fails."""
    assert host.ask
    pickler = _Pickler((values, modules), lambda: list(values.items()) or [("modules", None)])
    pickler.own = own
    try:
        data = pickler.pack()
    except paths.Refused as refused:
        return " ".join(filter(None, [refused.failure.headline, refused.failure.cause]))
    return host.ask(Deliver(data, pickler.handles))


def _deliver_all_that_can_be(values: dict[str, Any], modules: list[ModuleType]) -> dict[str, str]:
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
