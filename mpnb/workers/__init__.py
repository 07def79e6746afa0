"""Worker processes, from start to end.

start, interpreters, template       how one starts: cold, from a spare, or from the template
warm, spares, loans                 which spares or template are kept ready, and which is lent
slow_starts                         what the user is told when that has not helped
environment, seeds, thread_counts   what it is told first
group                               those that start together, and what they are all given
bootstrap                           its own side
worker, slot                        the parent's record of it, and the bytes that say what it does
messages, messaging, outcomes       what the two say, how it is sent, and how a task ended
output, dumps, crash, tracebacks    what it prints, where it is, why it died, and where it raised
output_area                         what workers have put in a cell: its bounds, and clearing
inputs, stopping                    its task's input in words; the waits that Stop ends
like_a_cell, forked_kernel          what it has of a cell's, short of the kernel's sockets
display, figures, shell             its displays and bars, its plots, and its IPython for magics
debugger, prompts                   its pdb, and whose turn it is at the keyboard
queues, feeding, reach              items on queues and pipes; how they are written; who has which
waiting                             waits that cannot hang
why                                 what a worker would be sent for an object
"""
