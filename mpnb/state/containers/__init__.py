"""Long lists, tuples, dicts and sets of plain data, packed and unpacked once while unchanged.

contents    what some containers hold, and whether they still do
digests     quick digests of those that forked workers inherit, which are never packed
packed      in the kernel: their bytes, kept for later workers
unpacked    in a template, or a worker that is used again: the containers made from those bytes
"""
