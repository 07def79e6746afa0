"""The base of every message between the kernel, a worker, the template and the janitor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, dataclass_transform

Answer = TypeVar("Answer")


@dataclass_transform(eq_default=False)
class Message:
    """A subclass is a dataclass. It gets only `__init__`, as each method slows the import."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__annotations__:
            dataclass(cls, eq=False, repr=False)


class Request(Message, Generic[Answer]):
    """From a worker to the process that started it, which replies with an `Answer`."""

    def answer(self) -> Answer:
        """In the parent. Those that concern the asking worker are answered by its `Worker`."""
        raise NotImplementedError


class Ask(Protocol):
    def __call__(self, request: Request[Answer], /) -> Answer: ...
