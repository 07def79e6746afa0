"""What every other part may use.

errors, journal, log   the public exceptions; findings and crossed tensors; the logger
options, host          settings as plain data; whoever runs the user's code
patching, threads      the one way to make a patch, and the one way to start a thread
collector              holding off the garbage collector
messages               the base of what processes say to each other
"""
