import re
from dataclasses import fields
from pathlib import Path

import pytest

import mpnb
from mpnb.base.options import Options
from tests.kernel import Kernel

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["tutorial.md", "spawn_safe.md"])
def test_the_code_runs(name):
    cells = re.findall(r"```python\n(.*?)```", page(name), flags=re.DOTALL)
    with Kernel(load="%load_ext" not in cells[0]) as kernel:
        for cell in cells:
            kernel.run(cell)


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
