"""A very deep structure, closures that share a cell, state that reads a global, an expression."""

# %%
import contextvars
import multiprocessing as mp
import weakref

import numpy as np
import pandas as pd


class Node:
    def __init__(self, following):
        self.following = following


chain = None
for _ in range(5000):
    chain = Node(chain)


def make_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump, lambda: count


class Scaled:
    def __getstate__(self):
        return 2

    def __setstate__(self, state):
        self.value = state * FACTOR


bump, read = make_counter()
FACTOR, cutoff = 3, 1
scaled = Scaled()
scaled.value = 6
owner = Node(None)
weak = weakref.ref(owner)
request = contextvars.ContextVar("request")
request.set("mine")
frame = pd.DataFrame({"x": [1, 2, 3], "name": ["a" * 500_000] * 3})
large = np.arange(2_000_000)
frozen = np.arange(3)
frozen.flags.writeable = False


def look(expression, name):
    node, depth = chain, 0
    while node:
        node, depth = node.following, depth + 1
    bump()
    return (
        depth, read(), scaled.value, weak() is owner, request.get(), len(frame.query(expression)),
        len(frame.name[2]), int(eval(name)[-1]), frozen.flags.writeable,
    )


# %%
with mp.Pool(1) as pool:
    answer = pool.apply(look, ("x > @cutoff", "large"))
assert answer == (5000, 1, 6, True, "mine", 2, 500_000, 1_999_999, False), answer

# %%
import inspect
import sys

FORMULA = "rescale(x)"


def rescale(x):
    return x


def step_one():
    pass


def visible():
    return FORMULA[:7] in getattr(inspect.currentframe(), "".join(["f_", "globals"]))


def steps():
    return [name for name in vars(sys.modules[__name__]) if name.startswith("step_")]


with mp.Pool(1) as pool:
    assert pool.apply(visible) and pool.apply(steps) == ["step_one"]
