"""Tiny items that are written several at a time arrive one by one, whole and in order."""

from tests.kernel import posix_only


def test_a_backlog_of_mixed_items_from_two_processes(any_kernel):
    any_kernel.run("""
        def item(sender, n):
            return sender, n, "x" * (70_000 if n % 2500 == 0 else n % 700 if n % 7 == 0 else 0)
        def produce(items, sender):
            for n in range(8000):
                items.put(item(sender, n))
        items = mp.JoinableQueue()
        processes = [mp.Process(target=produce, args=(items, sender)) for sender in range(2)]
        for process in processes:
            process.start()
        got = [(items.get(), items.task_done())[0] for _ in range(16_000)]
        items.join()
        for sender, process in enumerate(processes):
            process.join()
            assert [i for i in got if i[0] == sender] == [item(sender, n) for n in range(8000)]
        assert items.empty()
    """)


def test_a_process_ends_unread_if_a_pipe_would_hold_its_items_without_mpnb(any_kernel):
    any_kernel.run("""
        import pickle
        count = 64_000 // (4 + len(pickle.dumps(1000))) if sys.platform == "linux" else 300
        def produce(items):
            for n in range(count):
                items.put(1000 + n)
        items = mp.Queue()
        process = mp.Process(target=produce, args=(items,))
        process.start()
        process.join()
        assert [items.get() for _ in range(count)] == list(range(1000, 1000 + count))
    """)


def test_readers_that_share_a_bounded_queue_get_each_item_once(any_kernel):
    any_kernel.run("""
        def consume(items):
            return list(iter(items.get, None))
        def produce(items):
            for item in [*range(6000), None, None]:
                items.put(item)
        items, theirs = mp.Queue(50), mp.Queue()
        mp.Process(target=produce, args=(items,)).start()
        mp.Process(target=lambda: theirs.put(consume(items))).start()
        assert sorted(consume(items) + theirs.get()) == list(range(6000))
        assert items.empty() and not items.full()
    """)


@posix_only
def test_an_item_that_comes_in_pieces_or_never_is_read_as_without_mpnb(kernel):
    kernel.run("""
        import pickle, struct
        data, items = pickle.dumps("whole"), mp.Queue()
        short, long = struct.pack("!i", len(data)) + data, struct.pack("!iQ", -1, len(data)) + data
        def finish(rest):
            until(lambda: not items._reader.poll())
            os.write(items._writer.fileno(), rest)
        for message, cut in (short, 2), (short, 4), (short, 9), (long, 6):
            items._sem.acquire()
            os.write(items._writer.fileno(), message[:cut])
            threading.Thread(target=finish, args=(message[cut:],)).start()
            assert items.get() == "whole"
        items._writer.close()
        assert type(error_of(items.get)) is type(error_of(items.get)) is EOFError
        items.close()
        assert type(error_of(items.get)) is ValueError
    """)
