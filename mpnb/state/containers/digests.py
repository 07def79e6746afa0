"""In the kernel: digests a long container of like rows, with no Python code run for each row."""

from __future__ import annotations

import hashlib
import marshal
from itertools import chain, islice
from typing import Any

from mpnb.state.containers.contents import LEAVES, LONG

_AT_ONCE = 2000  # Rows. Their parts then stay in the processor's cache.
_WIDEST = 64  # Beyond this, rows may all be one large object, which pickle would read only once.
_BY_VALUE = 2  # Later versions of marshal's format depend on reference counts.


def _is_record(kind: type) -> bool:
    """Whether a class is the notebook's, and its instances have nothing but their `__dict__`."""
    is_simple = kind.__module__ == "__main__" and kind.__bases__ == (object,)
    return is_simple and not hasattr(kind, "__slots__")


def _parts_of(rows: list[Any], kinds: set[type]) -> list[list[object]] | None:
    """Return the rows' lengths, keys and items. None if they are of several types, or not flat."""
    if len(kinds) > 1:
        return None
    [kind] = kinds
    if _is_record(kind):
        rows, kind = list(map(vars, rows)), dict
    if kind not in (list, tuple, dict):
        return None
    lengths = list(map(len, rows))
    if max(lengths) > _WIDEST:
        return None
    parts = [list(chain.from_iterable(rows))]
    if kind is dict:
        parts.append(list(chain.from_iterable(map(dict.values, rows))))
    return [lengths, *parts] if LEAVES.issuperset(map(type, chain(*parts))) else None


def of_rows(root: Any) -> list[object] | None:
    """Return a container's digest, and then the types of its rows, whose attributes may change.

    Returns None for any container but a long one of numbers and text, or of flat rows of them.
    """
    if type(root) not in (list, tuple, dict) or len(root) < LONG:
        return None
    digest, met = hashlib.blake2b(digest_size=16), dict[type, None]()
    for items in map(iter, [root, root.values()] if type(root) is dict else [root]):
        while rows := list(islice(items, _AT_ONCE)):
            kinds = set(map(type, rows))
            parts = [rows] if kinds <= LEAVES else _parts_of(rows, kinds)
            if parts is None:
                return None
            met |= dict.fromkeys(kinds - LEAVES)
            digest.update(marshal.dumps([parts, [id(kind) for kind in kinds - LEAVES]], _BY_VALUE))
    return [digest.digest(), *met]
