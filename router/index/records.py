"""The plain data that passes between replicas, the index and ingresses."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from kvcache.keys import KEY_BYTES, Key
from kvcache.retention import Retention

BATCH_ITEMS = 1024  # The most moves, notes or verdicts in one call, so that no call holds Redis up.
LOG_BATCHES = 256  # How far a reader may fall behind a replica before it must load all its pages again.
LEASE_S = 5.0  # A replica that has been silent for this long is dead.

PageId = bytes  # One byte of layer group, then the block's key.
PAGE_ID_BYTES = 1 + KEY_BYTES

# A move is a page id and one byte: the tier that now holds the page, or one of these.
REMOVED = 3
COMPUTED = 4  # Added to the tier when a request made the page.
MOVE_BYTES = PAGE_ID_BYTES + 1
_MOVE = struct.Struct(f"{PAGE_ID_BYTES}sB")


def page_id(group: int, key: Key) -> PageId:
    return bytes((group,)) + key


def pack_move(page: PageId, code: int) -> bytes:
    return _MOVE.pack(page, code)


def unpack_moves(moves: bytes) -> Iterator[tuple[PageId, int]]:
    return _MOVE.iter_unpack(moves)


class NoteKind(IntEnum):
    CLAIM = 0  # Also takes a reference.
    HOLD = 1
    RELEASE = 2
    SEED = 3  # What a copy remembers. It counts only if the index has no retention for the page.


class Note(NamedTuple):
    kind: NoteKind
    page: PageId
    priority: int | None = None
    duration_s: float | None = None
    expires_in_s: float | None = None
    renewing: bool = False


class IndexUpdate(NamedTuple):
    """One write of a replica. Number 0 opens a session, and forgets all that the replica said before."""

    replica: str
    session: str
    number: int
    moves: bytes = b""
    notes: tuple[Note, ...] = ()
    status: bytes = b""


class Receipt(NamedTuple):
    """A batch is refused if it does not follow the last one. The replica then opens a new session."""

    accepted: bool
    verdicts: dict[PageId, Retention]


class Position(NamedTuple):
    """A place in a replica's log, which has one entry for each batch with moves."""

    session: str
    entries: int


class IndexedReplica(NamedTuple):
    """A live replica, and its moves since the reader's position: None if they cannot be told."""

    replica: str
    position: Position
    moves: bytes | None
    status: bytes
    status_age_s: float
