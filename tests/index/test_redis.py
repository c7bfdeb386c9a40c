"""What only the Redis store has to get right."""

import asyncio
import random
import shutil
import subprocess
import time
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
import redis

from cluster.local.processes import RedisProcess, free_port
from kvcache.keys import KEY_BYTES, Scope
from kvcache.purges import Purge
from router.index.embedded import EmbeddedStore
from router.index.records import BATCH_ITEMS, COMPUTED, LOG_BATCHES, REMOVED
from router.index.redis_store import RedisStore
from tests.index.inspecting import describe
from tests.index.writers import Writer, claim, computed, hold, page, release, seed

PURGE = Purge(Scope(b"t" * KEY_BYTES), 1.0)


@pytest.fixture
async def store(redis_process, request):
    opened = RedisStore(redis_process.url, request.node.name)
    yield opened
    await opened.close()


@pytest.fixture
def client(redis_process):
    with redis.Redis.from_url(redis_process.url, decode_responses=True) as opened:
        opened.flushall()
        yield opened


def outline(retention):
    return retention.priority, retention.duration_s, retention.expires_in_s is None, retention.renewing


@pytest.mark.parametrize("number", range(2))
async def test_random_batches_give_the_same_answers_as_the_embedded_store(store, number):
    rng, twin = random.Random(number), EmbeddedStore()
    pages = [page(name) for name in range(6)]
    writers = {name: Writer(store, name) for name in "abc"}

    def item():
        target, priority, duration_s = rng.choice(pages), rng.choice([10, 35, 80]), rng.choice([None, 900.0])
        return rng.choice(
            [
                (target, rng.choice([0, 1, 2, REMOVED, COMPUTED])),
                claim(
                    target, rng.choice([None, priority]), duration_s, bool(duration_s) and rng.random() < 0.5
                ),
                seed(target, priority, duration_s, duration_s and rng.choice([None, 600.0])),
                hold(target),
                release(target),
            ]
        )

    for step in range(300):
        name = rng.choice("abc")
        if rng.random() < 0.03:
            writers[name] = Writer(store, name, f"session {step}")
        batch = writers[name].batch(*(item() for _ in range(rng.randrange(6))))
        answers = []
        for each in (store, twin):
            verdicts = (await each.publish(batch)).verdicts
            entries = [(entry.holders, outline(entry.retention)) for entry in await describe(each, pages)]
            answers.append(({target: outline(verdict) for target, verdict in verdicts.items()}, entries))
        assert answers[0] == answers[1], step


async def test_two_deployments_share_a_redis_under_versioned_keys_that_expire(redis_process, client):
    first, second = RedisStore(redis_process.url, "a"), RedisStore(redis_process.url, "a}:pages")
    await Writer(first, "r").send(computed(page(0)), claim(page(0), 80))
    assert await second.read({}) == []
    assert (await describe(second, [page(0)]))[0].holders == {}
    assert client.keys()
    assert all(key.startswith("saltern:v1:{a}:") and client.ttl(key) > 0 for key in client.keys("*"))
    await first.close()
    await second.close()


async def test_memory_levels_off_as_pages_come_and_go(store, client):
    writer, sizes = Writer(store, "a"), []
    for turn in range(3 * LOG_BATCHES):
        new, old = page(turn), page(turn - 8)
        await writer.send(computed(new), (old, REMOVED), claim(new, 80, 60.0), release(new))
        if turn % LOG_BATCHES == LOG_BATCHES - 1:
            sizes.append(sum(client.memory_usage(key, samples=0) for key in client.keys("*")))
    assert sizes[2] < 1.1 * sizes[1]


async def test_the_records_of_a_departed_replica_are_swept_away(store, client):
    pages = [page(number) for number in range(BATCH_ITEMS)]
    await Writer(store, "a").send(*((each, 0) for each in pages), *(seed(each, 80) for each in pages))
    await store.leave("a")
    assert client.keys("*retention")
    survivor = Writer(store, "b")
    for _ in range(10):
        await survivor.send()
    assert sorted(key.split("}:")[1] for key in client.keys("*")) == ["leases", "replica:b"]


async def test_pages_that_redis_evicted_are_noticed(store, client):
    writer = Writer(store, "a")
    await writer.send(computed(page(0)))
    client.delete(*client.keys("*pages:a"))
    assert not (await store.publish(writer.batch())).accepted


async def test_deployments_may_share_their_purges_and_nothing_else(redis_process):
    old, new = (RedisStore(redis_process.url, name, purge_scope="release") for name in ("old", "new"))
    other = RedisStore(redis_process.url, "other")
    await Writer(old, "a").send(computed(page(0)))
    await old.purges([PURGE], b"")
    assert [(await store.purges([], b""))[1] for store in (new, other)] == [[PURGE], []]
    assert await new.read({}) == []
    for store in old, new, other:
        await store.close()


@pytest.fixture
async def failover():
    """A URL, and a function that demotes the server behind it. Only new connections reach the new primary."""
    old, new = servers = [RedisProcess(), RedisProcess()]

    async def relay(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def forward(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", urlsplit(servers[0].url).port)
        with suppress(asyncio.CancelledError):  # Python 3.11 logs a handler that the test's end cancels.
            await asyncio.gather(relay(from_client, to_server), relay(from_server, to_client))

    def fail_over():
        with redis.Redis.from_url(old.url) as client:
            client.replicaof("127.0.0.1", urlsplit(new.url).port)
        servers.reverse()
        return new.url

    async with await asyncio.start_server(forward, "127.0.0.1") as forwarder:
        yield f"redis://127.0.0.1:{forwarder.sockets[0].getsockname()[1]}", fail_over
        for server in servers:
            server.stop()


@pytest.mark.parametrize("call", ["publish", "purge", "read purges"])
async def test_the_store_follows_a_failover_that_leaves_its_connections_open(failover, call):
    url, fail_over = failover
    store = RedisStore(url, "failover")
    await asyncio.gather(*(store.read({}) for _ in range(3)))  # Its pool now holds three.
    direct = RedisStore(fail_over(), "failover")

    if call == "publish":
        for name in "abc":
            await Writer(store, name).send(computed(page(0)))
        assert len(await direct.read({})) == 3
    else:
        writer, reader = (store, direct) if call == "purge" else (direct, store)
        await writer.purges([PURGE], b"")
        assert (await reader.purges([], b""))[1] == [PURGE]
    await store.close()
    await direct.close()


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl to make a certificate")
async def test_the_url_carries_a_password_and_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    command = f"redis-server --bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    options = ["--requirepass", "p@ss", "--tls-key-file", key, "--tls-cert-file", certificate, "--save", ""]
    right, wrong = (
        RedisStore(f"rediss://:{password}@127.0.0.1:{port}?ssl_ca_certs={certificate}", "tls")
        for password in ("p%40ss", "other")
    )
    with subprocess.Popen([*command.split(), *options], stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 10
            while isinstance((await asyncio.gather(right.read({}), return_exceptions=True))[0], Exception):
                assert time.monotonic() < deadline
                await asyncio.sleep(0.05)
            assert page(0) in await Writer(right, "a").send(computed(page(0)), claim(page(0), 80))
            with pytest.raises(redis.AuthenticationError):
                await wrong.read({})
        finally:
            await right.close()
            await wrong.close()
            server.kill()
