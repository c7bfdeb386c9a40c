"""Turns what a cache reports into numbered batches for the index, and receipts into verdicts."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from kvcache.events import CacheEvent, Changes, RetentionNote, SharedRetention, Snapshot
from kvcache.retention import Retention
from router.index.records import (
    BATCH_ITEMS,
    COMPUTED,
    REMOVED,
    IndexUpdate,
    Note,
    NoteKind,
    PageId,
    Receipt,
    pack_move,
    page_id,
)

_MAX_CARRIED_CLAIMS = 65536


class Outbox:
    """A round is: add a snapshot or changes, send batches until none is left, then take the verdicts.

    A batch stays first until its receipt comes, so a caller that got none sends it again.
    """

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self.seq: int | None = None  # The last event taken. None: a snapshot is needed.
        self._epoch = ""
        self._sessions = 0
        self._number = 0
        self._queue: deque[tuple[bytes, tuple[Note, ...]]] = deque()
        self._carried: deque[Note] = deque(maxlen=_MAX_CARRIED_CLAIMS)
        self._verdicts: dict[PageId, Retention] = {}

    def __len__(self) -> int:
        return len(self._queue)

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Open a new session, which tells the index everything again."""
        self._epoch, self.seq = snapshot.epoch, snapshot.seq
        self._sessions += 1
        self._number = 0
        self._queue.append((b"", ()))  # Empty, so that it repeats no claim if it should arrive twice.
        moves = [pack_move(page_id(page.group, page.key), page.tier) for page in snapshot.pages]
        self._enqueue(moves, list(_restate(snapshot, [*self._carried, *map(_note, snapshot.notes)])))
        self._carried.clear()

    def add_changes(self, changes: Changes | None) -> None:
        """None stands for a gap in the events."""
        if changes is None or (changes.epoch, changes.after_seq) != (self._epoch, self.seq):
            self._start_over(map(_note, changes.notes) if changes else ())
            return
        self.seq = changes.seq
        self._enqueue(list(_moves(changes.events)), list(map(_note, changes.notes)))

    def add_heartbeat(self) -> None:
        if self.seq is not None and not self._queue:
            self._queue.append((b"", ()))

    def first(self, status: bytes) -> IndexUpdate:
        return IndexUpdate(
            self._replica, f"{self._epoch}.{self._sessions}", self._number, *self._queue[0], status
        )

    def settle(self, receipt: Receipt) -> None:
        """Take the receipt for the first batch."""
        if not receipt.accepted:
            self._start_over()
            return
        self._queue.popleft()
        self._number += 1
        self._verdicts.update(receipt.verdicts)
        if len(receipt.verdicts) == BATCH_ITEMS:
            self.add_heartbeat()  # More may be due.

    def take_verdicts(self) -> list[SharedRetention]:
        assert not self._queue, "a verdict is out of date while notes on its page wait to be sent"
        verdicts, self._verdicts = self._verdicts, {}
        return [SharedRetention(page[0], page[1:], retention) for page, retention in verdicts.items()]

    def _enqueue(self, moves: list[bytes], notes: list[Note]) -> None:
        move_slices = [b"".join(moves[at : at + BATCH_ITEMS]) for at in range(0, len(moves), BATCH_ITEMS)]
        note_slices = [tuple(notes[at : at + BATCH_ITEMS]) for at in range(0, len(notes), BATCH_ITEMS)]
        # Notes come after all moves, and begin in the batch that has the last of them.
        padded = [()] * (len(move_slices) - 1) + note_slices
        self._queue.extend((each or b"", some or ()) for each, some in zip_longest(move_slices, padded))

    def _start_over(self, unqueued: Iterable[Note] = ()) -> None:
        # A snapshot only seeds. A claim that the index never got must still beat other copies' seeds.
        unsent = chain(*(notes for _, notes in self._queue), unqueued)
        self._carried.extend(note for note in unsent if note.kind == NoteKind.CLAIM)
        self._queue.clear()
        self._verdicts.clear()
        self.seq = None


def _moves(events: Iterable[CacheEvent]) -> Iterator[bytes]:
    for event in events:
        page = page_id(event.group, event.key)
        if event.kind == "removed":
            yield pack_move(page, REMOVED)
        elif event.kind == "stored" or event.old_tier is not None:
            yield pack_move(page, event.tier + COMPUTED * event.computed)


def _note(note: RetentionNote) -> Note:
    kind, page = NoteKind[note.kind.upper()], page_id(note.group, note.key)
    if claim := note.claim:
        return Note(kind, page, claim.priority, claim.duration_s, renewing=claim.renewing)
    return Note(kind, page, *note.retention) if note.retention else Note(kind, page)


def _restate(snapshot: Snapshot, unsent: list[Note]) -> Iterator[Note]:
    """The retention of every page, then the claims that the index has missed, then the true references."""
    claims = [note for note in unsent if note.kind == NoteKind.CLAIM]
    claimed = {note.page for note in claims}
    held = set()
    for record in snapshot.pages:
        if record.retention == Retention():
            continue
        page = page_id(record.group, record.key)
        yield Note(NoteKind.SEED, page, *record.retention)
        if record.held:
            held.add(page)
            yield Note(NoteKind.HOLD, page)
    yield from claims
    yield from (Note(NoteKind.RELEASE, page) for page in sorted(claimed - held))
