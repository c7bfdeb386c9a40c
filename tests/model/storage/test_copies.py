"""Copies between the device and host tiers: batches, streams, pinning, and the speed that is reported."""

import threading
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from kvcache import KvCacheConfig, LayerGroup, Tier, plan_memory
from kvcache.copies import Copy, PageHeader, Transfer
from kvcache.storage import TieredStorage
from kvcache.storage.copier import DeviceCopier
from kvcache.storage.memory import PageMemory
from tests.model.backends import GPU
from tests.model.cuda_stand_in import emulate_cuda, this_thread

HEADER = PageHeader(0, b"", b"", None, None)
CONFIG = KvCacheConfig(max_gpu_total_bytes=16 * 64, host_cache_size=16 * 64)
PLAN = plan_memory([LayerGroup("full", 64)], CONFIG)
OUT, IN = (Tier.DEVICE, Tier.HOST), (Tier.HOST, Tier.DEVICE)


def copies(tiers, slots):
    return [Copy(HEADER, tiers[0], source, tiers[1], target) for source, target in slots.items()]


@pytest.fixture
def batches(monkeypatch):
    """The stream and the sizes of each batch that a copier for a GPU queues."""
    emulate_cuda(monkeypatch, Counter())
    seen, copy = [], torch._foreach_copy_

    def watched(targets, sources, non_blocking):
        seen.append((this_thread.stream, sorted(target.nbytes // 64 for target in targets)))
        copy(targets, sources, non_blocking)

    monkeypatch.setattr(torch, "_foreach_copy_", watched)
    return seen


def emulated_memory():
    memory = PageMemory(PLAN, torch.device("cpu"))
    memory.copier = DeviceCopier(torch.device("cuda"))
    return memory


@pytest.mark.parametrize("place", ["cpu", "emulated-cuda", GPU])
def test_scattered_and_neighbouring_pages_keep_their_bytes(request, place):
    batches = request.getfixturevalue("batches") if place == "emulated-cuda" else None
    memory = PageMemory(PLAN, torch.device(place)) if batches is None else emulated_memory()
    with closing(memory):
        (pages,) = memory.device_pages
        before = pages.copy_(torch.randint(1, 256, pages.shape)).clone()
        out, back = {5: 9, 3: 7, 4: 8, 7: 11, 0: 15, 12: 1}, {7: 0, 8: 1, 9: 15, 11: 4, 15: 5, 1: 6}
        memory.copy(copies(OUT, out), memory.copier.mark())
        pages.zero_()
        memory.copy(copies(IN, back), memory.copier.mark())
        wanted = torch.zeros_like(before)
        wanted[[back[slot] for slot in out.values()]] = before[list(out)]
        assert torch.equal(pages, wanted)
    assert batches is None or [sizes for _, sizes in batches] == [[1, 1, 1, 3], [1, 1, 1, 1, 2]]


def test_each_direction_has_a_stream_and_unpinned_memory_has_others(batches):
    memory, buffer = emulated_memory(), memoryview(bytearray(64))
    for source, target in OUT, IN, (Tier.DEVICE, Tier.DISK), (Tier.DISK, Tier.DEVICE), (Tier.HOST, Tier.DISK):
        memory.copy([Copy(HEADER, source, 0, target, 0, buffer)], None)
    assert len({id(stream) for stream, _ in batches}) == len(batches) == 4


def storage_with_marks(*waits):
    """Its transfers wait for the device, each by calling one of these."""
    memory, finished = PageMemory(PLAN, torch.device("cpu")), threading.Semaphore(0)
    marks = (SimpleNamespace(synchronize=wait) for wait in waits)
    memory.copier.mark = lambda: next(marks)
    return TieredStorage(PLAN, CONFIG, "", "cpu", finished.release, memory), finished


def test_a_load_does_not_queue_behind_an_offload():
    release = threading.Event()
    storage, finished = storage_with_marks(release.wait, lambda: None)
    with closing(storage):
        offload, load = Transfer(copies(OUT, {0: 0})), Transfer(copies(IN, {1: 1}))
        storage.start(offload)
        storage.start(load)
        assert finished.acquire(timeout=10) and storage.finished() == [load]
        release.set()
        assert finished.acquire(timeout=10) and storage.finished() == [offload]
        assert not offload.failed | load.failed


def test_the_wait_for_queued_steps_is_not_the_tiers_slowness():
    storage, finished = storage_with_marks(lambda: time.sleep(1))
    with closing(storage):
        storage.start(Transfer(copies(IN, {1: 1})))
        assert finished.acquire(timeout=10)
        assert 64 / storage.load_bytes_per_s[Tier.HOST] < 0.5


def test_a_tier_that_cannot_be_pinned_whole_is_unpinned(batches, monkeypatch):
    pinned, empty = set(), torch.empty

    def register(address, size, flags):
        if pinned:
            raise RuntimeError("out of memory")
        pinned.add(address)
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.remove)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: empty(shape, dtype=dtype))
    with pytest.raises(RuntimeError, match="out of memory"):
        PageMemory(plan_memory([LayerGroup("a", 8), LayerGroup("b", 16)], CONFIG), torch.device("cuda"))
    assert not pinned
