"""One browser tab on JupyterLab or Notebook, worked as a user would."""

import itertools
import re
import textwrap
import uuid

NOTEBOOK = "window.jupyterapp.shell.currentWidget"

_RUN_CELL = f"""([code, again]) => {{
    const notebook = {NOTEBOOK}.content;
    const cells = notebook.model.sharedModel;
    if (again === null && cells.cells.at(-1).getSource()) cells.addCell({{cell_type: 'code'}});
    const index = again ?? cells.cells.length - 1;
    cells.cells[index].execution_count = null;
    cells.cells[index].setSource(code);
    notebook.activeCellIndex = index;
    void window.jupyterapp.commands.execute('notebook:run-cell');
    return index;
}}"""

_CELL_ENDED = f"""index => {{
    const cell = {NOTEBOOK}.content.model.cells.get(index);
    return cell.executionCount && {{outputs: cell.outputs.toJSON()}};
}}"""

_CLOSE_ALL = """() => {
    for (const widget of [...window.jupyterapp.shell.widgets('main')]) widget.dispose();
    window.jupyterapp.shell.collapseLeft();
}"""


def expect(locator):
    """Playwright's, imported late so that tests can be collected without it."""
    from playwright.sync_api import expect

    return expect(locator)


class Lab:
    def __init__(self, server, page):
        self.server = server
        self.page = page
        self.sidebar = page.locator("#mpnb-workers")
        self.widget = page.locator(".mpnb-widget")
        self.count = page.locator(".mpnb-status-count")
        # While it is hidden, it keeps the text of the last job, which may be an earlier test's.
        self.progress = page.locator(".mpnb-status-job:visible")
        self.requests = []
        self.errors = []
        page.set_default_timeout(60_000)
        page.on("websocket", lambda socket: socket.on("framesent", self._record))
        page.on("dialog", lambda question: question.accept())  # "Leave this page?"
        page.on("pageerror", self._record_error)

    def _record(self, frame):
        text = frame if isinstance(frame, str) else frame.decode(errors="replace")
        if '{"mpnb":' in text:
            self.requests.append(text)

    def _record_error(self, error):
        # The widget's module is loaded from a blob.
        if "labextensions/mpnb" in error.stack or "blob:" in error.stack:
            self.errors.append(error.stack)

    def visit(self, path=None):
        path = path or f"lab/workspaces/{uuid.uuid4().hex}"
        self.page.goto(f"{self.server.url}/{path}?token={self.server.token}")
        self.wait_for_app()

    def reset(self):
        self.page.keyboard.press("Escape")
        if "/lab/" in self.page.url:
            self.page.evaluate(_CLOSE_ALL)
        self.server.end_kernels()
        self.errors.clear()

    def wait_for_app(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("window.jupyterapp.restored")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def open_notebook(self, name=None, **options):
        name = name or f"{uuid.uuid4().hex[:8]}.ipynb"
        self.server.add_notebook(name, **options)
        self.switch_to(name)
        self.wait_for_kernel()
        return name

    def switch_to(self, name):
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(f"name => {NOTEBOOK}?.context?.path === name", arg=name)

    def wait_for_kernel(self):
        self.page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel")
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.info")

    def kernel_status(self):
        return self.page.evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.status")

    def click_sidebar_tab(self):
        self.page.locator(".jp-SideBar .lm-TabBar-tab[title^=Workers]").click()

    def start(self, code, again=None):
        """Run `code` in a new last cell, or in the cell `again`. Returns the index at once."""
        return self.page.evaluate(_RUN_CELL, [textwrap.dedent(code).strip(), again])

    def finish(self, index):
        """What the cell printed, gave or raised."""
        try:
            ended = self.page.wait_for_function(_CELL_ENDED, arg=index)
        except Exception as error:
            error.add_note(self.describe())
            raise
        return "".join(map(_text_of, ended.json_value()["outputs"])).strip()

    def describe(self):
        """What the page shows and has asked for, to explain a cell that did not end."""
        commands = re.findall(r'"command":"(\w+)"', "".join(self.requests))
        runs = [f"{len(list(run))} {name}" for name, run in itertools.groupby(commands)]
        log = (self.server.home / "server.log").read_text(errors="replace")
        return (
            f"The kernel is {self.kernel_status()}. The last requests: {runs[-8:]}\n"
            f"The page:\n{self.page.locator('body').inner_text()}\nThe server's log:\n{log[-2000:]}"
        )

    def run(self, code):
        output = self.finish(self.start(code))
        assert "RAISED" not in output, output
        return output

    def load(self, method="spawn"):
        self.run(f"%load_ext mpnb\n%mpnb method {method}")

    def save(self):
        self.page.evaluate(f"{NOTEBOOK}.context.save()")

    def wait_until_stuck(self, view):
        """Until `view` shows two workers that have each been on one task for seconds."""
        states = view.locator(".mpnb-worker[data-state=busy] .mpnb-worker-state")
        expect(states).to_have_text([re.compile(r"busy \d+ s")] * 2)

    def requests_during(self, seconds):
        """What the page asks of mpnb in that time. That nothing happens takes time to show."""
        before = len(self.requests)
        self.page.wait_for_timeout(1000 * seconds)
        return self.requests[before:]


def _text_of(output):
    if output["output_type"] == "error":
        return f"RAISED {output['ename']}: {output['evalue']}"
    return "".join(output.get("text") or output["data"].get("text/plain", ""))
