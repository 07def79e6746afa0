"""Workers, from start to end.

start, warm, template     how one starts: cold, from a spare, or forked from the template
surroundings              what it is told first: environment, devices, threads and seeds
group                     those that start together, and what they are all given
child                     its own side
worker, link, slot        the parent's record of it, and the two ways in which they talk
output, crash             what it prints, and why it died
jobs, intake, crew        tasks: what they are, their packing, and their queue
lane, serve               one worker's share of the queue, and that worker's loop
pool, executor            the stock classes, put on top of a crew
queues, waiting           items on queues and pipes; waits that cannot hang
"""
