"""Publishers and a follower, running over real caches in real time."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager, suppress

import pytest
import redis

from cluster.local.processes import RedisProcess
from router.index.embedded import EmbeddedStore
from router.index.follower import Follower
from router.index.mirror import Mirror
from router.index.publisher import Publisher
from router.index.records import page_id
from router.index.redis_store import RedisStore
from tests.index.inspecting import describe
from tests.sim.cluster_parts import chain_of, compute, new_cache, retained, status

PROMPT, OTHER = chain_of(range(8)), chain_of(range(100, 108))


class Source:
    def __init__(self, name):
        self._cache = new_cache(name)
        self.between_steps = asyncio.Event()
        self.between_steps.set()

    @property
    def cache(self):
        self._cache.advance(time.monotonic())
        return self._cache

    def priorities(self, chain):
        return [record.retention.priority for record in self.cache.lookup(chain.keys)]

    async def changes(self, after_seq):
        await self.between_steps.wait()
        return self.cache.changes(after_seq)

    async def snapshot(self):
        return self.cache.snapshot()

    async def share_retention(self, verdicts):
        self.cache.share_retention(verdicts)

    def status(self):
        return status()


@asynccontextmanager
async def running(store):
    """Two replicas that both hold `PROMPT`, and a mirror that knows it."""
    a, b, mirror = Source("a"), Source("b"), Mirror()
    for source in (a, b):
        compute(source.cache, PROMPT).release()
    parts = (Publisher(store, "a", a), Publisher(store, "b", b), Follower(store, mirror))
    tasks = [asyncio.create_task(part.run()) for part in parts]
    try:
        await until(lambda: mirror.match(PROMPT.keys).keys() == {"a", "b"})
        yield a, b, mirror
        assert not any(task.done() for task in tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def until(condition, timeout_s=10):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_claim_reaches_the_other_copy_within_a_second_and_lasts_from_the_last_release(store):
    async with running(store) as (a, b, _):
        lease = compute(a.cache, PROMPT, retained(80, 0.3))
        await until(lambda: b.priorities(PROMPT) == [80, 80], timeout_s=1)
        await asyncio.sleep(0.5)
        assert b.priorities(PROMPT) == [80, 80]
        lease.release()
        await until(lambda: a.priorities(PROMPT) == b.priorities(PROMPT) == [35, 35])
    assert await store.read({}) == []


async def test_a_replica_keeps_its_session_through_a_step_that_is_longer_than_its_lease():
    async with running(EmbeddedStore(lease_s=2)) as (a, _, mirror):
        session = mirror.positions()["a"].session
        a.between_steps.clear()
        await asyncio.sleep(3.5)
        assert "a" in mirror.match(PROMPT.keys)
        compute(a.cache, OTHER).release()
        a.between_steps.set()
        await until(lambda: mirror.match(OTHER.keys))
        assert mirror.positions()["a"].session == session


async def test_a_loop_ends_even_if_its_store_swallows_the_cancellation():
    class Deaf:
        async def read(self, positions):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1)
            return []

    task = asyncio.create_task(Follower(Deaf(), Mirror()).run())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=5)
    assert task.cancelled()


@pytest.mark.parametrize("fault", ["stopped", "paused", "emptied"])
async def test_the_index_rebuilds_itself_with_what_happened_while_redis_was_away(fault):
    server = RedisProcess()
    store = RedisStore(server.url, "faults", lease_s=1)
    try:
        async with running(store) as (a, b, mirror):
            compute(a.cache, PROMPT, retained(80)).release()
            await until(lambda: b.priorities(PROMPT) == [80, 80])
            if fault == "stopped":
                server.stop()
            elif fault == "paused":
                server.process.send_signal(signal.SIGSTOP)
            else:
                with redis.Redis.from_url(server.url) as client:
                    client.flushall()
            compute(b.cache, PROMPT, retained(60)).release()
            compute(a.cache, OTHER).release()
            if fault != "emptied":
                await asyncio.sleep(
                    2.5 if fault == "paused" else 0.5
                )  # Past a call's timeout, and the lease.
                assert mirror.match(PROMPT.keys).keys() == {"a", "b"}
                server.start() if fault == "stopped" else server.process.send_signal(signal.SIGCONT)

            await until(lambda: mirror.match(OTHER.keys) and len(mirror.match(PROMPT.keys)) == 2)
            await until(lambda: a.priorities(PROMPT) == b.priorities(PROMPT) == [60, 60])
            (entry,) = await describe(store, [page_id(0, PROMPT.keys[0])])
            assert (entry.holders.keys(), entry.retention.priority) == ({"a", "b"}, 60)
    finally:
        await store.close()
        server.stop()
