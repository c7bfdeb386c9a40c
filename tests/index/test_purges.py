"""The record of purges, between real engines with disk tiers and both stores."""

import pytest

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.engine.startup import Placement
from actors.requests import CachePolicy, GenerateRequest
from cluster.local.processes import RedisProcess
from kvcache.keys import Scope, tenant_key
from kvcache.purges import Purge
from router.index.embedded import EmbeddedStore
from router.index.purges import PurgeSync
from router.index.redis_store import RedisStore
from tests.model.checkpoints import tiny_llama

PURGE = Purge(Scope(tenant_key("a")), 1.0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_llama(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(params=["embedded", "redis"])
async def store(request):
    if request.param == "embedded":
        yield EmbeddedStore()
        return
    server = RedisProcess()
    yield (opened := RedisStore(server.url, "test"))
    await opened.close()
    server.stop()


@pytest.fixture
def start(model, tmp_path):
    engines = []

    def start(node):
        kv_cache = {"max_tokens": 256, "disk_cache_path": tmp_path / node, "disk_cache_size": "16MiB"}
        engines.append(EngineCore(EngineConfig(model=model, kv_cache=kv_cache), Placement(clustered=True)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


async def cached(engine, tenant, store=False):
    request = GenerateRequest(list(range(3, 36)), 1, cache=CachePolicy(tenant=tenant, store=store))
    (update,) = [update async for update in engine.stream(request)]
    return update.report.cached_tokens


async def stopped_with_pages(start, node):
    engine = start(node)
    for tenant in "ab":
        await cached(engine, tenant, store=True)
    engine.close()


async def test_a_replica_that_was_down_serves_nothing_from_disk_until_it_has_caught_up(start, store):
    await stopped_with_pages(start, "one")
    await store.purges([PURGE], b"")
    engine = start("one")
    assert [await cached(engine, tenant) for tenant in "ab"] == [0, 0]
    await PurgeSync(store, engine.purger).once()
    assert [await cached(engine, tenant) for tenant in "ab"] == [0, 32]


async def test_an_empty_index_learns_of_purges_from_a_disk_and_none_is_applied_twice(start, store):
    await stopped_with_pages(start, "down")
    witness = start("up")
    await witness.purger.purge(PURGE)
    await cached(witness, "a", store=True)
    witness.close()
    engines = [start("up"), start("down")]
    for engine in engines:
        await PurgeSync(store, engine.purger).once()
    assert [await cached(engine, "a") for engine in engines] == [32, 0]


async def test_the_record_is_sent_only_when_it_has_changed(store):
    empty, _ = await store.purges([], b"")
    assert await store.purges([], empty) == (empty, None)
    stamp, purges = await store.purges([PURGE], empty)
    assert (purges, await store.purges([], stamp), await store.purges([PURGE], stamp)) == (
        [PURGE],
        (stamp, None),
        (stamp, None),
    )
