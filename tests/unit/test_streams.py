import asyncio

import pytest

from actors.requests import Update
from actors.streams import Mailboxes, Outputs


async def waiting(mailbox):
    reading = asyncio.create_task(mailbox.take())
    await asyncio.sleep(0)
    return reading


async def test_steps_that_arrive_together_keep_each_streams_order():
    mailboxes = Mailboxes()
    first, second = mailboxes.open(), mailboxes.open()
    mailboxes.deliver(
        Outputs([0, 1, 9], [10, 20, 90]),
        Outputs([0, 1], [11, 21], [(0, Update([12])), (1, KeyError()), (9, Update())]),
        Outputs([0], [13]),
    )
    assert ((await first.take()).tokens, (await second.take()).tokens) == ([10, 11, 12, 13], [20, 21])
    with pytest.raises(KeyError):
        await second.take()


async def test_a_shortcut_takes_tokens_only_while_the_reader_waits_and_never_the_last():
    mailboxes, taken = Mailboxes(), []
    mailbox = mailboxes.open(lambda update, waits: waits and not taken.append(update.tokens))
    mailboxes.deliver(Outputs([0], [1]))
    assert (await mailbox.take()).tokens == [1]
    reading = await waiting(mailbox)
    mailboxes.deliver(Outputs([0], [2]))
    mailboxes.deliver(Outputs([0], [3]), Outputs([0], [4]))
    mailboxes.deliver(Outputs(updates=[(0, Update([5], finish="length"))]))
    assert (taken, (await reading).tokens) == ([[2], [3, 4]], [5])


async def test_later_tokens_do_not_overtake_those_that_a_shortcut_declined():
    mailboxes = Mailboxes()
    reading = await waiting(mailboxes.open(lambda update, waits: waits and update.tokens != [1]))
    mailboxes.deliver(Outputs([0], [1]))
    mailboxes.deliver(Outputs([0], [2]))
    assert (await reading).tokens == [1, 2]


async def test_a_shortcut_that_raises_fails_its_own_stream_alone():
    mailboxes = Mailboxes()
    failing, other = await waiting(mailboxes.open(lambda *_: 1 / 0)), await waiting(mailboxes.open())
    mailboxes.deliver(Outputs([0, 1], [5, 6]))
    mailboxes.deliver(Outputs([0], [7]))
    assert (await other).tokens == [6]
    with pytest.raises(ZeroDivisionError):
        await failing
