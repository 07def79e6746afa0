"""Asks NVIDIA's driver about this process, without loading or starting the driver."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys


def _loaded_driver() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        is_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW("nvcuda.dll")
        return ctypes.WinDLL("nvcuda.dll") if is_loaded else None
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    return None


def has_context() -> bool:
    """Whether any library, such as CuPy, JAX or TensorFlow, has opened a GPU here."""
    driver, count = _loaded_driver(), ctypes.c_int()
    if not driver or driver.cuDeviceGetCount(ctypes.byref(count)):  # It fails until it is started.
        return False
    device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return True
    return False
