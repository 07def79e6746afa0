"""A spare's own side: it runs one worker after another, and is reset in between.

serving      runs each worker, and the steps of the reset in their order. Read this first.
snapshot     puts back mpnb, `__main__`, and the standard modules that describe the process
libraries    puts back installed packages, and forgets the user's modules
process      puts back what the interpreter and the operating system keep outside Python's objects
leftovers    finds the threads, children, files and memory that a worker has left behind
user_calls   watches for calls by the user's code that are right only in a new process
exits        keeps track of whose exit handlers have run
managers     has a manager's server end its threads, so that its process can be reset too
"""
