"""Worker processes, from start to end.

start, interpreters, template       how one starts: cold, from a spare, or from the template
warm                                which spares or template are kept ready
environment, seeds, thread_counts   what it is told first
group                               those that start together, and what they are all given
bootstrap                           its own side
worker, slot                        the parent's record of it, and the bytes that say what it does
messages, messaging, outcomes       what the two say, how it is sent, and how a task ended
output, dumps, crash, tracebacks    what it prints, where it is, why it died, and where it raised
queues, reach, waiting              items on queues and pipes; who has which; waits that cannot hang
why                                 what a worker would be sent for an object
"""
