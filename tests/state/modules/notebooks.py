"""Writes small notebooks that change a module's state and then ask a worker what it sees.

A case is one row of each table: a kind of state (`kinds.py`), a place, a way, a moment and a
worker. Cases come in batches that share a kernel, and follow from the seed and the batch's number.
"""

import _bisect
import importlib
import importlib.util
import random
import re
import shutil
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from tests.state.modules.kinds import KINDS, NAMES, STANDARD_KINDS

BATCH_SIZE = 25
EXTENSION = getattr(_bisect, "__file__", None)  # None where it is built into the interpreter.
HAS_TORCH = bool(importlib.util.find_spec("torch"))

PRELUDE = """
import contextlib, gc, json, multiprocessing as mp, os, signal, threading
from concurrent.futures import ProcessPoolExecutor

def seen(read):
    try:
        return repr(read())
    except (AttributeError, NameError):
        return "missing"

def in_fork(look):
    # The child has one thread and the kernel's sockets, so it must not print, import or clean up.
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            gc.disable()
            signal.alarm(60)
            os.write(writer, json.dumps(look(0)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer)

def report(fork, workers):
    display({"application/json": {"fork": fork, "workers": list(workers)}}, raw=True)

def put(queue, look):
    queue.put(look(0))

def in_process(look):
    queue = mp.Queue()
    process = mp.Process(target=put, args=(queue, look))
    process.start()
    process.join()
    assert process.exitcode == 0, process.exitcode
    return [queue.get()]

def in_own_pool(look):
    with mp.Pool(1) as inner:
        return inner.map(look, [0])

class Looks:
    def __init__(self, look):
        self.look = look
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return self.look(index)

living = contextlib.ExitStack()
"""


class Place(NamedTuple):
    module: str
    file: str  # Below the kernel's working folder.
    own: bool


PLACES = {
    "own module": Place("own_{n}", "own_{n}.py", own=True),
    "own package": Place("project_{n}.settings", "project_{n}/settings.py", own=True),
    "script": Place("script_{n}", "script_{n}.py", own=True),
    "installed": Place("pure_{n}", "../site-packages/pure_{n}/__init__.py", own=False),
    "native": Place("native_{n}", "../site-packages/native_{n}/__init__.py", own=False),
    "standard library": Place("", "", own=False),
}

# The cells that make a change. `statement` is the change as a cell writes it, `aliased` the same
# through imported names, `inside` as the module writes it, `given` for a module called `module`.
# Half of all cells then run from hexadecimal, so that no cell's text shows what they change.
WAYS = {
    "statement": "{statement}",
    "from import": "{aliased}",
    "own function": "{own_call}",
    "cell's function": "def apply_{n}(module):\n    {given}\napply_{n}({module})",
    "thread": (
        "def work_{n}():\n    {statement}\n"
        "thread = threading.Thread(target=work_{n})\nthread.start()\nthread.join()"
    ),
    "setattr": "setattr({owner}, decoded({key_in_hex!r}), {value})",
    "exec": "exec(decoded({inside_in_hex!r}), {namespace})",
    "mock.patch": "patch_{n} = mock.{patch}\npatch_{n}.start()",
    "other module": "helper_{n}.{call}",
}

# Cells are parted by `|`. `check` asks new workers; `open` makes a pool and `ask` asks that one.
MOMENTS = {
    "before loading": "import change | load | check",
    "imported before loading": "import | load | change | check",
    "with the import": "import change | check",
    "later cell": "import | change | check",
    "with the pool": "import | change check",
    "one cell": "import change check",
    "twice": "import | change | again | check",
    "changed back": "import | change | undo | check",
    "changed back after a pool": "import change | check | undo | check",
    "between pools": "import | check | change | check",
    "between pools in a cell": "import | check change check",
    "living pool": "import | open ask | change | ask",
    "living pool, not yet used": "import | open | change | ask",
    "living pool, changed back": "import change | open ask | undo | ask",
}


class Worker(NamedTuple):
    pool: str
    answers: str


WORKERS = {
    "Pool": Worker("mp.Pool(2)", "pool.map(look_{n}, range(2), 1)"),
    "maxtasksperchild": Worker("mp.Pool(1, maxtasksperchild=1)", "pool.map(look_{n}, range(2), 1)"),
    "executor": Worker("ProcessPoolExecutor(1)", "pool.map(look_{n}, range(2))"),
    "Process": Worker("", "in_process(look_{n})"),
    "nested": Worker("ProcessPoolExecutor(1)", "pool.submit(in_own_pool, look_{n}).result()"),
    "DataLoader": Worker("", "DataLoader(Looks(look_{n}), batch_size=None, num_workers=1)"),
}

ATTRIBUTE = re.compile(r"(M.*?)\.([a-zA-Z]\w*|_[A-Z]+) = (.+)")
KEY = re.compile(r"(M.*?)\[('\w+')\] = (.+)")


def inside(code):
    return code.replace("M.", "")


def with_value(code, value):
    return re.sub(r"\bV\b", str(value), code)


@dataclass(frozen=True)
class Case:
    number: int
    kind: str
    place: str
    way: str
    moment: str
    worker: str

    @property
    def state(self):
        return (STANDARD_KINDS if self.place == "standard library" else KINDS)[self.kind]

    @property
    def module(self):
        return self.state.module or PLACES[self.place].module.format(n=self.number)

    @property
    def steps(self):
        return MOMENTS[self.moment].split()

    @property
    def is_script(self):
        return self.place == "script"

    @property
    def has_living_pool(self):
        return "open" in self.steps

    @property
    def undo(self):
        return self.state.undo or with_value(self.state.change, 0)

    def makes_sense(self):
        state, way = self.state, self.way
        assigns = ATTRIBUTE.fullmatch(state.change)
        return not (
            (way == "from import" and (state.rebinds or self.is_script))
            or (way == "setattr" and not assigns)
            or (way == "mock.patch" and not (assigns or KEY.fullmatch(state.change)))
            or (way == "own function" and state.module)
            # A cell has a script's values, but no module object through which to rebind them.
            or (self.is_script and way in ("cell's function", "other module"))
            or (self.is_script and state.rebinds and way not in ("own function", "exec"))
            # Under fork, too, a pool's replacements come from a thread that is not the cell's.
            or (state.per_thread and (way == "thread" or self.worker == "maxtasksperchild"))
            or ("again" in self.steps and with_value(state.change, 0) == state.change)
            or (self.has_living_pool and not WORKERS[self.worker].pool)
        )

    def aliased(self, code):
        return re.sub(r"\bM\.(\w+)", rf"\1_{self.number}", code)

    def outside(self, code):
        return self.aliased(code) if self.is_script else re.sub(r"\bM\b", self.module, code)

    def as_defined(self, code):
        """%run puts a script's names in the notebook, where each case needs its own."""
        pattern = rf"\b({'|'.join(NAMES)})\b"
        return re.sub(pattern, rf"\1_{self.number}", code) if self.is_script else code

    def write_files(self, folder):
        change, place = with_value(self.state.change, "value"), PLACES[self.place]
        functions = "def change(value):\n    {}\ndef undo():\n    {}\n"
        if self.way == "other module":
            body = functions.format(self.outside(change), self.outside(self.undo))
            (folder / f"helper_{self.number}.py").write_text(f"import {self.module}\n{body}")
        if not place.file:
            return
        path = (folder / place.file.format(n=self.number)).resolve()
        if path.parent != folder.resolve():
            path.parent.mkdir(parents=True)
            (path.parent / "__init__.py").touch()
        parts = [self.state.definition, f"def observe():\n    return {inside(self.state.observe)}"]
        if self.way == "own function":
            bodies = (f"global x; {inside(code)}" for code in (change, self.undo))
            parts.append(functions.format(*bodies))
        if self.place == "native":
            shutil.copy(EXTENSION, path.parent)
            parts.insert(0, "from . import _bisect")
        path.write_text(self.as_defined("\n".join(parts)) + "\n")

    def default(self):
        """The first of the observations, in a module that nobody has changed."""
        state = self.state
        namespace = dict(vars(importlib.import_module(state.module))) if state.module else {}
        exec(state.definition, namespace)
        try:
            return repr(eval(inside(state.observe), namespace))
        except (AttributeError, NameError):
            return "missing"

    def _import(self):
        n, state = self.number, self.state
        lines = [f"%run {self.module}.py" if self.is_script else f"import {self.module}"]
        views = [] if state.module else [self.outside("M.observe()")]
        # A global that a living pool holds does not follow a change in place, by design.
        if not (self.is_script and self.has_living_pool):
            views.append(self.outside(state.observe))
        if self.way == "from import":
            names = sorted(
                set(re.findall(r"M\.(\w+)", f"{state.change} {self.undo} {state.observe}"))
            )
            lines += [f"from {self.module} import {name} as {name}_{n}" for name in names]
            if not self.has_living_pool:
                views.append(self.aliased(state.observe))
                views.append(f"{names[0]}_{n} is {self.module}.{names[0]}")
        lines += ["from unittest import mock"] * (self.way == "mock.patch")
        lines += [f"import helper_{n}"] * (self.way == "other module")
        lines += ["from torch.utils.data import DataLoader"] * (self.worker == "DataLoader")
        reads = ", ".join(f"seen(lambda: ({view}))" for view in views)
        return "\n".join([*lines, f"def look_{n}(_):\n    return [{reads}]"])

    def _change(self, value):
        """The cell that sets this value or, given None, the one that changes it back."""
        code = self.undo if value is None else with_value(self.state.change, value)
        call = "undo()" if value is None else f"change({value})"
        fields = {
            "n": self.number,
            "module": self.module,
            "statement": self.outside(code),
            "aliased": self.aliased(code),
            "given": re.sub(r"\bM\b", "module", code),
            "inside_in_hex": self.as_defined(inside(code)).encode().hex(),
            "namespace": self.outside("M.observe.__globals__" if self.is_script else "vars(M)"),
            "call": call,
            "own_call": self.outside(f"M.{call}"),
        }
        if self.way == "mock.patch" and value is None:
            return f"patch_{self.number}.stop()"
        if match := ATTRIBUTE.fullmatch(code):
            owner, key, new = self.outside(match[1]), repr(match[2]), self.outside(match[3])
            patch = f"patch.object({owner}, {key}, {new}, create={self.undo.startswith('del ')})"
            fields |= {"owner": owner, "value": new, "patch": patch}
            fields["key_in_hex"] = match[2].encode().hex()
        elif self.way == "setattr":
            return fields["statement"]
        elif match := KEY.fullmatch(code):
            fields["patch"] = self.outside(f"patch.dict({match[1]}, {{{match[2]}: {match[3]}}})")
        cell = WAYS[self.way].format(**fields)
        return (
            f"exec(decoded({cell.encode().hex()!r}))"
            if self.number % 2 and not self.is_script
            else cell
        )

    def cells(self):
        """The cells that run before mpnb is loaded, and those that run after."""
        n, worker = self.number, WORKERS[self.worker]
        ask = f"report(in_fork(look_{n}), {worker.answers.format(n=n)})"
        text = {
            "import": self._import(),
            "change": self._change(5),
            "again": self._change(4),
            "undo": self._change(None),
            "check": f"with {worker.pool} as pool:\n    {ask}" if worker.pool else ask,
            "open": f"pool = living.enter_context({worker.pool})\nreport(in_fork(look_{n}), [])",
            "ask": ask,
        }
        return tuple(
            ["\n".join(map(text.get, cell.split())) for cell in part.split("|") if cell.strip()]
            for part in MOMENTS[self.moment].rpartition("load")[::2]
        )

    def changed_at_reports(self):
        """For each report that the cells make, whether a change is then in force."""
        changed, flags = False, []
        for step in self.steps:
            changed = {"change": True, "undo": False}.get(step, changed)
            flags += [changed] * (step in ("check", "open", "ask"))
        return flags

    def describe(self):
        early, late = self.cells()
        cells = [self.state.definition.strip(), *early, "%load_ext mpnb", *late]
        cells[0] = f"# in {self.module}\n{cells[0]}"
        return f"{self}\n" + textwrap.indent("\n# %%\n".join(cells), "    ")


def warm_start_of(batch):
    return {2: "spares", 5: False}.get(batch % 6, True)


def cases_of(seed, batch):
    rng = random.Random(f"{seed}/{batch}")
    places = [place for place in PLACES if EXTENSION or place != "native"]
    with_torch = HAS_TORCH and batch % 18 == 1  # Importing torch takes as long as a whole batch.
    workers = [worker for worker in WORKERS if with_torch or worker != "DataLoader"]
    standard = rng.sample(list(STANDARD_KINDS), len(STANDARD_KINDS))
    for number in range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE):
        # These two are drawn first, so that one that suits few ways is no rarer than the rest.
        place = rng.choice(places if standard else places[:-1])
        kind = standard.pop() if place == "standard library" else rng.choice(list(KINDS))
        while True:
            rest = (rng.choice(list(table)) for table in (WAYS, MOMENTS, workers))
            if (case := Case(number, kind, place, *rest)).makes_sense():
                yield case
                break
