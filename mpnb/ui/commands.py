"""The fixed set of commands that a front end can send. None of them carries code."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from mpnb import fallback, monitor
from mpnb.fallback import switch

Request = dict[str, Any]


def _count(_: Request) -> dict[str, Any]:
    return {"states": dict(Counter(monitor.states())), "single_process": switch.is_on()}


def _single_process(request: Request) -> None:
    # A position rather than a toggle, so that a late or repeated click is harmless.
    on = request.get("on")
    if not isinstance(on, bool):
        raise ValueError("'on' must be true or false")
    fallback.single_process(on)


_COMMANDS: dict[str, Callable[[Request], object]] = {
    "status": lambda _: monitor.status(),
    "count": _count,
    "single_process": _single_process,
    "stacks": lambda _: monitor.stacks(),
    "stop": lambda _: monitor.stop(),
}


def answer(request: object) -> dict[str, Any]:
    """Carry out a request. Gives `{"result": …}` or `{"error": text}`, and never raises."""
    if not isinstance(request, dict):
        return {"error": "A request must be an object with a 'command'."}
    name = request.get("command")
    if not isinstance(name, str) or name not in _COMMANDS:
        return {"error": f"mpnb has no command {name!r}."}
    try:
        return {"result": _COMMANDS[name](request)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
