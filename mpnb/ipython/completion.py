"""Tab completion of `%mpnb`'s commands and their arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock, patcher

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

Commands = Mapping[str, Sequence[str] | None]  # The choices of argument, or None for an expression.

_LINE = re.compile(r"\s*%mpnb +(?:(\S+) +)?(.*)")


def _choices(commands: Commands, line: str) -> tuple[list[str] | None, str] | None:
    """For one of our lines: what could replace its last part, and that part."""
    if not (match := _LINE.fullmatch(line)):
        return None
    command, typed = match.groups()
    choices = commands.get(command, ()) if command else commands
    return None if choices is None else [c for c in choices if c.startswith(typed)], typed


def _completions(commands: Commands, stock: Stock, text: str, offset: int) -> Iterator[Any]:
    """IPython would read the line as Python, and add its keywords."""
    from IPython.core.completer import Completion

    if not (found := _choices(commands, text[:offset].rpartition("\n")[2])):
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
        """For front ends that use the older interface, as Colab does."""
        found = _choices(commands, event.text_until_cursor)
        return found[0] if found else None

    shell.set_hook("complete_command", complete, str_key="%mpnb")
    hooks = shell.strdispatchers["complete_command"].strs
    patcher.record("the completer of %mpnb", lambda: hooks.pop("%mpnb", None))
