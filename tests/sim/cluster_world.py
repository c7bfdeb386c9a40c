"""Several real caches, the index's core and two mirrors, joined by a network that a seed makes unreliable."""

import random
from collections import Counter

import pytest

from kvcache import Tier
from router.index.mirror import Match, Mirror
from router.index.outbox import Outbox
from router.index.records import page_id
from router.index.state import IndexState
from tests.index.inspecting import describe_state
from tests.sim.cluster_parts import BLOCK, chain_of, compute, new_cache, retained, status

_STATUS = status().encode()
_LEASE_S = 5.0


class Replica:
    def __init__(self, name, rng):
        self.name = name
        self.cache = new_cache(
            f"{name}-{rng.random()}",
            slots=rng.randint(8, 24),
            host_cache_size=rng.choice([0, 8]),
            event_buffer_size=rng.choice([12, 4096]),
        )
        self.outbox = Outbox(name)
        self.leases = []
        self.silent_until = 0.0


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.seen = Counter()
        self.index = IndexState(_LEASE_S)
        self.replicas = [Replica(f"r{number}", rng) for number in range(rng.randint(2, 4))]
        self.mirrors = [Mirror(), Mirror()]
        self.loading = [[], []]  # For each mirror, the members that it has yet to scan.
        self.delayed = []
        # Prompts over two kinds of block, so that they share prefixes.
        self.prompts = [
            chain_of([token for _ in range(rng.randint(1, 5)) for token in [rng.randrange(2)] * BLOCK], salt)
            for salt in "abc"
            for _ in range(4)
        ]

    def run(self, steps):
        weights = {
            self.request: 20,
            self.release: 18,
            self.fetch: 4,
            self.publish: 60,
            self.follow: 15,
            self.deliver_late: 4,
            self.fall_silent: 0.5,
            self.restart: 0.3,
            self.empty_index: 0.3,
        }
        for action in self.rng.choices(list(weights), weights.values(), k=steps):
            self.advance(self.rng.expovariate(20))
            action(self.rng.choice(self.replicas))

    def advance(self, seconds):
        self.now += seconds
        for replica in self.replicas:
            replica.cache.advance(self.now)

    def request(self, replica):
        rng = self.rng
        retention = retained(
            rng.choice([10, 35, 60, 90]), rng.choice([None, 0.5, 3, 100]), rng.random() < 0.3
        )
        if lease := compute(replica.cache, rng.choice(self.prompts), rng.choice([None, retention])):
            replica.leases.append(lease)

    def release(self, replica):
        if replica.leases:
            replica.leases.pop(self.rng.randrange(len(replica.leases))).release()

    def fetch(self, replica):
        export = self.rng.choice(self.replicas).cache.export_pages(self.rng.choice(self.prompts).keys)
        while not export.done:
            self.advance(0)
        arrival = replica.cache.import_pages(export.result, urgent=True)
        while not arrival.done:
            self.advance(0)

    def publish(self, replica, faults=True):
        """One step of a publisher's round, so that requests fall between its steps."""
        outbox, cache = replica.outbox, replica.cache
        if faults and self.now < replica.silent_until:
            return
        if not outbox:
            cache.share_retention(outbox.take_verdicts())
            if outbox.seq is not None:
                outbox.add_changes(cache.changes(outbox.seq))
                self.seen["gap in the events"] += outbox.seq is None
            if outbox.seq is None:
                outbox.add_snapshot(cache.snapshot())
            outbox.add_heartbeat()
            return
        batch = outbox.first(_STATUS)
        fate = (
            self.rng.choices(["sent", "lost", "late", "receipt lost"], [12, 1, 1, 1])[0] if faults else "sent"
        )
        self.seen[fate] += 1
        if fate == "late":
            self.delayed.append(batch)
        elif fate != "lost":
            receipt = self.index.publish(batch, self.now)
            if fate == "sent":
                self.seen["refused"] += not receipt.accepted
                outbox.settle(receipt)

    def deliver_late(self, _):
        if self.delayed:
            self.index.publish(self.delayed.pop(self.rng.randrange(len(self.delayed))), self.now)

    def follow(self, _, number=None):
        """One step of a follower, so that pages move between its reading and its scans."""
        number = self.rng.randrange(len(self.mirrors)) if number is None else number
        mirror, loading = self.mirrors[number], self.loading[number]
        if loading:
            member = loading.pop()
            mirror.apply(member.replica, self.index.scan(member.replica))
            mirror.loaded(member)
        else:
            loading += mirror.update(self.index.read(mirror.positions(), self.now), self.now)
            self.seen["swept"] += mirror.sweep()

    def fall_silent(self, replica):
        replica.silent_until = self.now + self.rng.uniform(0, 2 * _LEASE_S)

    def restart(self, replica):
        name = self.rng.choice([replica.name, replica.name + "+"])
        self.replicas[self.replicas.index(replica)] = Replica(name, self.rng)
        self.seen["restarted"] += 1

    def empty_index(self, _):
        self.index = IndexState(_LEASE_S)
        self.seen["emptied"] += 1

    def calm_down(self, seconds):
        """Time passes without faults or requests. Each half second, everything that is due gets through."""
        for _ in range(int(2 * seconds)):
            self.advance(0.5)
            for _ in range(8):
                for replica in self.replicas:
                    self.publish(replica, faults=False)
        for number in range(len(self.mirrors)):
            for _ in range(4 * len(self.replicas)):
                self.follow(None, number)

    def check_mirrors(self):
        held = {page.key for replica in self.replicas for page in self._pages(replica)}
        for mirror in self.mirrors:
            assert mirror.replicas.keys() == {replica.name for replica in self.replicas}
            assert len(mirror) == len(held)
            for prompt in self.prompts:
                expected = {}
                for replica in self.replicas:
                    if tiers := [page.tier for page in replica.cache.lookup(prompt.keys)]:
                        expected[replica.name] = Match(len(tiers), tiers.count(Tier.HOST))
                assert mirror.match(prompt.keys) == expected

    def check_retention(self):
        copies = {}
        for replica in self.replicas:
            for page in self._pages(replica):
                copies.setdefault(page.key, {})[replica.name] = page
        for key, pages in copies.items():
            ((holders, retention),) = describe_state(self.index, [page_id(0, key)], self.now)
            assert holders == {name: page.tier for name, page in pages.items()}
            for page in pages.values():
                assert (page.retention.priority, page.retention.duration_s) == retention[:2]
                assert page.retention == pytest.approx(retention, abs=_LEASE_S), (retention, pages)
            if retention.duration_s is not None:
                referenced = any(page.held for page in pages.values())
                assert (retention.expires_in_s is None) == referenced, (retention, pages)
                self.seen["shared countdown"] += len(pages) > 1 and not referenced
                self.seen["held elsewhere"] += referenced and not all(page.held for page in pages.values())

    def _pages(self, replica):
        keys = sorted({key for prompt in self.prompts for key in prompt.keys})
        return [page for key in keys for page in replica.cache.lookup([key])]
