import pytest

from actors.requests import CacheReport, GenerateRequest, ModelInfo, UnavailableError, Update
from actors.serve.coalescing import coalesced
from actors.serve.replica import ReplicaInfo
from cluster.ingress.failover import Progress

REPLICA = ReplicaInfo(ModelInfo("", 16, (), 9, 100, frozenset(), {}), 1, 1, "model", None)


def report(replica):
    return CacheReport(replica, {"device": 0}, "new")


def test_a_moved_request_carries_its_tokens_and_keeps_its_first_report():
    request = GenerateRequest([1, 2], max_tokens=9, prompt_logprobs=1)
    progress = Progress(request, max_failovers=2)
    assert progress.remainder(REPLICA) is request

    assert progress.record(Update([3], report=report("a")), REPLICA).report.replica == "a"
    progress.record(Update([4, 5]), REPLICA)

    assert progress.remainder(REPLICA) == GenerateRequest([1, 2], max_tokens=9, generated=(3, 4, 5))
    assert progress.record(Update([6], report=report("b")), REPLICA).report is None


@pytest.mark.parametrize(
    ("replicas", "max_failovers", "lost"), [(8, 2, 3), (8, 0, 1), (3, 2, 2), (3, 9, 2), (2, 9, 2)]
)
def test_a_request_that_kills_its_replicas_is_given_up(replicas, max_failovers, lost):
    progress = Progress(GenerateRequest([1], 1), max_failovers)
    with pytest.raises(UnavailableError):
        for left in reversed(range(replicas)):
            progress.lose_replica(others=left)
    assert progress.losses == lost


async def test_updates_merge_but_the_first_and_last_do_not_wait():
    now = 0

    async def one_token_a_tick():
        nonlocal now
        for now in range(9):
            yield Update([now], logprobs=[-now], finish="length" if now == 8 else None)

    sent = [(now, each) async for each in coalesced(one_token_a_tick(), lambda: 3, lambda: now)]

    assert [(at, each.tokens) for at, each in sent] == [(0, [0]), (3, [1, 2, 3]), (6, [4, 5, 6]), (8, [7, 8])]
    assert (sent[-1][1].logprobs, sent[-1][1].finish) == ([-7, -8], "length")
