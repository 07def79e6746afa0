"""Runs the workloads, prints a Markdown report, and exits with 1 if a goal is missed."""

import argparse
import compileall
import contextlib
import importlib.util
import statistics
import sys
import time

import mpnb
from benchmarks import clusters, data, everyday, idle, joblib_calls, long_runs, overhead, scaling
from benchmarks.workloads import GOALS, OURS, POOL_TOOLS, POOLS, WORKLOADS
from tests.kernel import METHODS, Kernel

WORKLOADS |= joblib_calls.WORKLOADS
GOALS += joblib_calls.GOALS
READING_PAUSE = 5
ROUNDS = 5
_TIMED = """
import psutil, time  # Here, as a worker that had to import it would copy many pages.
def timed():
    began = time.perf_counter()
    result = step()
    return time.perf_counter() - began, result
"""
_WEIGH = """
batches = iter(loader)
next(batches), next(batches)
held = sum(psutil.Process(worker.pid).memory_full_info().uss for worker in batches._workers)
del batches
"""


def is_available(tool):
    if tool in OURS:
        return tool == "spares" or sys.platform == "linux"
    return tool in METHODS if tool in ("fork", "spawn") else importlib.util.find_spec(tool)


@contextlib.contextmanager
def kernel_for(workload, tool):
    """With the cells that define `timed`."""
    is_ours = tool in OURS
    with Kernel("fork" if tool == "fork" else "spawn", load=is_ours, tidy=is_ours) as kernel:
        if tool == "spares":
            kernel.run('%config Mpnb.warm_start = "spares"')
        if tool == "spawn":
            (kernel.folder / "definitions.py").write_text(workload.definitions)
        definitions = "from definitions import *" if tool == "spawn" else workload.definitions
        pools = [POOLS[tool]] if workload.tools == POOL_TOOLS else []
        yield kernel, [definitions, *pools, workload.setup + _TIMED]


def run_all(workload, tool):
    with kernel_for(workload, tool) as (kernel, cells):
        began = time.perf_counter()
        for cell in cells:
            kernel.run(cell)
        assert kernel.value("step()") == workload.expected
        return time.perf_counter() - began


def measure_run_all(name, tools, repeats):
    """In turns. Spawn is slow, and so varies little."""
    times = {tool: [] for tool in tools}
    for turn in range(min(repeats, 7)):
        for tool in tools:
            if tool != "spawn" or turn < 3:
                times[tool].append(run_all(WORKLOADS[name], tool))
    return {tool: {"median": statistics.median(some)} for tool, some in times.items()}


def seconds_of_step(kernel, workload):
    seconds, result = kernel.value("timed()")
    assert result == workload.expected, f"{workload.title} gave {result}"
    return seconds


def times_in_turns(workload, tools, repeats):
    """Each tool's first step, and then its later ones."""
    kernels, times = {}, {}
    with contextlib.ExitStack() as stack:
        for tool in tools:
            kernels[tool], cells = stack.enter_context(kernel_for(workload, tool))
            for cell in cells:
                kernels[tool].run(cell)
            time.sleep(READING_PAUSE)
            times[tool] = [seconds_of_step(kernels[tool], workload)]
        for tool in tools * repeats:
            times[tool].append(seconds_of_step(kernels[tool], workload))
    return times


def measure_in_turns(name, tools, repeats):
    """For peers so close that a drift in the machine's speed would decide between them.

    So would one process's luck: the same C code runs up to 3% faster or slower in each.
    """
    rounds = [times_in_turns(WORKLOADS[name], tools, repeats) for _ in range(ROUNDS)]
    return {
        tool: {
            "median": statistics.median(t for times in rounds for t in times[tool][1:]),
            "first": statistics.median(times[tool][0] for times in rounds),
        }
        for tool in tools
    }


def measure(name, tool, repeats):
    workload = WORKLOADS[name]
    with kernel_for(workload, tool) as (kernel, cells):
        for cell in cells:
            kernel.run(cell)
        times = []
        # Steps that take seconds vary little, so they are repeated less.
        while len(times) < repeats and (
            len(times) < 3 or sum(times) + workload.pause * len(times) < 5
        ):
            time.sleep(workload.pause if times else READING_PAUSE)
            times.append(seconds_of_step(kernel, workload))
        figures = {"median": statistics.median(times), "first": times[0]}
        if workload.weighs_workers and sys.platform == "linux":
            kernel.run(_WEIGH)
            figures["memory"] = kernel.value("held")
        return figures


def show(value, measure="median"):
    if measure == "memory":
        return f"{value / 1e6:,.0f} MB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def print_table(*rows):
    for row in rows[0], ["---"] * len(rows[0]), *rows[1:]:
        print("| " + " | ".join(row) + " |")
    print()


def report(results):
    """Returns whether every goal was met."""
    rows = [
        [
            WORKLOADS[name].title,
            *(show(tools[t]["median"]) if t in tools else "" for t in POOL_TOOLS),
        ]
        for name, tools in results.items()
    ]
    print_table(["Median time", *POOL_TOOLS], *rows)
    rows = []
    for name, tool, measure, peer, most in GOALS:
        tools = results.get(name, {})
        if measure in tools.get(peer, ()) and tool in tools:
            title = f"{WORKLOADS[name].title}, {'template' if tool == 'mpnb' else tool}, {measure}"
            rows.append((title, peer, tools[tool][measure], tools[peer][measure], most, measure))
    return report_ratios(rows)


def report_ratios(rows):
    """Each is a title, a peer, mpnb's figure, the peer's, and the most that their ratio may be."""
    table = [
        [
            title,
            peer,
            f"{show(ours, *measure)} / {show(theirs, *measure)}",
            f"{ours / theirs:.3f}",
            f"{most:.3g}" if most else "",
            "NO" if most and ours / theirs > most else "yes",
        ]
        for title, peer, ours, theirs, most, *measure in rows
    ]
    print_table(["Workload", "Peer", "mpnb / peer", "Ratio", "Goal", "Met"], *table)
    return all(row[-1] == "yes" for row in table)


def report_scaling(times):
    rows = [
        [case.title, f"{case.size:,}", show(small), show(large), f"{large / small:.1f}"]
        for case, (small, large) in times.items()
    ]
    print_table(["Work", "Size", "Time", "At ten times the size", "Ratio"], *rows)
    return all(large / small <= scaling.MOST for small, large in times.values())


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.3 * sum(map(len, results.values())) + 1.5), layout="constrained")
    heights = [len(tools) for tools in results.values()]
    panels = figure.subplots(len(results), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for panel, (name, tools) in zip(panels, results.items(), strict=True):
        times = [figures["median"] for figures in tools.values()]
        bars = panel.barh(
            list(tools), times, color=["#e8710a" if t in OURS else "#9aa0a6" for t in tools]
        )
        panel.bar_label(bars, map(show, times), padding=3, fontsize=8)
        panel.set_title(WORKLOADS[name].title, loc="left", fontsize=10)
        panel.set(xscale="log", xlim=(0.005, 40))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Median seconds, on a log scale. Shorter is better.")
    figure.savefig(path, dpi=100)


def main():
    everything = [
        *everyday.NOTEBOOKS,
        *WORKLOADS,
        "cluster",
        "data",
        "idle",
        "long-runs",
        "overhead",
        "scaling",
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*everything, "everyday"], default=everything)
    parser.add_argument("--tools", nargs="+", choices=POOL_TOOLS, default=POOL_TOOLS)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--plot", help="where to save a PNG of the times")
    arguments = parser.parse_args()
    compileall.compile_dir(mpnb.__path__[0], quiet=1)  # As installing it does.
    results = {}
    for name in filter(arguments.only.__contains__, WORKLOADS):
        tools = [t for t in WORKLOADS[name].tools if t in arguments.tools and is_available(t)]
        print(f"{name}: {', '.join(tools)}", file=sys.stderr)
        if name in joblib_calls.WORKLOADS:
            results[name] = measure_in_turns(name, tools, arguments.repeats)
        elif WORKLOADS[name].is_run_all:
            results[name] = measure_run_all(name, tools, arguments.repeats)
        else:
            results[name] = {tool: measure(name, tool, arguments.repeats) for tool in tools}
    met = not results or report(results)
    if arguments.plot:
        plot(results, arguments.plot)
    is_all = "everyday" in arguments.only
    if names := [name for name in everyday.NOTEBOOKS if is_all or name in arguments.only]:
        met &= report_ratios(everyday.measure(names))
    if "cluster" in arguments.only:
        met &= report_ratios(clusters.measure())
    if "data" in arguments.only:
        met &= report_ratios(data.measure())
    if "idle" in arguments.only:
        met &= report_ratios(idle.measure())
    if "long-runs" in arguments.only:
        met &= report_ratios(long_runs.measure())
    if "overhead" in arguments.only:
        print_table(
            ["Cost", "Time"], *([label, show(value)] for label, value in overhead.measure().items())
        )
    if "scaling" in arguments.only:
        met &= report_scaling(scaling.measure())
    return int(not met)


sys.exit(main())
