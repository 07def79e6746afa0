"""A cell as a front end shows it, and the answers to its prompts."""

import queue
import re
import textwrap
from dataclasses import dataclass, field

from tests.kernel import TIMEOUT, Cell, is_progress, wait_until


@dataclass
class Output:
    data: dict
    display_id: str | None = None
    stream: str | None = None


@dataclass
class Screen(Cell):
    outputs: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    will_clear: bool = False

    def hear(self, kind, content):
        super().hear(kind, content)
        if is_progress(content):
            return
        self.messages.append((kind, content))
        name = content.get("transient", {}).get("display_id")
        if kind == "clear_output":
            self.will_clear = content["wait"]
            self.outputs = self.outputs if content["wait"] else []
        elif kind == "update_display_data":
            for output in self.outputs:
                output.data = content["data"] if output.display_id == name else output.data
        elif kind in ("stream", "display_data"):
            if self.will_clear:
                self.outputs, self.will_clear = [], False
            data = content.get("data", {"text/plain": content.get("text")})
            self.outputs.append(Output(data, name, content.get("name")))

    @property
    def lines(self):
        """As it is now. A display that is more than text stands as its HTML, or else its type."""
        text = ""
        for output in self.outputs:
            kinds = [kind for kind in output.data if kind != "text/plain"]
            piece = (
                output.data.get("text/html", kinds[0]) if kinds else output.data.get("text/plain")
            )
            text += piece if output.stream else f"{piece}\n" * bool(piece)
        return [line.rstrip("\r") for line in text.split("\n")[: -1 if text[-1:] == "\n" else None]]

    def count(self, kind):
        return sum(heard == kind for heard, _ in self.messages)


def start(kernel, code, *, takes_input=True):
    screen = Screen()
    screen.id = kernel.send(textwrap.dedent(code).strip("\n"), screen.hear, allow_stdin=takes_input)
    return screen


def prompt(kernel, screen):
    """Wait for this cell's next one."""

    def asked():
        while kernel.read(0):
            pass
        try:
            message = kernel.client.get_stdin_msg(timeout=0.01)
        except queue.Empty:
            assert screen.id in kernel._publishing, f"it ended:\n{screen.output}{screen.traceback}"
            return None
        return message["parent_header"]["msg_id"] == screen.id and [message["content"]["prompt"]]

    return wait_until(asked, TIMEOUT)[0]


def answer(kernel, screen, *lines):
    for line in lines:
        prompt(kernel, screen)
        kernel.client.input(line)


def run(kernel, code, *typed, fails=False):
    screen = start(kernel, code, takes_input=bool(typed))
    answer(kernel, screen, *typed)
    kernel.finish(screen)
    assert bool(screen.error) == fails, f"{screen.error}\n{screen.output}\n{screen.traceback}"
    return screen


def run_marked(kernel, code):
    """A conformance notebook's cell, with what it `# types:` and `# shows:`. Gives its text."""
    screen = run(kernel, code, *re.findall(r"(?m)^# types: (.*)$", code))
    shown = "".join(str(content.get("data", "")) for _, content in screen.messages)
    shown += "".join(screen.progress)
    for expected in re.findall(r"(?m)^# shows: (.*)$", code):
        assert expected in shown
    return screen.output
