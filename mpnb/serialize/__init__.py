"""How values are pickled for another process.

pickler, base_pickler           the pickler, which hands each kind of object to
  definitions, classes            functions, classes and modules, by value
  instances                       objects whose own methods would mislead pickle
  sets, caches                    the order of a set, and the entries of an `lru_cache`
  arrays, memory, spans           NumPy arrays; shared and overlapping memory
  blocks                          large memory, written once for workers to map
  reducers                        the table of other kinds, among them
    files, text_files, locating     open files
    sqlite, generators              connections and cursors; generators that have not started
    builtin_types, calls            types with no importable name; values made by a call
  ipc, semaphores, os_handles     pipes, locks and other handles of the operating system
  loans                           what must be shared anew with each process that gets it
  recursion, iterative            what is deep, or is being changed by another thread
plain                           a quicker pickler, for messages that need none of that
dilled, inspection              looks inside dill's bytes, and at a value without sending it
paths, thread_objects           errors and warnings, in the user's own names
"""
