"""A new executor draws a figure for each series, and saves it."""

# %%
import io
from concurrent.futures import ProcessPoolExecutor

import matplotlib.pyplot as plt
import numpy as np

plt.style.use("ggplot")
walks = np.random.default_rng(0).normal(size=(16, 2000)).cumsum(1)


def draw(number):
    figure, axes = plt.subplots(figsize=(4, 3))
    axes.plot(walks[number])
    axes.set_title(f"Walk {number}")
    figure.savefig(file := io.BytesIO(), format="png")
    plt.close(figure)
    return len(file.getvalue())


# %%
def step():
    with ProcessPoolExecutor(2) as executor:
        return sum(executor.map(draw, range(16)))
