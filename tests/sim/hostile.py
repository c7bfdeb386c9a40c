"""The simulator with tenants that each keep taking all they can, until every one has had an answer.

python -m tests.sim.hostile FIRST_SEED COUNT
"""

import sys
from collections import Counter
from dataclasses import replace

from actors.requests import (
    BeamRequest,
    CachePolicy,
    GenerateRequest,
    InvalidRequestError,
    QueueFullError,
    ScoreRequest,
    Update,
)
from kvcache import InsufficientQuotaError, plan_memory
from tests.sim.model import VOCAB, PagedModel
from tests.sim.purges import Purges
from tests.sim.simulator import Simulation
from tests.sim.storage import FakeStorage

LENGTH = 160
MOST_TURNS = 20_000
MOST_WORK = 3  # Tokens computed for each that the requests would take with no cache and no preemption.
MANNERS = ("choices", "beams", "scoring", "prompts", "stream", "quiet")


class HostileSimulation(Simulation):
    context_per_cost = LENGTH // 3  # So that the end of a long prompt sits out steps.

    def __init__(self, seed):
        super().__init__(seed)
        rng, groups = self.rng, self.plan.groups
        self.budget = rng.choice([2, 16, 16, 64])
        self.config.tokens_per_block, self.config.max_gpu_total_bytes = 8, 0
        limits = {"max_seq_len": LENGTH, "max_batch_size": rng.choice([1, 2, 4])}
        try:
            plan_memory(groups, self.config, **limits)
        except InsufficientQuotaError as error:
            self.config.max_gpu_total_bytes = int(error.minimum_bytes * rng.choice([1, 1, 1.5, 4]))
        self.plan = plan_memory(groups, self.config, **limits)
        self.storage = FakeStorage(self.plan, rng)
        self.storage.most_turns = rng.choice([0, 2])
        self.model, self.connector = PagedModel(self.plan, self.storage), None
        self.manners = {name: rng.choice(MANNERS) for name in "abcde"[: rng.randint(2, 5)]}
        self.stores = {name: rng.random() < 0.7 for name in self.manners}
        self.answered, self.needed_tokens = set(), 0
        self.purges = Purges(self.plan, self.storage, None, self.purges.rng, self.seen)
        self.boot()

    def run(self):
        arrivals = {name: self.rng.randrange(60) for name in self.manners}
        for turn in range(MOST_TURNS):
            if len(self.answered) == len(self.manners):
                break
            held = Counter(job.policy.tenant for job in self.open)
            for name, manner in self.manners.items():
                if turn >= arrivals[name] and held[name] < (1 if manner == "quiet" else 2):
                    self.send(self.requests(name, manner))
            self.turn()
        assert self.answered == self.manners.keys(), "a tenant never got an answer"
        assert self.scheduler.counters["computed_tokens"] <= MOST_WORK * self.needed_tokens, "it thrashes"
        for job in self.open:
            self.scheduler.cancel(job)
        self.open.clear()
        while self.ahead or self.cache.busy:
            self.turn()
        assert not any(self.cache.slots_in_use), "slots never came back"
        return self.tally()

    def requests(self, tenant, manner):
        rng, seats = self.rng, self.plan.max_batch_size
        policy = CachePolicy(tenant=tenant, store=self.stores[tenant])

        def tokens(count):
            return rng.choices(range(VOCAB), k=count)

        if manner == "beams":
            return [BeamRequest(tokens(8), rng.choice([8, 50]), seats, cache=policy)]
        if manner == "scoring":
            return [ScoreRequest(tokens(20), [tokens(12) for _ in range(60)], [1], cache=policy)]
        prompt, answer = {"choices": (9, LENGTH - 9), "prompts": (LENGTH - 4, 4)}.get(manner, (5, 9))
        request = GenerateRequest(tokens(prompt), answer, cache=policy)
        return [replace(request, family=str(rng.random()))] * seats if manner == "choices" else [request]

    def send(self, requests):
        for request in requests:
            try:
                self.scheduler.submit(job := self.intake.job_for(request))
            except InvalidRequestError:  # The pool cannot hold so many beams.
                self.manners[request.cache.tenant] = "stream"
            except QueueFullError:
                return
            else:
                self.open[job] = request, Update()
                self.needed_tokens += needed_tokens(request)

    def judge(self, job, request, whole):
        super().judge(job, request, whole)
        if job.error is None:
            self.answered.add(job.policy.tenant)
            self.seen[f"answered: {self.manners[job.policy.tenant]}"] += 1


def needed_tokens(request):
    if isinstance(request, ScoreRequest):
        return len(request.query) + sum(map(len, request.items))
    return len(request.prompt) + request.max_tokens * getattr(request, "width", 1)


def simulate(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += HostileSimulation(seed).run()
        except Exception as error:
            error.add_note(f"Run it again: python -m tests.sim.hostile {seed} 1")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for name, times in sorted(simulate(range(first, first + count)).items()):
        print(f"{times:10} {name}")
