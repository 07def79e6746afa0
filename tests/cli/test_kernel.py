"""The kernel that `mpnb demo`, `mpnb check --run` and the self-test drive."""

from tests.kernel import Kernel


def test_a_reader_that_falls_behind_loses_no_output_and_sees_the_cell_end():
    with Kernel(None, load=False) as kernel:
        cell = kernel.start("""
            for n in range(5000):
                display(n)
            get_ipython().kernel.iopub_thread.schedule(lambda: open("sent", "w").close())
        """)
        kernel.wait_for_file("sent")
        assert len(kernel.finish(cell).displays) == 5000
