"""Enums, dataclasses, generics, models and metaclasses keep their behaviour and identity."""

# %%
import ctypes
import enum
import functools
import multiprocessing as mp
import typing
from dataclasses import dataclass, field

import pydantic

T = typing.TypeVar("T")
UserId = typing.NewType("UserId", int)


class Colour(enum.Enum):
    RED = 1
    CRIMSON = 1
    BLUE = (2, "b")

    def loud(self):
        return self.name + "!"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Mode(str, enum.Enum):
    FAST = "fast"


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)

    def __init__(self, mass, radius):
        self.mass = mass


@dataclass(frozen=True, slots=True, order=True)
class Pair(typing.Generic[T]):
    left: T
    tags: tuple = field(default=(), compare=False)


class Row(typing.NamedTuple):
    user: UserId
    colour: Colour = Colour.RED


class Options(typing.TypedDict, total=False):
    depth: int


@typing.runtime_checkable
class Loud(typing.Protocol):
    def loud(self): ...


class Item(pydantic.BaseModel):
    price: int
    mode: Mode = Mode.FAST

    @pydantic.field_validator("price")
    @classmethod
    def doubled(cls, value):
        return value * 2


class Counted(type):
    made = []

    def __init__(cls, *args):
        super().__init__(*args)
        Counted.made.append(cls.__name__)


class Widget(metaclass=Counted):
    class Part:
        pass

    def __secret(self):
        return 7

    def reveal(self):
        return self.__secret

    @property
    def size(self):
        return 3


class Point(ctypes.Structure):
    _fields_ = [("x", ctypes.c_int), ("y", ctypes.c_double)]


@functools.singledispatch
def describe(value):
    return "thing"


@describe.register
def _(value: Colour):
    return "colour"


NAMES = {Colour.BLUE: "blue"}
shared_point = mp.Value(Point, 1, 2.5)


def survey(colour):
    shared_point.x += 1
    return [
        colour is Colour.CRIMSON, colour.loud(), NAMES[Colour((2, "b"))], list(Colour),
        Access.READ | Access.WRITE, Mode("fast"), Planet.EARTH.mass, sorted([Pair(2), Pair(1)]),
        Row(UserId(4)), Options(depth=1), isinstance(colour, Loud), Item(price="2"), Counted.made,
        Widget().size, type(Widget.Part()), Widget().reveal()(), describe(colour), describe(1),
        Point(3, 4.5).y, typing.get_type_hints(Row)["colour"],
    ]


# %%
with mp.Pool(1) as pool:
    there = pool.apply(survey, (Colour.RED,))
assert shared_point.x == 2
assert there == survey(Colour.RED), there
assert there[5] is Mode.FAST
