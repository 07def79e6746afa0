"""Code that a library pickles itself, and pools with queues of their own."""

NOTES = """
import dataclasses, enum
PRICES, seen = {"a": 2}, []

class Kind(enum.Enum):
    PLAIN = 1

@dataclasses.dataclass
class Note:
    value: int
    def record(self):
        seen.append(self.value)

def price(name):
    try:
        return PRICES[name]
    except Exception:
        return 0

def run(loads, packed, *args):
    return loads(packed)(*args)
"""


def test_dill(any_kernel):
    any_kernel.run("import dill\n" + NOTES)
    any_kernel.run("""
        import zlib
        with mp.Pool(1) as pool:
            hidden = zlib.compress(dill.dumps(price))
            assert pool.apply(lambda data: dill.loads(zlib.decompress(data))("a"), [hidden]) == 2
            assert pool.apply(run, (dill.loads, dill.dumps(Note), 1)) == Note(1)
            assert pool.apply(dill.loads, [dill.dumps([Note(2)])]) == [Note(2)]
        results, go = mp.Queue(), mp.Event()
        def later(packed):
            go.wait()
            results.put(run(dill.loads, packed, "a"))
        mp.Process(target=later, args=[dill.dumps(price)]).start()
        PRICES = {"a": 3}
        go.set()
        assert results.get() == 2
    """)


def test_dill_in_a_script(kernel):
    (kernel.folder / "job.py").write_text(
        f"import dill, multiprocessing\n{NOTES}\n"
        "found = multiprocessing.Pool(1).apply(run, (dill.loads, dill.dumps(price), 'a'))"
    )
    kernel.run("PRICES = {'a': -1}\nassert mp.Pool(1).apply(abs, [1])\n%run job.py")
    assert kernel.value("found") == 2


def test_cloudpickle(any_kernel):
    any_kernel.run("import cloudpickle\n" + NOTES)
    any_kernel.run("""
        def note(value):
            Note(value).record()
            return Note(value), Kind.PLAIN, len(seen)
        packed, method = cloudpickle.dumps(note), Note.record
        assert b"mpnb" not in packed
        with mp.Pool(1) as pool:
            assert pool.apply(run, (cloudpickle.loads, packed, 1)) == (Note(1), Kind.PLAIN, 1)
            assert pool.apply(note, [2]) == (Note(2), Kind.PLAIN, 1)
            assert cloudpickle.loads(pool.apply(lambda: cloudpickle.dumps(Note(3)))) == Note(3)
        assert Note.record is method
    """)


def test_a_pool_subclass_keeps_its_queues(any_kernel):
    any_kernel.run("""
        from multiprocessing.pool import Pool
        class Counting(Pool):
            sent = 0
            def _setup_queues(self):
                super()._setup_queues()
                put = self._quick_put
                def counted(task):
                    Counting.sent += 1
                    put(task)
                self._quick_put = counted
        K = 2
        with Counting(1) as pool:
            assert pool.map(lambda n: n * K, [1, 2], 1) == [2, 4] and Counting.sent == 2
            K = 3
            assert pool.apply(lambda: K) == 3
            assert type(error_of(pool.apply, os._exit, [7])) is mpnb.WorkerCrash
    """)
