"""A model whose every output is a hash of all that it can see, and the same model with no cache at all."""

from actors.requests import TokenLogprob
from actors.step import SpanResult
from kvcache import StateGroup, WindowGroup

VOCAB = 4  # Small, so that sequences often agree on part of a block.


def visible(group, position):
    """The earlier positions that a token attends to."""
    if isinstance(group, WindowGroup):
        return [at for at in range(position) if at < group.sink_tokens or at > position - group.window_tokens]
    return range(position)


def logprob(state, token):
    return -(hash((state, token)) % 2**40) / 2**38


def reading(state, token, top):
    ranked = sorted(((each, logprob(state, each)) for each in range(VOCAB)), key=lambda pair: -pair[1])
    return TokenLogprob(token, logprob(state, token), tuple(ranked[:top]))


def choose(state, seed, banned):
    allowed = [token for token in range(VOCAB) if token not in banned]
    return allowed[hash((state, seed)) % len(allowed)]


def secret(policy, position):
    """Mixed into every private state, so that a page which crosses a namespace changes the answer."""
    return 0 if position < policy.public_tokens else int.from_bytes(f"{policy.tenant}/{policy.salt}".encode())


class Oracle:
    def __init__(self, groups, policy, tokens=()):
        self.groups, self.policy, self.states = groups, policy, []
        for token in tokens:
            self.feed(token)

    def feed(self, token):
        position = len(self.states)
        seen = tuple(
            tuple((index, state) for state in self.states[-1:])
            if isinstance(group, StateGroup)
            else tuple((index, self.states[at]) for at in visible(group, position))
            for index, group in enumerate(self.groups)
        )
        self.states.append(hash((secret(self.policy, position), token, position, seen)))
        return self.states[-1]


class PagedModel:
    """Reads and writes a `FakeStorage`'s device pages, through the step's page tables alone."""

    def __init__(self, plan, storage):
        self.groups, self.size, self.storage = plan.groups, plan.tokens_per_block, storage
        self.shards = plan.shards

    def run(self, batch, before=()):
        """`before` are the results of the step before, as the device would still hold them."""
        for span in batch.step.spans:
            if span.token_from is not None:
                span.tokens = [before[span.token_from].token]
        for group, source, target in batch.step.copies:
            assert source % self.shards == target % self.shards
            self.storage.page(group, target)[:] = self.storage.page(group, source)
        spans = zip(batch.scheduled, batch.step.spans, strict=True)
        return [self._read(span, self._compute(span, entry.job.policy)) for entry, span in spans]

    def _compute(self, span, policy):
        states = []
        for offset, token in enumerate(span.tokens, span.start):
            position, first_own = offset, 0
            if span.packing and offset >= (prefix := span.packing.prefix_tokens):
                within = span.packing.positions[offset - prefix]
                position, first_own = prefix + within - 1, offset - within + 1
            seen = []
            for index, group in enumerate(self.groups):
                if isinstance(group, StateGroup):
                    offsets = [0] if offset else []
                elif first_own:
                    offsets = [at for at in visible(group, offset) if at < prefix or at >= first_own]
                else:
                    offsets = visible(group, offset)
                seen.append(tuple(self._page(span, index, at)[at % self.size] for at in offsets))
            states.append(hash((secret(policy, position), token, position, tuple(seen))))
            for index, group in enumerate(self.groups):
                at = 0 if isinstance(group, StateGroup) else offset
                self._page(span, index, at)[at % self.size] = (index, states[-1])
        return states

    def _page(self, span, group, offset):
        block = offset // self.size
        slot = span.page_tables[group][block]
        assert slot % self.shards == block % self.shards, "a block lies in another shard"
        return self.storage.page(group, slot)

    def _read(self, span, states):
        result = SpanResult()
        if draw := span.draw:
            result.token = choose(states[-1], draw.sampling.seed, draw.banned)
            result.logprob = reading(states[-1], result.token, draw.logprobs)
        if targets := span.targets:
            pairs = zip(states, targets.tokens, strict=False)
            result.target_logprobs = [reading(state, token, targets.top) for state, token in pairs]
        if labels := span.labels:
            result.scores = [[logprob(states[row], token) for token in labels.tokens] for row in labels.rows]
        return result
