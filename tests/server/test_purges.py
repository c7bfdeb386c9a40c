"""A purge of very many pages on disk, and a crash of the whole server as soon as it is answered.

SALTERN_PURGE_PAGES=100000 runs it at full size.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from cluster.local.processes import end_processes
from kvcache import Chain, namespace_key
from kvcache.copies import PageHeader
from kvcache.keys import Owner, Scope
from kvcache.purges import PurgeLog
from kvcache.retention import Retention
from kvcache.storage.files import PageFiles
from tests.index.stored.scenario import fixed_model
from tests.model.storage.rig import page_files
from tests.server.client import BLOCK, Client, eventually, prompt

PAGES = int(os.environ.get("SALTERN_PURGE_PAGES", "20000"))
BLOCKS = 100  # In each prompt.


def write_prompt(files, info, seed, salt):
    """Pages of zeros, which is far quicker than computing them."""
    chain = Chain(namespace_key(info.fingerprint, salt=salt), BLOCK, prompt(seed, BLOCKS * BLOCK))
    payload, owner = memoryview(bytes(info.groups[0].page_bytes)), Owner.of("", salt)
    for block, key in enumerate(chain.keys):
        files.write(PageHeader(0, key, chain.parent_key(block), owner, Retention()), payload)


def cached(client, seed, salt):
    return client.complete(prompt(seed, BLOCKS * BLOCK + 1), 1, cache_salt=salt, cache_store=False).cached


@pytest.mark.timeout(900)
def test_an_answered_purge_survives_a_kill_of_every_process(start_server, tmp_path):
    model, disk, seeds = fixed_model(tmp_path / "model"), tmp_path / "disk", range(PAGES // BLOCKS)
    kv_cache = {"max_tokens": 4096, "disk_cache_path": str(disk), "disk_cache_size": "2GiB"}
    (engine := EngineCore(EngineConfig(model=model, kv_cache=kv_cache))).close()
    files = PageFiles(disk / "0", engine.info.fingerprint, [engine.info.groups[0].page_bytes])
    for seed, salt in [*((seed, "gone") for seed in seeds), (0, "kept")]:
        write_prompt(files, engine.info, seed, salt)

    with start_server(model=model, kv_cache=kv_cache) as server:
        client = Client(server.url)
        assert [cached(client, 0, salt) for salt in ("gone", "kept")] == [BLOCKS * BLOCK] * 2

        (in_the_way := disk / "0" / "purges-accepted.part").mkdir()
        refusal = client.http.post("/v1/cache/purge", json={"cache_salt": "other"})
        assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
        assert "the disk tier cannot record it: Is a directory" in refusal.json()["error"]["message"]
        in_the_way.rmdir()

        (replica,) = client.replicas().values()
        private_folder = Path(psutil.Process(replica["pid"]).environ()["RAY_TMPDIR"])
        family, began = server.family(), time.monotonic()
        reply = client.post("/v1/cache/purge", {"cache_salt": "gone"})
        print(f"answered in {time.monotonic() - began:.3f} s")
        for process in reversed(family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        end_processes(family, 30)
        assert private_folder.name.startswith("saltern-")
        shutil.rmtree(private_folder)  # The server had no chance to.
    assert [each["pages"] for each in reply["replicas"]] == [PAGES]
    assert len(page_files(disk)) > PAGES / 2, "the kill came too late to show anything"

    with start_server(model=model, kv_cache=kv_cache) as server:
        client, probed = Client(server.url), seeds[:: len(seeds) // 20]
        assert not any(client.lookup(prompt(seed, BLOCKS * BLOCK), cache_salt="gone") for seed in probed)
        assert [cached(client, 0, salt) for salt in ("gone", "kept")] == [0, BLOCKS * BLOCK]
        tokens = prompt(0, 4 * BLOCK + 1)
        assert [client.complete(tokens, cache_salt="gone").cached for _ in range(2)] == [0, 4 * BLOCK]
        finished, gone = disk / "0" / "purges", Scope(*Owner.of("", "gone"))
        eventually(lambda: finished.exists() and PurgeLog.decode(finished.read_bytes()).latest(gone), 300)
        assert len(page_files(disk)) == BLOCKS
