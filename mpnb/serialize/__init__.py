"""How values are pickled for another process.

pickler, base_pickler           the pickler, which hands each kind of object to
  definitions, classes            functions, classes and modules, by value
  instances                       objects whose own methods would mislead pickle
  arrays, memory, spans           NumPy arrays; large, shared and overlapping memory
  reducers                        the table of other kinds, among them
    files, text_files, locating     open files
    sqlite, generators              connections and cursors; generators that have not started
    builtin_types, calls            types with no importable name; values made by a call
  ipc, os_handles                 locks, pipes and other handles of the operating system
  depth                           what is nested past the recursion limit
dilled, inspection              looks inside dill's bytes, and at a value without sending it
paths, thread_objects           errors and warnings, in the user's own names
"""
