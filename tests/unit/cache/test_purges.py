from kvcache import purges
from kvcache.keys import Scope, tenant_key
from kvcache.purges import Purge, PurgeLog
from tests.unit.cache.harness import Harness, run_of

A, B = b"a" * 16, b"b" * 16


def salted(tenant, salt, at):
    return Purge(Scope(tenant, bytes([salt]) * 16), at)


def test_only_a_later_purge_is_due():
    log = PurgeLog([salted(A, 1, 5), Purge(Scope(B), 5)])
    due = log.merge([salted(A, 1, 5), salted(A, 2, 1), salted(B, 1, 4), salted(B, 2, 6)])
    assert due == {salted(A, 2, 0).scope, salted(B, 2, 0).scope}


def test_too_many_salts_widen_into_a_purge_of_that_tenant_alone(monkeypatch):
    monkeypatch.setattr(purges, "MOST_SALTS", 3)
    log = PurgeLog([salted(B, 1, 1), *(salted(A, salt, salt) for salt in (1, 2, 3))])
    assert Scope(A) in log.merge([salted(A, 4, 4)])
    assert set(log) == {salted(B, 1, 1), Purge(Scope(A), 4)}


def test_the_stored_form_is_as_documented_and_damage_empties_it():
    log = PurgeLog([Purge(Scope(A), 2.0)])
    data = log.encode()
    assert (data[:12], data[28:]) == (b"SALTPURG\x01\0\0\0", A + bytes(16) + b"\0\0\0\0\0\0\0\x40")
    assert list(PurgeLog.decode(data)) == list(log)
    assert list(PurgeLog.decode(data[:-1])) == []


def test_a_page_that_is_purged_while_it_is_written_leaves_no_file():
    cache = Harness(device=3, disk=3)
    cache.store(run_of(2), tenant="a")
    cache.cache.flush()
    assert cache.storage.flights and cache.cache.purge({Scope(tenant_key("a"))}) == 2
    cache.wait()
    assert cache.storage.seen["device to disk"] == 2 and not cache.storage.files


def test_under_an_embargo_nothing_is_served_from_disk():
    cache, prompt = Harness(device=3, disk=3), run_of(3)
    cache.store(prompt)
    cache.press(2)
    cache.cache.embargo = True
    assert (cache.matched(prompt), cache.tiers(prompt)) == (4, ["device"])
    assert len(cache.cache.export_pages(cache.chain(prompt).keys).result) == 0
    cache.cache.embargo = False
    assert cache.matched(prompt) == 12
