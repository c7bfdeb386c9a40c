"""A forward pass recorded as a list of kernel calls, so that a step costs Python one call."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from actors.backends.cpu.library import Op


class Recording:
    """Operations over arrays of a fixed number of rows. A replay may use fewer."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.ops: list[Op] = []
        self._arrays: list[Tensor] = []  # Operations hold only their addresses.
        self._unused: defaultdict[int, list[Tensor]] = defaultdict(list)

    def allocate(self, width: int) -> Tensor:
        """An array that later operations reuse once the model drops it, so that layers share a few."""
        unused = self._unused[width]
        if not unused:
            self._arrays.append(torch.empty(self.rows, width, dtype=torch.float32))
            unused.append(self._arrays[-1])
        array = unused.pop()
        lent = array.view_as(array)
        weakref.finalize(lent, unused.append, array)
        return lent
