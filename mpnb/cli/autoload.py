"""`mpnb autoload` writes or removes a start-up file in IPython's default profile.

An entry in `InteractiveShellApp.extensions` would mean editing the user's own file, and would warn
in every environment that shares the profile and lacks mpnb.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

_MARK = "# Written by `mpnb autoload on`."
# This code runs in the user's namespace, so it binds no name. It asks for `origin` because a mere
# folder called mpnb has none.
_TEXT = f"""\
{_MARK} `mpnb autoload off` removes it.
if getattr(__import__("importlib.util").util.find_spec("mpnb"), "origin", None):
    get_ipython().extension_manager.load_extension("mpnb")
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "position", nargs="?", choices=["on", "off"], help="with neither, say which it is"
    )


def _file() -> Path:
    from IPython.paths import get_ipython_dir

    # The name sorts early, so that mpnb is loaded before the user's own start-up files run.
    return Path(get_ipython_dir(), "profile_default", "startup", "00-mpnb-autoload.py")


def run(arguments: argparse.Namespace) -> int:
    file = _file()
    try:
        is_on = file.exists() and _MARK.encode() in file.read_bytes()
        if arguments.position == "on":
            if file.exists() and not is_on:
                print(f"mpnb autoload: {file} is not mpnb's. Rename it first.", file=sys.stderr)
                return 2
            file.parent.mkdir(parents=True, exist_ok=True)
            if not is_on:
                file.write_text(_TEXT, encoding="utf-8")
            print(f"on: each new kernel that has mpnb will load it, by {file}")
        elif arguments.position == "off":
            if is_on:
                file.unlink()
            print("off: kernels that start from now on need %load_ext mpnb")
        else:
            print("on" if is_on else "off")
    except OSError as error:
        print(f"mpnb autoload: {error.filename or file}: {error.strerror}", file=sys.stderr)
        return 2
    return 0
