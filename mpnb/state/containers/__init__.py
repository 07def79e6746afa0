"""Long lists, tuples, dicts and sets of plain data, packed and unpacked once while unchanged.

mpnb's pickler runs Python code for each object, which is slow for a million rows, and a loader
starts new workers for each epoch. So such a container is packed apart, and its bytes are kept.

contents    both sides: what some containers hold, and whether they still do
digests     in the kernel: quick digests of containers that were never packed, as for a fork
packed      in the kernel: their bytes, kept for later workers
unpacked    in a worker, a template or a spare: the containers made from those bytes
"""
