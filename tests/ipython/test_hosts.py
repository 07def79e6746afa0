"""What front ends and other software do to a kernel."""

import sys

import ipykernel
import pytest

from tests.kernel import PRELUDE, TIMEOUT, Cell, Kernel


def test_a_front_ends_own_requests_start_nothing_and_make_workers_import_nothing(kernel):
    code = "def _look():\n    import IPython.core.completer, multiprocessing\n_look()\ndel _look"
    for options in {"store_history": False}, {"silent": True}:
        assert not kernel.finish(kernel.start(code, **options)).error
    assert kernel.value("mpnb.status()['helpers']") == []
    kernel.run("""
        with mp.Pool(1) as pool:
            assert not pool.apply(lambda: "IPython" in sys.modules)
    """)


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="needs subshells")
def test_cells_of_subshells_overlap():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        run_overlapping_cells(kernel)


def run_overlapping_cells(kernel):
    client = kernel.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.control_channel.get_msg(timeout=TIMEOUT)["content"]["subshell_id"]
    main = kernel.start("""
        Path("main").touch()
        until(Path("go").exists)
        with mp.Pool(1) as pool:
            pool.apply(print, ["for the main shell"])
    """)
    kernel.wait_for_file("main")
    other, request = Cell(), client.session.msg("execute_request", {
        "code": "Path('go').touch()\nuntil(Path('end').exists)", "silent": False, "store_history": True,
    })  # fmt: skip
    request["header"]["subshell_id"], other.id = subshell, request["header"]["msg_id"]
    client.shell_channel.send(request)
    assert kernel.finish(main).output == "for the main shell\n"
    (kernel.folder / "end").touch()
    assert not kernel.finish(other).error
    assert kernel.value("len(sys.modules['mpnb.namespace.cells'].record.running)") == 1


def ask_debugger(kernel, command, **arguments):
    request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
    kernel.client.control_channel.send(kernel.client.session.msg("debug_request", request))
    assert kernel.client.control_channel.get_msg(timeout=TIMEOUT)["content"]["success"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads workers' command lines")
@pytest.mark.parametrize("warm_start", [True, "spares"])
def test_processes_that_start_under_jupyters_debugger_serve_later_pools(warm_start):
    with Kernel(tidy=False) as kernel:
        kernel.run(f"{PRELUDE}\n%config Mpnb.warm_start = False")
        ask_debugger(kernel, "initialize", adapterID="python", pathFormat="path")
        ask_debugger(kernel, "attach")
        kernel.run(f"%config Mpnb.warm_start = {warm_start!r}\nimport multiprocessing")
        kernel.wait_until_warm()
        ask_debugger(kernel, "disconnect", restart=False, terminateDebuggee=False)
        kernel.run("""
            with mp.Pool(2) as pool:
                assert pool.map_async(lambda _: "pydevd" in sys.modules, [0, 1]).get(60) == [False] * 2
        """)


@pytest.mark.skipif(sys.platform != "linux", reason="imitates macOS")
@pytest.mark.parametrize("warm_start", [False, "spares"])
def test_accelerate_gets_its_thread_count_before_it_loads(warm_start, monkeypatch):
    monkeypatch.setenv("MPNB_TEST_PROFILE", "macos")
    with Kernel() as kernel:
        kernel.run(f"{PRELUDE}\nimport multiprocessing\n%config Mpnb.warm_start = {warm_start!r}")
        for count in 3, 1:
            kernel.run(f"%config Mpnb.threads_per_worker = {count}")
            kernel.run("""
                with mp.Pool(1) as pool:
                    at_start = pool.apply(lambda: Path("/proc/self/environ").read_bytes().split(b"\\0"))
            """)
            assert f"VECLIB_MAXIMUM_THREADS={count}".encode() in kernel.value("at_start")


def test_an_executor_can_be_warmed_up_as_torchs_inductor_does(kernel):
    kernel.run("""
        with Executor(2) as executor:
            for _ in range(3):
                executor._adjust_process_count()
            assert len(executor._processes) == 2 and executor.submit(abs, -1).result() == 1
    """)


def test_a_container_whose_own_pickling_loses_its_items_is_refused(kernel):
    kernel.install(
        shelf="""
import sqlite3
class Shelf:
    def __init__(self, path):
        self.__setstate__({"path": path})
    def __len__(self):
        return self.db.execute("select count(*) from t").fetchone()[0]
    def __getstate__(self):
        return {"path": self.path}
    def __setstate__(self, state):
        self.path, self.db = state["path"], sqlite3.connect(state["path"], isolation_level=None)
        self.db.execute("create table if not exists t (n)")
"""
    )
    kernel.run("""
        from shelf import Shelf
        on_disk, in_memory = Shelf("shelf.db"), Shelf(":memory:")
        for each in on_disk, in_memory:
            each.db.execute("insert into t values (1)")
        with mp.Pool(1) as pool:
            assert pool.apply(lambda: len(on_disk)) == 1
            error = error_of(pool.apply, lambda: len(in_memory))
        assert type(error) is mpnb.TransferError and "0 items of its 1" in str(error), error
    """)
