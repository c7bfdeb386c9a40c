"""The real `Purger` over a fake disk, and the check that no crash undoes an answered purge."""

from concurrent.futures import Future

from actors.engine.purging import Purger
from kvcache import Tier
from kvcache.keys import PUBLIC_TENANT, Scope
from kvcache.purges import ACCEPTED_HEADER, HEADER, Purge, PurgeLog
from kvcache.sequence.matching import pages_of


class FakeRecords:
    """The two records of a disk. A write takes turns and may fail, and a crash loses those in flight."""

    def __init__(self, storage, rng):
        self.storage, self.rng = storage, rng
        past = PurgeLog(Purge(Scope.of(tenant), 0.002) for tenant in rng.choice(["", "ab"]))
        self.files = {header: past.encode(header) for header in (HEADER, ACCEPTED_HEADER)}
        self.writes = {header: [] for header in self.files}

    def read(self):
        finished, accepted = (PurgeLog.parse(data, header) for header, data in self.files.items())
        return finished, list(accepted)

    def accept(self, log):
        return self._write(ACCEPTED_HEADER, log)

    def finish(self, log):
        return self._write(HEADER, log)

    def turn(self):
        for header, writes in self.writes.items():
            if writes and self.rng.random() < 0.5:
                log, future = writes.pop(0)
                if self.rng.random() < self.storage.failure_rate:
                    future.set_exception(OSError("the disk is read-only"))
                else:
                    self.files[header] = log.encode(header)
                    future.set_result(None)

    def crash(self):
        self.writes = {header: [] for header in self.files}

    def _write(self, header, log):
        self.writes[header].append((log, future := Future()))
        return future


class Purges:
    """It draws from a generator of its own, and so leaves the rest of a seed's story alone."""

    def __init__(self, plan, storage, connector, rng, seen):
        self.storage, self.connector, self.rng, self.seen = storage, connector, rng, seen
        self.records = FakeRecords(storage, rng) if Tier.DISK in plan.tiers else None
        self.open = []  # Each purge's answer, and the names of the pages that it covered.
        self.unused = set()  # The scopes that no request has used since their purge.
        storage.lags = True
        if connector:  # With no record in either place, nothing is promised of a crash.
            connector.keeps_record = rng.random() < 0.5 or self.records is None

    def crash(self):
        self.seen["crashes in mid-purge"] += self.unfinished
        self.open = [(answer, names) for answer, names in self.open if _succeeded(answer)]
        self.unused.clear()
        self.storage.crash(self.rng)
        for each in filter(None, (self.records, self.connector)):
            each.crash()

    def boot(self, cache, scheduler, log, now):
        self.cache, self.seq = cache, cache.event_seq
        cache._sweeper.pages_per_sweep = self.rng.choice([1, 3, 100])
        self.purger = Purger(cache, scheduler, log, self.records, _call_now, clustered=False, started_at=now)
        self.check()
        for _, names in self.open if self.connector else ():
            assert names.isdisjoint(self.connector.store), "a purged page came back"

    @property
    def unfinished(self):
        writing = self.records is not None and any(self.records.writes.values())
        return writing or self.cache._sweeper.busy or not all(answer.done() for answer, _ in self.open)

    @property
    def stored(self):
        """The pages that could outlive a crash."""
        return [*self.storage.files.values(), *(self.connector.store.values() if self.connector else ())]

    def purge_something_stored(self, now):
        if owners := [page[0].owner for page in self.stored if page[0].owner.tenant != PUBLIC_TENANT]:
            owner = self.rng.choice(owners)
            self.purge(Scope(owner.tenant, self.rng.choice([None, owner.namespace])), now)

    def purge(self, scope, now):
        self.check()
        headers = [header for header, _ in (*self.storage.files.values(), *self.storage.undeleted.values())]
        headers += [
            page for tree in self.cache._store.trees for page in tree.pages.values() if page.announced
        ]
        if self.connector:
            headers += [page[0] for page in (self.connector.store | self.connector.undeleted).values()]
        names = {(each.group, each.key) for each in headers if each.owner.within({scope})}
        # A connector without a record is told the time again after a crash, so it needs a right one.
        clock_is_behind = not self.connector and self.rng.random() < 0.3
        answer = self.purger.submit(Purge(scope, 0.001 if clock_is_behind else now))
        answer.add_done_callback(self._count)
        self.open.append((answer, names))
        self.unused.add(scope)

    def submitted(self, request):
        if self.unused:
            owner = request.cache.owner
            self.unused = {scope for scope in self.unused if not owner.within({scope})}

    def turn(self):
        if self.records:
            self.records.turn()
        self.storage.catch_up(self.rng)

    def check(self):
        """A purged page may be served again only if a later request has computed it again."""
        events, self.seq = self.cache.events(self.seq) if self.open else (), self.cache.event_seq
        computed = {(event.group, event.key) for event in events if event.computed}
        trees = self.cache._store.trees
        for _, names in self.open:
            names -= computed
            assert not any(trees[group].find(key) for group, key in names), "a purged page came back"
        for tree in trees if self.unused else ():
            left = (page for page in tree.pages.values() if not page.purged)
            assert not any(page.owner.within(self.unused) for page in left), "a purged request left a page"

    def check_match(self, chain):
        if self.cache._sweeper.busy:
            assert not any(page.purged for page in pages_of(self.cache.match(chain))), "a purged page was hit"

    def _count(self, answer):
        self.seen["purges answered" if _succeeded(answer) else "purges refused"] += 1
        self.seen["purged pages"] += answer.result() if _succeeded(answer) else 0


def _succeeded(answer):
    return answer.done() and not answer.exception()


def _call_now(function):
    future = Future()
    future.set_result(function())
    return future
