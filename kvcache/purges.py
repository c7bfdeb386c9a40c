"""The record of purges, which every replica, disk tier and index keeps and merges with the others'."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvcache.keys import KEY_BYTES, Key, Scope, digest

MOST_SALTS = 4096
HEADER = b"SALTPURG" + struct.pack("<I", 1)  # With the format version.
ACCEPTED_HEADER = b"SALTACPT" + struct.pack("<I", 1)  # Of a disk's log whose files may not be gone yet.
STAMP_BYTES = len(HEADER) + KEY_BYTES  # These leading bytes of an encoded log change whenever it does.
_RECORD = struct.Struct(f"<{KEY_BYTES}s{KEY_BYTES}sd")
_ALL_NAMESPACES = bytes(KEY_BYTES)


class Purge(NamedTuple):
    scope: Scope
    at: float  # Unix time. It only tells a purge from earlier ones, and is never compared with a page's age.


class PurgeLog:
    """The latest purge of each scope. To stay bounded, a tenant's many purges widen into one of it all."""

    def __init__(self, purges: Iterable[Purge] = ()) -> None:
        self._latest: dict[Key, dict[Key | None, float]] = {}  # By tenant and namespace.
        self.merge(purges)

    def __iter__(self) -> Iterator[Purge]:
        for tenant, times in self._latest.items():
            yield from (Purge(Scope(tenant, namespace), at) for namespace, at in times.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PurgeLog) and self._latest == other._latest

    def copy(self) -> "PurgeLog":
        twin = PurgeLog()
        twin._latest = {tenant: times.copy() for tenant, times in self._latest.items()}
        return twin

    def latest(self, scope: Scope) -> float:
        """Of the purges that cover this scope."""
        times = self._latest.get(scope.tenant, {})
        return max(times.get(scope.namespace, 0.0), times.get(None, 0.0))

    def news(self, purges: Iterable[Purge]) -> list[Purge]:
        return [purge for purge in purges if purge.at > self.latest(purge.scope)]

    def merge(self, purges: Iterable[Purge]) -> set[Scope]:
        """Returns the scopes that a cache with this log has yet to purge."""
        due = set()
        for scope, at in sorted(self.news(purges), key=lambda purge: purge.at):
            self._latest.setdefault(scope.tenant, {})[scope.namespace] = at
            due.add(scope)
        for tenant in {scope.tenant for scope in due}:
            times = self._latest[tenant]
            if Scope(tenant) in due:
                times = {each: at for each, at in times.items() if each is None or at > times[None]}
            if len(times) - (None in times) > MOST_SALTS:
                times = {None: max(times.values())}
                due.add(Scope(tenant))
            self._latest[tenant] = times
        return due

    def add(self, purge: Purge) -> set[Scope]:
        """`merge` a purge that is new whatever its time says: a clock may be behind, or it is sent again."""
        after = math.nextafter(self.latest(purge.scope), math.inf)
        return self.merge([Purge(purge.scope, max(purge.at, after))])

    def encode(self, header: bytes = HEADER) -> bytes:
        """The header, a hash of the records, and the records."""
        records = b"".join(
            sorted(
                _RECORD.pack(tenant, namespace or _ALL_NAMESPACES, at)
                for tenant, times in self._latest.items()
                for namespace, at in times.items()
            )
        )
        return header + digest(records) + records

    @classmethod
    def parse(cls, data: bytes, header: bytes) -> "PurgeLog":
        records = data[STAMP_BYTES:]
        if data[:STAMP_BYTES] != header + digest(records):
            raise ValueError("the record of purges is damaged, or of another version")
        rows: Iterable[tuple[Key, Key, float]] = _RECORD.iter_unpack(records)
        return cls(
            Purge(Scope(tenant, None if root == _ALL_NAMESPACES else root), at) for tenant, root, at in rows
        )

    @classmethod
    def decode(cls, data: bytes) -> "PurgeLog":
        """A damaged log is an empty one, which has every purge applied again."""
        try:
            return cls.parse(data, HEADER)
        except ValueError:
            return cls()
