"""What is timed. Each step returns a result that is checked."""

from dataclasses import dataclass

# "mpnb" is the template, and "spares" is what mpnb uses on Windows and macOS.
OURS = ("mpnb", "spares")
LOADER_TOOLS = ("fork", "spawn", *OURS)
POOL_TOOLS = ("fork", "spawn", "loky", "multiprocess", "mpire", *OURS)

# How each tool gives a pool of two, and maps over it one item to a task.
_STOCK_POOL = """
import multiprocessing
new_pool = lambda: multiprocessing.Pool(2)
each = lambda pool, function, items: pool.map(function, items, chunksize=1)
"""
POOLS = {
    "fork": _STOCK_POOL,
    "spawn": _STOCK_POOL,
    "mpnb": _STOCK_POOL,
    "spares": _STOCK_POOL,
    "loky": """
import loky
new_pool = lambda: loky.ProcessPoolExecutor(2)
each = lambda pool, function, items: list(pool.map(function, items))
""",
    "multiprocess": """
import dill, multiprocess
dill.settings["recurse"] = True
new_pool = lambda: multiprocess.get_context("spawn").Pool(2)
each = lambda pool, function, items: pool.map(function, items, chunksize=1)
""",
    "mpire": """
import dill, mpire
dill.settings["recurse"] = True
new_pool = lambda: mpire.WorkerPool(2, start_method="spawn", use_dill=True, keep_alive=True)
each = lambda pool, function, items: pool.map(function, items, chunk_size=1)
""",
}


@dataclass(frozen=True)
class Workload:
    title: str
    tools: tuple[str, ...]
    definitions: str  # In a cell; for stock spawn, in a file.
    setup: str  # Defines `step`.
    expected: object
    pause: float = 0.0  # Before each step, as well as the 5 s before the first.
    weighs_workers: bool = False
    is_run_all: bool = False  # Each step has a new kernel, and its cells are timed too.


_DATASET = """
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

class Samples(Dataset):
    def __init__(self, payload):
        self.payload = payload
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return torch.full((16,), float(index + {read}))
"""
_EPOCH = """
loader = DataLoader(Samples({payload}), batch_size=8, num_workers=2)
step = lambda: sum(int(batch[:, 0].sum()) for batch in loader)
"""
_NEW_POOL = """
def step():
    with new_pool() as pool:
        return sum(each(pool, task, range(8)))
"""

WORKLOADS = {
    "epoch": Workload(
        "An epoch of 8 small batches, one after another",
        LOADER_TOOLS,
        _DATASET.format(read=0),
        _EPOCH.format(payload=None),
        2016,
        weighs_workers=True,
    ),
    "array": Workload(
        "The same, holding a 1 GB array",
        LOADER_TOOLS,
        _DATASET.format(read="self.payload[index * 1_000_003]"),
        _EPOCH.format(payload="np.ones(125_000_000)"),
        2016 + 64,
        weighs_workers=True,
    ),
    "paths": Workload(
        "The same, holding a million paths",
        LOADER_TOOLS,
        _DATASET.format(read="len(self.payload[index * 15_000])"),
        _EPOCH.format(payload="[f'/data/images/{n:07}.jpg' for n in range(1_000_000)]"),
        2016 + 64 * 24,
    ),
    "run_all": Workload(
        "Run All: import torch, then six epochs",
        LOADER_TOOLS,
        _DATASET.format(read=0),
        _EPOCH.format(payload=None) + "step = lambda epoch=step: sum(epoch() for _ in range(6))",
        6 * 2016,
        is_run_all=True,
    ),
    "pause": Workload(
        "An epoch after 5 s of other work",
        ("spawn", "spares"),
        _DATASET.format(read=0),
        _EPOCH.format(payload=None),
        2016,
        pause=5,
    ),
    "pool": Workload(
        "A new Pool, 8 small torch tasks",
        POOL_TOOLS,
        "import torch\ndef task(n):\n    return int(torch.full((32, 32), n).sum())",
        _NEW_POOL,
        28 * 1024,
    ),
    "tiny": Workload(
        "10,000 tiny tasks on a living Pool",
        POOL_TOOLS,
        "def task(n):\n    return n + 1",
        "pool = new_pool()\neach(pool, task, range(100))\n"
        "step = lambda: sum(each(pool, task, range(10_000)))",
        50_005_000,
    ),
    "global": Workload(
        "A new Pool that reads a 256 MB global",
        POOL_TOOLS,
        "import numpy as np\ntable = np.arange(32_000_000)\n"
        "def task(n):\n    return int(table[n * 1_000_000])",
        _NEW_POOL,
        28_000_000,
    ),
}

# Workload, tool, measure, peer, and the most that the tool may take as a share of the peer's.
GOALS = [
    ("epoch", "mpnb", "median", "spawn", 1 / 20),
    ("epoch", "mpnb", "median", "fork", 2),
    ("epoch", "mpnb", "first", "spawn", 1 / 10),
    ("epoch", "mpnb", "memory", "spawn", 1 / 4),
    ("epoch", "spares", "median", "fork", 2),
    ("epoch", "spares", "median", "spawn", 1 / 10),
    ("run_all", "mpnb", "median", "fork", 1.4),
    ("run_all", "spares", "median", "fork", 2.5),
    ("array", "mpnb", "median", "spawn", 1 / 10),
    ("array", "mpnb", "memory", "spawn", 1 / 10),
    ("paths", "mpnb", "median", "spawn", 1),
    ("paths", "mpnb", "median", "fork", 2.5),
    ("paths", "spares", "median", "fork", 2.5),
    ("pause", "spares", "median", "spawn", 1 / 10),
    ("pool", "mpnb", "median", "spawn", 1 / 25),
    ("pool", "mpnb", "median", "loky", 1 / 25),
    ("pool", "mpnb", "median", "fork", 2),
    ("pool", "spares", "median", "fork", 3),
    ("pool", "spares", "median", "spawn", 1 / 10),
    ("tiny", "mpnb", "median", "spawn", 1.25),
    ("tiny", "mpnb", "median", "loky", 1 / 2),
    ("global", "mpnb", "median", "loky", 1 / 25),
]
