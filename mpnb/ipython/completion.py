"""Completes `%mpnb`'s commands and their arguments when the user presses Tab."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock, patcher

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# It gives the choices for each command's argument, or None for one that takes an expression.
Commands = Callable[[], Mapping[str, Sequence[str] | None]]

_LINE = re.compile(r"\s*%mpnb +(?:(\S+) +)?(.*)")


def _choices(commands: Commands, line: str) -> tuple[list[str] | None, str] | None:
    """Return the completions for the last part of a `%mpnb` line, and that part.

    The completions are None if the part is an expression. For any other line, return None.
    """
    if not (match := _LINE.fullmatch(line)):
        return None
    command, typed = match.groups()
    choices = commands().get(command, ()) if command else commands()
    if choices is None:
        return None, typed
    return [choice for choice in choices if choice.startswith(typed)], typed


def _completions(commands: Commands, stock: Stock, text: str, offset: int) -> Iterator[object]:
    """Complete a `%mpnb` line, which IPython would read as Python and offer keywords for."""
    from IPython.core.completer import Completion

    line = text[:offset].rpartition("\n")[2]
    if not (found := _choices(commands, line)):
        yield from stock(text, offset)
        return
    choices, typed = found
    start = offset - len(typed)
    if choices is None:
        for each in stock(typed, len(typed)):
            yield Completion(start + each.start, start + each.end, each.text, type=each.type)
    for choice in choices or ():
        yield Completion(start, offset, choice, type="keyword")


def install(shell: InteractiveShell, commands: Commands) -> None:
    completer = shell.Completer
    patcher.set(
        completer, "completions", functools.partial(_completions, commands, completer.completions)
    )

    def complete(_shell: object, event: Any) -> list[str] | None:
        """Complete for front ends that use IPython's older interface, as Colab does."""
        found = _choices(commands, event.text_until_cursor)
        return found[0] if found else None

    shell.set_hook("complete_command", complete, str_key="%mpnb")
    hooks = shell.strdispatchers["complete_command"].strs
    patcher.record("the completer of %mpnb", lambda: hooks.pop("%mpnb", None))
