"""Set SALTERN_CLUSTER_SEEDS for a longer run."""

import os
from collections import Counter

import pytest

from router.index.outbox import Outbox
from router.index.state import IndexState
from tests.sim.cluster_world import World

SEEDS = int(os.environ.get("SALTERN_CLUSTER_SEEDS", "40"))


def simulate(seed):
    world = World(seed)
    try:
        for _ in range(3):
            world.run(steps=300)
            world.calm_down(seconds=6)
            world.check_mirrors()
            world.check_retention()
    except AssertionError as error:
        error.add_note(f"seed {seed}")
        raise
    return world.seen


def test_mirrors_converge_and_all_copies_agree_once_faults_stop():
    seen = Counter()
    for seed in range(SEEDS):
        seen.update(simulate(seed))
    rare = {"lost", "late", "receipt lost", "refused", "gap in the events", "restarted", "emptied", "swept"}
    assert (+seen).keys() >= rare | {"shared countdown", "held elsewhere"}


def forget_verdicts_on_a_repeat(monkeypatch):
    publish = IndexState.publish

    def forgetful(self, batch, now):
        receipt = publish(self, batch, now)
        if receipt.accepted:
            self._replicas[batch.replica].sent = []
        return receipt

    monkeypatch.setattr(IndexState, "publish", forgetful)


def skip_over_gaps(monkeypatch):
    monkeypatch.setattr(Outbox, "_start_over", lambda self, *_: self._queue.clear())


@pytest.mark.parametrize("plant", [forget_verdicts_on_a_repeat, skip_over_gaps])
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(60):
            simulate(seed)
