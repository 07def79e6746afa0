"""What `mpnb check` says about code. A line of `---` ends a cell, and `# <- CODE` marks a fault."""

import importlib
import re
import sys
import textwrap
from pathlib import Path

import pytest

from mpnb.cli.check import platforms
from mpnb.cli.check.analysis import analyse
from mpnb.cli.check.command import check
from mpnb.cli.check.findings import Report
from mpnb.cli.reading import Cell

ROOT = Path(__file__).parents[2]
WINDOWS, MACOS, LINUX = EVERYWHERE = "Windows", "macOS", "Linux with Python 3.14"
LOAD = "%load_ext mpnb"
SETUP = """
import concurrent.futures as cf, functools, hashlib, math, os, platform, signal, sqlite3, sys
import multiprocessing as mp
from torch.utils.data import DataLoader, Dataset, random_split

def square(x):
    return x * x

class Rows(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return index
"""


def report_on(*sources):
    report = Report("notebook.ipynb")
    analyse([Cell(number, source) for number, source in enumerate(sources, 1)], report)
    return report


def cells_of(text):
    return [SETUP, *textwrap.dedent(text).strip("\n").split("\n---\n")]


def cases(text):
    """Each case starts with `== its name`."""
    named = (case.partition("\n") for case in textwrap.dedent(text).split("\n== ")[1:])
    return [pytest.param(code, id=name) for name, _, code in named]


BROKEN = cases("""
    == function to a pool
    with mp.Pool() as pool:
        pool.map(square, range(3))  # <- needs_mpnb
    == lambda to an executor
    cf.ProcessPoolExecutor().submit(lambda: 1)  # <- needs_mpnb
    == partial of a decorated function
    @functools.cache
    def power(x, n): ...
    mp.Pool().map(functools.partial(power, n=2), [1])  # <- needs_mpnb
    == instance to a library's function
    mp.Pool().map(len, [Rows() for _ in range(2)])  # <- needs_mpnb
    == initializer
    mp.Pool(2, square, (1,))  # <- needs_mpnb
    == pool behind a helper
    def parallel(function, items):
        with mp.Pool() as pool:
            return pool.map(function, items)  # <- needs_mpnb
    ---
    parallel(square, [1])
    == pool in an attribute
    class Runner:
        def __init__(self):
            self.pool = mp.Pool()
        def go(self):
            self.pool.map(square, [1])  # <- needs_mpnb
    Runner().go()
    == method of the object that holds the pool
    %load_ext mpnb
    class Runner:
        def go(self):
            self.pool = mp.Pool()
            self.pool.map(self.step, [1])  # <- cannot_cross
        def step(self, x): ...
    Runner().go()
    == star import
    from multiprocessing import *
    Pool().imap_unordered(square, [1])  # <- needs_mpnb
    == processes in a list
    jobs = []
    for n in range(4):
        jobs.append(mp.Process(target=square, args=(n,)))  # <- needs_mpnb
    for job in jobs:
        job.start()
    == process subclass
    class Job(mp.Process):
        def run(self): ...
    Job().start()  # <- needs_mpnb
    == await
    import asyncio
    executor = cf.ProcessPoolExecutor()
    await asyncio.get_running_loop().run_in_executor(executor, square, 2)  # <- needs_mpnb
    == loaded too late
    mp.Pool().map(square, [1])  # <- needs_mpnb
    ---
    %load_ext mpnb
    == pool older than the load
    pool = mp.Pool()
    %load_ext mpnb
    pool.map(square, [1])  # <- needs_mpnb
    == unloaded
    %load_ext mpnb
    %unload_ext mpnb
    mp.Pool().map(square, [1])  # <- needs_mpnb
    == load in a comment or a string
    # %load_ext mpnb
    print('''
    %load_ext mpnb
    ''')
    mp.Pool().map(square, [1])  # <- needs_mpnb
    == magic before the load
    %%spawn_safe  # <- needs_mpnb
    x = 1
    == long runs before the load
    %%checkpoint sweep.mpnb  # <- needs_mpnb
    %%background  # <- needs_mpnb
    mp.Pool().map(square, [1])
    == in a background cell
    %load_ext mpnb
    log = open("log.txt", "w")
    ---
    %%background
    %%checkpoint sweep.mpnb
    os.fork()  # <- missing_name
    log.write("begun")  # <- cannot_cross
    digest = hashlib.md5()
    mp.Pool().map(lambda _: digest, [1])  # <- cannot_cross
    == a broad handler does not mend it
    try:
        cf.ProcessPoolExecutor().submit(square, 1).result()  # <- needs_mpnb
    except Exception as error:
        print(error)
    == lines after magics keep their numbers
    !pip install \\
        numpy
    files = !ls
    square?
    %time mp.Pool().map(square, [1])  # <- needs_mpnb
    ---
    %%time

    %env A=1
    mp.Pool().map(square, [1])  # <- needs_mpnb
    ---


    !ls
    mp.Pool().map(square, [1])  # <- needs_mpnb
    == cython
    %%cython
    cpdef long fast(long x):
        return x
    ---
    mp.Pool().map(fast, [1])  # <- needs_mpnb
    == loader with a setting
    from dataclasses import dataclass
    @dataclass
    class Config:
        workers: int = os.cpu_count() // 2
    train, _ = random_split(Rows(), [2, 2])
    loaders = {"train": DataLoader(train, num_workers=Config().workers)}  # <- needs_mpnb
    def epoch(phase):
        for step, batch in enumerate(loaders[phase]): ...
    epoch("train")
    == loader options in a dict
    options = dict(num_workers=2, collate_fn=lambda batch: batch)
    next(iter(DataLoader([1], **options)))  # <- needs_mpnb
    == lambda among transforms
    from torchvision import datasets, transforms
    steps = transforms.Compose([transforms.Lambda(lambda x: x)])
    list(DataLoader(datasets.MNIST(".", transform=steps), num_workers=1))  # <- needs_mpnb
    == lightning data module
    import lightning as L
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.rows = Rows()
        def train_dataloader(self):
            return DataLoader(self.rows, num_workers=2)  # <- needs_mpnb
    L.Trainer().fit(model, datamodule=Data())
    == torch spawn
    import torch
    torch.multiprocessing.spawn(square, nprocs=2)  # <- needs_mpnb
    == joblib's multiprocessing backend
    from joblib import Parallel, delayed
    Parallel(2, backend="multiprocessing")(delayed(square)(x) for x in [1])  # <- needs_mpnb
    == datasets loses a global
    from datasets import load_dataset
    LIMIT = 3
    load_dataset("x")["train"].map(lambda row: row[:LIMIT], num_proc=2)  # <- needs_mpnb
    == multiprocess loses an import
    import multiprocess
    multiprocess.Pool().map(lambda x: math.sqrt(x), [1])  # <- needs_mpnb
    == transformers
    from transformers import Trainer, TrainingArguments
    settings = TrainingArguments("out", dataloader_num_workers=2)
    Trainer(model, settings, train_dataset=Rows()).train()  # <- needs_mpnb
    == gymnasium loses a registration
    import gymnasium as gym
    gym.register("Maze-v0", entry_point=Rows)
    gym.vector.AsyncVectorEnv([lambda: gym.make("Maze-v0")] * 2)  # <- needs_mpnb
    == forced fork
    mp.set_start_method("fork")  # <- needs_fork
    mp.Pool().map(square, [1])
    == forced fork with the wrong handler
    %load_ext mpnb
    try:
        mp.set_start_method("fork")  # <- needs_fork
    except RuntimeError:
        pass
    %mpnb method forkserver  # <- needs_fork
    mp.get_context(method="fork")  # <- needs_fork
    DataLoader(Rows(), num_workers=2, multiprocessing_context="fork")  # <- needs_fork
    == launchers that fork
    import accelerate, pytorch_lightning as pl
    accelerate.notebook_launcher(square, (1,), num_processes=2)  # <- needs_fork
    pl.Trainer(strategy="ddp_notebook")  # <- needs_fork
    == what a platform lacks
    import fcntl  # <- missing_module
    import winreg  # <- missing_module
    from imp import reload  # <- missing_module
    from signal import SIGKILL  # <- missing_name
    os.fork()  # <- missing_name
    mp.Queue().qsize()  # <- unsupported
    import subprocess, torch.distributed as dist
    subprocess.run("ls", preexec_fn=print)  # <- unsupported
    dist.init_process_group(backend="nccl")  # <- unsupported
    == alarm in a context manager
    from contextlib import contextmanager
    @contextmanager
    def limit(seconds):
        signal.alarm(seconds)  # <- missing_name
        yield
    with limit(3): ...
    == guard that lets macOS through
    if os.name == "posix":
        os.sched_getaffinity(0)  # <- missing_name
    == globals that cannot cross
    %load_ext mpnb
    log = open("log.txt", "a")
    ids = (n for n in range(9))
    journal = open('journal.txt', 'a', buffering=1)
    database = sqlite3.connect(":memory:")
    digest = hashlib.sha256()
    def helper():
        digest.update(b"")  # <- cannot_cross
    def task(x):
        log.write("x")  # <- cannot_cross
        next(ids)
        journal.write('x')
        database.execute("select 1")  # <- cannot_cross
        helper()
    mp.Pool().map(task, [1])
    == argument that cannot cross
    %load_ext mpnb
    def numbers():
        yield 1
    mp.Process(target=list, args=(numbers(),)).start()
    mp.Pool().apply(list, (numbers(),))  # <- cannot_cross
    == dataset that cannot cross
    %load_ext mpnb
    class Stored(Rows):
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
    list(DataLoader(Stored(), num_workers=2))  # <- cannot_cross
    == spawn_safe never reopens a writable file
    %load_ext mpnb
    ---
    %%spawn_safe
    log = open("log.txt", "w")
    ---
    mp.Pool().map(lambda line: log.write(line), ["a"])  # <- cannot_cross
""")

FINE = cases("""
    == library functions
    mp.Pool().map(math.sqrt, (square(x) for x in range(3)))
    mp.Pool().map(len, map(lambda x: [x], range(3)))
    mp.Pool().apply_async(abs, (1,), callback=square)
    == name taken over by an import
    from helpers import square
    mp.Pool().map(square, [1])
    == parameter that hides a function
    def parallel(square):
        return mp.Pool().map(square, [1])
    parallel(math.sqrt)
    == threads
    from multiprocessing.dummy import Pool, Queue
    from multiprocessing.pool import ThreadPool
    for pool in Pool(), ThreadPool(), cf.ThreadPoolExecutor():
        pool.map(square, [1])
    Queue().qsize(), mp.Manager().Queue().qsize()
    == name used for processes and then for threads
    with cf.ProcessPoolExecutor() as executor:
        executor.map(abs, [1])
    with cf.ThreadPoolExecutor() as executor:
        executor.map(square, [1])
    == engines that ship code themselves
    import joblib, loky, numba, ray
    from dask.distributed import Client
    joblib.Parallel(n_jobs=2)(joblib.delayed(square)(x) for x in [1])
    loky.get_reusable_executor().map(square, [1])
    Client().map(square, [1])
    ray.remote(square).remote(1)
    @numba.njit
    def fast(x): ...
    mp.Pool().map(fast, [1])
    == dill and a function with no globals
    import multiprocess
    multiprocess.Pool().map(square, [1])
    table.map(square, num_proc=2)
    table.map(lambda x: math.sqrt(x), num_proc=1)
    == never run
    def unused():
        os.fork()
        mp.Pool().map(square, [1])
    mp.Process(target=square)
    loader = DataLoader(Rows(), num_workers=2)
    print(len(loader), loader, loader.dataset[0])
    if False:
        list(loader)
    == loader with no workers
    WORKERS = 0
    list(DataLoader(Rows()))
    list(DataLoader(Rows(), num_workers=WORKERS, multiprocessing_context="fork"))
    list(DataLoader(Rows(), num_workers=settings.workers))
    == workers only under fork
    workers = 4 if mp.get_start_method() == "fork" else 0
    list(DataLoader(Rows(), num_workers=workers))
    == fork where there is one
    if "fork" in mp.get_all_start_methods():
        mp.get_context("fork").Pool().map(square, [1])
    == fork or threads
    try:
        pool = mp.get_context("fork").Pool()
    except ValueError:
        pool = cf.ThreadPoolExecutor()
    pool.map(square, [1])
    == guards
    ON_WINDOWS = platform.system().lower().startswith("win")
    if not ON_WINDOWS:
        import resource
    if hasattr(os, "sched_getaffinity"):
        os.sched_getaffinity(0)
    stop = getattr(signal, "SIGKILL", signal.SIGTERM)
    sys.platform in ("linux", "darwin") and os.getuid()
    if sys.version_info < (3, 12):
        import imp
    if sys.platform[:3] == "win":
        import winreg
    match sys.platform:
        case "linux":
            os.fork()
    def arm():
        if os.name == "nt":
            return
        signal.alarm(1)
    arm()
    == guards that cannot be worked out
    if "google.colab" in sys.modules or os.environ.get("CI"):
        os.fork()
    if platform.uname().system == "Linux":
        import fcntl
    try:
        import google.colab
        hosted = True
    except ImportError:
        hosted = False
    list(DataLoader(Rows(), num_workers=2 if hosted else 0))
    == handlers
    import contextlib
    try:
        import fcntl
    except ImportError:
        fcntl = None
    if fcntl is not None:
        os.getuid()
    try:
        cores = len(os.sched_getaffinity(0))
    except (AttributeError, OSError):
        cores = os.cpu_count()
    with contextlib.suppress(AttributeError):
        os.nice(1)
    == failure shown on purpose
    try:
        cf.ProcessPoolExecutor().submit(square, 1).result()
    except cf.process.BrokenProcessPool:
        print("as expected")
    mp.Pool().map(square, [1])  # mpnb: ignore
    == cells that are not the notebook's Python
    %%writefile script.py
    import os
    os.fork()
    ---
    %%bash
    echo "it's not Python
    ---
    pip install numpy
    == load by a call
    get_ipython().run_line_magic("load_ext", "mpnb")
    mp.Pool().map(square, [1])
    == load without a percent sign
    load_ext mpnb
    ---
    mp.Pool().map(square, [1])
    == load in a try
    try:
        %load_ext mpnb
    except ImportError:
        !pip install mpnb
    mp.Pool().map(square, [1])
    == handles that each worker makes
    %load_ext mpnb
    log = open("kernel.txt", "w")
    def start():
        global log
        log = open(f"{os.getpid()}.txt", "w")
    def task(x):
        digest = hashlib.md5()
        log.write(digest.hexdigest())
    mp.Pool(initializer=start).map(task, [1])
    class Lazy(Rows):
        db = None
        def __getitem__(self, index):
            self.db = self.db or sqlite3.connect(":memory:")
    lazy = Lazy()
    for epoch in range(2):
        list(DataLoader(lazy, num_workers=2))
    == handles that mpnb reopens
    %load_ext mpnb
    words, database = open("words.txt", "rb"), sqlite3.connect("words.db")
    mp.Pool().map(lambda _: (words.read(), database.execute("")), [1])
    == handle left out by the class
    %load_ext mpnb
    class Logged(Rows):
        def __init__(self):
            self.log = open("log.txt", "w")
        def __getstate__(self):
            return {}
    list(DataLoader(Logged(), num_workers=2))
    == handle in a setup cell
    %load_ext mpnb
    ---
    %%spawn_safe --setup
    log = open(f"{os.getpid()}.txt", "w")
    ---
    mp.Pool().map(lambda line: log.write(line), ["a"])
    == single process
    %load_ext mpnb
    import mpnb
    log = open("log.txt", "w")
    with mpnb.single_process():
        mp.Pool().map(lambda line: log.write(line), ["a"])
    ---
    %%single_process
    mp.Pool().map(lambda line: log.write(line), ["a"])
    == what stays in a background cell
    %load_ext mpnb
    log = open("log.txt", "w")
    ---
    %%background
    with open("own.txt", "w") as log, mp.Pool() as pool:
        log.write(str(pool.map(square, [1])))
    ---
    %mpnb wait
    mp.Pool().map(lambda _: (log, pool), [1])
    == code that would never end or fit
    def spin(n):
        return spin(n + 1) + spin(n + 2)
    loop = []
    loop.append(loop)
    while True:
        mp.Pool().map(len, [loop, spin(0), 9**9**9, "a" * 10**12, range(10**15)])
""")


@pytest.mark.parametrize("text", BROKEN)
def test_each_fault_is_found_at_its_line(text):
    cells = cells_of(text)
    marked = [
        (cell, line, match[1])
        for cell, source in enumerate(cells, 1)
        for line, code in enumerate(source.split("\n"), 1)
        if (match := re.search(r"# <- (\w+)", code))
    ]
    findings = report_on(*cells).findings
    assert [(each.cell, each.line, each.code) for each in findings] == marked != []


@pytest.mark.parametrize("text", FINE)
def test_code_that_is_fine_gets_no_word(text):
    report = report_on(*cells_of(text))
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.parametrize(
    ("code", "broken"),
    [
        ("mp.Pool().map(square, [1])", EVERYWHERE),
        ("os.fork()", (WINDOWS,)),
        ("os.sched_getaffinity(0)", (WINDOWS, MACOS)),
        ("import imp", (LINUX,)),
        ("list(DataLoader(Rows(), num_workers=0 if os.name == 'nt' else 2))", (MACOS, LINUX)),
    ],
)
def test_a_finding_names_the_platforms_that_break(code, broken):
    assert [each.platforms for each in report_on(SETUP, code).findings] == [broken]


def test_what_this_platform_is_said_to_lack_it_lacks():
    by_name = {"win32": platforms.WINDOWS, "darwin": platforms.MACOS}
    here = by_name.get(sys.platform, platforms.LINUX_3_14)
    for dotted in here.missing_names:
        module, name = dotted.split(".")
        assert not hasattr(importlib.import_module(module), name), dotted
    if here is not platforms.LINUX_3_14 or sys.version_info >= (3, 14):
        for module in here.missing_modules:
            with pytest.raises(ImportError):
                importlib.import_module(module)


def test_messages_name_the_users_own_things():
    [finding] = report_on(SETUP, "list(DataLoader(Rows(), num_workers=1))").findings
    assert "`Rows`" in finding.message and "cell 1, line 9" in finding.message
    assert LOAD in finding.fix

    code = "state = {'sums': [hashlib.md5()]}\nmp.Pool().map(lambda _: state, [1])"
    [finding] = report_on(LOAD, SETUP, code).findings
    assert "`state['sums'][0]`, a hash object made at cell 3, line 1" in finding.message


@pytest.mark.parametrize(
    "source", ["def broken(:", "x = '\0'", "(" * 500, "1" + " + 1" * 5000], ids=len
)
def test_a_cell_that_cannot_be_followed_is_noted_and_the_rest_is_checked(source):
    report = report_on(SETUP, source, "os.fork()")
    assert [finding.cell for finding in report.findings] == [3]
    assert [note[:11] for note in report.notes] == ["cell 2 was "]


@pytest.mark.parametrize(
    "path",
    sorted(ROOT.glob("tests/conformance/parity/*.py"))
    + sorted(ROOT.glob("tests/conformance/beyond/*.py")),
    ids=lambda path: path.stem,
)
def test_conformance_notebooks_need_mpnb_and_nothing_else(path):
    _, *cells = re.split(r"(?m)^# %%(?: .*)?\n", path.read_text(encoding="utf-8"))
    cells = [re.sub(r"(?m)^( *)# (%%?[a-z])", r"\1\2", cell) for cell in cells]
    assert {finding.code for finding in report_on(*cells).findings} == {"needs_mpnb"}
    assert report_on(LOAD, *cells) == Report("notebook.ipynb")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_the_examples_are_fine(path):
    assert check(path) == Report(str(path))
