"""Finds and wraps the cells that need an event loop, which a kernel always has running."""

from __future__ import annotations

import ast
import inspect
import symtable
import textwrap

from mpnb.cli.export.layout import Edit, block, edited
from mpnb.cli.export.magics import CannotExport
from mpnb.namespace import syntax

_NEED_A_LOOP = {"create_task", "ensure_future", "get_running_loop", "get_event_loop"}
_RUN_A_LOOP = {"asyncio.run", "run_until_complete", "run_forever"}


def needs_a_loop(code: str) -> bool:
    """Whether a cell awaits at its top level, or uses a loop that it does not run itself."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if compile(code, "", "exec", flags, dont_inherit=True).co_flags & inspect.CO_COROUTINE:
        return True
    calls = (n.func for n in syntax.run_at_once(ast.parse(code)) if isinstance(n, ast.Call))
    names = set(map(ast.unparse, calls))
    names |= {name.rpartition(".")[2] for name in names}
    return bool(names & _NEED_A_LOOP) and not names & _RUN_A_LOOP


def as_coroutine(code: str, name: str) -> str:
    """Wrap a cell in an `async def` of this name, followed by the call that runs it.

    The cell's variables are declared global, where workers and later cells find them.
    """
    edits: list[Edit] = []
    for node in syntax.outside_definitions(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            raise CannotExport("it has both `await` and `import *`: give each a cell of its own")
        if isinstance(node, ast.AnnAssign) and node.simple:  # A global cannot be annotated there.
            plain = ast.Assign([node.target], node.value, lineno=0) if node.value else ast.Pass()
            edits.append((node, ast.unparse(plain)))
    code = edited(code, edits)
    heading = f"async def {name}():"
    # Python's own symbol table says which names would be local to the function.
    module = symtable.symtable(block(heading, code), "", "exec")
    [scope] = (child for child in module.get_children() if child.get_name() == name)
    local_names = [symbol.get_name() for symbol in scope.get_symbols() if symbol.is_local()]
    names = ", ".join(sorted(local_names))
    declarations = [
        f"global {line.rstrip(',')}" for line in textwrap.wrap(names, 80, break_long_words=False)
    ]
    function = block(heading, "\n".join([*declarations, code]))
    return f"{function}\n\n\nmpnb.script.run_async({name}())"
