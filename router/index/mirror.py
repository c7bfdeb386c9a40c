"""An ingress's copy of the index, laid out to match one prompt against all replicas at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from kvcache.keys import Key
from kvcache.tiers import Tier
from router.index.records import COMPUTED, REMOVED, IndexedReplica, Position, unpack_moves
from router.status import ReplicaStatus

# Each page has one integer, with a field for each replica: 0 if it lacks the page, else its tier plus 1.
_FIELD_BITS = 2
_FIELD = (1 << _FIELD_BITS) - 1
_SWEEP_PAGES = 8192


class Match(NamedTuple):
    """The leading blocks that a replica holds, and how many of them lie on each cold tier."""

    blocks: int = 0
    host_blocks: int = 0
    disk_blocks: int = 0


@dataclass(slots=True)
class ReplicaView:
    status: ReplicaStatus
    status_at: float
    shift: int  # Where its field lies.
    position: Position | None = None  # None until all its pages are loaded.


class Mirror:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaView] = {}
        self.version = 0  # Rises whenever `replicas` may have changed.
        self._groups: defaultdict[int, dict[Key, int]] = defaultdict(dict)
        self._retired = 0  # Fields of replicas that have gone, which some pages may still have set.
        self._sweeping = 0
        self._unswept: Iterator[tuple[dict[Key, int], Key]] = iter(())

    def __len__(self) -> int:
        return sum(map(len, self._groups.values()))

    def positions(self) -> dict[str, Position]:
        return {name: view.position for name, view in self.replicas.items() if view.position}

    def update(self, members: list[IndexedReplica], now: float) -> list[IndexedReplica]:
        """Take a reading of the index. Returns the members whose pages must all be loaded afresh."""
        self.version += 1
        continued = {member.replica for member in members if member.moves is not None}
        for name in self.replicas.keys() - continued:
            self._retired |= _FIELD << self.replicas.pop(name).shift
        for member in members:
            status, status_at = ReplicaStatus.decode(member.status), now - member.status_age_s
            if member.moves is None:
                self.replicas[member.replica] = ReplicaView(status, status_at, self._free_shift())
                continue
            view = self.replicas[member.replica]
            view.status, view.status_at, view.position = status, status_at, member.position
            self.apply(member.replica, member.moves)
        return [member for member in members if member.moves is None]

    def apply(self, replica: str, moves: bytes) -> None:
        shift = self.replicas[replica].shift
        others = ~(_FIELD << shift)
        for page, code in unpack_moves(moves):
            pages, key = self._groups[page[0]], page[1:]
            field = 0 if code == REMOVED else (code & ~COMPUTED) + 1
            if fields := pages.get(key, 0) & others | field << shift:
                pages[key] = fields
            else:
                pages.pop(key, None)

    def loaded(self, member: IndexedReplica) -> None:
        self.replicas[member.replica].position = member.position

    def sweep(self) -> bool:
        """Clear a slice of what departed replicas left behind. False once there is nothing to do."""
        if not self._sweeping:
            if not self._retired:
                return False
            self._sweeping = self._retired
            self._unswept = ((pages, key) for pages in list(self._groups.values()) for key in list(pages))
        batch = list(islice(self._unswept, _SWEEP_PAGES))
        for pages, key in batch:
            if fields := pages.get(key, 0) & ~self._sweeping:
                pages[key] = fields
            else:
                pages.pop(key, None)
        if len(batch) < _SWEEP_PAGES:
            self._retired &= ~self._sweeping
            self._sweeping = 0
        return True

    def match(self, keys: Sequence[Key], group: int = 0) -> dict[str, Match]:
        """By replica, leaving out those that lack the first block.

        Work is done only where a replica's field differs from its field in the block before.
        """
        pages = self._groups[group]
        first = pages.get(keys[0], 0) if keys else 0
        names = {view.shift: name for name, view in self.replicas.items() if first >> view.shift & _FIELD}
        matching = sum(_FIELD << shift for shift in names)
        tallies = {shift: [0] * len(Tier) for shift in names}
        since = dict.fromkeys(names, 0)
        previous = first
        for block, fields in enumerate([*map(pages.get, keys), None]):
            if fields == previous:
                continue
            fields = fields or 0
            changed = (fields ^ previous) & matching
            while changed:
                shift = (changed.bit_length() - 1) // _FIELD_BITS * _FIELD_BITS
                changed &= (1 << shift) - 1
                tallies[shift][(previous >> shift & _FIELD) - 1] += block - since[shift]
                since[shift] = block
                if not fields >> shift & _FIELD:
                    matching ^= _FIELD << shift
            if not matching:
                break
            previous = fields
        return {names[shift]: Match(since[shift], host, disk) for shift, (_, host, disk) in tallies.items()}

    def tier_plus_one(self, replica: str, group: int, keys: Sequence[Key], block: int) -> int:
        """Of a block's page on a replica. 0 if it lacks the page."""
        return self._groups[group].get(keys[block], 0) >> self.replicas[replica].shift & _FIELD

    def _free_shift(self) -> int:
        taken = self._retired | sum(_FIELD << view.shift for view in self.replicas.values())
        return next(shift for shift in count(0, _FIELD_BITS) if not taken >> shift & _FIELD)
