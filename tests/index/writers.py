"""Speaks to a store as a replica would, one batch at a time."""

from kvcache.keys import digest
from router.index.records import COMPUTED, IndexUpdate, Note, NoteKind, pack_move, page_id


def page(name, group=0):
    return page_id(group, digest(str(name).encode()))


def computed(page):
    return page, COMPUTED


def claim(page, priority=None, duration_s=None, renewing=False):
    return Note(NoteKind.CLAIM, page, priority, duration_s, None, renewing)


def hold(page):
    return Note(NoteKind.HOLD, page)


def release(page):
    return Note(NoteKind.RELEASE, page)


def seed(page, *retention):
    return Note(NoteKind.SEED, page, *retention)


class Writer:
    def __init__(self, store, name, session="first"):
        self.store = store
        self.last = IndexUpdate(name, session, -1)

    def batch(self, *items):
        """Items are notes, and moves as (page, code)."""
        moves = b"".join(pack_move(*item) for item in items if not isinstance(item, Note))
        notes = tuple(item for item in items if isinstance(item, Note))
        self.last = self.last._replace(number=self.last.number + 1, moves=moves, notes=notes)
        return self.last

    async def send(self, *items):
        receipt = await self.store.publish(self.batch(*items))
        assert receipt.accepted
        return receipt.verdicts
