"""Lists a code object's instructions, without what depends on its lines and its surroundings.

The compiler adds padding for each line, joins some instructions that are on one line, and calls a
module's function in another way if the import is in the same file.
"""

from __future__ import annotations

import bisect
import dis
import itertools
import re
from types import CodeType

Step = tuple[str, object]

_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _steps_of(instruction: dis.Instruction, code: CodeType) -> list[Step]:
    name = instruction.opname.replace("_BORROW", "")
    if name in _PADDING:
        return []
    if len(joined := re.findall("(?:LOAD|STORE)_FAST", name)) == 2:
        return list(zip(joined, instruction.argval, strict=True))
    if instruction.opcode in dis.hasconst:  # `argval` lacks a call's keywords on Python 3.11.
        return [(name, code.co_consts[instruction.arg or 0])]
    return [(_SAME_AS.get(name, name), instruction.argval)]


def of_code(code: CodeType) -> tuple[list[Step], list[tuple[int, int, int, int]]]:
    """Return the steps, and the exception handlers. Both give places as numbers of steps."""
    bytecode = dis.Bytecode(code)
    found = [
        (instruction, step)
        for instruction, following in itertools.pairwise([*bytecode, None])
        if instruction and not (following and following.argval == "__firstlineno__")
        for step in _steps_of(instruction, code)
    ]
    offsets = [instruction.offset for instruction, _ in found]

    def place(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    steps = [
        (step[0], place(instruction.argval)) if instruction.opcode in _JUMPS else step
        for instruction, step in found
    ]
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = [(place(e.start), place(e.end), place(e.target), e.depth) for e in entries]
    return steps, [handler for handler in handlers if handler[0] < handler[1]]
