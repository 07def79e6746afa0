"""Reads the first line of a `%%checkpoint` cell."""

from __future__ import annotations

import re

from mpnb.checkpoints.block import OnChange

_USAGE = "Write %%checkpoint FILE, and then --keep or --restart if you like."
# A backslash stays, as it is part of a Windows path.
_WORD = re.compile(r"""(#.*)|"([^"]*)"|'([^']*)'|(\S+)""")
_OPTIONS: dict[str, OnChange] = {"--keep": "keep", "--restart": "restart"}


def parse(line: str) -> tuple[str, OnChange]:
    """Return the file and what to do on a change. Raises `ValueError`."""
    words = ["".join(parts) for comment, *parts in _WORD.findall(line) if not comment]
    options = [word for word in words if word.startswith("--")]
    files = [word for word in words if not word.startswith("--")]
    if len(files) != 1 or not files[0]:
        raise ValueError(f"{_USAGE} Put quotes around a name that has spaces.")
    if len(options) > 1 or not _OPTIONS.keys() >= set(options):
        raise ValueError(f"{_USAGE} It cannot take {' '.join(options)}.")
    return files[0], _OPTIONS[options[0]] if options else "error"
