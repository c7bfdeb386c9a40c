import pytest

from kvcache import StateGroup, Tier, WindowGroup, purges
from kvcache.keys import Owner, Scope, tenant_key
from kvcache.purges import Purge, PurgeLog
from kvcache.state.page_store import PageStore
from tests.unit.cache.harness import FULL, Harness, at, run_of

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
    cache.cache.embargo(True)
    assert (cache.matched(prompt), cache.tiers(prompt)) == (4, ["device"])
    assert len(cache.cache.export_pages(cache.chain(prompt).keys).result) == 0
    cache.cache.embargo(False)
    assert cache.matched(prompt) == 12


@pytest.mark.parametrize("groups", [(FULL,), (WindowGroup("window", 8, 6),), (StateGroup("state", 8),)])
def test_a_page_that_waits_to_be_swept_is_served_in_no_way_and_can_be_stored_again(groups):
    harness, prompt = Harness(device=12, groups=groups), [*run_of(3), 7, 7]
    cache, keys = harness.cache, harness.chain(prompt, tenant="a").keys

    def served():
        export = cache.export_pages(keys)
        return [
            *(harness.matched(tokens, tenant="a") for tokens in (prompt, [*prompt, 1], [0, 1, 99])),
            len(cache.lookup(keys)),
            cache.prefetch(keys),
            not export.done,
            len(cache.chains_above(35)),
        ]

    harness.store(prompt, at(80), tenant="a")
    before = served()
    harness.wait()
    assert before[0] == 14 and cache.forget(Scope.of("a")) > 0
    assert not any(served()) and cache.usage()[Tier.DEVICE].free < 12
    harness.store(prompt, at(80), tenant="a")
    while cache.busy:
        harness.wait()
    assert served() == before


def test_a_purged_sibling_does_not_hide_a_later_page_from_a_partial_match():
    harness = Harness()
    harness.store([1, 2, 3, 4])
    harness.cache.forget(Scope.of(""))
    harness.store([1, 2, 9, 9])
    assert harness.matched([1, 2, 3, 0]) == 2


def test_a_purge_visits_no_page_and_each_step_frees_a_few_as_fast_as_the_disk_deletes(monkeypatch):
    harness = Harness(device=1100, disk=1100)
    harness.store(run_of(1000), tenant="a")
    harness.store(run_of(10), tenant="b")
    cache, storage, forgotten, forget = harness.cache, harness.storage, [], PageStore.forget
    cache.flush()
    while cache.busy:
        harness.wait()
    monkeypatch.setattr(
        PageStore, "forget", lambda store, page: forgotten.append(page) or forget(store, page)
    )
    storage.lags = True
    assert (cache.forget(Scope.of("a")), forgotten) == (1000, [])
    for _ in range(3):
        harness.wait()
    assert len(forgotten) == 128
    while cache.busy:
        before = len(forgotten)
        storage.catch_up(storage.rng)
        harness.wait()
        assert len(forgotten) - before <= 128
    assert (len(storage.files), harness.matched(run_of(10), tenant="b")) == (10, 40)


@pytest.mark.parametrize(
    "scope_of",
    [
        lambda root: Scope.of("a", root),
        lambda root: Scope(tenant_key("a"), root),
        lambda root: Scope(*Owner.of("a", "x")),
    ],
)
@pytest.mark.parametrize("told", [{"tenant": "a"}, {}])
def test_a_purge_of_a_salt_finds_what_a_library_user_stored_under_it(scope_of, told):
    harness, prompt = Harness(), run_of(2)
    cache, chains = harness.cache, [harness.chain(prompt, salt, "a") for salt in "xy"]
    for chain in chains:
        harness.compute(harness.ready(cache.acquire(cache.match(chain), **told)), 8).release()
    assert cache.purge({scope_of(chains[0].root)}) == 2
    assert [cache.match(chain).tokens for chain in chains] == [0, 8]


def test_a_scope_names_a_tenant_that_only_acquire_was_told():
    harness = Harness()
    cache, chain = harness.cache, harness.chain(run_of(2), "x")
    harness.compute(harness.ready(cache.acquire(cache.match(chain), tenant="a")), 8).release()
    assert [cache.purge({Scope.of(tenant, chain.root)}) for tenant in "ba"] == [0, 2]
