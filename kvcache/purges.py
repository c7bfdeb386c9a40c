"""The record of purges, which every replica, disk tier and index keeps and merges with the others'."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvcache.keys import KEY_BYTES, Key, Scope, digest

MOST_SALTS = 4096
_HEADER = b"SALTPURG" + struct.pack("<I", 1)  # With the format version.
_RECORD = struct.Struct(f"<{KEY_BYTES}s{KEY_BYTES}sd")
_ALL_NAMESPACES = bytes(KEY_BYTES)


class Purge(NamedTuple):
    scope: Scope
    at: float  # Unix time. It only tells a purge from earlier ones, and is never compared with a page's age.


class PurgeLog:
    """The latest purge of each scope. To stay bounded, a tenant's many purges widen into one of it all."""

    def __init__(self, purges: Iterable[Purge] = ()) -> None:
        self._latest: dict[Scope, float] = {}
        self.merge(purges)

    def __iter__(self) -> Iterator[Purge]:
        return (Purge(scope, at) for scope, at in self._latest.items())

    def latest(self, scope: Scope) -> float:
        """Of the purges that cover this scope."""
        return max(self._latest.get(scope, 0.0), self._latest.get(Scope(scope.tenant), 0.0))

    def news(self, purges: Iterable[Purge]) -> list[Purge]:
        return [purge for purge in purges if purge.at > self.latest(purge.scope)]

    def merge(self, purges: Iterable[Purge]) -> set[Scope]:
        """Returns the scopes that a cache with this log has yet to purge."""
        due = set()
        for scope, at in sorted(self.news(purges), key=lambda purge: purge.at):
            self._latest[scope] = at
            due.add(scope)
        if due:
            self._drop_covered()
            salts = Counter(scope.tenant for scope in self._latest if scope.namespace)
            for tenant in (tenant for tenant, count in salts.items() if count > MOST_SALTS):
                self._latest[Scope(tenant)] = max(
                    at for each, at in self._latest.items() if each.tenant == tenant
                )
                due.add(Scope(tenant))
            self._drop_covered()
        return due

    def encode(self) -> bytes:
        """The header, a hash of the records, and the records."""
        rows = ((scope.tenant, scope.namespace or _ALL_NAMESPACES, at) for scope, at in self._latest.items())
        records = b"".join(sorted(_RECORD.pack(*row) for row in rows))
        return _HEADER + digest(records) + records

    @classmethod
    def decode(cls, data: bytes) -> "PurgeLog":
        """A damaged log is an empty one, which has every purge applied again."""
        records = data[STAMP_BYTES:]
        if data[:STAMP_BYTES] != _HEADER + digest(records):
            return cls()
        rows: Iterable[tuple[Key, Key, float]] = _RECORD.iter_unpack(records)
        return cls(
            Purge(Scope(tenant, None if root == _ALL_NAMESPACES else root), at) for tenant, root, at in rows
        )

    def _drop_covered(self) -> None:
        self._latest = {
            scope: at
            for scope, at in self._latest.items()
            if scope.namespace is None or at > self._latest.get(Scope(scope.tenant), 0.0)
        }


STAMP_BYTES = len(_HEADER) + KEY_BYTES  # These leading bytes of an encoded log change whenever it does.
