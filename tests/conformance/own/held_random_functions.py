"""A dataset that holds `random.random` itself draws from the generator that its loader seeds."""

# %%
import functools
import random

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __init__(self):
        self.draws = random.random, functools.partial(np.random.normal, 0, 1)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [draw() for draw in self.draws]


# %%
loader = DataLoader(Noise(), batch_size=None, num_workers=2)
assert len({value for epoch in range(2) for row in loader for value in row}) == 8
