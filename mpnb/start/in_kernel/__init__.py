"""The parent's side of starting a worker. Each file builds on those below it.

popen          what `Process.start()` calls: packs, gets a process, and sends it `StartupData`
warm           keeps a template or spares ready, and hands out processes
loans          which spare to lend, and how many to keep
spares         the kernel's record of one spare, and of each worker that runs in it
interpreters   the cold start, the kernel's record of the template, and what spares share with it
"""
