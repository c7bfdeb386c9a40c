"""`python -m cluster.bench.gpu`: a Llama-8B-shaped model with random weights, against the GPU's limits."""

import asyncio
import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.requests import GenerateRequest, Sampling
from cluster.bench.random_llama import Shape, write_checkpoint
from kvcache import KvCacheConfig, LayerGroup, Tier, plan_memory
from kvcache.copies import Copy, PageHeader, Transfer
from kvcache.keys import Owner
from kvcache.retention import Retention
from kvcache.storage import TieredStorage

H100_TARGETS = {"decode": 0.7, "prefill": 0.55, "to_host": 0.8, "from_host": 0.8}
_RUNS = 5
_SHORT_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Sizes:
    decode_tokens: int = 256
    prefill_tokens: int = 4096
    copied_pages: int = 512
    stream_bytes: int = 2 << 30  # Far beyond any cache.
    matrix_size: int = 8192


def measure(shape: Shape, sizes: Sizes, device: torch.device) -> dict[str, dict[str, float]]:
    """For each workload, the rate that Saltern reaches, the limit measured beside it, and their ratio."""
    bytes_per_s, flops_per_s = _memory_bytes_per_s(sizes, device), _matrix_flops_per_s(sizes, device)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape, Path(folder), device)
        longest = sizes.prefill_tokens + sizes.decode_tokens + _SHORT_PROMPT_TOKENS
        cache = KvCacheConfig(max_tokens=4 * longest, host_cache_size=0)
        backend: Any = device.type
        config = EngineConfig(model=folder, backend=backend, max_seq_len=longest, kv_cache=cache)
        with closing(EngineCore(config)) as engine:
            token_s, prompt_s = asyncio.run(_serve(engine, sizes))
    rates = {
        "decode": (1 / token_s, bytes_per_s / shape.bytes_read_per_token),
        "prefill": (
            sizes.prefill_tokens / prompt_s,
            sizes.prefill_tokens * flops_per_s / shape.prefill_flops(sizes.prefill_tokens),
        ),
        **_copies_bytes_per_s(engine.plan.groups[0], sizes.copied_pages, device),
    }
    return {
        name: {"rate": rate, "limit": limit, "share": rate / limit} for name, (rate, limit) in rates.items()
    }


async def _serve(engine: EngineCore, sizes: Sizes) -> tuple[float, float]:
    """Seconds for each token of one stream, and to the first token of a long prompt."""
    rng = random.Random(0)

    async def seconds(prompt_tokens: int, new_tokens: int) -> float:
        prompt = rng.choices(range(engine.info.vocab_size), k=prompt_tokens)
        start = time.perf_counter()
        async for _ in engine.stream(GenerateRequest(prompt, new_tokens, Sampling(temperature=0))):
            pass
        return time.perf_counter() - start

    # The stream's short prompt counts as one of its tokens. The first run of each warms up.
    streams = [await seconds(_SHORT_PROMPT_TOKENS, sizes.decode_tokens) for _ in range(_RUNS + 1)]
    prompts = [await seconds(sizes.prefill_tokens, 1) for _ in range(_RUNS + 1)]
    return median(streams[1:]) / sizes.decode_tokens, median(prompts[1:])


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    once()
    return median(once() for _ in range(_RUNS))


def _memory_bytes_per_s(sizes: Sizes, device: torch.device) -> float:
    """The better of reading, and of reading and writing together."""
    source, target = torch.ones(2, sizes.stream_bytes // 4, device=device)
    read_s, copy_s = _seconds(source.sum, device, 10), _seconds(lambda: target.copy_(source), device, 10)
    return sizes.stream_bytes / min(read_s, copy_s / 2)


def _matrix_flops_per_s(sizes: Sizes, device: torch.device) -> float:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    left, right = torch.randn(2, sizes.matrix_size, sizes.matrix_size, dtype=dtype, device=device)
    return 2 * sizes.matrix_size**3 / _seconds(lambda: left @ right.T, device, 10)


def _copies_bytes_per_s(
    group: LayerGroup, pages: int, device: torch.device
) -> dict[str, tuple[float, float]]:
    """Scattered pages through the cache's storage, beside one plain copy of as many bytes."""
    size = pages * group.page_bytes
    config = KvCacheConfig(max_gpu_total_bytes=size, host_cache_size=size)
    finished = threading.Semaphore(0)
    header = PageHeader(0, b"", b"", Owner(b"", b""), Retention())
    slots = list(enumerate(random.Random(0).sample(range(pages), pages)))
    near = torch.zeros(size, dtype=torch.uint8, device=device)
    far = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def move(source: Tier, target: Tier) -> None:
        storage.start(Transfer([Copy(header, source, one, target, other) for one, other in slots]))
        finished.acquire()
        if storage.finished()[0].failed:
            raise RuntimeError("a copy between tiers failed")

    with closing(
        TieredStorage(plan_memory([group], config), config, "", device, finished.release)
    ) as storage:
        return {
            name: (
                size / _seconds(partial(move, *tiers), device),
                size / _seconds(partial(target.copy_, source, non_blocking=True), device),
            )
            for name, tiers, source, target in (
                ("to_host", (Tier.DEVICE, Tier.HOST), near, far),
                ("from_host", (Tier.HOST, Tier.DEVICE), far, near),
            )
        }


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    name = torch.cuda.get_device_name()
    results = measure(Shape(), Sizes(), torch.device("cuda", torch.cuda.current_device()))
    missed = [workload for workload, target in H100_TARGETS.items() if results[workload]["share"] < target]
    print(json.dumps({"gpu": name, **results, "h100_targets": H100_TARGETS, "missed": missed}, indent=2))
    if missed and "H100" in name:
        sys.exit(f"below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
