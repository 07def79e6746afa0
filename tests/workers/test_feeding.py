"""Tiny items that are written several at a time arrive one by one, whole and in order."""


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
