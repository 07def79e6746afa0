"""Aliases hold between globals sent at different times, and a rebinding carries current values."""

# %%
import multiprocessing as mp

import numpy as np
import torch

torch.set_num_threads(1)
pool = mp.Pool(1)
model = torch.nn.Linear(400, 400, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
base = np.zeros(6)
window, as_tensor = base[2:4], torch.from_numpy(base)
history = [1]


def total():
    return model.weight.sum().item()


def train():
    model.weight.sum().backward()
    optimizer.step()


def write():
    window[0] = 5
    as_tensor[5] = 7
    return base.tolist(), history


# %%
before = pool.apply(total)
pool.apply(train)
assert abs(pool.apply(total) - (before - 160_000)) < 1
assert pool.apply(write) == ([0, 0, 5, 0, 0, 7], [1])

# %%
history.append(2)
snapshot = {"history": history}
assert pool.apply(lambda: snapshot) == {"history": [1, 2]}
assert pool.apply(len, (history,)) == 2
pool.terminate()
