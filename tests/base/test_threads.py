"""A thread of mpnb's that fails is logged, and fails whoever waits on it."""

import pytest

from mpnb.base import threads
from tests.kernel import needs_torch


def test_a_failure_is_logged_and_passed_on(caplog):
    errors = []
    threads.start("divider", lambda: 1 / 0, errors.append).join()
    [error] = errors
    assert str(error).startswith("The thread 'mpnb divider' failed: ZeroDivisionError")
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert [record.exc_info[1] for record in caplog.records] == [error.__cause__]


def test_the_user_is_told_if_no_one_waits(capsys):
    threads.start("divider", lambda: 1 / 0, None).join()
    assert "'mpnb divider' failed: ZeroDivisionError" in capsys.readouterr().err


POOL = "with mp.Pool(2) as pool: assert list(pool.imap(abs, [-1, -2])) == [1, 2]"
EXECUTOR = "with Executor(2) as pool: assert list(pool.map(abs, [-1, -2])) == [1, 2]"
LOADER = "assert list(torch.utils.data.DataLoader([1, 2], None, num_workers=1)) == [1, 2]"


@pytest.mark.parametrize(
    ("broken", "work"),
    [
        ("pools.in_kernel.dispatcher.Dispatcher._deliver", POOL),
        ("pools.in_kernel.dispatcher.Dispatcher._deliver", EXECUTOR),
        ("pools.in_kernel.submitter.Submitter._run_feeds", POOL),
        ("workers.in_kernel.worker.Worker._serve", POOL),
        ("workers.in_kernel.worker.Worker._serve", EXECUTOR),
        pytest.param("pytorch.batches.Outbox._send", LOADER, marks=needs_torch),
    ],
)
def test_whoever_waits_gets_the_error_and_the_next_run_works(kernel, broken, work):
    kernel.run("from unittest import mock" + "\nimport torch" * (work is LOADER))
    failed = kernel.fail(
        f"with mock.patch('mpnb.{broken}', side_effect=ZeroDivisionError):\n {work}"
    )
    assert "failed: ZeroDivisionError" in failed.error
    kernel.run(work)


@pytest.mark.parametrize("work", [POOL, EXECUTOR], ids=["pool", "executor"])
def test_whichever_thread_cannot_start_the_work_is_done_or_raises(kernel, work):
    kernel.run(f"""
        import itertools
        from unittest import mock
        stock, outcomes = threading.Thread.start, []
        for allowed in range(12):
            def start(thread, count=itertools.count()):
                if next(count) >= allowed:
                    raise RuntimeError("can't start new thread")
                stock(thread)
            try:
                with mock.patch("threading.Thread.start", start):
                    {work}
            except RuntimeError as error:
                outcomes.append(str(error))
        assert outcomes and all("can't start new thread" in text for text in outcomes), outcomes
    """)
    kernel.run(work)


@needs_torch
@pytest.mark.parametrize(("method", "thread"), [("send", "outbox"), ("receive", "inbox")])
def test_an_error_of_a_loaders_channel_is_no_hang(kernel, method, thread):
    kernel.run(f"""
        import errno, torch
        from unittest import mock
        from mpnb.system import Channel
        def broken(*arguments, stock=Channel.{method}):
            if threading.current_thread().name == "mpnb {thread}":
                raise OSError(errno.ENOMEM, "Cannot allocate memory")
            return stock(*arguments)
    """)
    failed = kernel.fail(f"with mock.patch.object(Channel, {method!r}, broken):\n {LOADER}")
    assert "Cannot allocate memory" in failed.error
