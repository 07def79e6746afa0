"""Generated object graphs go to a real worker and back, and come out equal, with aliases kept."""

import pytest

from tests.kernel import needs_torch

GRAPHS = """
import collections, dataclasses, enum
import numpy as np
import torch
from hypothesis import HealthCheck, given, settings, strategies as st

class Node:
    pass

class Slotted:
    __slots__ = ("link",)

@dataclasses.dataclass(eq=False)
class Record:
    link: object = None

Colour = enum.Enum("Colour", "RED BLUE")
Pair = collections.namedtuple("pair", "left right")

def closing_over(value):
    return lambda: value

def view_of(value, n):
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        return [value[n % 3 :], value[::2], value.reshape(1, -1)[0], value[: 1 + n % 5]][n % 4]
    return value

# Each makes one object, given a way to pick among the earlier ones and a number.
MAKERS = [
    lambda pick, n: [pick(), pick(), n],
    lambda pick, n: {"key": pick(), n: pick()},
    lambda pick, n: (pick(), str(n)),
    lambda pick, n: collections.deque([pick()]),
    lambda pick, n: Pair(pick(), Colour(1 + n % 2)),
    lambda pick, n: Node(),
    lambda pick, n: Slotted(),
    lambda pick, n: Record(pick()),
    lambda pick, n: closing_over(pick()),
    lambda pick, n: [Node, Record, closing_over][n % 3],
    lambda pick, n: np.arange([12, 12, 200_000][n % 3]) * n,
    lambda pick, n: torch.arange([12.0, 12.0, 50_000.0][n % 3]) * n,
    *[lambda pick, n: view_of(pick(), n)] * 4,
]
numbers = st.integers(0, 1000)
recipes = st.tuples(
    st.lists(st.tuples(st.sampled_from(range(len(MAKERS))), numbers, numbers, numbers), min_size=3, max_size=16),
    st.lists(st.tuples(numbers, numbers), max_size=6),
)

def build(recipe):
    made = [np.arange(9), torch.arange(9)]
    for maker, n, *choices in recipe[0]:
        made.append(MAKERS[maker](lambda: made[choices.pop() % len(made)], n))
    for source, target in recipe[1]:  # Links that may point forwards, and so make cycles.
        source, target = made[source % len(made)], made[target % len(made)]
        if isinstance(source, list | collections.deque):
            source.append(target)
        elif isinstance(source, Node | Slotted | Record):
            source.link = target
    return made

def outline(graph):
    '''Equal for two graphs exactly when their values, classes, aliases and overlaps are.'''
    seen, arrays = {}, []
    def visit(value):
        if isinstance(value, int | str | None | enum.Enum | type) or value is closing_over:
            return value
        if id(value) in seen:
            return "the same as", seen[id(value)]
        seen[id(value)] = len(seen)
        if isinstance(value, np.ndarray | torch.Tensor):
            arrays.append(np.asarray(value))
            return type(value), str(value.dtype), tuple(value.shape), arrays[-1].tobytes()
        if isinstance(value, dict):
            return [(key, visit(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | collections.deque):
            return type(value), [visit(item) for item in value]
        return type(value), visit(value() if callable(value) else getattr(value, "link", None))
    return visit(graph), [bool(np.shares_memory(a, b)) for a in arrays for b in arrays]

def echo(graph):
    return graph

def relay(inbox, outbox):
    for graph in iter(inbox.get, None):
        outbox.put(graph)

def holds_for_all(send):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(recipes)
    def check(recipe):
        assert outline(send(build(recipe))) == outline(build(recipe))
    check()
"""

ROUTES = {
    "as an argument": """
        with mp.Pool(1) as pool:
            holds_for_all(lambda graph: pool.apply(echo, (graph,)))
    """,
    "as a global": """
        def through_a_global(graph):
            global current
            current = graph
            return pool.apply(lambda: current)
        with mp.Pool(1) as pool:
            holds_for_all(through_a_global)
    """,
    "on a queue": """
        inbox, outbox = mp.Queue(), mp.Queue()
        process = mp.Process(target=relay, args=(inbox, outbox))
        process.start()
        holds_for_all(lambda graph: (inbox.put(graph), outbox.get(timeout=100))[1])
        inbox.put(None)
        process.join()
    """,
}


@needs_torch
@pytest.mark.parametrize("route", ROUTES)
def test_graphs_come_back_equal(shared, route):
    shared.run(GRAPHS)
    shared.run(ROUTES[route])
