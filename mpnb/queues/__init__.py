"""The patches to multiprocessing's queues and pipes, in the kernel and in workers.

items     pickles what is put or sent, and ends a wait for an item that can never come
feeding   fast paths for writing a queue's items to its pipe, and for reading them
"""
