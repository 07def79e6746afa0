"""`%%spawn_safe`, beyond what the conformance notebooks check."""

import subprocess
import sys
from pathlib import Path


def test_the_cell_runs_as_it_would_without_the_magic(shared):
    cell = shared.run(
        "%%spawn_safe\nimport asyncio\n%env A_FLAG=1\nawait asyncio.sleep(0, 'shown')"
    )
    assert cell.displays == [{"text/plain": "'shown'"}]
    assert "----> 3 1 / 0" in shared.fail("%%spawn_safe\nx = 1\n1 / 0").traceback
    assert shared.fail("%%spawn_safe\ndef broken(:").error.startswith("SyntaxError")


def test_the_file_imports_quietly_and_runs_as_a_script(shared):
    shared.run("import math\nUNITS = {}\nUNITS['m'] = 100\nunused = print('never')\nlabel = 'été'")
    shared.run('''
        %%spawn_safe lengths
        def to_cm(metres):  # kept
            return math.floor(metres * UNITS["m"]) + EXTRA
        EXTRA = 1; text = """a
          b"""
        %time 1
        print(len(text), len(label), to_cm(2))
    ''')
    file = Path(shared.value("__import__('lengths').__file__"))
    assert "# kept" in file.read_text(encoding="utf-8")

    def output(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=file.parent, text=True
        ).split()

    assert output("-c", "import lengths; print(lengths.to_cm(1))") == ["101"]
    assert output(file.name) == ["5", "3", "201"]


def test_the_file_runs_under_spawn_with_what_earlier_cells_defined(shared):
    shared.run("""
        import collections, multiprocessing
        Point = collections.namedtuple("Point", "x y")
        FACTOR = 2
        def stretch(point):
            return point.x * FACTOR + point.y
        points = [Point(1, 2), Point(3, 4)]
    """)
    shared.run("""
        %%spawn_safe job
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map_async(stretch, points).get(100))
    """)
    file = shared.value("__import__('job').__file__")
    assert subprocess.check_output([sys.executable, file], text=True).strip() == "[4, 10]"


def test_registrations_in_notebook_variables_are_not_doubled(kernel):
    kernel.run("""
        %%spawn_safe
        import hashlib
        steps = []
        def step(function):
            steps.append(function)
            return function
        @step
        def first(by=[1], digest=hashlib.md5(b"a")):
            return by, digest.hexdigest()[:4]
        class Base:
            kinds = []
            digest = hashlib.md5(b"b")
            def __init_subclass__(cls):
                Base.kinds.append(cls)
        class Child(Base):
            rate = 1
    """)
    kernel.run("""
        Child.rate = 5
        first()[0].append(9)
        def look():
            return steps == [first], first(), Base.kinds == Base.__subclasses__() == [Child], Child.rate, Base.digest.hexdigest()
    """)
    cell = kernel.run("assert mp.Pool(1).apply(look) == mp.Pool(1).apply(look) == look()")
    assert cell.output.count("`Base.digest` cannot be copied") == 1


def test_a_value_is_not_made_again_from_inputs_that_have_changed(kernel):
    kernel.run("salt = b'a'")
    kernel.run(
        "%%spawn_safe\nimport hashlib\nsalted = hashlib.md5(salt)\ndef hexed(): return salted.hexdigest()"
    )
    assert (
        "`salted` cannot be copied"
        in kernel.run("assert mp.Pool(1).apply(hexed) == hexed()").output
    )
    kernel.run("salt = b'b'")
    error = kernel.fail("mp.Pool(1).apply(hexed)").error
    assert "made from `salt`" in error and "--setup" in error


def test_a_class_that_opens_a_file_for_writing_is_never_run_again(kernel):
    kernel.run("%%spawn_safe\nclass Log:\n    file = open('log.txt', 'w')")
    kernel.run("Log.file.write('work'); Log.file.flush()")
    assert "Log.file" in kernel.fail("mp.Pool(1).apply(lambda: Log.file)").error
    assert (kernel.folder / "log.txt").read_text() == "work"


def test_setup_gets_earlier_values_keeps_its_own_and_starts_nothing(any_kernel):
    any_kernel.run("count, prefix = 1, 'pid '")
    any_kernel.run("""
        %%spawn_safe --setup
        count += 1
        def connect():
            global owner
            owner = prefix + str(os.getpid())
        connect()
        def look():
            return count, owner == f"pid {os.getpid()}"
        pool = mp.Pool(1)
        first = pool.apply(look)
    """)
    any_kernel.run("""
        def nested():
            with mp.Pool(1) as inner:
                return inner.apply(look)
        assert first == pool.apply(look) == Executor(1).submit(nested).result() == (2, True)
    """)


def test_a_setup_cell_that_fails_in_a_worker_fails_the_job(kernel):
    kernel.run("%%spawn_safe --setup\nif os.getpid() != KERNEL:\n    raise OSError('no licence')")
    failed = kernel.fail("mp.Pool(2).map(abs, range(9))")
    assert failed.error == "OSError: no licence" and "raise OSError(" in failed.traceback


def test_an_edited_cell_replaces_its_module_and_a_failed_one_does_not(kernel):
    for version in "old", "new":
        kernel.run(f"%%spawn_safe --setup\nmark = Path(f'{version}-{{os.getpid()}}').touch()")
    pid = kernel.value("mp.Pool(1).apply(os.getpid)")
    assert [path.name for path in kernel.folder.glob(f"*-{pid}")] == [f"new-{pid}"]
    kernel.run("%%spawn_safe fees\ndef fee(): return 1")
    kernel.fail("%%spawn_safe fees\ndef fee(): return 2\n1 / 0")
    kernel.run("import fees")
    assert kernel.value("fees.fee(), mp.Pool(1).apply(lambda: fees.fee())") == (1, 1)


def test_a_value_that_a_function_has_changed_is_not_made_again(kernel):
    kernel.run(
        "%%spawn_safe\nimport hashlib\nhashes = dict(a=hashlib.md5())\ndef add(): hashes['b'] = 1"
    )
    kernel.run("add()\ncount = lambda: len(hashes)")
    assert "has been used since" in kernel.fail("mp.Pool(1).apply(count)").error
