"""Runs mpnb in a script, which has no IPython shell. The script's process stands for the kernel.

Scripts from `mpnb export` call the names in `__all__`, so those must keep working.

enabling   `mpnb.enable`, which in a notebook loads the extension instead
tracking   reads the script, and follows it from cell to cell
cells      what a kernel does for each cell, and mpnb's own magics
magics     IPython's common magics
"""

from mpnb.script.cells import (
    background,
    cell,
    checkpoint,
    cluster,
    command,
    display,
    end,
    may_fail,
    run_async,
    single_process,
    spawn_safe,
    unload,
)
from mpnb.script.magics import (
    capture,
    cd,
    env,
    matplotlib,
    pip,
    run_with,
    shell,
    shell_output,
    time,
    timeit,
    writefile,
)

__all__ = [
    "background", "capture", "cd", "cell", "checkpoint", "cluster", "command", "display", "end",
    "env", "matplotlib", "may_fail", "pip", "run_async", "run_with", "shell", "shell_output",
    "single_process", "spawn_safe", "time", "timeit", "unload", "writefile",
]  # fmt: skip
