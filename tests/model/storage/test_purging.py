"""Purges in a real engine. A crash is a copy of its folders, taken while its deletes are held up."""

import asyncio
import errno
import os
import shutil
import threading
import time
from concurrent.futures import Future

import pytest

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.requests import CachePolicy, GenerateRequest, UnavailableError
from kvcache.keys import Owner, Scope
from kvcache.purges import ACCEPTED_HEADER, Purge, PurgeLog
from kvcache.storage import SharedFolderConnector
from kvcache.storage.files import PageFiles
from kvcache.storage.purge_records import PurgeRecords
from tests.model.checkpoints import tiny_llama
from tests.model.storage.rig import page_files
from tests.server.client import eventually

GONE = Scope(*Owner.of("", "gone"))


class Recordless(SharedFolderConnector):
    """Written when a connector's `purge` returned nothing."""

    told = []  # noqa: RUF012

    def purge(self, until):
        self.told.append(dict(until))


class Refusing(SharedFolderConnector):
    def purge(self, until):
        raise ConnectionError("https://user:secret@store")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_llama(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def start(model, tmp_path):
    engines = []

    def start(place="live", disk=True, connector=None, **kv_cache):
        if disk:
            kv_cache |= {"disk_cache_path": tmp_path / place / "disk", "disk_cache_size": "16MiB"}
        if connector:
            args = {"path": tmp_path / place / "shared", "max_size": "16MiB"}
            kv_cache["connector"] = {"import_path": f"{__name__}:{connector.__name__}", "args": args}
        engines.append(EngineCore(EngineConfig(model=model, kv_cache={"max_tokens": 256} | kv_cache)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def crash(tmp_path):
    return lambda: shutil.copytree(tmp_path / "live", tmp_path / "crashed") and "crashed"


@pytest.fixture
def hold(start):
    """Stops a lane's thread until the test ends."""
    over = threading.Event()
    yield lambda lane: lane.calls.put(over.wait)
    over.set()


async def hits(engine, store=False):
    cached = []
    for salt in ("gone", "kept"):
        request = GenerateRequest(list(range(3, 36)), 1, cache=CachePolicy(salt=salt, store=store))
        cached += [update.report.cached_tokens async for update in engine.stream(request)]
    return cached


async def fill(*engines):
    for engine in engines:
        await hits(engine, store=True)
    for engine in engines:
        engine.close()


async def purge(engine):
    return await engine.purger.purge(Purge(GONE, time.time()))


def files_of(folder, scope=GONE):
    return [path for path in page_files(folder) if PageFiles.any_head(path).header.owner.within({scope})]


async def test_the_answer_waits_for_no_page_file_and_a_crash_at_once_undoes_nothing(
    start, crash, hold, tmp_path
):
    await fill(start())
    engine = start()
    hold(engine._parts.storage._writer)
    assert (await purge(engine), await hits(engine), len(files_of(tmp_path))) == (2, [0, 32], 2)
    assert not (tmp_path / "live/disk/0/purges").exists()  # That one says that the files are gone.
    restarted = start(crash())
    assert await hits(restarted) == [0, 32]
    eventually(lambda: (tmp_path / "crashed/disk/0/purges").exists())
    assert not files_of(tmp_path / "crashed")
    await fill(restarted)
    assert await hits(start("crashed")) == [32, 32]


async def test_the_record_and_its_folder_are_synced_before_the_answer(start, hold, tmp_path, monkeypatch):
    engine, synced, fsync, folder = start(), [], os.fsync, tmp_path / "live/disk/0"
    hold(engine._parts.storage._writer)
    monkeypatch.setattr(os, "fsync", lambda file: fsync(file) or synced.append(os.fstat(file).st_ino))
    await purge(engine)
    assert synced == [path.stat().st_ino for path in (folder / "purges-accepted", folder, folder.parent)]
    data = (folder / "purges-accepted").read_bytes()
    assert (data[:12], data[28:60], len(data)) == (b"SALTACPT\x01\0\0\0", b"".join(GONE), 68)


async def test_a_record_that_fails_is_refused_with_its_cause_and_the_same_purge_can_be_sent_again(
    start, crash, hold, monkeypatch
):
    def read_only(_):
        raise OSError(errno.EROFS, "Read-only file system", "/some/path")

    await fill(start())
    engine, same = start(), Purge(GONE, 1.0)
    hold(engine._parts.storage._writer)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", read_only)
        with pytest.raises(
            UnavailableError, match=r"^the disk tier cannot record it: Read-only file system$"
        ):
            await engine.purger.purge(same)
    assert await hits(engine) == [0, 32]
    await engine.purger.purge(same)
    assert await hits(start(crash())) == [0, 32]


@pytest.mark.parametrize(("name", "left"), [("purges-accepted", [0, 0]), ("purges", [0, 32])])
async def test_a_damaged_record_costs_hits_and_brings_nothing_back(start, crash, hold, tmp_path, name, left):
    await fill(start())
    engine = start()
    hold(engine._parts.storage._writer)
    await purge(engine)
    (tmp_path / crash() / "disk/0" / name).write_bytes(b"SALT")
    restarted = start("crashed")
    assert await hits(restarted) == left
    await fill(restarted)
    assert await hits(start("crashed")) == [32, 32]


async def test_other_models_files_and_folders_that_nobody_holds_are_covered_and_then_emptied(
    start, crash, hold, tmp_path
):
    await fill(start(), start())
    await fill(start(tokens_per_block=8))
    engine, live = start(), tmp_path / "live"
    assert (len(files_of(live / "disk/0")), len(files_of(live / "disk/1"))) == (2 + 4, 2)
    engine._parts.storage._writer.calls.put((resume := threading.Event()).wait)
    await purge(engine)
    crashed = crash()
    resume.set()
    eventually(lambda: (live / "disk/0/purges").exists())
    assert (files_of(live), len(page_files(live))) == ([], 2 + 4 + 2)
    other_model, beside = start(crashed, tokens_per_block=8), start(crashed)
    assert [await hits(other_model), await hits(beside)] == [[0, 32]] * 2


async def test_a_shared_folder_keeps_its_own_record_which_other_clusters_heed(start, crash, hold, tmp_path):
    await fill(start(disk=False, connector=SharedFolderConnector))
    engine, other = (start(disk=False, connector=SharedFolderConnector) for _ in range(2))
    hold(engine._parts.connector._writer)
    await purge(engine)
    crashed = crash()
    assert len(files_of(tmp_path / crashed)) == 2
    assert await hits(other) == [0, 32]
    restarted = start(crashed, disk=False, connector=SharedFolderConnector)
    assert await hits(restarted) == [0, 32]
    eventually(lambda: not any((tmp_path / crashed / "shared/purges-v1").iterdir()))
    assert not files_of(tmp_path / crashed)
    await fill(restarted)
    assert await hits(start(crashed, disk=False, connector=SharedFolderConnector)) == [32, 32]


async def test_a_connector_without_a_record_is_told_again_from_the_disk_tiers(start, crash, hold):
    engine = start(connector=Recordless)
    hold(engine._parts.storage._writer)
    await engine.purger.purge(Purge(GONE, 5.0))
    start(crash(), connector=Recordless)
    assert Recordless.told[-2:] == [{GONE: float("inf")}, {GONE: 5.0}]


async def test_with_no_disk_tier_it_answers_for_itself_and_the_log_says_so_once(start, caplog):
    engine = start(connector=Recordless, disk=False)
    assert [await purge(engine), await purge(engine)] == [0, 0]
    assert caplog.text.count("nothing would repeat") == 1


async def test_a_purge_that_the_connector_refuses_is_refused(start):
    with pytest.raises(UnavailableError, match=r"^the connector cannot record it: ConnectionError$"):
        await purge(start(connector=Refusing))


async def test_a_record_that_cannot_be_read_fails_the_start_and_costs_no_page(start, tmp_path, caplog):
    await fill(start(), start())
    for folder in "01":
        (tmp_path / "live/disk" / folder / "purges-accepted").mkdir()
    with pytest.raises(ValueError, match="0/purges-accepted cannot be used: Is a directory"):
        start()
    (tmp_path / "live/disk/0/purges-accepted").rmdir()
    assert await hits(start()) == [32, 32]
    assert "1/purges-accepted cannot be read" in caplog.text


async def test_a_flood_of_purges_during_one_step_costs_one_write(start, monkeypatch):
    engine, written, write = start(), [], PurgeRecords._write
    monkeypatch.setattr(PurgeRecords, "_write", lambda *args: written.append(args[1]) or write(*args))
    engine._loop.call((step := Future()).result)
    answers = [engine.purger.submit(Purge(Scope(*Owner.of("", str(n))), 1.0)) for n in range(500)]
    step.set_result(None)
    await asyncio.gather(*map(asyncio.wrap_future, answers))
    record = (engine._parts.storage.disk.path / "purges-accepted").read_bytes()
    assert (written.count("purges-accepted"), len(list(PurgeLog.parse(record, ACCEPTED_HEADER)))) == (1, 500)
