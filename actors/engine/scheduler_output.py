"""A step as the scheduler keeps it from its plan to its results, and what can follow it without them."""

from typing import NamedTuple

from actors.engine.job import Job
from actors.engine.sequence import Strand
from actors.step import Step
from kvcache import Lease, PageLostError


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


class Ahead(NamedTuple):
    pieces: list[Piece]  # Of the jobs that lack one token, and have the room for it.
    sources: dict[int, int]  # For a piece whose token is being drawn, the index of the piece that draws it.
    lacking: dict[Job, int]  # The tokens of the other jobs.


def pieces_ahead(batch: Batch, running: list[Job]) -> Ahead | None:
    """How the running jobs go on behind a step that is under way, or None unless all of them can."""
    pieces: list[Piece] = []
    sources, lacking = {}, {}
    for index, (piece, lease) in enumerate(zip(batch.pieces, batch.leases, strict=True)):
        job, strand, tokens = piece
        if job.done:
            continue
        if strand.lease is not lease or (count := job.tokens_ahead(strand)) is None:
            return None
        if count != 1:
            lacking[job] = count
            continue
        end = strand.computed + strand.under_way + 1
        if end > lease.quiet_tokens and not has_room(strand, end):
            return None
        if end > strand.goal:
            sources[len(pieces)] = index
        pieces.append(piece if tokens == 1 else Piece(job, strand, 1))
    if len(pieces) + len(lacking) < len(running):  # Some had no part of that step's budget.
        present = {piece.job for piece in batch.pieces}
        for job in (job for job in running if job not in present):
            strand = job.strands[0]
            count = job.tokens_ahead(strand)
            if count is None or strand.lease is None or not has_room(strand, strand.computed + 1):
                return None
            lacking[job] = count
    return Ahead(pieces, sources, lacking) if pieces or any(lacking.values()) else None


def has_room(strand: Strand, end: int) -> bool:
    assert strand.lease is not None
    try:
        return strand.lease.reserve(end, strand.goal, joins=True) and strand.lease.prepare()
    except PageLostError:  # The next plan will find that too.
        return False
