"""Says what counts in libraries' values, where their pickles also show how they are laid out.

Equal frames can have other blocks, equal arrays other strides, and equal tensors other storages.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

Parts = tuple[object, ...]


def _bytes_of(array: object) -> memoryview:
    flat = sys.modules["numpy"].ascontiguousarray(array).reshape(-1)
    return memoryview(flat.view("uint8") if flat.nbytes else b"")


def _array(array: Any) -> Parts | None:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap):  # A subclass may hold more, as a mask.
        return None
    contents = array.ravel().tolist() if array.dtype.hasobject else _bytes_of(array)
    return "array", str(array.dtype), array.shape, contents


def _tensor(tensor: Any) -> Parts:
    torch = sys.modules["torch"]
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    contents: object
    if plain.layout != torch.strided:
        sparse = plain.to_sparse_coo().coalesce()
        contents = sparse.indices(), sparse.values()
    elif plain.is_quantized:
        contents = plain.dequantize()
    else:
        flat = plain.clone(memory_format=torch.contiguous_format).reshape(-1)
        contents = _bytes_of(flat.view(torch.uint8).numpy())
    kind = str(tensor.dtype), str(tensor.layout), tensor.device.type, tensor.requires_grad
    return "tensor", type(tensor), kind, tuple(tensor.shape), contents, vars(tensor)


def _column(values: Any) -> Parts:
    """Return what counts in the `array` of a column or an index."""
    if hasattr(values, "categories"):
        return "category", values.categories, values.ordered, values.codes
    if hasattr(values, "asi8"):  # Times.
        return str(values.dtype), values.asi8
    is_numpys = hasattr(values.dtype, "numpy_dtype") and hasattr(values, "_ndarray")
    return str(values.dtype), values.to_numpy(dtype=None if is_numpys else object)


def _index(index: Any) -> Parts:
    contents = index.tolist() if index.nlevels > 1 else _column(index.array)
    return "index", list(index.names), getattr(index, "freqstr", None), contents


def _series(series: Any) -> Parts:
    return "series", series.name, series.index, _column(series.array), *_extras(series)


def _frame(frame: Any) -> Parts:
    columns = [_column(column.array) for _, column in frame.items()]
    return "frame", frame.columns, frame.index, columns, *_extras(frame)


def _extras(table: Any) -> Parts:
    """Return a frame's or a series' attributes, with those that a subclass has added."""
    if type(table).__module__.partition(".")[0] == "pandas":
        return (table.attrs,)
    return table.attrs, type(table), [getattr(table, name, None) for name in table._metadata]


def _generator(module: str, name: str) -> Callable[[Any], Parts | None]:
    """Make a rule that knows a module's global generator by name, as each worker has its own."""
    return lambda value: (module,) if value is getattr(sys.modules[module], name) else None


def _no_data(_value: object) -> Parts:
    return ("no data",)


# By a class's top-level package and its name. A rule that returns None leaves the value to pickle.
_RULES: dict[str, Callable[[Any], Parts | None]] = {
    "numpy.ndarray": _array,
    "numpy.generic": lambda scalar: ("scalar", sys.modules["numpy"].asarray(scalar)),
    "numpy.RandomState": _generator("numpy.random.mtrand", "_rand"),
    "random.Random": _generator("random", "_inst"),
    "torch.Tensor": _tensor,
    "pandas.DataFrame": _frame,
    "pandas.Series": _series,
    "pandas.Index": _index,
    "numba.Dispatcher": lambda compiled: ("numba", compiled.py_func),
    "enum.Enum": lambda member: (type(member), member._name_, member._value_),
    "_thread.lock": _no_data,
    "_thread.RLock": _no_data,
    "multiprocessing.SemLock": _no_data,
    "logging.Logger": _no_data,
    "loguru.Logger": _no_data,
    "tqdm.tqdm": _no_data,
}


def rule_for(kind: type) -> Callable[[Any], Parts | None] | None:
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((_RULES[name] for name in names if name in _RULES), None)
