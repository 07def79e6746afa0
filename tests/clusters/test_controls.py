"""Output, errors and the dashboard's controls, for workers on a cluster."""

import re

import pytest

from tests.kernel import posix_only

STUCK = """
    def stuck(n):
        while n == 3:
            time.sleep(0.05)
        return n

    def is_stuck():
        return any(w["input"] == "stuck(3)" and w["item"] for w in mpnb.status()["workers"])

    def when_stuck(action):
        threading.Thread(target=lambda: until(is_stuck) and action()).start()
"""


@pytest.fixture(autouse=True)
def _stuck(notebook):
    notebook.run(STUCK)


def test_prints_plots_and_errors_reach_the_cell(notebook):
    pytest.importorskip("matplotlib")
    cell = notebook.run("""
        def draw(n):
            import matplotlib.pyplot as plt
            print("é" * 100_000, "drew", n)
            plt.plot([n, 1])
            plt.show()
            return 1 / n

        with mpnb.cluster(client), mp.Pool(1) as pool:
            pool.apply(draw, [1])
            print("after")
            error = error_of(pool.map, lambda n: 1 / n, [1, 0])
    """)
    assert cell.output.endswith("é drew 1\nafter\n")
    assert sum("image/png" in display for display in cell.displays) == 1
    assert notebook.value("error.__notes__[0]") == "The input was <lambda>(0)"
    assert re.search(r"cell \d+, line 11", notebook.value("str(error.__cause__)"))


def test_a_missing_file_names_the_machine_and_a_breakpoint_says_so_at_once(notebook):
    notebook.run("""
        Path("data.csv").touch()
        with mpnb.cluster(client), mp.Pool(1) as pool:
            assert "has its own files" in error_of(pool.apply, open, ["data.csv"]).__notes__[0]
            assert "debugger on a cluster" in str(error_of(pool.apply, lambda: breakpoint()))
    """)


@posix_only
def test_a_crash_costs_one_item_and_its_report_names_the_host(notebook):
    notebook.run("""
        def crash(n):
            __import__("ctypes").string_at(0)

        with mpnb.cluster(client), mp.Pool() as pool:
            error = error_of(pool.apply, crash, [7])
            assert pool.map(abs, [-1]) == [1]
    """)
    report = notebook.value("str(error)")
    assert re.search(r"\(pid \d+ on \S+\) died while running crash: segmentation fault", report)
    assert re.search(r"(?s)The input was crash\(7\).*cell \d+, line 2, in crash", report)


def test_a_timeout_fails_one_item(notebook):
    notebook.run("""
        %config Mpnb.task_timeout = 2
        with mpnb.cluster(client), mp.Pool() as pool:
            error = error_of(pool.map, stuck, range(8), 4)
        %config Mpnb.task_timeout = None
        assert isinstance(error, mpnb.TaskTimeout) and "in stuck" in str(error)
        assert mpnb.partial_results() == {n: n for n in range(8) if n != 3}
    """)


def test_stacks_and_stop(notebook):
    notebook.run("""
        seen = []
        with mpnb.cluster(client), mp.Pool() as pool:
            when_stuck(lambda: [seen.append(mpnb.monitor.stacks()), mpnb.monitor.stop()])
            assert "stopped by the user" in str(error_of(pool.map, stuck, range(8)))
            assert pool.apply(stuck, [1]) == 1
        assert "in stuck" in seen[0]
    """)


def test_interrupt_ends_the_work_and_the_block(notebook):
    cell = notebook.interrupt("""
        when_stuck(Path("stuck").touch)
        with mpnb.cluster(client):
            mp.Pool().map(stuck, range(8))
    """)
    assert cell.error.startswith("KeyboardInterrupt")
    assert notebook.value("mpnb.partial_results().items() <= {n: n for n in range(8)}.items()")


def test_single_process_takes_over_work_that_holds_a_large_array(notebook):
    notebook.run("""
        import numpy as np

        def stuck_there(array):
            return int(array.sum()) if os.getpid() == KERNEL else stuck(3)

        def is_stuck():
            return any(w["item"] for w in mpnb.status()["workers"])

        with mpnb.cluster(client), mp.Pool() as pool:
            when_stuck(mpnb.single_process)
            assert pool.map(stuck_there, [np.ones(200_000)] * 3) == [200_000] * 3
    """)


def test_quick_tasks_are_taken_back_from_behind_a_stuck_one(notebook):
    notebook.run("""
        with mpnb.cluster(client), mp.Pool() as pool:
            until(lambda: len(set(pool.map(lambda _: machine(), range(20), 1))) == 2)
            inputs = [0] * 3000 + [3] + [0] * 3000
            results = pool.imap_unordered(stuck, inputs)
            assert [results.next(60) for _ in inputs[1:]] == [0] * 6000
    """)


def test_a_checkpoint_is_shared_with_local_runs(notebook):
    notebook.run("""
        def where(n):
            return n, os.environ.get("MACHINE") is not None

        with mpnb.checkpoint("sweep.mpnb"):
            with mpnb.cluster(client), mp.Pool() as pool:
                pool.map(where, range(3))
            with mp.Pool(1) as pool:
                assert pool.map(where, range(4)) == [(0, True), (1, True), (2, True), (3, False)]
    """)
