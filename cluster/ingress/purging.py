"""A purge across the cluster."""

import asyncio
import time
from contextlib import suppress

from actors.requests import UnavailableError
from cluster.ingress.roster import Roster
from kvcache.keys import Scope
from kvcache.purges import Purge, PurgeLog
from router.index import IndexStore
from router.outage import CALL_TIMEOUT_S


async def purge_everywhere(scope: Scope, roster: Roster, index: IndexStore) -> dict[str, int]:
    """The pages forgotten, by the replicas that answered. The others learn of it from the index."""
    at, recorded = time.time(), False
    with suppress(Exception):  # Another ingress's clock may be ahead, and this purge must count as later.
        async with asyncio.timeout(CALL_TIMEOUT_S):
            at = max(at, PurgeLog((await index.purges([], b""))[1] or ()).latest(scope) + 0.001)
    replicas = roster.handle.replicas()
    pages: dict[str, int] = (await roster.ask(replicas, "purge", Purge(scope, at))).values
    with suppress(Exception):  # The replicas hand it to the index when that is back.
        async with asyncio.timeout(CALL_TIMEOUT_S):
            await index.purges([Purge(scope, at)], b"")
        recorded = True
    if not recorded and (not pages or len(pages) < len(replicas)):
        raise UnavailableError("the purge reached neither the index nor every replica; send it again")
    return pages
