"""Writes what a released version stores, for tests/index/test_stored.py. Run it with that version's code:

git worktree add /tmp/a3444b0 a3444b0
PYTHONPATH=/tmp/a3444b0 python tests/index/stored/make.py tests/index/stored/a3444b0
"""

import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

import redis
from router.publisher import Publisher
from router.purges import PurgeSync
from scenario import KV_CACHE, PURGE, REPLICA, SCOPE, ask, fixed_model

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from cluster.local.processes import RedisProcess
from kvcache import KvCacheRetentionConfig, TokenRangeRetentionConfig
from router.index import RedisStore


def start(model, disk, clustered=False):
    kv_cache = KV_CACHE | {"disk_cache_path": disk}
    return EngineCore(EngineConfig(model=model, kv_cache=kv_cache), clustered=clustered)


def dump(url):
    """Each key with the command and the arguments, in hex, that make it again."""
    client, keys = redis.Redis.from_url(url), {}
    for key in sorted(client.keys()):
        command, read = {
            b"string": ("SET", lambda key: [client.get(key)]),
            b"list": ("RPUSH", lambda key: client.lrange(key, 0, -1)),
            b"set": ("SADD", lambda key: sorted(client.smembers(key))),
            b"hash": ("HSET", lambda key: sum(client.hgetall(key).items(), ())),
            b"zset": (
                "ZADD",
                lambda key: [part for each in client.zrange(key, 0, -1) for part in (b"0", each)],
            ),
        }[client.type(key)]
        keys[key.decode()] = [command, *(argument.hex() for argument in read(key))]
    return keys


async def make(target, scratch):
    model = fixed_model(scratch / "model")
    keep = KvCacheRetentionConfig(token_range_retention_configs=[TokenRangeRetentionConfig(priority=80)])

    absent = start(model, target / "absent")  # It is down at the purge, and keeps those pages.
    for salt in ("kept", "purged"):
        await ask(absent, salt)
    absent.close()

    server = RedisProcess()
    try:
        store, engine = RedisStore(server.url, SCOPE), start(model, target / "present", clustered=True)
        await engine.purger.purge(PURGE)
        await PurgeSync(store, engine.purger).once()
        await ask(engine, "kept", retention=keep)
        await ask(engine, "purged")  # After its purge, so these pages are good.
        publishing = asyncio.create_task(Publisher(store, REPLICA, engine).run())
        await asyncio.sleep(2)
        (target / "redis.json").write_text(json.dumps(dump(server.url), indent=1) + "\n")
        publishing.cancel()
        await asyncio.wait([publishing])
        engine.close()
        await store.close()
    finally:
        server.stop()


if __name__ == "__main__":
    shutil.rmtree(target := Path(sys.argv[1]), ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(make(target, Path(scratch)))
