"""A connector that keeps pages in a folder which several clusters share, such as a network volume."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from kvcache.config import Settings, Size
from kvcache.connector import Layout, NewPages, PageRef, Wanted
from kvcache.copies import PageHeader
from kvcache.groups import HeldBlocks, common_prefix
from kvcache.keys import Scope
from kvcache.retention import DEFAULT_PRIORITY, Priority, Retention
from kvcache.storage.copier import DeviceCopier
from kvcache.storage.io_threads import IoThreads
from kvcache.storage.volume import Volume

_MOST_UNWRITTEN_BYTES = 512 << 20
_MOST_QUEUED_CALLS = 1024
_CLOSE_S = 10.0
_RETRY_S = 10.0
_CLOCK_SKEW_S = 60.0  # Between whoever timed a purge and whoever wrote a page.


class _Due(NamedTuple):
    """A purge that has yet to be carried out. Each is an object of its own, to tell it from a later one."""

    until: float


class _Arguments(Settings):
    path: Path
    max_size: Size = Field(gt=0)
    min_priority: Priority = DEFAULT_PRIORITY


class SharedFolderConnector:
    """Both halves in one object. Files go through a buffer, so a hung volume pins no slot."""

    capacity_only = False
    per_group_priorities = True

    def __init__(self, **arguments: Any) -> None:
        self._settings = _Arguments(**arguments)
        self.scheduler = self.worker = self
        self._slots = threading.Lock()  # Held while a slot is touched, and while a future is ended.
        self._unwritten_bytes = 0
        self._purging = threading.Lock()
        self._purges: dict[Scope, _Due] = {}
        self._scan_queued = False
        self._retry_at = 0.0
        self._lanes: list[IoThreads] = []  # Each hands work only to later ones.

    def register(self, layout: Layout) -> None:
        self._layout = layout
        self._copier = DeviceCopier(layout.pages[0].device)
        page_bytes = [group.page_bytes for group in layout.groups]
        self._volume = Volume(self._settings.path, layout.fingerprint, page_bytes, self._settings.max_size)
        for name, threads in ("mark", 1), ("fetch", 4), ("stage", 1), ("share", 1):
            self._lanes.append(IoThreads(f"saltern-{name}", threads))
        self._marker, self._readers, self._stager, self._writer = self._lanes
        self._scan()  # For the marks that a crash has left.

    def offer(self, wanted: Wanted) -> Future[int]:
        if self._purges and time.monotonic() > self._retry_at:
            self._scan()
        if wanted.owner.within(self._purges):
            wanted = wanted._replace(keys=[])
        return self._start(self._readers, lambda _: self._longest(wanted))

    def published(self, groups: Sequence[NewPages]) -> list[PageRef]:
        pages = (page for group in groups for page in group.pages)
        return [page for page in pages if page.header.retention.priority >= self._settings.min_priority]

    def purge(self, until: Mapping[Scope, float]) -> Future[None]:
        def mark(_: Future[None]) -> None:
            try:
                if new := [scope for scope, time_s in until.items() if time_s == math.inf]:
                    self._volume.marks.add(new)
            finally:
                self._scan()

        with self._purging:
            for scope, time_s in until.items():
                self._purges[scope] = _Due(max(time_s, self._purges.get(scope, _Due(0.0)).until))
        return self._start(self._marker, mark)

    def _scan(self) -> None:
        with self._purging:
            if self._scan_queued:
                return
            self._scan_queued = True
            earlier = dict(self._purges)
        # By way of both lanes, so that it comes after every save that has begun.
        self._stager.calls.put(lambda: self._writer.calls.put(partial(self._delete_purged, earlier)))

    def _delete_purged(self, earlier: dict[Scope, _Due]) -> None:
        """One scan serves all the purges that are due. After a failure they stay due, and are not offered.

        It ends only those from before it was queued: a later one's saves may be waiting behind it.
        """
        with self._purging:
            due, self._scan_queued = dict(self._purges), False
        self._retry_at = time.monotonic() + _RETRY_S
        self._volume.purge({scope: each.until + _CLOCK_SKEW_S for scope, each in due.items()})
        with self._purging:
            self._purges = {
                scope: each for scope, each in self._purges.items() if earlier.get(scope) is not each
            }
        if self._purges:
            self._scan()

    def load(self, pages: Sequence[PageRef]) -> Future[list[Retention | None]]:
        return self._start(self._readers, partial(self._load, pages, self._copier.mark()))

    def save(self, pages: Sequence[PageRef]) -> Future[None]:
        return self._start(self._stager, partial(self._stage, pages, self._copier.mark()))

    def abandon(self, future: Future[Any]) -> None:
        self._end(future, TimeoutError("the shared folder is too slow"))

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_S
        for lane in self._lanes:
            lane.close(deadline)

    def _start(self, lane: IoThreads, work: Callable[[Future[Any]], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                self._end(future, work(future))
            except Exception as error:
                self._end(future, error)

        if lane.calls.qsize() < _MOST_QUEUED_CALLS:
            lane.calls.put(run)
        else:
            self.abandon(future)
        return future

    def _end(self, future: Future[Any], outcome: object) -> None:
        with self._slots:
            if future.done():
                return
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _longest(self, wanted: Wanted) -> int:
        if wanted.owner.within(self._volume.marks.read().values()):
            if time.monotonic() > self._retry_at:  # Whoever made the mark may be gone.
                self._scan()
            return 0
        size = self._layout.tokens_per_block

        @cache
        def has(group: int, block: int) -> bool:
            cached = (block + 1) * size <= wanted.matched_tokens
            return cached or self._volume.files.path_of(group, wanted.keys[block]).exists()

        groups = enumerate(self._layout.groups)
        views = [
            (group, HeldBlocks(partial(has, index), size)) for index, group in groups if not group.optional
        ]
        limit = len(wanted.keys) * size
        for group, held in views:  # These stop at the first missing file, where others search from the end.
            if group.reach_blocks(size) is None:
                limit = group.longest_prefix(held, limit)
        tokens, _ = common_prefix(views, limit)
        return tokens if tokens > wanted.matched_tokens else 0

    def _load(self, pages: Sequence[PageRef], after: Any, future: Future[Any]) -> list[Retention | None]:
        loaded: list[Retention | None] = []
        for header, _, slot in pages:
            target = self._layout.pages[header.group][slot]
            payload = memoryview(bytearray(target.nbytes))
            if (retention := self._volume.read(header.group, header.key, payload)) is None:
                break
            with self._slots:
                if future.done():
                    break
                self._copier.to_device([(target, payload)], after)
            loaded.append(retention)
        return loaded + [None] * (len(pages) - len(loaded))

    def _stage(self, pages: Sequence[PageRef], after: Any, future: Future[Any]) -> None:
        for header, _, slot in pages:
            source = self._layout.pages[header.group][slot]
            with self._slots:
                if future.done() or self._unwritten_bytes >= _MOST_UNWRITTEN_BYTES:
                    return
                payload = memoryview(bytearray(source.nbytes))
                self._copier.from_device([(payload, source)], after)
                self._unwritten_bytes += payload.nbytes
            self._writer.calls.put(partial(self._write, header, payload))

    def _write(self, header: PageHeader, payload: memoryview) -> None:
        try:
            if not header.owner.within(self._purges):  # A scan may already have gone by.
                self._volume.write(header, payload)
        finally:
            with self._slots:
                self._unwritten_bytes -= payload.nbytes
