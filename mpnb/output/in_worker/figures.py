"""matplotlib's backend in a worker. Unlike the inline one, it imports IPython only to show."""

from __future__ import annotations

from matplotlib import pyplot
from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def show(self) -> None:
        """Display the figure in the cell. This is what `Figure.show` calls."""
        from IPython.display import display

        from mpnb.output.in_worker import shell

        shell.follow_figure_formats()
        display(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager


def show(close: bool | None = None, block: bool | None = None) -> None:
    """Display every open figure, and close them unless `close` is false."""
    try:
        for manager in Gcf.get_all_fig_managers():
            FigureManager.show(manager)
    finally:
        if close is not False:
            pyplot.close("all")
