"""Items that are saved do not run again, however they are submitted."""

import pytest

from tests.kernel import PRELUDE, Kernel, posix_only

SWEEP = """
    from joblib import Parallel, delayed

    def square(n, offset=0):
        with open("calls", "a") as calls:
            print(n, file=calls)
        if Path(f"fail{n}").exists():
            raise ValueError(n)
        return n * n + offset

    def calls():
        path = Path("calls")
        made = sorted(map(int, path.read_text().split())) if path.exists() else []
        path.unlink(missing_ok=True)
        return made

    def by_submits(inputs):
        with Executor(2) as executor:
            return [f.result() for f in [executor.submit(square, n) for n in inputs]]

    def by_executor(inputs):
        with Executor(2) as executor:
            return list(executor.map(square, inputs, chunksize=3))

    def with_pool(use):
        def run(inputs):
            with mp.Pool(2) as pool:
                return use(pool, inputs)
        return run

    WAYS = {
        "map": with_pool(lambda pool, inputs: pool.map(square, inputs, 4)),
        "starmap": with_pool(lambda pool, inputs: pool.starmap(square, [(n,) for n in inputs])),
        "imap": with_pool(lambda pool, inputs: list(pool.imap(square, iter(inputs)))),
        "imap in chunks": with_pool(lambda pool, inputs: list(pool.imap(square, inputs, 3))),
        "apply": with_pool(lambda pool, inputs: [pool.apply(square, (n,)) for n in inputs]),
        "submit": by_submits,
        "executor's map": by_executor,
        "joblib": lambda inputs: Parallel(2)(delayed(square)(n) for n in inputs),
        "joblib's batches": lambda inputs: Parallel(2, batch_size=3)(delayed(square)(n) for n in inputs),
        "joblib's generator": lambda inputs: list(Parallel(2, return_as="generator")(delayed(square)(n) for n in inputs)),
    }
"""
EVERY_WAY = """
    for name, run in WAYS.items():
        with mpnb.checkpoint(name):
            assert run([1, 4, 5, 8]) == [1, 16, 25, 64], name
        assert calls() == [1, 4, 5, 8], name
        with mpnb.checkpoint(name):
            assert run(range(10)) == [n * n for n in range(10)], name
        assert calls() == [0, 2, 3, 6, 7, 9], name
        job = mpnb.status()["jobs"][-1]
        assert (job["state"], job["done"], job["restored"]) == ("done", 10, 4), (name, job)
    for name, run in WAYS.items():  # An item is the same one whichever way it comes.
        with mpnb.checkpoint("map"):
            assert run(range(9, -1, -1)) == [n * n for n in range(9, -1, -1)], name
        assert calls() == [], name
"""


@pytest.fixture
def sweep(shared, request):
    shared.run(f"os.chdir(__import__('tempfile').mkdtemp(dir={str(shared.folder)!r}))")
    shared.run(SWEEP)
    return shared


def test_only_the_missing_items_run(any_kernel):
    any_kernel.run(SWEEP)
    assert "restored 4 items" in any_kernel.run(EVERY_WAY).output


def test_in_single_process_mode(sweep):
    sweep.run("%mpnb single on")
    sweep.run(EVERY_WAY)


def test_failed_items_run_again_and_partial_results_include_the_restored(sweep):
    sweep.run("""
        with mpnb.checkpoint("c"):
            WAYS["map"]([0, 2, 7])
        Path("fail5").touch()
        with mpnb.checkpoint("c"):
            assert type(error_of(WAYS["map"], range(8))) is ValueError
        assert mpnb.partial_results() == {n: n * n for n in [0, 1, 2, 3, 4, 7]}
        Path("fail5").unlink(), calls()
        with mpnb.checkpoint("c"):
            assert WAYS["map"](range(8)) == [n * n for n in range(8)]
        assert calls() == [5, 6]
    """)


def test_equal_inputs_are_separate_trials_that_keep_their_places(sweep):
    cell = sweep.run("""
        def trial(_):
            return os.urandom(8)
        with mpnb.checkpoint("c"), mp.Pool(2) as pool:
            first = pool.map(trial, ["a"] * 6, 2)
        with mpnb.checkpoint("c"), Executor(2) as executor:
            second = [f.result() for f in [executor.submit(trial, "a") for _ in range(8)]]
        assert second[:6] == first and len(set(second)) == 8
    """)
    assert "earlier in this block" not in cell.output


def test_a_second_job_with_the_same_inputs_is_told_of(sweep):
    cell = sweep.run("""
        with mpnb.checkpoint("c"):
            WAYS["map"]([1, 2]), WAYS["map"]([2, 3])
        assert calls() == [1, 2, 3]
    """)
    assert "earlier in this block" in cell.output


def test_what_is_bound_to_a_function_is_part_of_its_input(sweep):
    sweep.run("""
        import functools
        def adding(offset):
            def add(n):
                return square(n, offset)
            return add
        class Adder:
            def __init__(self, offset): self.offset = offset
            def __call__(self, n): return square(n, self.offset)
            def add(self, n): return square(n, self.offset)
        makers = [adding, Adder, lambda k: Adder(k).add, lambda k: functools.partial(square, offset=k), lambda k: lambda n: square(n, k)]
        for expected in [2] * 10, []:
            with mpnb.checkpoint("c"), mp.Pool(2) as pool:
                for make in makers:
                    assert [pool.map(make(k), [2]) for k in (1, 2)] == [[5], [6]]
            assert calls() == expected
    """)


def test_restored_results_are_new_objects_and_later_changes_are_not_saved(sweep):
    sweep.run("""
        def boxed(n):
            return [n]
        for _ in range(3):
            with mpnb.checkpoint("c"), mp.Pool(1) as pool:
                [box] = pool.map(boxed, [1])
                assert box == [1]
                box.append(2)
    """)


def test_callbacks_of_restored_items_do_not_run_inside_the_submit(sweep):
    sweep.run("""
        lock, got = threading.Lock(), []
        def note(value):
            with lock:
                got.append(value)
        for _ in range(2):
            with mpnb.checkpoint("c"), mp.Pool(2) as pool:
                for n in range(3):
                    with lock:
                        pool.apply_async(square, (n,), callback=note)
                pool.close(), pool.join()
        assert sorted(got) == [0, 0, 1, 1, 4, 4] and calls() == [0, 1, 2]
    """)


def test_work_that_outlives_the_block_is_saved(sweep):
    sweep.run("""
        for expected in [0, 1, 2], []:
            with Executor(1) as executor, mpnb.checkpoint("c"):
                futures = [executor.submit(square, n) for n in range(3)]
            assert [f.result() for f in futures] == [0, 1, 4] and calls() == expected
    """)


def test_what_cannot_be_saved_runs_again_and_says_why(sweep):
    cell = sweep.run("""
        def maker(n):
            square(n)
            return (lambda: n) if n == 1 else n
        def reader(shared):
            return shared.value
        value = mp.Value("i", 0)
        for expected in [0, 1, 2], [1]:
            value.value += 1
            with mpnb.checkpoint("c"), mp.Pool(1) as pool:
                pool.map(maker, range(3), 3)
                assert pool.map(reader, [value]) == [value.value]
            assert calls() == expected
        del value
    """)
    assert "some results of maker are not saved" in cell.output
    assert "some items of reader are not saved" in cell.output


def test_a_block_with_no_job_says_so(sweep):
    cell = sweep.run("with mpnb.checkpoint('c'): Parallel(1)(delayed(abs)(n) for n in range(3))")
    assert "nothing was saved" in cell.output


def test_a_grid_search_resumes_in_a_new_kernel_and_can_be_extended(tmp_path):
    search = f"""
        %%checkpoint "{tmp_path / "a search.mpnb"}"
        from sklearn.datasets import load_iris
        from sklearn.linear_model import RidgeClassifier
        from sklearn.model_selection import GridSearchCV
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer
        def doubled(X):
            return 2 * X
        X, y = load_iris(return_X_y=True, as_frame=True)
        model = make_pipeline(FunctionTransformer(doubled), RidgeClassifier())
        def scores(n_jobs):
            search = GridSearchCV(model, {{"ridgeclassifier__alpha": alphas}}, cv=3, n_jobs=n_jobs)
            return list(search.fit(X, y).cv_results_["mean_test_score"])
        assert scores(2) == scores(1)
    """
    for alphas, restored in ([1, 100], 0), ([1000, 1, 100], 6):
        with Kernel() as kernel:
            kernel.run(f"import mpnb; alphas = {alphas}")
            assert "cannot be compared" not in kernel.run(search).output
            assert kernel.value("mpnb.status()['jobs'][-1]['restored']") == restored


def test_a_fit_that_failed_runs_again(sweep):
    sweep.run("""
        from sklearn.dummy import DummyClassifier
        from sklearn.model_selection import cross_val_score
        class Flaky(DummyClassifier):
            def fit(self, X, y):
                if X[0] == [0] and Path("fail").exists():
                    raise MemoryError
                return super().fit(X, y)
        def scores():
            with mpnb.checkpoint("c"):
                return str(cross_val_score(Flaky(), [[0], [1], [2], [3]], [0] * 4, cv=2, n_jobs=2))
        Path("fail").touch()
        assert "nan" in scores()
        Path("fail").unlink()
        assert scores() == "[1. 1.]" and mpnb.status()["jobs"][-1]["restored"] == 1
    """)


@posix_only
@pytest.mark.parametrize("items", [3, 400], ids=["at the last commit", "while it runs"])
def test_a_full_disk_fails_the_block_and_leaves_the_results(items):
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            import resource
            def large(n):
                time.sleep(0.01)
                return bytes([n % 256]) * 50_000
            pool = mp.Pool(1)
            pool.map(abs, [1])
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
            get_ipython().history_manager.enabled = False
        """)
        cell = kernel.fail(f"%%checkpoint c\npool.map(large, range({items}))")
        assert cell.error.startswith("OSError") and "checkpoint" in cell.error
        kernel.run("""
            results = mpnb.partial_results()
            assert results and all(value == large(n) for n, value in results.items())
            assert len(results) < 400
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            with mpnb.checkpoint("c"):
                assert pool.map(large, range(3)) == list(map(large, range(3)))
        """)
