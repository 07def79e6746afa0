"""Deep data, and data that another thread is changing."""

import collections
import io
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpnb.serialize import iterative


def round_trip(value):
    pickler = iterative.IterativePickler(file := io.BytesIO(), 5)
    pickler.reducer_override = lambda _: NotImplemented
    pickler.dump(value)
    return pickle.loads(file.getvalue())


KEYS = st.integers() | st.text(max_size=3) | st.binary(max_size=3) | st.none()
VALUES = st.recursive(
    KEYS | st.sets(KEYS) | st.frozensets(KEYS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(collections.deque)
        | st.dictionaries(KEYS, inner)
    ),
    max_leaves=20,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(VALUES)
def test_values_and_their_aliases_come_back(value):
    first, second = round_trip([value, value])
    assert first == value
    assert first is second or type(value) is int  # No pickler keeps a number's identity.


@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_tuple_that_holds_itself(length):
    value = tuple([] for _ in range(length))
    value[0].append(value)
    copy = round_trip(value)
    assert len(copy) == length and copy[0][0] is copy


@pytest.mark.parametrize("wrap", ["(inner,)", "[inner]", "{0: inner}"])
def test_deep_data_under_a_raised_recursion_limit(shared, wrap):
    shared.run(f"""
        from unittest import mock
        inner = 7
        for _ in range(60_000):
            inner = {wrap}
        def bottom():
            value, depth = inner, 0
            while type(value) is not int:
                value, depth = value[0], depth + 1
            return value, depth
        sys.setrecursionlimit(1_000_000)
        with mp.Pool(1) as pool:
            assert pool.apply(bottom) == (7, 60_000)
        with mock.patch("mpnb.serialize.iterative.MAX_DEPTH", 10_000), mp.Pool(1) as pool:
            error = error_of(pool.apply, bottom)
        assert isinstance(error, mpnb.TransferError) and str(error).startswith("inner"), error
        sys.setrecursionlimit(1000)
    """)


@pytest.mark.parametrize(
    ("make", "swap"),
    [
        ("dict.fromkeys(items)", "table.pop(old), table.setdefault(new)"),
        ("set(items)", "table.remove(old), table.add(new)"),
        ("list(items)", "table.pop(0), table.append(new)"),
    ],
)
def test_a_container_that_changes_as_it_is_packed_arrives_as_it_was_at_one_moment(
    shared, make, swap
):
    """Each item waits, while it is pickled, for a thread to replace the oldest with a new one."""
    shared.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        class Item:
            def __init__(self, number): self.number = number
            def __reduce__(self): return get_ipython().moving_on(), (self.number,)
        def move_on():
            old, new = min(table, key=lambda item: item.number), Item(next(numbers))
            {swap}
        items, numbers = [Item(n) for n in range(40)], iter(range(40, 10**6))
        table = {make}
        with ThreadPoolExecutor(1) as thread, mp.Pool(1) as pool:
            thread.submit(int).result()
            get_ipython().moving_on = lambda: thread.submit(move_on).result() or int
            seen = pool.apply(lambda: sorted(table))
        assert seen == list(range(seen[0], seen[0] + 40)), seen
    """)
