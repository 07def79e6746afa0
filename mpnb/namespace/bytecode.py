"""Finds the globals that a piece of code reads, and passes the source of cells to workers."""

from __future__ import annotations

import dis
import itertools
import linecache
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import NamedTuple

from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.namespace import scripts

_WORD = re.compile(r"[^\W\d]\w*")
_AT_WORD = re.compile(r"@([^\W\d]\w*)")
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_IMPORT_ERRORS = "ImportError", "ModuleNotFoundError", "Exception"

# Ways of reading a global that bytecode does not spell out.
EVALUATES, INDEXES_GLOBALS, QUERIES, LISTS_SUBCLASSES = "eval", "globals", "query", "subclasses"
_LOOKUP_BY_NAME = {"eval": EVALUATES, "exec": EVALUATES, "globals": INDEXES_GLOBALS}
_LOOKUP_BY_ATTRIBUTE = {
    "f_globals": INDEXES_GLOBALS,
    "__globals__": INDEXES_GLOBALS,
    "query": QUERIES,
    "eval": QUERIES,
    "__subclasses__": LISTS_SUBCLASSES,
}


@dataclass
class Reads:
    """What some code may need from the notebook."""

    names: set[str] = field(default_factory=set)  # The globals that it loads or deletes.
    candidates: set[str] = field(default_factory=set)  # Words in strings, which may be names.
    stores: set[str] = field(default_factory=set)  # The globals that it assigns.
    lookups: set[str] = field(default_factory=set)  # `EVALUATES` and the like.
    queried: set[str] = field(default_factory=set)  # Words after an `@`, as in a pandas query.
    packages: set[str] = field(default_factory=set)  # That it needs, of which the user's matter.
    optional: set[str] = field(default_factory=set)  # Those that it is ready to do without.

    def add(self, other: Reads) -> None:
        self.names |= other.names
        self.candidates |= other.candidates
        self.stores |= other.stores
        self.lookups |= other.lookups
        self.queried |= other.queried
        self.packages |= other.packages
        self.optional |= other.optional

    def add_text(self, constant: object, *, words: bool = True) -> None:
        """Take the words in a constant's strings as candidates.

        Without `words`, a string that is one word is taken for a key, and not for a formula.
        """
        if isinstance(constant, str) and len(constant) < 10_000:
            if not words and constant.isidentifier():
                return
            self.candidates.update(_WORD.findall(constant))
            self.queried.update(query_names(constant))
        elif isinstance(constant, tuple | frozenset):
            for part in constant:
                self.add_text(part, words=words)

    def in_script(self, script: scripts.Script) -> Reads:
        """Return these reads with a script's prefix on each name.

        Code that uses `eval` or `globals()` is taken to read all of the script's names.
        """

        def qualified(names: Iterable[str]) -> set[str]:
            return {script.prefix + name for name in names}

        blind = self.lookups & {EVALUATES, INDEXES_GLOBALS}
        return Reads(
            names=qualified(self.names) | (script.names() if blind else set()),
            candidates=qualified(self.candidates),
            stores=qualified(self.stores),
            lookups=self.lookups - blind,
            queried=qualified(self.queried),
            packages=self.packages,
        )


def query_names(text: str) -> list[str]:
    """Return the variables in a pandas expression such as `amount > @cutoff`."""
    return _AT_WORD.findall(text)


_reads: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def reads_of(code: CodeType) -> Reads:
    """Return what some code and the code nested in it read. It is cached, so do not change it."""
    if (reads := _reads.get(code)) is not None:
        return reads
    reads = Reads()
    indexes = not {"vars", "__dict__"}.isdisjoint(code.co_names)
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        operation, argument = instruction.opname, instruction.argval
        if operation in _LOADS:
            reads.names.add(argument)
            if argument in _LOOKUP_BY_NAME:
                reads.lookups.add(_LOOKUP_BY_NAME[argument])
        elif operation == "IMPORT_NAME":
            reads.packages.add(argument.partition(".")[0])
        elif operation == "STORE_GLOBAL":
            reads.stores.add(argument)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and argument in _LOOKUP_BY_ATTRIBUTE:
            lookup = _LOOKUP_BY_ATTRIBUTE[argument]
            # A call with no argument, as `model.eval()` is, has no expression to evaluate.
            is_bare_call = following.opname in ("PRECALL", "CALL") and not following.arg
            if not (lookup == QUERIES and is_bare_call):
                reads.lookups.add(lookup)
        elif operation in ("LOAD_CONST", "RETURN_CONST"):  # Which a docstring never is.
            reads.add_text(argument, words=indexes)
    if not reads.names.isdisjoint(_IMPORT_ERRORS):
        reads.optional |= reads.packages
    if "__name__" in reads.names and "modules" in code.co_names:  # `sys.modules[__name__]`
        reads.lookups.add(INDEXES_GLOBALS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            reads.add(reads_of(constant))
    _reads[code] = reads
    return reads


def reads_of_function(function: FunctionType) -> Reads:
    """Return what a function reads from the notebook or its script. Do not change the result."""
    if function.__globals__ is host.main_namespace:
        return reads_of(function.__code__)
    script = scripts.of_function(function)
    return reads_of(function.__code__).in_script(script) if script else Reads()


def line_reading(code: CodeType, name: str) -> int | None:
    """Return the number of a line on which this code, or code nested in it, reads the global."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LOADS and instruction.argval == name and instruction.positions:
            return instruction.positions.lineno
    inner = (line_reading(c, name) for c in code.co_consts if isinstance(c, CodeType))
    return next((line for line in inner if line), None)


class Source(NamedTuple):
    filename: str
    lines: list[str]
    cell: int | None


class FetchSource(Request[Source | None]):
    """Asks the parent for the text of a cell, which a task does not carry."""

    filename: str

    def answer(self) -> Source | None:
        return source_of(self.filename) or (host.ask(self) if host.ask else None)


def source_of(filename: str) -> Source | None:
    """Return a file's source if that exists only in this process's memory, as a cell's does."""
    entry = linecache.cache.get(filename, ())
    if len(entry) == 4 and (entry[1] is None or filename in host.cell_numbers):
        return Source(filename, entry[2], host.cell_numbers.get(filename))
    return None


def adopt_source(source: Source | None) -> None:
    """Put another process's source in `linecache`, for tracebacks and `inspect` to find."""
    if source:
        filename, lines, cell = source
        linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
        if cell is not None:
            host.cell_numbers[filename] = cell
