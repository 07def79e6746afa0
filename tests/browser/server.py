"""A real Jupyter server, private to a test run, and a Chromium to open it in."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import nbformat
import psutil

from tests.kernel import MASKING_VARIABLES, running, wait_until

PREBUILT = Path(__file__).parents[2] / "labextension" / "prebuilt"

# Nothing may reach for the internet or cover the page with a question.
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.expose_app_in_browser=True",
    "--JupyterNotebookApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LanguageServerManager.autodetect=False",
]


@contextlib.contextmanager
def chromium():
    """The browser named by $CHROMIUM, else the one on the path, else Playwright's own."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            browser.close()


class Server:
    """Serves JupyterLab and Notebook, with the extension as it is built in this checkout."""

    def __init__(self, home):
        self.home = Path(home)
        self.folder = self.home / "notebooks"
        self.folder.mkdir()
        self.token = secrets.token_hex(16)
        shutil.copytree(PREBUILT, self.home / "data" / "labextensions" / "mpnb")
        for plugin, values in SETTINGS.items():
            self._write(f"settings/{plugin}.jupyterlab-settings", values)
        self._add_kernel("python3", "python")
        self._add_kernel("other", "other")
        variables = {k: v for k, v in os.environ.items() if k not in MASKING_VARIABLES}
        variables |= {
            "JUPYTER_PATH": str(self.home / "data"),
            "JUPYTER_DATA_DIR": str(self.home / "data"),
            "JUPYTER_CONFIG_DIR": str(self.home / "config"),
            "JUPYTER_RUNTIME_DIR": str(self.home / "runtime"),
            "JUPYTERLAB_SETTINGS_DIR": str(self.home / "settings"),
            "JUPYTERLAB_WORKSPACES_DIR": str(self.home / "workspaces"),
            "IPYTHONDIR": str(self.home / "ipython"),
            "JUPYTER_TOKEN": self.token,
        }
        with open(self.home / "server.log", "wb") as log:
            command = [sys.executable, "-m", "jupyterlab", *OPTIONS]
            self.process = psutil.Popen(
                command, cwd=self.folder, env=variables, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            self.url = f"http://127.0.0.1:{wait_until(self._port, timeout=90)}"
        except BaseException:
            self.close()
            raise

    def _write(self, name, content):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))

    def _port(self):
        assert running(self.process), (self.home / "server.log").read_text()
        for path in self.home.glob("runtime/jpserver-*.json"):
            with contextlib.suppress(ValueError):
                return json.loads(path.read_text())["port"]
        return None

    def _add_kernel(self, name, language):
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": language.title(), "language": language}
        self._write(f"data/kernels/{name}/kernel.json", spec)

    def add_notebook(self, name, cells=("",), kernel="python3"):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel}
        nbformat.write(notebook, self.folder / name)

    def api(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/{path}", None, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    def end_kernels(self):
        # A kernel in mid-cell would make the server wait five seconds for it.
        for kernel in self.api("api/kernels"):
            self.api(f"api/kernels/{kernel['id']}/interrupt", "POST")
        for session in self.api("api/sessions"):
            self.api(f"api/sessions/{session['id']}", "DELETE")

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not any(map(running, family)), timeout=15)
            for process in filter(running, family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
