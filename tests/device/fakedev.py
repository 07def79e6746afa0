"""Adds the device `"fake"` to torch. The `fake_device` fixture builds its library."""

import contextlib
import os
from types import ModuleType

import torch


class Backend(ModuleType):
    device = contextlib.nullcontext

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def manual_seed_all(self, seed):
        pass

    def _is_in_bad_fork(self):
        return False


torch.ops.load_library(os.environ["MPNB_TEST_DEVICE_LIBRARY"])
torch.utils.rename_privateuse1_backend("fake")
torch._register_device_module("fake", Backend("torch.fake"))
