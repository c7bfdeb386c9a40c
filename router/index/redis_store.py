"""The index in Redis. Each call is one Lua script, so Redis orders claims and supplies the clock."""

import struct
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, TypeVar
from urllib.parse import quote

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError

from kvcache.purges import STAMP_BYTES, Purge, PurgeLog
from kvcache.retention import DEFAULT_PRIORITY, Retention
from router.index.records import (
    BATCH_ITEMS,
    LEASE_S,
    LOG_BATCHES,
    PAGE_ID_BYTES,
    IndexedReplica,
    IndexUpdate,
    Note,
    Position,
    Receipt,
)

_T = TypeVar("_T")

FORMAT_VERSION = 1
_TIMEOUT_S = 2.0
_PURGES_KEPT_S = 30 * 24 * 3600  # After the last replica has stopped reading them.
_NO_PURGES = PurgeLog().encode()
_NONE = -1  # In place of a priority or a time that is not set.
_NOTE = struct.Struct(f"<B{PAGE_ID_BYTES}sbdd?")
_RETENTION = struct.Struct("<bdd?")
_CONSTANTS = {
    "PAGE_ID_BYTES": PAGE_ID_BYTES,
    "BATCH_ITEMS": BATCH_ITEMS,
    "LOG_BATCHES": LOG_BATCHES,
    "DEFAULT_PRIORITY": DEFAULT_PRIORITY,
    "NONE": _NONE,
}


class RedisStore:
    """An `IndexStore`. The URL carries the password and TLS settings; `scope` names the deployment.

    Deployments with the same `purge_scope` share one record of purges, and nothing else.
    """

    def __init__(
        self, url: str, scope: str, *, lease_s: float = LEASE_S, purge_scope: str | None = None
    ) -> None:
        self._redis = Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 1),  # Enough to replace a connection that a restart has broken.
        )
        self._prefix = _prefix(scope)
        self._purges_key = f"{_prefix(purge_scope or scope)}purges"
        self._lease_s = lease_s
        self._scripts = {
            name: self._redis.register_script(_prelude() + _source(name))
            for name in ("publish", "read", "leave")
        }

    async def publish(self, batch: IndexUpdate) -> Receipt:
        notes = b"".join(map(_pack_note, batch.notes))
        accepted, pages, verdicts = await self._run(
            "publish", batch.replica, batch.session, batch.number, batch.moves, notes, batch.status
        )
        return Receipt(bool(accepted), dict(zip(pages, map(_unpack_retention, verdicts), strict=True)))

    async def read(self, positions: dict[str, Position]) -> list[IndexedReplica]:
        arguments = [part for name, position in positions.items() for part in (name, *position)]
        rows = await self._run("read", *arguments)
        return [
            IndexedReplica(
                name.decode(), Position(session.decode(), entries), moves if known else None, status, ms / 1e3
            )
            for name, session, entries, known, moves, status, ms in rows
        ]

    async def scan(self, replica: str, cursor: int) -> tuple[int, bytes]:
        tiers: Any
        cursor, tiers = await self._redis.hscan(f"{self._prefix}pages:{replica}", cursor, count=BATCH_ITEMS)
        return cursor, b"".join(page + tier for page, tier in tiers.items())

    async def purges(self, new: list[Purge], stamp: bytes) -> tuple[bytes, list[Purge] | None]:
        return await self._on_primary(lambda: self._merge_purges(new, stamp))

    async def _merge_purges(self, new: list[Purge], stamp: bytes) -> tuple[bytes, list[Purge] | None]:
        key = self._purges_key
        if not new:
            reads = self._redis.pipeline()
            reads.getrange(key, 0, STAMP_BYTES - 1)
            reads.expire(key, _PURGES_KEPT_S)
            if ((await reads.execute())[0] or _NO_PURGES) == stamp:
                return stamp, None

        async def merge(transaction: Any) -> PurgeLog:
            log = PurgeLog.decode(await transaction.get(key) or b"")
            transaction.multi()
            if log.merge(new):
                transaction.set(key, log.encode(), ex=_PURGES_KEPT_S)
            return log

        log: Any = await self._redis.transaction(merge, key, value_from_callable=True)
        current = log.encode()[:STAMP_BYTES]
        return current, None if current == stamp else list(log)

    async def leave(self, replica: str) -> None:
        await self._run("leave", replica)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: str, *arguments: str | bytes | int) -> Any:
        run = self._scripts[script]
        return await self._on_primary(lambda: run(keys=[self._prefix], args=[self._lease_s, *arguments]))

    async def _on_primary(self, call: Callable[[], Awaitable[_T]]) -> _T:
        """A failover may leave the old primary's connections open, and redis-py would go on using them."""
        try:
            return await call()
        except ReadOnlyError:
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            return await call()


def _prefix(scope: str) -> str:
    return f"saltern:v{FORMAT_VERSION}:{{{quote(scope, safe='')}}}:"


def _prelude() -> str:
    return "".join(f"local {name} = {value}\n" for name, value in _CONSTANTS.items()) + _source("shared")


def _source(name: str) -> str:
    return (files(__package__) / f"{name}.lua").read_text()


def _pack_note(note: Note) -> bytes:
    return _NOTE.pack(*(_NONE if field is None else field for field in note))


def _unpack_retention(packed: bytes) -> Retention:
    return Retention._make(None if field == _NONE else field for field in _RETENTION.unpack(packed))
