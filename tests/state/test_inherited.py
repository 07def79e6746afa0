"""Values that pickle alone would change arrive as a forked worker has them."""

import functools

import pytest

from mpnb.serialize import caches
from tests.kernel import PRELUDE, Kernel, posix_only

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
