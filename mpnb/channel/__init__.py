"""The two ways in which a worker and its parent talk, beside the tasks themselves.

messaging   pickled messages, with any handles in them, and a worker's questions to its parent
slot        a few bytes of shared memory, in which a worker shows what it is doing
"""
