"""Lists what is not watched, because it describes the process or follows to workers another way.

It also says which package a module or an object belongs to.
"""

from __future__ import annotations

import weakref
from types import FunctionType, MethodType
from typing import Any

from mpnb.base.host import host
from mpnb.state.modules.accessors import bases_of, module_of_class, names_of, per_type

# These packages are not watched: they serve the kernel, and not the user's computation.
KERNEL_PACKAGES = frozenset({
    "IPython", "ipykernel", "ipywidgets", "anywidget", "comm", "jupyter_client", "jupyter_core",
    "traitlets", "zmq", "tornado", "jedi", "parso", "prompt_toolkit", "matplotlib_inline",
    "stack_data", "executing", "asttokens", "pure_eval", "mpnb", "__main__", "__mp_main__",
    "debugpy", "pydevd", "pydevd_file_utils", "pydevd_plugins", "pydevd_tracing", "pydev_ipython",
    "_pydev_bundle", "_pydevd_bundle", "_pydevd_frame_eval", "_pydevd_sys_monitoring",
})  # fmt: skip

# These keep the process's threads, handles and caches in their modules, or ship code themselves.
# Only the user's functions, and names that their own code never assigns, are sent.
PROCESS_PACKAGES = frozenset({
    "sys", "os", "builtins", "threading", "multiprocessing", "multiprocess", "concurrent",
    "asyncio", "_asyncio", "signal", "selectors", "subprocess", "importlib", "zipimport", "site",
    "encodings", "linecache", "inspect", "warnings", "logging", "re", "typing", "typing_extensions",
    "copyreg", "ctypes", "weakref", "sysconfig", "platform", "_strptime", "uuid", "pdb", "bdb",
    "unittest", "psutil", "pygments", "cloudpickle", "threadpoolctl", "setuptools", "pkg_resources",
    "_distutils_hack", "_ssl", "posix", "nt", "posixpath", "ntpath", "loky", "dask", "distributed",
    "ray", "filelock", "numba", "llvmlite", "torch._dynamo", "torch._inductor", "torch._subclasses",
    "torch.fx", "torch.library", "torch._library", "joblib.externals", "joblib.executor",
    "accelerate.state", "_frozen_importlib", "_frozen_importlib_external",
})  # fmt: skip

# By module, the variables whose changes are not sent. They follow by the settings table, differ
# in each worker, or are caches.
LEFT_ALONE: dict[str, set[str]] = {
    "sys": {
        "path", "modules", "argv", "meta_path", "path_hooks", "path_importer_cache", "stdin",
        "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__", "displayhook", "last_value",
        "last_type", "last_traceback", "last_exc",
    },
    "threading": {"_active", "_limbo"},
    "_asyncio": {"_current_tasks"},
    "multiprocessing.context": {"_tls"},
    "multiprocessing.process": {"_children"},
    "multiprocessing.util": {"_finalizer_registry"},
    "builtins": {"_", "__", "___"},
    "os": {"environ", "environb"},
    "posix": {"environ"},
    "nt": {"environ"},
    "warnings": {"filters"},
    "_warnings": {"filters", "_onceregistry"},
    "_py_warnings": {"filters"},
    "random": {"_inst"},
    "tempfile": {"_name_sequence"},
    "linecache": {"cache", "_interactive_cache", "_ipython_cache"},
    "re": {"_cache", "_cache2"},
    "base64": {
        "_b32tab2", "_b32rev", "_b85chars", "_b85chars2", "_b85dec", "_a85chars", "_a85chars2",
    },
    "filecmp": {"_cache"},
    "_ctypes": {"_pointer_type_cache"},
    "sqlite3.dbapi2": {"adapters", "converters"},
    "_sqlite3": {"adapters", "converters"},
    "time": {"tzname", "timezone", "altzone", "daylight"},
    "dill._dill": {"_main_module"},
    "numpy.random.mtrand": {"_rand"},
    "numpy._core.printoptions": {"format_options"},
    "numpy._core.arrayprint": {"_format_options"},
    "numpy.core.arrayprint": {"_format_options"},
    "numpy.ma.core": {"masked_print_option"},
    "scipy.fft._pocketfft.helper": {"_config"},
    "sklearn._config": {"_threadlocal"},
    "pandas._config.config": {"_global_config"},
    "sqlalchemy.event.registry": {"_key_to_collection", "_collection_to_key"},
    "xarray.backends.file_manager": {"FILE_CACHE", "REF_COUNTS"},
    "torch": {"_GLOBAL_DEVICE_CONTEXT", "default_generator"},
    "torch._C": {"default_generator"},
    **{f"torch.{d}": {"_lazy_seed_tracker", "_queued_calls"} for d in ("cuda", "mtia", "xpu")},
    "torch._tensor_str": {"PRINT_OPTS"},
    "torch.multiprocessing": {"_sharing_strategy"},
    "torch.__future__": {
        "_overwrite_module_params_on_conversion", "_swap_module_params_on_conversion",
    },
    "matplotlib.backends": {"backend"},
    "matplotlib.backends.registry": {"backend_registry"},
    "matplotlib.pyplot": {"_backend_mod", "_REPL_DISPLAYHOOK"},
    "matplotlib.cm": {"_colormaps"},
    "matplotlib.font_manager": {"fontManager"},
    "matplotlib": {"rcParams", "rcParamsOrig", "rcParamsDefault", "colormaps"},
    "matplotlib._pylab_helpers": {"Gcf"},
}  # fmt: skip

# This registry is not watched: each worker's start changes it, and torch fills it with hundreds.
# It cannot be in `LEFT_ALONE`, since no module's variable holds it.
FINALIZERS: object = weakref.finalize._registry  # type: ignore[attr-defined]

# Instances of these packages' classes are not looked into.
_MACHINERY = KERNEL_PACKAGES - {"__main__", "__mp_main__", "traitlets"} | {
    "threading", "multiprocessing", "multiprocess", "concurrent", "asyncio", "selectors", "socket",
    "subprocess", "weakref", "_weakrefset", "logging", "importlib", "_frozen_importlib",
    "_frozen_importlib_external", "_io", "typing", "typing_extensions", "dataclasses", "inspect",
    "enum", "pathlib", "queue", "__future__", "_ctypes", "ctypes", "ast", "_pytest", "unittest",
}  # fmt: skip
_RUNNING = {
    "threading.Thread",
    "multiprocessing.process.BaseProcess",
    "multiprocessing.pool.Pool",
    "multiprocess.pool.Pool",
    "concurrent.futures.process.ProcessPoolExecutor",
    "subprocess.Popen",
    "queue.Queue",
    "_queue.SimpleQueue",
}


def package_of(module: object) -> str:
    """Return the top-level package in a module's name, or "" if it is not a name."""
    return module.partition(".")[0] if type(module) is str else ""


def describes_process(module: str) -> bool:
    """Whether this module is in one of `PROCESS_PACKAGES`."""
    return (
        package_of(module) in PROCESS_PACKAGES
        or ".".join(module.split(".")[:2]) in PROCESS_PACKAGES
    )


def home_of(value: Any) -> str:
    """Return the package that defines this function or class, or this object's class.

    A function goes by its globals, so that `functools.wraps` cannot disguise it.
    """
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is FunctionType:
        namespace = value.__globals__
        if namespace is host.main_namespace:
            return "__main__"
        return package_of(namespace.get("__name__"))
    return home_of_class(value if issubclass(type(value), type) else type(value))


def home_of_class(cls: type) -> str:
    try:
        return package_of(module_of_class(cls))
    except AttributeError:
        return ""


@per_type
def is_machinery(kind: type) -> bool:
    """Whether this class's instances are not to be looked into."""
    bases = [base for base in bases_of(kind) if base.__name__ not in ("Generic", "Protocol")]
    return not _MACHINERY.isdisjoint(map(home_of_class, bases))


@per_type
def is_running(kind: type) -> bool:
    """Whether this class's instances are threads, processes, or queues that a thread may serve."""
    return not _RUNNING.isdisjoint(names_of(kind))
