"""The bottom layer, which every other package may use, in the kernel and in workers.

errors           the public exceptions, and the layout of messages for the user
journal          findings: the problems that have been noticed
crossings        the record of the tensors that were sent
log              the `mpnb` logger
options          the user's settings, as plain data
host             what differs between a kernel, a worker and a script
messages         the base classes of what processes say to each other
patching         the one way to patch Python or a library
deferred         putting off the import of what only workers need
start_methods    the packages that start processes, and the method in force
threads          the one way to start a thread
collector        pausing the garbage collector
warning_filters  ignoring one warning, on any thread
"""
