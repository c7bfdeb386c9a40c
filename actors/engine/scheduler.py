"""Which tokens each step computes. It deals in integers: no tensor, thread or clock comes near it."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import islice
from operator import ge

from actors.engine.batch import Batch, Piece, pieces_ahead
from actors.engine.job import Job
from actors.engine.sharing import Computing
from actors.engine.strand import Strand
from actors.engine.waiting import WaitingRoom
from actors.requests import CacheReport, RequestFailedError
from actors.step import SpanResult
from kvcache import Hit, KvCacheManager, StateGroup, WindowGroup
from kvcache.keys import Scope
from kvcache.purges import PurgeLog

_LOOKAHEAD = 256  # How far down the waiting room a step looks for a job that can start.
_PREFETCHED = 4  # How many waiting jobs have their pages raised ahead of their turn.
_REMEMBERED_FAMILIES = 1024


@dataclass(frozen=True, slots=True)
class Limits:
    max_num_tokens: int
    max_queued_requests: int
    reuses: bool = True


class Scheduler:
    """The oldest running job can always take the room of younger ones, so something always gets on.

    The owner calls `plan`, runs the step, calls `apply` or `fail`, and drains `changed`. While one step
    is under way it may `plan_ahead` the next. It ends steps in their order, and all before the next `plan`.
    """

    def __init__(self, cache: KvCacheManager, limits: Limits, replica: str) -> None:
        self.running: list[Job] = []  # Oldest first.
        self.preempted: deque[Job] = deque()  # Oldest first, and all younger than the running ones.
        self.waiting = WaitingRoom(limits.max_queued_requests)
        self.changed: dict[Job, None] = {}  # The jobs that have an update or have ended.
        self.counters: Counter[str] = Counter()
        self.unsettled = False  # Another `plan` may get further even if no copy has ended.
        self._cache = cache
        self._limits = limits
        self._replica = replica
        self._slides = any(isinstance(group, WindowGroup) for group in cache.plan.groups)
        self._recurrent = any(isinstance(group, StateGroup) for group in cache.plan.groups)
        self.purges = PurgeLog()  # Those that have been applied.
        self._blocked: tuple[Job, list[int]] | None = None  # It found no room with so many slots in use.
        self._family_reports: dict[str, CacheReport] = {}

    def submit(self, job: Job) -> None:
        if self.purges.latest(Scope(*job.policy.owner)) > job.policy.began_at:
            job.stop_storing()
        if turned_away := self.waiting.add(job):
            self._end(turned_away, self.waiting.full())
        if job.strands[0].max_hit is None:
            job.fetch = self._cache.fetch(job.strands[0].chain, job.policy.owner)

    def purge(self, scopes: set[Scope]) -> int:
        """Requests that began before a purge finish, and leave nothing behind."""
        for job in (*self.running, *self.preempted, *self.waiting):
            if job.policy.owner.within(scopes):
                job.stop_storing()
        return self._cache.purge(scopes)

    def cancel(self, job: Job) -> None:
        if not job.done:
            self._end(job)

    def plan(self) -> Batch | None:
        self.unsettled = False
        preemptions = self.counters["preemptions"]
        pieces, grants = self._grants()
        for job, grant in grants.items():
            if job in self.running:  # Making room for a job takes younger ones away.
                pieces += self._continue(job, grant)
        if preemptions != self.counters["preemptions"]:
            pieces = [piece for piece in pieces if piece.job not in self.preempted]
        else:
            self._admit(pieces)
        self._prefetch()
        if self._cache.stalled:
            return self._unstall(pieces)
        return self._batch(pieces)

    def plan_ahead(self, batch: Batch) -> Batch | None:
        """The step after `batch`, which is the only one under way. None if it has to wait for the results.

        It takes every running job or none, since one that sat out alternate steps would run at half speed.
        It preempts nobody, so a lack of room is left to `plan` too.
        """
        if self._recurrent or any(job.suspect for job in (*self.running, *self.preempted)):
            return None
        pieces, sources = pieces_ahead(batch, len(self.running), self._limits.max_num_tokens)
        if not pieces:
            return None
        self._admit(pieces)
        self._prefetch()
        ahead = Batch.begin(pieces)
        for index, source in sources.items():
            ahead.step.spans[index].token_from = source
        return ahead

    def apply(self, batch: Batch, results: list[SpanResult]) -> None:
        self.counters["computed_tokens"] += batch.tokens
        outcomes = []
        for (job, strand, _), lease, span, result in zip(
            batch.pieces, batch.leases, batch.step.spans, results, strict=True
        ):
            if strand.lease is not lease:  # It stopped, failed or was cancelled after the step was planned.
                lease.discard_step()
                self.counters["wasted_tokens"] += len(span.tokens)
                continue
            job.suspect = False
            if result.error is None:
                strand.commit(span.end)
            else:
                lease.abort_step()
            outcomes.append((job, strand, span, result))
        for job, strand, span, result in outcomes:
            if job.done:
                continue
            if result.error is not None:
                self._end(job, RequestFailedError(result.error))
                continue
            job.apply(strand, span, result)
            if job.done:
                self._end(job, job.error)
            elif job.update is not None:
                self.changed[job] = None

    def fail(self, batch: Batch, reason: str) -> None:
        """The whole step failed. Its jobs run one at a time from here, until the one to blame fails alone."""
        alone = len({piece.job for piece in batch.pieces}) == 1
        held = zip(batch.pieces, batch.leases, strict=True)
        jobs = dict.fromkeys(job for (job, strand, _), lease in held if strand.lease is lease)
        for lease in batch.leases:
            lease.abort_step()
        for job in jobs:
            if alone:
                self._end(job, RequestFailedError(reason))
            else:
                job.release()
                job.suspect = True

    def _grants(self) -> tuple[list[Piece], dict[Job, int]]:
        """Divide the token budget: first among the jobs that are decoding, then oldest first.

        Most lack one token and have the room for it, and their pieces are made here and now.
        """
        budget, pieces, wants = self._limits.max_num_tokens, [], {}
        for job in self.running:
            strand = job.strands[0]
            lease = strand.lease
            if (
                lease
                and strand.computed + 1 == strand.goal <= lease.quiet_tokens
                and budget
                and len(job.strands) == 1
            ):
                pieces.append(Piece(job, strand, 1))
                budget -= 1
            else:
                wants[job] = [_expected(strand) for strand in job.due()]
        grants = dict.fromkeys(wants, 0)
        for job in sorted(wants, key=lambda job: max(wants[job]) > 1):
            grants[job] = min(sum(wants[job]), budget)
            budget -= grants[job]
        return pieces, grants

    def _continue(self, job: Job, grant: int) -> list[Piece]:
        pieces: list[Piece] = []
        for strand in job.due():
            if strand.lease is None and not grant:
                continue
            while (count := self._fit(job, strand, grant, joins=True)) is None:
                if job.make_do(strand):
                    break
                if not self._make_room(job):
                    return []
            # Prepare it even with no tokens to spend, or the cache would go on thinking that it waits.
            if count is not None and self._prepare(strand) and count:
                pieces.append(Piece(job, strand, count))
                grant -= count
            else:
                grant = 0  # The strands behind it must not overtake it.
        return pieces

    def _make_room(self, job: Job) -> bool:
        """Preempt the youngest job. False if that was this one, or if it is alone and has to shrink."""
        if len(self.running) == 1:
            self.unsettled = True
            if not job.shrink():
                self._end(job, RequestFailedError("the request needs more of the cache than there is"))
            return False
        victim = self.running.pop()
        lease = victim.strands[0].lease
        if len(victim.strands) == 1 and lease is not None and lease.running:
            lease.suspend()
        else:
            victim.release()  # Forks share pages and must move together, so they start over together.
        self.preempted.appendleft(victim)
        self.counters["preemptions"] += 1
        return victim is not job

    def _fit(
        self, job: Job, strand: Strand, count: int, *, joins: bool, hit: Hit | None = None
    ) -> int | None:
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
        alone = self.running in ([], [job])
        for hit in (best, *(strand.lesser_hits(self._cache, best) if alone else ())):
            report = (
                None if job.reported or strand is not job.strands[0] else job.describe(hit, self._replica)
            )
            for size in self._sizes(count):
                if strand.acquire(self._cache, hit, size, joins):
                    assert strand.lease is not None
                    # A later hit that is longer, such as a beam's fork, is the job's own work.
                    if report and (job.report is None or report.cached_tokens < job.report.cached_tokens):
                        job.report = report
                    return strand.lease.next_stop(min(strand.goal, hit.tokens + size)) - hit.tokens
        return None

    def _sizes(self, count: int) -> list[int]:
        """Only in a window does a shorter chunk take less room."""
        return [count >> halvings for halvings in range(count.bit_length())] if self._slides else [count]

    def _prepare(self, strand: Strand) -> bool:
        ready = strand.prepare()
        if strand.lease is None:
            self.counters["lost_pages"] += 1
            self.unsettled = True
        return ready

    def _admit(self, pieces: list[Piece]) -> None:
        if not (self.preempted or self.waiting):
            return
        budget = self._limits.max_num_tokens - sum(piece.tokens for piece in pieces)
        seats = self._cache.plan.max_batch_size - sum(job.width for job in self.running)
        if not budget or seats <= 0:
            return
        computing = Computing(self.running, self._limits.reuses, self._recurrent)
        for job in [*self.preempted, *islice(self.waiting, _LOOKAHEAD)]:
            if not budget or (job.width > seats and self.running):
                return
            if self._still_blocked(job):
                return
            strand, hit, fresh = job.due()[0], None, not self.preempted
            if fresh and strand is job.strands[0]:
                if (job.fetch and not job.fetch.done) or computing.still_awaited(job):
                    continue
                if computing.worth_awaiting(job, hit := strand.match(self._cache)):
                    continue
            count = self._fit(job, strand, budget, joins=False, hit=hit)
            if count is None and self.running:
                self._blocked = job, self._cache.slots_in_use
                return  # Those behind it wait too, or a large job might never start.
            if fresh:
                self.waiting.remove(job, served=True)
            else:
                self.preempted.popleft()
            self.running.append(job)
            self._blocked = None
            if count is None:
                self._make_room(job)
                return
            if fresh:
                self._share_report(job)
            computing.add(job)
            budget, seats = budget - count, seats - job.width
            if self._prepare(strand):
                pieces.append(Piece(job, strand, count))

    def _still_blocked(self, job: Job) -> bool:
        """Matching a long prompt again at every step would slow all that are running."""
        if not (self.running and self._blocked and self._blocked[0] is job):
            return False
        return all(map(ge, self._cache.slots_in_use, self._blocked[1]))

    def _share_report(self, job: Job) -> None:
        """Siblings report what the first of them found, and not what they took from it."""
        if job.family is not None and job.report is not None:
            job.report = self._family_reports.setdefault(job.family, job.report)
            if len(self._family_reports) > _REMEMBERED_FAMILIES:
                del self._family_reports[next(iter(self._family_reports))]

    def _prefetch(self) -> None:
        if len(self._cache.plan.tiers) == 1:
            return
        for job in islice(self.waiting, _PREFETCHED):
            if job.cold_tiers is None:
                strand = job.strands[0]
                job.cold_tiers = strand.match(self._cache).tiers()
                if any(job.cold_tiers):
                    self._cache.prefetch(strand.chain.keys)

    def _unstall(self, pieces: list[Piece]) -> Batch | None:
        """There is no room below for what suspended jobs hold. The youngest that holds any must recompute."""
        holders = [job for job in (*self.running, *self.preempted) if any(s.lease for s in job.strands)]
        holders[-1].release()
        self.counters["recomputes"] += 1
        self.unsettled = True
        return self._batch([piece for piece in pieces if piece.job is not holders[-1]])

    def _batch(self, pieces: list[Piece]) -> Batch | None:
        if suspects := [job for job, _, _ in pieces if job.suspect]:
            pieces = [piece for piece in pieces if piece.job is suspects[0]]
        return Batch.begin(pieces) if pieces else None

    def _end(self, job: Job, error: Exception | None = None) -> None:
        job.done, job.error = True, error
        job.release()
        self.changed[job] = None
        if job in self.running:
            self.running.remove(job)
        elif job in self.preempted:
            self.preempted.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)


def _expected(strand: Strand) -> int:
    """The tokens that a strand lacks, counting a fork as made."""
    return max(1, strand.goal - strand.origin[1]) if strand.origin else strand.behind
