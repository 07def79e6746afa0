"""Terminal IPython on a pseudo-terminal, with cells pasted at its prompt."""

import re
import sys

import pexpect
import psutil

from mpnb.cli.kernel import kill, running
from tests.kernel import TIMEOUT, Cell, Scratch, Shell

_PROMPT = r"\x1b\[\?2004h"  # It turns bracketed paste on once it is ready for input.
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]|\r")
_MARK_CELLS = """
def _mark_cells(shell):
    run_cell = shell.run_cell
    def marked(*args, **kwargs):
        del shell.run_cell  # A cell may run others.
        print("<began>", flush=True)
        result = run_cell(*args, **kwargs)
        print(f"<ended {result.success}>", flush=True)
        shell.run_cell = marked
        return result
    shell.run_cell = marked
_mark_cells(get_ipython())
"""


class Terminal(Shell):
    def __init__(self, method="spawn"):
        self.scratch = Scratch()
        self.folder = self.scratch.work
        variables = self.scratch.variables | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        arguments = ["-m", "IPython", "--no-banner", "-i", "-c", _MARK_CELLS]
        self._terminal = pexpect.spawn(
            sys.executable, arguments, TIMEOUT, cwd=self.folder, env=variables, encoding="utf-8"
        )
        self.process = psutil.Process(self._terminal.pid)
        try:
            self._terminal.expect(_PROMPT)
            self.set_up(method, load=True)
        except BaseException:
            self.close()
            raise

    def run(self, code):
        terminal = self._terminal
        terminal.send(f"\x1b[200~{code.strip()}\x1b[201~\x1b\r")  # Paste, then Alt+Enter.
        terminal.expect("<began>")
        terminal.expect(r"<ended (\w+)>")
        output, succeeded = terminal.before, terminal.match[1] == "True"
        terminal.expect(_PROMPT)
        output = _ESCAPES.sub("", output + terminal.before)
        assert succeeded, output
        return Cell("", output)

    def descendants(self):
        return self.process.children(recursive=True) if running(self.process) else []

    def close(self):
        kill([self.process, *self.descendants()])
        self._terminal.close(force=True)
        self.scratch.remove()
