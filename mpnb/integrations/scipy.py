"""Copies SciPy's error handling and its number of FFT workers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mpnb.state.settings import Setting, Table, keywords

# `set_workers` is a context manager. Each one that is entered is kept here and never exited,
# because it would put the old value back if it were collected.
_entered: list[Any] = []


def _apply_fft_workers(fft: ModuleType, count: int) -> None:
    if count != fft.get_workers():
        _entered.append(fft.set_workers(count))
        _entered[-1].__enter__()


SETTINGS: Table = {
    "SciPy error handling": keywords("scipy.special", "geterr", "seterr"),
    "SciPy FFT workers": Setting("scipy.fft", lambda m: m.get_workers(), _apply_fft_workers),
}
