"""tqdm's `process_map` takes scikit-image's features of pictures in a global array."""

# %%
import numpy as np
from skimage import feature, filters
from tqdm.contrib.concurrent import process_map

pictures = np.random.default_rng(0).random((96, 128, 128))


def describe(number):
    return float(feature.hog(filters.gaussian(pictures[number], 2)).sum())


# %%
def step():
    return round(sum(process_map(describe, range(96), max_workers=2, chunksize=4)))
