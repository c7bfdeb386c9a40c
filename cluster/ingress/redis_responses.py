"""Stored responses in Redis. Each call is one script, so Redis orders them and supplies the clock."""

from importlib.resources import files
from typing import Any
from urllib.parse import quote

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, ReadOnlyError

from cluster.api.settings import StoreSettings
from cluster.api.store.client import TIMEOUT_S
from cluster.api.store.contract import RECORD_BYTES, RUNNING_S, Entry
from kvcache.keys import Key, Owner, Scope

FORMAT_VERSION = 1


class RedisResponses:
    """A `ResponseStore`. Deployments with the same `scope` share their responses."""

    def __init__(self, url: str, scope: str, settings: StoreSettings) -> None:
        self._redis = Redis.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 1),  # Enough to replace a connection that a restart has broken.
            max_connections=2**16,  # The limit on open requests is the bound.
        )
        self._prefix = f"saltern:responses:v{FORMAT_VERSION}:{{{quote(scope, safe='')}}}"
        constants = {
            "RECORD_BYTES": RECORD_BYTES,
            "RUNNING_S": RUNNING_S,
            "QUOTA": settings.quota,
            "LIFETIME_S": settings.lifetime_s,
            "TRUSTED": str(settings.trust_redis_persistence).lower(),
        }
        prelude = "".join(f"local {name} = {value}\n" for name, value in constants.items())
        self._script = self._redis.register_script(
            prelude + (files(__package__) / "responses.lua").read_text()
        )

    async def reserve(self, owner: Owner, name: str, parent: str) -> bool:
        return await self._add(owner.tenant, "reserve", name, owner.namespace.hex(), parent)

    async def fill(self, tenant: Key, name: str, turn: bytes, reply: bytes) -> bool:
        return await self._add(tenant, "fill", name, turn, reply)

    async def find(self, tenant: Key, name: str) -> Entry | None:
        found = await self._run(tenant, "find", name)
        return Entry(bytes.fromhex(found[0].decode()), *found[1:]) if found else None

    async def reply(self, tenant: Key, name: str) -> bytes | None:
        return await self._run(tenant, "reply", name) or None

    async def history(self, tenant: Key, name: str) -> list[bytes] | None:
        turns = await self._run(tenant, "history", name)
        return turns[::-1] if turns else None

    async def delete(self, tenant: Key, name: str) -> bool:
        return bool(await self._run(tenant, "delete", name))

    async def purge(self, scope: Scope) -> None:
        await self._run(scope.tenant, "purge", (scope.namespace or b"").hex())

    async def close(self) -> None:
        await self._redis.aclose()

    async def _add(self, tenant: Key, *arguments: str | bytes) -> bool:
        try:
            return bool(await self._run(tenant, *arguments))
        except OutOfMemoryError:  # That is no outage: it still reads and deletes.
            return False

    async def _run(self, tenant: Key, *arguments: str | bytes) -> Any:
        keys = [f"{self._prefix}:{tenant.hex()}:{key}" for key in ("records", "deadlines", "owners")]
        try:
            return await self._script(keys, arguments)
        except ReadOnlyError:  # A failover has left the old primary's connections open.
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            return await self._script(keys, arguments)
