"""The kernel's side of workers' output.

pump  the thread that reads every worker's pipes
area  what workers have put in one cell: limits, clears and updates
"""
