"""Writes modules whose imports have effects, and notebooks that work with them without mpnb.

A case is one or two effects, a place for the module, a use and an engine. Cases come in batches
that share a kernel, and follow from the seed and the batch's number.
"""

import random
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

BATCH_SIZE = 25


class Effect(NamedTuple):
    """`HERE` is the case's folder. `work` is an expression that is the same in any right run."""

    at_import: str
    work: str


EFFECTS = {
    "log that is emptied": Effect(
        "out = open(f'{HERE}/emptied.txt', 'w', buffering=1)", "out.write('line\\n')"
    ),
    "file that is never flushed": Effect(
        "sink = open(f'{HERE}/buffered.txt', 'a')", "sink.write('row\\n')"
    ),
    "line for each import": Effect(
        "with open(f'{HERE}/imports.txt', 'a') as count:\n    count.write('imported\\n')", "1"
    ),
    "removed folder": Effect(
        "shutil.rmtree(f'{HERE}/cache', ignore_errors=True)\nos.mkdir(f'{HERE}/cache')",
        "open(f'{HERE}/cache/{len(os.listdir(HERE + \"/cache\"))}', 'w').close()",
    ),
    "scratch folder": Effect(
        "FOLDER = tempfile.mkdtemp(prefix='scratch-', dir=HERE)\n"
        "atexit.register(lambda: shutil.rmtree(FOLDER))",
        "os.path.isdir(FOLDER)",
    ),
    "exit handler": Effect(
        "open(f'{HERE}/exits.txt', 'a').close()\n"
        "atexit.register(lambda: open(f'{HERE}/exits.txt', 'a', buffering=1).write('exit\\n'))",
        "1",
    ),
    "folder made on first use": Effect(
        "_folder = None\natexit.register(lambda: _folder and shutil.rmtree(_folder))\n"
        "def folder():\n    global _folder\n"
        "    _folder = _folder or tempfile.mkdtemp(prefix='lazy-', dir=HERE)\n    return _folder",
        "os.path.isdir(folder())",
    ),
    "rows written at exit": Effect(
        "UNWRITTEN = []\ndef record(row):\n    UNWRITTEN.append(row)\n"
        "@atexit.register\ndef write_rows():\n    for row in UNWRITTEN:\n"
        "        open(f'{HERE}/rows.txt', 'a', buffering=1).write(row)",
        "record('row\\n')",
    ),
    "descriptor opened on first use": Effect(
        "OPENED = None\ndef first_bytes():\n    global OPENED\n    if OPENED is None:\n"
        "        OPENED = os.open(__file__, os.O_RDONLY)\n    return os.pread(OPENED, 6, 0)",
        "first_bytes()",
    ),
    "log handler": Effect(
        "log = logging.getLogger(__name__)\nlog.propagate = False\n"
        "log.addHandler(logging.FileHandler(f'{HERE}/handler.log'))",
        "log.warning('step')",
    ),
    "queue listener": Effect(
        "records, queued = queue.Queue(), logging.getLogger(__name__ + '_queued')\n"
        "queued.propagate = False\nqueued.addHandler(logging.handlers.QueueHandler(records))\n"
        "listener = logging.FileHandler(f'{HERE}/queued.log')\n"
        "logging.handlers.QueueListener(records, listener).start()",
        "(queued.warning('item'), os.getpid() == IMPORTER and records.join())[0]",
    ),
    "serving thread": Effect(
        "asked, told = queue.Queue(), queue.Queue()\n"
        "def serve():\n    while True:\n        told.put(asked.get() ** 2)\n"
        "server = threading.Thread(target=serve, daemon=True)\nserver.start()",
        "server.is_alive() and (asked.put(3), told.get(timeout=60))[1]",
    ),
    "thread started on first use": Effect(
        "jobs, done, _started = queue.Queue(), queue.Queue(), 0\n"
        "def submit(n):\n    global _started\n    if _started != os.getpid():\n"
        "        _started = os.getpid()\n"
        "        threading.Thread(target=lambda: done.put(jobs.get() + 1), daemon=True).start()\n"
        "        jobs.put(n)\n        return done.get(timeout=60)\n    return n + 1",
        "submit(4)",
    ),
    "C pointer": Effect(
        "libc = ctypes.CDLL(None)\nlibc.strdup.restype = ctypes.c_void_p\n"
        "libc.strlen.argtypes = [ctypes.c_void_p]\n_pointer = libc.strdup(b'model')",
        "libc.strlen(_pointer)",
    ),
    "descriptor": Effect(
        "_descriptor = os.open(__file__, os.O_RDONLY)", "os.pread(_descriptor, 6, 0).decode()"
    ),
    "database filled on first use": Effect(
        "db, _filled = sqlite3.connect(':memory:'), False\ndb.execute('create table t (x)')\n"
        "def rows():\n    global _filled\n    if not _filled:\n"
        "        db.execute('insert into t values (1)')\n        _filled = True\n"
        "    return db.execute('select count(*) from t').fetchone()[0]",
        "rows()",
    ),
    "loader that runs once": Effect(
        "ROWS = []\n@functools.cache\ndef load():\n    ROWS.extend([1, 2])",
        "(load(), sum(ROWS))[1]",
    ),
    "unseeded generator": Effect(
        "rng = random.Random()\nFIRST = random.Random(0).random()", "rng.random() != FIRST"
    ),
    "table of hashes": Effect("_SEEN = {hash('a cat')}", "hash('a cat') in _SEEN"),
    "file named after the pid": Effect(
        "NAME = f'{HERE}/part-{os.getpid()}'\nopen(NAME, 'a').close()",
        "NAME.endswith(f'-{os.getpid()}')",
    ),
}

HEADER = """
import atexit, ctypes, functools, logging, logging.handlers, os, queue, random, shutil, sqlite3
import tempfile, threading
HERE, IMPORTER = os.path.abspath({folder!r}), os.getpid()
"""

PRELUDE = """
import importlib, multiprocessing as mp, os, re, sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

def with_pool(method, function):
    pool = mp.get_context(method).Pool(1)
    try:
        return pool.apply(function, [-1])
    finally:
        pool.close(), pool.join()

def with_executor(method, function):
    with ProcessPoolExecutor(1, mp.get_context(method)) as executor:
        return executor.submit(function, -1).result()

def with_joblib(_, function):
    try:
        return Parallel(n_jobs=2)([delayed(function)(-1)])[0]
    finally:
        get_reusable_executor().shutdown(wait=True)

def files_in(folder):
    lines = lambda path: sorted(path.read_text().split("\\n")) if path.is_file() else []
    return sorted((re.sub(r"-\\w+", "-*", str(p)), lines(p)) for p in Path(folder).rglob("*"))
"""

ENGINES = {
    "spawned pool": "with_pool('spawn', {})",
    "spawned executor": "with_executor('spawn', {})",
    "forked pool": "with_pool('fork', {})",
    "forked executor": "with_executor('fork', {})",
    "loky": "with_joblib(None, {})",
}
# What the task is, and whether the notebook has run the module's work itself.
USES = {
    "unused": ("abs", False),
    "unused, after the notebook": ("abs", True),
    "used": ("{module}.work", False),
    "used, after the notebook": ("{module}.work", True),
    "through another module": ("caller_{n}.work", True),
    "imported inside the task": ("lazy_{n}.work", True),
}
PLACES = {
    "own module": ("effects_{n}", "effects_{n}.py"),
    "own package": ("kit_{n}.effects", "kit_{n}/effects.py"),
    "installed": ("library_{n}", "../site-packages/library_{n}.py"),
}


@dataclass(frozen=True)
class Case:
    number: int
    effects: tuple[str, ...]
    place: str
    use: str
    engine: str

    @property
    def module(self):
        return PLACES[self.place][0].format(n=self.number)

    @property
    def folder(self):
        return f"case_{self.number}"

    def source(self):
        effects = [EFFECTS[name] for name in self.effects]
        work = f"def work(_):\n    return repr([{', '.join(effect.work for effect in effects)}])"
        parts = [HEADER.format(folder=self.folder).strip(), *(e.at_import for e in effects), work]
        return "\n".join(parts) + "\n"

    def write_files(self, folder):
        n, module = self.number, self.module
        (folder / self.folder).mkdir()
        path = (folder / PLACES[self.place][1].format(n=n)).resolve()
        path.parent.mkdir(exist_ok=True)
        if self.place == "own package":
            (path.parent / "__init__.py").touch()
        path.write_text(self.source())
        call = f"return {module}.work(n)\n"
        (folder / f"caller_{n}.py").write_text(f"import {module}\ndef work(n):\n    {call}")
        lazily = f"def work(n):\n    __import__({module[::-1]!r}[::-1])\n    import sys\n"
        (folder / f"lazy_{n}.py").write_text(
            f"{lazily}    return sys.modules[{module!r}].work(n)\n"
        )

    def cells(self):
        n, (task, after_the_notebook) = self.number, USES[self.use]
        run = ENGINES[self.engine].format(task.format(module=self.module, n=n))
        return [
            f"import {self.module}, caller_{n}, lazy_{n}",
            *[f"{self.module}.work(0);"] * after_the_notebook,
            f"outcome = {run}, files_in({self.folder!r})",
        ]

    def describe(self):
        cells = [f"# in {self.module}\n{self.source()}", *self.cells()]
        return f"{self}\n" + textwrap.indent("\n# %%\n".join(cells), "    ")


def cases_of(seed, batch):
    rng = random.Random(f"{seed}/{batch}")
    for number in range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE):
        effects = tuple(rng.sample(list(EFFECTS), rng.choice([1, 2])))
        if {"file that is never flushed", "serving thread"} <= set(effects):
            effects = effects[
                :1
            ]  # Without mpnb the thread keeps the file alive, and its text is lost.
        yield Case(number, effects, *(rng.choice(list(table)) for table in (PLACES, USES, ENGINES)))
