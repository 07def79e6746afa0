"""Saves each finished item of a job to a file, so that a later run need not repeat it.

All of it runs in the kernel. A saved result may be used again only if two things are unchanged:

    its key            the function's name and the item's input. Another key is another item.
    its dependencies   the code, globals and own modules that the function reaches. If one differs,
                       all of the function's results are in doubt, and the user must choose.

Both are compared by *digests*, which are equal in any process for equal values. They are part of
the file's format (docs/checkpoints.md), so a change to them needs a new version and a migration.

    active           which block is open. Pools import only this, until there is one
    block            `mpnb.checkpoint`: checks dependencies against the file, and tells the user
    arguments        the first line of `%%checkpoint`
    resuming         one job: checks its dependencies, and looks its items up
    saved            a function's saved items, and a task's share of them
    keys             names a function, and makes the keys of its inputs
    dependencies     lists what a function reaches, each with its digest
    sources          the digests of the user's own modules
    digests          the digest of a value or of code
    instructions     what counts in bytecode
    library_values   what counts in an array, a tensor or a frame
    file             the SQLite file, and the thread that writes it

`mpnb.pools.in_kernel.restoring` connects this to a pool's tasks.
"""
