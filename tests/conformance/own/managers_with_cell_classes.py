"""A manager serves a cell's class, and holds instances of one."""

# %%
import multiprocessing as mp
from multiprocessing.managers import BaseManager

STEP = 5


class Counter:
    value = 0

    def bump(self):
        self.value += STEP
        return self.value


class Counters(BaseManager):
    pass


Counters.register("Counter", Counter)


def work(lock):
    with lock:
        seen[counter.bump()] = Counter()


# %%
with Counters() as counters, mp.Manager() as manager:
    counter, seen = counters.Counter(), manager.dict()
    with mp.Pool(2) as pool:
        pool.map(work, [manager.Lock()] * 3)
    assert sorted(seen.keys()) == [5, 10, 15] and type(seen[5]) is Counter
