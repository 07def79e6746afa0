"""`%run`, `%reset` and the other things that change what `__main__` is."""

import textwrap

from tests.kernel import posix_only

JOB = """
import multiprocessing as mp, pickle, sys
from dataclasses import dataclass

factor, seen = 1, []

@dataclass
class Point:
    x: int

def prepare(value):
    global factor
    factor = value

def scale(n):
    return n * factor

def count(_):
    seen.append(1)
    return len(seen)

def move(point):
    return pickle.loads(pickle.dumps(Point(point.x + eval("fac" + "tor"))))

def answer(requests, results):
    results.put(requests.get()(7))

if __name__ == "__main__":
    with mp.Pool(1, prepare, (int(sys.argv[1]),)) as pool:
        answers = pool.map(scale, [2, 3]), pool.map(count, "abc", 1), pool.apply(move, [Point(1)])
    assert type(answers[2]) is Point
    requests, results = mp.Queue(), mp.Queue()
    process = mp.Process(target=answer, args=(requests, results))
    process.start()
    requests.put(scale)
    assert results.get() == 7
    process.join()
"""


def write(kernel, name, text):
    (kernel.folder / name).write_text(textwrap.dedent(text))


def test_a_script_has_one_namespace_in_each_worker(any_kernel):
    write(any_kernel, "job.py", JOB)
    for command, factor in ("job.py", 10), ("job.py", 20), ("-m job", 30), ("-i job.py", 40):
        cell = any_kernel.run(f"answers = None\n%run {command} {factor}")
        assert not cell.output
        found = any_kernel.value("*answers[:2], answers[2].x")
        assert found == ([2 * factor, 3 * factor], [1, 2, 3], 1 + factor)


def test_its_functions_keep_their_own_globals_in_a_later_cell(any_kernel):
    write(any_kernel, "job.py", JOB.partition("if __name__")[0])
    any_kernel.run("%run job.py")
    any_kernel.run("""
        factor = 100  # The notebook's, which the script's functions do not read.
        with mp.Pool(1, prepare, (5,)) as pool:
            assert pool.apply(lambda: (scale(2), factor)) == (10, 100)
        pool = mp.Pool(1)
        assert pool.map(count, "ab", 1) == [1, 2] and pool.apply(scale, [2]) == 2
        prepare(3)
        assert pool.apply(scale, [2]) == 6
    """)
    cell = any_kernel.run("seen.append(0)\nassert pool.apply(count, [0]) == 3")
    assert "stale_value: `seen`" in cell.output
    write(any_kernel, "job.py", "factor = 7\ndef scale(n): return -n * factor")
    any_kernel.run("%run job.py")
    assert any_kernel.value("pool.apply(scale, [2])") == -14


def test_a_global_of_a_script_that_cannot_cross_fails_only_its_reader(kernel):
    write(kernel, "job.py", "import hashlib\nh = hashlib.md5()\ndef f(use): return use and h.name")
    kernel.run("%run job.py\npool = mp.Pool(1)")
    assert kernel.value("pool.apply(f, [0])") == 0
    assert "TransferError: h (" in kernel.fail("pool.apply(f, [1])").error


def test_a_file_loaded_by_its_path_is_one_module(any_kernel):
    write(any_kernel, "job.txt", JOB)
    any_kernel.run("""
        from importlib import machinery, util
        loader = machinery.SourceFileLoader("job", "job.txt")
        job = util.module_from_spec(util.spec_from_loader("job", loader))
        sys.modules["job"] = job
        loader.exec_module(job)
        del sys.modules["job"]
        with mp.Pool(1, job.prepare, (4,)) as pool:
            assert pool.apply(job.scale, [2]) == 8 and pool.apply(lambda: job.factor) == 4
    """)


def test_pools_work_after_a_reset(any_kernel):
    any_kernel.run("%%spawn_safe --setup\nlevel = len(os.sep)")
    any_kernel.run("%reset -f")
    any_kernel.run("""
        import multiprocessing
        pool = multiprocessing.Pool(1)
        assert pool.map(abs, [-1]) == [1]
        level = 5
        assert pool.apply(lambda: level) == 5
    """)


@posix_only
def test_a_deleted_working_folder_is_gone_for_workers_too(any_kernel):
    any_kernel.run("""
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        with mp.Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
            assert type(error_of(pool.apply, Path("file").touch)) is FileNotFoundError
    """)


def test_a_users_file_with_the_name_of_an_engine_is_not_left_alone(kernel):
    write(kernel, "ray.py", "def trace(function, results): results.put(function())")
    kernel.run("""
        import ray
        results = mp.Queue()
        mp.Process(target=ray.trace, args=(lambda: KERNEL, results)).start()
        assert results.get() == KERNEL
    """)
