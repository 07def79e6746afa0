"""Displays, plots, clears, bars and magics from workers."""

import re
import time

import pytest

from tests import front_end
from tests.front_end import run
from tests.kernel import METHODS, PRELUDE, Kernel, wait_until


@pytest.fixture(scope="module", params=[m for m in METHODS if m != "forkserver"])
def notebook(request):
    with Kernel(request.param) as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            def in_worker(function, *arguments):
                with mp.Pool(1) as pool:
                    return pool.apply(function, arguments)
        """)
        kernel.method = request.param
        yield kernel


def test_a_worker_imports_ipython_only_to_display(notebook):
    pytest.importorskip("matplotlib")
    if notebook.method == "fork":
        pytest.skip("a forked worker has the kernel's")
    notebook.run("""
        def save():
            import matplotlib.pyplot as plt
            from tqdm.auto import tqdm
            plt.plot(list(tqdm(range(3))))
            plt.savefig("plot.png")
            before = "IPython" in sys.modules
            display(1)
            return before, "IPython" in sys.modules, "In" in globals(), hasattr(sys, "ps1")
    """)
    assert notebook.value("in_worker(save)") == (False, True, False, False)


def test_displays_come_in_order_with_prints(notebook):
    screen = run(
        notebook,
        """
        from IPython.display import HTML, JSON
        def task():
            print("one")
            handle = display(HTML("<b>old</b>"), display_id=True)
            print("three", file=sys.stderr)
            display({"four": 4})
            print("five")
            handle.update(HTML("<b>two</b>"))
            cells.update("zero")
        cells = display("none yet", display_id=True)
        in_worker(task)
        print("six")
        """,
    )
    assert screen.lines == ["'zero'", "one", "<b>two</b>", "three", "{'four': 4}", "five", "six"]


def test_a_display_goes_to_the_cell_that_gave_the_work(notebook):
    first = run(
        notebook,
        """
        def late():
            until(Path("go").exists)
            display("late")
        pool = mp.Pool(1)
        result = pool.apply_async(late)
        """,
    )
    second = run(notebook, "Path('go').touch(); result.get(); pool.terminate(); os.remove('go')")
    assert (first.lines, second.lines) == (["'late'"], [""])


def test_capture_takes_displays_and_a_workers_worker_displays_too(notebook):
    screen = run(
        notebook,
        """
        %%capture captured
        def outer():
            with mp.Pool(1) as inner:
                inner.apply(lambda: display("deep"))
        with Executor(1) as executor:
            executor.submit(outer).result()
        """,
    )
    assert not screen.outputs
    assert notebook.value("[o.data for o in captured.outputs]") == [{"text/plain": "'deep'"}]


def test_plots_show_in_the_kernels_format(notebook):
    pytest.importorskip("matplotlib")
    code = """
        import matplotlib.pyplot as plt
        def draw():
            for n in 2, 3:
                plt.plot(range(n))
                plt.show()
            return plt.get_fignums()
        assert in_worker(draw) == []
    """
    notebook.run("%config InlineBackend.figure_format = 'svg'")
    assert run(notebook, code).lines == ["image/svg+xml"] * 2
    notebook.wait_until_warm()  # The next worker has matplotlib before it has a notebook.
    assert run(notebook, code).lines == ["image/svg+xml"] * 2
    notebook.run("""
        plt.close(plt.figure())
        __import__("matplotlib_inline").backend_inline.set_matplotlib_formats("retina")
    """)
    assert run(notebook, code).lines == ["image/png"] * 2


def test_a_clear_takes_only_that_workers_output(notebook):
    screen = run(
        notebook,
        """
        from IPython.display import clear_output
        turn = mp.Barrier(2)
        def redraws():
            print("old text"); display("old display")
            turn.wait(); turn.wait()
            for step in range(3):
                clear_output(wait=True)
                print("step", step); display(step)
        def keeps():
            turn.wait()
            print("kept text"); display("stale", display_id="kept").update("kept display")
            turn.wait()
        with mp.Pool(2) as pool:
            pool.map(lambda task: task(), [redraws, keeps], 1)
        print("after")
        """,
    )
    assert screen.lines == ["step 2", "2", "kept text", "'kept display'", "after"]


def test_floods_are_bounded(notebook):
    screen = run(notebook, "in_worker(lambda: [display(n) for n in range(2500)] and None)")
    cut = re.search(r"displayed too much to show; cut ([\d,]+)", screen.output)[1]
    assert screen.count("display_data") == 2500 - int(cut.replace(",", "")) < 2000
    screen = run(
        notebook,
        """
        from IPython.display import clear_output
        def animate():
            for n in range(2500):
                clear_output(wait=True)
                display(n, display_id=True).update(-n)
        in_worker(animate)
        """,
    )
    assert screen.lines == ["-2499"]
    assert updates_at_the_end(screen) < 500


def updates_at_the_end(screen):
    """Count the updates after the last display. Jupyter drops messages that come in thousands."""
    kinds = [kind for kind, _ in reversed(screen.messages)]
    return kinds[: kinds.index("display_data")].count("update_display_data")


def test_updates_to_displays_that_were_cut_make_no_flood(notebook):
    began = time.monotonic()
    screen = run(
        notebook,
        """
        def show_and_update():
            for n, handle in enumerate([display(n, display_id=True) for n in range(3500)]):
                handle.update(f"new {n}")
        in_worker(show_and_update)
        """,
    )
    shown = [line for line in screen.lines if "too much" not in line]
    assert shown and all(line.startswith("'new ") for line in shown)
    at_the_steady_rate = 200 * (time.monotonic() - began)
    assert updates_at_the_end(screen) < len(shown) + 500 + at_the_steady_rate


def test_an_update_reaches_another_cell_though_this_one_is_cleared(notebook):
    notebook.run("from IPython.display import clear_output\nhandle = display(0, display_id=True)")
    code = "in_worker(lambda: [handle.display(1), handle.update(2), clear_output()] and None)"
    updates = [c for kind, c in run(notebook, code).messages if kind == "update_display_data"]
    assert [content["data"]["text/plain"] for content in updates] == ["2"]


@pytest.mark.parametrize(
    ("module", "options"), [("tqdm.notebook", ""), ("tqdm.auto", ""), ("tqdm", "position=n")]
)
def test_each_bar_has_a_line_and_moves(notebook, module, options):
    pytest.importorskip("ipywidgets")
    screen = front_end.start(
        notebook,
        f"""
        from {module} import tqdm
        def count(n):
            for step in tqdm(range(4), desc=f"bar{{n}}", mininterval=0, {options}):
                if step == 2:
                    until(Path("go").exists)
                for _ in tqdm(range(2), desc="inner", leave=False):
                    pass
        with mp.Pool(2) as pool:
            pool.map(count, [0, 1], 1)
        os.remove("go")
        """,
    )

    def bars():
        notebook.read(0.01)
        return sorted(re.sub(r": .*\| (\d/\d).*", r" \1", line) for line in screen.lines)

    wait_until(lambda: bars() == ["bar0 2/4", "bar1 2/4"], 100)
    (notebook.folder / "go").touch()
    assert not notebook.finish(screen).error
    assert bars() == ["bar0 4/4", "bar1 4/4"]
    assert (len(screen.outputs), screen.output) == (4, "")


def test_a_bar_that_is_broken_off_or_delayed_shows_as_in_a_cell(notebook):
    pytest.importorskip("ipywidgets")
    code = """
        from tqdm.notebook import trange
        def task():
            list(trange(2, delay=60, dynamic_ncols=True))
            for n in trange(4):
                if n == 2:
                    break
        in_worker(task)
    """
    [line] = run(notebook, code).lines
    assert line.startswith(" 50%|█████     | 2/4")


def test_a_workers_widget_is_text_that_says_why(notebook):
    pytest.importorskip("ipywidgets")
    screen = run(notebook, "import ipywidgets\nin_worker(lambda: display(ipywidgets.IntSlider(3)))")
    assert screen.lines[0] == "IntSlider(value=3)"
    assert "only the kernel can talk to it" in screen.lines[1]
    assert not screen.count("comm_open")


def test_a_forked_worker_still_moves_the_cells_widget(notebook):
    pytest.importorskip("ipywidgets")
    if notebook.method != "fork":
        pytest.skip("only a fork has the widget")
    screen = run(
        notebook,
        """
        import ipywidgets
        slider = ipywidgets.IntSlider()
        def move():
            slider.value = 7
            display("moved")
            assert isinstance(error_of(input), EOFError | NotImplementedError)
        in_worker(move)
        """,
    )
    updates = [content["data"]["state"] for kind, content in screen.messages if kind == "comm_msg"]
    assert {"value": 7} in updates


def test_magics_see_locals_and_globals(notebook):
    screen = run(
        notebook,
        """
        pool = mp.Pool(1)
        GREETING, LARGE = "hello", list(range(2_000_000))
        def helper(n):
            return n + len(LARGE)
        def task(n):
            !echo {GREETING} $n
            lines = !echo {len(LARGE)}
            total = %time helper(n)
            timing = %timeit -o -q -n1 -r1 helper(n)
            folder = %pwd
            return lines[0].strip(), total, timing.loops, folder == os.getcwd()
        with pool:
            assert pool.apply(task, [5]) == ("2000000", 2_000_005, 1, True)
        """,
    )
    assert screen.lines[0].strip() == "hello 5"
    assert "Wall time" in screen.output


@pytest.mark.parametrize("magic", ["%history", "%load_ext autoreload", "%mpnb stop", "%nonsense"])
def test_a_magic_of_the_kernels_is_refused_by_name_and_line(notebook, magic):
    cell = notebook.fail(f"def task():\n    pass\n    {magic}\nin_worker(task)")
    assert re.match(rf"RuntimeError: {magic.split()[0]} \(cell \d+, line 3\)", cell.error)


def test_a_reused_worker_does_it_all_again_and_keeps_no_figure():
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    with Kernel() as kernel:
        kernel.run(f'{PRELUDE}\n%config Mpnb.warm_start = "spares"')
        kernel.run("""
            import multiprocessing, matplotlib.pyplot as plt
            from tqdm.auto import trange
            def task(n):
                plt.plot([n]); plt.show(); plt.figure()
                list(trange(2, leave=False))
                lines = !echo {n}{WORD}
                display(lines[0].strip())
                breakpoint()
                return os.getpid()
            pids = []
        """)
        for n in range(4):
            kernel.wait_until_warm()
            code = f"WORD = 'x{n}'\nwith mp.Pool(1) as pool: pids.append(pool.apply(task, [{n}]))"
            screen = run(kernel, code, "c")
            assert screen.lines[:2] == ["image/png", f"'{n}x{n}'"]
        print(kernel.value("pids"), kernel.value("mpnb.status()['helpers']"))


@pytest.mark.parametrize("run", ["pool.apply(draw)", "Parallel(2)([delayed(draw)()] * 2)[0]"])
def test_a_figure_that_a_task_left_open_is_not_drawn_on_by_a_later_cell(kernel, run):
    pytest.importorskip("matplotlib"), pytest.importorskip("joblib")
    kernel.run("""
        import matplotlib.pyplot as plt
        from joblib import Parallel, delayed
        def draw():
            plt.plot([1, 2])
            return len(plt.gca().lines)
        pool = mp.Pool(1)
    """)
    assert [kernel.value(run) for _ in range(3)] == [1, 1, 1]


def test_a_figures_own_show_displays_it(any_kernel):
    pytest.importorskip("matplotlib")
    any_kernel.run("import matplotlib.pyplot as plt")
    cell = any_kernel.run("mp.Pool(1).apply(lambda: plt.subplots()[0].show())")
    assert ["image/png" in data for data in cell.displays] == [True]


@pytest.mark.parametrize("module", ["tqdm", "tqdm.notebook"])
def test_a_task_moves_a_bar_that_a_cell_made(kernel, module):
    kernel.run(f"""
        from {module} import tqdm
        bar = tqdm(total=12)
        def step(given):
            (given or bar).update(2)
            bar.set_description("moved")
        with mp.Pool(2) as pool:
            pool.map(step, [None, bar] * 3)
    """)
    assert kernel.value("bar.n, bar.desc") == (12, "moved: ")


def test_another_widget_is_refused_with_advice_that_works(kernel):
    kernel.run("import ipywidgets\nslider = ipywidgets.IntSlider()")
    error = kernel.fail("mp.Pool(1).apply(lambda: slider.value)").error
    assert "slider (" in error and "only the kernel can talk to a widget" in error
    assert "%%spawn_safe" not in error


def test_a_workers_clear_leaves_the_dashboard_and_the_cells_bar(kernel):
    screen = front_end.run(
        kernel,
        """
        from IPython.display import clear_output
        from tqdm.notebook import tqdm
        %mpnb
        bar = tqdm(total=1)
        mp.Pool(1).apply(lambda: (print("gone"), clear_output(), print("kept")));
        """,
    )
    assert screen.lines == ["application/vnd.jupyter.widget-view+json"] * 2 + ["kept"]
