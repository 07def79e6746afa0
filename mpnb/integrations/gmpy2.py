"""gmpy2's context."""

from __future__ import annotations

from types import ModuleType

from mpnb.state.settings import Entries, Table


def _read_gmpy2(gmpy2: ModuleType) -> dict[str, object]:
    context = gmpy2.get_context()
    parts = {name: getattr(context, name) for name in dir(context) if not name.startswith("_")}
    return {name: part for name, part in parts.items() if isinstance(part, int)}


SETTINGS: Table = {
    "gmpy2 context": Entries("gmpy2", _read_gmpy2, lambda m, *p: setattr(m.get_context(), *p)),
}
