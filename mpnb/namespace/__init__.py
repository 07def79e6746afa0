"""What is known of the notebook, in the kernel and in workers.

cells, syntax               the cells that have run, and what their statements say
bytecode                    which globals a piece of code reads
serials                     which names have been rebound
scripts                     the namespaces that `%run` leaves
identity                    what keeps a class or a function the same one in every process
ownership                   whether code is the user's own, or installed
"""
