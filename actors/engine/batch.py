"""A step as the scheduler keeps it from its plan to its results, and what can follow it without them."""

from typing import NamedTuple

from actors.engine.job import Job
from actors.engine.strand import Strand
from actors.step import Step
from kvcache import Lease


class Piece(NamedTuple):
    job: Job
    strand: Strand
    tokens: int


class Batch(NamedTuple):
    pieces: list[Piece]
    leases: list[Lease]  # A strand may give up its own before the step ends.
    step: Step
    tokens: int

    @classmethod
    def begin(cls, pieces: list[Piece]) -> "Batch":
        spans = [job.span(strand, tokens) for job, strand, tokens in pieces]
        leases, copies, total = [], [], 0
        for _, strand, tokens in pieces:
            assert strand.lease is not None
            leases.append(strand.lease)
            copies += strand.lease.begin_step()
            strand.under_way += tokens
            total += tokens
        return cls(pieces, leases, Step(spans, copies), total)


def pieces_ahead(batch: Batch, running: int, budget: int) -> tuple[list[Piece], dict[int, int]]:
    """How the running jobs go on behind a step that is under way, or nothing unless all of them can.

    Also, for each piece whose token that step is drawing, the index of the piece that draws it.
    """
    pieces: list[Piece] = []
    sources, prompts = {}, []
    for index, (piece, lease) in enumerate(zip(batch.pieces, batch.leases, strict=True)):
        job, strand, tokens = piece
        if job.done:
            continue
        if strand.lease is not lease or (count := job.tokens_ahead(strand)) is None:
            return [], {}
        running -= 1
        if count > 1:
            prompts.append(Piece(job, strand, count))
        elif count:  # These always fit the budget, as they did in that step.
            end = strand.computed + strand.under_way + 1
            if end > lease.quiet_tokens and not _has_room(strand, end):
                return [], {}
            if end > strand.goal:
                sources[len(pieces)] = index
            pieces.append(piece if tokens == 1 else Piece(job, strand, 1))
    if running:
        return [], {}

    budget -= len(pieces)
    for job, strand, wanted in prompts:
        if count := min(wanted, budget):
            if not _has_room(strand, strand.computed + strand.under_way + count):
                return [], {}
            pieces.append(Piece(job, strand, count))
            budget -= count
    return pieces, sources


def _has_room(strand: Strand, end: int) -> bool:
    assert strand.lease is not None
    return strand.lease.reserve(end, strand.goal, joins=True) and strand.lease.prepare()
