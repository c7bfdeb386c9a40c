"""The HTTP server that Saltern runs itself, where no proxy stands between a client and the routes."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from cluster.api.connections import KEEP_ALIVE_S, Connection, Lobby
from cluster.api.settings import Limits

_TICKS_PER_SWEEP = 5  # Uvicorn ticks ten times a second.


class HttpServer(uvicorn.Server):
    """`await serve([listener])` runs until `should_exit` is set, and then lets open requests finish."""

    def __init__(self, app: ASGIApp, limits: Limits, drain_timeout_s: float) -> None:
        # Ray's connections and the process's files need descriptors too.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
        self._lobby = Lobby(min(limits.max_connections, descriptors))
        protocol: Any = partial(Connection, limits, self._lobby)
        options = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            # Its own closes every handler of the process, and Serve then cannot recover an ingress.
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            lifespan="off",
        )
        options.timeout_graceful_shutdown = round(drain_timeout_s)
        super().__init__(options)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._lobby.sweep()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process's signals belong to whoever made the server."""
        yield
