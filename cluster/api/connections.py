"""What a connection may cost before a route sees its request, and after the route has answered."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cluster.api.settings import Limits
from cluster.api.transport import STOPPED_READING, BodyWriter

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 75  # Longer than a load balancer's usual 60, so that it is the one to close.
_HEAD_BYTES = 2**16
_HEADER_OVERHEAD_BYTES = 32  # As HTTP/2 counts a header, so that many empty ones add up.
_CHUNK_BYTES = 64  # What the chunks of a body must hold on average, after the first `_FREE_CHUNKS`.
_FREE_CHUNKS = 2**14


class Lobby:
    """The open connections. When it is full, the one whose client has kept it waiting longest is closed."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._open: set[Connection] = set()
        self._waiting: OrderedDict[Connection, None] = OrderedDict()  # For their clients; the longest first.

    def enter(self, connection: "Connection") -> None:
        self._open.add(connection)
        self.note(connection, waiting=True)
        if len(self._open) > self._capacity:
            oldest = next(iter(self._waiting))  # The new one, if all others are being served.
            self.leave(oldest)
            oldest.transport.abort()

    def note(self, connection: "Connection", *, waiting: bool) -> None:
        self._waiting.pop(connection, None)
        if waiting and connection in self._open:
            self._waiting[connection] = None

    def leave(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def sweep(self) -> None:
        now = time.monotonic()
        for connection in list(self._open):
            connection.expire(now)


class Connection(HttpToolsProtocol):
    """Uvicorn's own bounds neither headers, nor pipelined requests, nor any wait but keep-alive."""

    def __init__(self, limits: Limits, lobby: Lobby, **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits
        self._lobby = lobby
        self._closes_at = time.monotonic() + limits.max_read_s  # While a route has the request, never.
        self._idle = False  # Between two requests.
        self._reading = False  # Within a request.
        self._deaf = False  # What the client sends from now on is ignored.
        self._head_bytes = self._unparsed_bytes = self._body_credit = 0
        self._unsent_bytes, self._sent_at = 0, time.monotonic()

    def expire(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent_bytes:
            self._sent_at = now
        self._unsent_bytes = unsent
        if now - self._sent_at > self._limits.max_stall_s:
            logger.warning(STOPPED_READING)
            self.transport.abort()  # Closing would wait for the buffer to be read.
        elif now > self._closes_at:
            self.transport.close()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _note(self) -> None:
        self._lobby.note(self, waiting=self._reading or not self._answering or self.flow.write_paused)

    def _rest(self) -> None:
        self._idle, self._closes_at = True, time.monotonic() + KEEP_ALIVE_S

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lobby.enter(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lobby.leave(self)
        self._unset_keepalive_if_required()  # After a reset, uvicorn's timer would keep this in memory.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._idle:
            self._idle, self._closes_at = False, time.monotonic() + self._limits.max_read_s
        self._unparsed_bytes += len(data)
        if not self._deaf:
            super().data_received(data)
        if self._unparsed_bytes > _HEAD_BYTES:  # The parser keeps a header until it ends.
            self._refuse(f"The headers are above {_HEAD_BYTES} bytes.")

    def _refuse(self, reason: str) -> None:
        self._deaf = True
        if not self.transport.is_closing() and (self.cycle is None or not self._has_replied()):
            self.send_400_response(reason)
        self.transport.close()

    def _has_replied(self) -> bool:
        """Whether another reply would be taken for a part of the last one, or for a second to one request."""
        return self.cycle.response_started and (self._answering or self.cycle.scope is self.scope)

    def on_message_begin(self) -> None:
        if self._answering:
            # Pipelined. Uvicorn would queue any number, and miss a hang-up. A client sends it again.
            self._deaf, self.cycle.keep_alive = True, False
        elif not self._deaf:
            self._reading, self._idle, self._head_bytes = True, False, 0
            self._body_credit = _FREE_CHUNKS * _CHUNK_BYTES
            super().on_message_begin()
            writer: Any = BodyWriter(self.transport, self.flow)
            self.scope.setdefault("extensions", {})[BodyWriter.EXTENSION] = writer

    def on_url(self, url: bytes) -> None:
        if self._head_fits(len(url)):
            super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head_fits(len(name) + len(value) + _HEADER_OVERHEAD_BYTES):
            super().on_header(name, value)

    def _head_fits(self, more_bytes: int) -> bool:
        self._head_bytes += more_bytes
        if not self._deaf and self._head_bytes > _HEAD_BYTES:
            self._refuse(f"The headers are above {_HEAD_BYTES} bytes.")
        return not self._deaf

    def on_headers_complete(self) -> None:
        if not self._deaf:
            self._closes_at, self._unparsed_bytes = math.inf, 0
            super().on_headers_complete()
            self._note()

    def on_body(self, body: bytes) -> None:
        if self._deaf:
            return
        self._unparsed_bytes = 0
        self._body_credit += len(body) - _CHUNK_BYTES
        if self._body_credit < 0:  # Each is a call into Python, on the event loop.
            self._refuse("The body comes in too many small chunks.")
            return
        super().on_body(body)
        if self._answering:
            self._note()

    def on_message_complete(self) -> None:
        if not self._deaf:
            self._reading, self._unparsed_bytes = False, 0
            super().on_message_complete()
            self._note()
            if not self._answering:
                self._rest()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note()
        if self._reading:  # The rest of a refused body is dropped. Closing now could lose the reply.
            self._closes_at = time.monotonic() + self._limits.max_read_s
        else:
            self._rest()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._sent_at = time.monotonic()
        self._note()
