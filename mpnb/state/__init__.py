"""What a worker is sent: its tasks, the globals that they read, and the state of the process.

"The kernel" includes a worker that starts workers of its own. Begin with `sender`, and then read
`receiver`.

In the kernel:
    sender              chooses the globals that a group of workers needs, and pickles each once
    global_pickler      pickles one global, with references to the objects in earlier pickles
    pickled_globals     those pickles, and the snapshot of them that a task keeps
    own_files           the user's modules' files, as they were when imported
    staleness           notices a value that was changed in place after it was sent

In a worker:
    receiver            binds the globals in `__main__`, and asks for those that it lacks
    write_guard         stops an import that nobody asked for from changing the user's files
    hashes              warns when the user's code hashes text, and gets other numbers
    other_picklers      supports code that a library has pickled with dill or cloudpickle

On both sides (the kernel reads or packs, and a worker applies or unpacks):
    payloads            tasks, results and queue items
    imports             which modules the cells imported, and from which files
    module_sources      the source of the user's modules, for a worker on another machine
    surroundings        the environment and the folders that each import had
    modules/            what has changed in each module since its import
    settings            state that is reached only through a library's getters and setters
    containers/         long lists and dicts, packed and unpacked once while they are unchanged

mpnb has several ways to tell that something has changed, as each answers a question that the others
cannot, or not cheaply enough:

    Where                   Tells that                  Why it is its own
    ----------------------  --------------------------  ------------------------------------------
    namespace.serials       a name was rebound          It never reads the value, so it can run
                                                        for every name at every submit.
    inspection.fingerprint  a small value's contents    It sees a change in place, and gives up on
    (in mpnb.serialize)     differ                      a large value, so its cost has a bound.
    staleness               a value of any size is not  It extends fingerprints to large values,
                            what workers were sent      and so must ration its time.
    containers.contents     a long container holds      Its bytes are used again, so equal items
                            other objects               will not do: it compares identities.
    containers.digests      a long container's rows     It is the quick path of `staleness` for a
                            differ                      container that was never packed.
    modules.baseline        a module is not as its      A worker imports the module and is sent the
                            import left it              difference, so it must say which slot.
    modules.outlines        two imports of a module     They are in two processes, where
                            came out differently        identities cannot be compared.
    settings                a getter gives another      The state may be in C, where no look at
                            value                       Python's objects can see it.
    own_files.file_version  a module's file was edited  The change is on disk, and not in memory.
    cells.Record.revision   a cell may have imported    It is one counter, which spares most
    (in mpnb.namespace)     something                   submits a new plan of the imports.
"""
