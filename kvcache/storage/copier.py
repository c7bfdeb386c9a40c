"""Copies bytes to and from a device, beside the model's work."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

Bytes = torch.Tensor | memoryview
Pairs = Sequence[tuple[Bytes, Bytes]]  # Each is a target and its source.


class DeviceCopier:
    """Its methods return when all is complete. A tensor on the host is pinned, and a memoryview is not."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The link carries both directions at once. Copies with unpinned memory are slow, and keep apart.
        routes = product([False, True], repeat=2) if device.type == "cuda" else ()
        self._streams = {route: torch.cuda.Stream(device) for route in routes}

    def mark(self) -> torch.cuda.Event | None:
        """On the engine's thread: the point in its work after which a copy may begin."""
        if not self._streams:
            return None
        event = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps.
        event.record(torch.cuda.current_stream(self._device))
        return event

    def to_device(self, pairs: Pairs, after: torch.cuda.Event | None) -> None:
        self._copy(pairs, after, inward=True)

    def from_device(self, pairs: Pairs, after: torch.cuda.Event | None) -> None:
        self._copy(pairs, after, inward=False)

    def _copy(self, pairs: Pairs, after: torch.cuda.Event | None, *, inward: bool) -> None:
        if not (self._streams and pairs):
            copy_on_host(pairs)
            return
        pinned = not any(isinstance(end, memoryview) for pair in pairs for end in pair)
        targets, sources = ([_tensor(end) for end in ends] for ends in zip(*pairs, strict=True))
        with torch.cuda.stream(stream := self._streams[inward, pinned]):
            if after is not None:
                stream.wait_event(after)
            try:
                # One call, since after each the thread must win the GIL back from the engine's.
                torch._foreach_copy_(targets, sources, non_blocking=True)
            finally:
                stream.synchronize()  # Also after a failure: the slots are about to be unpinned.


def copy_on_host(pairs: Pairs) -> None:
    for target, source in pairs:
        np.copyto(np.asarray(target), np.asarray(source))  # Torch would take the model's threads.


def _tensor(end: Bytes) -> torch.Tensor:
    if isinstance(end, torch.Tensor):
        return end
    # A peer's buffer is read-only, which torch cannot express.
    return torch.frombuffer(bytearray(end) if end.readonly else end, dtype=torch.uint8)
