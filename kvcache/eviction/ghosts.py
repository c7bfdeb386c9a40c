"""The keys of recently lost pages, which tell a miss that was evicted from one that is new."""

from kvcache.keys import Key
from kvcache.page import Holding


class Ghosts:
    """Holds between `capacity` keys and twice as many. Those of a purged holding no longer count."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._young: dict[Key, Holding] = {}
        self._old: dict[Key, Holding] = {}

    def __contains__(self, key: Key) -> bool:
        holding = self._young.get(key) or self._old.get(key)
        return holding is not None and not holding.purged

    def add(self, key: Key, holding: Holding) -> None:
        if holding.purged:  # Or a large purge would push out the ghosts of other tenants.
            return
        if len(self._young) >= self._capacity:
            self._young, self._old = {}, self._young
        self._young[key] = holding
