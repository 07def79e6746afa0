"""Instances whose own methods would break or falsify plain pickle arrive as fork has them."""

# %%
import collections
import multiprocessing as mp


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Dotted(dict):
    __getattr__ = dict.get


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Doubling(list):
    def append(self, item):
        super().append(item * 2)

    def extend(self, items):
        super().extend(item * 2 for item in items)


class Recent(collections.OrderedDict):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > self.room:
            self.popitem(last=False)


class Tally(collections.defaultdict):
    def __init__(self):
        super().__init__(int)


class Metres(float):
    def __new__(cls, feet, label):
        value = super().__new__(cls, feet / 2)
        value.label = label
        return value


class Town:
    def __init__(self, name):
        self.name, self.roads = name, set()

    def __hash__(self):
        return hash(self.name)


class Model:
    def __init__(self):
        self.vocabulary = ["kept"]

    def __getstate__(self):
        return {}


recent, tally, doubling, attributes = Recent(2), Tally(), Doubling([1]), Attributes(a=1)
recent["a"] = tally["a"] = 1
north, south = Town("north"), Town("south")
north.roads.add(south), south.roads.add(north)
things = Wrapper("text"), Dotted(x=1), Metres(4, "m")
model = Model()


def look(things):
    wrapper, dotted, metres = things
    attributes.b = 2
    return (
        wrapper.upper(), dotted.x, dotted.y, metres, metres.label, list(doubling), attributes["b"],
        dict(recent), recent.room, tally["a"] + tally["new"], north in south.roads, model.vocabulary,
    )


# %%
with mp.Pool(1) as pool:
    assert pool.apply(lambda: look(things)) == pool.apply(look, (things,)) == look(things)
