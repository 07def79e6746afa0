"""The quick pickler takes only what it gets right, and large arguments stay private copies."""

import collections
import dataclasses
import pickle
import threading
from fractions import Fraction

import numpy as np
import pytest

from mpnb.serialize.plain import PlainPickler

Pair = collections.namedtuple("Pair", "left right")
MATRIX = np.arange(12.0).reshape(4, 3).copy()


@dataclasses.dataclass
class Point:
    x: object


@dataclasses.dataclass(frozen=True)
class Key:
    x: object


@pytest.mark.parametrize(
    "value",
    [[Point(1), Point([2])], {Key(1)}, Pair(1, "a"), np.float64(2), [MATRIX, MATRIX]],
)
def test_ordinary_values_come_out_as_pickle_writes_them(value):
    assert PlainPickler().pack(value) == pickle.dumps(value)


def frozen(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(MATRIX),
        lambda: [MATRIX + n for n in range(3)],
        lambda: [np.asfortranarray(MATRIX + n) for n in range(3)],
        lambda: [np.arange(3).astype(kind) for kind in ("i4", "i4", ">i4", ">i4", "i4", "U2", "O")],
        lambda: [np.ones(2), frozen(np.ones(2)), np.array(1.0), np.ones((0, 2)), np.ones(500)],
    ],
)
def test_a_run_of_arrays_arrives_as_it_does_by_pickle(make):
    def described(data):
        return [
            (a.tolist(), a.dtype.str, a.shape, a.flags.fnc, a.flags.writeable)
            for a in pickle.loads(data)
        ]

    assert described(PlainPickler().pack(make())) == described(pickle.dumps(make()))


@pytest.mark.parametrize(
    "value",
    [
        Point(threading.Lock()),
        Point(lambda: 1),
        Key(Point(1)),
        Fraction(1, 2),
        [MATRIX, MATRIX[0]],
        [MATRIX[0], MATRIX],
        [MATRIX[:2], MATRIX[1:]],
        [MATRIX[1], MATRIX[:, 0]],
        np.zeros(100_000),
    ],
)
def test_anything_else_is_refused_and_leaves_nothing_behind(value):
    pickler = PlainPickler()
    assert pickler.pack(value) is None
    assert pickler.pack([Point(1)]) == pickle.dumps([Point(1)])


def test_a_large_argument_is_a_private_copy_as_it_was_at_the_call(any_kernel):
    any_kernel.run("""
        import numpy as np
        def fill(first, second):
            seen = float(first.sum())
            first[...] = 7
            return seen, first.flags.f_contiguous, first.dtype.str, float(second.flat[0])
        matrix = np.ones((300, 300))
        frozen = np.asfortranarray(matrix)
        frozen.flags.writeable = False
        with mp.Pool(1) as pool:
            pending = pool.apply_async(fill, (matrix, matrix.copy()))
            matrix[0, 0] = 2
            assert pending.get() == (90_000, False, "<f8", 1)
            assert pool.apply(fill, (frozen, matrix)) == (90_000, True, "<f8", 2)
            assert pool.apply(fill, (matrix, matrix[:200])) == (90_001, False, "<f8", 7)
        assert matrix.sum() == 90_001
    """)


def test_instances_of_an_older_class_keep_it_on_a_queue_and_as_results(any_kernel):
    any_kernel.run("""
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Row:
            n: int
        def answer(items, replies):
            replies.put(Row(items.get().n + 1))
        items, replies = mp.Queue(), mp.Queue()
        process = mp.Process(target=answer, args=(items, replies))
        process.start()
        items.put(Row(1))
        assert replies.get() == Row(2)
        process.join()
        pool, old = mp.Pool(1), Row(3)
        assert pool.map(Row, [3]) == [old]
    """)
    any_kernel.run("""
        class Row:
            pass
        assert pool.apply(lambda: old) == old
        pool.terminate()
    """)
