"""The `mpnb` logger. It says nothing until it is given a level and a handler."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("mpnb")
logger.addHandler(logging.NullHandler())
if logger.level == logging.NOTSET:  # A root logger at DEBUG is not a request for this one.
    logger.setLevel(logging.WARNING)


@contextlib.contextmanager
def ignoring(*kinds: type[BaseException], doing: str) -> Iterator[None]:
    """Suppress errors as `contextlib.suppress` does, but log them at DEBUG level.

    Use this for an error that is not routine and may explain a later one. Name `Exception` only
    around the user's code or a library's, which may raise anything.
    """
    try:
        yield
    except kinds:
        logger.debug("Ignored an error while %s.", doing, exc_info=True, stacklevel=3)
