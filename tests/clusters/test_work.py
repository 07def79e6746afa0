"""What workers on a cluster are given, and what comes back."""

import pytest

from tests.clusters.dask_cluster import can_hide_folders
from tests.kernel import linux_only, needs_torch, wait_until


def test_a_pool_uses_every_machine_and_a_number_limits_it(notebook):
    notebook.run("""
        def meet(n):
            (Path("..") / f"here-{n}").touch()
            until(lambda: len(list(Path("..").glob("here-*"))) == 2)
            return machine()

        with mpnb.cluster(client):
            with mp.Pool() as pool:
                assert sorted(pool.map(meet, range(2))) == ["machine-0", "machine-1"]
                workers = [w for w in mpnb.status()["workers"] if w["exit_code"] is None]
                assert [w["host"] for w in workers] == [__import__("platform").node()] * 2
            with mp.Pool(1) as pool:
                assert len(set(pool.map(lambda n: os.getpid(), range(50), 1))) == 1
            with Executor(100) as executor:
                assert list(executor.map(abs, range(0, -3000, -1))) == list(range(3000))
                assert len(executor._processes) <= 2
        with mp.Pool(1) as pool:
            assert pool.apply(os.getcwd) == os.getcwd()
            assert mpnb.status()["workers"][-1]["host"] is None
    """)


@pytest.mark.skipif(not can_hide_folders(), reason="needs a mount namespace")
def test_the_machines_of_these_tests_cannot_see_the_notebooks_folder(notebook):
    notebook.run("assert not any(client.run(os.path.exists, os.getcwd()).values())")


def test_own_packages_go_as_source_and_follow_autoreload(notebook):
    notebook.run("""
        %load_ext autoreload
        %autoreload 2
        Path("shop/plugins").mkdir(parents=True)
        Path("shop/__init__.py").write_text("rate = 1\\ndef price(n):\\n    return rate * n\\n")
        Path("shop/plugins/tax.py").write_bytes("# coding: latin-1\\r\\nNAME = 'é'\\r\\n".encode("latin-1"))
        Path("never_imported.py").write_text("def fail():\\n    raise KeyError('in the source')\\n")
        import shop
        shop.rate = 5

        def lazily():
            import pkgutil, shop.plugins.tax
            return shop.plugins.tax.NAME, [m.name for m in pkgutil.iter_modules(shop.plugins.__path__)]

        block = mpnb.cluster(client)
        block.__enter__()
        pool = mp.Pool(1)
        assert pool.apply(shop.price, [2]) == 10
        assert pool.apply(lazily) == ("é", ["tax"])
        error = error_of(pool.apply, lambda: __import__("never_imported").fail())
        assert "raise KeyError('in the source')" in str(error.__cause__)
        assert not any(client.run(lambda: "shop" in sys.modules).values())
    """)
    notebook.run("""
        Path("shop/__init__.py").write_text("rate = 7\\ndef price(n):\\n    return rate * n + 1000\\n")
        os.utime("shop/__init__.py", (time.time() + 5,) * 2)
    """)
    notebook.run("""
        assert pool.apply(shop.price, [2]) == shop.price(2) > 1000
        block.__exit__(None, None, None)
        %autoreload 0
    """)


def test_settings_setup_cells_and_initializers_follow(notebook):
    notebook.run("%%spawn_safe --setup\nSET_UP_IN = os.getpid()")
    notebook.run("%%spawn_safe shapes\ndef area(side):\n    return side * side")
    notebook.run("""
        import decimal, numpy as np
        decimal.getcontext().prec = 5
        np.seterr(divide="raise")

        def start(value):
            global GIVEN
            GIVEN = value

        def look():
            return str(decimal.Decimal(1) / 3), np.geterr()["divide"], GIVEN, SET_UP_IN == os.getpid()

        with mpnb.cluster(client), mp.Pool(1, start, ["x"]) as pool:
            assert pool.apply(look) == ("0.33333", "raise", "x", True)
            assert pool.apply(lambda: __import__("shapes").area(3)) == 9
        np.seterr(divide="warn")
    """)


def test_the_machine_keeps_its_environment_folder_and_path(dask):
    with dask.notebook("fork", env={"SECRET": "of the laptop"}) as notebook:
        notebook.run("""
            import tempfile
            tempfile.gettempdir()
            os.environ["CHOSEN"] = "in a cell"
            os.environ["PATH"] += os.pathsep + "laptop"
            sys.path.append("laptop")

            def look():
                home = Path(os.environ["MACHINE"])
                assert Path.cwd() == home and Path(tempfile.gettempdir()) == home / "t"
                assert "laptop" not in os.environ["PATH"] and "laptop" not in sys.path
                return os.environ.get("SECRET"), os.environ["CHOSEN"], bytes(mp.current_process().authkey)

            with mpnb.cluster(), mp.Pool(1) as pool:
                secret, chosen, key = pool.apply(look)
            assert (secret, chosen) == (None, "in a cell") and key != mp.current_process().authkey
            assert not set(codes()) - {"slow_start"}, mpnb.status()["findings"]
        """)


@linux_only
def test_variables_stay_behind_though_the_first_environment_is_overwritten(dask):
    with dask.notebook(env={"SECRET": "of the laptop"}) as notebook:
        notebook.run("""
            from unittest import mock
            os.environ["CHOSEN"] = "in a cell"
            blank = mock.patch("psutil.Process.environ", return_value={})  # As setproctitle leaves it.
            with blank, mpnb.cluster(), mp.Pool(1) as pool:
                assert pool.map(os.getenv, ["SECRET", "CHOSEN"]) == [None, "in a cell"]
        """)


def test_the_fix_for_a_threads_queue_is_not_a_manager(notebook):
    cell = notebook.run("""
        import queue
        with mpnb.cluster(client), mp.Pool(1) as pool:
            assert pool.apply(queue.Queue.qsize, [queue.Queue()]) == 0
    """)
    assert "works between threads only" in cell.output
    assert "have each task return" in cell.output and "Manager" not in cell.output


def test_a_large_global_is_one_file_that_each_worker_maps_privately(dask, notebook):
    notebook.run("""
        import numpy as np
        %config Mpnb.warm_start = False
        table, words = np.arange(3_000_000), [f"word {n}".encode() + bytes(300) for n in range(9000)]

        def read(n):
            before, table[0] = int(table[0]), -1
            return before, int(table[n]), len(words), machine()

        block = mpnb.cluster(client)
        block.__enter__()
        for _ in range(2):
            with mp.Pool(maxtasksperchild=1) as pool:
                results = pool.map(read, range(1, 9), 1)
            assert [result[:3] for result in results] == [(0, n, 9000) for n in range(1, 9)]
            assert len({result[3] for result in results}) == 2
    """)

    def tables():
        files = [file for worker in dask.workers for file in worker.files()[0].iterdir()]
        return [file.stat().st_ino for file in files if file.name.endswith("-24000000")]

    assert len(tables()) == 2
    assert len(set(tables())) == 1
    notebook.run("del table, words, pool")
    wait_until(lambda: notebook.run("__import__('gc').collect()") and not tables())
    notebook.run("block.__exit__(None, None, None)\n%config Mpnb.warm_start = True")


def test_a_machine_on_another_host_copies_data_from_its_peer(notebook):
    notebook.run("""
        import numpy as np
        from unittest import mock
        from mpnb.clusters.in_kernel import shipping
        table = np.arange(2_500_000)
        with (
            mock.patch.object(shipping, "_link", return_value=False),
            mock.patch.object(shipping, "_upload", wraps=shipping._upload) as upload,
            mpnb.cluster(client),
            mp.Pool() as pool,
        ):
            seen = set()
            until(lambda: seen.update(pool.map(lambda _: (machine(), int(table.sum())), range(20), 1)) or len(seen) == 2)
        assert {total for _, total in seen} == {int(table.sum())}
        assert upload.call_count == 1
        del upload, table
    """)


def test_large_arguments_and_results(notebook):
    notebook.run("""
        import numpy as np
        arrays = [np.full(400_000, n) for n in range(6)]
        with mpnb.cluster(client), mp.Pool() as pool:
            doubled = pool.map(lambda array: array.__imul__(2), arrays)
            assert pool.apply(bytes, [30_000_000]) == bytes(30_000_000)
        assert all((d == 2 * a).all() for d, a in zip(doubled, arrays)) and arrays[1][0] == 1
    """)


@needs_torch
def test_tensors_are_copied_and_loaders_stay_here(dask):
    with dask.notebook() as notebook:
        notebook.run("""
            import torch
            weights, argument = torch.ones(600_000), torch.ones(3)
            with mpnb.cluster(client), mp.Pool(1) as pool:
                assert pool.apply(lambda x: weights * x.sum(), [argument]).equal(weights * 3)
                assert not argument.is_shared() and "change_not_returned" not in codes()
                pool.apply(torch.Tensor.zero_, [argument])
                assert "change_not_returned" in codes()
                assert "one machine" in str(error_of(pool.apply, len, [argument.share_memory_()]))
                loader = torch.utils.data.DataLoader([0], None, num_workers=1, collate_fn=lambda _: os.getcwd())
                assert list(loader) == [os.getcwd()]
        """)


def test_what_belongs_to_this_machine_is_refused_by_name(notebook):
    notebook.run("""
        import numpy as np, socket, sqlite3
        from multiprocessing import shared_memory
        Path("rows").write_bytes(bytes(64))
        manager, memory = mp.Manager(), shared_memory.SharedMemory(create=True, size=8)
        things = [
            mp.Lock(), mp.Queue(), mp.Value("i"), mp.Pipe()[0], manager.dict(), memory, open("rows"),
            open("log", "ab", 0), np.memmap("rows"), sqlite3.connect("db"), socket.socket(),
        ]
        with mpnb.cluster(client), mp.Pool(1) as pool:
            for thing in things:
                error = error_of(pool.apply, lambda: thing)
                assert isinstance(error, mpnb.TransferError), (thing, error)
                assert "thing (" in str(error) or "thing." in str(error), error
                assert "belongs to one machine" in str(error), error
            assert "belongs to one machine" in str(error_of(pool.apply, id, [things[0]]))
            assert "belongs to one machine" in str(error_of(pool.apply, mp.Lock))
            assert pool.apply(abs, [-1]) == 1
        memory.unlink(), manager.shutdown()
        del things, thing
    """)


def test_joblib_and_a_grid_search(notebook):
    pytest.importorskip("sklearn")
    notebook.run("""
        import numpy as np
        from joblib import Parallel, delayed, effective_n_jobs
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import GridSearchCV
        X = np.random.default_rng(0).normal(size=(8000, 20))

        def search():
            found = GridSearchCV(Ridge(), {"alpha": [0.1, 1e3, 1e5]}, n_jobs=-1).fit(X, X[:, 0])
            return found.cv_results_["mean_test_score"]

        with mpnb.cluster(client):
            assert effective_n_jobs(-1) == 2
            there = search()
            seen = Parallel(-1)(delayed(lambda a: (machine(), a.flags.writeable))(X) for _ in range(4))
            assert all(name.startswith("machine-") and not writeable for name, writeable in seen)
            shared = Parallel(2, mmap_mode="r+")
            assert "one machine" in str(error_of(shared, [delayed(len)(X)]))
        with mpnb.single_process():
            assert np.allclose(there, search())
        assert Parallel(2)([delayed(os.getcwd)()]) == [os.getcwd()]
    """)


def test_a_task_may_start_workers_that_import_own_modules(notebook):
    notebook.run("""
        Path("helpers.py").write_text("def twice(n):\\n    return 2 * n\\n")
        import helpers, numpy as np
        table = np.arange(500_000)

        def inner(n):
            return helpers.twice(int(table[n]))

        def outer():
            with mp.get_context("spawn").Pool(1) as pool:
                return pool.map(inner, [1, 2])

        with mpnb.cluster(client), Executor(1) as executor:
            assert executor.submit(outer).result() == [2, 4]
    """)


def test_the_cell_magic_takes_an_expression_or_an_address(dask, notebook):
    for line in "", "client  # a comment", dask.address, repr(dask.address):
        notebook.run(f"%%cluster {line}\nfuture = Executor(1).submit(machine)")
        assert notebook.value("future.result(0)").startswith("machine-")
    assert "not a int" in notebook.fail("%%cluster 3\npass").error
    assert "mpnb.cluster(address)" in notebook.fail("%%background\n%%cluster\npass").error


def test_a_pool_is_of_no_use_after_its_block(notebook):
    notebook.run("""
        with mpnb.cluster(client):
            pool = mp.Pool(1)
            late = pool.map_async(abs, [-1, -2])
        assert late.get(0) == [1, 2]
        assert "block has ended" in str(error_of(pool.apply, abs, [1]))
    """)
    assert "Nothing ran on the cluster" in notebook.run("%%cluster\npass").output


def test_two_notebooks_do_not_see_each_others_state(dask, notebook):
    code = """
        Path("mine.py").write_text("NAME = {0!r}")
        import mine
        os.environ["WHOSE"] = WHOSE = {0!r}
        block = mpnb.cluster(client)
        block.__enter__()
        pool = mp.Pool()
    """
    look = "set(pool.map(lambda _: (mine.NAME, WHOSE, os.environ['WHOSE']), range(20)))"
    with dask.notebook() as other:
        notebook.run(code.format("first"))
        other.run(code.format("second"))
        assert notebook.value(look) == {("first",) * 3}
        assert other.value(look) == {("second",) * 3}
        notebook.run("block.__exit__(None, None, None)")
        assert other.value(look) == {("second",) * 3}
    # That kernel has been killed with its block open, and `notebook` checks that nothing is left.


def test_dasks_other_work_gets_its_share_of_the_threads(notebook):
    notebook.run("""
        with mpnb.cluster(client), mp.Pool() as pool:
            endless = pool.map_async(time.sleep, [0.05] * 100_000, 1)
            until(lambda: [w["state"] for w in mpnb.status()["workers"][-2:]] == ["busy"] * 2)
            assert client.submit(abs, -3).result(60) == 3 and not endless.ready()
    """)
