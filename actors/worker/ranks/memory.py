"""The device and host tiers of several ranks, as one memory.

A page is its tensor ranks' parts one after another, and slot s lies on context rank s mod C. A part moves
between device and host within its rank, and crosses to the leader only on its way to a file or a peer.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import torch

from actors.distributed.sharding import Sharding
from actors.worker.ranks.channel import Channel
from actors.worker.ranks.executor import Executor
from kvcache import MemoryPlan, Tier
from kvcache.copies import Copy
from kvcache.storage.memory import PageMemory


class SpreadMemory(PageMemory):
    """Its tensors are the leader's own part."""

    def __init__(
        self, plan: MemoryPlan, device: torch.device, sharding: Sharding, executor: Executor
    ) -> None:
        self._sharding = sharding
        self._crew = executor
        self._channels = [link.copies for link in executor.links]
        self._lock = threading.Lock()
        each = sharding.memory(plan)
        with executor.fatal():
            for channel in self._channels:
                channel.send(each)
            super().__init__(each, device)
            try:
                for channel in self._channels:
                    channel.receive()
            except BaseException:
                self.close()
                raise

    def copy(self, copies: Sequence[Copy], after: torch.cuda.Event | None) -> None:
        """Returns when every rank has done its part. If one cannot, the replica fails."""
        if after is not None:
            # A step that has ended here is done with the pages everywhere: it ends in a sum over all ranks.
            after.synchronize()
        own, *theirs = (
            _parts(copies, replace(self._sharding, rank=rank)) for rank in range(self._sharding.ranks)
        )
        busy = [(channel, parts) for channel, parts in zip(self._channels, theirs, strict=True) if parts]
        with self._lock, self._crew.fatal():
            for channel, parts in busy:
                channel.send([part._replace(buffer=None) for part in parts])
                for buffer in _incoming(parts):
                    channel.socket.sendall(buffer)
            super().copy(own, None)
            for channel, parts in busy:
                channel.receive()
                for buffer in _outgoing(parts):
                    channel.fill(buffer)


def copy_for_leader(memory: PageMemory, plan: MemoryPlan, channel: Channel) -> None:
    """A follower's half of one `SpreadMemory.copy`."""
    parts: list[Copy] = channel.receive()
    for index, part in enumerate(parts):
        if not (_in_memory(part.source) and _in_memory(part.target)):
            size = plan.groups[part.header.group].page_bytes
            parts[index] = part._replace(buffer=memoryview(bytearray(size)))
    for buffer in _incoming(parts):
        channel.fill(buffer)
    memory.copy(parts, None)
    channel.send(None)
    for buffer in _outgoing(parts):
        channel.socket.sendall(buffer)


def _parts(copies: Sequence[Copy], sharding: Sharding) -> list[Copy]:
    """What falls to one rank, in its own slots."""
    (shard, shards), parts = sharding.context_shard, []
    for header, source, source_slot, target, target_slot, buffer in copies:
        if header.shard == shard:
            if buffer is not None:
                size = len(buffer) // sharding.tensor
                buffer = buffer[sharding.tensor_rank * size :][:size]
            parts.append(Copy(header, source, source_slot // shards, target, target_slot // shards, buffer))
    return parts


def _in_memory(tier: Tier | None) -> bool:
    return tier in (Tier.DEVICE, Tier.HOST)


def _incoming(parts: list[Copy]) -> list[memoryview]:
    return [part.buffer for part in parts if part.buffer is not None and not _in_memory(part.source)]


def _outgoing(parts: list[Copy]) -> list[memoryview]:
    return [part.buffer for part in parts if part.buffer is not None and not _in_memory(part.target)]
