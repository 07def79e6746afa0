"""Names the temporary files and folders that are removed as soon as they have been made.

A process can be killed between those two steps. So a kernel and all that it starts use one prefix,
by which the janitor finds what is left.
"""

from __future__ import annotations

import glob
import os
import tempfile

prefix = f"mpnb-{os.urandom(6).hex()}-"  # `python_command` hands it on to a new interpreter.


def new_path() -> str:
    """Return an unused path in the temporary folder."""
    return os.path.join(tempfile.gettempdir(), prefix + os.urandom(6).hex())


def pattern() -> str:
    """Return the glob pattern of all such paths."""
    return os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*")
