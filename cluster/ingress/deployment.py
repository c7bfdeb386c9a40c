"""The HTTP routes as a deployment of Serve, for a cluster that Saltern did not start."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from actors.index import IndexAddress
from actors.models.checkpoint import Checkpoint
from cluster.api.admin import admin_guard
from cluster.api.app import create_app
from cluster.config import ClusterConfig
from cluster.ingress.dispatcher import Dispatcher
from cluster.monitoring.request_ids import RequestIds
from cluster.monitoring.routes import monitoring_router

logger = logging.getLogger(__name__)


def http_app(
    dispatcher: Dispatcher, config: ClusterConfig, *, loopback: bool, proxied: bool = False
) -> FastAPI:
    path = Checkpoint.open(config.model, config.revision, weights=False).path
    admin_key = os.environ.get("SALTERN_ADMIN_KEY") or None
    if not (loopback or config.tenants):
        logger.warning(
            "No tenants are configured, so anyone who can reach this server may use it and purge its cache."
        )
    with _without_torch():
        app = create_app(dispatcher, path, config.model_name, config, admin_key=admin_key, loopback=loopback)
    app.include_router(monitoring_router(dispatcher.readings, config, admin_guard(admin_key, loopback)))
    app.add_middleware(RequestIds, proxied=proxied)
    return app


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch if it can find it. A tokenizer does not need it, and it is large."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["torch"]


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ClusterConfig, replicas: DeploymentHandle[Any], index: IndexAddress
    ) -> None:
        self._dispatcher = Dispatcher.connect(config, replicas, index)
        # Serve's proxy decides who can connect, so the admin routes always need their key.
        self._app = await asyncio.to_thread(http_app, self._dispatcher, config, loopback=False, proxied=True)
        await self._dispatcher.settle()  # In a rolling update, the old ingress serves until this returns.

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        await self._dispatcher.close()
