import pytest

from actors.engine.fairness import Tenants
from tests.sim import hostile
from tests.sim.hostile import MANNERS, simulate


def test_every_tenant_is_answered_in_time_whatever_the_others_do():
    seen = simulate(range(20))
    paths = ["preemptions", "recomputes", "tokens ahead", *(f"answered: {manner}" for manner in MANNERS)]
    assert [path for path in paths if not seen[path]] == []


@pytest.mark.parametrize("claim", ["claim_seats", "claim_room"])
def test_it_catches_a_tenant_that_cannot_take_back_its_share(monkeypatch, claim):
    monkeypatch.setattr(Tenants, claim, lambda *arguments: None)
    with pytest.raises(AssertionError, match="waited too long"):
        simulate(range(100))


def test_it_catches_a_budget_that_goes_to_the_oldest_jobs(monkeypatch):
    def oldest_first(tokens, tenants, step):
        wants = {job: want for each in tenants for job, want in each.items()}
        by_age = sorted(wants, key=lambda job: job.seqs[0].order or 0)
        grants = {}
        for job in by_age:
            grants[job] = min(wants[job].tokens, tokens - sum(grants.values()))
        return grants

    monkeypatch.setattr("actors.engine.scheduler.divide", oldest_first)
    with pytest.raises(AssertionError, match="waited too long"):
        simulate(range(100))


def test_it_catches_a_turn_that_ends_before_lost_work_is_made_up_for(monkeypatch):
    monkeypatch.setattr(
        "actors.engine.job.Job.to_regain", property(lambda job: 0, lambda *_: None), raising=False
    )
    monkeypatch.setattr(hostile, "MOST_TURNS", 3000)
    with pytest.raises(AssertionError, match="never got an answer"):
        simulate(range(24, 100))  # That one has a prompt that fills the pool and is not stored.
