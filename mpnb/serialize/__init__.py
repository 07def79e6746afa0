"""Pickle values for another process, so that they arrive as a forked child would have them.

Every file here runs in both the kernel and workers. Most hold pairs of functions: a `reduce_*` runs
in the sender, and names the `_make_*` and `_fill_*` that rebuild the object in the receiver.

mpnb's picklers are in two families. Those of the first decide how each object is sent, and write no
bytes themselves. The ones marked * are in `mpnb.state`.

    BasePickler                 what a reducer may ask for; apart, so that reducers can import it
      Pickler                   finds each object's reducer, retries, and explains a failure
        Probe                   only learns whether a value can be sent, and copies no memory
        GlobalPickler *         a global: refers to objects in earlier pickles, so they stay one
        TaskPickler *           a task: names the notebook's definitions, which go as globals
        ResultPickler *         a result: names the definitions that the parent already has
          QueuePickler *        the same for a queue's item, whose reader is not known
        CopyPickler *           a task that runs in this process, on copies of its arguments

Those of the second are the standard library's picklers, which write bytes. A `Pickler` makes a
`RecursivePickler` to write for it, and turns to an `IterativePickler` if that fails.

    pickle.Pickler              in C
      RecursivePickler          raises `RecursionError` before the stack can overflow
        PlainPickler            a quick first try, which gives up on what needs a `Pickler`
        Fingerprinter           writes to a hash, to tell whether a small value has changed
          (in staleness.py) *   the same for a value of any size
    pickle._Pickler             in Python
      IterativePickler          slow, but copes with deep data and with other threads' changes

The files:

    pickler, base_pickler       `Pickler` and `Probe`; `BasePickler` and the routes of a pickle
    recursion, iterative        `RecursivePickler`; `IterativePickler`
    plain                       `PlainPickler`
    stock                       the parts of pickle that they build on, as Python made them
    inspection                  `Fingerprinter`, and a survey of the globals that a value needs
    reducers                    the table from a type to its reducer, and the small reducers
    calls                       a value that the receiver makes by calling a function

    definitions, classes        functions, code and modules by value; classes by value
    builtin_types               built-in types that have no importable name
    instances                   instances whose own methods would mislead pickle
    raw_handles                 their attributes that are descriptors, pointers or flags for those
    sets, caches                the order of a set; the entries of an `lru_cache`
    generators, lazy_imports    generators that have not started; unused `lazy import`s
    dilled                      finds the notebook's functions in bytes that dill made

    arrays, object_arrays       NumPy arrays; long ones that hold Python objects
    arrow, images               Arrow's buffers; Pillow's images
    blocks                      large memory, written once for workers to map
    regions                     such memory on its way to another machine
    memory, spans               which memory is already shared; which views overlap

    os_handles                  how descriptors and handles travel beside a pickle
    loans                       what must be shared anew with each process that gets it
    ipc, semaphores             pipes and sockets; multiprocessing's locks
    files, text_files           open files; the position and newline rule of a text file
    remote_logs                 log files, for a worker on another machine
    locating                    the path of an open file
    sqlite                      SQLite's connections and cursors

    paths                       names the part that cannot be sent, as the user would write it
    thread_objects              warns when a thread's queue or lock is given to a task
"""
