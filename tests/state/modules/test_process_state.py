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
    ["atexit.register(tidy)", "atexit.register(lambda: tidy())", "weakref.finalize(tidy, tidy)"],
)
def test_an_exit_handler_has_the_settings_and_only_its_workers_notes(kernel, register):
    write(kernel, "metrics.py", f"""
        import atexit, collections, os, weakref
        OUT, MARK, rows, _dirty = "default.txt", "", collections.defaultdict(list), False
        def configure(path):
            global OUT
            OUT = path
        def record(row):
            global _dirty
            rows["loss"].append(row)
            _dirty = True
        def _write():
            with open(OUT, "a") as file:
                file.write(MARK + " ".join(rows["loss"]))
        def tidy():
            if _dirty:
                _write()
        {register}
    """)  # fmt: skip
    kernel.run("import metrics as m\nm.configure('out.txt'), m.record('kernels')\nm.MARK = '>'")
    for _ in range(2):  # The second may be in the same process.
        kernel.run("in_a_finished_worker(m.record, 'workers')")
    assert (kernel.folder / "out.txt").read_text() == ">workers>workers"
    [warning] = not_sent(kernel)
    assert "metrics.rows" in warning and "exit handler" in warning


@pytest.mark.parametrize("place", [".", INSTALLED], ids=["own", "installed"])
def test_a_worker_leaves_the_folder_that_the_kernel_made_on_first_use(kernel, place):
    write(kernel, f"{place}/scratch.py", """
        import atexit, shutil, tempfile
        open("imported", "w").close()  # So it is not imported ahead, and its handler runs.
        _folder, RATE = None, 1
        def folder():
            global _folder
            _folder = _folder or tempfile.mkdtemp(dir=".")
            return _folder
        @atexit.register
        def remove():
            if _folder:
                shutil.rmtree(_folder)
    """)  # fmt: skip
    kernel.run("""
        import scratch
        ours, scratch.RATE = scratch.folder(), 2
        theirs, rate = in_a_finished_worker(lambda: (scratch.folder(), scratch.RATE))
    """)
    assert kernel.value("os.path.isdir(ours), os.path.isdir(theirs), rate") == (True, False, 2)
    assert not not_sent(kernel)


@pytest.mark.parametrize("place", [".", INSTALLED], ids=["own", "installed"])
def test_a_public_guard_does_not_go_without_its_thread(kernel, place):
    write(kernel, f"{place}/server.py", """
        import threading
        started, RATE = False, 1
        def is_served():
            global started
            if not started:
                threading.Thread(target=threading.Event().wait, name="s", daemon=True).start()
                started = True
            return "s" in [thread.name for thread in threading.enumerate()]
    """)  # fmt: skip
    kernel.run("import server\nserver.is_served()\nserver.RATE = 2")
    assert kernel.value("in_worker(lambda: (server.is_served(), server.RATE))") == (True, 2)
    assert not not_sent(kernel)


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


@pytest.mark.parametrize("data", ["numpy.zeros(500_000)", "pandas.Series(numpy.zeros(500_000))"])
def test_a_second_name_for_a_modules_data_is_still_that_data(kernel, data):
    pytest.importorskip("pandas")
    write(kernel, "big.py", f"import numpy, pandas\nDATA, TABLE = {data}, {{}}")
    kernel.run("""
        import big
        big.TABLE["x"], pool = big.DATA, mp.Pool(1)
        look = lambda: (big.TABLE["x"] is big.DATA, int(big.TABLE["x"][0]))
    """)
    for value in 1, 2:
        assert kernel.value(f"big.DATA.__setitem__(0, {value}) or pool.apply(look)") == (
            True,
            value,
        )


def test_a_long_table_that_is_filled_again_is_read_once(kernel):
    write(kernel, "words.py", "TABLE = {str(n): n for n in range(300)}")
    kernel.run("""
        import words
        def count_readings():
            from mpnb.state.modules import baseline
            stock, os.readings = baseline.original, []
            baseline.original = lambda *args: os.readings.append(1) or stock(*args)
        pool, saved = mp.Pool(1, count_readings), dict(words.TABLE)
        look = lambda: (len(words.TABLE), len(os.readings) < 300)
    """)
    assert kernel.value("words.TABLE.clear() or pool.apply(look)") == (0, True)
    kernel.run("pool.apply(lambda: os.readings.clear())")
    assert kernel.value("words.TABLE.update(saved) or pool.apply(look)") == (300, True)


@pytest.mark.parametrize("receiver", ["cls", "klass"])
def test_a_descriptor_that_a_class_opened_on_first_use_stays_behind(kernel, receiver):
    write(kernel, "sink.py", f"""
        import os
        class Sink:
            fd = -1
            @classmethod
            def write({receiver}, data):
                if {receiver}.fd < 0:
                    {receiver}.fd = os.open("out.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.write({receiver}.fd, data)
    """)  # fmt: skip
    kernel.run("from sink import Sink\nSink.write(b'k')\nin_worker(lambda: Sink.write(b'w'))")
    assert (kernel.folder / "out.txt").read_text() == "kw" and not not_sent(kernel)


def test_a_buffer_that_was_replaced_at_its_last_flush_is_still_a_note(kernel):
    write(kernel, "metrics.py", """
        import atexit
        class Buffer:
            def __init__(self):
                self.rows = []
                atexit.register(self.flush)
            def add(self, row): self.rows.append(row)
            def flush(self):
                with open("out.txt", "a") as file:
                    file.writelines(self.rows)
                self.rows = []
        buffer = Buffer()
    """)  # fmt: skip
    kernel.run("import metrics as m\nm.buffer.add('1'), m.buffer.flush(), m.buffer.add('2')")
    kernel.run("in_a_finished_worker(lambda: m.buffer.add('w'))\nm.buffer.flush()")
    assert (kernel.folder / "out.txt").read_text() == "1w2"


def test_joblibs_workers_run_their_exit_handlers_if_shut_down_just_as_a_call_ends(kernel):
    pytest.importorskip("joblib")
    write(kernel, "job.py", "import atexit\natexit.register(open, 'exited', 'w')\ndef work(): pass")
    kernel.run("""
        import job
        from joblib import Parallel, delayed
        from joblib.externals.loky import get_reusable_executor
        from mpnb.pools.in_kernel.dispatcher import Dispatcher
        from mpnb.pools.in_kernel.task_queue import OPEN
        def pop_late(self, is_finished, stock=Dispatcher._pop_first):
            until(lambda: self.queue.state != OPEN)
            stock(self, is_finished)
        Dispatcher._pop_first = pop_late
        Parallel(2)([delayed(job.work)()])
        get_reusable_executor().shutdown(wait=True)
    """)
    assert (kernel.folder / "exited").exists()
