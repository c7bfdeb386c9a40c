"""Named ranges for Nsight Systems and the torch profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.autograd import profiler

_HAS_NVTX = torch.version.cuda is not None
_UNMARKED = nullcontext()


def marked(name: str) -> AbstractContextManager[None]:
    """Mark the enclosed work in whichever profiler is recording."""
    # A profiler range costs microseconds even when nothing records it, hence the look at torch's flag.
    profiling = profiler._is_profiler_enabled
    return _ranges(name, profiling) if profiling or _HAS_NVTX else _UNMARKED


@contextmanager
def _ranges(name: str, profiling: bool) -> Iterator[None]:
    with ExitStack() as ranges:
        if _HAS_NVTX:
            torch.cuda.nvtx.range_push(name)
            ranges.callback(torch.cuda.nvtx.range_pop)
        if profiling:
            ranges.enter_context(profiler.record_function(name))
        yield
