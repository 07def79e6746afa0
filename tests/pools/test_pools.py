"""Scheduling, rebinding and lifetime of pools and executors."""

from tests.kernel import Kernel


def test_a_slow_task_does_not_hold_back_the_tiny_ones_behind_it(shared):
    shared.run("""
        def task(n):
            if n == 3000:
                until(lambda: Path("next-ran").exists())
            if n == 3001:
                Path("next-ran").touch()
            return n
        with mp.Pool(2) as pool:
            assert pool.map(task, range(5000), chunksize=1) == list(range(5000))
    """)


def test_every_task_runs_exactly_once_when_batches_are_taken_back(shared):
    shared.run("""
        runs = mp.RawArray("i", 6000)
        def task(n):
            runs[n] += 1
            time.sleep(0.05 if n % 400 == 399 else 0)
        with mp.Pool(3) as pool:
            pool.map(task, range(6000), chunksize=1)
        assert set(runs) == {1}
    """)


def test_imap_reads_an_endless_input_only_so_far_ahead(shared):
    shared.run("""
        import itertools
        read, offset = itertools.count(), 1
        def task(n):
            return n + offset if n < 5 else stick()
        with mp.Pool(2) as pool:
            results = pool.imap(task, (next(read) for _ in itertools.count()))
            offset = 100
            assert [next(results) for _ in range(5)] == [1, 2, 3, 4, 5]
        assert next(read) < 2000
    """)


def test_a_change_in_place_is_warned_of_once(any_kernel):
    any_kernel.run("""
        class Config:
            rate = 1
        settings, log = {"rate": 1}, []
        def rate():
            return settings["rate"] * Config.rate
        pool = mp.Pool(1)
        for _ in range(3):
            log.append(pool.apply(rate))
        assert not codes()
    """)
    cell = any_kernel.run(
        "settings['rate'] = Config.rate = 2\nassert pool.apply(rate) == pool.apply(rate) == 1"
    )
    assert (
        cell.output.count("stale_value: `settings`")
        == cell.output.count("stale_value: `Config`")
        == 1
    )
    assert any_kernel.value("(settings := dict(settings)) and pool.apply(rate)") == 2


def test_what_the_initializer_set_survives_a_rebinding(any_kernel):
    any_kernel.run("""
        model = None
        def load():
            global model
            model = "the worker's"
        pool = mp.Pool(1, load)
        assert pool.apply(lambda: model) == "the worker's"
        model = "the notebook's"
        assert pool.apply(lambda: model) == "the worker's"
    """)


def test_a_global_is_packed_once_for_all_workers_and_tasks(shared):
    shared.run("""
        class Counted:
            def __reduce__(self):
                with open("packed", "a") as file:
                    file.write("x")
                return list, ([0] * 100_000,)
        counted = Counted()
        with mp.Pool(2, maxtasksperchild=2) as pool:
            pool.apply(lambda: len(counted))
            packings = Path("packed").read_text()
            assert pool.map(lambda _: len(counted), range(6), 1) == [100_000] * 6
        assert Path("packed").read_text() == packings
    """)


def test_a_seeded_cell_repeats_itself_and_leaves_the_generator_alone(shared):
    cell = """
        import random
        random.seed(3)
        draws = [mp.Pool(1).apply(lambda: random.random()) for _ in range(2)] + [random.random()]
    """
    first, second = (shared.run(cell) and shared.value("draws") for _ in range(2))
    assert first == second and len(set(first)) == 3
    assert first[2] == shared.value("random.Random(3).random()")


def test_a_failing_callback_does_not_hang_the_pool(shared):
    cell = shared.run("""
        with mp.Pool(1) as pool:
            assert pool.apply_async(abs, (-1,), callback=lambda _: 1 / 0).get() == 1
            assert pool.apply(abs, (-2,)) == 2
    """)
    shared.wait_for_output(cell, "ZeroDivisionError")


def test_executor_cancels_and_shuts_down_as_stock_does(shared):
    shared.run("""
        executor = Executor(1)
        futures = [executor.submit(until, Path("go").exists) for _ in range(4)]
        until(futures[0].running)
        assert futures[3].cancel() and not futures[0].cancel()
        executor.shutdown(wait=False, cancel_futures=True)
        Path("go").touch()
        assert futures[0].result() and all(future.cancelled() for future in futures[1:])
        assert "after shutdown" in str(error_of(executor.submit, abs, 1))
        until(lambda: not mp.active_children())
    """)


def test_forgotten_pools_end_and_deleted_values_are_freed(kernel):
    kernel.run("""
        import numpy as np, weakref
        big = np.ones(1_000_000)
        alive = weakref.ref(big)
        pool, executor = mp.Pool(1), Executor(1)
        assert pool.apply(lambda: big.sum()) == executor.submit(lambda: big.sum()).result() == 1e6
        del big
    """)
    assert kernel.value("alive(), mpnb.status()['reusable_bytes']") == (None, 0)
    kernel.run("del pool, executor\nuntil(lambda: not mp.active_children())")


def test_a_program_without_mpnb_gets_stock_pickles():
    with Kernel() as kernel:
        kernel.run("""
            from multiprocessing.connection import Client, Listener
            class Greeting: pass
            with Listener(("127.0.0.1", 0)) as listener, Client(listener.address) as client:
                client.send(Greeting())
                sent = listener.accept().recv_bytes()
        """)
        assert b"__main__" in kernel.value("sent") and b"mpnb" not in kernel.value("sent")


def test_a_rebinding_survives_an_interrupt_while_it_is_being_packed(kernel):
    kernel.run("""
        class Slow:
            def __reduce__(self):
                if Path("slow").exists():
                    stick()
                return str, ("new",)
        value, pool = "old", mp.Pool(1)
        def read():
            return value
        assert pool.apply(read) == "old"
        value = Slow()
        Path("slow").touch()
    """)
    assert kernel.interrupt("pool.apply(read)").error.startswith("KeyboardInterrupt")
    assert kernel.value("Path('slow').unlink() or pool.apply(read)") == "new"


def test_a_refusal_is_also_what_python_would_have_raised(shared):
    shared.run("""
        import pickle
        from multiprocessing.pool import MaybeEncodingError
        class Refuses:
            def __init__(self, kind): self.kind = kind
            def __reduce__(self): raise self.kind("no")
        with mp.Pool(1) as pool:
            for kind in RuntimeError, AttributeError, ValueError, NotImplementedError:
                error = pickle.loads(pickle.dumps(error_of(pool.apply, id, (Refuses(kind),))))
                assert isinstance(error, kind) and isinstance(error, mpnb.TransferError)
                assert "cannot be sent to a worker" in str(error)
            error = error_of(pool.apply, lambda: (n for n in "ab"))
            assert isinstance(error, MaybeEncodingError) and isinstance(error, mpnb.TransferError)
            assert str(error).startswith("result (generator)") and "generator" in error.value
    """)


def test_the_private_recipes_that_people_share_still_work(any_kernel):
    any_kernel.run("""
        gate, everyone = mp.Semaphore(0), mp.Barrier(3)
        with mp.Pool(1) as pool:
            pool._processes = 3
            pool._repopulate_pool()
            assert sorted(pool.map(lambda _: everyone.wait(), range(3), 1)) == [0, 1, 2]
            assert pool._taskqueue.empty()
        with Executor(1) as executor:
            futures = [executor.submit(gate.acquire) for _ in range(3)]
            assert len(executor._pending_work_items) == 3
            for future in futures:
                gate.release()
                assert future.result()
            assert not executor._pending_work_items
    """)


def test_terminating_an_executors_worker_breaks_it_even_before_the_task_begins(any_kernel):
    any_kernel.run("""
        from concurrent.futures import BrokenExecutor
        with Executor(1, initializer=stick) as executor:
            future = executor.submit(int)
            for process in executor._processes.values():
                process.terminate()
            assert isinstance(future.exception(), BrokenExecutor)
            assert isinstance(error_of(executor.submit, int), BrokenExecutor)
    """)


def test_a_deep_chain_arrives_with_the_lock_at_its_end_and_an_endless_one_is_refused(shared):
    shared.run("""
        chain = lock = mp.Lock()
        for _ in range(50_000):
            chain = [chain]
        def take_the_lock(link):
            while isinstance(link, list):
                link = link[0]
            return link.acquire()
        class Endless:
            def __reduce__(self): return id, (Endless(),)
        with mp.Pool(1) as pool:
            assert pool.apply(take_the_lock, (chain,)) and not lock.acquire(False)
            assert "nested too deeply" in str(error_of(pool.apply, id, (Endless(),)))
    """)


def test_a_class_made_for_a_task_keeps_its_state_and_costs_later_tasks_nothing(any_kernel):
    any_kernel.run("""
        from mpnb.state.sender import _living
        class Base:
            def count(self):
                type(self).calls += STEP
                return type(self).calls, self
        def make():
            class Item(Base):
                calls = 0
            return Item()
        STEP, pool, items = 1, mp.Pool(1), [make() for _ in range(50)]
        assert [pool.apply(Base.count, [item])[0] for item in items] == [1] * 50
        STEP = 2
        for item in items:
            calls, copy = pool.apply(Base.count, [item])
            assert calls == 3 and type(copy) is type(item)
        first = items[0]
        assert pool.apply(lambda: first.count()[0]) == 5
        assert all(len(sender.bindings) < 20 for sender in _living)
    """)


def test_a_socket_in_a_global_is_the_same_one_in_each_worker(shared):
    shared.run("""
        import socket
        ours, theirs = socket.socketpair()
        for _ in range(2):
            with mp.Pool(1) as pool:
                pool.apply(lambda: (theirs.sendall(b"x"), theirs.close()))
            assert ours.recv(9) == b"x"
        theirs.sendall(b"y")
        assert ours.recv(9) == b"y"
        ours.close(), theirs.close()
    """)
