"""The multiprocess package is treated like multiprocessing."""

# %%
import multiprocessing
import os

import multiprocess

import mpnb

context = multiprocess.get_context(multiprocessing.get_start_method())
total = context.Value("i", 0)


class Box:
    pass


def add(n):
    with total.get_lock():
        total.value += n
    return Box(), os.getpid()


# %%
with context.Manager() as manager, context.Pool(2) as pool:
    boxes, pids = zip(*pool.map(add, range(5)))
    queue = manager.Queue()
    pool.apply(lambda: queue.put(Box()))
    assert type(queue.get()) is Box
assert total.value == 10 and {type(box) for box in boxes} == {Box}
assert set(pids) <= {worker["pid"] for worker in mpnb.status()["workers"]}
