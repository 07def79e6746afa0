"""What `%%spawn_safe --setup` cells did to modules. Workers run those, so it is not sent."""

from __future__ import annotations

from mpnb.state.modules import changes, import_hook
from mpnb.state.modules.baseline import Part
from mpnb.state.modules.changes import Change


class Effects:
    """Of one cell, from its start to its end."""

    def __init__(self) -> None:
        import_hook.catch_up()
        self._recording: import_hook.Recording | None = import_hook.Recording()
        self._recording.earlier.clear()
        self._changes: dict[Part, list[Change]] = {}

    def changes(self) -> dict[Part, list[Change]]:
        for _, some in self._recording.take() if self._recording else ():
            self._changes.setdefault(some[0].slot[:2], []).extend(some)
        return self._changes

    def end(self) -> None:
        self.changes()
        self._recording = None


effects: dict[str, Effects] = {}  # By the name of the cell's module.


def before_setups(found: list[Change]) -> list[tuple[Change, str | None]]:
    """Changes to one object, less what setup cells made of it and nothing has changed since.

    Where such a cell replaced an earlier change, that is given instead, with the cell's name.
    """
    result: dict[int, tuple[Change, str | None]] = {n: (c, None) for n, c in enumerate(found)}
    for name, cell in reversed(effects.items()) if found else ():
        for done in reversed(cell.changes().get(found[0].slot[:2], ())):
            for number, (change, _) in list(result.items()):
                if changes.same(change.key, done.key) and change.leaves(done.new):
                    earlier = change._replace(new=done.old)
                    result[number] = earlier, name
                    if earlier.leaves(change.old):
                        del result[number]
    return list(result.values())
