"""The keys of recently lost pages, which tell a miss that was evicted from one that is new."""

from collections.abc import Container

from kvcache.keys import Key, Owner, Scope


class Ghosts:
    """Holds between `capacity` keys and twice as many."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._young: dict[Key, Owner] = {}
        self._old: dict[Key, Owner] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._young or key in self._old

    def add(self, key: Key, owner: Owner) -> None:
        if len(self._young) >= self._capacity:
            self._young, self._old = {}, self._young
        self._young[key] = owner

    def purge(self, scopes: Container[Scope]) -> None:
        purged = {owner for owner in {*self._young.values(), *self._old.values()} if owner.within(scopes)}
        for ghosts in (self._young, self._old) if purged else ():
            for key in [key for key, owner in ghosts.items() if owner in purged]:
                del ghosts[key]
