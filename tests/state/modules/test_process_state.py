"""What a module sets up or notes as it is used is its process's own, as it is without mpnb."""

import pytest

from tests.kernel import PRELUDE, Kernel
from tests.state.modules.test_modules import INSTALLED, not_sent, write

FINISHED = """
def in_a_finished_worker(function, *args):
    with Executor(1) as executor:
        return executor.submit(function, *args).result()
"""


@pytest.fixture(params=[True, "spares"], ids=["default", "spares"])
def kernel(request):
    with Kernel("spawn") as kernel:
        kernel.run(PRELUDE)
        kernel.run(f"%config Mpnb.warm_start = {request.param!r}\n{FINISHED}")
        yield kernel


@pytest.mark.parametrize(
    "register",
    ["atexit.register(tidy)", "weakref.finalize(tidy, tidy)"],
    ids=["atexit", "finalize"],
)
def test_an_exit_handler_has_the_settings_and_only_its_workers_notes(kernel, register):
    write(kernel, "notes.py", "REMOVE = set()\ndef temporary(name): REMOVE.add(name)")
    write(kernel, "metrics.py", f"""
        import atexit, os, weakref, notes
        OUT, rows, totals = "default.txt", ["header"], {{}}
        def record(row):
            rows.append(row)
            totals[row] = 1
            open(row, "w").close()
            notes.temporary(row)
            return list(rows)
        def tidy():
            with open(OUT, "a") as file:
                file.write(repr((rows, totals)))
            for name in notes.REMOVE:
                os.remove(name)
        {register}
    """)  # fmt: skip
    kernel.run("import metrics\nmetrics.OUT = 'chosen.txt'\nmetrics.record('kernels')")
    for _ in range(2):  # The second may be in the same process.
        seen = kernel.value("in_a_finished_worker(metrics.record, 'workers')")
        assert seen == ["header", "kernels", "workers"]
    assert (
        kernel.folder / "chosen.txt"
    ).read_text() == 2 * "(['header', 'workers'], {'workers': 1})"
    assert (kernel.folder / "kernels").exists() and not (kernel.folder / "workers").exists()
    assert not not_sent(kernel)


@pytest.mark.parametrize("place", [".", INSTALLED], ids=["own", "installed"])
def test_a_public_guard_does_not_go_without_its_thread(kernel, place):
    write(kernel, f"{place}/server.py", """
        import threading
        started = False
        def is_served():
            global started
            if not started:
                threading.Thread(target=threading.Event().wait, name="s", daemon=True).start()
                started = True
            return "s" in [thread.name for thread in threading.enumerate()]
    """)  # fmt: skip
    kernel.run("import server\nserver.is_served()")
    assert kernel.value("in_worker(server.is_served)") and not not_sent(kernel)


def test_a_public_count_follows_though_its_function_uses_a_thread(kernel):
    write(kernel, "server.py", """
        import threading
        served = 0
        def serve():
            global served
            if served < 5:
                threading.Thread().start()
                served += 1
            return served
    """)  # fmt: skip
    kernel.run("import server\nserver.serve()")
    assert kernel.value("in_worker(server.serve)") == 2


def test_a_worker_sets_up_its_own_log_listener(kernel):
    write(kernel, "logs.py", """
        import logging, logging.handlers, queue
        log = logging.getLogger("app")
        def say(text):
            if not log.handlers:
                log.addHandler(logging.handlers.QueueHandler(records := queue.Queue()))
                logging.handlers.QueueListener(records, logging.FileHandler("app.log")).start()
            log.warning(text)
            log.handlers[0].queue.join()
    """)  # fmt: skip
    kernel.run("import logs\nlogs.say('kernel')\nin_worker(lambda: logs.say('worker'))", timeout=60)
    assert (kernel.folder / "app.log").read_text().split() == ["kernel", "worker"]


def test_a_connection_that_would_lose_a_function_is_made_by_the_worker(kernel):
    write(kernel, "store.py", """
        import sqlite3
        _connection = None
        def twice(n):
            global _connection
            if _connection is None:
                _connection = sqlite3.connect("a.db")
                _connection.create_function("twice", 1, lambda x: 2 * x)
            return _connection.execute("select twice(?)", [n]).fetchone()[0]
    """)  # fmt: skip
    kernel.run("import store\nstore.twice(1)")
    assert kernel.value("in_worker(lambda: store.twice(4))") == 8


@pytest.mark.parametrize(
    ("make", "path", "drop"),
    [
        ("pass", "big.X", "big.X = None"),
        ("pass", "big.TABLE['x']", "big.TABLE.clear()"),
        ("big.X = big.ones(3)", "big.X", "del big.X"),
        ("big.TABLE['x'] = big.ones(3)", "big.TABLE['x']", "big.TABLE.clear()"),
    ],
)
def test_a_living_pool_does_not_keep_what_a_module_has_let_go_of(kernel, make, path, drop):
    pytest.importorskip("numpy")
    write(kernel, "big.py", """
        import numpy
        def ones(value): return numpy.full(500_000, value)
        X, TABLE = ones(1), {"x": ones(2)}
        def look(): return str(globals().get("X", "gone"))[:4], [int(v[0]) for v in TABLE.values()]
    """)  # fmt: skip
    kernel.run(f"import big, gc, weakref\n{make}\nheld, pool = weakref.ref({path}), mp.Pool(1)")
    assert kernel.value("pool.apply(big.look) == big.look()")
    kernel.run(drop)
    assert kernel.value("gc.collect() * 0, held() is None") == (0, True)
    assert kernel.value("pool.apply(big.look), in_worker(big.look)") == 2 * (
        kernel.value("big.look()"),
    )
