import math
import threading
import time

import pytest

from actors import Engine
from kvcache.config import ConnectorConfig
from kvcache.connector import ConnectorError, load_connector
from kvcache.keys import Owner, Scope, tenant_key
from kvcache.storage import SharedFolderConnector
from kvcache.storage.files import PageFiles
from tests.model.storage.rig import FILE_BYTES, RealCache, page_files
from tests.server.client import eventually
from tests.unit.cache.harness import at, run_of

P = [*run_of(3), 9]
SHARED_FOLDER = "kvcache.storage:SharedFolderConnector"


class CapacityOnly:
    capacity_only = True
    layouts = []  # noqa: RUF012

    def __init__(self):
        self.worker = self

    def register(self, layout):
        self.layouts.append(layout)

    def close(self):
        pass


class Incomplete(CapacityOnly):
    capacity_only = False


def connected(path, files=64, min_priority=35, **options):
    connector = SharedFolderConnector(path=path, max_size=files * FILE_BYTES, min_priority=min_priority)
    return RealCache(connector=connector, **options)


def fill(path, *prompts, **options):
    cache = connected(path, **options)
    for prompt, retention, namespace in prompts:
        cache.serve(prompt, retention, **namespace)
    cache.close()


def test_a_long_prompt_that_misses_costs_a_few_looks_at_the_folder(tmp_path, monkeypatch):
    fill(tmp_path, (P, at(80), {}))
    second, looks, path_of = connected(tmp_path), [], PageFiles.path_of
    monkeypatch.setattr(PageFiles, "path_of", lambda *call: looks.append(call) or path_of(*call))
    second.cache.fetch(second.chain([7] * 4000), Owner.of("", None))
    second.rest()
    assert 0 < len(looks) <= 4


def test_a_second_cache_hits_what_the_first_computed_under_the_same_salt_and_model(tmp_path):
    fill(tmp_path, (P, at(80), {"salt": "a"}))
    second = connected(tmp_path)
    second.cache.fetch(second.chain(P, salt="a"), Owner.of("", "a"))
    second.rest()
    assert [record.retention.priority for record in second.records(P, salt="a")] == [80] * 3
    assert [second.serve(P, salt=salt) for salt in ("a", "b")] == [12, 0]
    assert connected(tmp_path, model="other").serve(P, salt="a") == 0


def test_pages_below_the_minimum_priority_are_not_saved(tmp_path):
    fill(tmp_path, (P, at(49), {}), (run_of(2, 100), at(50), {}), min_priority=50)
    assert len(page_files(tmp_path)) == 2


def test_the_cap_holds_and_the_cheapest_tails_go_first(tmp_path):
    flood = [(run_of(2, 100 * n), None, {}) for n in range(1, 9)]
    fill(tmp_path, (P, at(90), {}), *flood, files=6)
    assert len(page_files(tmp_path)) == 6
    second = connected(tmp_path, min_priority=100)
    assert [second.serve(prompt) for prompt in (P, [*run_of(2, 800), 9], [*run_of(2, 700), 9])] == [12, 8, 4]


def test_a_damaged_page_is_a_miss_and_is_replaced(tmp_path):
    fill(tmp_path, (P, None, {}))
    second = connected(tmp_path)
    second.connector._volume.files.path_of(0, second.chain(P).keys[1]).write_bytes(b"rubbish")
    assert second.serve(P) == 4
    second.close()
    assert connected(tmp_path).serve(P) == 12


def test_a_purge_deletes_the_tenants_files(tmp_path):
    fill(tmp_path, (P, None, {"tenant": "a"}), (P, None, {"tenant": "b"}))
    cache = connected(tmp_path)
    cache.cache.purge({Scope(tenant_key("a"))})
    cache.close()
    assert [connected(tmp_path).serve(P, tenant=tenant) for tenant in "ab"] == [0, 12]


def test_a_salts_purge_reaches_other_models_pages_and_its_replay_spares_newer_ones(tmp_path):
    fill(tmp_path, (P, None, {"salt": "a"}), model="earlier")
    for until, left in ((time.time() - 3600, 3), (time.time(), 0)):
        cache = connected(tmp_path)
        cache.cache.purge_connector({Scope(*Owner.of("", "a")): until})
        cache.close()
        assert len(page_files(tmp_path)) == left


def test_a_purge_that_fails_on_one_file_deletes_the_rest_and_is_tried_again(tmp_path, monkeypatch):
    fill(tmp_path, (P, None, {}))
    stale, any_head = page_files(tmp_path)[:1], PageFiles.any_head

    def read(path):
        if path in stale:
            raise OSError("Stale file handle")
        return any_head(path)

    monkeypatch.setattr(PageFiles, "any_head", staticmethod(read))
    monkeypatch.setattr("kvcache.storage.shared_folder._RETRY_S", 0)
    cache = connected(tmp_path, min_priority=100)
    cache.cache.purge_connector({Scope(tenant_key("")): time.time()})
    eventually(lambda: page_files(tmp_path) == stale)
    stale.clear()
    cache.serve(run_of(2, 100))
    eventually(lambda: not page_files(tmp_path))


def test_a_hung_volume_costs_hits_and_no_request(tmp_path, monkeypatch):
    fill(tmp_path, (P, None, {}))
    woken = threading.Event()
    monkeypatch.setattr(PageFiles, "read", lambda *_: woken.wait())
    cache, start = connected(tmp_path, device=8, copy_timeout_s=1), time.monotonic()
    assert [cache.serve(P), cache.serve(P)] == [0, 13]
    assert time.monotonic() - start < 10
    woken.set()


@pytest.mark.parametrize(
    ("path", "args", "cause"),
    [
        (f"{__name__}:Incomplete", {}, "lacks per_group_priorities, worker.load, .*scheduler.purge"),
        ("no_such_module:Connector", {}, "No module named 'no_such_module'"),
        (SHARED_FOLDER, {"path": "x", "max_sise": 1}, "did you mean 'max_size'"),
    ],
)
def test_a_connector_that_cannot_work_is_refused_at_the_start(path, args, cause):
    with pytest.raises(ConnectorError, match=cause):
        load_connector(ConnectorConfig(import_path=path, args=args))


def test_a_capacity_only_connector_gets_the_layout_and_moves_nothing():
    kv_cache = {"max_tokens": 256, "connector": {"import_path": f"{__name__}:CapacityOnly"}}
    with Engine(kv_cache=kv_cache) as engine:
        engine.generate("Once upon a time " * 8, max_tokens=2)
    assert [tuple(pages.shape) for pages in CapacityOnly.layouts[0].pages] == [(16, 737_280)]


def test_a_flush_also_writes_the_pages_that_the_connector_is_still_reading(tmp_path):
    connector = SharedFolderConnector(path=tmp_path / "shared", max_size="1MiB")
    cache = RealCache(tmp_path / "disk", connector=connector)
    cache.connector._stager.calls.put((resume := threading.Event()).wait)
    cache.store(P)
    cache.cache.flush()
    resume.set()
    cache.close(flush=False)
    assert len(page_files(tmp_path / "disk")) == 3


def test_a_save_that_waits_behind_an_earlier_scan_does_not_outlive_its_purge(tmp_path):
    cache = connected(tmp_path)
    connector, resume = cache.connector, threading.Event()
    connector._writer.calls.put(resume.wait)
    connector.purge({Scope.of("other"): math.inf}).result()
    cache.serve(P, tenant="a")
    connector.purge({Scope.of("a"): math.inf}).result()
    resume.set()
    eventually(lambda: not connector._purges)
    cache.close()
    assert (page_files(tmp_path), list((tmp_path / "purges-v1").iterdir())) == ([], [])
