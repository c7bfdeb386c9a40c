"""An ingress's own port in one process, in front of an application that answers when it is told to."""

import asyncio
import dataclasses
import logging.handlers
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
from starlette.responses import PlainTextResponse

from actors.requests import ModelInfo
from actors.serve.meter import Totals
from actors.serve.replica import ReplicaInfo
from actors.serve.streaming import StreamServer
from cluster.config import ClusterConfig
from cluster.ingress import port
from cluster.ingress.dispatcher import Dispatcher
from cluster.ingress.member import POLL_S
from cluster.ingress.replica_set import ReplicaSet
from cluster.local.processes import free_port
from router.index.embedded import EmbeddedStore


class Replicas:
    streaming_events = True

    def end_event_streams(self):
        self.streaming_events = False


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(port, "NOTICE_S", 1.0)
    return ClusterConfig(ingress_port=free_port())


@pytest.fixture
async def http(config):
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{config.ingress_port}", trust_env=False
    ) as client:
        yield client


async def test_it_is_ready_until_it_leaves_and_then_finishes_its_requests(config, http):
    replicas, arrived, release = Replicas(), asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            arrived.set()
            await release.wait()
        await PlainTextResponse("answer")(scope, receive, send)

    own = port.OwnPort(app, replicas, config)
    assert (await http.get(port.READY_PATH)).status_code == 200

    slow = asyncio.create_task(http.get("/slow"))
    await arrived.wait()
    draining = asyncio.create_task(own.drain())
    assert (await http.get(port.READY_PATH)).status_code == 503
    late = await http.get("/")
    assert (late.text, late.headers["connection"]) == ("answer", "close")

    await asyncio.wait([draining], timeout=port.NOTICE_S + 1)
    assert not (draining.done() or replicas.streaming_events)
    with pytest.raises(httpx.ConnectError):
        await http.get("/")
    release.set()
    assert (await slow).text == "answer"
    await draining


async def test_a_successor_starts_on_the_same_port(config, http):
    old = port.OwnPort(PlainTextResponse("old"), Replicas(), config)
    assert (await http.get("/")).text == "old"
    new = port.OwnPort(PlainTextResponse("new"), Replicas(), config)
    await old.drain()
    assert (await http.get("/")).text == "new"
    await new.drain()


async def test_serves_log_stays_open(config):
    """A controller that has restarted asks each ingress for its log's file, and kills one that has none."""
    buffered = logging.handlers.MemoryHandler(1, target=logging.NullHandler())
    await port.OwnPort(PlainTextResponse(""), Replicas(), config).drain()
    assert buffered.target is not None


class Deployment:
    """Serve's handle to two replicas, of which those in `running` have started."""

    def __init__(self, link):
        self.link = link
        self.running = {}

    def start(self, name, model, has_served=False):
        info = ModelInfo(**{field.name: 1 for field in dataclasses.fields(ModelInfo)})
        self.running[name] = ReplicaInfo(info, 2, 1, model, None, self.link, has_served)

    def replicas(self):
        return list(self.running)

    def actor(self, name):
        return AsyncMock()

    async def call(self, name, method):
        return self.running[name]


@pytest.mark.parametrize("update", [False, True], ids=["new cluster", "update to another model"])
async def test_an_ingress_takes_over_at_its_first_replica_unless_its_cluster_is_new(config, update):
    async def has_taken_over():
        return bool((await asyncio.wait([takeover], timeout=8 * POLL_S))[0])

    server = StreamServer(Mock(), Mock(), Totals())
    await server.listen("127.0.0.1")
    deployment = Deployment(server.address)
    if update:
        deployment.start("old", "another model", has_served=True)
    dispatcher = Dispatcher(config, ReplicaSet(deployment, config), EmbeddedStore())
    takeover = asyncio.create_task(dispatcher.await_takeover())
    assert not await has_taken_over()
    deployment.running.clear()
    assert not await has_taken_over()  # So the old ingress stays, and answers 503.

    deployment.start("first", config.model)
    assert await has_taken_over() == update
    deployment.start("second", config.model)
    assert await has_taken_over()
    await dispatcher.close()
    await server.drain(0)
