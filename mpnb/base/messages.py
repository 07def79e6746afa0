"""The base classes of all messages between the kernel, workers, the template and the janitor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, dataclass_transform

Answer = TypeVar("Answer")


@dataclass_transform(eq_default=False)
class Message:
    """A base that turns each subclass with fields into a dataclass.

    Only `__init__` is generated, because each further method slows the import.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__annotations__:
            dataclass(cls, eq=False, repr=False)


class Request(Message, Generic[Answer]):
    """A message from a worker to the process that started it, which replies with an `Answer`."""

    def answer(self) -> Answer:
        """Work out the reply, in the parent.

        A request that concerns the asking worker itself is answered by its `Worker` instead.
        """
        raise NotImplementedError


class Ask(Protocol):
    """The type of `host.ask`, which sends a request and returns its answer."""

    def __call__(self, request: Request[Answer], /) -> Answer: ...
