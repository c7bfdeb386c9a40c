import pytest

from actors.requests import CacheReport, GenerateRequest, ModelInfo, UnavailableError, Update
from actors.serve.replica import ReplicaInfo
from cluster.ingress.failover import Progress

REPLICA = ReplicaInfo(ModelInfo("", 16, (), 9, 100, frozenset(), {}), 1, 1, "model", None, link=None)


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


def test_a_moved_request_carries_the_tokens_that_its_shortcut_took():
    progress = Progress(GenerateRequest([1, 2], max_tokens=9), max_failovers=2)
    progress.record(Update([3], report=report("a")), REPLICA)
    shortcut = progress.recording(lambda update, _: update.tokens != [5])

    assert shortcut(Update([4]), True) and not shortcut(Update([5]), True)
    progress.record(Update([5]), REPLICA)

    assert progress.remainder(REPLICA).generated == (3, 4, 5)
