"""Keeps one thread from forking while another starts a process."""

import os
import sys
import threading

# Held while a new process's handles are made, as a fork must not copy those of a half-done start.
starting = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=starting._at_fork_reinit)  # type: ignore[attr-defined]
