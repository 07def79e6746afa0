"""Describe the program that runs the user's code: a kernel, a worker or a script.

The lower layers read `host`, and so need not import IPython or know which of these they are in.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from threading import get_ident
from typing import Any, Literal, TypeVar

from mpnb.base.messages import Ask

FrontEnd = Literal["notebook", "terminal", "script"]
Block = TypeVar("Block")

_origin_ids = itertools.count(1)


class Origin:
    """The cell that submitted some work, and so the place where that work's output belongs.

    This base class writes to `sys.stdout` and `sys.stderr`. The extension has a subclass for cells.
    """

    cell: int | None = None
    was_interrupted = False
    has_bar = has_dashboard = False  # Whether it shows progress already.

    def __init__(self) -> None:
        self.id = next(_origin_ids)
        # The cell's own displays that stay when a worker clears its output, by any key.
        self.pinned: dict[object, dict[str, Any]] = {}

    @property
    def can_clear(self) -> bool:
        """Whether output that has been shown can be taken back."""
        return False

    def has_shown(self, earlier: Origin) -> bool:
        """Whether whoever runs this cell also sees what is now sent to that earlier one."""
        return True

    def send(self, kind: str, content: dict[str, Any]) -> None:
        """Show a message of Jupyter's protocol. Here only its plain text can be shown."""
        if text := content.get("data", {}).get("text/plain"):
            self.write("stdout", f"{text}\n")

    def write(self, stream: str, text: str) -> None:
        """Write to "stdout" or "stderr". A closed stream is ignored, and odd text is escaped."""
        file = getattr(sys, stream)
        with contextlib.suppress(OSError, ValueError):
            try:
                file.write(text)
            except UnicodeEncodeError as error:
                encoding = getattr(file, "encoding", error.encoding)
                file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()


class Host:
    """This process's surroundings, with the values that suit a plain script.

    The extension and a worker's start-up each replace the attributes that differ for them.
    """

    def __init__(self) -> None:
        self.main_namespace: dict[str, Any] = vars(sys.modules["__main__"])
        self.hidden: dict[str, object] = {}  # The shell's own variables, such as `In` and `exit`.
        self._origin = Origin()
        self.origins: dict[int, Origin] = {}  # By thread, while subshells run cells side by side.
        self.front_end: FrontEnd = "script"  # A worker has its parent's.
        self.limits_output = True  # A notebook's page cannot take a flood. A script's output can.
        self.cell_numbers: dict[str, int] = {}  # By the file name that the shell made up for each.
        # In a worker: sends a request to the process that started it, and returns the answer.
        self.ask: Ask | None = None
        # In a worker on a cluster: the folder in which its machine keeps the kernel's large data.
        self.cluster_folder: str | None = None

    @property
    def origin(self) -> Origin:
        """The cell that this thread is running, or else the latest."""
        return self.origins.get(get_ident(), self._origin)

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._origin = origin
        self.origins.pop(get_ident(), None)

    @property
    def in_worker(self) -> bool:
        return self.ask is not None

    @property
    def on_cluster(self) -> bool:
        """Whether this is a worker whose parent is on another machine."""
        return self.cluster_folder is not None

    @property
    def ask_here(self) -> Ask | None:
        """`ask`, for a request about processes, files or handles, which mean nothing elsewhere."""
        return None if self.on_cluster else self.ask

    def innermost(self, blocks: list[tuple[Block, int]]) -> Block | None:
        """Return the last of these `with` blocks, each with its thread, that covers this thread.

        A block covers helper threads too, but not a cell that another subshell is running.
        """
        thread = get_ident()
        covering = (b for b, owner in blocks[::-1] if owner == thread or thread not in self.origins)
        return next(covering, None)


host = Host()

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def without_debugger() -> contextlib.AbstractContextManager[object]:
    """Return a context in which Jupyter's debugger leaves new interpreters alone.

    Otherwise the debugger would run each one under itself, where it would wait for a client.
    """
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    return skip()


def is_mpnb_file(filename: str) -> bool:
    """Whether this file is part of mpnb."""
    return filename.startswith(_PACKAGE)


def place(filename: str, line: int | None) -> str:
    """Name a line as the user knows it: "cell 3, line 12", or by its file if it is in no cell."""
    cell = host.cell_numbers.get(filename)
    return f"{filename if cell is None else f'cell {cell}'}, line {line}"
