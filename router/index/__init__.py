"""The cluster's record of which replica holds which page, and of each page's retention."""

from router.index.contract import IndexStore
from router.index.embedded import EmbeddedStore
from router.index.redis_store import RedisStore

__all__ = ["EmbeddedStore", "IndexStore", "RedisStore"]
