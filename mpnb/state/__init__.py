"""What a worker is sent, besides its task.

payloads                  tasks, results and queue items, which name the globals that they need
sender, global_pickler    in the kernel: each global pickled once for a group of workers
pickled_globals           those pickles, and the snapshot of them that a task sees
containers/               long lists and dicts, packed and unpacked once while they are unchanged
receiver                  in a worker: binds them in `__main__`, and asks for those that it lacks
imports, modules/         what the cells imported, and what has changed in it since
surroundings, write_guard the conditions of a worker's imports, and what they may not do
hashes                    notices that the user's code hashes text in a worker
settings                  the table of what only C code keeps
other_picklers            code that a library pickles itself, with dill or cloudpickle
staleness                 notices a value that was changed in place after it was sent
"""
