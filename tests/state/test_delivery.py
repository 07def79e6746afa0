"""Globals reach a living worker whole or not at all, and only those that are wanted."""


def test_no_task_runs_after_a_setup_cell_has_failed_in_its_worker(any_kernel):
    any_kernel.run("K = 1\npool = mp.Pool(1)\nassert pool.apply(lambda: K) == 1")
    any_kernel.run("""
        %%spawn_safe once --setup
        Path("runs").open("a").write("x")
        os.mkdir("out")
    """)
    any_kernel.run("""
        K = 2
        for _ in range(3):
            assert type(error_of(pool.apply, lambda: K)) is FileExistsError
    """)
    assert (any_kernel.folder / "runs").read_text() == "xx"
    any_kernel.run("%%spawn_safe once --setup\nos.makedirs('out', exist_ok=True)")
    assert any_kernel.value("pool.apply(lambda: K)") == 2


def test_a_global_that_cannot_be_unpacked_does_not_leave_the_old_one(shared):
    shared.run("""
        class Fragile:
            def __reduce__(self):
                return int, ("not a number",)
        def read():
            return value
        with mp.Pool(1) as pool:
            value = 1
            assert pool.apply(read) == 1
            value = Fragile()
            for _ in range(2):
                assert type(error_of(pool.apply, read)) is mpnb.TransferError
            value = 3
            assert pool.apply(read) == 3
    """)


def test_large_globals_share_their_records(shared):
    shared.run("""
        import types
        records = [{"id": i} if i % 2 else types.SimpleNamespace(id=i) for i in range(25_000)]
        by_id = dict(enumerate(records))
        with mp.Pool(1) as pool:
            assert pool.apply(lambda: all(records[i] is by_id[i] for i in by_id))
    """)


def test_a_key_or_a_method_with_a_globals_name_does_not_send_it(shared):
    shared.run("""
        data, host = [1], list(range(100_000))
        def work(model, row):
            model.eval()
            return row["data"], "me@host"
        sent = {row.name for row in mpnb.why(work).rows if row.bytes}
        assert sent == {"work"}, sent
    """)


def test_a_global_named_in_a_string_costs_little_and_changes_no_answer(shared):
    shared.run("""
        import numpy as np
        weights, tables = [1], {"large": np.ones(1_000_000)}
        def talk():
            return "loading weights and tables"
        assert mpnb.why(talk).bytes < 10_000
        with mp.Pool(1) as pool:
            pool.apply(talk)
            weights.append(2)
            assert pool.apply(lambda: weights) == [1, 2]
    """)
