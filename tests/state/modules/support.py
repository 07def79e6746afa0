"""What the tests of module state share.

MPNB_TEST_PLAIN_FORK=1 runs them under fork without mpnb. That checks the tests themselves, and is
the way to try a new row of any of their tables.
"""

import os
import re

from tests.kernel import Kernel

PLAIN_FORK = bool(os.environ.get("MPNB_TEST_PLAIN_FORK"))


class StateKernel(Kernel):
    """A kernel that loads mpnb only when told to, so that cells can come before that."""

    def __init__(self, *, plain_fork=PLAIN_FORK):
        self.plain_fork = plain_fork
        # OpenMP's and loky's threads do not survive a fork, and the child would wait for them.
        env = {"OMP_NUM_THREADS": "1", "JOBLIB_MULTIPROCESSING": "0"} if plain_fork else {}
        super().__init__("fork" if plain_fork else "spawn", load=False, env=env)

    def load(self, warm_start=True):
        if not self.plain_fork:
            self.run(f"%load_ext mpnb\n%config Mpnb.warm_start = {warm_start!r}")

    def attempt(self, code):
        """Run a cell that may raise."""
        return self.finish(self.start(code))

    def findings(self):
        return [] if self.plain_fork else self.value("__import__('mpnb').status()['findings']")

    def not_sent(self):
        """The messages of the `state_not_sent` findings so far."""
        return [found["message"] for found in self.findings() if found["code"] == "state_not_sent"]


def mentions(messages, module):
    """Whether one of the messages names this module, or something in it."""
    return any(re.search(rf"(?<![\w.]){re.escape(module)}\b", message) for message in messages)
