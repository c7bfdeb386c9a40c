"""A storage whose copies take as long, and fail as often, as a test wishes."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from kvcache import Tier
from kvcache.copies import Transfer

GARBAGE = (-1, -1)


@dataclass(eq=False)
class Flight:
    transfer: Transfer
    turns_left: int
    hangs: bool
    deleted: set = field(default_factory=set)  # The files that were deleted after it began.


class FakeStorage:
    """A copy ruins its target when it starts and reads its source when it ends: the worst that one may."""

    def __init__(self, plan, rng=None):
        self.rng = rng or random.Random(0)
        self.most_turns = 0
        self.failure_rate = self.hang_rate = 0.0
        self.files = {}  # (group, key) -> (header, contents)
        self.lags = False  # Whether a delete takes until `catch_up` to reach the disk.
        self.undeleted = {}  # The files that a crash may bring back.
        self.waiting = []  # For `after_writes`: the copies that were in flight, and the call.
        self.flights = []
        self.seen = Counter()
        self._plan = plan
        self._pool_of = {group: index for index, pool in enumerate(plan.pools) for group in pool.groups}
        self._memory = defaultdict(lambda: [GARBAGE] * plan.tokens_per_block)
        self.parcels = []  # A buffer holds an index into this.

    def page(self, group, slot, tier=Tier.DEVICE):
        pool = self._pool_of[group]
        assert 0 <= slot < self._plan.pools[pool].slots[tier]
        return self._memory[tier, pool, slot]

    def start(self, transfer):
        for copy in transfer.copies:
            for tier, slot in (copy.source, copy.source_slot), (copy.target, copy.target_slot):
                assert tier is None or slot % self._plan.shards == copy.header.shard
            if copy.target in (Tier.DEVICE, Tier.HOST):
                self.page(copy.header.group, copy.target_slot, copy.target)[:] = self._garbage()
        hangs = self.rng.random() < self.hang_rate
        self.flights.append(Flight(transfer, self.rng.randint(0, self.most_turns), hangs))

    def abandon(self, transfer):
        flight = next(flight for flight in self.flights if flight.transfer is transfer)
        flight.hangs, flight.turns_left = False, self.rng.randint(0, 3)  # It goes on writing for a while.
        transfer.failed = set(range(len(transfer.copies)))

    def finished(self):
        ended = [flight for flight in self.flights if not flight.hangs and flight.turns_left <= 0]
        self.flights = [flight for flight in self.flights if flight not in ended]
        for flight in self.flights:
            flight.turns_left -= 1
        for flight in ended:
            fails = self.rng.random() < self.failure_rate
            for index, copy in enumerate(flight.transfer.copies):
                if (fails and (self.failure_rate == 1 or self.rng.random() < 0.5)) or not self._copy(copy):
                    flight.transfer.failed.add(index)
                elif copy.target is Tier.DISK and copy.header[:2] in flight.deleted:
                    self.delete(copy.header)
        return [flight.transfer for flight in ended]

    def rewrite(self, header):
        if file := self.files.get((header.group, header.key)):
            self.files[header.group, header.key] = header, file[1]

    def delete(self, header):
        if (file := self.files.pop(header[:2], None)) and self.lags:
            self.undeleted[header[:2]] = file
        for flight in self.flights:  # One thread writes and deletes, in order.
            flight.deleted.add(header[:2])

    def after_writes(self, call):
        if self.lags:
            self.waiting.append((list(self.flights), call))
        else:
            call()

    def catch_up(self, rng):
        if (self.undeleted or self.waiting) and rng.random() < 0.4:
            self.undeleted.clear()
            while self.waiting and not any(flight in self.flights for flight in self.waiting[0][0]):
                self.waiting.pop(0)[1]()

    def crash(self, rng):
        back = {name: file for name, file in self.undeleted.items() if rng.random() < 0.7}
        self.files = {name: file for name, file in (back | self.files).items() if file[0].public}
        self.flights, self.waiting, self.undeleted = [], [], {}

    def _garbage(self):
        return [GARBAGE] * self._plan.tokens_per_block

    def _copy(self, copy):
        group, name = copy.header.group, (copy.header.group, copy.header.key)
        if copy.source is Tier.DISK:
            if name not in self.files:
                return False
            contents = self.files[name][1]
        elif copy.source is None:
            contents = self.parcels[int.from_bytes(copy.buffer[:4])]
        else:
            contents = list(self.page(group, copy.source_slot, copy.source))
        if copy.target is Tier.DISK:
            self.files[name] = copy.header, contents
        elif copy.target is None:
            copy.buffer[:4] = len(self.parcels).to_bytes(4)
            self.parcels.append(contents)
        else:
            self.page(group, copy.target_slot, copy.target)[:] = contents
        ends = (tier.label if tier is not None else "buffer" for tier in (copy.source, copy.target))
        self.seen["{} to {}".format(*ends)] += 1
        return True
