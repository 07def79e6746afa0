"""A new pool fits a statsmodels regression to each station of a global xarray array."""

# %%
import multiprocessing as mp

import numpy as np
import pandas as pd
import xarray as xr
from statsmodels.tsa.ar_model import AutoReg

days = pd.date_range("2000-01-01", periods=4000)
values = np.random.default_rng(0).normal(size=(200, len(days))).cumsum(1)
readings = xr.DataArray(values, coords={"station": range(200), "time": days})


def persistence(station):
    return AutoReg(readings.sel(station=station).to_series(), lags=7).fit().params.iloc[1]


# %%
def step():
    with mp.Pool(2) as pool:
        return round(float(sum(pool.map(persistence, range(200)))), 3)
