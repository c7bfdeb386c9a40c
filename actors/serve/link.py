"""A TCP connection between an ingress and a replica, which carries pickled messages in frames.

Neither end unpickles a byte until the other has proved that it knows the replica's secret.
"""

import asyncio
import hmac
import pickle
import secrets
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

MAX_FRAME_BYTES = 2**30
# An end that leaves so much unread for so long is given up. A few large replies at once are as much.
MAX_BACKLOG_BYTES = 2**28
MAX_BACKLOG_S = 30.0

_HEADER = struct.Struct("!I")  # The length of the pickle.
_READ_BYTES = 2**18
_NONCE_BYTES = _PROOF_BYTES = 32
# A host without power closes no connection, and a firewall may forget one that idles.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 60_000, "TCP_NODELAY": 1}


@dataclass(frozen=True, slots=True)
class LinkAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)


class Link:
    """Make one by `connect` or `accept`. Every failure of the connection is an `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._received = bytearray()
        self._finished = False
        self._kept_up_at = time.monotonic()

    @classmethod
    async def connect(cls, address: LinkAddress) -> Self:
        link = cls(*await asyncio.open_connection(address.host, address.port))
        await link._authenticate(address.secret, b"ingress", b"replica")
        return link

    @classmethod
    async def accept(cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: bytes) -> Self:
        link = cls(reader, writer)
        await link._authenticate(secret, b"replica", b"ingress")
        return link

    def send(self, message: object) -> None:
        """Never waits. A failure shows in `receive`."""
        transport = self._writer.transport
        if self._finished or transport.is_closing():
            return
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        now = time.monotonic()
        if transport.get_write_buffer_size() <= MAX_BACKLOG_BYTES:
            self._kept_up_at = now
        if len(data) > MAX_FRAME_BYTES or now - self._kept_up_at > MAX_BACKLOG_S:
            self.close()
        else:
            transport.write(_HEADER.pack(len(data)) + data)

    async def drain(self) -> None:
        """Wait while the other end is behind."""
        await self._writer.drain()

    async def receive(self) -> list[Any]:
        """The messages that have arrived, and at least one."""
        messages: list[Any] = []
        received = self._received
        while not messages:
            if not (data := await self._reader.read(_READ_BYTES)):
                raise ConnectionResetError("the link has closed")
            received += data
            while len(received) >= _HEADER.size:
                (size,) = _HEADER.unpack_from(received)
                if size > MAX_FRAME_BYTES:
                    raise ConnectionAbortedError(f"a frame of {size} bytes is too long")
                if len(received) < (end := _HEADER.size + size):
                    break
                messages.append(pickle.loads(received[_HEADER.size : end]))
                del received[:end]
        return messages

    def finish(self) -> None:
        """Send no more. The other end reads what has been sent, and then finds the link closed."""
        if not self._writer.is_closing():
            self._finished = True
            with suppress(OSError):  # It has been reset, and the event loop has yet to notice.
                self._writer.write_eof()

    def close(self) -> None:
        """At once, dropping what has not been sent."""
        self._writer.transport.abort()

    async def _authenticate(self, secret: bytes, own_role: bytes, other_role: bytes) -> None:
        """Each end signs its role and both nonces, so a proof can be neither replayed nor reflected."""
        try:
            _keep_alive(self._writer.get_extra_info("socket"))
            self._writer.write(own := secrets.token_bytes(_NONCE_BYTES))
            other = await self._reader.readexactly(_NONCE_BYTES)
            self._writer.write(hmac.digest(secret, own_role + own + other, "sha256"))
            proof = await self._reader.readexactly(_PROOF_BYTES)
            if not hmac.compare_digest(proof, hmac.digest(secret, other_role + other + own, "sha256")):
                raise ConnectionRefusedError("the other end does not know the secret")
        except BaseException as error:
            self.close()
            if isinstance(error, asyncio.IncompleteReadError):
                raise ConnectionRefusedError("the other end hung up") from None
            raise


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # macOS lacks some.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
