"""The kernel's side of its workers.

worker   the record of each worker, the thread that serves it, and the report of its crash
why      `mpnb.why`: what a worker would be sent with an object
"""
