"""Records the cells that have run, and what their syntax trees show that they import and assign."""

from __future__ import annotations

import ast
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from mpnb.base.host import host
from mpnb.namespace import syntax

ASYNC_CELL = "_cell_"  # In an exported script, begins the name of a cell that awaits.
_SEARCHED = 200  # How many of the latest cells `last_cell_naming` looks in.
# Modules, attributes and keywords which suggest that the notebook will start workers.
_SIGNS_OF_WORKERS = {
    "multiprocessing", "multiprocess", "ProcessPoolExecutor", "DataLoader", "process_map",
    "num_workers", "num_proc", "dataloader_num_workers", "AsyncVectorEnv", "nprocs",
    "PyDataset", "use_multiprocessing",
}  # fmt: skip


@dataclass(eq=False, repr=False)
class Cell:
    """One run of a cell."""

    order: int  # Its index in `Record.cells`.
    number: int | None  # As the user sees it.
    source: Callable[[], str]  # As Python. Working that out is slow, and seldom needed.
    binds: set[str] = field(default_factory=set)  # The globals that it assigns, or assigns into.
    lines_that_started_workers: set[int] = field(default_factory=set)
    thread: int = field(default_factory=threading.get_ident)  # Each subshell has its own.
    failed_at: int | None = None  # The line that raised an exception.
    parsed: list[ast.stmt] | None = None

    def statements(self) -> list[ast.stmt]:
        """Return the top-level statements that come before any failure."""
        if self.parsed is None:
            try:
                self.parsed = ast.parse(self.source()).body
            except SyntaxError:
                self.parsed = []
        stop = self.failed_at or sys.maxsize
        return [node for node in self.parsed if (node.end_lineno or 0) < stop]

    def started_workers(self, node: ast.stmt) -> bool:
        first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
        last = node.end_lineno or first
        return any(first <= line <= last for line in self.lines_that_started_workers)


def _uses_joblib(node: ast.AST) -> bool:
    """Whether a node suggests joblib's workers. A bare `import joblib` is mostly for files."""
    if type(node) is ast.keyword:
        return node.arg == "n_jobs" and getattr(node.value, "value", 0) not in (1, None)
    if type(node) is ast.ImportFrom and node.module in ("joblib", "sklearn.utils.parallel"):
        return any(alias.name == "Parallel" for alias in node.names)
    return type(node) is ast.Attribute and syntax.dotted(node) == ("joblib", "Parallel")


class Record:
    """What is known of all the cells so far. There is one, `record`."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}  # Names that may be of modules, in the cells' order.
        self.cells: list[Cell] = []
        self.running: list[Cell] = []
        self.last_mention: dict[str, tuple[int, int]] = {}  # Outside definitions: order and line.
        self.revision = 0  # Goes up when a living worker has something to catch up on.
        self.looks_parallel = False
        self.looks_like_joblib = False
        self.script: str | None = None  # The file whose parts are the cells, if there is no shell.

    def begin(self, number: int | None, source: Callable[[], str]) -> Cell:
        cell = Cell(len(self.cells), number, source)
        self.cells.append(cell)
        self.running.append(cell)
        return cell

    def end(self, cell: Cell) -> None:
        """Note that a cell has ended, and with it any that its thread began later."""
        if cell in self.running:
            since = self.running[self.running.index(cell) :]
            for ended in (each for each in since if each.thread == cell.thread):
                self.running.remove(ended)

    def current(self) -> Cell | None:
        """Return the cell that this thread is running, or else the latest that is running."""
        running = list(self.running)
        own = [cell for cell in running if cell.thread == threading.get_ident()]
        cells = own or running
        return cells[-1] if cells else None

    def read(self, tree: ast.AST) -> None:
        """Note the imports, assignments and signs of workers in code of the current cell."""
        cell = self.current() or Cell(len(self.cells), None, str)
        self._read(tree, cell, top=True)

    def read_imports(self, tree: ast.AST) -> None:
        """Note the imports of code that is not a cell's."""
        for node in ast.walk(tree):
            if isinstance(node, syntax.Import):
                self._read_import(node, Cell(0, None, str), top=False)

    def _read(self, node: ast.AST, cell: Cell, top: bool) -> None:
        """Read a node and all below it. `top` is whether it is outside every definition."""
        if type(node) is ast.Name:
            if top:
                self.last_mention[node.id] = cell.order, node.lineno
                if type(node.ctx) is ast.Store:
                    cell.binds.add(node.id)
            return
        if type(node) is ast.Constant:
            return
        if _uses_joblib(node):
            self.looks_like_joblib = self.looks_parallel = True
        if isinstance(node, syntax.Import):
            self._read_import(node, cell, top)
        elif isinstance(node, syntax.Definition | ast.Lambda):
            if top and not isinstance(node, ast.Lambda):
                cell.binds.add(node.name)
            top = False
        elif isinstance(node, ast.Attribute | ast.Subscript):
            self.looks_parallel |= getattr(node, "attr", "") in _SIGNS_OF_WORKERS
            self._read_target(node, cell, top)
        elif isinstance(node, ast.Call):
            self.looks_parallel |= any(word.arg in _SIGNS_OF_WORKERS for word in node.keywords)
        for child in ast.iter_child_nodes(node):
            self._read(child, cell, top)

    def _read_import(self, node: syntax.Import, cell: Cell, top: bool) -> None:
        base = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            full = f"{base}.{alias.name}".strip(".")
            self.looks_parallel |= not _SIGNS_OF_WORKERS.isdisjoint(full.split("."))
            # An import inside a function counts too, if it turns out to have run.
            self.imports.update(dict.fromkeys(filter(None, (base, full))))
            if top:
                cell.binds.update(syntax.names_bound(alias))
        self.revision += 1

    def _read_target(self, node: ast.Attribute | ast.Subscript, cell: Cell, top: bool) -> None:
        if top and isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            self.last_mention[f"{node.value.id}.{node.attr}"] = cell.order, node.lineno
        if top and not isinstance(node.ctx, ast.Load):
            cell.binds.update((syntax.dotted(syntax.container(node)) or ())[:1])

    def note_import(self, name: str) -> None:
        """Note an import that ran, whether or not a cell's text shows it."""
        if name not in self.imports:
            self.imports[name] = None
            self.revision += 1

    def last_cell_naming(self, names: set[str]) -> int | None:
        """Return the number of the last cell to assign or call anything of one of these names."""
        for cell in reversed(self.cells[-_SEARCHED:]):
            for node in (node for statement in cell.statements() for node in ast.walk(statement)):
                used = node.func if isinstance(node, ast.Call) else node
                is_call = used is not node
                is_changed = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
                name = used.attr if isinstance(used, ast.Attribute) else getattr(used, "id", None)
                if (is_call or is_changed) and name in names:
                    return cell.number
        return None

    def note_workers_started(self) -> None:
        """Mark the cell's running line, so that `%%spawn_safe` never has a worker repeat it."""
        if (cell := self.current()) and (frame := running_cell_frame()):
            cell.lines_that_started_workers.add(frame.f_lineno)


def running_cell_frame() -> FrameType | None:
    """Return the innermost frame of this thread that is running a cell's top-level code."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        is_function_or_class = code.co_flags & inspect.CO_OPTIMIZED or code.co_name.isidentifier()
        if code.co_filename in host.cell_numbers and not is_function_or_class:
            return frame
        if code.co_filename == record.script and code.co_name.startswith(("<module>", ASYNC_CELL)):
            return frame
        frame = frame.f_back
    return None


record = Record()
