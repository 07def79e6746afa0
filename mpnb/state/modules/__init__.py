"""Modules as the notebook has them: a worker imports each afresh, and is given what has changed.

Both processes:
accessors, native_state   how to read and write the parts of an object without running its code
changes, batches       how one object has changed, and whether any of many has
baseline, walk         each module as its import left it, and how that is taken
import_hook            takes the baseline as each import ends
addresses              the way to an object that an import made
outlines               where the kernel's import and a worker's differ
exclusions             what is not watched, since it describes the process or follows another way
setups                 what `--setup` cells did, which workers repeat

The kernel:
library_code, policy   which changes follow, and which are warned of
comparison             which differences between two imports follow
drafts, sender         what a group of workers should have, and the updates that it lacks
references             how a pickle refers to an object that an import made

A worker:
updates                applies them as their modules are imported
"""
