"""Definitions that a cell has put in a library's keeping reach workers, once each."""

import importlib.util

import pytest

PLUGINS = """
import abc, functools

HANDLERS, STEPS, fallback = {}, [], None

def handles(name):
    def keep(function):
        if name in HANDLERS:
            raise KeyError(f"{name} is taken")
        HANDLERS[name] = function
        return function
    return keep

def step(function):
    STEPS.append(lambda value: function(value))

@step
def first(value):
    return value + ["first"]

def run_steps(_=None):
    return functools.reduce(lambda value, step: step(value), STEPS, [])

def use(function):
    global fallback
    fallback = function

_filters = None

def add_filter(item):
    global _filters
    _filters = _filters or [abs]
    _filters.append(item)

class Catalogue:
    def __init__(self):
        self._items = {}
    def _put(self, item):
        self._items[item.__name__] = item
    def add(self, item):
        self._put(item)
        return item

models = Catalogue()

class Codec:
    known = []
    def __init_subclass__(cls):
        cls.known.append(cls)

class Listing(type):
    made = {}
    def __init__(cls, name, *_):
        Listing.made[name] = cls

class Listed(metaclass=Listing): ...

class Shape(abc.ABC):
    @functools.singledispatchmethod
    def grow(self, by):
        return "unknown"

def shapes():
    return [cls.__name__ for cls in Shape.__subclasses__()]

@functools.singledispatch
def describe(value):
    return "unknown"

def extend(cls):
    return lambda function: setattr(cls, function.__name__, function)
"""

IN_WORKER = """
import multiprocessing as mp
import plugins

def in_worker(function):
    with mp.Pool(1) as pool:
        return pool.apply(function)
"""


def prepare(kernel):
    (kernel.folder / "plugins.py").write_text(PLUGINS)
    kernel.run(IN_WORKER)
    return kernel


def test_every_kind_of_registry_in_the_users_module(kernel):
    prepare(kernel).run("""
        from plugins import *
        SCALE = 3

        @handles("scale")
        def scale(x): return x * SCALE

        @plugins.step
        def second(value): return value + ["second"]

        plugins.use(lambda: "mine")
        for each in lambda n: n + 1, lambda n: n + 2:
            plugins.add_filter(each)

        @models.add
        class Tiny: ...

        class Zip(Codec): ...
        class Gzip(Zip): ...
        class Entry(Listed): ...
        class Square(Shape): ...
        class Blob: ...
        Shape.register(Blob)

        @describe.register
        def _(value: int): return "a number"

        @Shape.grow.register
        def _(self, by: int): return by + 1

        @extend(Catalogue)
        def names(self): return list(self._items)

        def look():
            return [
                plugins.HANDLERS["scale"](2), plugins.run_steps(), plugins.fallback(),
                plugins.models.names(), [c.__name__ for c in plugins.Codec.known],
                list(plugins.Listing.made), plugins.shapes(), isinstance(Blob(), plugins.Shape),
                plugins.describe(1), plugins.Shape().grow(1), [f(-1) for f in plugins._filters],
            ]
    """)
    expected = [
        6, ["first", "second"], "mine", ["Tiny"], ["Zip", "Gzip"], ["Listed", "Entry"], ["Square"],
        True, "a number", 2, [1, 0, 1],
    ]  # fmt: skip
    assert kernel.value("look()") == expected
    assert kernel.value("in_worker(look)") == expected
    assert kernel.value("in_worker(lambda: plugins.Codec.known[0]) is Zip")
    kernel.run("""
        from concurrent.futures import ProcessPoolExecutor
        with ProcessPoolExecutor(1) as executor:
            nested = executor.submit(in_worker, look).result()
    """)
    assert kernel.value("nested") == expected


def test_a_living_pool_catches_up_and_holds_nothing_twice(any_kernel):
    kernel = prepare(any_kernel)
    kernel.run("plugins.step(lambda value: value + ['second'])")
    kernel.run("pool = mp.Pool(1)")
    assert kernel.value("pool.apply(plugins.run_steps)") == ["first", "second"]
    kernel.run("@plugins.step\ndef third(value): return value + ['third']")
    assert kernel.value("pool.apply(plugins.run_steps)") == ["first", "second", "third"]


def test_what_a_spawn_safe_cell_registers_is_registered_once(kernel):
    prepare(kernel).run("plugins.step(lambda value: value + ['plain'])")
    kernel.run("""
        %%spawn_safe
        @plugins.step
        def replayed(value): return value + ["replayed"]

        @plugins.handles("one")
        def one(): return 1

        class Zip(plugins.Codec): ...
        class Tiny: ...
        plugins.models.add(Tiny)
    """)
    kernel.run("%%spawn_safe --setup\nplugins.step(lambda value: value + ['set up'])")
    cell = kernel.run("""
        seen = in_worker(lambda: (
            plugins.run_steps(), plugins.HANDLERS["one"](), plugins.Codec.known == [Zip],
            plugins.models._items == {"Tiny": Tiny},
        ))
    """)
    assert kernel.value("seen") == (["first", "plain", "replayed", "set up"], 1, True, True)
    assert cell.output == ""


def test_an_entry_that_cannot_cross_is_reported_and_the_module_stays_whole(kernel):
    cell = prepare(kernel).run("""
        class Reader:
            def __init__(self): self.rows = (n for n in range(3)); next(self.rows)
        plugins.handles("read")(Reader())
        plugins.handles("one")(lambda: 1)
        seen = in_worker(lambda: list(plugins.HANDLERS))
    """)
    assert kernel.value("seen") == []
    assert "state_not_sent" in cell.output
    assert "plugins.HANDLERS['read'].rows" in cell.output


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_installed_libraries(kernel):
    prepare(kernel).run("""
        import pandas as pd
        from torch.utils import _pytree as pytree

        class Pair:
            def __init__(self, a, b): self.a, self.b = a, b

        pytree.register_pytree_node(Pair, lambda p: ([p.a, p.b], None), lambda v, _: Pair(*v))

        @pd.api.extensions.register_series_accessor("twice")
        class Twice:
            def __init__(self, series): self.total = int(series.sum()) * 2

        def look():
            return pytree.tree_map(abs, Pair(-1, -2)).b, pd.Series([1, 2]).twice.total
    """)
    assert kernel.value("in_worker(look)") == (2, 6)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_an_ordinary_notebook_sends_no_changes_to_native_libraries(kernel):
    kernel.run("""
        import dataclasses, functools, pydantic, torch
        from sklearn.base import BaseEstimator

        @dataclasses.dataclass
        class Options: ...
        class Settings(pydantic.BaseModel): ...
        class Estimator(BaseEstimator): ...
        class Rows(torch.utils.data.Dataset): ...
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(1))

        @torch.no_grad()
        def collate(batch): ...
        loader = torch.utils.data.DataLoader([1], collate_fn=collate)
    """)
    changed = kernel.value("[row.name for row in __import__('mpnb').why(1).modules]")
    assert [name for name in changed if name.startswith(("torch", "sklearn"))] == []
    assert kernel.value("__import__('mpnb').why(1).not_sent") == []
