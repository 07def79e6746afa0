"""Gives a worker's modules the changes that the notebook has made to its own.

A forked worker would inherit every module as it is now. A spawned one imports each module afresh,
so `config.RATE = 2` would be lost. To copy whole modules would be wrong too: the files, threads
and handles that an import makes must be the worker's own. So a worker imports the module, and is
then sent only what has changed in the kernel since the kernel imported it.

An example
----------

    # config.py                     # In a cell
    RATE = 1                        import config
    CODECS = {"raw": None}          config.RATE = 2
                                    config.CODECS["zip"] = unzip

1. Baseline (`import_hook`, `walk`, `baseline`). As the import ends, mpnb notes that `config` holds
   the dict, and keeps a shallow copy of the module's variables and of the dict's items. Every
   process does this for its own imports.
2. Changes (`batches`, `changes`). When work needs `config`, the kernel compares those copies with
   the objects. Two slots differ: the variable `RATE` and the item "zip".
3. Policy (`policy`). The kernel chooses which changes follow to workers. Here both do. Had one
   held a thread, neither would, and the user would get a `state_not_sent` warning.
4. Sending (`drafts`, `sender`). The changes make two units, and those make one update for `config`.
   It names the dict by its address, `config.CODECS`, and holds only the new item.
5. Applying (`updates`). The worker imports `config`, sets `RATE`, and adds the item to its own
   dict, so that whatever else holds that dict sees the item too.

Terms
-----

accessor   Reads and writes one of the ways in which an object holds others: a module's variables,
           a dict's items, an instance's attributes. The object is the accessor's *owner*.
slot       One key of one accessor of one owner, such as the variable `RATE` of `config`.
placed     An object is placed if an import made it and the baseline knows its *holder*: the object
           in which it was first found. The chain of holders up to a module gives its *address*.
original   What one accessor of a placed object held when the import ended. The *baseline* is all
           the places and originals, and a *change* is a slot that differs from its original.
stage      One module's import, with those that it sets off, taken as a single step. What a stage
           does to other modules is an *effect*. It joins their baselines, and is not a change.
series     Stages that follow one another in a cell with no code between, and share a comparison.
late       A module is late if it may have been changed before its baseline was taken, as when it
           was used before mpnb was loaded. Only a fresh import elsewhere can show what changed.
unit       The changes to one variable, one attribute or one whole container. It is pickled again
           only when it changes.
update     All the current units of one module, as a worker is sent them. It replaces the last one.
own        An own module or package is the user's code. Any other is *installed*, or a library.
native     A native package has compiled code, and so may have state that cannot be seen.
data       Arrays, tensors, frames and long containers. Data that is too large to watch is sent
           whenever a worker needs its module.

Three ways to tell a change
---------------------------

`SavedSlots`, in `batches`, says *whether* any of some hundreds of objects has changed. It compares
by identity in loops that run in C, so that every package can be checked often. It can raise a
false alarm, and does not say what changed.

`changes` says *what* changed in one object, slot by slot, in a form that can be sent or undone.
That is slower, so it is used on the few objects that `SavedSlots` has singled out.

`outlines` says where *two processes'* imports of a module differ. Identity means nothing between
processes, so it compares summaries of values. It finds what the other two cannot: a value that
differs at each import, and a change that was made before there was a baseline.

The files
---------

In the kernel and in workers:
    accessors      reading and writing an object's slots without running its code
    native_state   accessors for state that C keeps: arrays, random generators and caches
    batches        whether any of many objects has changed
    changes        what has changed in one object
    baseline       the places and originals
    walk           taking a module's baseline
    import_hook    doing that as each import ends, and finding the import's effects
    strays         doing it for modules that came without an import
    recording      collecting the changes that are made during an import
    callers        whose code has asked for an import
    lookahead      whether a cell's next import follows with no other code between
    addresses      finding another process's version of a placed object
    outlines       where the kernel's import and another process's differ
    exclusions     what is not watched, since it describes the process or follows another way
    setups         what `--setup` cells did, which workers repeat

In the kernel (a spare also uses the first four, to choose what a reset puts back):
    policy         which changes follow, and which are warned of
    usage          whether one slot is public, and who writes it, for `policy`
    library_code   what a package's bytecode does with a name, for `policy` and `comparison`
    exit_handlers  which names a module's exit handlers use, for `policy`
    late           which modules may have been changed before their baseline
    comparison     which differences between two imports follow
    drafts         one package's changes, gathered into units
    sender         what a group of workers has, and the updates that it lacks
    references     how a pickle refers to a placed object

In a worker:
    updates        applying updates as their modules are imported
"""
