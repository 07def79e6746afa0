"""Names the function of an item, and makes the key of its input.

One call has one key, whether it came from `map`, `starmap`, `submit` or joblib.
"""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from mpnb.checkpoints.digests import Digester, are_atoms, bound_values
from mpnb.namespace import identity, ownership

# A lone integer, short arguments as text, or a digest. The second and later of equal inputs in a
# job pair that with their number.
Key = int | str | tuple[int | str, int]

_LONGEST_TEXT, _MOST_ARGUMENTS = 200, 10  # Of an input whose key is its text.
_SKLEARN, _SEARCHES = "sklearn.utils.parallel", "sklearn.model_selection."
# What scikit-learn's searches pass only for reporting. It differs when a grid is extended.
_SKLEARN_REPORTING = "split_progress", "candidate_progress", "caller", "callback_ctx", "verbose"


def _full_name(definition: Any) -> str:
    module = getattr(definition, "__module__", None)
    return ("" if module in ("__main__", None) else f"{module}.") + str(definition.__qualname__)


def _is_short(atom: Any) -> bool:
    if type(atom) is int:
        return atom.bit_length() <= 64
    return type(atom) not in (str, bytes) or len(atom) <= _LONGEST_TEXT


def is_failure(function: str, result: object) -> bool:
    """Whether a result stands for an error, as scikit-learn returns for a fit that raised."""
    return function.startswith(_SEARCHES) and type(result) is dict and bool(result.get("fit_error"))


class Callee:
    """What a job calls, taken apart into a name, some code, and the values that are bound to it.

    Those values, such as a partial's arguments or a method's object, count as part of each input.
    """

    def __init__(self, function: Any) -> None:
        self.bound: list[object] = []
        while True:
            if type(function) is functools.partial:
                self.bound.append((function.args, function.keywords))
                function = function.func
            elif type(function).__module__ == _SKLEARN:
                self.bound.append(getattr(function, "config", None))
                function = function.function
            else:
                break
        self.function = function
        self.is_local = False
        if type(function) is MethodType and identity.is_definition(function.__func__):
            self.bound.append(function.__self__)
            function = self.function = function.__func__
        elif not identity.is_definition(function) or function.__name__ == "<lambda>":
            self.bound.append(function)  # Its name does not tell it from others.
            self.function = None
        elif type(function) is FunctionType and "<locals>" in function.__qualname__:
            self.is_local = True
            self.bound.append(bound_values(function))
        has_name = identity.is_definition(function) or type(function) is BuiltinFunctionType
        self.name = _full_name(function if has_name else type(function))
        self._is_sklearns = self.name.startswith(_SEARCHES)

    def code(self, digester: Digester) -> object:
        """Return what counts in the function itself."""
        function = self.function
        if function is None:
            return None
        if self.is_local:
            return digester.code_of(function)
        is_installed = identity.is_importable(function) and not ownership.is_users_code(function)
        return function if is_installed else digester.body(function)

    def key(
        self, digester: Digester, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> int | str:
        """Return the key of one call. Raises `Unreadable`."""
        if self._is_sklearns:
            kwargs = {k: v for k, v in kwargs.items() if k not in _SKLEARN_REPORTING}
        if not kwargs and len(args) <= _MOST_ARGUMENTS and are_atoms(args):
            if len(args) == 1 and type(args[0]) is int:
                return args[0]
            if all(map(_is_short, args)):
                return ", ".join(map(ascii, args))
        return f"#{digester.digest((args, kwargs))}"
