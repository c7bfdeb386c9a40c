"""Arrays with an entry for each row of the persistent batch, which grow to the highest row in use."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = TypeVar("Array", NDArray[Any], Tensor)


def grown(array: Array, size: int, fill: int = 0) -> Array:
    """The array itself if it is so long, or else a copy that is, and at least twice as long as it was."""
    if size <= len(array):
        return array
    shape = max(size, 2 * len(array)), *array.shape[1:]
    larger = array.new_full(shape, fill) if isinstance(array, Tensor) else np.full(shape, fill, array.dtype)
    larger[: len(array)] = array
    return larger
