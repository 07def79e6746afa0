"""The kernel's side of the dashboard, through the channels that a front end uses."""

import os
import re
import subprocess
import sys
import time

import pytest

from mpnb.pools.in_kernel import progress
from mpnb.ui import control
from tests.browser import cells
from tests.kernel import TIMEOUT, wait_until
from tests.manual import ROOT

WIDGET = "application/vnd.jupyter.widget-view+json"
OUTPUT = "application/vnd.mpnb.dashboard+json"
FEEDING = "'mpnb dashboard' in str(__import__('threading').enumerate())"


def ask_kernel_info(kernel, **content):
    message = kernel.client.session.msg("kernel_info_request", content)
    kernel.client.control_channel.send(message)
    return kernel.client.get_control_msg(timeout=TIMEOUT)


def ask(kernel, command, **arguments):
    reply = ask_kernel_info(kernel, mpnb={"command": command, **arguments})
    return reply["content"]["mpnb"]["result"]


def published_until(kernel, matches):
    messages = [kernel.client.get_iopub_msg(timeout=TIMEOUT)]
    while not matches(messages[-1]):
        messages.append(kernel.client.get_iopub_msg(timeout=TIMEOUT))
    return messages


def start_stuck_pool(kernel):
    def stuck():
        workers = ask(kernel, "status")["workers"]
        done = sum(worker["tasks_done"] for worker in workers)
        return done == 3 and [worker["state"] for worker in workers] == ["busy", "busy"]

    cell = kernel.start(cells.STUCK_POOL)
    wait_until(stuck, TIMEOUT)
    return cell


def show_widget(kernel):
    return kernel.run("%mpnb").displays[0][WIDGET]["model_id"]


def send_to_widget(kernel, widget, content):
    data = {"method": "custom", "content": content}
    message = kernel.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
    kernel.client.shell_channel.send(message)


def from_widget(kernel, matches):
    def content(message):
        return message["content"].get("data", {}).get("content", {})

    return content(published_until(kernel, lambda message: matches(content(message)))[-1])


def test_switch_is_heard_while_a_cell_is_stuck(any_kernel):
    cell = start_stuck_pool(any_kernel)
    count = ask(any_kernel, "count")
    assert (count["states"], count["single_process"]) == ({"busy": 2}, False)
    ask(any_kernel, "single_process", on=True)
    assert cells.SQUARES in any_kernel.finish(cell).output

    ask(any_kernel, "single_process", on=True)
    assert ask(any_kernel, "status")["single_process"]


def test_stacks_and_stop_are_heard_while_a_cell_is_stuck(kernel):
    cell = start_stuck_pool(kernel)
    assert "square" in ask(kernel, "stacks")
    assert ask(kernel, "stop") == 2
    assert kernel.finish(cell).error


def test_bad_requests_get_an_error_and_change_nothing(kernel):
    for request in [
        None,
        "status",
        {},
        {"command": ["status"], "widget": []},
        {"command": "execute", "code": "ran = True"},
        {"command": "single_process"},
        {"command": "single_process", "on": "false"},
        {"command": "fail_item", "worker": "1", "item": None},
        {"command": "stop_cell", "job": "1"},
        {"command": "dismiss", "findings": "all"},
    ]:
        assert list(ask_kernel_info(kernel, mpnb=request)["content"]["mpnb"]) == ["error"]
    assert not ask(kernel, "status")["single_process"]
    assert not kernel.value("'ran' in globals()")


def test_only_other_requests_touch_the_busy_indicator(kernel):
    ours = ask_kernel_info(kernel, mpnb={"command": "count"})
    plain = ask_kernel_info(kernel)
    assert "mpnb" not in plain["content"]
    assert plain["content"]["protocol_version"] == ours["content"]["protocol_version"]

    def parent(message):
        return message["parent_header"].get("msg_id")

    published = published_until(kernel, lambda message: parent(message) == parent(plain))
    assert parent(ours) not in map(parent, published)


def test_unloading_unhooks_the_control_channel_and_ends_feeds(kernel):
    widget = show_widget(kernel)
    kernel.run("%unload_ext mpnb")
    send_to_widget(kernel, widget, {"id": "a", "command": "single_process", "on": True})
    assert from_widget(kernel, lambda sent: "id" in sent)["unloaded"]
    assert "mpnb" not in ask_kernel_info(kernel, mpnb={"command": "count"})["content"]
    wait_until(lambda: not kernel.value(FEEDING))
    kernel.run("%load_ext mpnb")
    idle = {"states": {}, "jobs": [], "single_process": False}
    assert ask(kernel, "count") == idle | {"time": pytest.approx(time.time(), abs=100)}


def test_kernel_without_the_hooks_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="control channel"):
        control.install(object())


def test_front_end_knows_when_a_strip_is_full():
    source = (ROOT / "labextension/src/view/strip.ts").read_text("utf-8")
    assert f"MAX_SPANS = {progress.Strip('').spans.maxlen};" in source


def test_loading_does_not_import_the_widget(kernel):
    assert not kernel.value("{'anywidget', 'ipywidgets'} & set(__import__('sys').modules) or None")


def test_saved_output_is_a_table(kernel):
    kernel.run("import multiprocessing as mp; pool = mp.Pool(2)")
    [bundle] = kernel.run("%mpnb").displays
    assert WIDGET in bundle and OUTPUT in bundle
    assert re.search(r"Snapshot taken \d{4}-\d\d-\d\d \d\d:", bundle["text/plain"])
    pids = [worker["pid"] for worker in ask(kernel, "status")["workers"]]
    assert len(pids) == 2
    assert all(str(pid) in bundle["text/plain"] for pid in pids)


def test_terminal_shows_a_table(tmp_path):
    code = "import mpnb, multiprocessing as mp; pool = mp.Pool(1); print(pool._pool[0].pid); "
    code += "display(mpnb.dashboard()); pool.terminate()"
    output = subprocess.run(
        [sys.executable, "-m", "IPython", "--ext=mpnb", "--colors=nocolor", "-c", code],
        env={**os.environ, "IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=True,
    ).stdout
    pid, table = output.split("\n", 1)
    assert pid.isdigit()
    assert pid in table


def test_widget_answers_commands_on_its_comm(kernel):
    widget = show_widget(kernel)
    send_to_widget(kernel, widget, {"id": "a", "command": "single_process", "on": True})
    assert from_widget(kernel, lambda sent: "id" in sent) == {"id": "a", "result": None}
    assert ask(kernel, "status")["single_process"]


def test_feed_lasts_while_a_cell_runs_and_ends_when_no_view_renews_it(kernel):
    widget = show_widget(kernel)
    cell = start_stuck_pool(kernel)
    # More than a lease's worth.
    for _ in range(16):
        from_widget(kernel, lambda sent: "feed" in sent and sent["feed"]["result"]["workers"])
    ask(kernel, "single_process", on=True)
    kernel.finish(cell)
    wait_until(lambda: not kernel.value(FEEDING))

    send_to_widget(kernel, widget, {"id": "a", "command": "status", "watch": True})
    from_widget(kernel, lambda sent: sent.get("id") == "a")
    assert from_widget(kernel, lambda sent: "feed" in sent)["feed"]["result"]["single_process"]


def test_feed_ends_once_the_view_asks_for_itself(kernel):
    kernel.run("import mpnb; dashboard = mpnb.dashboard()")
    key = kernel.value("dashboard._key")
    # The cell stays busy, so the lease cannot be what ends the feed.
    cell = kernel.start(f"""
        display(dashboard)
        while {FEEDING}:
            __import__("time").sleep(0.02)
    """)
    from_widget(kernel, lambda sent: "feed" in sent)
    ask(kernel, "status", widget=key)
    assert not kernel.finish(cell).error
