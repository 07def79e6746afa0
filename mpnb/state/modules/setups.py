"""Records what `%%spawn_safe --setup` cells do to modules, in the kernel and in workers.

Workers run those cells themselves, so what the cells did is not sent.
"""

from __future__ import annotations

from mpnb.state.modules import changes, strays
from mpnb.state.modules.baseline import Part
from mpnb.state.modules.changes import Change
from mpnb.state.modules.recording import Recording


class Effects:
    """The changes that one cell makes to modules, from its start to its end."""

    def __init__(self) -> None:
        strays.catch_up()
        self._recording: Recording | None = Recording()
        self._recording.earlier.clear()
        self._changes: dict[Part, list[Change]] = {}

    def changes(self) -> dict[Part, list[Change]]:
        """Return the cell's changes so far, by object."""
        if self._recording:
            for _, found in self._recording.take():
                self._changes.setdefault(found[0].part, []).extend(found)
        return self._changes

    def end(self) -> None:
        self.changes()
        self._recording = None


# By the name of the cell's module, in the order in which they ran. In the kernel,
# `ipython.spawn_safe` fills and clears it.
effects: dict[str, Effects] = {}


def before_setups(found: list[Change]) -> list[tuple[Change, str | None]]:
    """Leave out of one object's changes those that setup cells made, and that still stand.

    Where such a cell replaced an earlier change, that is given instead, with the cell's name. The
    others come with None.
    """
    if not found:
        return []
    result: dict[int, tuple[Change, str | None]] = {n: (c, None) for n, c in enumerate(found)}
    for name, cell in reversed(effects.items()):
        for done in reversed(cell.changes().get(found[0].part, ())):
            for number, (change, _) in list(result.items()):
                if changes.same(change.key, done.key) and change.leaves(done.new):
                    earlier = change._replace(new=done.old)
                    result[number] = earlier, name
                    if earlier.leaves(change.old):
                        del result[number]
    return list(result.values())
