import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from mpnb.cli.demo import examples
from mpnb.cli.kernel import kill
from tests.browser.lab import Lab, expect
from tests.kernel import TIMEOUT, posix_only, running, wait_until

pytestmark = [pytest.mark.browser, posix_only]


def test_lab_opens_copies_on_the_named_demo(tmp_path, page):
    copies, opened = tmp_path / "mpnb-examples", tmp_path / "opened"
    copies.mkdir()
    (copies / "07_ddp.ipynb").write_text("edited")
    config = {
        "ServerApp": {"allow_root": True, "ip": "127.0.0.1"},
        "LabApp": {
            "expose_app_in_browser": True,
            "extension_manager": "readonly",
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "news_url": None,
        },
    }
    (tmp_path / "jupyter_server_config.json").write_text(json.dumps(config))
    env = {"HOME": str(tmp_path), "JUPYTER_CONFIG_DIR": str(tmp_path), "PATH": os.environ["PATH"]}
    env["BROWSER"] = f"sh -c 'echo $0 > {opened}' %s"  # The address that a user's browser gets.
    command = [sys.executable, "-m", "mpnb", "demo", "stuck_cell", "--lab"]
    server = psutil.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)
    family = [server]
    try:
        address = wait_until(lambda: opened.exists() and opened.read_text().strip(), TIMEOUT)
        with page.context.browser.new_context() as window:
            lab = Lab(None, window.new_page())
            lab.page.goto(address)
            expect(lab.page.get_by_role("heading", name="A stuck cell, rescued")).to_be_visible()
            listed = lab.page.locator(".jp-DirListing-itemText")
            expect(listed).to_have_text([path.name for path in examples().values()])
            lab.wait_for_kernel()
            assert lab.run("import sys; print(sys.prefix)") == sys.prefix
        family += server.children(recursive=True)
        server.send_signal(signal.SIGINT)
        assert server.wait(TIMEOUT) == 0
        wait_until(lambda: not any(map(running, family)))
    finally:
        kill(family + (server.children(recursive=True) if running(server) else []))
    assert (copies / "07_ddp.ipynb").read_text() == "edited"
