"""GET /health and /v1/models"""

import time
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from actors.requests import UnavailableError
from cluster.api.endpoint import Served
from cluster.api.transport import json_response


def discovery_router(served: Served) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    async def card() -> dict[str, Any]:
        await served.service.ready()
        return {
            "id": served.name,
            "object": "model",
            "created": created,
            "owned_by": "saltern",
            "max_model_len": served.service.info.max_seq_len,
        }

    @router.get("/health")
    async def health() -> Response:
        """200 once all replicas have started, and afterwards while any can serve."""
        if not await served.service.healthy():
            raise UnavailableError("the replicas are starting, or none can serve")
        return json_response({"status": "ok"})

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        served.keyring.identify(request)
        return json_response({"object": "list", "data": [await card()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        served.keyring.identify(request)
        served.check_name(name)
        return json_response(await card())

    return router
