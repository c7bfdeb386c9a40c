"""Mixed load on a private cluster, while its replicas and its Redis are killed or a tenant floods it."""

import asyncio
import multiprocessing
import os
import secrets
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import httpx
import psutil
import yaml

from cluster.bench.client import BenchError, refusal
from cluster.bench.hostile import harass
from cluster.bench.traffic import Traffic
from cluster.config import ClusterConfig
from cluster.local.processes import RedisProcess, ServerProcess

# Small enough to fill early, so that pages move between tiers and later growth of memory means a leak.
SMALL_CACHE = {"max_tokens": 4096, "host_cache_size": "128MiB"}

_CLIENTS = 6
_QUIET_PAUSE_S = 1.0  # Beside a hostile tenant, each client waits this long between requests.
_QUIET_FIRST_TOKEN_S = 3.0
_KEYS = {"quiet": "SALTERN_SOAK_QUIET_KEY", "hostile": "SALTERN_SOAK_HOSTILE_KEY"}
_START_TIMEOUT_S = 1800  # It may include a download.
_RECOVERY_TIMEOUT_S = 300
_SETTLE_TIMEOUT_S = 15
_ALLOWED_GROWTH = 1.1


@dataclass(frozen=True, slots=True)
class SoakReport:
    requests: int
    failed_requests: int
    wrong_answers: int
    leaked_slots: int
    replicas_killed: int
    redis_killed: int
    early_memory_bytes: int
    late_memory_bytes: int
    first_failure: str | None
    first_token_p99_s: float
    hostile_outcomes: dict[str, int] | None

    @property
    def passed(self) -> bool:
        level = self.late_memory_bytes <= _ALLOWED_GROWTH * self.early_memory_bytes
        if (outcomes := self.hostile_outcomes) is not None and (
            self.first_token_p99_s >= _QUIET_FIRST_TOKEN_S
            or any(outcome.startswith("5") or outcome == "left open" for outcome in outcomes)
        ):
            return False
        return level and not (self.failed_requests or self.wrong_answers or self.leaked_slots)


def soak(
    config: ClusterConfig,
    seconds: float,
    tie_margin: float,
    seed: int,
    progress: Callable[[str], None],
    *,
    hostile: bool = False,
) -> SoakReport:
    if config.replicas < 2 and not hostile:
        raise BenchError("replicas: a soak kills one while another serves, so it needs at least 2")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saltern-soak-")))
        redis = RedisProcess()
        stack.callback(redis.stop)
        settings = config.model_dump(mode="json", exclude_unset=True) | {"redis_url": redis.url}
        keys = {tenant: secrets.token_hex(16) for tenant in _KEYS if hostile}
        if hostile:
            settings["tenants"] = [{"name": tenant, "api_key_env": name} for tenant, name in _KEYS.items()]
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        progress(f"Starting {config.replicas} replicas")
        environment = os.environ | {_KEYS[tenant]: key for tenant, key in keys.items()}
        server = ServerProcess(
            ["--config", str(folder / "config.yaml")], folder / "log", environment=environment
        )
        stack.callback(server.stop)
        server.wait_until_ready(_START_TIMEOUT_S)
        return asyncio.run(
            _Soak(config, server, redis, keys, Random(seed), progress).run(seconds, tie_margin)
        )


class _Soak:
    def __init__(
        self,
        config: ClusterConfig,
        server: ServerProcess,
        redis: RedisProcess,
        keys: dict[str, str],
        rng: Random,
        progress: Callable[[str], None],
    ) -> None:
        self._http = httpx.AsyncClient(base_url=server.url, timeout=_RECOVERY_TIMEOUT_S, trust_env=False)
        self._hostile_key = keys.get("hostile")
        if keys:
            self._http.headers["x-api-key"] = keys["quiet"]
        self._traffic = Traffic(self._http, config.model_name, rng)
        self._replicas = config.replicas
        self._server = server
        self._redis = redis
        self._rng = rng
        self._progress = progress
        self._replicas_killed = self._redis_killed = 0
        self._end = 0.0

    async def run(self, seconds: float, tie_margin: float) -> SoakReport:
        async with self._http:
            self._progress("Learning the right answers")
            await self._traffic.learn_answers(tie_margin)
            spared = (await self._describe())[0]["pid"]  # Only a process that lives on can show a leak.
            self._end = time.monotonic() + seconds
            memory: list[int] = []
            outcomes, *_ = await asyncio.gather(
                self._harass(self._hostile_key, seconds)
                if self._hostile_key
                else self._cause_faults(spared, pause_s=min(20, seconds / 10)),
                self._watch_memory(memory, [self._server.process.pid, spared], seconds / 100),
                *(self._send() for _ in range(_CLIENTS)),
            )
            leaked = await self._leaked_slots()
        counts, third = self._traffic.counts, max(1, len(memory) // 3)
        waits = sorted(self._traffic.first_tokens_s) or [0.0]
        return SoakReport(
            requests=counts.total() - counts["wrong"],
            failed_requests=counts["failed"],
            wrong_answers=counts["wrong"],
            leaked_slots=leaked,
            replicas_killed=self._replicas_killed,
            redis_killed=self._redis_killed,
            early_memory_bytes=statistics.median_low(memory[-2 * third :][:third]),
            late_memory_bytes=statistics.median_low(memory[-third:]),
            first_failure=self._traffic.first_failure,
            first_token_p99_s=round(waits[len(waits) * 99 // 100], 3),
            hostile_outcomes=outcomes and dict(sorted(outcomes.items())),
        )

    async def _send(self) -> None:
        while time.monotonic() < self._end:
            await self._traffic.send_one()
            if self._hostile_key:
                await asyncio.sleep(self._rng.uniform(0, 2 * _QUIET_PAUSE_S))

    async def _harass(self, key: str, seconds: float) -> Counter[str]:
        (model,) = (await self._http.get("/v1/models")).json()["data"]
        arguments = self._server.url, key, model["max_model_len"], seconds, self._rng.getrandbits(64)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return await asyncio.get_running_loop().run_in_executor(process, harass, *arguments)

    async def _watch_memory(self, samples: list[int], pids: list[int], period_s: float) -> None:
        while not samples or time.monotonic() < self._end:
            try:
                samples.append(sum(psutil.Process(pid).memory_info().rss for pid in pids))
            except psutil.NoSuchProcess as error:
                raise BenchError(f"process {error.pid} died, and the soak had not killed it") from None
            await asyncio.sleep(period_s)

    async def _cause_faults(self, spared: int, pause_s: float) -> None:
        """By turns, a replica dies with Redis running and with Redis dead."""
        while time.monotonic() + 2 * pause_s < self._end:
            await asyncio.sleep(pause_s)
            without_redis = self._replicas_killed % 2 == 0
            if without_redis:
                self._redis.stop()
                self._redis_killed += 1
            victim = self._rng.choice([each for each in await self._describe() if each["pid"] != spared])
            self._server.kill_replica(victim["pid"])
            self._replicas_killed += 1
            self._progress(f"Killed replica {victim['id']}" + without_redis * " and Redis")
            await asyncio.sleep(pause_s)
            if without_redis:
                await asyncio.to_thread(self._redis.start)
            await self._await_recovery()

    async def _await_recovery(self) -> None:
        deadline = time.monotonic() + _RECOVERY_TIMEOUT_S
        while len(await self._describe()) < self._replicas:
            if time.monotonic() > deadline:
                raise BenchError(f"a killed replica was not replaced within {_RECOVERY_TIMEOUT_S} s")
            await asyncio.sleep(1)

    async def _leaked_slots(self) -> int:
        deadline = time.monotonic() + _SETTLE_TIMEOUT_S
        while True:
            tiers = [tier for replica in await self._describe() for tier in replica["tiers"].values()]
            in_use: int = sum(tier["total"] - tier["free"] - tier["evictable"] for tier in tiers)
            if not in_use or time.monotonic() > deadline:
                return in_use
            await asyncio.sleep(0.5)

    async def _describe(self) -> Any:
        key = os.environ.get("SALTERN_ADMIN_KEY")  # The server has inherited it.
        response = await self._http.get("/admin/cluster", headers={"x-api-key": key} if key else None)
        if response.is_error:
            raise refusal(response)
        return response.json()["replicas"]
