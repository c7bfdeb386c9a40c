import errno
import os
import struct
import threading
import time

import pytest
import torch
from xxhash import xxh3_64_digest, xxh3_128_digest

from kvcache.keys import Chain, Scope, digest, namespace_key, tenant_key
from kvcache.purges import PurgeLog
from kvcache.storage.files import PageFiles
from tests.model.storage.rig import FILE_BYTES, RealCache, page_files
from tests.unit.cache.harness import at, run_of

P = run_of(3)
GPU = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


def spilled(path, retention=None, **options):
    cache = RealCache(path, **options)
    cache.serve(P, retention)
    cache.press(3)
    cache.rest()
    return cache


def file_of(cache, block):
    return cache.storage.disk.files.path_of(0, cache.chain(P).keys[block])


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_pages_keep_their_bytes_through_every_tier(tmp_path, place):
    cache = RealCache(tmp_path, disk=64, host=6, place=place)
    prompts = [run_of(3, 100 * n) for n in range(8)]
    assert [cache.serve(prompt) for prompt in prompts] == [0] * 8
    assert {tier for prompt in prompts for tier in cache.tiers(prompt)} == {"device", "host", "disk"}
    assert [cache.serve(prompt) for prompt in reversed(prompts)] == [12] * 8


def test_a_file_is_laid_out_as_documented(tmp_path):
    start = time.time()
    cache = spilled(tmp_path, at(80, 60_000))
    chain, data = cache.chain(P), file_of(cache, 1).read_bytes()
    key, model = chain.keys[1], digest(b"model")
    assert file_of(cache, 1) == tmp_path / "0" / f"v1-{model.hex()}" / key.hex()[:2] / f"{key.hex()}-0.page"
    assert data[:16] == b"SALTPAGE" + struct.pack("<HHI", 1, 0, 1)
    assert data[16:96] == model + key + chain.keys[0] + tenant_key("") + namespace_key("")
    written_at, size = struct.unpack("<dQ", data[96:112])
    assert start <= written_at <= time.time()
    assert (size, data[4096:]) == (64, key * 4)
    assert data[112:136] == xxh3_128_digest(data[4096:]) + xxh3_64_digest(data[:128])
    assert struct.unpack("<B?6xdd", data[512:536]) == (80, False, 60, pytest.approx(start + 60, abs=20))
    assert data[536:544] == xxh3_64_digest(data[512:536])


def test_nobody_else_can_read_the_folder(tmp_path):
    spilled(tmp_path / "pages")
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


def test_a_restart_finds_the_pages_with_their_retention(tmp_path):
    cache = RealCache(tmp_path, device=8)
    cache.serve(P, at(80, 60_000))
    cache.serve(run_of(2, 100), at(90, 100))
    cache.serve(run_of(2, 200), at(10))
    cache.close()
    time.sleep(0.1)
    cache = RealCache(tmp_path)
    assert [cache.priorities(run_of(2, first)) for first in (0, 100, 200)] == [[80, 80], [35, 35], []]
    assert 30 < cache.records(P)[0].retention.expires_in_s < 59.95
    assert cache.serve(P) == 12


def test_a_claim_on_a_page_that_is_on_disk_survives_a_crash(tmp_path):
    cache = spilled(tmp_path)
    cache.serve(P, at(90))
    cache.close(flush=False)
    assert RealCache(tmp_path).priorities(P) == [90] * 3


def flip(offset):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


def swap(path):
    path.write_bytes(next(other for other in page_files(path.parents[1]) if other != path).read_bytes())


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "damage", [flip(4100), flip(40), swap, os.unlink, lambda path: os.truncate(path, 4100)]
)
def test_a_damaged_page_is_a_miss(tmp_path, damage, restart):
    cache = spilled(tmp_path)
    damage(file_of(cache, 1))
    if restart:
        cache.close(flush=False)
        cache = RealCache(tmp_path)
    assert [cache.serve(P), cache.serve(P)] == [4, 12]
    assert restart or cache.cache.counters["disk_errors"] == 1


def test_a_torn_retention_record_costs_only_the_retention(tmp_path):
    cache = spilled(tmp_path, at(80))
    cache.close(flush=False)
    flip(512)(file_of(cache, 2))
    assert RealCache(tmp_path).priorities(P) == [80, 80, 35]


def test_half_written_files_and_suspended_pages_are_cleared_at_a_restart(tmp_path):
    cache = RealCache(tmp_path)
    cache.run([1, 2]).suspend()
    cache.press()
    cache.close(flush=False)
    (private,) = page_files(tmp_path)
    private.with_suffix(".0.part").write_bytes(b"half")
    RealCache(tmp_path)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]


def test_another_models_pages_are_kept_only_while_there_is_room(tmp_path):
    spilled(tmp_path, disk=6).close()
    other = RealCache(tmp_path, disk=6, model="other")
    assert other.serve(P) == 0
    other.close()
    again = RealCache(tmp_path, disk=6)
    assert again.serve(P) == 12
    for first in (100, 200, 300):
        again.serve(run_of(3, first))
    again.close()
    assert len({path.parents[1] for path in page_files(tmp_path)}) == 1
    assert sum(path.stat().st_size for path in page_files(tmp_path)) <= 6 * FILE_BYTES


def test_a_smaller_quota_keeps_the_dearest(tmp_path):
    cache = RealCache(tmp_path)
    cache.serve(run_of(2), at(90))
    cache.serve(run_of(2, 100))
    cache.close()
    cache = RealCache(tmp_path, disk=2)
    cache.close()
    assert (cache.priorities(run_of(2)), len(page_files(tmp_path))) == ([90, 90], 2)


def test_each_writer_has_a_folder_of_its_own_and_a_restart_prefers_a_warm_one(tmp_path):
    first, second = RealCache(tmp_path), spilled(tmp_path)
    assert [cache.storage.disk.path.name for cache in (first, second)] == ["0", "1"]
    first.close()
    second.close()
    assert RealCache(tmp_path).serve(P) == 12


def test_a_path_that_cannot_be_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"disk_cache_path .*file.* cannot be used"):
        RealCache(tmp_path / "file" / "pages")


def test_a_purge_is_not_recorded_while_one_of_its_files_is_left(tmp_path):
    cache = spilled(tmp_path)
    file_of(cache, 0).unlink()
    file_of(cache, 0).mkdir()  # It cannot be unlinked.
    cache.cache.purge({Scope(tenant_key(""))})
    cache.rest()
    cache.storage.after_writes((tried := threading.Event()).set)
    assert tried.wait(20)
    with pytest.raises(OSError, match="could not be deleted"):
        cache.storage.purge_records.finish(PurgeLog()).result()


# a3444b0 filed a page under its chain's root, and under the tenant given to `acquire`, if any.
@pytest.mark.parametrize("filed_under", [None, "a", ""])
def test_a_library_users_purge_of_a_salt_reaches_the_files_of_an_earlier_run(tmp_path, filed_under):
    first = RealCache(tmp_path, device=8)
    chains = [first.chain(P, salt, "a") for salt in "xy"]
    for chain in chains:
        filed = chain if filed_under is None else Chain(bytes(chain.root), chain.tokens_per_block, P)
        lease = first.cache.acquire(first.cache.match(filed), tenant=filed_under or "")
        first.compute(first.ready(lease), len(P)).release()
    first.close()
    second = RealCache(tmp_path)
    assert second.cache.purge({Scope.of("a", chains[0].root)}) == 3
    second.storage.close()
    assert len(page_files(tmp_path)) == 3
    third = RealCache(tmp_path)
    assert [third.cache.match(chain).tokens for chain in chains] == [0, 12]


def test_a_full_disk_costs_hits_and_no_request(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("kvcache.storage.pagefile.encode_head", full)
    cache = spilled(tmp_path)
    assert (cache.serve(P), cache.cache.counters["disk_errors"] > 0) == (0, True)
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize("call", ["read", "write"])
def test_a_hung_disk_costs_hits_and_touches_no_slot_when_it_wakes(tmp_path, monkeypatch, call):
    cache = spilled(tmp_path, copy_timeout_s=1) if call == "read" else RealCache(tmp_path, copy_timeout_s=1)
    woken, original = threading.Event(), getattr(PageFiles, call)
    monkeypatch.setattr(PageFiles, call, lambda *arguments: woken.wait() and original(*arguments))
    others = run_of(4, 100)
    assert [cache.serve(P), cache.serve(others)] == [0, 0]
    woken.set()
    cache.wait(100)
    assert (cache.serve(others), cache.cache.counters["copy_timeouts"]) == (16, 1)
