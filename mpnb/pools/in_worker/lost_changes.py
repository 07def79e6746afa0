"""Notices tasks that return nothing and change a global, which the notebook will never see.

A task that returns a value may well keep a cache in a global, so that is left alone. So is a global
that the function also consults, and memory that is shared with the notebook.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from mpnb.base import journal
from mpnb.namespace import ownership
from mpnb.serialize.base_pickler import TooLarge
from mpnb.serialize.inspection import Digest, Fingerprinter
from mpnb.state.modules.native_state import is_foreign_memory
from mpnb.state.receiver import receiver

_NUMBERS = int, float
_CONTAINERS = {
    "list", "dict", "set", "deque", "defaultdict", "Counter", "OrderedDict", "bytearray",
    "ndarray", "DataFrame", "Series",
}  # fmt: skip
# A statement that ends with one of these is there for its effect.
_EFFECTS = "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "POP_TOP", "RETURN_"
_USES = "STORE_", "POP_JUMP", "JUMP_IF", "FOR_ITER"


@functools.lru_cache(maxsize=64)
def _only_written(code: CodeType) -> frozenset[str]:
    """Return the globals that the code names only in statements such as `results.append(x)`."""
    written, consulted, named = set[str](), set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            named.add(instruction.argval)
        elif instruction.opname.startswith(_EFFECTS):
            written |= named
            named = set()
        elif instruction.opname.startswith(_USES):
            consulted |= named
            named = set()
    return frozenset(written - consulted)


class _OwnMemoryFingerprinter(Fingerprinter):
    """Leaves out every array that does not own its memory, since the notebook may share that."""

    def reducer_override(self, value: Any) -> Any:
        return (str, (0,)) if is_foreign_memory(value) else super().reducer_override(value)


def _state_of(value: Any) -> object:
    """Return something that differs once the value has changed. A large one gives its length."""
    if type(value) in _NUMBERS:
        return repr(value)
    size = len(value) if getattr(value, "ndim", 1) else 0
    digest = Digest()
    try:
        _OwnMemoryFingerprinter(digest).dump(value if size < 10_000 else None)
    except (Exception, TooLarge):
        return size, None
    return size, digest.hash.digest()


def _is_plain(value: object) -> bool:
    kind = type(value)
    return kind in _NUMBERS or (kind.__name__ in _CONTAINERS and kind.__module__ != "__main__")


def watch(function: FunctionType) -> Callable[[list[Any]], None] | None:
    """Read the globals that a task may fill. Returns the check to call with its results."""
    namespace, code = function.__globals__, function.__code__
    plain = [name for name in code.co_names if _is_plain(namespace.get(name))]
    if not (plain and ownership.is_users_code(function)):
        return None
    # What an initializer has set is the worker's own, and the notebook does not expect it.
    names = _only_written(code).intersection(plain) - receiver.protected
    before = {name: _state_of(namespace[name]) for name in sorted(names)}

    def check(results: list[Any]) -> None:
        if all(result is None for result in results):
            for name, state in before.items():
                if _is_plain(value := namespace.get(name)) and _state_of(value) != state:
                    _report(function.__name__, name)

    return check if before else None


def _report(function: str, name: str) -> None:
    text = (
        f"{function} returns nothing and changes `{name}`, but each worker changes its own copy. "
        f"The notebook's `{name}` stays as it was."
    )
    fix = "return the value, and collect it in the cell: values = pool.map(function, items)"
    if function.isidentifier():
        fix = fix.replace("function", function)
    journal.finding("change_not_returned", text, fix, about=(function, name))
