"""What cannot cross, and what goes wrong in a worker: each is an error that names its cause."""

import pytest

from tests.kernel import needs_torch

STARTED = """
    def started():
        generator = (n for n in "ab")
        next(generator)
        return generator
"""


def test_a_global_fails_only_the_task_that_reads_it(shared):
    shared.run("""
        import zlib
        input = {"codec": zlib.compressobj()}
        def pack(use):
            return [input["codec"] for _ in "x"] if use else "unused"
        pool = mp.Pool(1)
    """)
    assert shared.value("pool.apply(pack, (False,))") == "unused"
    failed = shared.fail("pool.apply(pack, (True,))")
    assert "input['codec'] (zlib.Compress) cannot be sent" in failed.error
    assert "needed by   pack, cell " in failed.error and ", line 4" in failed.error
    assert ".py" not in failed.traceback
    shared.run("input = {'codec': 1}")
    assert shared.value("pool.apply(pack, (True,))") == [1]
    shared.run("del input")


@pytest.mark.parametrize(
    ("call", "path"),
    [
        ("pool.map(lambda row: row, [1, {'rows': (n for n in '')}])", "row['rows'] (generator)"),
        ("list(pool.imap(lambda row: row, [[(n for n in '')]]))", "row[0] (generator)"),
        ("pool.apply(lambda: {'log': open('log.txt', 'w')})", "result['log']"),
        ("executor.submit(lambda job: job, job=[sys._getframe()]).result()", "job[0] (frame)"),
        ("mp.Process(target=lambda work: 0, args=([started()],)).start()", "work[0]"),
        ("mp.Pool(1, lambda state: 0, ([started()],))", "state[0]"),
        ("mp.Pipe()[0].send([(n for n in '')])", "item[0]"),
    ],
)
def test_arguments_and_results_are_named(shared, call, path):
    shared.run(STARTED)
    shared.run("pool, executor = mp.Pool(1), Executor(1)")
    failed = shared.fail(call)
    assert failed.error.startswith("TransferError") and path in failed.error
    assert ".py" not in failed.traceback
    assert shared.value("pool.apply(abs, (-1,)), executor.submit(abs, -2).result()") == (1, 2)
    assert "cannot_cross" in shared.value("codes()")


UNPACKS_BADLY = """
    class Fragile:
        def __getstate__(self):
            return os.getpid()
        def __setstate__(self, state):
            raise OSError("no such licence")
    fragile = Fragile()
"""


@pytest.mark.parametrize(
    "call",
    [
        "mp.Pool(1).apply(id, (fragile,))",
        "mp.Pool(1).apply(lambda: fragile)",
        "mp.Pool(1).apply(Fragile)",
        "mp.Pool(2, id, (fragile,)).map(abs, range(50))",
        "Executor(1, initializer=id, initargs=(fragile,)).submit(abs, 1).result()",
    ],
)
def test_a_failure_to_unpack_is_an_error(shared, call):
    shared.run(UNPACKS_BADLY)
    assert "no such licence" in shared.fail(call).error


def test_a_failing_initializer_is_not_started_for_ever(shared):
    shared.run("""
        def broken():
            Path(f"tried-{os.getpid()}").touch()
            raise KeyError("model")
        pool = mp.Pool(2, broken)
        for _ in range(2):
            error = error_of(pool.map, abs, range(100))
            assert type(error) is KeyError and 'raise KeyError("model")' in str(error.__cause__)
        pool.close()
        pool.join()
    """)
    assert len(list(shared.folder.glob("tried-*"))) <= 6


def test_an_exception_shows_its_cell_and_line(shared):
    shared.run("def divide(x):\n    return 1 / x")
    number = shared.value("len(In) - 2")
    failed = shared.fail("with mp.Pool(1) as pool: pool.map(divide, [0])")
    assert failed.error.startswith("ZeroDivisionError")
    assert f"cell {number}, line 2, in divide\n    return 1 / x" in failed.traceback
    assert "mpnb" not in failed.traceback.partition("direct cause")[0]


def test_an_exception_keeps_its_type_when_a_part_cannot_cross(shared):
    shared.run("""
        class Rejected(Exception):
            def __init__(self, code):
                super().__init__(f"code {code}")
                self.code, self.stream = code, (n for n in "")
        def reject():
            raise Rejected(7)
        error = error_of(mp.Pool(1).apply, reject)
        assert (type(error), error.code, str(error)) == (Rejected, 7, "code 7")
    """)


def test_a_failed_import_matters_only_if_it_is_used(kernel):
    (kernel.folder / "picky.py").write_text(
        "import os\nif os.path.exists('once'): raise ImportError('only once')\nopen('once', 'w')\nX = 1"
    )
    kernel.run("import picky\npool = mp.Pool(1)")
    assert kernel.value("pool.apply(abs, (-1,))") == 1
    assert "only once" in kernel.fail("pool.apply(lambda: picky.X)").error


def test_an_error_of_the_tasks_own_gives_no_advice_on_setup(shared):
    shared.run("import json\njson.dumps(1)")
    assert "--setup" not in shared.fail("mp.Pool(1).apply(json.loads, ['{'])").traceback


def test_a_temporary_folder_that_cannot_be_written(kernel):
    kernel.run(
        "import tempfile\nPath('file').touch()\ntempfile.tempdir = 'file'\nkept = 5\npool = mp.Pool(1)"
    )
    failed = kernel.fail("%%spawn_safe\nkept = 6")
    assert "cannot write to file" in failed.error and not failed.traceback
    assert kernel.value("pool.apply(lambda: kept), mp.Pool(1).apply(lambda: kept)") == (5, 5)


def test_waiting_for_a_terminated_pool_is_an_error_and_no_hang(shared):
    shared.run("with mp.Pool(1) as pool: pending = pool.apply_async(stick)")
    assert not shared.value("pending.ready()")
    assert "terminated" in shared.fail("pending.get()").error


def test_why_lists_what_crosses_and_shows_text_as_text(shared):
    shared.run("""
        table = list(range(10_000))
        odd = {"<b>": (n for n in "ab")}
        next(odd["<b>"])
        def helper(): return table
        def work(): return helper(), odd
    """)
    [shown] = shared.run("%mpnb why work").displays
    assert "odd['<b>'] (generator)" in shown["text/plain"] and "<b>" not in shown["text/html"]
    rows = dict(shared.value("[(row.name, row.bytes) for row in mpnb.why(helper).rows]"))
    assert rows.keys() == {"helper", "table"} and rows["table"] > 20_000
    assert shared.value("mpnb.why(helper).problems") == []


@needs_torch
def test_loaders_raise_and_do_not_hang(kernel):
    kernel.run(UNPACKS_BADLY)
    kernel.run("""
        import torch
        from torch.utils.data import DataLoader
        class Picky(Exception):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")
        def refuse(batch):
            raise Picky(1, 2)
        data = [{"stream": (n for n in "ab")}]
        next(data[0]["stream"])
        def epoch(dataset, **options):
            return list(DataLoader(dataset, num_workers=1, **options))
    """)
    assert "data[0]['stream']" in kernel.fail("epoch(data)").error
    assert "no such licence" in kernel.fail("epoch([fragile])").error
    assert (
        "batch (generator)" in kernel.fail("epoch([1], collate_fn=lambda b: (n for n in b))").error
    )
    assert kernel.fail("epoch([1], collate_fn=refuse)").error == "Picky: 1 and 2"
    kernel.run("computed = torch.ones(1, requires_grad=True) * 2")
    assert (
        "graph behind it"
        in kernel.fail("mp.Pool(1).apply(lambda: computed.sum().backward())").error
    )


def test_a_builtin_never_stands_in_for_a_global_that_failed_to_unpack(kernel):
    kernel.run("""
        class Broken:
            def __reduce__(self):
                return int, ("x",)
        max = Broken()
    """)
    failed = kernel.fail("def top(): return max(1, 2)\nmp.Pool(1).apply(top)")
    assert "max could not be unpacked" in failed.error
