"""A storage that copies on threads of its own: one each way for memory, and a few for files."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from kvcache.config import KvCacheConfig
from kvcache.copies import Copy, PageHeader, Transfer
from kvcache.keys import Key
from kvcache.memory_plan import MemoryPlan
from kvcache.storage.disk import DiskFolder
from kvcache.storage.io_threads import IoThreads
from kvcache.storage.memory import PageMemory
from kvcache.storage.purge_records import PurgeRecords
from kvcache.tiers import Tier

_READERS = 2
_SPEED_MEMORY = 0.8


class _Task:
    """A transfer's progress. Files go through a buffer, so a stuck read or write is touching no slot."""

    def __init__(self, transfer: Transfer, after: torch.cuda.Event | None) -> None:
        self.transfer = transfer
        self.after = after
        self.started = time.monotonic()
        self.waited_s = 0.0  # For the steps before `after`, which says nothing of a tier's speed.
        self.undone = set(range(len(transfer.copies)))
        self.parts = 0
        self.touching = 0
        self.abandoned = False


class TieredStorage:
    """Holds the bytes for a `KvCacheManager` with the same plan. `on_finished` is called from any thread."""

    def __init__(
        self,
        plan: MemoryPlan,
        config: KvCacheConfig,
        fingerprint: str,
        device: torch.device | str = "cpu",
        on_finished: Callable[[], None] = lambda: None,
        memory: PageMemory | None = None,
    ) -> None:
        self.memory = memory or PageMemory(plan, torch.device(device))
        self.pages = self.memory.device_pages  # By group: uint8 [slots, page_bytes].
        self.load_bytes_per_s: dict[Tier, float] = {}
        self.disk: DiskFolder | None = None
        self.purge_records: PurgeRecords | None = None
        self._page_bytes = [group.page_bytes for group in plan.groups]
        self._on_finished = on_finished
        self._lock = threading.Lock()
        self._tasks: dict[Transfer, _Task] = {}
        self._finished: deque[Transfer] = deque()
        self._rewrites: dict[tuple[int, Key], tuple[PageHeader, float]] = {}
        # A disk that keeps up never has more outstanding than a write, a rewrite and a delete for each slot.
        self._most_backlog = 1024 + 3 * sum(pool.slots.get(Tier.DISK, 0) for pool in plan.pools)
        self._workers: list[IoThreads | PurgeRecords] = []
        try:
            if Tier.DISK in plan.tiers:
                assert config.disk_cache_path and config.disk_cache_size
                self.disk = DiskFolder(config.disk_cache_path, fingerprint, plan, config.disk_cache_size)
            self._writer = self._lane("saltern-write", int(self.disk is not None))
            self._readers = self._lane("saltern-read", _READERS if self.disk else 0)
            self._copier = self._lane("saltern-copy", 1)
            self._loader = self._lane("saltern-load", 1)
            if self.disk:
                self.purge_records = PurgeRecords(self.disk)
                self._workers.append(self.purge_records)
        except BaseException:
            self.close()
            raise

    def scan(self) -> list[PageHeader]:
        """What an earlier run left on disk, for `KvCacheManager.restore`. Call it once, before any copy."""
        return self.disk.scan() if self.disk else []

    def start(self, transfer: Transfer) -> None:
        task = self._tasks[transfer] = _Task(transfer, self.memory.copier.mark())
        reads = [index for index, copy in enumerate(transfer.copies) if copy.source is Tier.DISK]
        writes = [index for index, copy in enumerate(transfer.copies) if copy.target is Tier.DISK]
        rest = task.undone.difference(reads, writes)
        loads = {index for index in rest if transfer.copies[index].target is Tier.DEVICE}
        parts = [(self._loader, self._copy, sorted(loads)), (self._copier, self._copy, sorted(rest - loads))]
        parts += [(self._readers, self._read, reads[start::_READERS]) for start in range(_READERS)]
        parts += [(self._writer, self._write, writes)]
        parts = [part for part in parts if part[2] and part[0].calls.qsize() < self._most_backlog]
        task.parts = len(parts)
        for lane, work, indexes in parts:
            lane.calls.put(partial(self._run, task, work, indexes))
        if not parts:
            self.abandon(transfer)

    def finished(self) -> list[Transfer]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def abandon(self, transfer: Transfer) -> None:
        with self._lock:
            if task := self._tasks.get(transfer):
                task.abandoned = True
                self._report_if_stopped(task)

    def rewrite(self, header: PageHeader) -> None:
        name = header.group, header.key
        with self._lock:
            queued = name in self._rewrites
            self._rewrites[name] = header, time.time()
        if not queued:
            self._writer.calls.put(partial(self._rewrite, name))

    def delete(self, header: PageHeader) -> None:
        assert self.disk is not None
        if self._writer.calls.qsize() < self._most_backlog:
            self._writer.calls.put(partial(self.disk.delete, header))
        else:
            self.disk.littered = True

    def after_writes(self, call: Callable[[], None]) -> None:
        """Call this, on the writer's thread, once every write and delete asked for so far has been tried."""
        if self.disk:
            self._writer.calls.put(call)
        else:
            call()

    def close(self, timeout_s: float = 5.0) -> None:
        for transfer in list(self._tasks):
            self.abandon(transfer)
        deadline = time.monotonic() + timeout_s
        if all([worker.close(deadline) for worker in self._workers]):  # noqa: C419
            self.memory.close()
            if self.disk:  # Otherwise keep the lock: the writer may wake up.
                self.disk.close()

    def _lane(self, name: str, threads: int) -> IoThreads:
        self._workers.append(lane := IoThreads(name, threads))
        return lane

    def _run(self, task: _Task, work: Callable[[_Task, list[int]], None], indexes: list[int]) -> None:
        try:
            work(task, indexes)
        finally:
            with self._lock:
                task.parts -= 1
                self._report_if_stopped(task)

    def _copy(self, task: _Task, indexes: list[int]) -> None:
        if self._touch(task, [task.transfer.copies[index] for index in indexes]):
            self._done(task, indexes)

    def _read(self, task: _Task, indexes: list[int]) -> None:
        buffer = memoryview(bytearray(max(self._page_bytes)))
        for index in indexes:
            if not task.abandoned:
                self._readers.attempt(partial(self._read_one, task, index, buffer))

    def _read_one(self, task: _Task, index: int, buffer: memoryview) -> None:
        assert self.disk is not None
        copy = task.transfer.copies[index]
        payload = buffer[: self._page_bytes[copy.header.group]] if copy.buffer is None else copy.buffer
        self.disk.files.read(copy.header.group, copy.header.key, payload)
        if copy.target is None or self._touch(task, [copy._replace(buffer=payload)]):
            self._done(task, [index])

    def _write(self, task: _Task, indexes: list[int]) -> None:
        assert self.disk is not None
        buffer = memoryview(bytearray(max(self._page_bytes)))
        for index in indexes:
            copy = task.transfer.copies[index]
            payload = buffer[: self._page_bytes[copy.header.group]]
            if not self._touch(task, [copy._replace(buffer=payload)]):
                return
            self.disk.write(copy.header, payload)
            self._done(task, [index])

    def _rewrite(self, name: tuple[int, Key]) -> None:
        assert self.disk is not None
        with self._lock:
            header, unix_time = self._rewrites.pop(name)
        self.disk.files.rewrite(header, unix_time)

    def _touch(self, task: _Task, copies: list[Copy]) -> bool:
        start = time.monotonic()
        if task.after is not None and not task.abandoned:
            task.after.synchronize()
        waited_s = time.monotonic() - start
        with self._lock:
            if task.abandoned:
                return False
            task.waited_s = max(task.waited_s, waited_s)
            task.touching += 1
        try:
            self.memory.copy(copies, None)
        finally:
            with self._lock:
                task.touching -= 1
                self._report_if_stopped(task)
        return True

    def _done(self, task: _Task, indexes: list[int]) -> None:
        with self._lock:
            task.undone.difference_update(indexes)

    def _report_if_stopped(self, task: _Task) -> None:
        if task.touching or (task.parts and not task.abandoned) or not self._tasks.pop(task.transfer, None):
            return
        task.transfer.failed = set(task.undone)
        if not task.undone:
            self._measure(task)
        self._finished.append(task.transfer)
        self._on_finished()

    def _measure(self, task: _Task) -> None:
        copies = task.transfer.copies
        source = copies[0].source
        if source and all(copy.source is source and copy.target is Tier.DEVICE for copy in copies):
            size = sum(self._page_bytes[copy.header.group] for copy in copies)
            speed = size / max(1e-6, time.monotonic() - task.started - task.waited_s)
            before = self.load_bytes_per_s.get(source, speed)
            self.load_bytes_per_s[source] = _SPEED_MEMORY * before + (1 - _SPEED_MEMORY) * speed
