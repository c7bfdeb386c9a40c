"""The device and host tiers: one uint8 tensor `[slots, page_bytes]` for each pool of each."""

from collections.abc import Sequence

import numpy as np
import torch

from kvcache.copies import Copy
from kvcache.memory_plan import MemoryPlan
from kvcache.tiers import Tier

Bytes = torch.Tensor | memoryview


class DeviceCopier:
    """Copies pages beside the model's work: on a GPU, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def mark(self) -> torch.cuda.Event | None:
        """On the engine's thread: the point in its work after which a copy may begin."""
        return torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None

    def copy(self, pairs: Sequence[tuple[Bytes, Bytes]], after: torch.cuda.Event | None) -> None:
        """Copy each pair's second into its first, and return when all is complete."""
        if self._stream is None:
            for target, source in pairs:
                np.copyto(np.asarray(target), np.asarray(source))  # Torch would take the model's threads.
            return
        with torch.cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            try:
                for target, source in pairs:
                    _tensor(target).copy_(_tensor(source), non_blocking=True)
            finally:
                self._stream.synchronize()  # Also after a failure: the slots are about to be unpinned.


class PageMemory:
    def __init__(self, plan: MemoryPlan, device: torch.device) -> None:
        self.copier = DeviceCopier(device)
        self._pinned: list[torch.Tensor] = []
        self._pages: dict[tuple[Tier, int], torch.Tensor] = {}  # By tier and group.
        for pool in plan.pools:
            for tier, place in ((Tier.DEVICE, device), (Tier.HOST, torch.device("cpu"))):
                if tier in pool.slots:
                    slots = pool.slots[tier] + (plan.scratch_slots if tier is Tier.DEVICE else 0)
                    pages = torch.empty((slots, pool.page_bytes), dtype=torch.uint8, device=place)
                    if tier is Tier.HOST and device.type == "cuda":
                        self._pin(pages)
                    self._pages.update({(tier, group): pages for group in pool.groups})
        self.pages_with_scratch = [self._pages[Tier.DEVICE, group] for group in range(len(plan.groups))]
        self.device_pages = [pages[: len(pages) - plan.scratch_slots] for pages in self.pages_with_scratch]

    def copy(self, copies: Sequence[Copy], after: torch.cuda.Event | None) -> None:
        pairs = [
            (self._end(each, each.target, each.target_slot), self._end(each, each.source, each.source_slot))
            for each in copies
        ]
        self.copier.copy(pairs, after)

    def close(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())

    def _pin(self, pages: torch.Tensor) -> None:
        # Torch's own pinned allocator rounds up to a power of two, which could nearly double the quota.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), pages.nbytes, 0))
        self._pinned.append(pages)

    def _end(self, copy: Copy, tier: Tier | None, slot: int) -> Bytes:
        if tier in (Tier.DEVICE, Tier.HOST):
            return self._pages[tier, copy.header.group][slot]
        assert copy.buffer is not None
        return copy.buffer


def _tensor(end: Bytes) -> torch.Tensor:
    if isinstance(end, torch.Tensor):
        return end
    # A peer's buffer is read-only, which torch cannot express.
    return torch.frombuffer(bytearray(end) if end.readonly else end, dtype=torch.uint8)
