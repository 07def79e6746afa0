"""What speeds up imports on Windows is the same code on any system, given a folder to look after."""

import os
import subprocess
import sys

PROGRAM = """
import importlib, os, sys
from mpnb.system.quick_imports import quick_imports

sys.dont_write_bytecode = False
folder, bundle = sys.argv[1:]
sys.path.insert(0, folder)
stock = os.path.exists, os.path.realpath
opened = []
sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
with quick_imports(bundle, [folder]):
    import library
    assert os.path.exists(library.__file__) and not os.path.exists(os.path.join(folder, "no.py"))
    assert os.path.realpath(library.__file__) == stock[1](library.__file__)
    print(library.VALUE, any("library" in os.path.basename(path) for path in opened))
assert stock == (os.path.exists, os.path.realpath)
"""


def test_bytecode_comes_from_the_bundle_unless_it_is_stale_or_damaged(tmp_path):
    def value_and_whether_opened():
        command = [sys.executable, "-c", PROGRAM, str(tmp_path), str(bundle)]
        variables = {k: v for k, v in os.environ.items() if k != "PYTHONPYCACHEPREFIX"}
        return subprocess.check_output(command, text=True, env=variables, timeout=60).split()

    source, bundle = tmp_path / "library.py", tmp_path / "bundle"
    source.write_text("VALUE = 1")
    answers = [value_and_whether_opened() for _ in range(3)]  # Compiled, bundled, and then used.
    assert answers == [["1", "True"], ["1", "True"], ["1", "False"]]
    source.write_text("VALUE = 22")
    assert value_and_whether_opened() == ["22", "True"]
    bundle.write_bytes(bundle.read_bytes()[:-9])
    assert value_and_whether_opened() == ["22", "True"]
    assert [path.name for path in tmp_path.glob("bundle*")] == ["bundle"]
