"""Wrapped functions, imported containers, patched classes, and a file edited but not reloaded."""

# %%
from pathlib import Path

Path("shop.py").write_text("""
PRICES = {"tea": 1}
class Config:
    rate = 1
    def describe(self):
        return "plain"
config = Config()
def price(item):
    return PRICES[item] * config.rate
""")

# %%
import functools
import math
import multiprocessing as mp

import shop
from shop import PRICES, config

PRICES["cake"] = 4
config.rate = 10
shop.Config.describe = lambda self: f"rate {self.rate}"
plain_price, plain_floor = shop.price, math.floor


@functools.wraps(plain_price)
def with_tip(item):
    return plain_price(item) + 1


shop.price = with_tip
math.floor = lambda x: plain_floor(x) + 0

# %%
Path("shop.py").write_text("raise RuntimeError('half edited')\n")


def look():
    PRICES["jam"] = 2
    return shop.price("cake"), shop.price("jam"), shop.config.describe(), math.floor(2.5)


with mp.Pool(1) as pool:
    assert pool.apply(look) == (41, 21, "rate 10", 2)
