"""A connector that is slow, fails, hangs and lies, as often as its `FakeStorage` does."""

from concurrent.futures import Future

from tests.sim.storage import GARBAGE


class FakeConnector:
    capacity_only = False
    per_group_priorities = True

    def __init__(self, plan, storage):
        self.scheduler = self.worker = self
        self.plan, self.storage, self.rng = plan, storage, storage.rng
        self.now = 0.0
        self.keeps_record = False  # Whether its `purge` returns a future.
        self.store = {}  # (group, key) -> (header, contents, when it was saved)
        self.undeleted = {}  # Purged pages, which a crash brings back.
        self.purged_at = {}  # By scope. Saves that had begun by then store nothing.
        self.pending = {}  # Future -> [turns left, or None while it hangs; the work]

    def crash(self):
        self.store, self.undeleted, self.pending = self.undeleted | self.store, {}, {}

    def turn(self):
        for future, entry in list(self.pending.items()):
            if entry[0]:
                entry[0] -= 1
            elif entry[0] == 0:
                del self.pending[future]
                result = entry[1]()
                if self._fails():
                    future.set_exception(OSError("the store is down"))
                else:
                    future.set_result(result)

    def offer(self, wanted):
        def longest():
            size = self.plan.tokens_per_block
            for blocks in range(len(wanted.keys), 0, -1):
                groups = enumerate(self.plan.groups)
                needed = [
                    (i, wanted.keys[b])
                    for i, group in groups
                    for b in group.needed_blocks(blocks * size, size)
                ]
                if self._fails() or all(name in self.store for name in needed):
                    return blocks * size
            return 0

        return self._later(longest)

    def published(self, groups):
        if self._fails():
            raise OSError("the store is down")
        return [page for group in groups for page in group.pages]

    def purge(self, until):
        def record():
            self.undeleted = {
                name: page for name, page in self.undeleted.items() if not _covered(page, until)
            }

        self.purged_at |= {scope: min(time, self.now) for scope, time in until.items()}
        self.undeleted |= {name: page for name, page in self.store.items() if _covered(page, until)}
        self.store = {name: page for name, page in self.store.items() if not _covered(page, until)}
        return self._later(record, hangs=False) if self.keeps_record else None

    def load(self, pages):
        def fill():
            found = [self.store.get(page.header[:2]) for page in pages]
            for page, each in zip(pages, found, strict=True):
                contents = each[1] if each else [GARBAGE] * self.plan.tokens_per_block
                self.storage.page(page.header.group, page.slot)[:] = contents
            self.storage.seen["connector loads"] += any(found)
            return [each and each[0].retention for each in found]

        return self._later(fill)

    def save(self, pages):
        began = self.now

        def keep():
            for header, _, slot in pages:
                page = header, list(self.storage.page(header.group, slot)), began
                if not _covered(page, self.purged_at):
                    self.store[header[:2]] = page

        return self._later(keep)

    def abandon(self, future):
        self.pending[future][0] = self.rng.randint(0, 3)

    def _fails(self):
        return self.rng.random() < self.storage.failure_rate / 2

    def _later(self, work, hangs=True):
        if self._fails():
            raise OSError("the store is down")
        hangs &= self.rng.random() < self.storage.hang_rate
        self.pending[future := Future()] = [
            None if hangs else self.rng.randint(0, self.storage.most_turns),
            work,
        ]
        return future


def _covered(page, until):
    return any(page[0].owner.within({scope}) and page[2] <= time for scope, time in until.items())
