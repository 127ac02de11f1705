"""Recognise DataFrames, arrays and tensors, without importing the libraries that make them."""

import sys

import numpy as np


def is_instance(value: object, module: str, name: str) -> bool:
    """Return whether the value is of a library's class. If so, that library is imported already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_frame(value: object) -> bool:
    """Return whether this is a table of pandas, or of a library that exports to Arrow."""
    speaks_arrow = hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    return speaks_arrow or is_instance(value, "pandas", "DataFrame")


def is_array(value: object) -> bool:
    """Return whether this is a NumPy or sparse array, a tensor or a Series, and not one number."""
    is_dense = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return (is_dense or hasattr(value, "toarray")) and not is_frame(value)


def is_in_memory(value: object) -> bool:
    """Return whether this is a DataFrame, an array, or a pair `(X, y)`."""
    if isinstance(value, tuple) and len(value) == 2:
        return is_frame(value[0]) or is_array(value[0]) or isinstance(value[0], list)
    return is_frame(value) or is_array(value)
