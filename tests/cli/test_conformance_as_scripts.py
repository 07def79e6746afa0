"""The conformance notebooks with no kernel, under spawn. All but a few need `--full`."""

import re

import pytest

from mpnb import cli
from tests.commands import SPAWN, notebook_text
from tests.kernel import UNDER_WINE
from tests.test_conformance import PREVENTED_BY_WINE, ROOT, cells_of

ALWAYS = {
    ("run_py", "process_subclass_global_queues"),
    ("export", "setup_runs_once_in_every_worker"),
    ("export", "cell_runs_in_the_background"),
    ("run", "cell_runs_in_the_background"),
}
PARITY = sorted(ROOT.glob("parity/*.py"))
FEATURES = sorted(ROOT.glob("features/spawn_safe/*.py"))
LONG_RUNS = sorted(ROOT.glob("features/long_runs/*.py"))
CASES = [
    *((way, path) for way in ("run", "export") for path in LONG_RUNS),
    *(("run", path) for path in PARITY),
    *(("run_py", path) for path in PARITY if not re.search(rb"(?m)^# %%?[a-z]", path.read_bytes())),
    *(("export", path) for path in PARITY + FEATURES if b"get_ipython" not in path.read_bytes()),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("way", "path"), CASES, ids=[f"{way}-{p.stem}" for way, p in CASES])
def test_notebook(way, path, console, request):
    if (way, path.stem) not in ALWAYS and not request.config.getoption("--full"):
        pytest.skip("needs --full")
    if UNDER_WINE and path.stem in PREVENTED_BY_WINE:
        pytest.skip("Wine cannot run Gloo")
    text = path.read_text(encoding="utf-8")
    if re.search(r"(?m)^(import|from) torch", text):
        pytest.importorskip("torch")
    notebook = console.write("work.ipynb", notebook_text(SPAWN, *cells_of(text)))
    if way == "export":
        assert cli.main(["export", str(notebook)]) == 0
        done = console.python("work.py")
    else:
        done = console.mpnb(
            "run", notebook if way == "run" else console.write("work.py", SPAWN + text)
        )
    for expected in re.findall(r"(?m)^# prints: (.*)$", text):
        assert expected in done.stdout + done.stderr
