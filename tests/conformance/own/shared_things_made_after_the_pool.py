"""Locks, queues, values and pipes reach a living pool, as globals and as arguments."""

# %%
import multiprocessing as mp

pool = mp.Pool(2)

# %%
total, results = mp.Value("i", 0), mp.Queue()
receiver, sender = mp.Pipe(duplex=False)


def add(n, lock):
    with lock:
        total.value += n
        sender.send(n)
    results.put(n)


lock = mp.Lock()
pool.starmap(add, [(n, lock) for n in range(10)], chunksize=1)
assert total.value == 45
assert sorted(results.get(timeout=30) for _ in range(10)) == list(range(10))
assert sorted(receiver.recv() for _ in range(10)) == list(range(10))
pool.close()
pool.join()

# %%
# Whatever context made the lock, and although only the process's arguments hold it.
process = mp.get_context("spawn").Process(target=add, args=(5, mp.Lock()))
process.start()
process.join()
assert total.value == 50

# %%
# The process's end is the only one left, so its exit is an end of file.
receiver, sender = mp.Pipe(duplex=False)
process = mp.Process(target=lambda end: end.send("last"), args=(sender,))
process.start()
sender.close()
assert receiver.recv() == "last"
try:
    receiver.recv()
except EOFError:
    process.join()
assert process.exitcode == 0
