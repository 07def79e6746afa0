"""Values that pickle alone would change arrive as a forked worker has them."""

import functools

import pytest

from mpnb.serialize import caches
from tests.kernel import PRELUDE, Kernel, needs_torch, posix_only

IN_WORKER = """
def in_worker(function):
    with mp.Pool(1) as pool:
        return pool.apply(function)
"""


@pytest.fixture
def notebook(shared):
    shared.run(IN_WORKER)
    return shared


@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.parametrize("typed", [False, True])
def test_a_cache_is_filled_without_calling_its_function(maxsize, typed):
    calls = []

    def make():
        return functools.lru_cache(maxsize, typed)(lambda *a, **k: calls.append(a) or [a, k])

    used, fresh = make(), make()
    arguments = [((), {}), ((1,), {}), (("a",), {}), (((1, 2),), {}), ((1, 2), {"b": 3, "a": (4,)})]
    results = [used(*args, **kwargs) for args, kwargs in arguments]
    calls.clear()
    caches.fill(fresh, caches.entries_of(used))
    assert all(fresh(*a, **k) is result for (a, k), result in zip(arguments, results, strict=True))
    assert not calls and fresh(9) == [(9,), {}]


def test_sets_keep_their_order_and_pass_for_sets(notebook):
    notebook.run("""
        import enum, pickle
        words = [f"word {n}" for n in range(40)]
        class Node:
            def __init__(self, name, peers): self.name, self.peers = name, peers
        class Labels:
            known = frozenset(words)
            def __init__(self): self.groups = {"a": [set(words[:20])]}
        labels, pairs, vocabulary = Labels(), set(zip(words, range(40))), {str(n) for n in range(20_000)}
        same, nodes = pairs, set()
        nodes.update(Node(word, nodes) for word in words)
        def look():
            sets = labels.known, labels.groups["a"][0], pairs, vocabulary, pairs.copy()
            return [list(each) for each in sets], [n.name for n in nodes], repr(pairs), same is pairs
        def change():
            pairs.add("new"), pairs.remove(("word 3", 3))
            saved = pickle.dumps(pairs)
            return b"mpnb" in saved, pickle.loads(saved), len(list(pairs)), isinstance(pairs, set)
    """)
    assert notebook.value("in_worker(look) == look()")
    assert notebook.value(
        "in_worker(change) == (False, pairs - {('word 3', 3)} | {'new'}, 40, True)"
    )
    assert notebook.value("codes()") == []


def test_hash_warns_only_of_text_that_the_users_code_asks_for(kernel):
    (kernel.folder / "buckets.py").write_text("def of(word):\n    return hash(word) % 8")
    kernel.run(f"""{IN_WORKER}
import buckets
class Word:
    def __hash__(self): return hash("word")
in_worker(lambda: (hash(3), {{Word()}} and 0, buckets.of(5)))
""")
    assert kernel.value("codes()") == []
    assert "`of` calls hash()" in kernel.run("in_worker(lambda: buckets.of('a'))").output
    assert kernel.value("codes()") == ["hash_differs"]


def test_hash_does_not_warn_when_the_kernel_has_a_fixed_seed():
    with Kernel(env={"PYTHONHASHSEED": "7"}) as kernel:
        kernel.run(PRELUDE + IN_WORKER)
        assert kernel.value("in_worker(lambda: hash('a')) == hash('a'), codes()") == (True, [])


@posix_only
def test_a_memmap_whose_file_was_replaced_keeps_its_contents(notebook):
    notebook.run("""
        import numpy as np
        np.save("old.npy", np.ones(10)), np.save("new.npy", np.zeros(10))
        mapped = np.load("old.npy", mmap_mode="r")
        os.replace("new.npy", "old.npy")
    """)
    assert notebook.value("in_worker(lambda: float(mapped.sum()))") == 10


@posix_only
def test_a_forked_pool_says_once_that_it_takes_a_rebound_variable():
    with Kernel("fork") as kernel:
        kernel.run(PRELUDE)
        kernel.run("rate = 1\nlook = lambda: rate\npool = mp.Pool(1)\npool.apply(look)")
        cells = [kernel.run(f"rate = {n}\nassert pool.apply(look) == {n}") for n in (2, 3)]
        assert "`rate` was assigned again" in cells[0].output and not cells[1].output


def test_a_set_among_a_processs_arguments_keeps_its_order(notebook):
    notebook.run("""
        labels, answers = {f"word {n}" for n in range(40)}, mp.SimpleQueue()
        process = mp.Process(target=lambda given: answers.put(list(given)), args=(labels,))
        process.start()
    """)
    assert notebook.value("answers.get() == list(labels), process.join()") == (True, None)


def test_an_ordered_set_is_written_to_yaml_as_a_set(notebook):
    pytest.importorskip("yaml")
    notebook.run("""
        import yaml
        config = {"labels": {f"word {n}" for n in range(40)}}
        dumps = lambda: (yaml.dump(config), yaml.safe_dump(config))
    """)
    assert notebook.value("in_worker(dumps) == dumps()")


@pytest.mark.parametrize("slots", ["", "__slots__ = 'n', 'cache'"])
@pytest.mark.parametrize("state", ["{'n': self.n}", "(self.n,)", "self.n"])
def test_what_getstate_leaves_out_arrives_whatever_form_the_state_has(notebook, slots, state):
    notebook.run(f"""
        class Table:
            {slots}
            def __init__(self): self.n, self.cache = 1, {{"x": 2}}
            def __getstate__(self): return {state}
            def __setstate__(self, state): self.n, self.cache = 1, {{}}
        table = Table()
    """)
    assert notebook.value("in_worker(lambda: (table.n, table.cache))") == (1, {"x": 2})


READERS = """
import ctypes
libc = ctypes.cdll.msvcrt if os.name == "nt" else ctypes.CDLL(None)
libc.calloc.restype = ctypes.c_void_p
Path("data").write_text("hello")
def opened(): return os.open("data", os.O_RDONLY)
class Lazy:
    def __init__(self): self.fd, self.is_open, self.is_fitted = None, False, True
    def read(self):
        if not self.is_open:
            self.fd, self.is_open = opened(), True
        os.lseek(self.fd, 0, 0)
        return os.read(self.fd, 5), self.is_fitted
    def __getstate__(self): return {"fd": None, "is_open": False, "is_fitted": False}
class Eager(Lazy):
    def __setstate__(self, state): vars(self).update(state, fd=opened(), is_open=True)
class Shards:
    fds = None
    def read(self):
        self.fds = self.fds or [opened()]
        os.lseek(self.fds[0], 0, 0)
        return os.read(self.fds[0], 5)
    def __getstate__(self): return {"fds": None}
class Buffer:
    address = None
    def read(self):
        was_missing = self.address is None
        self.address = self.address or libc.calloc(1, 8)
        return was_missing
    def __getstate__(self): return {"address": None}
class Stream:
    def read(self):
        if not self.is_started:
            self.rows, self.is_started = (n for n in [1, 1, 1]), True
        return next(self.rows)
    is_started = False
    def __getstate__(self): return {"is_started": False}
"""


@pytest.mark.parametrize("kind", ["Lazy", "Eager", "Shards", "Buffer", "Stream"])
def test_a_handle_that_an_instance_leaves_out_stays_out_with_its_flag(notebook, kind):
    notebook.run(f"{READERS}\nreader = {kind}()\nexpected = reader.read()")
    assert notebook.value("in_worker(lambda: reader.read())") == notebook.value("expected")
    notebook.run(
        "for fd in getattr(reader, 'fds', [getattr(reader, 'fd', 0)]): fd and os.close(fd)"
    )


def test_a_tree_whose_nodes_drop_their_parents_arrives_with_them(notebook):
    notebook.run("""
        class Node:
            def __init__(self, depth, parent=None):
                self.parent, self.children = parent, [Node(depth - 1, self) for _ in range(depth)]
            def __getstate__(self): return {"children": self.children}
        leaf = Node(6).children[3].children[2]
        look = lambda: [len(node.children) for node in (leaf, leaf.parent, leaf.parent.parent)]
    """)
    assert notebook.value("in_worker(look)") == [4, 5, 6]


def test_setstate_may_use_the_notebooks_functions_and_arrays(notebook):
    pytest.importorskip("numpy")
    notebook.run("""
        import numpy as np
        SCALE = np.array([3, 3])
        def scaled(values): return values * SCALE
        class Table:
            def __getstate__(self): return {"values": np.ones(2)}
            def __setstate__(self, state): self.total = float(scaled(state["values"]).sum())
        table = Table()
    """)
    assert notebook.value("in_worker(lambda: table.total)") == 6


def test_two_names_for_an_object_that_has_no_importable_name_stay_one(notebook):
    notebook.run("""
        first = [dict.fromkeys, type(sys)("json"), (lambda: 0).__code__]
        second = first.copy()
    """)
    assert (
        notebook.value("in_worker(lambda: [a is b for a, b in zip(first, second)])") == [True] * 3
    )


def test_a_global_that_cannot_be_unpacked_takes_no_other_with_it(notebook):
    notebook.run("""
        class Broken:
            def __getstate__(self): return 1
            def __setstate__(self, _): raise ValueError
        broken = Broken()
        def usable(): return 5
    """)
    assert notebook.value("in_worker(lambda: usable() or broken)") == 5


BUFFERED = """
class Buffered:
    def __init__(self): self.rows = ["the kernel's"]
    def __getstate__(self): return {"rows": []}
    def __len__(self): return 1
    def __getitem__(self, _): return len(self.rows)
def count(buffered, answers): answers.put(len(buffered.rows))
def keep(buffered): globals()["kept"] = buffered
def count_kept(): return len(kept.rows)
"""


def test_arguments_that_need_no_cell_obey_getstate_as_without_mpnb(kernel):
    (kernel.folder / "job.py").write_text(BUFFERED)
    kernel.run("""
        import job
        def counted_by(target):
            process = mp.Process(target=target, args=(job.Buffered(), answers := mp.SimpleQueue()))
            process.start(), process.join()
            return answers.get()
        with mp.Pool(1, job.keep, (job.Buffered(),)) as pool:
            by_initializer = pool.apply(job.count_kept)
    """)
    assert kernel.value("counted_by(job.count), by_initializer") == (0, 0)
    assert kernel.value("counted_by(lambda *args: job.count(*args))") == 1  # Only fork can do this.
    assert set(kernel.value("codes()")) <= {"slow_start"}  # Each `Process` needs a new interpreter.
    late = kernel.run("mp.Pool(1, job.keep, (job.Buffered(),)).apply(lambda: job.count_kept())")
    assert "The `initargs` lack what" in late.output


@needs_torch
def test_a_dataset_obeys_getstate_unless_its_loader_has_a_cells_code(kernel):
    (kernel.folder / "job.py").write_text(BUFFERED)
    kernel.run("""
        import job
        from torch.utils.data import DataLoader
        def counted(collate):
            return list(DataLoader(job.Buffered(), num_workers=1, collate_fn=collate))
    """)
    assert kernel.value("counted(sum), counted(lambda batch: sum(batch))") == ([0], [1])
