"""`%%background` and `%mpnb wait`."""

import contextlib

import psutil
import pytest

from mpnb.cli.kernel import running
from tests.kernel import PRELUDE, Kernel, needs_torch, wait_until

GATE = "until(Path('go').exists)"


@pytest.fixture
def notebook(shared):
    yield shared
    shared.run("%mpnb stop")
    shared.finish(shared.start("%mpnb wait"))
    (shared.folder / "go").unlink(missing_ok=True)


def release(kernel):
    (kernel.folder / "go").touch()
    return kernel.run("%mpnb wait")


def test_variables_come_back_together(any_kernel):
    any_kernel.run("rate, history, rows, gone, kept = 3, [], [1], 0, [0]\ndef version(): return 1")
    any_kernel.run(f"""
        %%background history
        import xml.dom.minidom
        {GATE}
        class Model:
            def predict(self): return rate
        def version(): return 2
        model = Model()
        history.append(model)
        rows += [rate]
        del gone
        if not rate:
            never = 1
    """)
    any_kernel.run("rate, was_kept = 100, kept\nassert 'model' not in globals()")
    release(any_kernel)
    any_kernel.run("""
        assert history[0] is model and type(model) is Model and model.predict() == 100
        assert version() == 2 and rows == [1, 3] and kept is was_kept and xml.dom.minidom.parseString("<a/>")
        assert not {"gone", "never"} & globals().keys()
    """)


def test_variables_are_bound_between_cells_and_not_under_one(notebook):
    notebook.run(f"%%background\n{GATE}\nlate = 1")
    notebook.run("""
        Path("go").touch()
        until(lambda: mpnb.status()["jobs"][-1]["state"] == "done")
        until(lambda: all(w["state"] == "exited" for w in mpnb.status()["workers"]))
        assert "late" not in globals()
    """)
    assert notebook.value("late") == 1


def test_a_name_assigned_meanwhile_is_left_alone_and_its_value_is_not_lost(notebook):
    notebook.run("same = 0")
    notebook.run(f"%%background\n{GATE}\nmine, same, theirs = 1, 2, 3")
    notebook.run(f"%%background\n{GATE}\nmine = 4")
    notebook.run("mine = 'notebook'\nsame = 0")
    assert "left `mine` alone" in release(notebook).output
    assert notebook.value("mine, same, theirs, _background") == (
        "notebook",
        0,
        3,
        {"mine": 1, "same": 2, "mine 2": 4},
    )


def test_what_does_not_come_back_is_said_and_costs_nothing_else(any_kernel):
    any_kernel.run("""
        table, unchanged = {}, [1]
        def fill():
            table["key"] = unchanged[0]
        class Fragile:
            def __reduce__(self):
                return int, ("not a number",)
    """)
    any_kernel.run("""
        %%background
        fill()
        thread, fragile, log = threading.Thread(), Fragile(), open("log", "w")
        log.write("written")
        good = 5
    """)
    output = any_kernel.run("%mpnb wait").output
    assert all(f"`{name}` did not come back" in output for name in ("thread", "fragile", "log"))
    assert "changed `table` in place" in output and "unchanged" not in output
    assert any_kernel.value("good, table, Path('log').read_text()") == (5, {}, "written")


def test_no_data_is_lost_in_silence(any_kernel):
    any_kernel.run("""
        import csv, joblib
        class Settings:
            rate = 1
        cache = alias = [1]
        hidden = []
    """)
    any_kernel.run("""
        %%background Settings
        Settings.rate = 5
        if cache is None:
            cache = []
        globals()["hid" + "den"].append(1)
        writers = {"rows": csv.writer(open("rows.csv", "w"))}
        writers["rows"].writerow(joblib.Parallel(2)(joblib.delayed(abs)(n) for n in [-1, -2]))
        manager = mp.Manager()
        shared = manager.dict(key=1)
    """)
    output = any_kernel.run("cache.append(2)\n%mpnb wait").output
    assert "changed `Settings`, but only" in output and "%%background Settings hidden" in output
    assert "cannot_cross" not in output
    any_kernel.run("""
        assert cache is alias and cache == [1, 2] and shared == {"key": 1}
        assert Path("rows.csv").read_text().strip() == "1,2"
        pool = mp.Pool(1)
    """)
    any_kernel.run("%%background\npool.map(abs, [1])")
    assert "TransferError" in any_kernel.fail("%mpnb wait").error


def test_a_variable_that_is_asked_for_late_says_if_it_has_changed(notebook):
    notebook.run("secret = 1")
    notebook.run(f"%%background\n{GATE}\ngot = getattr(sys.modules['__main__'], 'terces'[::-1])")
    notebook.run("secret = 2")
    assert "asked for `secret` only now" in release(notebook).output


def test_a_failure_shows_its_traceback_and_returns_nothing(notebook):
    cell = notebook.run("%%background\n\npartly = 1\n{}['key']")
    notebook.wait_for_output(cell, "KeyError: 'key'")
    assert ", line 4" in cell.output and "{}['key']" in cell.output and "mpnb/" not in cell.output
    assert notebook.fail("%mpnb wait").error.startswith("KeyError")
    notebook.run("%mpnb wait\nassert 'partly' not in globals()")


def test_a_crash_is_reported(notebook):
    notebook.run("%%background\nos._exit(77)")
    assert "exit code 77" in notebook.fail("%mpnb wait").error


def test_several_run_at_once_and_one_can_be_stopped_with_all_that_it_started(notebook):
    notebook.run("""
        %%background
        import subprocess
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with mp.Pool(1) as pool:
            Path("pids").write_text(f"{child.pid} {pool.apply(os.getpid)}")
            pool.apply(stick)
    """)
    notebook.run(f"%%background\n{GATE}\nsurvivor = 1")
    notebook.wait_for_file("stuck")
    started = [psutil.Process(int(pid)) for pid in (notebook.folder / "pids").read_text().split()]
    notebook.run("""
        from mpnb.ui.commands import answer
        first, second = mpnb.status()["jobs"][-2:]
        assert first["kind"] == second["kind"] == "background" and first["state"] == "running"
        assert "pool.apply(stick)" in answer({"command": "stacks"})["result"]
        assert answer({"command": "stop_cell", "job": first["id"]}) == {"result": True}
        assert [job["state"] for job in mpnb.status()["jobs"][-2:]] == ["stopped", "running"]
    """)
    wait_until(lambda: not any(map(running, started)))
    (notebook.folder / "go").touch()
    assert "was stopped" in notebook.fail("%mpnb wait").error
    assert notebook.value("survivor") == 1


def test_interrupts_timeouts_and_the_switch_leave_it_running(kernel):
    kernel.run("%config Mpnb.task_timeout = 0.01")
    kernel.run(f"""
        %%background
        import subprocess
        wait = "import os, time; open('begun', 'w').close()\\nwhile not os.path.exists('go'): time.sleep(0.02)"
        code = subprocess.run([sys.executable, "-c", wait]).returncode
        {GATE}
    """)
    kernel.wait_for_file("begun")
    assert "KeyboardInterrupt" in kernel.interrupt("stick()").error
    assert "KeyboardInterrupt" in kernel.interrupt("Path('stuck').touch()\n%mpnb wait").error
    assert "was left running" in kernel.run("%mpnb single on").output
    release(kernel)
    assert kernel.value("code") == 0


def test_running_it_again_starts_no_second_and_shows_its_output(notebook):
    code = f"%%background\nprint('begun', file=open('runs', 'a'), flush=True)\nprint('early')\n{GATE}\nprint('late')"
    notebook.wait_for_output(notebook.run(code), "early")
    again = notebook.run(code)
    assert "still running" in again.output and "early" in again.output
    (notebook.folder / "go").touch()
    notebook.wait_for_output(again, "late")
    notebook.run("%mpnb wait")
    assert (notebook.folder / "runs").read_text() == "begun\n"


def test_using_a_name_too_early_says_so(notebook):
    notebook.run("score = 'old'\ndef report(): return summary")
    notebook.run(f"%%background\n{GATE}\nfor n in range(2):\n    score = summary = n")
    for code in "summary", "report()", "if True:\n    summary += 1":
        assert "is still running, and has not yet returned `summary`" in notebook.fail(code).output
    assert "`score`" in notebook.run("print(score)").output
    assert "`score`" in notebook.run("%%background\ncopy = score").output
    assert not notebook.run("[n for n in range(2)]\nfor n in range(2): n").output
    assert "still running" not in notebook.run("Path('go').touch()\n%mpnb wait\nsummary").output


def test_it_prints_plots_and_displays_as_a_cell_does(any_kernel):
    any_kernel.run("import asyncio\nword = 'magic'")
    cell = any_kernel.run("""
        %%background
        import matplotlib.pyplot as plt
        from tqdm.auto import tqdm
        for _ in tqdm(range(3)):
            await asyncio.sleep(0)
        plt.plot([1, 2])
        %time timed = word.upper()
        !echo {word}
        6 * 7
    """)
    wait_until(lambda: any_kernel.read(0.01) and any("image/png" in d for d in cell.displays), 100)
    assert "Wall time" in cell.output and "magic" in cell.output
    assert {"text/plain": "42"} in cell.displays
    any_kernel.run("%mpnb wait\nassert timed == 'MAGIC'")


def test_wait_shows_the_output_only_if_its_cell_cannot(notebook):
    def run_in_page(code):
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": False}
        request = notebook.client.session.msg("execute_request", content, metadata={"cellId": code})
        notebook.client.shell_channel.send(request)

    run_in_page("%%background\nprint('seen')")
    assert "seen" not in notebook.run("%mpnb wait").output
    run_in_page("%%background\nprint('seen')\ndisplay('shown')")
    session = notebook.client.session
    with contextlib.ExitStack() as stack:  # The page is reloaded.
        stack.callback(setattr, session, "session", session.session)
        session.session = "reloaded"
        cell = notebook.run("%mpnb wait")
    assert "seen" in cell.output and {"text/plain": "'shown'"} in cell.displays


def test_with_a_checkpoint_in_either_order(notebook):
    notebook.run("def double(n): return 2 * n")
    body = "\nwith mp.Pool(2) as pool:\n    doubled = pool.map(double, range(4))"
    notebook.run("%%background\n%%checkpoint c.mpnb" + body)
    assert "mpnb:" not in notebook.run("%mpnb wait\ndel doubled").output
    notebook.run("%%checkpoint c.mpnb\n%%background" + body)
    assert "restored 4 items" in notebook.run("%mpnb wait\nassert doubled == [0, 2, 4, 6]").output
    assert "restored 4 items" in notebook.run("%%checkpoint c.mpnb" + body).output


@needs_torch
def test_a_training_loop_with_its_own_loader(kernel):
    kernel.run("""
        import torch
        class Line(torch.utils.data.Dataset):
            def __len__(self): return 32
            def __getitem__(self, n): return torch.tensor([n / 32]), torch.tensor([SLOPE * n / 32])
        SLOPE = 2
        loader = torch.utils.data.DataLoader(Line(), 8, num_workers=1, persistent_workers=True)
        model = torch.nn.Linear(1, 1, bias=False)
    """)
    kernel.run("""
        %%background model
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for epoch in range(10):
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
    """)
    assert "mpnb:" not in kernel.run("%mpnb wait").output
    assert kernel.value("model.weight.item()") == pytest.approx(2, abs=0.01)
    kernel.run("assert optimizer.param_groups[0]['params'][0] is model.weight")


@pytest.mark.parametrize("top", ["%mpnb single on", "pass"])
def test_in_single_process_mode_it_runs_at_once(notebook, top):
    notebook.run(top)
    magics = "%%background" if top != "pass" else "%%single_process\n%%background"
    assert notebook.run(f"{magics}\nos.getpid() == KERNEL").displays == [{"text/plain": "True"}]


def test_bad_cells_are_refused_at_once(notebook):
    assert "not a variable's name" in notebook.fail("%%background a.b\npass").error
    assert "`nowhere`, which is not defined" in notebook.fail("%%background nowhere\npass").error
    assert "SyntaxError" in notebook.fail("%%background\nx = (").error
    assert "only one %%checkpoint" in notebook.fail("%%background\n%%spawn_safe\npass").error


def test_what_it_started_ends_with_a_killed_kernel():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            %%background
            __import__("subprocess").Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            stick()
        """)
        kernel.wait_for_file("stuck")


def test_it_starts_though_the_next_cell_holds_the_gil(any_kernel):
    any_kernel.run("""
        import ctypes
        from mpnb.background.in_kernel import scheduling
        scheduling._STARTING_SECONDS = 100  # A slow machine must not decide this.
        access = ctypes.PyDLL("msvcrt" if os.name == "nt" else None)["_access" if os.name == "nt" else "access"]
    """)
    any_kernel.run("""
        interval = sys.getswitchinterval()
        get_ipython().run_cell_magic("background", "", "open('begun', 'w').close()")
        sys.setswitchinterval(100)
        deadline = time.monotonic() + 50
        while (is_waiting := access(b"begun", 0)) and time.monotonic() < deadline:
            pass
        sys.setswitchinterval(interval)
        assert not is_waiting
    """)
    any_kernel.run("%mpnb wait")


def test_a_worker_that_cannot_start_fails_the_cell_with_the_reason(kernel):
    kernel.run("%%spawn_safe --setup\nassert os.getpid() == KERNEL, 'not in a worker'")
    kernel.run("%%background\nnever = 1")
    assert "not in a worker" in kernel.fail("%mpnb wait").error
