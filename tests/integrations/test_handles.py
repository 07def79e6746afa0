"""LMDB, PyTables and netCDF handles are opened again with their options, or refused."""

import importlib.util

import pytest

from tests.integrations.notebook import needs, notebook
from tests.kernel import PRELUDE
from tests.serialize.test_handles import HELPERS

pytestmark = needs()


def run(library, cell):
    if not importlib.util.find_spec(library):
        pytest.skip(f"not installed: {library}")
    with notebook(PRELUDE, HELPERS, f"import multiprocessing, {library}") as kernel:
        kernel.run(cell)


LMDB = """
with lmdb.open("store", max_dbs=3) as env:
    for name in b"train", b"valid":
        with env.begin(env.open_db(name), write=True) as txn:
            txn.put(b"key", name)
    assert "open for writing" in refusal(env)

env = lmdb.open("store", readonly=True, lock=False, max_dbs=3, readahead=False)
valid = env.open_db(b"valid")
txn = env.begin(valid, buffers=True)
os.mkdir("elsewhere"), os.chdir("elsewhere")

def look(held):
    env, valid, txn = held
    value = txn.get(b"key")
    return env.flags(), env.begin(valid).get(b"key"), type(value), bytes(value)

same((env, valid, txn), look)
assert "make it in the worker" in refusal(txn.cursor())
with mp.Pool(1) as pool:  # A process may open it only once.
    assert [pool.apply(lambda e: e.stat(), [env]) for _ in "ab"] == [env.stat()] * 2
"""

TABLES = """
import numpy as np
with tables.open_file("a.h5", "w") as file:
    file.create_array("/part", "x", np.arange(5), createparents=True).attrs.unit = "m"
    file.create_table("/part", "t", np.array([(1, 2.0), (3, 4.0)], "i4,f8"))
    assert "open for writing" in refusal(file.root.part.x)

file = tables.open_file("a.h5", root_uep="/part")
x, table = file.root.x, file.root.t
next(iter(x))
os.mkdir("elsewhere"), os.chdir("elsewhere")

def look(held):
    file, x, attributes, column = held
    return file.root.x is x, int(next(x)), str(attributes.unit), column[:].tolist()

same((file, x, x.attrs, table.cols.f1), look)
assert "make it in the worker" in refusal(table.iterrows())
"""

NETCDF = """
with netCDF4.Dataset("a.nc", "w") as file:
    group = file.createGroup("g")
    group.createDimension("t", 2)
    for name in "xy":
        group.createVariable(name, "i4", ("t",))[:] = [1, 2]
        group[name].scale_factor = 10
    assert "open for writing" in refusal(file)

file = netCDF4.Dataset("a.nc")
file["g/x"].set_auto_scale(False)
os.mkdir("elsewhere"), os.chdir("elsewhere")

def look(held):
    x, file, t = held
    return x is file["g/x"], x[:].tolist(), file["g/y"][:].tolist(), len(t)

same((file["g/x"], file, file["g"].dimensions["t"]), look)
file.close()
assert "closed" in refusal(file)

netCDF4.Dataset("old.nc", "w", format="NETCDF3_CLASSIC").close()
with netCDF4.Dataset("old.nc") as file:
    same(file, lambda file: file.data_model)
with netCDF4.Dataset("old.nc", "a") as file:
    assert "open for writing" in refusal(file)
"""

LOGURU = """
loguru.logger.remove()
logger = loguru.logger
logger.add("run.log", format="{message}")
assert in_worker(logger, lambda logger: logger.info("in a worker")) is None
logger.info("in the kernel")
assert Path("run.log").read_text().splitlines() == ["in a worker", "in the kernel"]
"""

CELLS = {"lmdb": LMDB, "tables": TABLES, "netCDF4": NETCDF, "loguru": LOGURU}


@pytest.mark.parametrize("library", CELLS)
def test_handles_of(library):
    run(library, CELLS[library])
