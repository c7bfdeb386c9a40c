import uuid

import pytest

from cluster.local.processes import RedisProcess
from router.index.embedded import EmbeddedStore
from router.index.redis_store import RedisStore


@pytest.fixture(scope="session")
def redis_process():
    running = RedisProcess()
    yield running
    running.stop()


@pytest.fixture(params=["embedded", "redis"])
async def open_store(request):
    """Opens an empty store of each kind."""
    opened = []
    url = request.getfixturevalue("redis_process").url if request.param == "redis" else None

    def open_(**options):
        opened.append(RedisStore(url, uuid.uuid4().hex, **options) if url else EmbeddedStore(**options))
        return opened[-1]

    yield open_
    for store in opened:
        await store.close()


@pytest.fixture
def store(open_store):
    return open_store()
