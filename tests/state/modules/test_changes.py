"""The difference between two readings, put on the first, gives the second."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpnb.state.modules import accessors, changes

tables = st.dictionaries(st.sampled_from(["a", "b", "c", 1, 2]), st.integers(0, 2))


@pytest.mark.parametrize(("one", "other"), [(1, True), (0.0, -0.0), (1, 1.0), ([], [])])
def test_equal_is_not_the_same(one, other):
    assert not changes.same(one, other)


@settings(derandomize=True, deadline=None, database=None)
@given(tables, tables)
def test_a_dict_comes_out_in_the_same_order(old, new):
    found = changes.between(old, accessors.ITEMS, old, new)
    assert list(changes.applied(old, found).items()) == list(new.items())
    assert bool(found) == (list(old.items()) != list(new.items()))
