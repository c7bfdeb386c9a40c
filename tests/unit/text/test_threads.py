"""The threads and the quotas that tenants share."""

import asyncio
import gc
import threading
import time
import weakref
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, strategies

from actors.threads import FairThreads, OutOfTimeError, checkpoint
from cluster.api.quota import Quota

SMALL, LARGE = 100, 10**7


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def blocking(threads, tenant, size, count):
    """Jobs that never reach a checkpoint. Yields a list with an entry for each that has begun."""
    begun, end = [], threading.Event()
    jobs = [
        asyncio.create_task(threads.run(tenant, size, lambda: (begun.append(1), end.wait())))
        for _ in range(count)
    ]
    try:
        await until(lambda: begun)
        yield begun
    finally:
        end.set()
        await asyncio.gather(*jobs)


class Endless:
    def __init__(self):
        self.pieces, self.ended = 0, False

    def __call__(self):
        try:
            while True:
                self.pieces += 1
                checkpoint()
        finally:
            self.ended = True


async def test_work_that_cannot_be_interrupted_blocks_neither_small_jobs_nor_another_tenant():
    threads = FairThreads(3)
    async with asyncio.timeout(20), blocking(threads, "a", LARGE, 8) as begun:
        assert await threads.run("a", SMALL, lambda: "small") == "small"
        assert await threads.run("b", LARGE, lambda: "other") == "other"
        await until(lambda: len(begun) == 2)
    assert len(begun) == 8


async def test_tenants_take_turns_and_each_ones_smallest_job_is_first():
    threads, order = FairThreads(1), []
    async with blocking(threads, "c", LARGE, 1):
        asked = [("a", 8), ("a", 4), ("a", 2), ("b", 16), ("b", 32)]
        jobs = [
            asyncio.create_task(threads.run(tenant, size * LARGE, lambda size=size: order.append(size)))
            for tenant, size in asked
        ]
        await asyncio.sleep(0)
    await asyncio.gather(*jobs)
    assert order == [2, 16, 4, 32, 8]


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_long_job_gives_up_its_turn_and_ends_when_it_is_cancelled(size):
    threads, works = FairThreads(1), [Endless(), Endless()]
    jobs = [asyncio.create_task(threads.run(*each)) for each in zip("ab", [size] * 2, works, strict=True)]
    await until(lambda: all(work.pieces for work in works))
    assert await asyncio.wait_for(threads.run("a", size // 2, lambda: "done"), 20) == "done"
    for job in jobs:  # One of them runs, and one waits for its next turn.
        job.cancel()
    await until(lambda: all(work.ended for work in works))
    assert await asyncio.wait_for(threads.run("a", size, lambda: "free"), 20) == "free"


async def test_a_job_that_is_cancelled_while_it_waits_never_runs():
    threads, ran = FairThreads(1), []
    async with blocking(threads, "a", LARGE, 1):
        job = asyncio.create_task(threads.run("a", LARGE, lambda: ran.append("dropped")))
        await asyncio.sleep(0)
        job.cancel()
        await asyncio.wait([job])
    await threads.run("a", LARGE, lambda: ran.append("next"))
    assert ran == ["next"]


async def test_a_job_has_only_its_processor_time():
    threads = FairThreads(1)
    with pytest.raises(OutOfTimeError):
        await threads.run("a", SMALL, Endless(), max_cpu_s=0.05)
    await threads.run("a", SMALL, lambda: (time.sleep(0.1), checkpoint()), max_cpu_s=0.05)


async def test_the_input_of_a_failed_job_is_freed_without_the_garbage_collector():
    class Failing:
        def __call__(self):
            raise ValueError

    work = Failing()
    alive = weakref.ref(work)
    gc.disable()
    try:
        try:
            await FairThreads(1).run("a", SMALL, work)
        except ValueError:
            del work
        await until(lambda: alive() is None, 5)
    finally:
        gc.enable()


def fill(quota, tenant):
    taken = 0
    while quota.take(tenant, 1):
        taken += 1
    return taken


def test_room_is_lent_but_never_all_of_it():
    assert fill(Quota(2048, 0), "") == fill(Quota(2048, 1), "a") == 2048
    quota = Quota(2048, 2)
    assert (fill(quota, "a"), fill(quota, "b")) == (quota.most, 544) == (1408, 544)
    crowded = Quota(2048, 1024)
    assert [fill(crowded, tenant) for tenant in "abc"] == [1536, 384, 96]


@given(strategies.lists(strategies.tuples(strategies.sampled_from("abc"), strategies.integers(-300, 300))))
def test_whatever_others_do_a_tenant_keeps_its_part_and_the_total_holds(steps):
    quota, used = Quota(800, 4), dict.fromkeys("abc", 0)
    for tenant, amount in steps:
        if amount < 0:
            amount = max(amount, -used[tenant])
            quota.give_back(tenant, -amount)
        elif not quota.take(tenant, amount):
            continue
        used[tenant] += amount
    quiet = fill(quota, "d")
    assert quiet >= 800 / 4 / 4 and quiet + sum(used.values()) <= 800
    for tenant, amount in used.items():
        quota.give_back(tenant, amount)
    assert quiet + fill(quota, "d") == quota.most
