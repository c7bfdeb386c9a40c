"""A connector that is slow, fails, hangs and lies, as often as its `FakeStorage` does."""

from concurrent.futures import Future

from tests.sim.storage import GARBAGE


class FakeConnector:
    capacity_only = False
    per_group_priorities = True

    def __init__(self, plan, storage):
        self.scheduler = self.worker = self
        self.plan, self.storage, self.rng = plan, storage, storage.rng
        self.store = {}  # (group, key) -> (header, contents)
        self.pending = {}  # Future -> [turns left, or None while it hangs; the work]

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
        self.store = {name: page for name, page in self.store.items() if not page[0].owner.within(until)}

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
        def keep():
            for header, _, slot in pages:
                self.store[header[:2]] = header, list(self.storage.page(header.group, slot))

        return self._later(keep)

    def abandon(self, future):
        self.pending[future][0] = self.rng.randint(0, 3)

    def _fails(self):
        return self.rng.random() < self.storage.failure_rate / 2

    def _later(self, work):
        if self._fails():
            raise OSError("the store is down")
        hangs = self.rng.random() < self.storage.hang_rate
        self.pending[future := Future()] = [
            None if hangs else self.rng.randint(0, self.storage.most_turns),
            work,
        ]
        return future
