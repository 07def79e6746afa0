"""Keeps the notebook from hanging in a blocking call that no worker will ever end.

waiting    waits that Interrupt can break, and that run the fallback's tasks meanwhile
stopping   ends a cell's waits on processes, conditions, queues and managers after Stop
reach      which pipes a process could use, and so which waits its crash should end
"""
