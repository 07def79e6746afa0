"""What is known of the notebook's cells, names and code, in the kernel and in workers.

cells       the cells that have run, and what they import and assign
syntax      what a statement binds, reads and does, judged by its syntax alone
bytecode    which globals a piece of code reads, and the source of cells
serials     which names have been rebound
scripts     the namespaces that `%run` leaves, and `variables`: every global, by name
identity    what keeps a class or a function the same one in every process
ownership   whether code is the user's own, or installed
"""
