"""Machines and schedulers that are unfit, lost, silent or late."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mpnb
from mpnb.cli.kernel import running
from mpnb.clusters.in_kernel import checks
from tests.kernel import command_of, linux_only, posix_only, wait_until, with_path

# Each item leaves a mark, in a folder that all the machines see. Item 5 waits for the test.
SWEEP = """
    def square(n):
        with open("../ran", "a") as marks:
            marks.write(f"{n}\\n")
        if n == 5 and not Path("../go").exists():
            Path("waiting").touch()
            until(Path("../go").exists)
        return n * n
"""


def machine_that_waits(dask, marker="waiting"):
    return wait_until(lambda: [w for w in dask.workers if (w.folder / marker).exists()])[0]


def ran(dask):
    return sorted(map(int, (dask.root / "ran").read_text().split()))


@pytest.mark.parametrize(
    "how", ["killed", *(pytest.param(how, marks=posix_only) for how in ("silent", "preempted"))]
)
def test_a_lost_machine_costs_only_its_running_item(own_dask, how):
    with own_dask.notebook() as notebook:
        notebook.run(
            SWEEP + '    __import__("dask").config.set({"distributed.comm.timeouts.tcp": 11})'
        )
        cell = notebook.start("""
            with mpnb.cluster(client), Executor() as executor:
                assert list(executor.map(square, range(20))) == [n * n for n in range(20)]
            assert "lost with its machine" in [w["ending"] for w in mpnb.status()["workers"]]
        """)
        lost = machine_that_waits(own_dask)
        wait_until(lambda: ran(own_dask) == list(range(20)))
        if how == "preempted":  # As SLURM ends a job, with the worker first to go.
            [worker] = [child for child in lost.children() if "mpnb.entry" in command_of(child)]
            worker.terminate()
            wait_until(lambda: not running(worker))
            lost.process.terminate()
        else:
            lost.process.send_signal(signal.SIGSTOP) if how == "silent" else lost.kill()
        (own_dask.root / "go").touch()
        assert not notebook.finish(cell).error, cell.traceback
        assert ran(own_dask) == sorted([5, *range(20)])
        if how == "silent":
            lost.process.send_signal(signal.SIGCONT)
        wait_until(own_dask.is_clean)


def test_a_lost_scheduler_is_an_error_that_keeps_the_finished_results(own_dask):
    with own_dask.notebook() as notebook:
        notebook.run(SWEEP)
        cell = notebook.start("""
            def when_the_rest_are_done():
                until(lambda: [job["done"] for job in mpnb.status()["jobs"]] == [19])
                Path("done").touch()

            threading.Thread(target=when_the_rest_are_done).start()
            with mpnb.cluster(client), mp.Pool() as pool:
                pool.map(square, range(20), 1)
        """)
        notebook.wait_for_file("done")
        own_dask.scheduler.kill()
        assert "WorkerCrash: The connection to Dask's scheduler" in notebook.finish(cell).error
        assert notebook.value("mpnb.partial_results()") == {n: n * n for n in range(20) if n != 5}
        wait_until(own_dask.is_clean)


def test_work_waits_for_the_first_machine_and_spreads_to_later_ones(own_dask):
    for worker in own_dask.workers:
        worker.kill()
    with own_dask.notebook() as notebook:
        notebook.run("""
            from joblib import Parallel, delayed
            until(lambda: not client.nthreads())

            def sign_in(n):
                (Path("..") / f"{n}-signed-{machine()}-{os.getpid()}").touch()
                time.sleep(0.1)

            block = mpnb.cluster(client)
            block.__enter__()
            pool = mp.Pool()
            pool.map_async(sign_in, ["pool"] * 2000)
            results = Parallel(-1, return_as="generator")(delayed(sign_in)("joblib") for _ in range(2000))
        """)
        own_dask.add_worker()
        wait_until(
            lambda: (
                list(own_dask.root.glob("joblib-signed-*"))
                or list(own_dask.root.glob("pool-signed-*"))
            )
        )
        own_dask.add_worker(threads=4)
        for name in "pool", "joblib":
            wait_until(lambda: len(list(own_dask.root.glob(f"{name}-signed-*"))) == 5, 100)  # noqa: B023


def test_an_item_that_ends_every_machine_is_given_up(own_dask):
    own_dask.add_worker(wait=False)
    own_dask.add_worker()
    with own_dask.notebook() as notebook:
        notebook.run("""
            def end_machine(n):
                __import__("psutil").Process(mp.parent_process().pid).kill()
                time.sleep(60)

            with mpnb.cluster(client), mp.Pool(1) as pool:
                assert "running on 3 machines" in str(error_of(pool.apply, end_machine, [0]))
                assert pool.apply(abs, [-1]) == 1
        """)


def test_a_machine_that_is_busy_with_other_work_is_moved_from_and_may_be_lost(own_dask):
    with own_dask.notebook() as notebook:
        notebook.run("""
            names = {name: address for address, name in client.run(machine).items()}
            with mpnb.cluster(client), mp.Pool(1) as pool:
                first = pool.apply(machine)
                hog = client.submit(stick, workers=[names[first]])
                until(lambda: any(client.run(os.path.exists, "stuck").values()))
                assert pool.apply(machine) != first
            block = mpnb.cluster(client)
            block.__enter__()
        """)
        machine_that_waits(own_dask, "stuck").kill()  # Its agent is still waiting for a thread.
        notebook.run("""
            until(lambda: sys.modules["mpnb.pools.in_kernel.placement"].current_cluster().threads == 1)
            assert mp.Pool().apply(machine) != first and "machine_left_out" not in codes()
        """)


@linux_only
def test_a_machine_with_no_room_for_a_global_is_named(own_dask):
    for worker in own_dask.workers:
        worker.kill()
    own_dask.add_worker(wrapper=["prlimit", "--fsize=1000000"])
    with own_dask.notebook() as notebook:
        error = notebook.fail("""
            until(lambda: len(client.nthreads()) == 1)
            table = bytes(3_000_000)
            with mpnb.cluster(client), mp.Pool() as pool:
                pool.apply(lambda: len(table))
        """).error
    assert "cannot store 3.0 MB in " in error
    assert "TMPDIR" in error


def test_an_adaptive_cluster_grows_from_nothing_to_meet_the_work(kernel):
    pytest.importorskip("distributed")
    kernel.run("""
        from distributed import Client, LocalCluster
        with LocalCluster(0, 1, False, dashboard_address=None) as local, Client(local):
            local.adapt(minimum=0, maximum=3, interval="200ms", target_duration="1s")
            with mpnb.cluster(), mp.Pool() as pool:
                pool.map_async(time.sleep, [1] * 200, 1)
                until(lambda: [w["state"] for w in mpnb.status()["workers"]].count("busy") == 3)
    """)


def installed(folder, name, version):
    (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(
        f"Name: {name}\nVersion: {version}\n"
    )
    (folder / f"{name}-{version}.dist-info/top_level.txt").write_text(name)
    (folder / f"{name}.py").write_text("def answer():\n    return 42\n")


def test_a_missing_package_is_an_error_before_any_work(dask, tmp_path):
    installed(tmp_path / "site-packages", "only_here", "1.0")
    with dask.notebook(env=with_path(tmp_path / "site-packages")) as notebook:
        notebook.run("""
            import only_here
            Path("mine.py").write_text("import only_here\\ndef f():\\n    print('ran')\\n")
            import mine

            def reads_it():
                print("ran"), only_here.answer()

            def imports_it():
                print("ran")
                import only_here

            def does_without():
                try:
                    import only_here
                except ImportError:
                    return "without"
        """)
        cell = notebook.run("""
            with mpnb.cluster(client):
                for function in reads_it, imports_it, only_here.answer, mine.f:
                    with mp.Pool(1) as pool:
                        error = error_of(pool.apply, function)
                    assert isinstance(error, ModuleNotFoundError), error
                    assert "(tcp://127.0.0.1:" in str(error) and "pip install only_here" in str(error)
                with mp.Pool(1) as pool:
                    assert pool.apply(does_without) == "without"
        """)
        assert "ran" not in cell.output


def test_other_versions_warn_once_and_another_mpnb_is_refused(own_dask, tmp_path):
    installed(tmp_path / "here/site-packages", "solver", "1.0")
    installed(tmp_path / "there/site-packages", "solver", "2.0")
    for worker in own_dask.workers:
        worker.kill()
    for _ in range(2):
        own_dask.add_worker(env=with_path(tmp_path / "there/site-packages"))
    with own_dask.notebook(env=with_path(tmp_path / "here/site-packages")) as notebook:
        cell = notebook.run("""
            import solver
            until(lambda: len(client.nthreads()) == 2)
            block = mpnb.cluster(client)
            block.__enter__()
            for _ in range(2):
                assert mp.Pool().apply(solver.answer) == 42
        """)
        assert cell.output.count("versions_differ") == 1
        assert "solver is 2.0 on " in cell.output
        (tmp_path / "old/mpnb").mkdir(parents=True)
        (tmp_path / "old/mpnb/__init__.py").write_text("__version__ = '0.0.1'")
        own_dask.add_worker(env={"PYTHONPATH": str(tmp_path / "old")})
        notebook.run("""
            until(lambda: "machine_left_out" in codes())
            assert mp.Pool().map(abs, [-1]) == [1]
            block.__exit__(None, None, None)
        """)
        error = notebook.fail("with mpnb.cluster(client): print('ran')").error
        assert f"has mpnb 0.0.1, and the notebook has {mpnb.__version__}" in error
        assert f"pip install mpnb=={mpnb.__version__}" in error


def test_another_python_and_no_mpnb_are_named_with_their_fixes():
    ours = checks._Installation("laptop", "cpython 3.11", "1.0", 7)
    assert checks._mismatch("tcp://node:1", ours._replace(host="node"), ours) is None
    other_python = checks._mismatch(
        "tcp://node:1", ours._replace(host="node", python="cpython 3.12"), ours
    )
    assert "node (tcp://node:1) has Python 3.12, and the notebook has 3.11" in other_python
    assert "pip install mpnb==1.0" in checks._mismatch("", ours._replace(mpnb=None), ours)
    assert "another build of mpnb 1.0" in checks._mismatch("", ours._replace(checksum=8), ours)


def test_with_no_client_the_error_shows_how_to_make_one(kernel):
    pytest.importorskip("distributed")
    kernel.run("mpnb.cluster; assert not {'dask', 'distributed'} & set(sys.modules)")
    lines = kernel.fail("with mpnb.cluster(): pass").error.splitlines()
    assert [line.strip() for line in lines[-2:]] == [
        "from distributed import Client",
        "client = Client()",
    ]


def test_without_dask_the_error_names_the_extra():
    program = "import sys, mpnb; sys.modules['distributed'] = None; mpnb.enable(); mpnb.cluster().__enter__()"
    folder = Path(mpnb.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True
    )
    assert "pip install 'mpnb[cluster]'" in done.stderr
