"""What `%%spawn_safe --setup` cells did to modules. Workers run those, so it is not sent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import baseline, changes, import_hook
from mpnb.state.modules.authorship import new_values
from mpnb.state.modules.buffers import Buffer
from mpnb.state.modules.changes import Change
from mpnb.state.modules.facets import Contents, Facet


class Effects:
    """Of one cell, from its start to its end."""

    def __init__(self) -> None:
        import_hook.catch_up()
        self._recording: import_hook.Recording | None = import_hook.Recording(None)
        self._changes: list[list[Change]] = []

    def changes(self) -> list[list[Change]]:
        if self._recording:
            self._changes = [some for _, some in self._recording.changes()]
        return self._changes

    def end(self) -> None:
        self.changes()
        self._recording = None


effects: dict[str, Effects] = {}  # By the name of the cell's module.


@contextlib.contextmanager
def recorded(name: str) -> Iterator[None]:
    """In a worker, for the sake of workers of its own."""
    if import_hook.is_on():
        effects[name] = Effects()
    try:
        yield
    finally:
        if name in effects:
            effects[name].end()


def _undoing(change: Change) -> Change:
    """If what the cell replaced cannot cross, as when it is run again, it finds the import's."""
    value = change.old
    before = baseline.original(change.owner, change.facet)
    if isinstance(before, dict) and value is not changes.ABSENT and not can_cross(value):
        value = before.get(change.key, changes.ABSENT)
    return change._replace(old=change.new, new=value, moved=False)


class Setups:
    """Modules as workers should have them just `before` they run these cells, or just after."""

    def __init__(self, modules: Iterable[Any], *, before: bool) -> None:
        modules = list(modules)
        self._names: set[str] = set().union(*(m.names for m in modules)) if before else set()
        due = [effects[m.name] for m in modules if m.setup and m.name in effects]
        done = [some for cell in due for some in cell.changes()]
        self._done = [] if before else done
        self._undone: dict[tuple[int, Facet], list[Change]] = {}
        for some in done if before else ():
            if not isinstance(some[0].facet, Buffer):
                undoing = [_undoing(change) for change in some]
                self._undone.setdefault((id(some[0].owner), some[0].facet), [])[:0] = undoing
        self.made_by_workers = {
            id(value)
            for cell in effects.values()
            for some in cell.changes()
            for change in some
            if not isinstance(change.new, list) or change.key is not None
            for value in new_values(change)[1:]
            if type(value) not in paths.ATOMS and not baseline.is_placed(id(value))
        }

    def read(self, owner: Any, facet: Facet) -> Contents:
        contents = facet.read(owner)
        undone = self._undone.get((id(owner), facet))
        return changes.applied(contents, undone) if undone else contents

    def done_in_workers(self) -> Iterator[list[Change]]:
        for some in self._done:
            # An array had been sent as the cell left it, and the cell has now changed it again.
            yield [some[0]._replace(new=b"")] if isinstance(some[0].facet, Buffer) else some

    def must_wait(self, definitions: Iterable[object]) -> bool:
        """Whether any of them is one that the workers are still to make."""
        names = (identity.name_of(definition) for definition in definitions)
        return bool(self._names) and any(not n or n.partition(".")[0] in self._names for n in names)
