"""The index's rules, in memory and on injected time. The Lua scripts of the Redis store are its twin."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kvcache.retention import DEFAULT_PRIORITY, Retention
from router.index.records import (
    BATCH_ITEMS,
    COMPUTED,
    LEASE_S,
    LOG_BATCHES,
    REMOVED,
    IndexedReplica,
    IndexUpdate,
    Note,
    NoteKind,
    PageId,
    Position,
    Receipt,
    pack_move,
    unpack_moves,
)


class _Record(NamedTuple):
    priority: int = DEFAULT_PRIORITY
    duration_s: float | None = None
    deadline: float | None = None
    renewing: bool = False

    def claimed(
        self, priority: int | None = None, duration_s: float | None = None, renewing: bool = False
    ) -> "_Record":
        if self.renewing and priority is None and duration_s is None:
            return self._replace(deadline=None)
        return _Record(self.priority if priority is None else priority, duration_s, None, renewing)


@dataclass(slots=True)
class _Replica:
    session: str
    heard_at: float
    number: int = -1
    status: bytes = b""
    entries: int = 0
    log: deque[bytes] = field(default_factory=lambda: deque(maxlen=LOG_BATCHES))
    tiers: dict[PageId, int] = field(default_factory=dict)
    holds: set[PageId] = field(default_factory=set)
    due: dict[PageId, None] = field(default_factory=dict)  # The pages whose verdict it has yet to be sent.
    sent: list[PageId] = field(default_factory=list)  # Those of the last receipt, in case that was lost.


class IndexState:
    """See `IndexStore` for the meaning of the methods."""

    def __init__(self, lease_s: float = LEASE_S) -> None:
        self._lease_s = lease_s
        self._replicas: dict[str, _Replica] = {}
        # A record outlives its deadline, up to the page's last copy, so that no stale seed revives it.
        self._records: dict[PageId, _Record] = {}

    def publish(self, batch: IndexUpdate, now: float) -> Receipt:
        for name, other in list(self._replicas.items()):
            if name != batch.replica and not self._is_live(other, now):
                self.leave(name, now)
        replica = self._replicas.get(batch.replica)
        if replica is None or replica.session != batch.session:
            if batch.number:
                return Receipt(False, {})
            self.leave(batch.replica, now)
            replica = self._replicas[batch.replica] = _Replica(batch.session, now)
        if batch.number == replica.number + 1:
            self._apply(replica, batch, now)
        elif batch.number != replica.number:
            return Receipt(False, {})
        replica.heard_at, replica.status = now, batch.status
        return Receipt(True, {page: self._retention(page, now) for page in replica.sent})

    def read(self, positions: dict[str, Position], now: float) -> list[IndexedReplica]:
        return [
            IndexedReplica(
                name,
                Position(replica.session, replica.entries),
                _moves_since(replica, positions.get(name)),
                replica.status,
                now - replica.heard_at,
            )
            for name, replica in self._replicas.items()
            if self._is_live(replica, now)
        ]

    def scan(self, name: str) -> bytes:
        tiers = self._replicas[name].tiers if name in self._replicas else {}
        return b"".join(map(pack_move, tiers, tiers.values()))

    def leave(self, name: str, now: float) -> None:
        if replica := self._replicas.pop(name, None):
            pages = [page for page in replica.tiers if page in self._records]
            self._settle({page: self._current(page, now) for page in pages}, now)

    def _is_live(self, replica: _Replica, now: float) -> bool:
        return now - replica.heard_at < self._lease_s

    def _apply(self, replica: _Replica, batch: IndexUpdate, now: float) -> None:
        before: dict[PageId, _Record] = {}
        for page, code in unpack_moves(batch.moves):
            if page in self._records:
                before.setdefault(page, self._current(page, now))
            self._move(replica, page, code, now)
        for note in batch.notes:
            before.setdefault(note.page, self._current(note.page, now))
            self._note(replica, note, now)
        self._settle(before, now)
        if batch.moves:
            replica.log.append(batch.moves)
            replica.entries += 1
        replica.number = batch.number
        replica.sent = list(islice(replica.due, BATCH_ITEMS))
        for page in replica.sent:
            del replica.due[page]

    def _move(self, replica: _Replica, page: PageId, code: int, now: float) -> None:
        if code == REMOVED:
            replica.tiers.pop(page, None)
            replica.due.pop(page, None)
            replica.holds.discard(page)
            if page in self._records and not self._holders(page):
                del self._records[page]
            return
        if page in self._records and page not in replica.tiers:
            replica.due[page] = None
            if code & COMPUTED:
                self._records[page] = self._current(page, now).claimed()
        replica.tiers[page] = code & ~COMPUTED

    def _note(self, replica: _Replica, note: Note, now: float) -> None:
        page = note.page
        if note.kind == NoteKind.CLAIM:
            self._records[page] = self._current(page, now).claimed(
                note.priority, note.duration_s, note.renewing
            )
        elif note.kind == NoteKind.SEED and page not in self._records:
            assert note.priority is not None
            deadline = None if note.expires_in_s is None else now + note.expires_in_s
            self._records[page] = _Record(note.priority, note.duration_s, deadline, note.renewing)
        if page not in replica.tiers:
            return
        replica.due[page] = None  # The cache ignored any verdict that crossed this note.
        if note.kind == NoteKind.RELEASE:
            replica.holds.discard(page)
        elif note.kind != NoteKind.SEED:
            replica.holds.add(page)

    def _settle(self, before: dict[PageId, _Record], now: float) -> None:
        """Start or stop the countdown of pages that were touched, and tell every copy what changed."""
        for page, old in before.items():
            holders = self._holders(page)
            if not holders:
                self._records.pop(page, None)
            if page not in self._records:
                continue
            record = self._current(page, now)
            if any(page in holder.holds for holder in holders):
                record = record._replace(deadline=None)
            elif record.duration_s is not None and record.deadline is None:
                record = record._replace(deadline=now + record.duration_s)
            self._records[page] = record
            if record != old:
                _notify(holders, page)

    def _holders(self, page: PageId) -> list[_Replica]:
        return [replica for replica in self._replicas.values() if page in replica.tiers]

    def _current(self, page: PageId, now: float) -> _Record:
        record = self._records.get(page)
        if record is None or (record.deadline is not None and record.deadline <= now):
            return _Record()
        return record

    def _retention(self, page: PageId, now: float) -> Retention:
        priority, duration_s, deadline, renewing = self._current(page, now)
        return Retention(priority, duration_s, None if deadline is None else deadline - now, renewing)


def _notify(holders: Iterable[_Replica], page: PageId) -> None:
    for holder in holders:
        holder.due[page] = None


def _moves_since(replica: _Replica, position: Position | None) -> bytes | None:
    if position is None or position.session != replica.session:
        return None
    behind = replica.entries - position.entries
    if not 0 <= behind <= len(replica.log):
        return None
    return b"".join(islice(replica.log, len(replica.log) - behind, None))
