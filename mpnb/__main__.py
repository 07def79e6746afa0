"""Runs the `mpnb` command, for `python -m mpnb`."""

import sys

from mpnb.cli import main

sys.exit(main())
