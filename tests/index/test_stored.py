"""What commit a3444b0 left on disk and in Redis opens whole. stored/make.py made it with that commit."""

import json
import shutil
import time
from pathlib import Path

import pytest
import redis

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.engine.startup import Placement
from actors.requests import CachePolicy
from cluster.local.processes import RedisProcess
from kvcache import Tier
from router.index.follower import Follower
from router.index.mirror import Mirror
from router.index.purges import PurgeSync
from router.index.records import page_id
from router.index.redis_store import RedisStore
from tests.index.inspecting import describe
from tests.index.stored.scenario import KV_CACHE, PROMPT, PURGE, REPLICA, SCOPE, ask, fixed_model

STORED = Path(__file__).parent / "stored" / "a3444b0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fixed_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model, tmp_path):
    engines = []

    def start(*disks, clustered=False):
        """On the first of these stored folders, with the others beside it."""
        for number, disk in enumerate(disks):
            shutil.copytree(STORED / disk / "0", tmp_path / str(number))
        config = EngineConfig(model=model, kv_cache=KV_CACHE | {"disk_cache_path": tmp_path})
        engines.append(EngineCore(config, Placement(clustered=clustered)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
async def store():
    server = RedisProcess()
    with redis.Redis.from_url(server.url) as client:
        for key, (command, *arguments) in json.loads((STORED / "redis.json").read_text()).items():
            arguments = list(map(bytes.fromhex, arguments))
            if command == "ZADD":  # The replica's lease, which would have run out.
                arguments[0] = time.time() + 600
            client.execute_command(command, key, *arguments)
    yield (opened := RedisStore(server.url, SCOPE))
    await opened.close()
    server.stop()


def keys_of(engine, salt):
    return CachePolicy(tenant="acme", salt=salt).chain(engine.info.fingerprint, 16, PROMPT).keys


async def hits(engine):
    return [(await ask(engine, salt, store=False))[0] for salt in ("kept", "purged")]


async def test_its_pages_hit_with_their_priority_and_its_purge_is_not_applied_again(start):
    engine = start("present")
    records = await engine.ask(lambda cache: cache.lookup(keys_of(engine, "kept")))
    assert [(record.tier, record.retention.priority) for record in records] == [(Tier.DISK, 80)] * 2
    cached, cold = await ask(engine, "never seen")
    assert cached == 0 and len(set(cold)) > 1
    assert [await ask(engine, salt) for salt in ("kept", "purged")] == [(32, cold)] * 2
    assert (list(engine.purger.known()), engine.status.counters["disk_errors"]) == ([PURGE], 0)


@pytest.mark.parametrize(("disks", "expected"), [(["absent"], [32, 32]), (["absent", "present"], [32, 0])])
async def test_a_purge_in_its_record_on_disk_holds_for_a_folder_that_missed_it(start, disks, expected):
    assert await hits(start(*disks)) == expected


async def test_a_purge_in_its_record_in_redis_holds_for_a_disk_that_missed_it(start, store):
    engine = start("absent", clustered=True)
    await PurgeSync(store, engine.purger).once()
    assert await hits(engine) == [32, 0]


async def test_its_index_tells_the_same_replica_pages_and_retention(start, store):
    engine, mirror = start("present"), Mirror()
    await Follower(store, mirror).refresh()
    assert (list(mirror.replicas), len(mirror)) == ([REPLICA], 4)
    entries = await describe(store, [page_id(0, keys_of(engine, salt)[1]) for salt in ("kept", "purged")])
    assert [(entry.holders, entry.retention.priority) for entry in entries] == [
        ({REPLICA: Tier.DEVICE}, priority) for priority in (80, 35)
    ]
