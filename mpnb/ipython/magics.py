"""`%mpnb`, `%%spawn_safe` and `%%single_process`."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

import mpnb
from mpnb import monitor
from mpnb.base.errors import one_line
from mpnb.base.patching import patcher
from mpnb.fallback import single_process, switch
from mpnb.ipython import spawn_safe
from mpnb.ipython.tracking import Running, Tracker
from mpnb.monitor.snapshot import start_method
from mpnb.serialize.pickler import PACKAGES
from mpnb.state import settings
from mpnb.workers import crash

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

CELL_MAGICS = ("spawn_safe", "single_process")
_THE_REST_OF_THIS_CELL = "(the rest of this cell)"


class Magics:
    def __init__(self, shell: InteractiveShell, tracker: Tracker) -> None:
        self.shell, self.tracker = shell, tracker
        self._warned_about: object = None
        self._commands: dict[str, tuple[Callable[..., object], bool]] = {
            "status": (lambda: print(monitor.render_text(monitor.status())), False),
            "method": (self._method, True),
            "single": (self._single, True),
            "why": (self._why, True),
            "stacks": (lambda: print(monitor.stacks()), False),
            "stop": (self._stop, False),
            "debug": (self._debug, False),
            "doctor": (self._doctor, True),
        }

    def register(self) -> None:
        self.shell.register_magic_function(self.mpnb, "line", "mpnb")
        for name in CELL_MAGICS:
            self.shell.register_magic_function(getattr(self, name), "cell", name)
        transformers = self.shell.input_transformers_cleanup
        name = "the shell's input transformers"
        patcher.insert(name, lambda: transformers, len(transformers), self._open_up)

    def unregister(self) -> None:
        magics = self.shell.magics_manager.magics
        magics["line"].pop("mpnb", None)
        for name in CELL_MAGICS:
            magics["cell"].pop(name, None)

    def _open_up(self, lines: list[str]) -> list[str]:
        """Turn our cell magics into a call on their own line. The rest then runs as any cell does,
        with its displayed value, its `await` and its line numbers."""
        for index, line in enumerate(lines):
            name, arguments = [*line.strip().removeprefix("%%").split(None, 1), "", ""][:2]
            if line.startswith("%%") and name in CELL_MAGICS:
                call = f"get_ipython().run_cell_magic{name, arguments, _THE_REST_OF_THIS_CELL}\n"
                lines = [*lines[:index], call, *lines[index + 1 :]]
            elif index and line.startswith("%%"):
                return [*lines[:index], self.shell.transform_cell("".join(lines[index:]))]
            else:
                break
        return lines

    _open_up.has_side_effects = True  # type: ignore[attr-defined]  # Keeps it out of "is it complete?".

    def _running(self, name: str, line: str, cell: str) -> Running | None:
        """The cell that the magic stands at the top of. Called any other way, it runs one."""
        if cell != _THE_REST_OF_THIS_CELL:
            result = self.shell.run_cell(f"%%{name} {line}\n{cell}")
            if not result.success:
                raise UsageError(f"The %%{name} cell failed.")
            return None
        running = self.tracker.running[-1] if self.tracker.running else None
        on_top = running and running.text.lstrip().startswith(tuple(f"%%{m}" for m in CELL_MAGICS))
        if not running or not (on_top or name == "single_process"):
            raise UsageError(f"%%{name} must be the first line of its cell.")
        return running

    def spawn_safe(self, line: str, cell: str) -> None:
        """%%spawn_safe [NAME] [--setup]

        Run the cell, and write it to a temporary module that `import NAME` finds. Workers run its
        imports and definitions; with --setup, each runs the whole cell once, before anything else.
        """
        if running := self._running("spawn_safe", line, cell):
            spawn_safe.begin(line, running)

    def single_process(self, line: str, cell: str) -> None:
        """Run this cell's pools, executors, loaders and processes in the kernel."""
        if line.strip():
            raise UsageError("%%single_process takes no arguments.")
        if running := self._running("single_process", line, cell):
            block = single_process()
            running.at_end.append(lambda _: block.__exit__())

    def mpnb(self, line: str) -> None:
        """%mpnb                show the dashboard
        %mpnb status         workers, tensors and findings, as text
        %mpnb method [NAME]  show or set the start method
        %mpnb single on|off  run workers' code in the kernel
        %mpnb why EXPR       what would cross to a worker with this object
        %mpnb stacks         where every worker is now
        %mpnb stop           end this kernel's workers
        %mpnb debug          run the last failed task or sample again, in the debugger
        %mpnb doctor         check the environment; with --full, test each part of mpnb too
        """
        name, rest = [*line.split(None, 1), "", ""][:2]
        if name != "why":
            rest = rest.partition("#")[0]
        if not name or name.startswith("#"):
            show_dashboard(self.shell)
        elif name not in self._commands:
            raise UsageError(f"%mpnb has no command {name!r}. It has: {', '.join(self._commands)}.")
        elif self._commands[name][1]:
            self._commands[name][0](rest.strip())
        elif rest.strip():
            raise UsageError(f"%mpnb {name} takes no argument.")
        else:
            self._commands[name][0]()

    mpnb._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]

    def _method(self, name: str) -> None:
        available = multiprocessing.get_all_start_methods()
        if not name:
            print(start_method())
            return
        if name not in available:
            raise UsageError(
                f"{name!r} is not a start method here. Choose from: {', '.join(available)}."
            )
        for package in PACKAGES:
            settings.when_imported(package, lambda m: m.set_start_method(name, force=True))
        self.tracker.method_changed()

    def _single(self, position: str) -> None:
        if position not in ("on", "off", ""):
            raise UsageError(f"%mpnb single takes on or off, not {position!r}.")
        if position:
            single_process(position == "on")
        else:
            print("on" if switch.is_on() else "off")

    def _why(self, expression: str) -> None:
        if not expression:
            raise UsageError("%mpnb why needs something to look at, as in: %mpnb why dataset")
        try:
            value = self.shell.ev(expression)
        except Exception as error:
            raise UsageError(
                f"%mpnb why could not evaluate {expression!r}: {one_line(error)}"
            ) from None
        display(mpnb.why(value, expression))

    def _stop(self) -> None:
        count = monitor.stop()
        print(f"Stopped {count} worker{'s' * (count != 1)}.")

    def _doctor(self, option: str) -> None:
        from mpnb.monitor import doctor

        if option not in ("", "--full"):
            raise UsageError("%mpnb doctor takes no argument but --full.")
        print(doctor.report()[1])
        if option and not doctor.show_self_test():
            raise UsageError("The self-test failed. Please report the lines above.")

    def _debug(self) -> None:
        if not crash.last_failure:
            raise UsageError("No task or sample has failed yet.")
        [failure] = crash.last_failure
        if failure.crashed and self._warned_about is not failure:
            self._warned_about = failure
            warning = (
                f"Warning: {failure.description} crashed its worker, and may crash this kernel too."
            )
            print(
                warning, "Save your work, then run %mpnb debug again to go ahead.", file=sys.stderr
            )
            return
        try:
            failure.run_again()
        except Exception:
            self.shell.showtraceback()
            self.shell.debugger(force=True)
        else:
            print(f"In the kernel, {failure.description} ran without an error.")


def show_dashboard(shell: InteractiveShell) -> None:
    if getattr(shell, "kernel", None) is None:
        print(monitor.render_text(monitor.status()))
    else:
        display(mpnb.dashboard())
