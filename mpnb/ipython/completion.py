"""Tab completion of `%mpnb`'s commands and their arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import patcher

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def install(shell: InteractiveShell, commands: Mapping[str, Sequence[str]]) -> None:
    """`commands` gives the choices for each one's argument. An expression is left to IPython."""

    def complete(_shell: object, event: Any) -> list[str] | None:
        text = event.text_until_cursor
        typed = text.split()[1 : None if text[-1].isspace() else -1]
        if len(typed) > 1 or not any(character.isspace() for character in text.lstrip()):
            return None
        return list(commands.get(typed[0], ()) if typed else commands) or None

    shell.set_hook("complete_command", complete, str_key="%mpnb")
    completers = shell.strdispatchers["complete_command"].strs
    patcher.record("the completer of %mpnb", lambda: completers.pop("%mpnb", None))
