"""A summary of many batches misses no change that any one of them would show."""

import types

import pytest

from mpnb.state.modules import facets
from mpnb.state.modules.batches import Batch, Summary


def function():
    return lambda x=1: x


def tagged():
    made = function()
    made.tag = 1
    return made


CHANGES = {
    "item": (facets.ITEMS, lambda: {"a": 1}, lambda d: d.update(a=2)),
    "key": (facets.ITEMS, lambda: {"a": 1}, lambda d: d.update(b=d.pop("a"))),
    "element": (facets.named("list"), lambda: [1, 2], list.reverse),
    "member": (facets.MEMBERS, set, lambda s: s.add(1)),
    "default": (facets.FUNCTION, function, lambda f: setattr(f, "__defaults__", (2,))),
    "first tag": (facets.FUNCTION, function, lambda f: setattr(f, "tag", 2)),
    "tag": (facets.FUNCTION, tagged, lambda f: setattr(f, "tag", 2)),
    "attribute": (facets.ATTRIBUTES, types.SimpleNamespace, lambda o: setattr(o, "a", 1)),
    "class": (facets.CLASS_ATTRIBUTES, lambda: type("A", (), {}), lambda c: setattr(c, "a", 1)),
}


@pytest.mark.parametrize("asked_before", range(4))
@pytest.mark.parametrize("size", [1, 100])  # Together, many are read with NumPy.
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_whenever_it_is_made(name, size, asked_before):
    pytest.importorskip("numpy")
    facet, make, change = CHANGES[name]
    groups = [(Batch(facet, [make() for _ in range(size)]),) for _ in range(4)]
    summary = Summary()
    for turn in range(asked_before):
        assert summary.unchanged(list(groups)) == (set(map(id, groups)) if turn else set())
    change(groups[2][0].owners[-1])
    assert not groups[2][0].is_unchanged()
    for _ in range(3):
        assert id(groups[2]) not in summary.unchanged(list(groups))


def test_a_traceback_may_print_a_markers_variables():
    pytest.importorskip("numpy")
    batch = Batch(facets.ITEMS, [{} for _ in range(300)])
    assert all(repr(cell.cell_contents) for cell in batch.marker.__closure__)
