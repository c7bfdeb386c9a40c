"""Fewer and larger messages from a replica to its ingress."""

import math
import time
from collections.abc import AsyncGenerator, Callable

from actors.requests import Update


async def coalesced(
    updates: AsyncGenerator[Update, None],
    gap_s: Callable[[], float],
    clock: Callable[[], float] = time.monotonic,
) -> AsyncGenerator[Update, None]:
    """Merge the updates within a gap of the last one sent. The first and last tokens never wait."""
    held: Update | None = None
    sent_at = -math.inf
    async for update in updates:
        if held is None:
            held = update
        else:
            held.extend(update)
        if held.finish or clock() - sent_at >= gap_s():
            if held.tokens:
                sent_at = clock()
            yield held
            held = None
    if held:
        yield held
