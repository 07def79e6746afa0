"""Files, archives and databases that are open for reading carry on from where they were."""

# %%
import gzip
import multiprocessing as mp
import os
import sqlite3
import zipfile
from pathlib import Path

import h5py

pool = mp.Pool(1)

# %%
Path("lines.txt").write_text("héader\none\ntwo\n", encoding="utf-8")
Path("packed.gz").write_bytes(gzip.compress(b"abcdef"))
with zipfile.ZipFile("all.zip", "w") as archive:
    archive.writestr("member", "inside")
with h5py.File("table.h5", "w") as file:
    file["rows"] = [4, 5, 6]
sqlite3.register_converter("loud", lambda data: data.decode().upper())
database = sqlite3.connect("words.db", detect_types=sqlite3.PARSE_DECLTYPES)
database.executescript("create table words (word loud); insert into words values ('hi')")

lines, packed, archive = open("lines.txt", encoding="utf-8"), gzip.open("packed.gz"), zipfile.ZipFile("all.zip")
rows = h5py.File("table.h5")["rows"]
lines.readline(), packed.read(2)
os.mkdir("elsewhere")


def read():
    return lines.readline(), packed.read(2), archive.read("member"), int(rows[1])


assert pool.apply(read) == ("one\n", b"cd", b"inside", 5) == read()
pool.terminate()

# %%
os.chdir("elsewhere")
with mp.get_context("spawn").Pool(1) as pool:
    assert pool.apply(lambda: database.execute("select word from words").fetchone()) == ("HI",)
    assert pool.apply(lambda: lines.readline()) == "two\n"

# %%
import ctypes
import sys

library = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
library.atof.argtypes, library.atof.restype = [ctypes.c_char_p], ctypes.c_double
with mp.Pool(1) as pool:
    assert pool.apply(lambda: library.atof(b"2.5")) == 2.5
