"""What the cells have done to the process, read from each one's syntax tree just before it runs."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import NamedTuple

from mpnb.base.host import host
from mpnb.transfer import syntax

Path = tuple[str, ...]
ASSIGNED, EDITED = "assigned", "edited"
CALLED, DECORATOR, BASE = "called", "decorator", "base"
SOUNDS_LIKE_REGISTERING = re.compile("regist|patch|plugin|implements|hook", re.IGNORECASE).search

_EDITING_METHODS = {
    "add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "pop",
    "popitem", "remove", "reverse", "setdefault", "sort", "update",
}  # fmt: skip
_SIGNS_OF_WORKERS = {
    "multiprocessing", "multiprocess", "ProcessPoolExecutor", "DataLoader", "process_map",
    "num_workers", "num_proc", "dataloader_num_workers", "AsyncVectorEnv", "nprocs",
}  # fmt: skip
_ADDING = ("add", "attach", "install", "set_", "subscribe", "use")
_KEEP_NOTHING = {"abc", "contextlib", "dataclasses", "enum", "functools", "itertools", "typing"}


@dataclass(eq=False)
class Cell:
    order: int
    number: int | None
    source: Callable[[], str]  # As Python. Working that out is slow, and seldom needed.
    binds: set[str] = field(default_factory=set)
    lines_that_started_workers: set[int] = field(default_factory=set)
    failed_at: int | None = None
    parsed: list[ast.stmt] | None = None

    def statements(self) -> list[ast.stmt]:
        """Those that ran."""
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


@dataclass
class Facts:
    """The part of the record that a worker needs too, for workers of its own."""

    imports: dict[str, None] = field(default_factory=dict)
    aliases: dict[str, Path] = field(default_factory=dict)  # Variables that stand for a library's.
    edits: dict[tuple[Path, str], int] = field(default_factory=dict)  # With the last cell's order.
    calls: dict[Path, tuple[int, str]] = field(default_factory=dict)  # With the order and place.


class Site(NamedTuple):
    """A place where a library is shown a definition of the notebook's, which it may keep."""

    how: str
    receiver: Path
    subjects: tuple[Path, ...] = ()  # What it is told to put the definition on, as `@patch` is.


class Record:
    def __init__(self) -> None:
        self.facts = Facts()
        self.cells: list[Cell] = []
        self.running: list[Cell] = []
        self.last_mention: dict[str, tuple[int, int]] = {}  # Outside definitions: order and line.
        self.sites: dict[Site, int] = {}  # With the last cell's order.
        self.defined = {"<lambda>"}  # The names of functions and classes.
        self.handed_over: set[str] = set()  # Those that were an argument at a site.
        self.revision = 0  # Goes up when a living worker has something to catch up on.
        self.looks_parallel = False

    def begin(self, number: int | None, source: Callable[[], str]) -> Cell:
        cell = Cell(len(self.cells), number, source)
        self.cells.append(cell)
        self.running.append(cell)
        return cell

    def end(self, cell: Cell) -> None:
        if cell in self.running:
            del self.running[self.running.index(cell) :]

    def read(self, tree: ast.AST) -> None:
        cell = self.running[-1] if self.running else Cell(len(self.cells), None, str)
        self._read(tree, cell, top=True)

    def _read(self, node: ast.AST, cell: Cell, top: bool) -> None:
        if type(node) is ast.Name:
            if top:
                self.last_mention[node.id] = cell.order, node.lineno
                if type(node.ctx) is ast.Store:
                    cell.binds.add(node.id)
                    self.facts.aliases.pop(node.id, None)
            return
        if type(node) is ast.Constant:
            return
        if isinstance(node, syntax.Import):
            self._read_import(node, cell, top)
        elif isinstance(node, syntax.Definition | ast.Lambda):
            if not isinstance(node, ast.Lambda):
                self._read_definition(node, cell, top)
            top = False
        elif isinstance(node, ast.Attribute | ast.Subscript):
            self._read_target(node, cell, top)
        elif isinstance(node, ast.Call):
            self._read_call(node, cell)
        for child in ast.iter_child_nodes(node):
            self._read(child, cell, top)
        if top and isinstance(node, ast.Expr | ast.Assign):
            self._read_statement(node, cell)

    def _read_import(self, node: syntax.Import, cell: Cell, top: bool) -> None:
        base = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            full = f"{base}.{alias.name}".strip(".")
            self.looks_parallel |= not _SIGNS_OF_WORKERS.isdisjoint(full.split("."))
            # An import inside a function counts too, if it turns out to have run.
            self.facts.imports.update(dict.fromkeys(filter(None, (base, full))))
            [name] = syntax.names_bound(alias)
            path = tuple(full.split(".")) if base or alias.asname else (name,)
            if top:
                cell.binds.add(name)
            if top or name not in host.main_namespace:
                self.facts.aliases[name] = path
        self.revision += 1

    def _resolve(self, node: ast.AST) -> Path | None:
        """A path from a library if we know one, else from the notebook, as `__main__`."""
        if (path := syntax.dotted(node)) is None or path[0] in ("self", "cls"):
            return None
        return self.facts.aliases.get(path[0], ("__main__", path[0])) + path[1:]

    def _edit(self, path: Path | None, how: str, cell: Cell) -> None:
        if path:
            self.facts.edits[path, how] = cell.order
            self.revision += path[0] != "__main__"

    def _read_target(self, node: ast.Attribute | ast.Subscript, cell: Cell, top: bool) -> None:
        if top and isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            self.last_mention[f"{node.value.id}.{node.attr}"] = cell.order, node.lineno
        if not isinstance(node.ctx, ast.Load):
            reached = syntax.container(node)
            self._edit(self._resolve(reached), ASSIGNED if reached is node else EDITED, cell)
            if top:
                cell.binds.update((syntax.dotted(reached) or ())[:1])

    def _read_call(self, node: ast.Call, cell: Cell) -> None:
        function = node.func
        name = getattr(function, "attr", None) or getattr(function, "id", "")
        self.looks_parallel |= any(keyword.arg in _SIGNS_OF_WORKERS for keyword in node.keywords)
        if node.args or node.keywords:
            self._read_handover(node, name, cell)
        if isinstance(function, ast.Attribute) and name in _EDITING_METHODS:
            self._edit(self._resolve(syntax.container(function.value)), EDITED, cell)
        elif name in ("setattr", "delattr") and len(node.args) > 1:
            owner, attribute = self._resolve(node.args[0]), getattr(node.args[1], "value", None)
            if owner and isinstance(attribute, str):
                self._edit((*owner, attribute), ASSIGNED, cell)

    def _note_site(self, how: str, receiver: ast.AST, parts: list[ast.expr], cell: Cell) -> None:
        if (path := self._resolve(receiver)) is None or path[0] in _KEEP_NOTHING:
            return
        if path[0] == "__main__" and path[1] in vars(builtins):
            return
        names = (n for p in parts for n in ast.walk(p) if isinstance(n, ast.Name | ast.Attribute))
        subjects = tuple(filter(None, map(self._resolve, names)))
        self.sites[Site(how, path, subjects)] = cell.order
        # Not for `pool.map(f, …)` or `Process(target=f)`, which would make every pool catch up.
        self.revision += bool(
            how != CALLED or SOUNDS_LIKE_REGISTERING(path[-1]) or _may_be_users(path)
        )

    def _read_definition(self, node: syntax.Definition, cell: Cell, top: bool) -> None:
        if top:
            cell.binds.add(node.name)
            self.defined.add(node.name)
        annotations: list[ast.expr] = []
        if isinstance(node, ast.ClassDef):
            for base in [*node.bases, *(keyword.value for keyword in node.keywords)]:
                self._note_site(BASE, syntax.container(base), [], cell)
        elif node.decorator_list:
            first = [*node.args.posonlyargs, *node.args.args][:1]
            annotations = [argument.annotation for argument in first if argument.annotation]
        for decorator in node.decorator_list:
            if isinstance(decorator, ast.Call):
                self._note_site(DECORATOR, decorator.func, [*decorator.args, *annotations], cell)
            else:
                self._note_site(DECORATOR, decorator, annotations, cell)

    def _read_handover(self, node: ast.Call, name: str, cell: Cell) -> None:
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        handed = {
            "<lambda>" if type(part) is ast.Lambda else getattr(part, "id", "")
            for part in (getattr(argument, "func", argument) for argument in arguments)
        } & self.defined
        adds = name.startswith(_ADDING) and _may_be_users(self._resolve(node.func))
        if handed or adds or SOUNDS_LIKE_REGISTERING(name):
            self.handed_over |= handed
            call = node.func if isinstance(node.func, ast.Call) else node  # As in `register(a)(b)`.
            self._note_site(CALLED, call.func, call.args[:1], cell)

    def _read_statement(self, node: ast.Expr | ast.Assign, cell: Cell) -> None:
        called = isinstance(node.value, ast.Call)
        path = self._resolve(node.value.func if isinstance(node.value, ast.Call) else node.value)
        if path is None or path[0] == "__main__":
            return
        if isinstance(node, ast.Assign) and not called:
            self.facts.aliases.update((t.id, path) for t in node.targets if isinstance(t, ast.Name))
        elif called and (isinstance(node, ast.Expr) or _sounds_like_setup(path[-1])):
            place = f"cell {cell.number}, line {node.lineno}" if cell.number else "a cell"
            self.facts.calls[path] = cell.order, place

    def note_workers_started(self) -> None:
        if self.running and (frame := running_cell_frame()):
            self.running[-1].lines_that_started_workers.add(frame.f_lineno)


def _may_be_users(path: Path | None) -> bool:
    """Whether it leads into a module that is neither Python's nor installed."""
    if path is None:
        return False
    name = path[0]
    if name == "__main__":
        root = host.main_namespace.get(path[1])
        name = root.__module__ if type(root) is FunctionType else name
    if name == "__main__" or name in sys.stdlib_module_names:
        return False
    return "-packages" not in str(getattr(sys.modules.get(name), "__file__", ""))


def _sounds_like_setup(name: str) -> bool:
    return name.startswith(("init", "config", "set", "register", "load_", "connect", "login"))


def running_cell_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        is_top = frame.f_code.co_name.startswith(("<module>", "<cell line"))  # IPython 7's name.
        if is_top and frame.f_code.co_filename in host.cell_numbers:
            return frame
        frame = frame.f_back
    return None


record = Record()
