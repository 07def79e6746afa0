"""Everything that differs between operating systems. Runs in every process.

`posix` and `windows` each give the whole of this contract, which is imported from here:

Handle                  owns a descriptor or a Windows handle
Channel                 a two-way stream of messages that can carry handles
Child, start_python, start_detached
                        a process that we started
Flag                    a sentinel that we make ready ourselves
create_memory, append_memory, map_memory
                        shared memory with no name, which goes when its last user does
output_pipe, read_available, wait_readable, as_descriptor
                        a worker's output
open_descriptors        list this process's descriptors
connection_ready        wait on one of multiprocessing's connections
adopt_standard_streams  have children inherit descriptors 0, 1 and 2, once they have been replaced
flush_native_streams    flush what C code has printed
describe_exit           an exit code in words
answer_nudges, nudge    ask a busy worker for its stack, or to stop its task
lead_descendants, end_descendants
                        have all that a worker starts end with it, and be out of Interrupt's reach
parent_sentinel         what `multiprocessing.parent_process()` waits on

The other files:

posix_channel, posix_handle   `Channel` and `Handle`, for `posix`
owner                         the base class of both platforms' `Handle`
machine                       cores, memory and other limits, and the state of a process
cuda                          whether this process has opened a GPU
installation                  the folders of installed packages
janitor                       the process that cleans up after a killed kernel
transient                     names short-lived files, so that the janitor can find them
starts                        the lock that keeps a fork from copying a half-done start
quick_imports                 faster imports on Windows
"""

import sys

if sys.platform == "win32":
    from mpnb.system.windows import *  # noqa: F403
else:
    from mpnb.system.posix import *  # noqa: F403

HUNG_UP = EOFError, BrokenPipeError  # What a channel raises once its peer has gone.
