"""Modules as the notebook has them: a worker imports each afresh, and is given what differs.

facets, buffers   how to read and write the parts of an object without running its code
marks, batches    whether any of many objects has changed
changes           how one has
baseline          each package as its import left it, and what has changed since
likeness          which of a list's elements is meant, where its order differs
import_hook       takes the baseline as each import ends
reference         corrects the baseline of what was imported before mpnb was loaded
exclusions        what is not watched, since it describes the process or follows some other way
policy            which changes to an installed package are sent, and which are warned of
authorship        whether it was the user's code that made a change
setups            what `--setup` cells did, which workers repeat
sender            what a group of workers has, and the update that it lacks
graph             the objects that an update holds
updates           in a worker: applies updates, as their packages are imported
"""
