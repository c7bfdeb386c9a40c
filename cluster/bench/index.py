"""`python -m cluster.bench.index`: the router's time for a request, and the index's time and memory."""

import asyncio
import json
import os
import random
import time
import tracemalloc
from statistics import median

from redis import Redis

from cluster.local.processes import RedisProcess
from kvcache.keys import KEY_BYTES, Key
from kvcache.tiers import Tier
from router.index.contract import IndexStore
from router.index.embedded import EmbeddedStore
from router.index.mirror import Mirror
from router.index.records import (
    COMPUTED,
    LOG_BATCHES,
    REMOVED,
    IndexedReplica,
    IndexUpdate,
    Note,
    NoteKind,
    Position,
    pack_move,
    page_id,
)
from router.index.redis_store import RedisStore
from router.layout import PageLayout
from router.policy import Candidates, Router
from router.status import ReplicaStatus, Speeds, TierUsage

_REPLICAS = 64
_PROMPT_TOKENS = 8192
_BLOCK_TOKENS = 16
_RANKINGS = 500
_BATCH_PAGES = 64  # About what a busy replica computes between two polls.
_PAGES = 2 * LOG_BATCHES * _BATCH_PAGES
# A busy replica computes into a full cache, so it stores a page and removes one for each block.
_BUSY_TOKENS_PER_S = 10_000
_STATUS = ReplicaStatus(
    8, 2, 6, 4000, 64, {"device": TierUsage(60_000, 0, 50_000)}, Speeds(0.01, 8000)
).encode()


def _keys(count: int) -> list[Key]:
    return [os.urandom(KEY_BYTES) for _ in range(count)]


def _loaded_mirror(moves: dict[str, bytes]) -> Mirror:
    mirror = Mirror()
    for member in mirror.update(
        [IndexedReplica(name, Position("", 0), None, _STATUS, 0) for name in moves], 0
    ):
        mirror.apply(member.replica, moves[member.replica])
        mirror.loaded(member)
    return mirror


def rank_ms(holders: int) -> float:
    """The median, when each of `holders` busy replicas has its own share of the prompt, over three tiers."""
    rng, keys = random.Random(0), _keys(_PROMPT_TOKENS // _BLOCK_TOKENS)
    moves = {}
    for number in range(_REPLICAS):
        device, host, disk = sorted(rng.sample(range(len(keys)), 3)) if number < holders else (0, 0, 0)
        tiers = [Tier.DEVICE] * device + [Tier.HOST] * (host - device) + [Tier.DISK] * (disk - host)
        pages = [*zip(keys, tiers, strict=False), *((key, Tier.DEVICE) for key in _keys(2000))]
        moves[f"replica-{number}"] = b"".join(pack_move(page_id(0, key), tier) for key, tier in pages)
    router = Router(_loaded_mirror(moves))
    among = [Candidates(moves, PageLayout(_BLOCK_TOKENS), keys)]
    times = []
    for _ in range(_RANKINGS):
        start = time.perf_counter()
        route = router.route(among, _PROMPT_TOKENS, 0)
        times.append(time.perf_counter() - start)
        router.finish(route, 0)
    return 1000 * median(times)


def mirror_bytes_per_page() -> float:
    share = _PAGES // _REPLICAS
    moves = {
        str(number): b"".join(pack_move(page_id(0, key), Tier.DEVICE) for key in _keys(share))
        for number in range(_REPLICAS)
    }
    tracemalloc.start()
    mirror = _loaded_mirror(moves)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / len(mirror)


def _traffic(claimed: bool) -> tuple[list[IndexUpdate], list[IndexUpdate]]:
    """Batches that fill one replica's cache, and batches that then replace every page of it."""
    pages = [page_id(0, key) for key in _keys(2 * _PAGES)]
    batches = []
    for number, start in enumerate(range(0, len(pages), _BATCH_PAGES)):
        new = pages[start : start + _BATCH_PAGES]
        old = pages[start - _PAGES : start - _PAGES + _BATCH_PAGES] if start >= _PAGES else []
        moves = [pack_move(page, REMOVED) for page in old] + [pack_move(page, COMPUTED) for page in new]
        notes = [Note(NoteKind.CLAIM, page, 80, 300.0) for page in new if claimed]
        notes += [Note(NoteKind.RELEASE, page) for page in new if claimed]
        batches.append(IndexUpdate("busy", "session", number, b"".join(moves), tuple(notes), _STATUS))
    return batches[: len(batches) // 2], batches[len(batches) // 2 :]


async def _send(store: IndexStore, batches: list[IndexUpdate]) -> None:
    for batch in batches:
        assert (await store.publish(batch)).accepted


def _redis_cpu_s(client: Redis) -> float:
    cpu = client.info("cpu")
    return float(cpu["used_cpu_user"] + cpu["used_cpu_sys"])


async def _measure(store: IndexStore, client: Redis | None, claimed: bool) -> dict[str, float]:
    """Time is the CPU time of the process that holds the index, with the other replicas' pages beside it."""
    for number in range(_REPLICAS - 1):
        moves = b"".join(pack_move(page_id(0, key), Tier.DEVICE) for key in _keys(1000))
        await store.publish(IndexUpdate(f"replica-{number}", "session", 0, moves, (), _STATUS))
    filling, churning = _traffic(claimed)
    tracemalloc.start()
    before = client.info("memory")["used_memory"] if client else 0
    await _send(store, filling)
    size = client.info("memory")["used_memory"] - before if client else tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    start_s = _redis_cpu_s(client) if client else time.process_time()
    await _send(store, churning)
    events_per_s = 2 * _PAGES / ((_redis_cpu_s(client) if client else time.process_time()) - start_s)
    await store.close()
    return {
        "events_per_s": round(events_per_s),
        "bytes_per_page": round(size / _PAGES),
        "busy_replicas_per_core": int(events_per_s / (2 * _BUSY_TOKENS_PER_S / _BLOCK_TOKENS)),
    }


async def _measure_stores(url: str) -> dict[str, dict[str, float]]:
    figures = {}
    with Redis.from_url(url) as client:
        for name, claimed in (("plain", False), ("all_claimed", True)):
            figures[f"redis_{name}"] = await _measure(RedisStore(url, name, lease_s=3600), client, claimed)
            figures[f"embedded_{name}"] = await _measure(EmbeddedStore(lease_s=3600), None, claimed)
    return figures


def main() -> None:
    server = RedisProcess()
    try:
        stores = asyncio.run(_measure_stores(server.url))
    finally:
        server.stop()
    ranking = {f"{holders}_holders": round(rank_ms(holders), 3) for holders in (0, 4, _REPLICAS)}
    report = {"rank_ms": ranking, "mirror_bytes_per_page": round(mirror_bytes_per_page()), **stores}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
