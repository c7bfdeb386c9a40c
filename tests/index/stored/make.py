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

import numpy as np
import redis
from safetensors.numpy import load_file, save_file

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.requests import CachePolicy, GenerateRequest, Sampling
from cluster.local.processes import RedisProcess
from kvcache import KvCacheRetentionConfig, TokenRangeRetentionConfig
from kvcache.keys import Owner, Scope
from kvcache.purges import Purge
from router.index import RedisStore
from router.publisher import Publisher
from router.purges import PurgeSync
from tests.model.checkpoints import tiny_llama

PROMPT = list(range(3, 36))  # Two blocks and a token.
PURGE = Purge(Scope(*Owner.of("acme", "purged")), 1_700_000_000.0)
SCOPE, REPLICA = "session/saltern", "replica"


def fixed_model(folder):
    """Its weights come from arithmetic, since torch's random numbers may change with its version."""
    file = tiny_llama(folder, num_key_value_heads=1, head_dim=8) / "model.safetensors"
    weights = {}
    for index, (name, old) in enumerate(sorted(load_file(file).items())):
        steps = (np.arange(old.size, dtype=np.int64) + 1000 * index) ** 2 * 7919 % 1021
        weights[name] = ((steps - 510) / 2048 + (old.ndim == 1)).astype(np.float32).reshape(old.shape)
    save_file(weights, file, {"format": "pt"})
    return str(folder)


def start(model, disk, clustered=False):
    kv_cache = {"max_tokens": 256, "disk_cache_path": disk, "disk_cache_size": "1MiB"}
    return EngineCore(EngineConfig(model=model, kv_cache=kv_cache), clustered=clustered)


async def ask(engine, salt, **policy):
    """The tokens that hit, and the answer."""
    cache = CachePolicy(tenant="acme", salt=salt, **policy)
    request = GenerateRequest(PROMPT, 8, sampling=Sampling(temperature=0), cache=cache)
    updates = [update async for update in engine.stream(request)]
    return updates[0].report.cached_tokens, [token for update in updates for token in update.tokens]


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
