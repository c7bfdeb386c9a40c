"""The HTTP server that Saltern runs itself, where no proxy stands between a client and the routes."""

from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from cluster.api.settings import Limits


class HttpServer(uvicorn.Server):
    """`await serve([listener])` runs until `should_exit` is set, and then lets open requests finish."""

    def __init__(self, app: ASGIApp, limits: Limits, drain_timeout_s: float) -> None:
        options = uvicorn.Config(
            app, log_level="warning", access_log=False, timeout_keep_alive=75, lifespan="off"
        )
        options.timeout_graceful_shutdown = round(drain_timeout_s)
        super().__init__(options)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process's signals belong to whoever made the server."""
        yield
