"""Puts a background cell's variables in the notebook, but for those assigned there meanwhile."""

from __future__ import annotations

import ast
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import serials, syntax
from mpnb.namespace.cells import record
from mpnb.state.staleness import SentValue

LEFT_OVER = "_background"  # The notebook's dict of the values that were not bound.
_ASSIGNMENTS = ast.Assign, ast.AugAssign


def names_text(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class Binder:
    """Follows the notebook's variables from the moment that a background cell begins."""

    def __init__(self, asked_for: list[str]) -> None:
        namespace = host.main_namespace
        self._unassigned = {name: serials.witness(namespace[name]) for name in serials.user_names()}
        self._assigned: set[str] = set()
        self._cells_read = len(record.cells)
        self._contents = {n: SentValue(namespace[n]) for n in asked_for if n in self._unassigned}

    def catch_up(self) -> None:
        """Note the names that have been assigned or deleted, and let go of their old values."""
        namespace = host.main_namespace
        for name, witness in list(self._unassigned.items()):
            if not serials.is_witnessed(witness, namespace.get(name, serials.MISSING)):
                self._assigned.add(name)
                del self._unassigned[name]
        # A second `total = 0` gives the name the same object, so only the cell's text shows it.
        for cell in record.cells[self._cells_read :]:
            if cell in record.running:
                break
            self._cells_read += 1
            for node in cell.statements():
                if isinstance(node, _ASSIGNMENTS):
                    self._assigned |= syntax.names_bound(node)

    def is_taken(self, name: str) -> bool:
        """Whether the notebook has assigned this name since the cell began."""
        is_new = name not in self._unassigned and serials.is_user_name(name)
        return is_new or name in self._assigned

    def bind(self, values: dict[str, Any], deleted: list[str]) -> list[str]:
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
        if left_over:
            earlier = namespace.get(LEFT_OVER)
            namespace[LEFT_OVER] = (earlier if type(earlier) is dict else {}) | left_over
            notices.append(
                f"left {names_text(sorted(left_over))} alone, which the notebook has assigned in "
                f"the meantime. The cell's own value is {LEFT_OVER}[{min(left_over)!r}]."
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
