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
_DATA_PACKAGES = "builtins", "collections", "numpy", "pandas", "pyarrow"
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
# The instructions that end a statement or a test: by a store, by dropping a value, or otherwise.
_STORES, _DROPS = ("STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL"), ("POP_TOP", "RETURN_")
_OTHER_ENDS = "STORE_", "POP_JUMP", "JUMP_IF", "FOR_ITER"

# On a cluster: the tensors among the running task's arguments, each with its version on arrival.
copied_tensors: list[tuple[Any, int]] = []


@functools.lru_cache(maxsize=64)
def _only_written(code: CodeType) -> frozenset[str]:
    """Return the globals that the code names only in statements such as `results.append(x)`."""
    written, consulted = set[str](), set[str]()
    named: list[str] = []  # In this statement.
    has_mutator = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation == "LOAD_GLOBAL":
            named.append(instruction.argval)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            has_mutator |= instruction.argval in _MUTATORS
        elif operation.startswith(_STORES + _DROPS + _OTHER_ENDS):
            if operation.startswith(_STORES):
                written.update(named)
            elif operation.startswith(_DROPS) and has_mutator:
                written.update(named[:1])
                consulted.update(named[1:])
            else:
                consulted.update(named)
            named, has_mutator = [], False
    return frozenset(written - consulted)


class _DataFingerprinter(Fingerprinter):
    """Reads only plain data, so it runs no one's pickling code.

    An array that does not own its memory is left out too, since the notebook may share that.
    """

    def reducer_override(self, value: object) -> Any:
        is_data = str(type(value).__module__).partition(".")[0] in _DATA_PACKAGES
        if is_data and not is_foreign_memory(value):
            return super().reducer_override(value)
        return str, (0,)


def _state_of(value: Any) -> object:
    """Return something that differs once the value has changed. A large one gives its length."""
    if type(value) in _NUMBERS:
        return repr(value)
    size = len(value) if getattr(value, "ndim", 1) else 0
    digest = Digest()
    try:
        _DataFingerprinter(digest).dump(value if size < 10_000 else None)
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

    def check(results: list[object]) -> None:
        if all(result is None for result in results):
            for name, state in before.items():
                if _is_plain(value := namespace.get(name)) and _state_of(value) != state:
                    _report(function.__name__, name)

    return check if before else None


def check_copied_tensors() -> None:
    """Report a task that has written to a tensor which, on one machine, would have been shared."""
    if any(tensor._version != version for tensor, version in copied_tensors):
        text = (
            "A task changed a tensor that it was given. On a cluster that is a copy, so the "
            "notebook's stays as it was."
        )
        journal.finding("change_not_returned", text, "if the notebook needs it, return the tensor")
    copied_tensors.clear()


def _report(function: str, name: str) -> None:
    text = (
        f"{function} returns nothing and changes `{name}`, but each worker changes its own copy. "
        f"The notebook's `{name}` stays as it was."
    )
    fix = "return the value, and collect it in the cell: values = pool.map(function, items)"
    if function.isidentifier():
        fix = fix.replace("function", function)
    journal.finding("change_not_returned", text, fix, about=(function, name))
