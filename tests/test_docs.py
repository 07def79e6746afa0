import importlib.util
import re
from dataclasses import fields

import pytest

import mpnb
from mpnb.base.options import Options
from mpnb.monitor import schema
from tests.commands import Console
from tests.kernel import Kernel, needs_torch, posix_only
from tests.manual import ROOT, cells_in, page


@pytest.mark.parametrize(
    "name", ["tutorial.md", "spawn_safe.md", "background.md", "checkpoints.md", "clusters.md"]
)
def test_the_code_runs(name):
    cells = cells_in(name)
    with Kernel(load="%load_ext" not in cells[0]) as kernel:
        for cell in cells:
            kernel.run(cell)


def test_the_recipes_run():
    *recipes, job = cells_in("recipes.md")
    with Kernel() as kernel:
        for cell in recipes:
            if "torch" not in cell or importlib.util.find_spec("torch"):
                output = kernel.run(cell).output
                assert "%mpnb tune" not in cell or "num_workers=" in output
                assert "Computes only 4" not in cell or re.findall(r"computing (.)", output) == [
                    "4"
                ]
        assert kernel.run(job).output == "14\n"
        logs = "".join(path.read_text() for path in kernel.folder.glob("run-*.log"))
        assert sorted(logs.splitlines()) == [f"starting {size}" for size in range(10)]


def test_the_scripts_run():
    with Console() as console:
        [script], [shared] = cells_in("scripts.md"), cells_in("loading.md")
        assert console.python("-c", script).stdout == "[3, 6]\n"
        without = "import sys; sys.modules['mpnb'] = None\n"
        assert "not installed" in console.python("-c", without + shared).stdout


@needs_torch
@posix_only  # Collectives are unconfirmed on Windows.
def test_the_code_about_launch_runs():
    with Kernel() as kernel:
        for cell in cells_in("launch.md"):
            if "rdzv_endpoint" not in cell:  # It names a machine. test_launch.py joins two kernels.
                kernel.run(cell)
        assert kernel.value("weights['weight'].item()") == pytest.approx(2, abs=0.01)
        assert "def train" in (kernel.folder / "train.py").read_text()


def test_the_reference_has_every_name_and_default():
    reference = page("reference.md")
    assert all(f"`mpnb.{name}" in reference for name in mpnb.__all__)
    assert all(f".{name}(" in page("scripts.md") for name in mpnb.script.__all__)
    for record in schema.Snapshot, schema.Worker, schema.Job, schema.Tensor, schema.Finding:
        assert set(record.__annotations__) <= set(re.findall(r"\w+", reference))
    for field in fields(Options):
        default = repr(getattr(Options(), field.name)).replace("'", '"')
        assert f"| `{field.name}` | `{default}` |" in reference


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = path.read_text(encoding="utf-8")
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = path.parent / (name or path.name)
            assert target.exists(), f"{path.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{path.name} links to {name}#{anchor}"
