"""What mpnb ignores for itself leaves the notebook's warnings as they were."""

import warnings

import pytest

from mpnb.base.warning_filters import warning_ignored
from tests.kernel import needs_torch


def test_only_that_warning_is_ignored_and_a_filter_added_meanwhile_stays():
    with warnings.catch_warnings():
        warnings.resetwarnings()
        with warning_ignored("quiet (really)"):
            warnings.filterwarnings("error", "loud")
            warnings.simplefilter("error", append=True)
            warnings.warn("quiet (really), and more", stacklevel=1)
            with pytest.raises(UserWarning):
                warnings.warn("another", stacklevel=1)
        assert [action for action, *_ in warnings.filters] == ["error", "error"]


@needs_torch
def test_a_warning_is_shown_once_though_large_tensors_arrive_in_between(kernel):
    kernel.run("""
        import torch, warnings
        def train(batch):
            warnings.warn("a small batch")
        pool = mp.Pool(1)
        pool.apply(torch.ones, [1 << 20])
    """)
    cell = kernel.run("for _ in range(3): train(pool.apply(torch.ones, [1 << 20]))")
    assert cell.output.count("UserWarning: a small batch") == 1


@needs_torch
def test_a_tensor_over_a_read_only_array_arrives_in_silence(kernel):
    kernel.run("""
        import numpy, torch
        array = numpy.arange(1 << 20)
        tensor = torch.from_numpy(array)
        array.flags.writeable = False
    """)
    cell = kernel.run("got = mp.Pool(1).apply(lambda: int(array[5] + tensor[6]))")
    assert (kernel.value("got"), cell.output) == (11, "")
