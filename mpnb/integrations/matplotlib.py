"""Copies matplotlib's rcParams, backend, and added colormaps and fonts to workers.

A notebook's worker gets a backend that sends its figures to the cell, unless the notebook has
chosen one that writes files. Figures are closed when a process is reset for another worker.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import identity
from mpnb.output import display
from mpnb.start import reuse
from mpnb.state.settings import Entries, Setting, Table, differs, last_applied

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

_FILE_BACKENDS = "agg", "cairo", "pdf", "pgf", "ps", "svg"  # Others need a window or a kernel.
_INLINE_BACKENDS = "inline", "module://matplotlib_inline.backend_inline"
_WORKERS_BACKEND = "module://mpnb.output.in_worker.figures"
_NOT_FOR_WORKERS = "backend", "backend_fallback", "interactive"
_FONTS = "matplotlib fonts"

# By name, each added colormap and what is sent for it. An entry is replaced when its colormap is.
_pickled: dict[str, tuple[Colormap, bytes | Colormap]] = {}


def _read_parameters(matplotlib: ModuleType) -> dict[str, object]:
    """Return the rcParams that differ from their defaults."""
    # They are read as plain dicts, since looking up "backend" would choose one and import it.
    defaults = dict(dict.items(matplotlib.rcParamsDefault))
    return {
        name: value
        for name, value in dict.items(matplotlib.rcParams)
        if value is not defaults.get(name)
        if name not in _NOT_FOR_WORKERS and differs(value, defaults.get(name))
    }


def _put_parameter(matplotlib: ModuleType, name: str, value: object) -> None:
    dict.__setitem__(matplotlib.rcParams, name, value)


def _drop_parameter(matplotlib: ModuleType, name: str) -> None:
    _put_parameter(matplotlib, name, dict.get(matplotlib.rcParamsDefault, name))


def _file_backend(matplotlib: ModuleType) -> str | None:
    name = str(dict.get(matplotlib.rcParams, "backend"))
    return name if name.lower() in _FILE_BACKENDS else None


def _read_backend(matplotlib: ModuleType) -> str | None:
    """Return the backend that workers should have, or None if there is no choice to pass on.

    A notebook's value must differ from a template's, or it would not be applied.
    """
    return _file_backend(matplotlib) or (_WORKERS_BACKEND if host.front_end == "notebook" else None)


def _apply_backend(matplotlib: ModuleType, name: str | None) -> None:
    _put_parameter(matplotlib, "interactive", False)
    if name == _WORKERS_BACKEND and identity.forked:
        name = None
    if not (name or _file_backend(matplotlib)):
        return
    if getattr(sys.modules.get("matplotlib.pyplot"), "_backend_mod", None):
        matplotlib.use(name or "agg")
    else:  # `use` would import it now, for a worker that may never draw.
        _put_parameter(matplotlib, "backend", name or "agg")


def _read_colormaps(matplotlib: ModuleType) -> dict[str, object]:
    """Return the colormaps that were added to matplotlib's own, as pickles where possible.

    Libraries add hundreds. The registry keeps its own copies, so each is pickled only once.
    """
    registry = matplotlib.colormaps
    found: dict[str, object] = {}
    for name, colormap in list(registry._cmaps.items())[len(registry._builtin_cmaps) :]:
        if name not in _pickled or _pickled[name][0] is not colormap:
            _pickled[name] = colormap, _as_bytes(colormap)
        found[name] = _pickled[name][1]
    return found


def _as_bytes(colormap: Colormap) -> bytes | Colormap:
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in (data := pickle.dumps(colormap)):
            return data
    return colormap  # It holds the notebook's code, which only mpnb's pickler can send.


def _put_colormap(matplotlib: ModuleType, name: str, colormap: bytes | Colormap) -> None:
    colormap = pickle.loads(colormap) if isinstance(colormap, bytes) else colormap
    matplotlib.colormaps.register(colormap, name=name, force=True)


def _read_fonts(module: ModuleType) -> list[str]:
    return [os.fspath(font.fname) for font in module.fontManager.ttflist]


def _apply_fonts(module: ModuleType, files: list[str]) -> None:
    if removed := set(last_applied(_FONTS) or ()) - set(files):
        fonts = module.fontManager.ttflist
        fonts[:] = [font for font in fonts if os.fspath(font.fname) not in removed]
        module.fontManager._findfont_cached.cache_clear()
    known = set(_read_fonts(module))
    for file in dict.fromkeys(files):
        if file not in known and os.path.isfile(file):
            module.fontManager.addfont(file)


SETTINGS: Table = {
    "matplotlib rcParams": Entries("matplotlib", _read_parameters, _put_parameter, _drop_parameter),
    "matplotlib backend": Setting("matplotlib", _read_backend, _apply_backend),
    "matplotlib colormaps": Entries(
        "matplotlib", _read_colormaps, _put_colormap, lambda m, name: m.colormaps.unregister(name)
    ),
    _FONTS: Setting("matplotlib.font_manager", _read_fonts, _apply_fonts),
}


def _replace_inline_backend(matplotlib: ModuleType) -> None:
    """Swap the inline backend for mpnb's, when a task imports matplotlib for itself.

    The worker has inherited the kernel's MPLBACKEND, which chose the inline one.
    """
    if display.is_rich() and str(dict.get(matplotlib.rcParams, "backend")) in _INLINE_BACKENDS:
        _put_parameter(matplotlib, "backend", _WORKERS_BACKEND)


def _close_figures(backend: object) -> None:
    """Close all figures and restore the backend's name, as a process is reset.

    pyplot then loads its backend again, when it next needs one.
    """
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
        vars(pyplot)["_backend_mod"] = None
    _put_parameter(sys.modules["matplotlib"], "backend", backend)


def _prepare_reset(matplotlib: ModuleType) -> None:
    clean_up = functools.partial(_close_figures, dict.get(matplotlib.rcParams, "backend"))
    patcher.insert("the closing of a worker's figures", lambda: reuse.cleanups, 0, clean_up)


def _show_figure(stock: Stock, manager: Any) -> None:
    """Make `Figure.show` display it in a forked worker, which has the kernel's inline backend."""
    if display.is_rich() and "inline" in sys.modules["matplotlib"].get_backend():
        sys.modules["IPython.display"].display(manager.canvas.figure)
    else:
        stock(manager)


def patch() -> None:
    patcher.wrap("matplotlib.backend_bases", "FigureManagerBase.show", _show_figure)
    patcher.when_imported("matplotlib", "the reset of figures", _prepare_reset)
    patcher.when_imported("matplotlib", "plots from workers", _replace_inline_backend)
