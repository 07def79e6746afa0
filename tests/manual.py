"""The manual's pages, for the tests that run their code."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def cells_in(name, holding=""):
    cells = re.findall(r"```python\n(.*?)```", page(name), flags=re.DOTALL)
    found = [cell for cell in cells if holding in cell]
    assert found, f"{name} has no such code"
    return found
