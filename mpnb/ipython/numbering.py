"""Works out which cell each of the shell's made-up file names stands for."""

from __future__ import annotations

import linecache
from typing import TYPE_CHECKING

from mpnb.base.patching import Stock, patcher

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def cell_numbers(shell: InteractiveShell) -> dict[str, int]:
    """Return a table from file name to cell number, which stays current as cells run.

    IPython keeps one from version 8. Colab has version 7, so there it is built from the history,
    and a patch adds each new cell.
    """
    numbers: dict[str, int] | None = getattr(shell.compile, "_filename_map", None)
    if numbers is not None:
        return numbers
    history = {text.strip(): n for n, text in enumerate(shell.history_manager.input_hist_parsed)}
    earlier = getattr(linecache, "_ipython_cache", {})
    table = {name: history.get("".join(entry[2]).strip(), 0) for name, entry in earlier.items()}

    def cache(stock: Stock, compiler: object, code: str, number: int = 0, **details: object) -> str:
        name: str = stock(compiler, code, number, **details)
        table[name] = number
        return name

    patcher.wrap("IPython.core.compilerop", "CachingCompiler.cache", cache)
    return table
