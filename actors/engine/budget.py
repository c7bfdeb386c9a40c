"""Dividing one step's token budget: among tenants, and within each among lanes of like-sized prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actors.engine.job import Job
from kvcache import MemoryPlan

LEAST_CONTEXT_PER_COST = 512  # Below this, smaller chunks would only add steps, each with its overhead.
_QUERY_HEADS_PER_KV_HEAD = 4  # Typical, and the estimate need only be right within a small factor.
_LANE_RATIO = 8
_LEAST_CHUNK = (
    32  # A shorter one is hardly faster: attention reads the whole context for each tile of tokens.
)


class Want(NamedTuple):
    """What a running job could compute in this step."""

    tokens: int
    decodes: bool = False  # One token for each of its sequences.
    token_cost: int = 1  # How much of the budget each takes. Attention makes it grow with the context.

    @property
    def cost(self) -> int:
        return self.tokens * self.token_cost


ONE_TOKEN = Want(1, decodes=True)


def context_per_cost(weight_bytes: int, plan: MemoryPlan) -> int:
    """The context at which a token's attention takes about as much arithmetic as all its weights do."""
    token_bytes = sum(group.page_bytes for group in plan.groups if not group.recurrent)
    context = weight_bytes * plan.tokens_per_block // max(1, token_bytes * _QUERY_HEADS_PER_KV_HEAD)
    return max(LEAST_CONTEXT_PER_COST, context)


def lane_for(cost: int, budget: int) -> int:
    """Lane 0 is for prompts that fit one step. Each further lane takes prompts eight times as costly."""
    lane = 0
    while cost > budget * _LANE_RATIO**lane:
        lane += 1
    return lane


def max_min(total: int, wants: Sequence[int]) -> list[int]:
    """Equal parts, with what one does not want going to the others. The first get what does not divide."""
    unmet = sorted(range(len(wants)), key=wants.__getitem__, reverse=True)
    while unmet and wants[unmet[-1]] * len(unmet) <= total:
        total -= wants[unmet.pop()]
    parts = list(wants)
    for rank, index in enumerate(sorted(unmet)):
        parts[index] = total // len(unmet) + (rank < total % len(unmet))
    return parts


def divide(budget: int, tenants: Sequence[dict[Job, Want]], step: int) -> dict[Job, int]:
    """The tokens that each job may compute, given each tenant's running jobs, oldest first.

    Decoding has the first half of the budget before any prompt, and usually needs far less.
    """
    if len(tenants) == 1:
        tenants = [_without_needless_costs(tenants[0])]
    decoding = [sum(want.cost for want in wants.values() if want.decodes) for wants in tenants]
    firsts = max_min(budget // 2, decoding)
    costs = [sum(want.cost for want in wants.values()) for wants in tenants]
    rests = max_min(budget - sum(firsts), [cost - first for cost, first in zip(costs, firsts, strict=True)])
    grants: dict[Job, int] = {}
    resting = {}
    for wants, first, rest in zip(tenants, firsts, rests, strict=True):
        grants |= dict.fromkeys(wants, 0)
        for job, share in _shares(first + rest, first, wants):
            tokens, _, cost = wants[job]
            grants[job] = count = min(tokens, share, max(_LEAST_CHUNK, share // cost))
            # A chunk that costs several times the job's share is computed once in so many steps.
            if step - job.served_at < count * cost // share - 1:
                resting[job] = 0
    rested = grants | resting
    return rested if any(rested.values()) else grants


def _without_needless_costs(wants: dict[Job, Want]) -> dict[Job, Want]:
    """Short steps are less efficient, so a lone tenant has them only for the sake of a shorter request."""
    shortest = min((job.lane or 0 for job in wants), default=0)
    return {
        job: want._replace(token_cost=1) if want.token_cost > 1 and (job.lane or 0) == shortest else want
        for job, want in wants.items()
    }


def _shares(part: int, for_decoding: int, wants: dict[Job, Want]) -> Iterator[tuple[Job, int]]:
    """Lanes share a tenant's part evenly, and each serves its oldest job first.

    Jobs that have overtaken a prompt and now decode count as one more lane, or they could starve it.
    """
    decoders: list[Job] = []
    lanes: dict[int | None, list[Job]] = {}
    older = 0
    for job, want in wants.items():
        if want.decodes:
            decoders.append(job)
            older += 0 if lanes else want.cost
        elif want.tokens:
            lanes.setdefault(job.lane, []).append(job)
    decoders.sort(key=lambda job: job.served_at)  # If not all can have a token, they take turns.
    queues = [*lanes.values(), decoders]
    costs = [sum(wants[job].cost for job in queue) for queue in queues]
    for_decoding = min(part, max(for_decoding, older))
    costs[-1] -= for_decoding
    shares = max_min(part - for_decoding, costs)
    shares[-1] += for_decoding
    for queue, left in zip(queues, shares, strict=True):
        for job in queue:
            if share := min(left, wants[job].cost):
                yield job, share
                left -= share
