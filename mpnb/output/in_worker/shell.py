"""Provides a worker's IPython shell, which formats its displays and runs its magics.

Importing this module imports IPython. A new interpreter makes its shell at first use, and a forked
one adapts the kernel's.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import re
import sys
import threading
import traceback
from types import ModuleType
from typing import Any

from IPython.core.builtin_trap import BuiltinTrap
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import DollarFormatter
from traitlets.config import Config

from mpnb.base import log
from mpnb.base.errors import message
from mpnb.base.host import host, is_mpnb_file, place
from mpnb.base.messages import Request
from mpnb.base.patching import Stock, patcher
from mpnb.output import display
from mpnb.state.receiver import asking_builtins, global_value

# IPython's magics that need nothing of the kernel: its variables, history, debugger or front end.
_PORTABLE_MAGICS = {"time", "timeit", "prun", "run", "pip", "conda", "mamba", "micromamba", "uv"}
_PORTABLE_MODULES = (".alias", ".magics.osm", ".magics.script", ".magics.display")
_FIGURE = "matplotlib.figure", "Figure"
_FIGURE_TYPES = {
    "png": "image/png", "retina": "image/png", "png2x": "image/png", "jpg": "image/jpeg",
    "jpeg": "image/jpeg", "svg": "image/svg+xml", "pdf": "application/pdf",
}  # fmt: skip

_lock = threading.RLock()
# This worker's one shell, once `get` has made it or `adopt` has taken it.
_shell: list[object] = []


class _Publisher(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: Any, metadata: Any = None, *_: object, **options: Any) -> None:
        self._validate_data(data, metadata)
        transient, update = options.get("transient") or {}, bool(options.get("update"))
        display.publish(data, metadata or {}, transient, update=update)

    def clear_output(self, wait: bool = False) -> None:
        display.show("clear_output", {"wait": bool(wait)})


_publisher = _Publisher()  # Before any fork, since to make it there would copy a hundred pages.


def get() -> Any:
    with _lock:
        if not _shell:
            _make()
        return _shell[0]


def _make() -> None:
    def nothing(*_: object) -> None: ...

    class WorkerShell(InteractiveShell):  # type: ignore[misc]
        """Leaves the process as it is: `sys.modules`, `sys.path`, `sys.ps1` and built-ins."""

        init_sys_modules = init_virtualenv = init_prompts = init_io = init_completer = nothing
        atexit_operations = enable_gui = nothing

        def init_builtins(self) -> None:
            self.builtin_trap = BuiltinTrap(shell=self)

        def init_instance_attrs(self) -> None:
            _shell[:] = [self]  # Its parts ask for it while it is being made.
            super().init_instance_attrs()

    config = Config({"HistoryManager": {"enabled": False}})
    try:
        shell: Any = WorkerShell(user_module=ModuleType("__main__"), config=config)
    except BaseException:
        _shell.clear()
        raise
    atexit.unregister(shell.atexit_operations)
    # Only now, so that it has put its own variables, such as `In` and `exit`, elsewhere.
    shell.user_module, shell.user_ns = sys.modules["__main__"], host.main_namespace
    shell.ns_table |= {"user_global": shell.user_ns, "user_local": shell.user_ns}
    _adapt(shell)
    follow_figure_formats()


def adopt(shell: object) -> None:
    """Use the copy of its parent's shell that a forked worker has."""
    if shell not in _shell:
        _shell[:] = [shell]
        _adapt(shell)


def _adapt(shell: object) -> None:
    """Send a shell's displays to the cell, and hook its magics and its expansion of variables."""
    patcher.set(shell, "display_pub", _publisher)
    for name, replacement in ("_find_with_lazy_load", _find_magic), ("var_expand", _expand):
        patcher.set(shell, name, functools.partial(replacement, getattr(shell, name)))


def _find_magic(stock: Stock, kind: str, name: str) -> object:
    """Look a magic up, as IPython does just before it runs one, and refuse a kernel-only one."""
    magic = stock(kind, name)
    home = str(getattr(magic, "__module__", ""))
    is_kernels = home.startswith(("IPython.", "ipykernel.", "mpnb.")) and not (
        name in _PORTABLE_MAGICS or home.endswith(_PORTABLE_MODULES)
    )
    if magic is None or is_kernels:
        prefix = "%%" if kind == "cell" else "%"
        raise RuntimeError(_refusal(prefix + name, is_known=is_kernels))
    host.main_namespace["__builtins__"] = asking_builtins()  # Its line may name any global.
    return magic


def _refusal(magic: str, *, is_known: bool) -> str:
    """Word the error for a magic that a worker cannot run, naming the user's line."""
    where = next(
        place(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not is_mpnb_file(frame.f_code.co_filename)
        if not frame.f_globals.get("__name__", "").startswith("IPython.")
    )
    problem = "works only in the kernel" if is_known else "is not one of IPython's own magics"
    return message(
        f"{magic} ({where}) {problem}, so a worker cannot run it.",
        to_fix_it="move that line out of the task,\nor run without workers: %mpnb single on",
    )


def _expand(stock: Stock, command: str, depth: int = 0, *rest: object, **options: object) -> object:
    """Fetch the globals that a command names, and then let IPython expand it.

    IPython would leave `{name}` in the command, in silence, if the worker lacked that global.
    """
    local = sys._getframe(depth + 1).f_locals
    fields: list[str] = []
    with log.ignoring(ValueError, doing="reading a command"):
        fields = [field for _, field, _, _ in DollarFormatter().parse(command) if field]
    for name in itertools.chain(*map(_names_in, fields)):
        if name not in local:
            with log.ignoring(KeyError, doing=f"looking for {name}"):
                global_value(name)
    return stock(command, depth + 1, *rest, **options)


def _names_in(expression: str) -> list[str]:
    return re.findall(r"""(?<![\w.'"])[^\W\d]\w*""", expression)


class FigureFormats(Request[tuple[list[str], dict[str, Any]]]):
    """Asks for the formats that the kernel would show a figure in, and its `savefig` options."""

    def answer(self) -> tuple[list[str], dict[str, object]]:
        if host.ask:
            return host.ask(self)
        shell = InteractiveShell.instance()
        figure = getattr(sys.modules.get(_FIGURE[0]), _FIGURE[1], None)
        formats, options = [], {}
        for formatter in shell.display_formatter.formatters.values():
            if isinstance(printer := formatter.type_printers.get(figure), functools.partial):
                options = {k: v for k, v in printer.keywords.items() if k != "base64"}
                formats.append(options.pop("fmt", "retina"))
        if formats:
            return formats, options
        chosen = shell.config.get("InlineBackend", {})  # The kernel has drawn nothing yet.
        named = chosen.get("figure_format") or chosen.get("figure_formats", "png")
        formats = [named] if isinstance(named, str) else list(named)
        return formats, dict(chosen.get("print_figure_kwargs", {}))


def follow_figure_formats() -> None:
    """Make this worker's shell format figures as the kernel's does."""
    from IPython.core.pylabtools import print_figure, retina_figure

    if not (display.is_rich() and host.ask):
        return
    formats, options = host.ask(FigureFormats())
    formatters = get().display_formatter.formatters
    for mime in _FIGURE_TYPES.values():
        formatters[mime].pop(".".join(_FIGURE), None)
    for name in _FIGURE_TYPES.keys() & formats:
        is_retina = name in ("retina", "png2x")
        printer = retina_figure if is_retina else functools.partial(print_figure, fmt=name)
        formatter = formatters[_FIGURE_TYPES[name]]
        formatter.for_type_by_name(*_FIGURE, functools.partial(printer, **options))
