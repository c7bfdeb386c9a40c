"""The library with followers that are real processes, and what becomes of them."""

import math
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from actors import Engine
from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.engine.startup import Placement
from actors.requests import CachePolicy, GenerateRequest, UnavailableError
from actors.worker.ranks.memory import SpreadMemory
from cluster.local.processes import is_alive
from kvcache.storage.memory import PageMemory
from tests.model.backends import REAL_TOLERANCE, assert_within, needs_gpu
from tests.model.checkpoints import REAL_MODEL, reference_logits, tiny_llama
from tests.model.harness import random_tokens
from tests.model.thread_ranks import ThreadRank
from tests.server.client import eventually


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


def followers(engine):
    return list(map(psutil.Process, engine._core.rank_pids[1:]))


def check_cold_and_warm(engine, model, tolerance):
    query, labels = random_tokens(70), list(range(256))
    wanted = reference_logits(model, [*query, 7])[-1].log_softmax(0)[labels]
    for _ in range(2):
        assert_within(torch.tensor(engine.score(query, [[7]], labels).scores[0]).log(), wanted, tolerance)
    assert len(engine.lookup(query)) == 4


def test_real_weights_whose_heads_two_context_ranks_share_unevenly():
    with Engine(
        REAL_MODEL, backend="cpu", context_parallel_size=2, max_seq_len=128, step_timeout_s=math.inf
    ) as engine:
        (follower,) = followers(engine)
        check_cold_and_warm(engine, REAL_MODEL, REAL_TOLERANCE["cpu"])
    assert not is_alive(follower)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("tensor", "context"), [(2, 1), (1, 2), (2, 2)])
def test_over_nccl(model, tensor, context):
    if torch.cuda.device_count() < tensor * context:
        pytest.skip(f"needs {tensor * context} GPUs")
    cache = {"max_tokens": 4096, "host_cache_size": "64MiB"}
    sizes = {"tensor_parallel_size": tensor, "context_parallel_size": context}
    with Engine(model, dtype="float16", kv_cache=cache, **sizes) as engine:
        check_cold_and_warm(engine, model, REAL_TOLERANCE["cuda"])
        assert engine.generate([5], max_tokens=40, ignore_eos=True).choices[0].finish_reason == "length"


def test_a_rank_that_hangs_fails_the_open_stream_in_bounded_time_and_is_ended(model):
    with Engine(model, backend="cpu", tensor_parallel_size=2, rank_timeout_s=3) as engine:
        (follower,) = followers(engine)
        stream = engine.stream([5], max_tokens=2000, ignore_eos=True)
        next(stream)
        follower.suspend()
        began = time.monotonic()
        with pytest.raises(UnavailableError, match="rank 1 has been silent for 3 s"):
            list(stream)
        assert time.monotonic() - began < 10
        eventually(lambda: not is_alive(follower), 5)
        with pytest.raises(UnavailableError):
            engine._core.check_health()


def test_a_follower_ends_and_cleans_up_when_its_leader_is_killed(model):
    script = (
        "e = actors.Engine(sys.argv[1], backend='cpu', tensor_parallel_size=2); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"import actors, sys; {script}", model], **pipes) as leader:
        leader.stdout.readline()
        (follower,) = psutil.Process(leader.pid).children()
        folder = Path(follower.cmdline()[-2])
        assert folder.is_dir()
        leader.kill()
    eventually(lambda: not is_alive(follower), 5)
    assert not folder.exists()


@pytest.fixture
def stuck():
    """A function that returns only after the test."""
    over = threading.Event()
    yield lambda *arguments: over.wait()
    over.set()


def test_a_follower_that_never_ends_loading_fails_the_start(model, monkeypatch, stuck):
    monkeypatch.setattr("actors.worker.ranks.rank_worker.ModelShard", stuck)
    monkeypatch.setattr("actors.worker.ranks.executor._START_S", 1)
    config = EngineConfig(model=str(model), backend="cpu", tensor_parallel_size=2, step_timeout_s=2)
    with pytest.raises(UnavailableError, match="the ranks have not answered for 2 s"):
        EngineCore(config, Placement(launcher=ThreadRank))


async def test_a_copy_that_one_rank_never_does_is_not_done_and_fails_the_replica(model, monkeypatch, stuck):
    config = EngineConfig(model=str(model), backend="cpu", tensor_parallel_size=2, step_timeout_s=2)
    prompt, copy = random_tokens(40), PageMemory.copy
    with closing(EngineCore(config, Placement(launcher=ThreadRank))) as engine:
        async for _ in engine.stream(GenerateRequest(prompt, 1)):
            pass
        keys = CachePolicy().chain(engine.info.fingerprint, 16, prompt).keys
        assert len(await engine.ask(lambda cache: cache.export_pages(keys))) == 2

        def on_the_leader_alone(memory, *arguments):
            return (copy if isinstance(memory, SpreadMemory) else stuck)(memory, *arguments)

        monkeypatch.setattr(PageMemory, "copy", on_the_leader_alone)
        with pytest.raises(UnavailableError, match="the ranks have not answered for 2 s"):
            await engine.ask(lambda cache: cache.export_pages(keys))


@pytest.mark.parametrize("failing", ["RankWorker.__init__", "PageMemory"])
def test_a_follower_that_cannot_start_says_why(model, monkeypatch, failing):
    def refuse(*arguments):
        raise MemoryError("there is no room")

    monkeypatch.setattr(f"actors.worker.ranks.rank_worker.{failing}", refuse)
    config = EngineConfig(model=str(model), backend="cpu", context_parallel_size=2)
    with pytest.raises(UnavailableError, match=r"rank 1 has failed \(MemoryError: there is no room\)"):
        EngineCore(config, Placement(launcher=ThreadRank))
