"""A spare's own side: it is one worker after another, and is reset in between.

lives       runs each worker, and decides whether the process can serve again
heap        every Python object that modules reach, and how to put them back
process     what the interpreter and the operating system keep outside those objects
leftovers   what a worker may leave behind that cannot be put back
"""
