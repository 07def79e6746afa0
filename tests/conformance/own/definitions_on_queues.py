"""A living process is sent classes and functions that it never named, and so is its sibling."""

# %%
import multiprocessing as mp


def relay(source, sink):
    for item in iter(source.get, None):
        sink.put(item() if callable(item) else item)


first, middle, last = mp.Queue(), mp.Queue(), mp.Queue()
relays = [mp.Process(target=relay, args=pair) for pair in [(first, middle), (middle, last)]]
for process in relays:
    process.start()

# %%
TABLE = {"a": 1}


class Parcel:
    def __init__(self):
        self.contents = [TABLE["a"]]


def current_rate():
    return rate


parcel = Parcel()
first.put(parcel)
parcel.contents.append("too late")
first.put(Parcel)
for rate in range(3):
    first.put(current_rate)
first.put(lambda: lambda: TABLE["a"] + 1)
answers = [last.get(timeout=60) for _ in range(6)]
assert [(type(p), p.contents) for p in answers[:2]] == [(Parcel, [1])] * 2
assert answers[2:] == [0, 1, 2, 2], answers
for queue, process in zip([first, middle], relays):
    queue.put(None)
    process.join()
