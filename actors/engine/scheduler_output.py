"""A step as the scheduler keeps it from its plan to its results, and what can follow it without them."""

from typing import NamedTuple

from actors.engine.job import Job
from actors.engine.sequence import Sequence
from actors.step import Step
from kvcache import Lease, PageLostError


class ScheduledSequence(NamedTuple):
    job: Job
    seq: Sequence
    tokens: int


class SchedulerOutput(NamedTuple):
    scheduled: list[ScheduledSequence]
    leases: list[Lease]  # A sequence may give up its own before the step ends.
    step: Step
    tokens: int

    @classmethod
    def begin(cls, scheduled: list[ScheduledSequence]) -> "SchedulerOutput":
        spans = [job.span(seq, tokens) for job, seq, tokens in scheduled]
        leases, copies, total = [], [], 0
        for _, seq, tokens in scheduled:
            assert seq.lease is not None
            leases.append(seq.lease)
            copies += seq.lease.begin_step()
            seq.in_flight += tokens
            total += tokens
        return cls(scheduled, leases, Step(spans, copies), total)


class Ahead(NamedTuple):
    scheduled: list[ScheduledSequence]  # Of the jobs that lack one token, and have the room for it.
    sources: dict[int, int]  # For a span whose token is being drawn, the index of the span that draws it.
    lacking: dict[Job, int]  # The tokens of the other jobs.


def schedule_ahead(batch: SchedulerOutput, running: list[Job]) -> Ahead | None:
    """How the running jobs go on behind a step that is in flight, or None unless all of them can."""
    scheduled: list[ScheduledSequence] = []
    sources, lacking = {}, {}
    for index, (entry, lease) in enumerate(zip(batch.scheduled, batch.leases, strict=True)):
        job, seq, tokens = entry
        if job.done:
            continue
        if seq.lease is not lease or (count := job.tokens_ahead(seq)) is None:
            return None
        if count != 1:
            lacking[job] = count
            continue
        end = seq.computed + seq.in_flight + 1
        if end > lease.quiet_tokens and not has_room(seq, end):
            return None
        if end > seq.goal:
            sources[len(scheduled)] = index
        scheduled.append(entry if tokens == 1 else ScheduledSequence(job, seq, 1))
    if len(scheduled) + len(lacking) < len(running):  # Some had no part of that step's budget.
        present = {entry.job for entry in batch.scheduled}
        for job in (job for job in running if job not in present):
            seq = job.seqs[0]
            count = job.tokens_ahead(seq)
            if count is None or seq.lease is None or not has_room(seq, seq.computed + 1):
                return None
            lacking[job] = count
    return Ahead(scheduled, sources, lacking) if scheduled or any(lacking.values()) else None


def has_room(seq: Sequence, end: int) -> bool:
    assert seq.lease is not None
    try:
        return seq.lease.reserve(end, seq.goal, joins=True) and seq.lease.prepare()
    except PageLostError:  # The next plan will find that too.
        return False
