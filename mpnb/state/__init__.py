"""What crosses between processes, and how. One task's walk:

cells, words, code, stamps found: the names in cells, what code reads, what has been rebound
scripts                   the namespaces that `%run` leaves, whose globals cross like the notebook's
ledger, parcels           the globals that a group of workers is given, each packed once
messages                  tasks, results and queue items
packer                    packed: the pickler, which hands each kind of object to
  definitions, classes      functions, classes and modules, by value, keeping `identity`
  instances                 objects whose own methods would mislead pickle
  arrays, memory            NumPy arrays; large, overlapping and shared memory
  reducers, reopening       the table of other kinds; files and databases
  depth                     what is nested past the recursion limit
  lending                   locks, pipes and other handles of the operating system
imports, settings         the state of the process; that of modules is in `mpnb.state`
cell_modules, ...         `%%spawn_safe`: its record, its file, and its run in a worker
other_picklers, dilled    code that a library pickles itself, with dill or cloudpickle
holdings                  unpacked: what a worker holds, and how it asks for more
staleness, thread_objects warned of: a value changed in place; a thread's lock as an argument
paths, tracebacks, why    reported: in the user's own names and cells
"""
