"""What a job needs of the device: reserving it, measuring it, and taking it away again."""

from collections import Counter

from actors.engine.budget import ONE_TOKEN, Want, lane_for
from actors.engine.fairness import Tenants
from actors.engine.job import Job
from actors.engine.sequence import Strand
from kvcache import Hit, KvCacheManager, Tier


class Reserver:
    def __init__(
        self,
        cache: KvCacheManager,
        tenants: Tenants,
        counters: Counter[str],
        budget: int,
        context_per_cost: int,
        replica: str,
    ) -> None:
        plan = cache.plan
        self.recurrent = any(group.recurrent for group in plan.groups)
        self.setbacks = 0  # How often a job has lost its seat or its pages.
        self._cache = cache
        self._tenants = tenants
        self._counters = counters
        self._budget = budget
        self._context_per_cost = context_per_cost
        self._replica = replica
        self._slides = any(group.slides for group in plan.groups)
        reaches = [group.reach_blocks(plan.tokens_per_block) for group in plan.groups]
        self._longest_context = max(
            plan.max_seq_len if blocks is None else blocks * plan.tokens_per_block for blocks in reaches
        )

    def want(self, job: Job) -> Want:
        """A job whose pages are on their way wants nothing, so that others can use the step."""
        strands = job.due()
        first = strands[0]
        if first.lease and first.lease.running and not self.prepare(first):
            return Want(0)
        if len(strands) == 1 and first.behind == 1:
            return ONE_TOKEN
        lacking = list(map(_expected, strands))
        if max(lacking) == 1:
            return Want(len(lacking), decodes=True)
        return Want(sum(lacking), token_cost=self.token_cost(first))

    def deep_decoders(self, wants: dict[Job, Want]) -> dict[Job, Want]:
        """The decoding jobs whose tokens cost more than one. A job that `wants` lacks is decoding one."""
        deep, least = {}, 2 * self._context_per_cost
        for job in self._tenants.running:
            if (context := job.strands[0].goal) >= least and (want := wants.get(job, ONE_TOKEN)).decodes:
                deep[job] = Want(want.tokens, True, self._cost_at(context))
        return deep

    def token_cost(self, strand: Strand) -> int:
        context = strand.origin[1] if strand.origin else strand.computed + strand.under_way
        return self._cost_at(context)

    def lane(self, job: Job, cached_tokens: int) -> int:
        goal = job.strands[0].goal
        cost = (goal - cached_tokens + job.item_tokens) * self._cost_at(goal)
        return lane_for(cost, self._budget)

    def size(self, job: Job) -> float:
        """The largest fraction of a pool that the job needs. Pages that it shares with other jobs count."""
        plan = self._cache.plan
        block = plan.tokens_per_block
        shared = (len(job.strands) - 1) * (job.strands[0].prompt_tokens // block)
        slots = [
            sum(group.sequence_slots(strand.goal, block) for strand in job.strands)
            - (shared if group.reach_blocks(block) is None else 0)
            for group in plan.groups
        ]
        return max(
            sum(slots[group] for group in pool.groups) / pool.slots[Tier.DEVICE] for pool in plan.pools
        )

    def fit(self, job: Job, strand: Strand, count: int, *, joins: bool, hit: Hit | None = None) -> int | None:
        """Reserve room for up to `count` more tokens. Returns how many, or None if there is room for none."""
        if strand.lease is not None:
            if not count and strand.lease.running:
                return 0
            for size in self._sizes(min(count, strand.behind)):
                end = strand.lease.next_stop(strand.computed + size)
                if strand.lease.reserve(end, strand.goal, joins=joins):
                    return end - strand.computed
            return None
        best = hit or strand.match(self._cache)
        alone, first = self._tenants.running in ([], [job]), strand is job.strands[0]
        for hit in (best, *(strand.lesser_hits(self._cache, best) if alone else ())):
            report = job.describe(hit, self._replica) if first and not job.reported else None
            for size in self._sizes(count):
                if strand.acquire(self._cache, hit, size, joins):
                    assert strand.lease is not None
                    # A later hit that is longer, such as a beam's fork, is the job's own work.
                    if report and (job.report is None or report.cached_tokens < job.report.cached_tokens):
                        job.report = report
                    if first:
                        job.lane = self.lane(job, hit.tokens)
                    return strand.lease.next_stop(min(strand.goal, hit.tokens + size)) - hit.tokens
        return None

    def prepare(self, strand: Strand) -> bool:
        ready = strand.prepare()
        if strand.lease is None:
            self._counters["lost_pages"] += 1
            self.setbacks += 1
        return ready

    def take_seats(self, job: Job) -> None:
        """Forks cannot be suspended, so they keep their pages on the device until the room is needed too."""
        if len(job.strands) > 1 and all(self.prepare(strand) for strand in job.strands if strand.lease):
            self._preempt(job)
        else:
            self.take_room(job)

    def take_room(self, job: Job) -> None:
        if job in self._tenants.of(job).running:
            self._preempt(job)
        lease = job.strands[0].lease
        if len(job.strands) == 1 and lease is not None and lease.running:
            lease.suspend()
        else:
            job.release()  # Forks share pages and must move together, so they start over together.

    def _preempt(self, job: Job) -> None:
        self._tenants.preempt(job)
        self._counters["preemptions"] += 1
        self.setbacks += 1

    def _cost_at(self, context: int) -> int:
        return max(1, min(context, self._longest_context) // self._context_per_cost)

    def _sizes(self, count: int) -> list[int]:
        """Only in a window does a shorter chunk take less room."""
        return [count >> halvings for halvings in range(count.bit_length())] if self._slides else [count]


def _expected(strand: Strand) -> int:
    """The tokens that a strand can compute in one step, counting a fork as made."""
    if strand.lease is not None:
        return strand.lease.next_stop(strand.goal) - strand.computed
    return max(1, strand.goal - strand.origin[1]) if strand.origin else strand.behind
