"""Long containers are packed and unpacked once, and stay exact whoever changes them."""

import pickle
import random
import threading

import pytest

from mpnb.serialize import blocks
from mpnb.state.containers import contents, digests, packed, unpacked
from tests.kernel import METHODS, PRELUDE, Kernel, linux_only

# The kernel runs this too. An edit changes one element, often to one that is equal to it.
EDITS = """
import hashlib, random

def make(size):
    records = [{"id": n, "tags": [f"t{n}", n]} for n in range(size)]
    return {
        "paths": [f"/data/{n}.jpg" for n in range(size * 4)],
        "numbers": [0, 1] * size * 2,
        "index": {f"key{n}": n % 2 for n in range(size * 2)},
        "pairs": tuple((f"p{n}", [n]) for n in range(size)),
        "members": set(range(size * 4)),
        "records": records,
        "groups": {n: [n] * 4 for n in range(size)},
    }

def edit(value, rng):
    while type(value) is not set:
        part = rng.choice([*value.values()] if type(value) is dict else value) if value else None
        if type(value) is tuple:
            value = next(item for item in (part, *value) if type(item) in (list, tuple))
        elif type(part) in (list, dict) and rng.random() < 0.8:
            value = part
        else:
            break
    new = rng.choice([0, 0.0, -0.0, False, 1, 1.0, True, None, "new", b"new", (1,), [1]])
    if type(value) is set:
        return value.add(rng.randrange(-999, 0)) if rng.random() < 0.5 else value.discard(max(value))
    if not value:
        return value.append(new) if type(value) is list else value.update(a=new)
    keys = list(value) if type(value) is dict else range(len(value))
    key, other, way = rng.choice(keys), rng.choice(keys), rng.randrange(5)
    if way == 0:
        value[key], value[other] = value[other], value[key]
    elif way == 1 and type(value) is dict:
        value[rng.choice([key, "renamed"])] = value.pop(key)
    elif way == 1:
        value.append(value.pop(key))
    elif way == 2:
        del value[key]
    else:
        value[key] = new

def text_of(value):
    return repr(sorted(value) if type(value) is set else value)

def digest(values):
    return {name: hashlib.md5(text_of(v).encode()).hexdigest() for name, v in values.items()}
"""
edits = {}
exec(EDITS, edits)


def find_or_pack(root):
    return packed.find_or_pack(root, lambda _: True, lambda _: False)


@pytest.fixture(autouse=True)
def _nothing_is_kept():
    yield
    blocks.forget_written()
    unpacked.KeepContainers(frozenset(), []).apply()
    unpacked.begin_worker(reusable=False)


@pytest.mark.parametrize("name", edits["make"](0))
def test_what_a_life_takes_is_what_the_kernel_has_after_any_edit(name):
    rng, value, text_of = random.Random(name), edits["make"](2600)[name], edits["text_of"]
    last = taken = None
    for _ in range(40):
        side, before = rng.choice(["kernel", "worker", None]) if last else None, taken
        if side:
            edits["edit"](value if side == "kernel" else taken, rng)
        unpacked.end_worker()
        container = find_or_pack(value)
        unpacked.begin_worker(reusable=True)
        unpacked.keep_only(packed.tokens_for_workers())
        taken = unpacked.take(container.label, container.data)[-1]
        assert text_of(taken) == text_of(value)
        assert side == "kernel" or container is (last or container)
        assert side or taken is (before or taken)
        assert unpacked.held_bytes() == container.label.footprint
        last = container


def test_a_change_after_the_end_of_a_life_is_seen_and_a_second_taker_gets_a_copy():
    container = find_or_pack(value := list(range(20_000)))
    unpacked.keep_only(packed.tokens_for_workers())
    unpacked.begin_worker(reusable=True)
    first, second = (unpacked.take(container.label, container.data)[-1] for _ in range(2))
    assert first == second == value and first is not second
    unpacked.end_worker()
    first[7] = 7.0  # As a finalizer might.
    unpacked.begin_worker(reusable=True)
    assert type(unpacked.take(container.label, container.data)[-1][7]) is int


def test_an_edit_to_an_instance_is_seen_in_its_dict():
    class Row:
        def __init__(self):
            self.a = self.b = 0

    rows = [Row() for _ in range(3000)]
    container = find_or_pack(list(map(vars, rows)))
    rows[5].a = 1
    assert not container.is_unchanged()


def test_what_is_not_plain_is_left_to_pickle():
    class Text(str):
        pass

    cycle = [[] for _ in range(20_000)]
    cycle[9].append(cycle)
    assert find_or_pack(cycle) is None
    for odd in Text("a"), bytearray(1), pickle.PickleBuffer(b""), {Text("a"): 1}, [(len,)]:
        assert find_or_pack([*range(20_000), odd]) is None


def test_a_thread_that_takes_its_change_back_leaves_no_trace():
    value, done = [0] * 50_000, threading.Event()

    def toggle():
        while not done.is_set():
            value[0] ^= 1

    for _ in range(15):
        done.clear()
        thread = threading.Thread(target=toggle)
        thread.start()
        blocks.forget_written()
        container = find_or_pack(value)
        done.set()
        thread.join()
        for value[0] in 0, 1:
            assert not (container and container.is_unchanged()) or container.copy() == value


def test_shared_parts_and_the_order_of_sets_survive():
    row, crowded = [1], {8, 0, 16}
    value = [row, (crowded,), *range(20_000), row]
    copy = find_or_pack(value).copy()
    assert copy == value and copy[0] is copy[-1] and list(copy[1][0]) == list(crowded)
    assert len(contents.survey([[[]] * 2] * 2).places) == 3


@pytest.mark.parametrize("name", ["paths", "numbers", "index", "groups", "instances"])
def test_a_digest_changes_just_when_the_value_does(name):
    row = type("Row", (), {"__module__": "__main__"})
    rng, value = random.Random(name), edits["make"](1500).get(name)
    if name == "instances":
        value = [row() for _ in range(1500)]
        for n, instance in enumerate(value):
            instance.number = n
    editable = list(map(vars, value)) if name == "instances" else value
    assert digests.of_rows(value) == digests.of_rows(value) is not None
    for _ in range(40):
        before = repr(editable), digests.of_rows(value)
        edits["edit"](rng.choice(editable) if name == "instances" else editable, rng)
        if before[1] is None:  # It is no longer flat.
            break
        assert (repr(editable) == before[0]) == (digests.of_rows(value) == before[1])


# In real workers.

ROUNDS = """
values = make(2600)
values["paths"] *= 12  # Enough for shared memory.

def look_then_edit(seed):
    seen, rng = digest(values), random.Random(seed)
    for name in rng.sample(sorted(values), 3):
        edit(values[name], rng)
    return seen, digest(values)

def rounds(seed):
    rng, seen = random.Random(seed), []
    for _ in range(8):
        with mp.Pool(1) as pool:
            seen.append(pool.apply(look_then_edit, (rng.random(),)))
        assert seen[-1][0] == digest(values)
        for name in rng.sample(sorted(values), 2):
            edit(values[name], rng)
    return seen
"""


WARM_STARTS = [pytest.param(True, marks=linux_only), "spares"]


@pytest.fixture(scope="module")
def forks_answer(request):
    if "fork" not in METHODS:
        return None
    with Kernel("fork", load=False, tidy=False) as kernel:
        kernel.run(PRELUDE + EDITS + ROUNDS)
        return kernel.value(f"rounds({request.config.getoption('--seed')})")


@pytest.mark.parametrize("warm_start", WARM_STARTS)
def test_random_edits_on_either_side_give_forks_answer(warm_start, kernel, forks_answer, request):
    kernel.run(f"%config Mpnb.warm_start = {warm_start!r}\n" + EDITS + ROUNDS)
    kernel.wait_until_warm()
    answer = kernel.value(f"rounds({request.config.getoption('--seed')})")
    assert answer == forks_answer or "fork" not in METHODS


@pytest.mark.parametrize("warm_start", WARM_STARTS)
def test_a_later_worker_has_what_was_unpacked_before(warm_start, kernel):
    kernel.run(f"%config Mpnb.warm_start = {warm_start!r}")
    kernel.wait_until_warm()
    kernel.run("""
        words = [f"word {n}" for n in range(200_000)]
        def kept():
            return list(sys.modules["mpnb.state.containers.unpacked"]._kept.values())
        def was_kept():
            return any(entry.unpacked[0] is words for entry in kept()), id(words), words[-1]
        def once(task):
            with mp.Pool(1) as pool:
                return pool.apply(task)
        until(lambda: (seen := once(was_kept))[0] and seen == once(was_kept))
        words[-1] = "changed"
        assert once(was_kept)[2] == "changed"
        del words
    """)
    kernel.run("until(lambda: not once(lambda: len(kept())))")


def test_parts_stay_one_object_whichever_is_met_first(shared):
    shared.run("""
        import types
        rows = [{"id": n, "tags": [n]} for n in range(5000)]
        first, later = rows[0], rows[1]["tags"]
        by_id, words = {row["id"]: row for row in rows}, [str(n) for n in range(20_000)]
        after = types.SimpleNamespace(rows=rows, row=rows[2], words=words, again=words)
        before = types.SimpleNamespace(row=rows[3], rows=rows)
        checks = [
            lambda: rows[1]["tags"] is later and rows[0] is first,
            lambda: rows[4] is by_id[4],
            lambda: after.row is after.rows[2] and after.words is after.again is words,
            lambda: before.row is before.rows[3] is rows[3],
        ]
        for n in range(len(checks)):
            with mp.Pool(1) as pool:
                assert all(pool.apply(check) for check in checks[n:] + checks[:n])
    """)


def test_counters_and_defaultdicts_keep_their_kind_and_their_parts(shared):
    shared.run("""
        import collections
        counts = collections.Counter(range(20_000))
        groups = collections.defaultdict(list, {n: [n] for n in range(20_000)})
        seventh = groups[7]
        def use():
            counts[3] += 1
            groups[7].append(0)
            return counts.most_common(1), groups["new"], len(groups), seventh, counts["none"]
        for n in range(3):
            with mp.Pool(1) as pool:
                assert pool.apply(use) == ([(3, 2 + n)], [], 20_001, [7, 0], 0)
            counts[3] += 1
        assert mpnb.status()["reusable_bytes"] > 400_000
    """)


def test_a_part_that_is_a_modules_object_is_the_workers_own(shared):
    (shared.folder / "palette.py").write_text("RED = [255, 0, 0]")
    shared.run("""
        import palette
        pixels = [[0, 0, n] for n in range(5000)] + [palette.RED]
        for _ in range(2):
            with mp.Pool(1) as pool:
                assert pool.apply(lambda: pixels[-1] is palette.RED)
    """)


def test_a_living_pool_warns_only_of_a_real_change(any_kernel):
    kernel = any_kernel
    kernel.run("""
        table = {n: [float(n)] for n in range(30_000)}
        pool, read = mp.Pool(1), lambda: table[5]
        assert pool.apply(read) == [5.0]
    """)
    kernel.run("table[5][0] = float(5)\npool.apply(read)")
    assert kernel.value("codes()") == []
    kernel.run("table[5][0] = 6.0\nassert pool.apply(read) == [5.0]")
    assert kernel.value("codes()") == ["stale_value"]
    kernel.run("table = dict(table)\nassert pool.apply(read) == [6.0]")
    kernel.run("del table")
    assert kernel.value("mpnb.status()['reusable_bytes']") == 0
    kernel.run("pool.terminate()")


def test_what_the_notebook_lets_go_of_is_freed(shared):
    shared.wait_until_warm()
    shared.run("""
        %reset_selective -f ^(rows|by_id|words|after|before|pixels|counts|groups)$
        held = lambda: mpnb.status()["reusable_bytes"]
        marker, sizes = "".join(["a", "marker"]), []
        unshared = sys.getrefcount(marker)
        for n in range(4):
            names = [marker, *map(str, range(200_000))]
            with mp.Pool(1) as pool:
                assert pool.apply(lambda: len(names)) == 200_001
            sizes.append(held())
        assert 1e6 < sizes[0] and max(sizes) < 2.1 * sizes[0], sizes
    """)
    shared.run("del names, pool")
    assert shared.value("held(), sys.getrefcount(marker) - unshared") == (0, 0)


@pytest.mark.parametrize("warm_start", [True, "spares"])
def test_frames_and_paths_are_packed_once_and_follow_a_change_of_one_element(kernel, warm_start):
    pytest.importorskip("pandas")
    kernel.run(f"""
        %config Mpnb.warm_start = {warm_start!r}
        import importlib.util, multiprocessing, pandas as pd
        from mpnb.serialize import blocks
        words = [f"word number {{n}}" for n in range(100_000)]
        frame = pd.DataFrame({{"objects": pd.Series(words, dtype=object)}})
        if importlib.util.find_spec("pyarrow"):
            frame["arrow"] = pd.Series(words, dtype="string[pyarrow]")
        files = list(map(Path, words[:20_000]))
        def look():
            row = frame.iloc[7].tolist(), files[7]
            frame.iloc[7], files[7] = "the worker's", None
            return row
        def ask():
            with mp.Pool(1) as pool:
                assert pool.apply(look) == (frame.iloc[7].tolist(), files[7])
            return [each.label for each in blocks.packed_containers.values()], [*map(id, blocks._written.values())]
    """)
    kernel.run("""
        first = ask()
        assert len(first[0]) == 2 and len(first[1]) == frame.shape[1] - 1, first
        assert ask() == ask() == first
        frame.iloc[7], files[7] = "changed", Path("changed")
        assert set(ask()[0]).isdisjoint(first[0]) and not codes()
    """)
    kernel.run("pool = mp.Pool(1)\npool.apply(lambda: frame.shape)")
    assert not kernel.run("pool.apply(lambda: frame.shape);").output
    assert (
        "stale_value"
        in kernel.run("frame.iloc[9, 0] = ''\npool.apply(lambda: frame.shape);").output
    )
