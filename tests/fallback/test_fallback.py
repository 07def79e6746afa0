"""The single-process switch, hand-over, and `%mpnb debug`."""

import pytest

from tests.kernel import TIMEOUT, needs_torch


def test_tasks_run_on_the_main_thread_with_initializers_and_callbacks(shared):
    shared.run("""
        earlier = mp.Pool(1)
        %mpnb single on
        def start(word):
            global greeting
            greeting = word
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        def where(_=None):
            return os.getpid() == KERNEL and threading.current_thread() is threading.main_thread()
        called = []
        with mp.Pool(2, start, ("hi",)) as pool, Executor(1) as executor:
            assert pool.map_async(where, range(3), callback=called.append).get() == called[0] == [True] * 3
            assert executor.submit(where).result() and earlier.apply(where) and greeting == "hi"
            assert type(error_of(pool.apply, lambda: 1 / 0)) is ZeroDivisionError
            assert pool.apply(next, (iter(n for n in [5]),)) == 5
    """)
    assert shared.interrupt("mp.Pool(1).map(lambda _: stick(), range(3))").error.startswith(
        "KeyboardInterrupt"
    )


def test_each_task_sees_its_own_loop_variable_and_no_one_has_to_wait(shared):
    shared.run("""
        %%single_process
        pool = mp.Pool(2)
        pending = []
        for rate in range(4):
            pending.append(pool.apply_async(lambda: rate))
        assert [result.get() for result in pending] == [0, 1, 2, 3]
        until(pool.apply_async(abs, (1,)).ready)
    """)


def test_tasks_that_wait_for_each_other_or_for_the_notebook_do_not_hang(shared):
    shared.run("""
        %%single_process
        both, inbox = mp.Barrier(2), mp.Queue()
        with mp.Pool(2) as pool:
            assert sorted(pool.map(lambda _: both.wait(), range(2), 1)) == [0, 1]
            pending = pool.apply_async(lambda: inbox.get())
            inbox.put(7)
            assert pending.get() == 7
    """)


def test_a_process_is_a_thread_with_its_own_pipes(shared):
    shared.run("""
        %%single_process
        def serve(ours, theirs):
            theirs.close()
            ours.send(os.getpid())
            sys.exit(3)
        here, there = mp.Pipe()
        process = mp.Process(target=serve, args=(there, here))
        process.start()
        there.close()
        assert here.recv() == KERNEL and type(error_of(here.recv)) is EOFError
        process.join()
        assert process.exitcode == 3
        process = mp.Process(target=stick, args=("thread",))
        process.start(), process.terminate(), process.join()
        assert process.exitcode == -signal.SIGTERM
        with mp.Manager() as manager:
            assert manager._process.pid != KERNEL
    """)


def test_what_cannot_be_handed_over_is_left_running_with_the_reason(any_kernel):
    cell = any_kernel.run("""
        go, pool, other = mp.Event(), mp.Pool(1), mp.Pool(1)
        process = mp.Process(target=go.wait)
        process.start()
        locked = pool.apply_async(lambda: go.wait() and os.getpid())
        rate = 1
        bound = other.apply_async(lambda: until(Path("go").exists) and rate)
        rate = 2
        mpnb.single_process()
        assert len(mpnb.status()["left_running"]) == 3
        go.set(), Path("go").touch(), process.join()
        assert locked.get() != KERNEL and bound.get() == 1 and process.exitcode == 0
    """)
    for reason in (
        "a running process cannot be moved",
        "reaches a process lock",
        "need `rate` as it was",
    ):
        assert reason in cell.output


@needs_torch
def test_an_iterable_dataset_is_left_running_and_a_persistent_loader_goes_back(kernel):
    cell = kernel.run("""
        from torch.utils.data import DataLoader, IterableDataset
        class Stream(IterableDataset):
            def __iter__(self):
                return (os.getpid() == KERNEL for _ in range(6))
        loader = DataLoader(Stream(), batch_size=None, num_workers=1, persistent_workers=True)
        batches = iter(loader)
        with mpnb.single_process():
            assert [next(batches) for _ in range(6)] == [False] * 6
            assert list(loader) == list(loader) == [True] * 6
        assert list(loader) == [False] * 6
    """)
    assert "in mid-stream" in cell.output


@needs_torch
@pytest.mark.timeout(900)
def test_the_switch_at_200_random_moments_loses_and_doubles_nothing(kernel):
    kernel.run("""
        import random
        from concurrent.futures import ProcessPoolExecutor
        from torch.utils.data import DataLoader
        COUNT = 40
        def work(n):
            time.sleep(0.0005 * (n % 4))
            return n, os.getpid() == KERNEL
        class Numbers:
            def __len__(self):
                return COUNT
            def __getitem__(self, index):
                return work(index)
        def with_pool(use):
            with mp.Pool(2) as pool:
                return list(use(pool))
        def with_executor():
            with ProcessPoolExecutor(2) as executor:
                return [future.result() for future in [executor.submit(work, n) for n in range(COUNT)]]
        WAYS = [
            lambda: with_pool(lambda pool: pool.map(work, range(COUNT), 3)),
            lambda: with_pool(lambda pool: pool.imap(work, range(COUNT))),
            lambda: sorted(with_pool(lambda pool: pool.imap_unordered(work, range(COUNT)))),
            with_executor,
            lambda: list(DataLoader(Numbers(), batch_size=None, num_workers=2)),
        ]
    """)
    kernel.wait_until_warm()
    kernel.run(
        """
        def seconds_for(way):
            began = time.monotonic()
            way()
            return time.monotonic() - began
        lengths, moments, mixed = list(map(seconds_for, WAYS)), random.Random(0), set()
        for turn in range(200):
            switch = threading.Timer(moments.uniform(0, lengths[turn % 5]), mpnb.single_process)
            switch.start()
            numbers, places = zip(*WAYS[turn % 5]())
            switch.join()
            mpnb.single_process(False)
            assert list(numbers) == list(range(COUNT)), (turn, numbers)
            mixed |= {turn % 5} if len(set(places)) == 2 else set()
        assert mixed and not mp.active_children() and "worker_crash" not in codes()
    """,
        timeout=850,
    )


def debug(kernel, *commands):
    cell = kernel.start("%mpnb debug", allow_stdin=True)
    for command in commands:
        kernel.client.get_stdin_msg(timeout=TIMEOUT)
        kernel.client.input(command)
    return kernel.finish(cell)


def test_debug_stops_at_the_failed_task_and_warns_after_a_crash(kernel):
    assert "has failed yet" in kernel.fail("%mpnb debug").error
    kernel.run("def parse(text):\n    half = text * 2\n    return int(half)\npool = mp.Pool(1)")
    kernel.fail("pool.map(parse, ['1', 'x'], 1)")
    assert f"('xx', {kernel.process.pid})" in debug(kernel, "p half, os.getpid()", "q").output
    kernel.fail("pool.apply(lambda: os.getpid() == KERNEL or os._exit(1))")
    assert "may crash this kernel" in debug(kernel).output
    assert "ran without an error" in debug(kernel).output


@needs_torch
def test_debug_stops_at_the_failed_sample(kernel):
    kernel.fail("""
        from torch.utils.data import DataLoader
        class Inverse:
            def __getitem__(self, index):
                return 1 / (index - 5)
        list(DataLoader(Inverse(), sampler=range(8), batch_size=2, num_workers=1))
    """)
    assert "('index', 5)" in debug(kernel, "p 'index', index", "q").output
