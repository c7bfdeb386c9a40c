"""Both ends of a link, on loopback."""

import asyncio
import pickle
import socket
import struct
from dataclasses import replace
from unittest.mock import Mock

import pytest

from actors.requests import CachePolicy, GenerateRequest
from actors.serve import link as link_module
from actors.serve import streaming
from actors.serve.link import Link, LinkAddress
from actors.serve.meter import Ticket, Totals
from actors.serve.streaming import StreamServer
from cluster.ingress.streaming import ReplicaStreams


@pytest.fixture
async def address():
    server = StreamServer(Mock(), Mock(), Totals())
    await server.listen("127.0.0.1")
    yield server.address
    await server.drain(0)


@pytest.fixture
async def ends():
    accepted = asyncio.Queue()

    async def accept(reader, writer):
        accepted.put_nowait(await Link.accept(reader, writer, b"secret"))

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as listener:
        ingress = await Link.connect(LinkAddress(*listener.sockets[0].getsockname(), b"secret"))
        yield ingress, (replica := await accepted.get())
        ingress.close()
        replica.close()


async def read_to_the_end(link):
    messages = []
    with pytest.raises(ConnectionError):
        async with asyncio.timeout(20):
            while True:
                messages += await link.receive()
    return messages


async def is_dropped(reader, writer):
    try:
        await asyncio.wait_for(reader.read(), 1)
    except TimeoutError:
        return False
    except ConnectionError:
        pass
    finally:
        writer.close()
    return True


async def test_messages_of_any_size_arrive_in_order_before_a_finish(ends):
    ingress, replica = ends
    messages = [1, bytes(20_000_000), *range(1000)]
    for message in messages:
        replica.send(message)
    replica.finish()
    replica.send("too late")
    assert await read_to_the_end(ingress) == messages


async def test_an_end_that_does_not_read_is_given_up(ends, monkeypatch):
    monkeypatch.setattr(link_module, "MAX_BACKLOG_BYTES", 2**20)
    monkeypatch.setattr(link_module, "MAX_BACKLOG_S", 0)
    ingress, replica = ends
    for _ in range(100):
        replica.send(bytes(2**20))
    assert len(await read_to_the_end(ingress)) < 50


async def test_a_burst_of_large_messages_reaches_an_end_that_reads(ends, monkeypatch):
    monkeypatch.setattr(link_module, "MAX_BACKLOG_BYTES", 2**20)
    ingress, replica = ends
    for _ in range(20):
        replica.send(bytes(2**20))
    replica.finish()
    assert len(await read_to_the_end(ingress)) == 20


async def test_finishing_a_link_that_has_just_been_reset_raises_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = Link(*await asyncio.open_connection(*listener.getsockname()))
        with listener.accept()[0] as other:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.finish()
    assert await read_to_the_end(link) == []
    link.close()


async def test_a_frame_over_the_limit_is_refused_by_its_header(ends, monkeypatch):
    ingress, replica = ends
    replica.send(bytes(2000))
    monkeypatch.setattr(link_module, "MAX_FRAME_BYTES", 1000)
    with pytest.raises(ConnectionError, match="too long"):
        await ingress.receive()


async def test_a_tenants_burst_waits_behind_nothing_but_itself(ends):
    def ask(tenant):
        request = GenerateRequest([5], 1, cache=CachePolicy(salt="s" * 2**20, tenant=tenant))
        return asyncio.ensure_future(anext(streams.stream(request, None, Ticket(), None)))

    ingress, replica = ends
    streams = ReplicaStreams(ingress, Mock())
    asking, tenants = [*map(ask, ["loud"] * 60), ask("quiet")], []
    while len(tenants) < len(asking):
        tenants += [start.request.cache.tenant for start in await replica.receive()]
    streams.close()
    await asyncio.gather(*asking, return_exceptions=True)
    assert tenants.index("quiet") < 30


async def test_only_the_secret_opens_a_link(address):
    with pytest.raises(ConnectionError):
        await Link.connect(replace(address, secret=b"another"))
    (await Link.connect(address)).close()
    assert "secret" not in repr(address)


async def test_a_stranger_is_dropped_with_nothing_unpickled(address, monkeypatch):
    monkeypatch.setattr(pickle, "loads", loads := Mock())
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(await reader.readexactly(32))  # It knows nothing but what the replica says.
    writer.write(await reader.readexactly(32) + struct.pack("!I", 4) + pickle.dumps(1))
    assert await is_dropped(reader, writer)
    loads.assert_not_called()


async def test_an_ingress_does_not_trust_whatever_listens_at_the_address():
    async def impostor(reader, writer):
        writer.write(bytes(64))
        await reader.read()
        writer.close()

    async with await asyncio.start_server(impostor, "127.0.0.1", 0) as listener:
        with pytest.raises(ConnectionRefusedError, match="secret"):
            await Link.connect(LinkAddress(*listener.sockets[0].getsockname(), b"secret"))


async def test_silent_connections_are_few_and_keep_no_ingress_out(address, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_STRANGERS", 3)
    silent = []
    for _ in range(5):
        silent.append(await asyncio.open_connection(address.host, address.port))
        await silent[-1][0].readexactly(32)
    (await Link.connect(address)).close()
    assert await asyncio.gather(*(is_dropped(*each) for each in silent)) == [True] * 3 + [False] * 2


async def test_a_silent_connection_is_dropped_in_time(address, monkeypatch):
    monkeypatch.setattr(streaming, "_HANDSHAKE_S", 0.05)
    assert await is_dropped(*await asyncio.open_connection(address.host, address.port))
