"""Implements `mpnb.why`: what a worker would be sent with an object, and what cannot be sent."""

from __future__ import annotations

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mpnb.base.errors import size_text
from mpnb.base.host import host
from mpnb.namespace import identity, scripts
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.scripts import variables
from mpnb.serialize import paths
from mpnb.spawn_safe import cell_modules
from mpnb.state.sender import GlobalsSender

_MAX_ROWS = 60
# For a type whose objects stay in the notebook, as loaders do: the parts that workers get, by name.
PARTS: dict[type, Callable[[Any], dict[str, object]]] = {}


@dataclass(frozen=True)
class Row:
    name: str
    type: str
    bytes: int
    note: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `why` returns. It shows itself as a table, in text or in HTML."""

    subject: str
    rows: list[Row]
    problems: list[str]
    modules: list[Row] = field(default_factory=list)
    not_sent: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def _headline(self) -> str:
        if self.problems:
            return f"{self.subject} reaches something that cannot be sent to a worker."
        return f"{self.subject} can be sent to a worker, with {size_text(self.bytes)} in all."

    def _table(self) -> list[list[str]]:
        def texts(row: Row) -> list[str]:
            return [row.name, row.type, size_text(row.bytes) if row.bytes else "", row.note]

        table = list(map(texts, self.rows))
        if len(table) > _MAX_ROWS:
            table[_MAX_ROWS:] = [[f"and {len(table) - _MAX_ROWS} smaller", "", "", ""]]
        return table + list(map(texts, self.modules))

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]
        parts = [self._headline(), "\n".join(lines), *self.problems, *self.not_sent]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: list[str]) -> str:
            style = ' style="text-align:left"'
            return (
                "<tr>" + "".join(f"<{tag}{style}>{html.escape(t)}</{tag}>" for t in texts) + "</tr>"
            )

        rows = [cells("th", ["Name", "Type", "Size", ""]), *(cells("td", r) for r in self._table())]
        problems = "".join(
            f"<pre>{html.escape(problem)}</pre>" for problem in self.problems + self.not_sent
        )
        return f"<p>{html.escape(self._headline())}</p><table>{''.join(rows)}</table>{problems}"


def why(obj: object, name: str | None = None) -> Report:
    """Report what a worker would be sent along with `obj`. Nothing is sent or changed."""
    bound = _public_name_of(obj)
    subject = name or bound or getattr(obj, "__qualname__", None) or "This object"
    sender = GlobalsSender(cell_modules, dry=True)
    sender.consider_cell_modules()
    rows, problems = [], []
    try:
        if parts := _parts_sent(obj):
            roots = [(f"{subject}.{attribute}", part) for attribute, part in parts.items()]
            size = sender.add(list(parts.values()), lambda: roots).size
            rows.append(Row(subject, paths.type_name(obj), size, ""))
        elif bound:
            sender.reach(Reads(names={bound}))
        else:
            size = sender.add(obj, subject, for_all=False).size
            rows.append(Row(subject, paths.type_name(obj), size, ""))
    except paths.Refused as refused:
        problems.append(refused.failure.text())
    for key, binding in sender.bindings.items():
        if not binding.serial or key not in variables or scripts.bare(key)[:2] == "__":
            continue
        value = variables[key]
        notes = {
            "cannot be pickled": binding.refusal,
            "made in each worker": binding.inherited or binding.rebuilt,
            "stays shared": binding.shares,
            "imported": type(value).__name__ == "module"
            or (identity.is_definition(value) and identity.is_importable(value)),
            "named only in a string": binding.candidate,
        }
        note = next((text for text, applies in notes.items() if applies), "")
        size = binding.pickled.size if binding.pickled and note != "imported" else 0
        rows.append(Row(scripts.bare(key), paths.type_name(value), size, note))
        if binding.refusal and not binding.candidate:
            problems.append(binding.refusal)
    rows.sort(key=lambda row: (row.note != "cannot be pickled", -row.bytes))
    return Report(subject, rows, problems, *_modules(sender.modules.reached))


def _public_name_of(obj: object) -> str | None:
    for name, value in list(host.main_namespace.items()):
        if value is obj and name[:1] != "_":
            return name
    return None


def _parts_sent(obj: object) -> dict[str, object] | None:
    for kind, parts_of in PARTS.items():
        if isinstance(obj, kind):
            return parts_of(obj)
    return None


def _modules(reached: set[str]) -> tuple[list[Row], list[str]]:
    """Return rows for the state of modules that workers get, and text for what they cannot."""
    sender = GlobalsSender(cell_modules, dry=True)
    sender.consider_cell_modules()
    sender.modules.reach(reached)
    sender.modules.catch_up()
    rows = [Row(what, "module state", size, "") for what, size in sender.modules.sizes]
    return rows, [f"state_not_sent: {problem}" for problem in sender.modules.problems]
