"""What both stores must do."""

import asyncio

import pytest

from kvcache.retention import Retention
from kvcache.tiers import Tier
from router.index.records import BATCH_ITEMS, LOG_BATCHES, REMOVED, IndexUpdate, pack_move, unpack_moves
from tests.index.inspecting import describe
from tests.index.writers import Writer, claim, computed, hold, page, release, seed

P, Q = page("p"), page("q")


async def entry(store, page=P):
    return (await describe(store, [page]))[0]


async def two_copies(store):
    a, b = Writer(store, "a"), Writer(store, "b")
    await a.send(computed(P))
    await b.send(computed(P))
    return a, b


async def test_a_page_has_a_tier_on_each_replica_and_in_each_group(store):
    a, b = await two_copies(store)
    await b.send((P, Tier.DISK), (page("p", group=1), Tier.HOST))
    assert await entry(store) == ({"a": Tier.DEVICE, "b": Tier.DISK}, Retention())
    await a.send((P, REMOVED))
    assert (await entry(store)).holders == {"b": Tier.DISK}
    assert (await entry(store, page("p", group=1))).holders == {"b": Tier.HOST}


async def test_the_last_explicit_claim_wins_on_every_copy_even_a_lower_one(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80))
    assert await b.send() == {P: Retention(80)}
    await b.send(claim(P, 10))
    assert await a.send() == {P: Retention(10)}
    assert await a.send() == {}


async def test_a_claim_without_a_priority_keeps_it_and_replaces_the_duration(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80, 60.0), release(P))
    await b.send(claim(P))
    assert await a.send() == {P: Retention(80)}


async def test_computing_a_page_again_is_a_claim_and_receiving_a_copy_is_not(store):
    await Writer(store, "a").send(computed(P), claim(P, 80, 60.0), release(P))
    copied = await Writer(store, "b").send((P, Tier.DEVICE))
    assert copied[P] == pytest.approx(Retention(80, 60, 60), abs=5)
    assert await Writer(store, "c").send(computed(P)) == {P: Retention(80)}


async def test_a_plain_reuse_anywhere_restarts_a_renewing_duration(store):
    await Writer(store, "a").send(computed(P), claim(P, 70, 60.0, renewing=True), release(P))
    await asyncio.sleep(0.02)
    b = Writer(store, "b")
    assert (await b.send(computed(P)))[P] == pytest.approx(Retention(70, 60, 60, True), abs=1e-3)
    assert await b.send(claim(P)) == {P: Retention(70, 60, None, True)}
    assert await b.send(claim(P, 50)) == {P: Retention(50)}


async def test_the_countdown_starts_at_the_last_release_anywhere(store):
    a, b = await two_copies(store)
    await b.send(hold(P))
    assert await a.send(claim(P, 80, 0.1), release(P)) == {P: Retention(80, 0.1, None)}
    await asyncio.sleep(0.15)
    assert (await b.send(release(P)))[P] == pytest.approx(Retention(80, 0.1, 0.1), abs=1e-3)
    await asyncio.sleep(0.15)
    assert await entry(store) == ({"a": Tier.DEVICE, "b": Tier.DEVICE}, Retention())


async def test_an_overdue_page_expires_before_a_claim_sees_it(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80, 0.01), release(P))
    await asyncio.sleep(0.03)
    assert await b.send(claim(P)) == {P: Retention()}


async def test_a_note_is_answered_even_if_it_changes_nothing(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80))
    await b.send()
    assert await a.send(release(P)) == {P: Retention(80)}
    assert await b.send() == {}


async def test_a_dead_replica_loses_its_pages_and_its_references(open_store):
    store = open_store(lease_s=0.5)
    a, b = await two_copies(store)
    await a.send(claim(P, 80, 60.0))
    await asyncio.sleep(0.55)
    assert (await b.send())[P] == pytest.approx(Retention(80, 60, 60), abs=1)
    assert (await entry(store)).holders == {"b": Tier.DEVICE}
    assert [member.replica for member in await store.read({})] == ["b"]
    assert not (await store.publish(a.batch())).accepted


async def test_a_replica_that_leaves_is_gone_at_once(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80, 60.0))
    await store.leave("a")
    assert (await b.send())[P].expires_in_s is not None
    assert [member.replica for member in await store.read({})] == ["b"]


@pytest.mark.parametrize("with_its_replica", [False, True])
async def test_retention_goes_with_the_last_copy(store, with_its_replica):
    a = Writer(store, "a")
    await a.send(computed(P), claim(P, 80))
    await (store.leave("a") if with_its_replica else a.send((P, REMOVED)))
    assert await Writer(store, "b").send(computed(P)) == {}
    assert (await entry(store)).retention == Retention()


async def test_a_seed_counts_only_where_the_index_knows_nothing(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 35))
    assert await b.send(seed(P, 90)) == {P: Retention(35)}
    verdicts = await b.send((Q, Tier.DISK), seed(Q, 90, 60.0, 7.0))
    assert verdicts[Q] == pytest.approx(Retention(90, 60, 7), abs=1e-3)


async def test_a_repeated_batch_claims_nothing_and_gets_its_verdicts_again(store):
    a, b = await two_copies(store)
    await a.send(claim(P, 80))
    await b.send(claim(P, 10))
    assert await store.publish(a.last) == (True, {P: Retention(10)})
    assert await a.send() == {P: Retention(10)}


@pytest.mark.parametrize("change", [{"number": 0}, {"number": 3}, {"session": "other"}, {"replica": "c"}])
async def test_a_batch_out_of_sequence_is_refused_and_changes_nothing(store, change):
    a, _ = await two_copies(store)
    await a.send()
    assert await store.publish(a.batch((P, REMOVED))._replace(**change)) == (False, {})
    assert "a" in (await entry(store)).holders


async def test_a_new_session_replaces_all_that_the_replica_said(store):
    await two_copies(store)
    positions = {member.replica: member.position for member in await store.read({})}
    await Writer(store, "a", "second").send(computed(Q))
    assert (await entry(store)).holders == {"b": Tier.DEVICE}
    assert {member.replica: member.moves for member in await store.read(positions)} == {"a": None, "b": b""}


async def test_a_reader_gets_the_status_and_the_moves_since_its_position_until_it_is_too_far_behind(store):
    await store.publish(IndexUpdate("a", "first", 0, status=b"idle"))
    (start,) = await store.read({})
    assert (start.moves, start.status) == (None, b"idle")
    assert 0 <= start.status_age_s < 2
    a = Writer(store, "a")
    a.batch()
    for _ in range(LOG_BATCHES):
        await a.send((P, Tier.HOST))
    (member,) = await store.read({"a": start.position})
    assert member.moves == pack_move(P, Tier.HOST) * LOG_BATCHES
    await a.send((Q, Tier.DISK))
    assert (await store.read({"a": start.position}))[0].moves is None
    assert (await store.read({"a": member.position}))[0].moves == pack_move(Q, Tier.DISK)


async def test_many_pages_are_scanned_and_their_verdicts_delivered_in_bounded_parts(store):
    a, b = Writer(store, "a"), Writer(store, "b")
    pages = [page(number) for number in range(3 * BATCH_ITEMS)]
    thirds = [pages[start::3] for start in range(3)]
    for part in thirds:
        await b.send(*((each, Tier.HOST) for each in part))
    for part in thirds:
        await a.send(*map(computed, part), *(claim(each, 70) for each in part))
    parts = [await b.send() for _ in range(4)]
    assert list(map(len, parts)) == [BATCH_ITEMS, BATCH_ITEMS, BATCH_ITEMS, 0]
    assert parts[0] | parts[1] | parts[2] == dict.fromkeys(pages, Retention(70))

    cursor, moves = await store.scan("b", 0)
    while cursor:
        cursor, more = await store.scan("b", cursor)
        moves += more
    assert dict(unpack_moves(moves)) == dict.fromkeys(pages, Tier.HOST)
