"""matplotlib's backend in a worker. Unlike the inline one, it imports IPython only to show."""

from __future__ import annotations

from matplotlib import pyplot
from matplotlib._pylab_helpers import Gcf
from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(close: bool | None = None, block: bool | None = None) -> None:
    """Display every open figure, and close them unless `close` is false."""
    from IPython.display import display

    from mpnb.output.in_worker import shell

    shell.follow_figure_formats()
    try:
        for manager in Gcf.get_all_fig_managers():
            display(manager.canvas.figure)
    finally:
        if close is not False:
            pyplot.close("all")
