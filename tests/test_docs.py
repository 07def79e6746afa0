import re
from dataclasses import fields

import pytest

import mpnb
from mpnb.base.options import Options
from tests.kernel import Kernel, needs_torch, posix_only
from tests.manual import ROOT, cells_in, page


@pytest.mark.parametrize("name", ["tutorial.md", "spawn_safe.md"])
def test_the_code_runs(name):
    cells = cells_in(name)
    with Kernel(load="%load_ext" not in cells[0]) as kernel:
        for cell in cells:
            kernel.run(cell)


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
    for field in fields(Options):
        default = repr(getattr(Options(), field.name)).replace("'", '"')
        assert f"| `{field.name}` | `{default}` |" in reference


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
