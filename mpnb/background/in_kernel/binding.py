"""Puts a background cell's variables in the notebook, but for those assigned there meanwhile."""

from __future__ import annotations

import itertools

from mpnb.base.host import host
from mpnb.namespace import serials, syntax
from mpnb.namespace.cells import record, running_cell_frame
from mpnb.state.staleness import SentValue

LEFT_OVER = "_background"  # The notebook's dict of the values that were not bound.


def names_text(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class Binder:
    """Follows the notebook's variables from the moment that a background cell begins."""

    def __init__(self, may_replace: set[str]) -> None:
        """`may_replace` are the variables that may come back as changed copies."""
        namespace = host.main_namespace
        self._unassigned = {name: serials.witness(namespace[name]) for name in serials.user_names()}
        self._assigned: set[str] = set()
        self._cells_read = len(record.cells)
        self._contents = {n: SentValue(namespace[n]) for n in may_replace & self._unassigned.keys()}

    def catch_up(self) -> None:
        """Note the names that have been assigned or deleted, and let go of their old values."""
        namespace = host.main_namespace
        for name, witness in list(self._unassigned.items()):
            if not serials.is_witnessed(witness, namespace.get(name, serials.MISSING)):
                self._assigned.add(name)
                del self._unassigned[name]
        # A second `total = 0` gives the name the same object, so only the cell's text shows it.
        for cell in record.cells[self._cells_read :]:
            if cell in record.running:  # It has come as far as `%mpnb wait`.
                line = frame.f_lineno if (frame := running_cell_frame()) else 0
                done = [node for node in cell.statements() if node.lineno < line]
                self._assigned |= syntax.names_assigned_by(done)
                break
            self._cells_read += 1
            self._assigned |= syntax.names_assigned_by(cell.statements())

    def is_rebound(self, name: str) -> bool:
        """Whether a name has another object now than when the cell began. Any thread may ask."""
        witness, value = self._unassigned.get(name), host.main_namespace.get(name, serials.MISSING)
        return not serials.is_witnessed(witness, value) if witness else serials.is_user_name(name)

    def is_taken(self, name: str) -> bool:
        """Whether the notebook has assigned this name since the cell began."""
        is_new = name not in self._unassigned and serials.is_user_name(name)
        return is_new or name in self._assigned

    def bind(self, values: dict[str, object], deleted: list[str]) -> list[str]:
        """Bind the values and delete those names. Returns what the user must be told."""
        self.catch_up()
        namespace, notices = host.main_namespace, []
        taken = {name: value for name, value in values.items() if self.is_taken(name)}
        overwritten = [
            name
            for name, contents in self._contents.items()
            if name in values and name not in taken and contents.differs(namespace[name])
        ]
        for name in deleted:
            if not self.is_taken(name):
                namespace.pop(name, None)
        left_over = {n: v for n, v in taken.items() if not _is_same(namespace.get(n), v)}
        namespace.update({name: value for name, value in values.items() if name not in taken})
        for name, value in left_over.items():
            if type(kept := namespace.get(LEFT_OVER)) is not dict:
                kept = namespace[LEFT_OVER] = {}
            keys = itertools.chain([name], (f"{name} {n}" for n in itertools.count(2)))
            key = next(key for key in keys if key not in kept)
            kept[key] = value
            notices.append(
                f"left `{name}` alone, which another cell has assigned in the meantime. "
                f"Its own value is {LEFT_OVER}[{key!r}]."
            )
        if overwritten:
            notices.append(
                f"replaced {names_text(overwritten)}, and with it what the notebook has changed "
                "in place in the meantime."
            )
        return notices


def _is_same(own: object, returned: object) -> bool:
    """Whether nothing is lost by keeping the notebook's value, as when both imported a module."""
    is_equal_atom = type(own) is type(returned) in (int, str, bool) and own == returned
    return own is returned or is_equal_atom
