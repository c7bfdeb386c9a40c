"""Real engines behind the real dispatcher, joined by a stand-in for Ray that fails on demand."""

import asyncio
from contextlib import aclosing

import pytest

from actors.engine.core import EngineCore
from actors.peers import PeerFetch, Peers
from actors.replica import Greeting
from actors.requests import (
    BeamRequest,
    GenerateRequest,
    InvalidRequestError,
    QueueFullError,
    Sampling,
    UnavailableError,
)
from cluster.config import ClusterConfig
from cluster.ingress import roster
from cluster.ingress.dispatcher import Dispatcher
from kvcache.keys import Chain, namespace_key
from router.index import EmbeddedStore
from tests.server.client import BLOCK, prompt


class Wire:
    """`faults` holds, by replica, an error to answer with, or None to fall silent after the first update."""

    def __init__(self, engines):
        self.engines = engines
        self.running = list(engines)
        self.faults = {}
        self.calls = []

    def replicas(self):
        return self.running

    async def call(self, replica, method, *args, bulk=False):
        if method == "greet":
            return Greeting(self.engines[replica].info, len(self.engines))
        self.calls.append(replica)
        if replica in self.faults:
            raise self.faults[replica] or await asyncio.Future()
        return await getattr(self.engines[replica], method)(*args)

    async def stream(self, replica, method, request, fetch, ticket):
        self.calls.append(replica)
        if self.faults.get(replica):
            yield self.faults[replica]
        async with aclosing(self.engines[replica].stream(request)) as updates:
            async for update in updates:
                yield update
                if replica in self.faults:
                    self.running.remove(replica)
                    await asyncio.Future()


@pytest.fixture(scope="module")
def config(tiny_model):
    return ClusterConfig(model=tiny_model, routing="round-robin", kv_cache={"max_tokens": 4096})


@pytest.fixture(scope="module")
def engines(config):
    engines = {name: EngineCore(config.engine(), replica_id=name, replicas_on_host=2) for name in "ab"}
    yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture
def wire(engines):
    return Wire(engines)


@pytest.fixture
async def dispatcher(config, wire):
    replicas = roster.Roster(wire)
    dispatcher = Dispatcher(config, replicas, EmbeddedStore())
    await replicas.wait_for_any(5)
    yield dispatcher
    await dispatcher.close()


async def answer(service, tokens, max_tokens=4, **options):
    request = GenerateRequest(tokens, max_tokens, Sampling(seed=3))
    updates = [update async for update in service.stream(request, **options)]
    return [token for update in updates for token in update.tokens], updates[0].report


async def test_a_miss_that_another_replica_would_have_hit_says_so(dispatcher):
    tokens = prompt("away", 100)
    (_, first), (_, second) = await answer(dispatcher, tokens), await answer(dispatcher, tokens)
    assert first.replica != second.replica
    assert (first.miss_reason, second.miss_reason) == ("new", "routed_away")


async def test_a_full_queue_is_passed_over_until_all_are_full(dispatcher, wire):
    wire.faults["a"] = QueueFullError()
    assert (await answer(dispatcher, [5]))[1].replica == "b"
    wire.faults["b"] = QueueFullError()
    with pytest.raises(QueueFullError):
        await answer(dispatcher, [5])
    assert await dispatcher.healthy()


async def test_health_holds_as_the_last_old_replica_gives_way_to_the_first_new_one(dispatcher, wire):
    wire.engines, wire.running = wire.engines | {"new": wire.engines["a"]}, ["new"]
    assert await dispatcher.healthy()
    wire.running = []
    assert not await dispatcher.healthy()


async def test_a_bad_request_is_not_tried_again(dispatcher, wire):
    wire.faults = dict.fromkeys("ab", InvalidRequestError("prompt", "too long"))
    with pytest.raises(InvalidRequestError):
        await answer(dispatcher, [5])
    assert len(wire.calls) == 1


async def test_a_request_that_fails_every_replica_stops_after_two(dispatcher, wire):
    wire.faults = dict.fromkeys("ab", UnavailableError("the engine has stopped"))
    with pytest.raises(UnavailableError, match="2 replica"):
        await answer(dispatcher, [5])
    assert sorted(wire.calls) == ["a", "b"]


async def test_a_stream_leaves_a_host_that_falls_silent(dispatcher, wire, engines, monkeypatch):
    monkeypatch.setattr(roster, "_SILENCE_S", 0.1)
    expected, _ = await answer(engines["b"], prompt("silent", 20), 300)
    wire.faults["a"] = None
    tokens, report = await answer(dispatcher, prompt("silent", 20), 300)
    assert (tokens, report.replica, wire.calls) == (expected, "a", ["a", "b"])


async def test_a_request_waits_for_a_replica_that_has_only_just_started(dispatcher, wire):
    wire.running.remove("b")
    await asyncio.sleep(2 * roster.POLL_S)
    wire.running[:] = ["b"]
    assert (await answer(dispatcher, [5]))[1].replica == "b"


async def test_an_ingress_leaves_out_the_replicas_of_another_model(config, wire):
    dispatcher = Dispatcher(config, roster.Roster(wire, "another"), EmbeddedStore())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(dispatcher.settle(), 3 * roster.POLL_S)
    assert not await dispatcher.healthy()
    await dispatcher.close()


async def wanted_from_a(engines, name):
    tokens = prompt(name, 4 * BLOCK + 1)
    expected, _ = await answer(engines["a"], tokens)
    chain = Chain(namespace_key(engines["a"].info.fingerprint), BLOCK, tokens)
    return tokens, expected, PeerFetch("a", chain.keys)


async def test_a_beam_search_starts_over_on_another_replica(dispatcher, wire, engines):
    request = BeamRequest(prompt("beams", 20), 6, width=3)
    (expected,) = [update async for update in engines["b"].stream(request)]
    wire.faults["a"] = UnavailableError("the engine has failed")
    (update,) = [update async for update in dispatcher.stream(request)]
    assert wire.calls == ["a", "b"]
    assert [beam.tokens for beam in update.beams] == [beam.tokens for beam in expected.beams]


async def test_a_burst_fetches_once_and_only_what_is_missing(wire, engines):
    tokens, expected, wanted = await wanted_from_a(engines, "burst")
    await answer(engines["b"], tokens[: BLOCK + 1])
    peers = Peers(engines["b"], wire, "b")

    first, *rest = await asyncio.gather(*(peers.fetch(wanted) for _ in range(4)))

    assert (first, any(rest), wire.calls) == (range(1, 4), False, ["a"])
    assert peers.tokens_per_s > 0
    text, report = await answer(engines["b"], tokens, fetched=first)
    assert (text, report.hit_tokens["device"], report.hit_tokens["peer"]) == (expected, BLOCK, 3 * BLOCK)


@pytest.mark.parametrize("fault", [ConnectionError(), None], ids=["dead", "silent"])
async def test_a_failed_fetch_is_computed_instead(wire, engines, fault):
    tokens, expected, wanted = await wanted_from_a(engines, f"failed {fault!r}")
    wire.faults["a"] = fault
    peers = Peers(engines["b"], wire, "b")

    assert not await peers.fetch(wanted)

    assert peers.counters["peer_fetch_errors"] == 1
    assert (await answer(engines["b"], tokens))[0] == expected
