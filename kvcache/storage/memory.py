"""The device and host tiers: one uint8 tensor `[slots, page_bytes]` for each pool of each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from kvcache.copies import Copy
from kvcache.memory_plan import MemoryPlan
from kvcache.storage.copier import Bytes, DeviceCopier, copy_on_host
from kvcache.tiers import Tier

_IN_MEMORY = Tier.DEVICE, Tier.HOST


class PageMemory:
    def __init__(self, plan: MemoryPlan, device: torch.device) -> None:
        self.copier = DeviceCopier(device)
        self.pages_with_scratch: list[torch.Tensor] = []
        self.device_pages: list[torch.Tensor] = []
        self._pinned: list[torch.Tensor] = []
        self._pages: dict[tuple[Tier, int], torch.Tensor] = {}  # By tier and group.
        try:
            self._allocate(plan, device)
        except BaseException:
            self.close()
            raise

    def copy(self, copies: Sequence[Copy], after: torch.cuda.Event | None) -> None:
        """Return when all are complete. They are made in any order."""
        inward, outward, on_host = [], [], []
        for copy, pages in _runs(copies):
            pair = (
                self._end(copy, copy.target, copy.target_slot, pages),
                self._end(copy, copy.source, copy.source_slot, pages),
            )
            if copy.target is Tier.DEVICE:
                inward.append(pair)
            elif copy.source is Tier.DEVICE:
                outward.append(pair)
            else:
                on_host.append(pair)
        self.copier.from_device(outward, after)
        self.copier.to_device(inward, after)
        copy_on_host(on_host)

    def close(self) -> None:
        """Unpin the host tier, and let go of both. Whoever took the device's pages keeps them."""
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())
        self._pages, self.pages_with_scratch, self.device_pages = {}, [], []

    def _allocate(self, plan: MemoryPlan, device: torch.device) -> None:
        for pool in plan.pools:
            for tier, place in ((Tier.DEVICE, device), (Tier.HOST, torch.device("cpu"))):
                if tier in pool.slots:
                    slots = pool.slots[tier] + (plan.scratch_slots if tier is Tier.DEVICE else 0)
                    pages = torch.empty((slots, pool.page_bytes), dtype=torch.uint8, device=place)
                    if tier is Tier.HOST and device.type == "cuda":
                        self._pin(pages)
                    self._pages.update({(tier, group): pages for group in pool.groups})
        self.pages_with_scratch += [self._pages[Tier.DEVICE, group] for group in range(len(plan.groups))]
        self.device_pages += [pages[: len(pages) - plan.scratch_slots] for pages in self.pages_with_scratch]

    def _pin(self, pages: torch.Tensor) -> None:
        # Torch's own pinned allocator rounds up to a power of two, which could nearly double the quota.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), pages.nbytes, 0))
        self._pinned.append(pages)

    def _end(self, copy: Copy, tier: Tier | None, slot: int, pages: int) -> Bytes:
        if tier in _IN_MEMORY:
            pool = self._pages[tier, copy.header.group]
            return pool[slot] if pages == 1 else pool.narrow(0, slot, pages)
        assert copy.buffer is not None
        return copy.buffer


def _runs(copies: Sequence[Copy]) -> Iterator[tuple[Copy, int]]:
    """Pages that are neighbours in both tiers go as one: the first one's copy, and how many they are."""
    diagonals: defaultdict[tuple[object, ...], list[Copy]] = defaultdict(list)
    for copy in copies:
        if copy.source in _IN_MEMORY and copy.target in _IN_MEMORY:
            shift = copy.target_slot - copy.source_slot
            diagonals[copy.header.group, copy.source, copy.target, shift].append(copy)
        else:
            yield copy, 1
    for diagonal in diagonals.values():
        first, *rest = sorted(diagonal, key=lambda copy: copy.source_slot)
        pages = 1
        for copy in rest:
            if copy.source_slot != first.source_slot + pages:
                yield first, pages
                first, pages = copy, 0
            pages += 1
        yield first, pages
