"""Gives each HTTP request an id, and puts it in the reply."""

import logging
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.serve.tracing import REQUEST_ID, log_request_ids

logger = logging.getLogger(__name__)

_USABLE = re.compile(r"[A-Za-z0-9._:=/+-]{1,128}")  # A caller's id goes into logs.


class RequestIds:
    """ASGI middleware that leaves `receive` alone, so that routes still see a hang-up."""

    def __init__(self, app: ASGIApp, *, proxied: bool) -> None:
        self._app = app
        # Anthropic's clients read the first and OpenAI's the second, which Serve's proxy adds by itself.
        self._names = [b"request-id"] if proxied else [b"request-id", b"x-request-id"]
        log_request_ids()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _USABLE.fullmatch(offered) else str(uuid.uuid4())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name, request_id.encode()) for name in self._names]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
                if message["status"] >= 500 and scope["method"] == "POST":  # Not for each health probe.
                    logger.warning("Answered %r with status %d.", scope["path"], message["status"])
            await send(message)

        token = REQUEST_ID.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            REQUEST_ID.reset(token)
